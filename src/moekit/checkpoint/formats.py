"""The formats of weights: what each does with each parameter, and the memory that results."""

import math

import torch

from moekit.checkpoint.tensors import parameter_shapes
from moekit.config import ModelConfig
from moekit.ops.cpu.panels import packed_size
from moekit.weights import Shape

FLOAT_TYPES = {"f32": torch.float32, "bf16": torch.bfloat16}
FORMATS = (*FLOAT_TYPES, "q8", "q4")
GPU_FORMATS = (*FORMATS, "fp8")


def is_small(name: str, shape: Shape) -> bool:
    """Routers, norms and biases, which stay float32."""
    return len(shape) == 1 or "router" in name


def is_bulk(config: ModelConfig, name: str, shape: Shape) -> bool:
    """The routed experts. In a dense model, each FFN is its layer's one expert."""
    return len(shape) == 3 and (".experts." in name or not config.sparse_layers)


def bits_of(config: ModelConfig, name: str, shape: Shape, weights: str) -> int:
    """`q4` is for the routed experts alone.

    They are nine tenths of the bytes, while the always-on weights cause most of the error.
    """
    if is_small(name, shape):
        return 32
    if weights in FLOAT_TYPES:
        return 8 * FLOAT_TYPES[weights].itemsize
    return 4 if weights == "q4" and is_bulk(config, name, shape) else 8


def bytes_of(config: ModelConfig, name: str, shape: Shape, weights: str) -> int:
    bits = bits_of(config, name, shape, weights)
    return packed_size(shape, bits) if bits <= 8 else math.prod(shape) * bits // 8


def cpu_sizes(config: ModelConfig, weights: str) -> dict[str, int]:
    """Each parameter's bytes."""
    shapes = parameter_shapes(config)
    return {name: bytes_of(config, name, shape, weights) for name, shape in shapes.items()}


def parameter_counts(config: ModelConfig) -> tuple[int, int]:
    """In total, and active for one token. Both include the embedding and the head."""
    sizes = {name: math.prod(shape) for name, shape in parameter_shapes(config).items()}
    routed = sum(size for name, size in sizes.items() if ".experts." in name)
    idle = routed and routed * (config.experts - config.chosen) // config.experts
    return sum(sizes.values()), sum(sizes.values()) - idle
