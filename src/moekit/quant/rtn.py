"""Rounding weights to blocks. Each block tries several scales and keeps the least error."""

import numpy as np
from numba import njit

from moekit.quant import BLOCK_SIZE
from moekit.quant.formats import BLOCK_FORMATS, QuantizedMatrix

PEAK_LEVELS = {
    "q4": np.linspace(-9.2, -6.8, 13, dtype=np.float32),
    "q8": np.linspace(-127, -120, 8, dtype=np.float32),
}
"""The levels on which a block's largest value may land. Past the last one it is clipped."""

BATCH = 128
"""Blocks that are searched side by side, which is the loop that vectorises."""


def quantize(matrix: np.ndarray, quant_type: str) -> QuantizedMatrix:
    """Round a float32 matrix, padded to whole blocks. A scale is not finite if it failed."""
    if padding := -matrix.shape[1] % BLOCK_SIZE:
        matrix = np.pad(matrix, [(0, 0), (0, padding)])
    values = np.ascontiguousarray(matrix).reshape(-1, BLOCK_SIZE)
    scales, codes = np.empty(len(values), np.float32), np.empty(values.shape, np.uint8)
    block_format = BLOCK_FORMATS[quant_type]
    assert block_format.levels is not None
    lowest, highest, zero = map(np.float32, (*block_format.levels, block_format.zero_point))
    _search(values, PEAK_LEVELS[quant_type], lowest, highest, scales)
    with np.errstate(over="ignore"):
        halves = scales.astype(np.float16)
    _round(values, halves.astype(np.float32), lowest, highest, zero, codes)
    return QuantizedMatrix(
        quant_type, codes.reshape(len(matrix), -1, BLOCK_SIZE), halves.reshape(len(matrix), -1, 1)
    )


@njit(nogil=True, error_model="numpy")
def _search(
    values: np.ndarray,
    peak_levels: np.ndarray,
    lowest: np.float32,
    highest: np.float32,
    scales: np.ndarray,
) -> None:
    """Large weights matter most: an error counts by its value's square plus the mean square."""
    shares, importance = (
        np.empty((BLOCK_SIZE, BATCH), np.float32),
        np.empty((BLOCK_SIZE, BATCH), np.float32),
    )
    work = np.empty((6, BATCH), np.float32)
    peak, energy, overlap, norm, error, least = work[0], work[1], work[2], work[3], work[4], work[5]
    for first in range(0, len(values), BATCH):
        batch, best = values[first : first + BATCH], scales[first : first + BATCH]
        count = len(batch)
        for b in range(count):
            for i in range(BLOCK_SIZE):
                shares[i, b] = batch[b, i]
            peak[b], energy[b], least[b], best[b] = 1e-30, 0, np.inf, np.nan
        for i in range(BLOCK_SIZE):
            for b in range(count):
                peak[b] = shares[i, b] if abs(shares[i, b]) > abs(peak[b]) else peak[b]
        for i in range(BLOCK_SIZE):
            for b in range(count):
                shares[i, b] /= peak[b]
                energy[b] += shares[i, b] * shares[i, b]
        for i in range(BLOCK_SIZE):
            for b in range(count):
                importance[i, b] = shares[i, b] * shares[i, b] + energy[b] * np.float32(
                    1 / BLOCK_SIZE
                )

        for peak_level in peak_levels:
            for b in range(count):
                overlap[b], norm[b], error[b] = 0, 1e-9, 0
            for i in range(BLOCK_SIZE):
                for b in range(count):
                    exact, weight = shares[i, b] * peak_level, importance[i, b]
                    level = round_and_clamp(exact, lowest, highest)
                    overlap[b] += weight * (exact - level) * level
                    norm[b] += weight * level * level
                    error[b] += weight * (exact - level) * (exact - level)
            for b in range(count):
                # For these levels, least squares corrects the scale by overlap / norm.
                correction = overlap[b] / norm[b]
                left = (error[b] - correction * overlap[b]) / (peak_level * peak_level)
                if left < least[b]:
                    least[b], best[b] = left, (np.float32(1) + correction) * peak[b] / peak_level


@njit(inline="always")
def round_and_clamp(exact: np.float32, lowest: np.float32, highest: np.float32) -> np.float32:
    level: np.float32 = np.rint(exact)
    level = level if level > lowest else lowest
    return level if level < highest else highest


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
            codes[b, i] = np.int32(round_and_clamp(values[b, i] * inverse, lowest, highest) + zero)
