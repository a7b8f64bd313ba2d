"""The decoder-only transformer, and the declarations that the rest of the package reads from it."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import cast

import torch
from torch import Tensor, nn

from moekit.config import ModelConfig
from moekit.model.attention import Attention
from moekit.model.layers import AddRMSNorm, create_vocab_table
from moekit.model.mla import LatentAttention
from moekit.model.moe import Experts, MoE
from moekit.model.rope import rope_inv_freq
from moekit.model.specs import ParamSpec, Role
from moekit.ops.batch import Batch
from moekit.ops.interface import Ops
from moekit.ops.reference import REFERENCE
from moekit.ops.specs import ActivationSpec, CacheSpec


class DecoderLayer(nn.Module):
    """Takes the residual stream and the output not yet added to it, and returns the same pair."""

    def __init__(self, config: ModelConfig, index: int) -> None:
        super().__init__()
        self.index = index
        norm_args = config.hidden_size, config.norm_eps, config.residual_scale
        self.attention_norm = AddRMSNorm(*norm_args)
        self.attention = (LatentAttention if config.mla else Attention)(config, index)
        self.ffn_norm = AddRMSNorm(*norm_args, role=Role.FFN_NORM)
        self.ffn = _build_ffn(config, index)
        # Hash routing looks up each token's expert, as the one-hot input of a fixed router.
        self.hashes = (
            create_vocab_table(Role.HASH_TABLE, config.vocab_size, config.num_experts)
            if config.hash_routing and isinstance(self.ffn, MoE)
            else None
        )

    def forward(
        self,
        residual: Tensor,
        hidden: Tensor | None,
        cos_sin: Tensor,
        batch: Batch,
        ops: Ops,
        rows: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """With `rows`, every token is routed, but only those rows go through the experts."""
        residual, x = self.attention_norm(residual, hidden, ops)
        residual, x = self.ffn_norm(residual, self.attention(x, cos_sin, batch, ops=ops), ops)
        router_input = x if self.hashes is None else ops.embed(batch.input_ids, self.hashes, 1.0)
        if rows is not None:
            residual, x = ops.select_rows(residual, rows), ops.select_rows(x, rows)
        if not isinstance(self.ffn, MoE):
            return residual, self.ffn(x, ops=ops)
        override = batch.routing_override and batch.routing_override._replace(layer=self.index)
        y = self.ffn(x, ops=ops, override=override, router_input=router_input, rows=rows)
        return residual, y


def _build_ffn(config: ModelConfig, layer: int) -> Experts | MoE:
    activation = ActivationSpec(config.activation)
    if layer in config.dense_layers:
        return Experts(Role.DENSE_FFN, config.hidden_size, config.intermediate_size, 1, activation)
    return MoE(
        config.hidden_size,
        config.moe_intermediate_size,
        config.num_experts,
        config.top_k,
        renormalise=config.norm_topk_prob,
        shared_width=config.shared_intermediate_size,
        shared_gate=config.shared_expert_gate,
        biased=config.router_bias,
        hashed=config.hash_routing,
        activation=activation,
    )


class Transformer(nn.Module):
    """The one model definition, for every family and backend and for inference and training."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        table_shape = config.vocab_size, config.hidden_size
        self.embedding = create_vocab_table(Role.EMBEDDING, *table_shape)
        self.layers = nn.ModuleList(DecoderLayer(config, i) for i in range(config.num_layers))
        self.norm = AddRMSNorm(config.hidden_size, config.norm_eps, config.residual_scale)
        self.head = (
            None if config.tie_word_embeddings else create_vocab_table(Role.LM_HEAD, *table_shape)
        )
        self.inv_freq = rope_inv_freq(config)

    @classmethod
    def on_meta_device(cls, config: ModelConfig) -> "Transformer":
        """Build the modules with no memory behind their parameters."""
        with torch.device("meta"):
            return cls(config)

    @property
    def lm_head_weight(self) -> Tensor:
        return self.embedding if self.head is None else self.head

    def forward(self, batch: Batch | Tensor, ops: Ops = REFERENCE) -> Tensor:
        """Return logits for a batch's `logits_indices`, or `[..., tokens, vocab]` for token ids."""
        if isinstance(batch, Tensor):
            return self.forward(Batch.from_input_ids(batch), ops).view(*batch.shape, -1)
        hidden = self.hidden_states(batch, ops)
        return ops.linear(hidden, self.lm_head_weight, None, self.config.logit_scale)

    def hidden_states(self, batch: Batch, ops: Ops = REFERENCE) -> Tensor:
        """Return the final norm's output for the rows that need logits."""
        residual = ops.embed(batch.input_ids, self.embedding, self.config.embedding_scale)
        hidden, cos_sin = None, ops.rope_cos_sin(batch.positions, self.inv_freq)
        for index, layer in enumerate(self.layers):
            rows = batch.logits_indices if index == len(self.layers) - 1 else None
            residual, hidden = layer(residual, hidden, cos_sin, batch, ops, rows)
        _, normed = self.norm(residual, hidden, ops)
        return cast(Tensor, normed)


def parameter_specs(config: ModelConfig) -> Mapping[str, ParamSpec]:
    """Return every parameter's spec by name, in the model's order."""
    return _declarations(config)[0]


def cache_specs(config: ModelConfig) -> tuple[CacheSpec, ...]:
    """Return what each layer keeps in the KV cache."""
    return _declarations(config)[1]


@cache
def _declarations(config: ModelConfig) -> tuple[dict[str, ParamSpec], tuple[CacheSpec, ...]]:
    model = Transformer.on_meta_device(config)
    layers = cast(list[DecoderLayer], model.layers)
    owners = {parameter: layer.index for layer in layers for parameter in layer.parameters()}
    specs = {}
    for name, parameter in model.named_parameters():
        spec: ParamSpec = vars(parameter)["spec"]
        shape = (
            (config.num_experts_on_rank, *spec.shape[1:]) if spec.is_routed_expert else spec.shape
        )
        specs[name] = replace(spec, name=name, layer=owners.get(parameter), shape=shape)
    return specs, tuple(layer.attention.spec.cache for layer in layers)


def parameter_specs_with_lora(model: Transformer) -> dict[str, ParamSpec]:
    """Return the specs, and list each LoRA matrix in training under the spec of its weight."""
    specs, modules = dict(parameter_specs(model.config)), dict(model.named_modules())
    for spec in parameter_specs(model.config).values():
        if spec.lora_path in modules:
            lora_parameters = modules[spec.lora_path].named_parameters(spec.lora_path)
            specs |= {name: spec for name, _ in lora_parameters}
    return specs


def count_parameters(config: ModelConfig) -> tuple[int, int]:
    """Return the total and active parameter counts. Both include the embedding and LM head."""
    specs = parameter_specs(config).values()
    total = sum(spec.numel for spec in specs)
    routed = sum(spec.numel for spec in specs if spec.is_routed_expert)
    inactive = routed and routed * (config.num_experts - config.top_k) // config.num_experts
    return total, total - inactive
