"""The config and the initial weights of a model that is trained from scratch.

The architectures are those that DeepSeekMoE compares. Each arranges the same total and active
size, both measured in standard feed-forward networks (FFNs), into different experts.
"""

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

ROWS_PER_SEED = 128
CAPACITY_FACTORS = {"switch": 1.25, "gshard": 1.0}
"""The default capacity factor of each architecture that uses token dropping."""


def build_model_config(
    args: PretrainArgs, vocab_size: int, max_position_embeddings: int
) -> ModelConfig:
    num_heads = args.heads or max(args.width // 64, 1)
    if args.width % num_heads:
        raise MoekitError(
            f"--width {args.width} is not divisible into {num_heads} heads. "
            "Change --width or --heads."
        )
    standard_size = args.ffn_width or 2 * args.width
    active_size = args.experts_per_token * standard_size
    dense_layers = tuple(layer for layer in range(args.layers) if _is_dense_layer(args, layer))
    num_moe_layers = args.layers - len(dense_layers)
    fields: dict[str, Any] = {"family": "llama"}
    if num_moe_layers:
        fields = _get_moe_fields(args, standard_size, num_moe_layers)
    return ModelConfig(
        vocab_size=vocab_size,
        hidden_size=args.width,
        num_layers=args.layers,
        max_position_embeddings=max_position_embeddings,
        num_heads=num_heads,
        num_kv_heads=args.kv_heads or num_heads,
        head_dim=args.width // num_heads,
        rope_theta=args.rope_theta,
        dense_layers=dense_layers,
        intermediate_size=(args.dense_width or active_size) if dense_layers else 0,
        **fields,
    )


def _is_dense_layer(args: PretrainArgs, layer: int) -> bool:
    if layer < args.dense_layers or args.architecture == "dense":
        return True
    # GShard has experts in every second layer, counting back from the last.
    return args.architecture == "gshard" and (args.layers - layer) % 2 == 0


def _get_moe_fields(args: PretrainArgs, standard_size: int, num_moe_layers: int) -> dict[str, Any]:
    """Return the config fields of the MoE layers. Sizes are intermediate sizes of FFNs."""
    total_size = args.experts * standard_size
    active_size = args.experts_per_token * standard_size
    num_shared = 0
    fields: dict[str, Any]
    if args.architecture == "mixtral":
        fields = {"family": "mixtral"}
        num_active = args.experts_per_token
    elif args.architecture == "deepseek":
        fields = {"family": "deepseek", "norm_topk_prob": False}
        num_active = args.segments * args.experts_per_token
        num_shared = args.shared_experts
    elif args.architecture == "gshard":
        fields = {"family": "moekit"}
        num_active = 2
        # Its MoE layers make up for the size that the dense layers between them lack.
        num_interleaved = args.layers - args.dense_layers - num_moe_layers
        total_size += (total_size - active_size) * num_interleaved / num_moe_layers
    else:
        # Switch must not renormalise its one gate, or the router would get no gradient from it.
        is_hash = args.architecture == "hash"
        fields = {"family": "moekit", "hash_routing": is_hash, "norm_topk_prob": is_hash}
        num_active = 1

    moe_intermediate_size = max(active_size // num_active, 1)
    num_experts = round(total_size / moe_intermediate_size)
    if not num_shared < num_active <= num_experts:
        raise MoekitError(
            f"{args.architecture} would have {num_experts} experts, with {num_active} active and "
            f"{num_shared} of those shared. Raise --experts, or lower --experts-per-token or "
            "--shared-experts."
        )
    return fields | {
        "num_experts": num_experts - num_shared,
        "top_k": num_active - num_shared,
        "moe_intermediate_size": moe_intermediate_size,
        "shared_intermediate_size": num_shared * moe_intermediate_size,
    }


def make_random_weight_reader(config: ModelConfig, std: float, seed: int) -> WeightReader:
    """Return a reader of randomly initialised weights.

    Every `ROWS_PER_SEED` rows have a seed of their own, so a rank generates only its own shard.
    """
    specs = parameter_specs(config)

    def generate_rows(spec: ParamSpec, seed_name: str, matrix: int, first_row: int) -> Tensor:
        rows_seed = zlib.crc32(f"{seed} {seed_name} {matrix} {first_row}".encode())
        generator = torch.Generator().manual_seed(rows_seed)
        num_columns = spec.shape[-1]
        if spec.init == "one_hot":
            shuffled_rows = torch.randperm(ROWS_PER_SEED, generator=generator) + first_row
            return F.one_hot(shuffled_rows % num_columns, num_columns).float()
        return torch.randn(ROWS_PER_SEED, num_columns, generator=generator) * std

    def read(row_slice: RowSlice) -> Tensor:
        spec = specs[row_slice.parameter]
        if spec.init in ("zeros", "ones"):
            return torch.full((row_slice.stop - row_slice.start,), float(spec.init == "ones"))
        if spec.init == "identity":
            return torch.eye(spec.shape[-1])[row_slice.start : row_slice.stop]
        pieces = []
        for seed_name, rows in get_v1_parameters(spec).items():
            start = max(row_slice.start - rows.start, 0)
            stop = min(row_slice.stop - rows.start, len(rows))
            if start < stop:
                aligned_start = start - start % ROWS_PER_SEED
                chunks = [
                    generate_rows(spec, seed_name, row_slice.matrix, first_row)
                    for first_row in range(aligned_start, stop, ROWS_PER_SEED)
                ]
                pieces.append(torch.cat(chunks)[start - aligned_start : stop - aligned_start])
        return torch.cat(pieces)

    return read
