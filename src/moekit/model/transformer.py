"""The decoder."""

import torch
from torch import Tensor, nn

from moekit.config import ModelConfig
from moekit.model.attention import Attention, rope_inv_freq
from moekit.model.layers import AddRMSNorm, matrix
from moekit.model.moe import Experts, MoE
from moekit.ops.batch import Batch
from moekit.ops.interface import Ops
from moekit.ops.reference import REFERENCE


class DecoderLayer(nn.Module):
    """Takes the residual stream and a branch not yet added to it, and returns the same."""

    def __init__(self, config: ModelConfig, index: int) -> None:
        super().__init__()
        self.index = index
        self.attention_norm = AddRMSNorm(config.hidden_size, config.norm_eps, config.residual_scale)
        self.attention = Attention(config, index)
        self.ffn_norm = AddRMSNorm(config.hidden_size, config.norm_eps, config.residual_scale)
        self.ffn = (
            Experts(config.hidden_size, config.intermediate_size)
            if index in config.dense_layers
            else MoE(
                config.hidden_size,
                config.moe_intermediate_size,
                config.num_experts,
                config.top_k,
                renormalise=config.norm_topk_prob,
                shared_width=config.shared_intermediate_size,
                shared_gate=config.shared_expert_gate,
                biased=config.router_bias,
                key_width=config.num_experts * config.hash_routing,
            )
        )
        # Hash routing looks up each token's expert, as a one-hot key for a fixed router.
        is_hashed = config.hash_routing and index not in config.dense_layers
        self.hashes = matrix(config.vocab_size, config.num_experts) if is_hashed else None

    def forward(
        self,
        stream: Tensor,
        branch: Tensor | None,
        rotations: Tensor,
        batch: Batch,
        ops: Ops,
        rows: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """With `rows`, every token is routed, but only those go through the experts."""
        stream, x = self.attention_norm(stream, branch, ops)
        stream, x = self.ffn_norm(stream, self.attention(x, rotations, batch, ops=ops), ops)
        keys = x if self.hashes is None else ops.embed(batch.input_ids, self.hashes, 1.0)
        if rows is not None:
            stream, x = ops.select_rows(stream, rows), ops.select_rows(x, rows)
        if not isinstance(self.ffn, MoE):
            return stream, self.ffn(x, ops=ops)
        steering = batch.routing_override and batch.routing_override._replace(layer=self.index)
        return stream, self.ffn(x, ops=ops, override=steering, keys=keys, rows=rows)


class Transformer(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.embedding = matrix(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(
            DecoderLayer(config, index) for index in range(config.num_layers)
        )
        self.norm = AddRMSNorm(config.hidden_size, config.norm_eps, config.residual_scale)
        self.head = (
            None if config.tie_word_embeddings else matrix(config.vocab_size, config.hidden_size)
        )
        self.inv_freq = rope_inv_freq(config)

    @classmethod
    def on_meta_device(cls, config: ModelConfig) -> "Transformer":
        """The model's shapes, with no memory behind them."""
        with torch.device("meta"):
            return cls(config)

    def forward(self, batch: Batch | Tensor, ops: Ops = REFERENCE) -> Tensor:
        """Logits for a batch's wanted rows, or `[..., tokens, vocabulary]` for token ids."""
        if isinstance(batch, Tensor):
            return self.forward(Batch.from_input_ids(batch), ops).view(*batch.shape, -1)
        return ops.linear(
            self.hidden_states(batch, ops), self.lm_head_weight, scale=self.config.logit_scale
        )

    @property
    def lm_head_weight(self) -> Tensor:
        """The matrix that gives the logits."""
        return self.embedding if self.head is None else self.head

    def hidden_states(self, batch: Batch, ops: Ops = REFERENCE) -> Tensor:
        """The wanted rows, just before they become logits."""
        stream, branch = (
            ops.embed(batch.input_ids, self.embedding, self.config.embedding_scale),
            None,
        )
        rotations = ops.rope_cos_sin(batch.positions, self.inv_freq)
        for index, layer in enumerate(self.layers):
            rows = batch.logits_indices if index == len(self.layers) - 1 else None
            stream, branch = layer(stream, branch, rotations, batch, ops, rows)
        x: Tensor = self.norm(stream, branch, ops)[1]
        return x
