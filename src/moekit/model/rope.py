"""The frequencies of rotary position embeddings (RoPE), with their long-context scalings."""

import math

import torch
from torch import Tensor

from moekit.config import ModelConfig


def rope_inv_freq(config: ModelConfig) -> Tensor:
    """Return the angle, in radians for each position, by which each pair of a head rotates."""
    exponents = torch.arange(0, config.head_dim, 2, dtype=torch.float32, device="cpu")
    inv_freq: Tensor = 1 / config.rope_theta ** (exponents / config.head_dim)
    if (scaling := config.rope_scaling) is None:
        return inv_freq
    if not scaling.long_wavelength:
        return inv_freq / scaling.factor
    slow, fast = 2 * math.pi / scaling.long_wavelength, 2 * math.pi / scaling.short_wavelength
    unscaled_fraction = ((inv_freq - slow) / (fast - slow)).clamp(0, 1)
    return torch.lerp(inv_freq / scaling.factor, inv_freq, unscaled_fraction)
