"""Blocks of weights in the order that the tiles read them.

A matrix is cut into panels of 32 rows. A block of a panel is 32 scales and eight steps, each with
four codes of every row in turn; in four bits, two steps share their bytes. A matrix holds all its
scales and then its planes, over which every block's steps are dealt.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from moekit.ops.cpu.arguments import Address, Matrices
from moekit.ops.cpu.layout import PANEL, PLANES, SCALE_BYTES, padded, plane_bytes
from moekit.weights import BLOCK, Shape


@dataclass(frozen=True)
class Panels:
    """A packed matrix, or a stack of them. `shape` is what it was before padding."""

    data: np.ndarray
    shape: Shape
    bits: int

    def __post_init__(self) -> None:
        if self.data.shape != (packed_size(self.shape, self.bits),):
            raise ValueError(f"{self.data.size} bytes are not {self.shape} in {self.bits} bits")

    def for_kernels(self, multiply: Address = 0) -> Matrices:
        outputs, width = map(padded, self.shape[-2:])
        return Matrices(
            self.data, outputs // PANEL, width // BLOCK, plane_bytes(self.bits), multiply
        )

    def parts(self) -> tuple[np.ndarray, np.ndarray]:
        """Views of each matrix's scales, `[panels, blocks, PANEL]`, and of its planes' bytes."""
        matrices, blocks = self.data.reshape(math.prod(self.shape[:-2]), -1), _blocks(self.shape)
        scales, codes = np.split(matrices, [blocks * SCALE_BYTES], 1)
        grid = len(matrices), padded(self.shape[-2]) // PANEL, -1, PANEL
        return scales.view(np.float16).reshape(grid), codes


def packed_size(shape: Shape, bits: int) -> int:
    return math.prod(shape[:-2]) * _blocks(shape) * (SCALE_BYTES + PLANES * plane_bytes(bits))


def pack_rows(
    rows: np.ndarray, matrix: int, first: int, shape: Shape, bits: int
) -> list[tuple[int, np.ndarray]]:
    """Quantise a matrix's float32 rows from a panel's `first` on, as pieces and their offsets.

    Raises `OverflowError` if no scale fits a block.
    """
    from moekit.weights.quantise import quantise  # imports Numba, which a warm start never needs

    padding = [(0, padded(size) - size) for size in rows.shape]
    blocks = quantise(np.pad(rows, padding) if np.any(padding) else rows, bits)
    if not np.isfinite(blocks.scales).all():
        raise OverflowError
    steps, count = blocks.codes.view(np.uint32), blocks.scales.shape[1]
    if bits == 4:
        steps = steps[..., 0::2] | steps[..., 1::2] << np.uint32(4)
    planes = steps.reshape(-1, PANEL, count, bits // PLANES, PLANES).transpose(4, 0, 2, 3, 1)
    scales = blocks.scales.reshape(-1, PANEL, count).mT

    start, before = matrix * packed_size(shape[-2:], bits), first // PANEL * count
    codes = start + _blocks(shape) * SCALE_BYTES
    pieces = [(start + before * SCALE_BYTES, scales.copy())]
    for index, plane in enumerate(planes):
        pieces.append((codes + (index * _blocks(shape) + before) * plane_bytes(bits), plane.copy()))
    return pieces


def unpack_matrix(data: Tensor, shape: Shape, bits: int) -> tuple[Tensor, Tensor]:
    """One packed matrix's int8 levels and their scales, by rows, on the device of its bytes."""
    rows, panels, split = shape[-2], padded(shape[-2]) // PANEL, _blocks(shape) * SCALE_BYTES
    scales = data[:split].view(torch.float16).view(panels, -1, PANEL).mT.flatten(0, 1)
    steps = data[split:].view(PLANES, panels, -1, bits // PLANES, PANEL, 1, 4)
    if bits == 4:
        steps = torch.cat([steps & 15, steps >> 4], -2)
    codes = steps.permute(1, 4, 2, 3, 0, 5, 6).reshape(len(scales), -1)
    return (codes - 2 ** (bits - 1)).view(torch.int8)[:rows], scales[:rows]


def _blocks(shape: Shape) -> int:
    """In all the panels of one matrix."""
    return padded(shape[-2]) // PANEL * (padded(shape[-1]) // BLOCK)
