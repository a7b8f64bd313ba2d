"""The formats of weights: what each does with each parameter, and the memory that results."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch

from moekit.backends.cpu.weights import packed_matrix_bytes
from moekit.checkpoint.reader import parameter_shapes
from moekit.config import ModelConfig
from moekit.quant import QUANT_BITS, Shape

FLOAT_DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}
WEIGHT_FORMATS = (*FLOAT_DTYPES, "q8", "q4")
GPU_WEIGHT_FORMATS = (*WEIGHT_FORMATS, "fp8")

QuantTypeMap = Mapping[str, str]
"""For parameters, a type of floats or a kind of blocks."""


class QuantizationInfo(NamedTuple):
    """A checkpoint that is rounded already."""

    name: str
    quant_types: QuantTypeMap  # of the parameters that it has in four bits


def is_kept_in_fp32(name: str, shape: Shape) -> bool:
    """Routers, norms and biases, which stay float32."""
    return len(shape) == 1 or "router" in name


def is_routed_expert(name: str) -> bool:
    return ".experts." in name


def is_expert_weight(config: ModelConfig, name: str, shape: Shape) -> bool:
    """The routed experts. In a dense model, each FFN is its layer's one expert."""
    return len(shape) == 3 and (is_routed_expert(name) or not config.num_moe_layers)


def get_quant_types(
    config: ModelConfig, weights: str, stored: QuantTypeMap | None = None
) -> QuantTypeMap:
    """Blocks that are `stored` in four bits stay as they are. Otherwise `q4` is for the bulk alone.

    That is nine tenths of the bytes, while the always-on weights cause most of the error.
    """

    def kind(name: str, shape: Shape) -> str:
        if is_kept_in_fp32(name, shape):
            return "f32"
        if weights == "fp8" and name.endswith(("embedding", "head", "hashes")):
            return "bf16"
        if weights not in QUANT_BITS:
            return weights
        return (stored or {}).get(name, weights if is_expert_weight(config, name, shape) else "q8")

    return {name: kind(name, shape) for name, shape in parameter_shapes(config).items()}


def cpu_weight_bytes(shape: Shape, kind: str) -> int:
    """On a CPU."""
    if kind in QUANT_BITS:
        return math.prod(shape[:-2]) * packed_matrix_bytes(shape, kind)
    return math.prod(shape) * FLOAT_DTYPES[kind].itemsize


def cpu_parameter_bytes(config: ModelConfig, kinds: QuantTypeMap) -> dict[str, int]:
    """Each parameter's bytes."""
    return {
        name: cpu_weight_bytes(shape, kinds[name])
        for name, shape in parameter_shapes(config).items()
    }


def count_parameters(config: ModelConfig) -> tuple[int, int]:
    """In total, and active for one token. Both include the embedding and the head."""
    sizes = {name: math.prod(shape) for name, shape in parameter_shapes(config).items()}
    routed = sum(size for name, size in sizes.items() if is_routed_expert(name))
    idle = routed and routed * (config.num_experts - config.top_k) // config.num_experts
    return sum(sizes.values()), sum(sizes.values()) - idle
