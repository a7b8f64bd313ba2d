"""Rounding weights to blocks. Each block tries several scales and keeps the least error."""

import numpy as np
from numba import njit

from moekit.weights import BLOCK
from moekit.weights.blocks import Blocks

PEAK_LEVELS = {
    4: np.linspace(-9.2, -6.8, 13, dtype=np.float32),
    8: np.linspace(-127, -120, 8, dtype=np.float32),
}
"""The levels on which a block's largest value may land. Past the last one it is clipped."""

LEVELS = {4: (-8, 7), 8: (-127, 127)}
BATCH = 128
"""Blocks that are searched side by side, which is the loop that vectorises."""


def quantise(matrix: np.ndarray, bits: int) -> Blocks:
    """Round a float32 matrix whose width is whole blocks. A scale is not finite if it failed."""
    values = np.ascontiguousarray(matrix).reshape(-1, BLOCK)
    scales, codes = np.empty(len(values), np.float32), np.empty(values.shape, np.uint8)
    lowest, highest = map(np.float32, LEVELS[bits])
    _search(values, PEAK_LEVELS[bits], lowest, highest, scales)
    with np.errstate(over="ignore"):
        halves = scales.astype(np.float16)
    _round(values, halves.astype(np.float32), lowest, highest, np.float32(2 ** (bits - 1)), codes)
    return Blocks(codes.reshape(len(matrix), -1, BLOCK), halves.reshape(len(matrix), -1), bits)


@njit(nogil=True, error_model="numpy")
def _search(
    values: np.ndarray,
    peak_levels: np.ndarray,
    lowest: np.float32,
    highest: np.float32,
    scales: np.ndarray,
) -> None:
    columns, work = np.empty((BLOCK, BATCH), np.float32), np.empty((6, BATCH), np.float32)
    peak, inverse, overlap, norm, error, least = (
        work[0],
        work[1],
        work[2],
        work[3],
        work[4],
        work[5],
    )
    for first in range(0, len(values), BATCH):
        batch, best = values[first : first + BATCH], scales[first : first + BATCH]
        count = len(batch)
        for b in range(count):
            for i in range(BLOCK):
                columns[i, b] = batch[b, i]
            peak[b], least[b], best[b] = 1e-30, np.inf, np.nan
        for i in range(BLOCK):
            for b in range(count):
                peak[b] = columns[i, b] if abs(columns[i, b]) > abs(peak[b]) else peak[b]
        for peak_level in peak_levels:
            for b in range(count):
                inverse[b], overlap[b], norm[b], error[b] = peak_level / peak[b], 0, 1e-9, 0
            for i in range(BLOCK):
                for b in range(count):
                    exact = columns[i, b] * inverse[b]
                    level = np.rint(exact)
                    level = level if level > lowest else lowest
                    level = level if level < highest else highest
                    overlap[b] += (exact - level) * level
                    norm[b] += level * level
                    error[b] += (exact - level) * (exact - level)
            for b in range(count):
                # For these levels, least squares corrects the scale by overlap / norm.
                correction = overlap[b] / norm[b]
                left = (error[b] - correction * overlap[b]) / (peak_level * peak_level)
                if left < least[b]:
                    least[b], best[b] = left, (np.float32(1) + correction) / inverse[b]


@njit(nogil=True, error_model="numpy")
def _round(
    values: np.ndarray,
    scales: np.ndarray,
    lowest: np.float32,
    highest: np.float32,
    zero: np.float32,
    codes: np.ndarray,
) -> None:
    for b in range(len(values)):
        inverse = np.float32(1) / scales[b] if scales[b] else np.float32(0)
        for i in range(values.shape[1]):
            level = np.rint(values[b, i] * inverse)
            level = level if level > lowest else lowest
            codes[b, i] = np.int32((level if level < highest else highest) + zero)
