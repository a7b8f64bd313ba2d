"""Grouped products with one very short side, as an adapter's are. They wait only on memory.

A task is one tile of rows, which share an expert, or for `outer`, all of one expert's rows.
"""

from moekit.backends.cpu.kernel_args import Float32Ptr
from moekit.backends.cpu.kernels.registry import kernel_work
from moekit.backends.cpu.kernels.simd import LANES, lane_sum, load, multiply_add, splat
from moekit.backends.cpu.train.kernel_args import (
    GROUP_TILE_ROWS,
    TILE_COLUMNS,
    GroupedExpandArgs,
    GroupedShrinkArgs,
    GroupedWgradArgs,
)
from moekit.backends.cpu.train.matmul import fill_zeros, load_rows, matmul_accumulate, store_rows


@kernel_work
def grouped_shrink(a: GroupedShrinkArgs, tile: int, scratch: Float32Ptr) -> None:
    """`short = wide @ factor.T`, four ranks at a time."""
    p, first = a.operands, tile * GROUP_TILE_ROWS
    for row in range(first, first + GROUP_TILE_ROWS):
        load_rows(p.wide, row, 1, 1, scratch, 1, p.size)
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
        store_rows(sums, 0, p.short, row, 1, 1)


@kernel_work
def grouped_expand(a: GroupedExpandArgs, tile: int, scratch: Float32Ptr) -> None:
    """`wide += short @ factor`"""
    p, first, wide = a.operands, tile * GROUP_TILE_ROWS, scratch[GROUP_TILE_ROWS * TILE_COLUMNS :]
    load_rows(p.short, first, 1, GROUP_TILE_ROWS, scratch, GROUP_TILE_ROWS, TILE_COLUMNS)
    load_rows(p.wide, first, 1, GROUP_TILE_ROWS, wide, GROUP_TILE_ROWS, p.size)
    factor = p.factors[a.owners[tile] * p.rank * p.size :]
    matmul_accumulate(
        wide, GROUP_TILE_ROWS, p.size, scratch, TILE_COLUMNS, 1, factor, p.short.width
    )
    store_rows(wide, p.size, p.wide, first, 1, GROUP_TILE_ROWS)


@kernel_work
def grouped_wgrad(a: GroupedWgradArgs, expert: int, scratch: Float32Ptr) -> None:
    """`factor = short.T @ wide`"""
    p, wide = a.operands, scratch[GROUP_TILE_ROWS * TILE_COLUMNS :]
    factor = p.factors[expert * p.rank * p.size :]
    fill_zeros(factor, p.rank * p.size)
    for first in range(a.ends[expert - 1] if expert else 0, a.ends[expert], GROUP_TILE_ROWS):
        load_rows(p.short, first, 1, GROUP_TILE_ROWS, scratch, GROUP_TILE_ROWS, TILE_COLUMNS)
        load_rows(p.wide, first, 1, GROUP_TILE_ROWS, wide, GROUP_TILE_ROWS, p.size)
        matmul_accumulate(factor, p.rank, p.size, scratch, 1, TILE_COLUMNS, wide, GROUP_TILE_ROWS)
