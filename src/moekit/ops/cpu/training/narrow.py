"""Grouped products with one very short side, as an adapter's are. They wait only on memory.

A task is one tile of rows, which share an expert, or for `outer`, all of one expert's rows.
"""

from moekit.ops.cpu.arguments import Floats
from moekit.ops.cpu.kernels.registry import work
from moekit.ops.cpu.kernels.vectors import LANES, lane_sum, load, multiply_add, splat
from moekit.ops.cpu.training.arguments import GROUP_TILE, TILE_COLUMNS, Narrow, Outer, Widen
from moekit.ops.cpu.training.tile import add_product, clear, fetch, put


@work
def narrow(a: Narrow, tile: int, scratch: Floats) -> None:
    """`short = wide @ factor.T`, four ranks at a time."""
    p, first = a.operands, tile * GROUP_TILE
    for row in range(first, first + GROUP_TILE):
        fetch(p.wide, row, 1, 1, scratch, 1, p.size)
        sums = scratch[p.size :]
        for k in range(0, p.rank, 4):
            factor = p.factors[(a.owners[tile] * p.rank + k) * p.size :]
            s0 = s1 = s2 = s3 = splat(0.0)
            for i in range(0, p.size, LANES):
                values = load(scratch, i)
                s0 = multiply_add(values, load(factor, i), s0)
                s1 = multiply_add(values, load(factor, p.size + i), s1)
                s2 = multiply_add(values, load(factor, 2 * p.size + i), s2)
                s3 = multiply_add(values, load(factor, 3 * p.size + i), s3)
            sums[k], sums[k + 1] = lane_sum(s0), lane_sum(s1)
            sums[k + 2], sums[k + 3] = lane_sum(s2), lane_sum(s3)
        put(sums, 0, p.short, row, 1, 1)


@work
def widen(a: Widen, tile: int, scratch: Floats) -> None:
    """`wide += short @ factor`"""
    p, first, wide = a.operands, tile * GROUP_TILE, scratch[GROUP_TILE * TILE_COLUMNS :]
    fetch(p.short, first, 1, GROUP_TILE, scratch, GROUP_TILE, TILE_COLUMNS)
    fetch(p.wide, first, 1, GROUP_TILE, wide, GROUP_TILE, p.size)
    factor = p.factors[a.owners[tile] * p.rank * p.size :]
    add_product(wide, GROUP_TILE, p.size, scratch, TILE_COLUMNS, 1, factor, p.short.width)
    put(wide, p.size, p.wide, first, 1, GROUP_TILE)


@work
def outer(a: Outer, expert: int, scratch: Floats) -> None:
    """`factor = short.T @ wide`"""
    p, wide = a.operands, scratch[GROUP_TILE * TILE_COLUMNS :]
    factor = p.factors[expert * p.rank * p.size :]
    clear(factor, p.rank * p.size)
    for first in range(a.ends[expert - 1] if expert else 0, a.ends[expert], GROUP_TILE):
        fetch(p.short, first, 1, GROUP_TILE, scratch, GROUP_TILE, TILE_COLUMNS)
        fetch(p.wide, first, 1, GROUP_TILE, wide, GROUP_TILE, p.size)
        add_product(factor, p.rank, p.size, scratch, 1, TILE_COLUMNS, wide, GROUP_TILE)
