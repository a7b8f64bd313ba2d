"""The sizes and memory layouts that the microkernels, the kernels and `CpuOps` agree on."""

from moekit.ops import PAGE_SIZE
from moekit.quant import BLOCK_SIZE
from moekit.quant.formats import BLOCK_FORMATS

CACHE_LINE = 64

ROUNDING_MAGIC = 1.5 * 2**23
"""Adding this to a small float32 leaves the nearest integer in its low bits."""

# Packed weights, which `weights.py` describes

PANEL_SIZE = 32
"""A microkernel computes this many output columns. Weights are padded to panels and blocks."""

K_STEP_BYTES = 4 * PANEL_SIZE
"""A k-step holds four bytes, or one 32-bit SIMD lane, for each output column of a panel."""

K_STEPS_PER_BLOCK = BLOCK_SIZE // 4

SCALE_BYTES = 2 * PANEL_SIZE
"""A panel's block has one float16 scale for each column. Any mins follow in the same way."""

NUM_PLANES = 4
"""A block's k-steps go to this many planes, as a core reads several streams faster than one."""

# Quantised activations

SCALE_OFFSET = BLOCK_SIZE
ZERO_POINT_OFFSET = SCALE_OFFSET + 4
ACT_BLOCK_BYTES = ZERO_POINT_OFFSET + 16
"""A block of activations has int8 values, a float32 scale and up to four zero-point terms."""

SUM_OFFSET = ZERO_POINT_OFFSET + 4
"""4-bit weights need only one such term. The block's sum follows it, to multiply a weight's min."""

# Grouped matmuls

MAX_GROUP_ROWS = 192
"""One task multiplies at most this many rows by a panel, so that they stay in the L2 cache."""

NUM_GROUP_FIELDS = 3
GROUP_MATRIX, GROUP_FIRST_ROW, GROUP_NUM_ROWS = range(NUM_GROUP_FIELDS)
"""These index the integers that describe one group in a `GroupTable`."""

LORA_SHRINK_ROWS = 16
"""One task multiplies this many rows of a group by LoRA's A matrix."""

# Attention

KV_SPLIT_SIZE = 4 * PAGE_SIZE
"""Attention takes a softmax over each split of this many keys, then merges the splits in order."""

QUERY_ROWS = 48
"""An attention task aims for this many query rows (tokens times query heads for one KV head)."""

MAX_PARTIAL_ROWS = 512
"""Only a step with at most this many (token, split) pairs can run its splits in parallel."""

PARTIAL_HEADER = 16
"""This many floats come before the values in one query's partial result."""

SCORE_STRIDE = KV_SPLIT_SIZE + 32
"""This separates two queries' scores. A power of two would crowd them into few cache sets."""

NUM_TILE_FIELDS = 6
"""This many integers describe one tile of attention."""

# The thread pool

SYNC_STATE_SIZE = 48
"""The threads share this many integers, so that each of their counters has its own cache lines."""


def pad_to_panel(size: int) -> int:
    """Round a size up to whole panels, which are also whole blocks."""
    return -(-size // PANEL_SIZE) * PANEL_SIZE


def block_plane_bytes(quant_type: str) -> int:
    """Return the bytes of codes that one block of a panel has in each plane."""
    return PANEL_SIZE * BLOCK_SIZE * BLOCK_FORMATS[quant_type].bits // 8 // NUM_PLANES


def block_scale_bytes(quant_type: str) -> int:
    """Return the bytes of scales, and of any mins, in one block of a panel."""
    return SCALE_BYTES * BLOCK_FORMATS[quant_type].num_params


def kv_head_bytes(key_dim: int, value_dim: int) -> int:
    """Return one KV head's bytes in a page: int16 keys and values, each with a float32 scale."""
    return 2 * PAGE_SIZE * (pad_to_panel(key_dim) + pad_to_panel(value_dim) + 4)
