"""Weights onto a GPU, a piece at a time, so that the host never holds the model."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from moekit import console, hardware
from moekit.checkpoint import formats
from moekit.checkpoint.packed import Packed, packed
from moekit.checkpoint.tensors import Band, Checkpoint, bands, parameter_shapes
from moekit.config import ModelConfig
from moekit.ops.cpu.panels import unpack_matrix
from moekit.ops.cuda.matrices import Matrices
from moekit.ops.interface import Factors

Weights = dict[str, Matrices | Tensor]
Piece = TypeVar("Piece")

MOST_THREADS = 4
"""Each holds a piece on the host, and its expansion on the GPU."""


def empty_weights(config: ModelConfig, kinds: formats.Kinds, device: torch.device) -> Weights:
    """Those that `kinds` has. A network's `gate` and `up` are one object, with rows interleaved."""
    result: Weights = {}
    for name, kind in kinds.items():
        shape, is_head = parameter_shapes(config)[name], name in ("embedding", "head")
        if formats.is_small(name, shape):
            result[name] = torch.empty(shape, dtype=torch.float32, device=device)
        elif name.endswith(".up"):
            result[name] = result[name.removesuffix("up") + "gate"]
        else:
            result[name] = Matrices.empty(kind, shape, device, name.endswith(".gate"), is_head)
    return result


def gpu_sizes(config: ModelConfig, kinds: formats.Kinds) -> dict[str, int]:
    """Each parameter's bytes."""
    shapes = empty_weights(config, kinds, torch.device("meta"))
    return {name: w.nbytes // (1 + name.endswith((".gate", ".up"))) for name, w in shapes.items()}


def upload_weights(
    checkpoint: Checkpoint, config: ModelConfig, weights: str, device: torch.device, routed: bool
) -> Weights:
    """With or without the routed experts."""
    kinds = formats.kinds_of(config, weights, checkpoint.kinds).items()
    targets = empty_weights(
        config,
        {name: kind for name, kind in kinds if routed or not formats.is_routed(name)},
        device,
    )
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
        upload_blocks(packed(checkpoint, config, weights), {n: targets[n] for n in in_blocks})
    _each(upload_band, floats, f"Loading onto {device}")
    return targets


def upload_blocks(file: Packed, targets: Weights) -> None:
    """From the CPU's packed file, so both have the same values and they are rounded once."""

    def upload_matrix(piece: tuple[str, int]) -> None:
        name, matrix = piece
        target, (path, layout, _) = targets[name], file.holding(name)
        offset, size, stride, *_ = layout.places[name]
        assert isinstance(target, Matrices)
        # Read, rather than map: mapped pages would count against the process's memory.
        data = np.fromfile(path, np.uint8, size, offset=offset + matrix * stride)
        upload_panels(data, target, matrix, name.endswith(".up"))

    pieces = [(name, m) for name, w in targets.items() for m in range(math.prod(w.shape[:-2]))]
    _each(upload_matrix, pieces, "Loading the blocks")


def upload_panels(data: np.ndarray, target: Matrices, matrix: int, is_up: bool) -> None:
    """One matrix as the CPU has it, which the GPU rearranges for itself."""
    panels = torch.tensor(data, device=target.values.device)
    rows = target.span(matrix, 0, target.shape[-2], is_up)
    target.write_blocks(rows, *unpack_matrix(panels, target.shape, target.kind))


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
