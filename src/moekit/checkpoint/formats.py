"""The formats of weights: what each does with each parameter, and the memory that results."""

import math

import torch

from moekit import console, hardware
from moekit.checkpoint.tensors import parameter_shapes
from moekit.config import ModelConfig
from moekit.errors import MoekitError
from moekit.ops.cpu.panels import packed_size
from moekit.weights import Shape

FLOAT_TYPES = {"f32": torch.float32, "bf16": torch.bfloat16}
FORMATS = (*FLOAT_TYPES, "q8", "q4")


def resolve(weights: str, device: str) -> str:
    if device not in ("auto", "cpu"):
        raise MoekitError(f"The device {device!r} is not supported. Use cpu or auto.")
    if weights not in ("auto", *FORMATS):
        raise MoekitError(f"Unknown weights {weights!r}. Use auto, {', '.join(FORMATS)}.")
    return "q8" if weights == "auto" else weights


def bits_of(config: ModelConfig, name: str, shape: Shape, weights: str) -> int:
    """Routers, norms and biases stay float32. `q4` is for the routed experts alone.

    They are nine tenths of the bytes, while the always-on weights cause most of the error.
    """
    if len(shape) == 1 or "router" in name:
        return 32
    if weights in FLOAT_TYPES:
        return 8 * FLOAT_TYPES[weights].itemsize
    bulk = ".experts." if config.sparse_layers else ".ffn."  # a dense FFN is its layer's one expert
    return 4 if weights == "q4" and bulk in name else 8


def bytes_of(config: ModelConfig, name: str, shape: Shape, weights: str) -> int:
    bits = bits_of(config, name, shape, weights)
    return packed_size(shape, bits) if bits <= 8 else math.prod(shape) * bits // 8


def model_bytes(config: ModelConfig, weights: str) -> int:
    return sum(
        bytes_of(config, name, shape, weights) for name, shape in parameter_shapes(config).items()
    )


def parameter_counts(config: ModelConfig) -> tuple[int, int]:
    """In total, and active for one token. Both include the embedding and the head."""
    sizes = {name: math.prod(shape) for name, shape in parameter_shapes(config).items()}
    routed = sum(size for name, size in sizes.items() if ".experts." in name)
    idle = routed and routed * (config.experts - config.chosen) // config.experts
    return sum(sizes.values()), sum(sizes.values()) - idle


def require_memory(config: ModelConfig, weights: str, name: str) -> int:
    """The memory that is left beside the weights."""
    available, needed = hardware.available_memory(), model_bytes(config, weights)
    if needed > available:
        fitting = [other for other in FORMATS if model_bytes(config, other) <= available]
        remedy = f"Use --weights {fitting[0]}" if fitting else "Use a smaller model"
        raise MoekitError(
            f"{name} needs {console.size(needed)} of memory in {weights}, and "
            f"{console.size(available)} is available. {remedy}, or free some memory."
        )
    return available - needed
