"""Blocks of weights in the order that the tiles read them.

A matrix is cut into panels of 32 rows. For each block, a panel holds its rows' scales, then
steps of four codes from each row in turn. In four bits, two steps share their bytes.
"""

import math
from dataclasses import dataclass

import numpy as np

from moekit.ops.cpu.layout import PANEL, SCALE_BYTES, block_bytes, padded
from moekit.weights import BLOCK
from moekit.weights.blocks import Blocks


@dataclass(frozen=True)
class Panels:
    """A packed matrix, or a stack of them. `shape` is what it was before padding."""

    data: np.ndarray
    shape: tuple[int, ...]
    bits: int

    def __post_init__(self) -> None:
        if self.data.shape != (packed_size(self.shape, self.bits),):
            raise ValueError(
                f"{self.data.shape} bytes do not hold {self.shape} in {self.bits} bits"
            )

    def expand(self) -> np.ndarray:
        """The float32 values that the codes stand for."""
        *stack, rows, width = self.shape
        blocks = self.data.reshape(-1, padded(width) // BLOCK, block_bytes(self.bits))
        scales = blocks[..., :SCALE_BYTES].view(np.float16).transpose(0, 2, 1)
        steps = blocks[..., SCALE_BYTES:].reshape(*blocks.shape[:2], -1, 1, PANEL, 4)
        if self.bits == 4:
            steps = np.concatenate([steps & 15, steps >> 4], 3)
        codes = steps.transpose(0, 4, 1, 2, 3, 5).reshape(-1, blocks.shape[1], BLOCK)
        values = Blocks(codes, scales.reshape(codes.shape[:2]), self.bits).expand()
        return values.reshape(*stack, padded(rows), -1)[..., :rows, :width]


def packed_size(shape: tuple[int, ...], bits: int) -> int:
    *stack, rows, width = shape
    return math.prod(stack) * padded(rows) // PANEL * padded(width) // BLOCK * block_bytes(bits)


def pack(rows: np.ndarray, bits: int) -> np.ndarray:
    """Quantise float32 rows into whole panels. Raises `OverflowError` if no scale fits a block."""
    from moekit.weights.quantise import quantise  # imports Numba, which a warm start never needs

    padding = [(0, padded(size) - size) for size in rows.shape]
    blocks = quantise(np.pad(rows, padding) if np.any(padding) else rows, bits)
    if not np.isfinite(blocks.scales).all():
        raise OverflowError
    steps = blocks.codes.view(np.uint32)
    if bits == 4:
        steps = steps[..., 0::2] | steps[..., 1::2] << 4
    count = steps.shape[1]
    out = np.empty((len(steps) // PANEL, count, block_bytes(bits)), np.uint8)
    out[..., :SCALE_BYTES].view(np.float16)[:] = blocks.scales.reshape(-1, PANEL, count).mT
    by_step = steps.reshape(len(out), PANEL, count, -1).transpose(0, 2, 3, 1)
    out[..., SCALE_BYTES:].view(np.uint32).reshape(by_step.shape, copy=False)[:] = by_step
    return out.reshape(-1)
