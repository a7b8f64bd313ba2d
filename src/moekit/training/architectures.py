"""The ways to arrange experts that DeepSeekMoE compares, at equal total and active size."""

import zlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moekit.checkpoint.reader import RowSlice, WeightReader
from moekit.checkpoint.v1_names import get_v1_parameters
from moekit.config import ModelConfig
from moekit.errors import MoekitError
from moekit.model.specs import ParamSpec
from moekit.model.transformer import parameter_specs
from moekit.training.args import PretrainArgs

DRAWN_ROWS = 128
CAPACITY_FACTORS = {"switch": 1.25, "gshard": 1.0}


def build_model_config(s: PretrainArgs, vocab_size: int, context: int) -> ModelConfig:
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
        hidden_size=s.width,
        num_layers=s.layers,
        max_position_embeddings=context,
        num_heads=heads,
        num_kv_heads=s.kv_heads or heads,
        head_dim=s.width // heads,
        rope_theta=s.rope_theta,
        dense_layers=dense,
        intermediate_size=(s.dense_width or active) if dense else 0,
        **_experts(s, standard, s.layers - len(dense)) if has_experts else {"family": "llama"},
    )


def _experts(s: PretrainArgs, standard: int, sparse_layers: int) -> dict[str, Any]:
    total, active = s.experts * standard, s.experts_per_token * standard
    chosen, shared = s.experts_per_token, 0
    own: dict[str, Any] = {"family": "moekit"}
    if s.architecture == "mixtral":
        own = {"family": "mixtral"}
    elif s.architecture == "deepseek":
        chosen, shared = s.segments * s.experts_per_token, s.shared_experts
        own = {"family": "deepseek", "norm_topk_prob": False}
    elif s.architecture == "gshard":
        # Its layers with experts make up for the dense ones between them.
        between = s.layers - s.dense_layers - sparse_layers
        chosen, total = 2, total + (total - active) * between / sparse_layers
    else:  # Switch's one gate is its raw score, which is all that teaches the router
        chosen, own = (
            1,
            own | dict.fromkeys(("hash_routing", "norm_topk_prob"), s.architecture == "hash"),
        )
    width = max(active // chosen, 1)
    experts = round(total / width)
    if not shared < chosen <= experts:
        raise MoekitError(
            f"{s.architecture} would have {experts} experts, with {chosen} active and {shared} of "
            "those shared. Raise --experts, or lower --experts-per-token or --shared-experts."
        )
    counts = {"num_experts": experts - shared, "top_k": chosen - shared}
    return (
        own | counts | {"moe_intermediate_size": width, "shared_intermediate_size": shared * width}
    )


def make_random_weight_reader(config: ModelConfig, std: float, seed: int) -> WeightReader:
    """Each run of rows has a seed of its own, so a rank draws only what it holds."""
    specs = parameter_specs(config)

    def draw(spec: ParamSpec, seed_name: str, matrix: int, first_row: int) -> Tensor:
        key = zlib.crc32(f"{seed} {seed_name} {matrix} {first_row}".encode())
        generator, num_columns = torch.Generator().manual_seed(key), spec.shape[-1]
        if spec.init == "one_hot":
            dealt = torch.randperm(DRAWN_ROWS, generator=generator) + first_row
            return F.one_hot(dealt % num_columns, num_columns).float()
        return torch.randn(DRAWN_ROWS, num_columns, generator=generator) * std

    def read(row_slice: RowSlice) -> Tensor:
        spec, pieces = specs[row_slice.parameter], []
        if spec.init in ("zeros", "ones"):
            return torch.full((row_slice.stop - row_slice.start,), float(spec.init == "ones"))
        if spec.init == "identity":
            return torch.eye(spec.shape[-1])[row_slice.start : row_slice.stop]
        for seed_name, rows in get_v1_parameters(spec).items():
            start = max(row_slice.start - rows.start, 0)
            stop = min(row_slice.stop - rows.start, len(rows))
            if start < stop:
                firsts = range(start - start % DRAWN_ROWS, stop, DRAWN_ROWS)
                drawn = torch.cat([draw(spec, seed_name, row_slice.matrix, row) for row in firsts])
                pieces.append(drawn[start - firsts.start : stop - firsts.start])
        return torch.cat(pieces)

    return read
