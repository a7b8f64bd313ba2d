"""The frequencies of rotary position embeddings (RoPE), with their long-context scalings."""

import math

import torch
from torch import Tensor

from moekit.config import ModelConfig, YarnScaling


def rope_inv_freq(config: ModelConfig) -> Tensor:
    """Return the angle, in radians for each position, by which each pair of a head rotates."""
    exponents = torch.arange(0, config.rotary_dim, 2, dtype=torch.float32, device="cpu")
    inv_freq: Tensor = 1 / config.rope_theta ** (exponents / config.rotary_dim)
    if config.yarn:
        return _apply_yarn(inv_freq, config.yarn, config.rope_theta)
    if (scaling := config.rope_scaling) is None:
        return inv_freq
    if not scaling.long_wavelength:
        return inv_freq / scaling.factor
    slow, fast = 2 * math.pi / scaling.long_wavelength, 2 * math.pi / scaling.short_wavelength
    unscaled_fraction = ((inv_freq - slow) / (fast - slow)).clamp(0, 1)
    return torch.lerp(inv_freq / scaling.factor, inv_freq, unscaled_fraction)


def _apply_yarn(inv_freq: Tensor, yarn: YarnScaling, theta: float) -> Tensor:
    num_pairs = len(inv_freq)

    def find_pair(turns: float) -> float:
        """Return the index of the pair that turns so many times in the original context."""
        wavelength = yarn.original_max_position_embeddings / turns
        return num_pairs * math.log(wavelength / (2 * math.pi), theta)

    first, last = find_pair(yarn.beta_fast), find_pair(yarn.beta_slow)
    if yarn.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * num_pairs - 1)
    pairs = torch.arange(num_pairs, dtype=torch.float32, device="cpu")
    scaled_fraction = ((pairs - first) / (last - first or 0.001)).clamp(0, 1)
    return torch.lerp(inv_freq, inv_freq / yarn.factor, scaled_fraction)
