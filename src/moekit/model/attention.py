"""Grouped-query attention with rotary positions."""

import math

import torch
from torch import Tensor, nn

from moekit.config import ModelConfig
from moekit.model.layers import Linear
from moekit.ops.batch import Batch
from moekit.ops.interface import AttentionSpec, Ops


def rope_inv_freq(config: ModelConfig) -> Tensor:
    """Radians for each position, for each pair `(j, j + head_size / 2)` of a head."""
    exponents = torch.arange(0, config.head_dim, 2, dtype=torch.float32, device="cpu")
    frequencies: Tensor = 1 / config.rope_theta ** (exponents / config.head_dim)
    if (scaling := config.rope_scaling) is None:
        return frequencies
    if not scaling.long_wavelength:
        return frequencies / scaling.factor
    slow, fast = 2 * math.pi / scaling.long_wavelength, 2 * math.pi / scaling.short_wavelength
    kept = ((frequencies - slow) / (fast - slow)).clamp(0, 1)
    return torch.lerp(frequencies / scaling.factor, frequencies, kept)


class Attention(nn.Module):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        size = config.head_dim
        queries, keys = config.num_heads * size, config.num_kv_heads * size
        self.qkv = Linear(config.hidden_size, queries + 2 * keys, config.qkv_bias)
        self.out = Linear(queries, config.hidden_size, config.out_bias)
        if config.qk_norm:
            self.q_norm = nn.Parameter(torch.ones(size if config.qk_norm == "head" else queries))
            self.k_norm = nn.Parameter(torch.ones(size if config.qk_norm == "head" else keys))
        self.has_norms = config.qk_norm is not None
        self.spec = AttentionSpec(
            layer,
            config.num_heads,
            config.num_kv_heads,
            size,
            size**-0.5 if config.attention_scale is None else config.attention_scale,
            config.sliding_window(layer),
            config.clip_qkv,
            config.norm_eps,
        )

    def forward(self, x: Tensor, rope_cos_sin: Tensor, batch: Batch, ops: Ops) -> Tensor:
        norms = (self.q_norm, self.k_norm) if self.has_norms else None
        heads = ops.attention(self.qkv(x, ops), rope_cos_sin, batch, self.spec, norms)
        y: Tensor = self.out(heads, ops)
        return y
