"""The shapes in which the kernels cut their work. A table, so that nobody waits for autotuning."""

import math
from typing import NamedTuple

from moekit.ops.cuda.gpu import HOPPER, Gpu
from moekit.weights import BITS


class Tile(NamedTuple):
    rows: int  # of activations
    columns: int  # of the result, which are rows of the weights
    depth: int
    warps: int
    stages: int


ANY = math.inf
Table = dict[str, dict[float, Tile]]
"""For each kind of weights, the tile for up to so many rows through one matrix."""

ON_HOPPER: Table = {
    "f32": {ANY: Tile(32, 32, 64, 4, 3)},
    "bf16": {
        16: Tile(16, 128, 128, 4, 5),
        64: Tile(64, 128, 128, 4, 4),
        ANY: Tile(128, 256, 64, 8, 3),
    },
    "fp8": {64: Tile(64, 128, 128, 4, 6), ANY: Tile(128, 256, 128, 8, 3)},
    "blocks": {
        32: Tile(32, 64, 128, 4, 4),
        64: Tile(64, 64, 128, 4, 4),
        768: Tile(128, 128, 64, 4, 4),
        ANY: Tile(256, 128, 64, 8, 4),
    },
}
ELSEWHERE: Table = {
    "f32": {ANY: Tile(32, 32, 64, 4, 3)},
    "bf16": {32: Tile(32, 64, 128, 4, 4), ANY: Tile(128, 128, 64, 8, 3)},
    "fp8": {32: Tile(32, 64, 256, 4, 4), ANY: Tile(128, 128, 128, 8, 3)},
    "blocks": {32: Tile(32, 64, 128, 4, 4), ANY: Tile(128, 128, 64, 8, 3)},
}
"""These fit in the 99 kB of shared memory that the smallest chips have."""

VECTOR_ROWS = 2
"""Up to this many tokens, each choice of an expert is a product with one vector."""

NARROWEST = 64

BUSY_EXPERT = 1.4
"""Tiles are chosen for an expert with this many times the mean number of rows."""


def product_tile(gpu: Gpu, kind: str, rows_each: float) -> Tile:
    return next(tile for most, tile in _tiles(gpu, kind).items() if rows_each <= most)


def factor_tile(rows: int) -> Tile:
    """For LoRA's factors. They are floats, which would overflow a tile that is sized for codes."""
    return Tile(rows, 64, 32 if rows > 128 else 64, 4, 3)


def tile_of_height(gpu: Gpu, kind: str, rows: int) -> Tile:
    return next(tile for tile in _tiles(gpu, kind).values() if tile.rows == rows)


def outer_tile(gpu: Gpu, kind: str, rows: int, columns: int, multiple: int) -> Tile:
    """For a weight's gradient, which sums over activations that come in such multiples."""
    tile = fitted(_tiles(gpu, kind)[ANY], columns, multiple)
    return tile._replace(rows=min(tile.rows, _covering(rows)))


def fitted(tile: Tile, columns: int, depth: int) -> Tile:
    """No larger than the matrix needs, which for an adapter's factor is little."""
    if columns < tile.columns or columns % tile.columns == 128:
        tile = tile._replace(columns=min(_covering(columns), tile.columns, 128), warps=4)
    return tile._replace(depth=min(tile.depth, _covering(depth)))


def _covering(size: int) -> int:
    """The least side of a tile that covers it."""
    return max(1 << (size - 1).bit_length(), 16)


def _tiles(gpu: Gpu, kind: str) -> dict[float, Tile]:
    table = ON_HOPPER if gpu.capability == HOPPER else ELSEWHERE
    return table["blocks" if kind in BITS else kind]


def narrowed(tile: Tile, gpu: Gpu, row_tiles: int, columns: int) -> Tile:
    """Fewer columns, as long as the product would leave half of the chip idle."""
    while (
        tile.columns > NARROWEST and 2 * row_tiles * columns <= gpu.multiprocessors * tile.columns
    ):
        tile = tile._replace(columns=tile.columns // 2, warps=4)
    return tile


class AttentionTile(NamedTuple):
    queries: int  # tokens times the heads that share their keys
    warps: int
    stages: int


def attention_tile(gpu: Gpu, longest: int, group: int, head_bytes: int) -> AttentionTile:
    """For chunks of up to `longest` tokens, and heads of so many bytes."""
    least = _covering(group)
    if head_bytes > 256:
        return AttentionTile(least, 4, 1)
    # Looking up a page takes a stage of its own, so five stages keep two pages in flight.
    stages = 5 if gpu.capability == HOPPER else 3
    if longest * group <= 64:
        return AttentionTile(least, 4, stages)
    return AttentionTile(max(least, 128), 8, stages)
