"""The decoder."""

import torch
from torch import Tensor, nn

from moekit.config import ModelConfig
from moekit.model.attention import Attention, rope_frequencies
from moekit.model.layers import AddNorm, matrix
from moekit.model.moe import Experts, MoE
from moekit.ops.batch import Batch
from moekit.ops.interface import Ops
from moekit.ops.reference import REFERENCE


class Layer(nn.Module):
    """Takes the residual stream and a branch not yet added to it, and returns the same."""

    def __init__(self, config: ModelConfig, index: int) -> None:
        super().__init__()
        self.index = index
        self.attention_norm = AddNorm(config.width, config.norm_eps, config.residual_scale)
        self.attention = Attention(config, index)
        self.ffn_norm = AddNorm(config.width, config.norm_eps, config.residual_scale)
        self.ffn = (
            Experts(config.width, config.dense_width)
            if index in config.dense_layers
            else MoE(
                config.width,
                config.expert_width,
                config.experts,
                config.chosen,
                renormalise=config.renormalise,
                shared_width=config.shared_width,
                shared_gate=config.shared_gate,
                biased=config.router_bias,
                key_width=config.experts * config.hashed,
            )
        )
        # Hash routing looks up each token's expert, as a one-hot key for a fixed router.
        is_hashed = config.hashed and index not in config.dense_layers
        self.hashes = matrix(config.vocab_size, config.experts) if is_hashed else None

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
        keys = x if self.hashes is None else ops.embed(batch.ids, self.hashes, 1.0)
        if rows is not None:
            stream, x = ops.select(stream, rows), ops.select(x, rows)
        if not isinstance(self.ffn, MoE):
            return stream, self.ffn(x, ops=ops)
        steering = batch.steering and batch.steering._replace(layer=self.index)
        return stream, self.ffn(x, ops=ops, steering=steering, keys=keys, rows=rows)


class Transformer(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.embedding = matrix(config.vocab_size, config.width)
        self.layers = nn.ModuleList(Layer(config, index) for index in range(config.layers))
        self.norm = AddNorm(config.width, config.norm_eps, config.residual_scale)
        self.head = None if config.tied else matrix(config.vocab_size, config.width)
        self.frequencies = rope_frequencies(config)

    @classmethod
    def skeleton(cls, config: ModelConfig) -> "Transformer":
        """The model's shapes, with no memory behind them."""
        with torch.device("meta"):
            return cls(config)

    def forward(self, batch: Batch | Tensor, ops: Ops = REFERENCE) -> Tensor:
        """Logits for a batch's wanted rows, or `[..., tokens, vocabulary]` for token ids."""
        if isinstance(batch, Tensor):
            return self.forward(Batch.of_ids(batch), ops).view(*batch.shape, -1)
        return ops.linear(self.hidden(batch, ops), self.output, scale=self.config.logit_scale)

    @property
    def output(self) -> Tensor:
        """The matrix that gives the logits."""
        return self.embedding if self.head is None else self.head

    def hidden(self, batch: Batch, ops: Ops = REFERENCE) -> Tensor:
        """The wanted rows, just before they become logits."""
        stream, branch = ops.embed(batch.ids, self.embedding, self.config.embedding_scale), None
        rotations = ops.rotations(batch.positions, self.frequencies)
        for index, layer in enumerate(self.layers):
            rows = batch.wanted if index == len(self.layers) - 1 else None
            stream, branch = layer(stream, branch, rotations, batch, ops, rows)
        x: Tensor = self.norm(stream, branch, ops)[1]
        return x
