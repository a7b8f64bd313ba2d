"""The sizes that the tiles, the kernels and the recorder agree on."""

from moekit.ops import PAGE_SIZE
from moekit.quant import BLOCK_SIZE
from moekit.quant.formats import BLOCK_FORMATS

CACHE_LINE = 64

ROUNDING_MAGIC = 1.5 * 2**23
"""Adding this to a small float32 leaves the nearest integer in its low bits."""

PANEL_SIZE = 32
"""Output columns that one tile computes. Matrices are padded to whole panels and blocks."""

K_STEP_BYTES = 4 * PANEL_SIZE
"""A step holds four bytes of every column of a panel: one 32-bit lane each."""

SCALE_BYTES = 2 * PANEL_SIZE
"""A panel's block has one float16 scale for each column, and then any minima likewise."""

NUM_PLANES = 4
"""A block's steps are dealt over this many planes: a core reads several streams faster than one."""

SCALE_OFFSET, ZERO_POINT_OFFSET, ACT_BLOCK_BYTES = BLOCK_SIZE, BLOCK_SIZE + 4, BLOCK_SIZE + 20
"""A block of activations: int8 values, a float32 scale, and up to four 32-bit zero-point terms."""

SUM_OFFSET = ZERO_POINT_OFFSET + 4
"""Four bits need one such term. The next place holds the block's sum, for a weight's minimum."""

MAX_GROUP_ROWS = 192
"""The most rows that one task multiplies by a panel, so that they stay in the L2 cache."""

LORA_SHRINK_ROWS = 16
"""The rows of a group that one task takes through an adapter's first factor."""

KV_SPLIT_SIZE = 4 * PAGE_SIZE
"""Attention takes a softmax over each span of keys, then folds the spans in order."""

QUERY_ROWS = 48
"""Query rows (tokens times the heads that share their keys) that one attention task aims for."""

MAX_PARTIAL_ROWS = 512
"""A step with at most this many (token, span) pairs shares its spans out among the threads."""

PARTIAL_HEADER = 16
"""Floats in front of the values of one query's partial result."""

SCORE_STRIDE = KV_SPLIT_SIZE + 32
"""Between queries' scores for a span. It is no power of two, to spread them over the cache."""

NUM_TILE_FIELDS = 6
"""Integers that describe one attention tile."""

SYNC_STATE_SIZE = 48
"""Integers in which threads post a step's progress: a few, on cache lines of their own."""


def pad_to_panel(size: int) -> int:
    """Round a width up to whole panels, which are also whole blocks."""
    return -(-size // PANEL_SIZE) * PANEL_SIZE


def block_plane_bytes(kind: str) -> int:
    """Bytes that one block of a panel has in each plane."""
    return PANEL_SIZE * BLOCK_SIZE * BLOCK_FORMATS[kind].bits // 8 // NUM_PLANES


def block_scale_bytes(kind: str) -> int:
    return SCALE_BYTES * BLOCK_FORMATS[kind].num_params


def kv_head_bytes(head_size: int) -> int:
    """Bytes of one head in a cache page: int16 keys and values, each with a float32 scale."""
    return 2 * PAGE_SIZE * (2 * pad_to_panel(head_size) + 4)
