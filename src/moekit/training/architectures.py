"""The ways to arrange experts that DeepSeekMoE compares, at equal total and active size."""

import zlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moekit.checkpoint.tensors import Band, Reader, parameter_shapes
from moekit.config import ModelConfig
from moekit.errors import MoekitError
from moekit.training.settings import TrainSettings

DRAWN_ROWS = 128
CAPACITY_FACTORS = {"switch": 1.25, "gshard": 1.0}


def new_config(s: TrainSettings, vocab_size: int, context: int) -> ModelConfig:
    heads, standard = s.heads or max(s.width // 64, 1), s.ffn_width or 2 * s.width
    if s.width % heads:
        raise MoekitError(f"A width of {s.width} cannot be cut into {heads} heads. Change one.")
    active = s.experts_per_token * standard
    dense = tuple(
        layer
        for layer in range(s.layers)
        if layer < s.dense_layers
        or s.architecture == "dense"
        or (s.architecture == "gshard" and (s.layers - layer) % 2 == 0)
    )
    has_experts = len(dense) < s.layers
    return ModelConfig(
        vocab_size=vocab_size,
        width=s.width,
        layers=s.layers,
        context=context,
        heads=heads,
        kv_heads=s.kv_heads or heads,
        head_size=s.width // heads,
        rope_theta=s.rope_theta,
        dense_layers=dense,
        dense_width=(s.dense_width or active) if dense else 0,
        **_experts(s, standard, s.layers - len(dense)) if has_experts else {"family": "llama"},
    )


def _experts(s: TrainSettings, standard: int, sparse_layers: int) -> dict[str, Any]:
    total, active = s.experts * standard, s.experts_per_token * standard
    chosen, shared = s.experts_per_token, 0
    own: dict[str, Any] = {"family": "moekit"}
    if s.architecture == "mixtral":
        own = {"family": "mixtral"}
    elif s.architecture == "deepseek":
        chosen, shared = s.segments * s.experts_per_token, s.shared_experts
        own = {"family": "deepseek", "renormalise": False}
    elif s.architecture == "gshard":
        # Its layers with experts make up for the dense ones between them.
        between = s.layers - s.dense_layers - sparse_layers
        chosen, total = 2, total + (total - active) * between / sparse_layers
    else:  # Switch's one gate is its raw score, which is all that teaches the router
        chosen, own = 1, own | dict.fromkeys(("hashed", "renormalise"), s.architecture == "hash")
    width = max(active // chosen, 1)
    experts = round(total / width)
    if not shared < chosen <= experts:
        raise MoekitError(
            f"{s.architecture} would have {experts} experts, with {chosen} active and {shared} of "
            "those shared. Raise --experts, or lower --experts-per-token or --shared-experts."
        )
    counts = {"experts": experts - shared, "chosen": chosen - shared}
    return own | counts | {"expert_width": width, "shared_width": shared * width}


def fresh_weights(config: ModelConfig, std: float, seed: int) -> Reader:
    """Each run of rows has a seed of its own, so a rank draws only what it holds."""
    shapes = parameter_shapes(config)

    def drawn(name: str, matrix: int, first: int) -> Tensor:
        generator = torch.Generator().manual_seed(
            zlib.crc32(f"{seed} {name} {matrix} {first}".encode())
        )
        if name.endswith("hashes"):
            dealt = torch.randperm(DRAWN_ROWS, generator=generator) + first
            return F.one_hot(dealt % config.experts, config.experts).float()
        return torch.randn(DRAWN_ROWS, shapes[name][-1], generator=generator) * std

    def read(band: Band) -> Tensor:
        name, matrix, start, stop = band
        if len(shapes[name]) == 1:
            return torch.full((stop - start,), float("norm" in name))
        if config.hashed and name.endswith("router.weight"):
            return torch.eye(config.experts)[start:stop]
        firsts = range(start - start % DRAWN_ROWS, stop, DRAWN_ROWS)
        rows = torch.cat([drawn(name, matrix, first) for first in firsts])
        return rows[start - firsts.start : stop - firsts.start]

    return read
