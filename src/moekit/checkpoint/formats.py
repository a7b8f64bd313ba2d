"""The formats of weights: what each does with each parameter, and the memory that results."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch

from moekit.checkpoint.tensors import parameter_shapes
from moekit.config import ModelConfig
from moekit.ops.cpu.panels import matrix_bytes
from moekit.weights import BITS, Shape

FLOAT_TYPES = {"f32": torch.float32, "bf16": torch.bfloat16}
FORMATS = (*FLOAT_TYPES, "q8", "q4")
GPU_FORMATS = (*FORMATS, "fp8")

Kinds = Mapping[str, str]
"""For parameters, a type of floats or a kind of blocks."""


class Quantised(NamedTuple):
    """A checkpoint that is rounded already."""

    name: str
    kinds: Kinds  # of the parameters that it has in four bits


def is_small(name: str, shape: Shape) -> bool:
    """Routers, norms and biases, which stay float32."""
    return len(shape) == 1 or "router" in name


def is_routed(name: str) -> bool:
    return ".experts." in name


def is_bulk(config: ModelConfig, name: str, shape: Shape) -> bool:
    """The routed experts. In a dense model, each FFN is its layer's one expert."""
    return len(shape) == 3 and (is_routed(name) or not config.sparse_layers)


def kinds_of(config: ModelConfig, weights: str, stored: Kinds | None = None) -> Kinds:
    """Blocks that are `stored` in four bits stay as they are. Otherwise `q4` is for the bulk alone.

    That is nine tenths of the bytes, while the always-on weights cause most of the error.
    """

    def kind(name: str, shape: Shape) -> str:
        if is_small(name, shape):
            return "f32"
        if weights == "fp8" and name.endswith(("embedding", "head", "hashes")):
            return "bf16"
        if weights not in BITS:
            return weights
        return (stored or {}).get(name, weights if is_bulk(config, name, shape) else "q8")

    return {name: kind(name, shape) for name, shape in parameter_shapes(config).items()}


def bytes_of(shape: Shape, kind: str) -> int:
    """On a CPU."""
    if kind in BITS:
        return math.prod(shape[:-2]) * matrix_bytes(shape, kind)
    return math.prod(shape) * FLOAT_TYPES[kind].itemsize


def cpu_sizes(config: ModelConfig, kinds: Kinds) -> dict[str, int]:
    """Each parameter's bytes."""
    return {name: bytes_of(shape, kinds[name]) for name, shape in parameter_shapes(config).items()}


def parameter_counts(config: ModelConfig) -> tuple[int, int]:
    """In total, and active for one token. Both include the embedding and the head."""
    sizes = {name: math.prod(shape) for name, shape in parameter_shapes(config).items()}
    routed = sum(size for name, size in sizes.items() if is_routed(name))
    idle = routed and routed * (config.experts - config.chosen) // config.experts
    return sum(sizes.values()), sum(sizes.values()) - idle
