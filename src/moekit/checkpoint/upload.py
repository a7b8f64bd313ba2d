"""Weights onto a GPU, a piece at a time, so that the host never holds the model."""

import math
from collections.abc import Callable, Container
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from moekit import console, hardware
from moekit.checkpoint import formats
from moekit.checkpoint.load import assemble
from moekit.checkpoint.packed import packed_file
from moekit.checkpoint.tensors import Band, Checkpoint, bands, parameter_shapes
from moekit.config import ModelConfig
from moekit.model.transformer import Transformer
from moekit.ops.cpu.panels import packed_size, unpack_matrix
from moekit.ops.cuda.matrices import BITS, Matrices
from moekit.ops.interface import Factors

Weights = dict[str, Matrices | Tensor]
Piece = TypeVar("Piece")

MOST_THREADS = 4
"""Each holds a piece on the host, and its expansion on the GPU."""


def empty_weights(
    config: ModelConfig, weights: str, device: torch.device, only: Container[str] | None = None
) -> Weights:
    """A network's `gate` and `up` are the same object, with their rows interleaved."""
    result: Weights = {}
    for name, shape in parameter_shapes(config).items():
        if only is not None and name not in only:
            continue
        if formats.is_small(name, shape):
            result[name] = torch.empty(shape, dtype=torch.float32, device=device)
        elif name.endswith(".up"):
            result[name] = result[name.removesuffix("up") + "gate"]
        else:
            kind, is_head = weights, name in ("embedding", "head")
            if weights in BITS:
                kind = f"q{formats.bits_of(config, name, shape, weights)}"
            elif weights == "fp8" and (is_head or name.endswith("hashes")):
                kind = "bf16"
            result[name] = Matrices.empty(kind, shape, device, name.endswith(".gate"), is_head)
    return result


def gpu_sizes(config: ModelConfig, weights: str) -> dict[str, int]:
    """Each parameter's bytes."""
    shapes = empty_weights(config, weights, torch.device("meta"))
    return {name: w.nbytes // (1 + name.endswith((".gate", ".up"))) for name, w in shapes.items()}


def upload_model(
    checkpoint: Checkpoint, config: ModelConfig, weights: str, device: torch.device
) -> Transformer:
    targets = empty_weights(config, weights, device)
    in_blocks = [n for n, w in targets.items() if isinstance(w, Matrices) and w.bits]

    def upload_band(band: Band) -> None:
        target, values = targets[band.parameter], checkpoint.tensor(band).to(device)
        if isinstance(target, Tensor):
            target[band.start : band.stop] = values
        else:
            is_up = band.parameter.endswith(".up")
            target.write_floats(target.span(band.matrix, band.start, band.stop, is_up), values)

    floats = [b for n, w in targets.items() if n not in in_blocks for b in bands(n, tuple(w.shape))]
    if in_blocks:
        upload_blocks(checkpoint, config, weights, {name: targets[name] for name in in_blocks})
    _each(upload_band, floats, f"Loading onto {device}")
    return assemble(config, targets)


def upload_blocks(
    checkpoint: Checkpoint, config: ModelConfig, weights: str, targets: Weights
) -> None:
    """From the CPU's packed file, so both have the same values and they are rounded once."""
    path, layout = packed_file(checkpoint, config, weights)

    def upload_matrix(piece: tuple[str, int]) -> None:
        name, matrix = piece
        target, (offset, _, shape, bits) = targets[name], layout.places[name]
        assert isinstance(target, Matrices)
        size = packed_size(shape[-2:], bits)
        # Read, rather than map: mapped pages would count against the process's memory.
        data = torch.from_numpy(np.fromfile(path, np.uint8, size, offset=offset + matrix * size))
        rows = target.span(matrix, 0, shape[-2], name.endswith(".up"))
        target.write_blocks(rows, *unpack_matrix(data.to(target.values.device), shape, bits))

    pieces = [(name, m) for name, w in targets.items() for m in range(math.prod(w.shape[:-2]))]
    _each(upload_matrix, pieces, f"Loading the {weights} blocks")


def upload_factors(
    site: str, factors: Factors, device: torch.device, dtype: torch.dtype
) -> Factors:
    a, b = (factor.to(device) for factor in factors)
    if "router" in site:
        return Factors(a, b)
    if "gate_up" in site:  # interleaved, like the weights
        b = b.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
    return Factors(Matrices.of(a.to(dtype)), Matrices.of(b.to(dtype)))


def _each(upload: Callable[[Piece], None], pieces: list[Piece], description: str) -> None:
    with (
        console.progress(description, len(pieces)) as advance,
        ThreadPoolExecutor(min(hardware.usable_cores(), MOST_THREADS)) as pool,
    ):
        for _ in pool.map(upload, pieces):
            advance(1)
