"""Round-to-nearest (RTN) quantisation, with a search for the scale of each block."""

import numpy as np
from numba import njit

from moekit.quant import BLOCK_SIZE
from moekit.quant.formats import BLOCK_FORMATS, QuantizedMatrix

PEAK_LEVELS = {
    "q4": np.linspace(-9.2, -6.8, 13, dtype=np.float32),
    "q8": np.linspace(-127, -120, 8, dtype=np.float32),
}
"""Each candidate scale maps a block's peak, its weight of largest magnitude, to one of these.

A peak that lands beyond the format's lowest level is clamped to it.
"""

BLOCKS_PER_BATCH = 128
"""This many blocks are searched side by side, in the innermost loop, so that it vectorises."""


def quantize(matrix: np.ndarray, quant_type: str) -> QuantizedMatrix:
    """Quantise a float32 matrix, whose rows are padded with zeros to whole blocks.

    A block that holds NaN or huge values gets a scale that is not finite.
    """
    if padding := -matrix.shape[1] % BLOCK_SIZE:
        matrix = np.pad(matrix, [(0, 0), (0, padding)])
    blocks = np.ascontiguousarray(matrix).reshape(-1, BLOCK_SIZE)
    block_format = BLOCK_FORMATS[quant_type]
    assert block_format.levels is not None
    min_level, max_level = map(np.float32, block_format.levels)
    zero_point = np.float32(block_format.zero_point)

    scales = np.empty(len(blocks), np.float32)
    _search_scales(blocks, PEAK_LEVELS[quant_type], min_level, max_level, scales)
    with np.errstate(over="ignore"):
        fp16_scales = scales.astype(np.float16)
    codes = np.empty(blocks.shape, np.uint8)
    _round_blocks(blocks, fp16_scales.astype(np.float32), min_level, max_level, zero_point, codes)
    return QuantizedMatrix(
        quant_type,
        codes.reshape(len(matrix), -1, BLOCK_SIZE),
        fp16_scales.reshape(len(matrix), -1, 1),
    )


@njit(nogil=True, error_model="numpy")
def _search_scales(
    blocks: np.ndarray,
    peak_levels: np.ndarray,
    min_level: np.float32,
    max_level: np.float32,
    scales: np.ndarray,
) -> None:
    """Fill `scales` with the candidate that gives each block the least weighted squared error.

    Large weights matter most, so a weight's importance is its square plus the block's mean square.
    """
    normalized = np.empty((BLOCK_SIZE, BLOCKS_PER_BATCH), np.float32)  # Divided by the peak.
    importance = np.empty((BLOCK_SIZE, BLOCKS_PER_BATCH), np.float32)
    scratch = np.empty((6, BLOCKS_PER_BATCH), np.float32)
    peak = scratch[0]
    sum_squares = scratch[1]
    error_dot_level = scratch[2]
    level_dot_level = scratch[3]
    error_dot_error = scratch[4]
    best_loss = scratch[5]
    for start in range(0, len(blocks), BLOCKS_PER_BATCH):
        batch = blocks[start : start + BLOCKS_PER_BATCH]
        best_scale = scales[start : start + BLOCKS_PER_BATCH]
        num_blocks = len(batch)
        for b in range(num_blocks):
            for i in range(BLOCK_SIZE):
                normalized[i, b] = batch[b, i]
            peak[b] = 1e-30
            sum_squares[b] = 0
            best_loss[b] = np.inf
            best_scale[b] = np.nan
        for i in range(BLOCK_SIZE):
            for b in range(num_blocks):
                peak[b] = normalized[i, b] if abs(normalized[i, b]) > abs(peak[b]) else peak[b]
        for i in range(BLOCK_SIZE):
            for b in range(num_blocks):
                normalized[i, b] /= peak[b]
                sum_squares[b] += normalized[i, b] * normalized[i, b]
        for i in range(BLOCK_SIZE):
            for b in range(num_blocks):
                mean_square = sum_squares[b] * np.float32(1 / BLOCK_SIZE)
                importance[i, b] = normalized[i, b] * normalized[i, b] + mean_square

        for peak_level in peak_levels:
            for b in range(num_blocks):
                error_dot_level[b] = 0
                level_dot_level[b] = 1e-9
                error_dot_error[b] = 0
            for i in range(BLOCK_SIZE):
                for b in range(num_blocks):
                    exact = normalized[i, b] * peak_level
                    emphasis = importance[i, b]
                    level = round_and_clamp(exact, min_level, max_level)
                    error = exact - level
                    error_dot_level[b] += emphasis * error * level
                    level_dot_level[b] += emphasis * level * level
                    error_dot_error[b] += emphasis * error * error
            for b in range(num_blocks):
                # With the levels fixed, least squares multiplies the scale by 1 + correction.
                correction = error_dot_level[b] / level_dot_level[b]
                remaining = error_dot_error[b] - correction * error_dot_level[b]
                loss = remaining / (peak_level * peak_level)
                if loss < best_loss[b]:
                    best_loss[b] = loss
                    best_scale[b] = (np.float32(1) + correction) * peak[b] / peak_level


@njit(inline="always")
def round_and_clamp(exact: np.float32, min_level: np.float32, max_level: np.float32) -> np.float32:
    level: np.float32 = np.rint(exact)
    level = level if level > min_level else min_level
    return level if level < max_level else max_level


@njit(nogil=True, error_model="numpy")
def _round_blocks(
    blocks: np.ndarray,
    scales: np.ndarray,
    min_level: np.float32,
    max_level: np.float32,
    zero_point: np.float32,
    codes: np.ndarray,
) -> None:
    for b in range(len(blocks)):
        inv_scale = np.float32(1) / scales[b] if scales[b] else np.float32(0)
        for i in range(blocks.shape[1]):
            level = round_and_clamp(blocks[b, i] * inv_scale, min_level, max_level)
            codes[b, i] = np.int32(level + zero_point)
