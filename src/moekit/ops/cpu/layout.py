"""The sizes that the tiles, the kernels and the recorder agree on."""

from moekit.ops import PAGE
from moekit.weights import BITS, BLOCK
from moekit.weights.blocks import factors_in

CACHE_LINE = 64

ROUNDER = 1.5 * 2**23
"""Adding this to a small float32 leaves the nearest integer in its low bits."""

PANEL = 32
"""Output columns that one tile computes. Matrices are padded to whole panels and blocks."""

STEP_BYTES = 4 * PANEL
"""A step holds four bytes of every column of a panel: one 32-bit lane each."""

SCALE_BYTES = 2 * PANEL
"""A panel's block has one float16 scale for each column, and then any minima likewise."""

PLANES = 4
"""A block's steps are dealt over this many planes: a core reads several streams faster than one."""

SCALE_OFFSET, START_OFFSET, ACTIVATION_BYTES = BLOCK, BLOCK + 4, BLOCK + 20
"""A block of activations: int8 values, a float32 scale, and up to four 32-bit zero-point terms."""

SUM_OFFSET = START_OFFSET + 4
"""Four bits need one such term. The next place holds the block's sum, for a weight's minimum."""

GROUP_ROWS = 192
"""The most rows that one task multiplies by a panel, so that they stay in the L2 cache."""

PROJECTED_ROWS = 16
"""The rows of a group that one task takes through an adapter's first factor."""

SPAN = 4 * PAGE
"""Attention takes a softmax over each span of keys, then folds the spans in order."""

QUERY_ROWS = 48
"""Query rows (tokens times the heads that share their keys) that one attention task aims for."""

PARTIAL_ROWS = 512
"""A step with at most this many (token, span) pairs shares its spans out among the threads."""

PARTIAL_HEADER = 16
"""Floats in front of the values of one query's partial result."""

STRIDE = SPAN + 32
"""Between queries' scores for a span. It is no power of two, to spread them over the cache."""

TILE_FIELDS = 6
"""Integers that describe one attention tile."""

BOARD_SIZE = 48
"""Integers in which threads post a step's progress: a few, on cache lines of their own."""


def padded(size: int) -> int:
    """Round a width up to whole panels, which are also whole blocks."""
    return -(-size // PANEL) * PANEL


def plane_bytes(kind: str) -> int:
    """Bytes that one block of a panel has in each plane."""
    return PANEL * BLOCK * BITS[kind] // 8 // PLANES


def factor_bytes(kind: str) -> int:
    return SCALE_BYTES * factors_in(kind)


def head_bytes(head_size: int) -> int:
    """Bytes of one head in a cache page: int16 keys and values, each with a float32 scale."""
    return 2 * PAGE * (2 * padded(head_size) + 4)
