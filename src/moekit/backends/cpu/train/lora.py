"""Grouped matmuls in which one dimension is as small as a LoRA rank. They are memory-bound.

A task is one tile of rows that share an expert, or for wgrad, all of one expert's rows.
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
def grouped_shrink(args: GroupedShrinkArgs, tile: int, scratch: Float32Ptr) -> None:
    """Compute `low_rank = wide @ weight.T`, four output columns at a time."""
    operands = args.operands
    width = operands.padded_width
    first_row = tile * GROUP_TILE_ROWS
    for row in range(first_row, first_row + GROUP_TILE_ROWS):
        load_rows(operands.wide, row, 1, 1, scratch, 1, width)
        sums = scratch[width:]
        for k in range(0, operands.padded_rank, 4):
            weight_row = args.tile_expert_ids[tile] * operands.padded_rank + k
            weight = operands.weights[weight_row * width :]
            sum0 = sum1 = sum2 = sum3 = splat(0.0)
            for i in range(0, width, LANES):
                values = load(scratch, i)
                sum0 = multiply_add(values, load(weight, i), sum0)
                sum1 = multiply_add(values, load(weight, width + i), sum1)
                sum2 = multiply_add(values, load(weight, 2 * width + i), sum2)
                sum3 = multiply_add(values, load(weight, 3 * width + i), sum3)
            sums[k], sums[k + 1] = lane_sum(sum0), lane_sum(sum1)
            sums[k + 2], sums[k + 3] = lane_sum(sum2), lane_sum(sum3)
        store_rows(sums, 0, operands.low_rank, row, 1, 1)


@kernel_work
def grouped_expand(args: GroupedExpandArgs, tile: int, scratch: Float32Ptr) -> None:
    """Compute `wide += low_rank @ weight`."""
    operands = args.operands
    width = operands.padded_width
    first_row = tile * GROUP_TILE_ROWS
    low_rank = scratch
    wide = scratch[GROUP_TILE_ROWS * TILE_COLUMNS :]
    load_rows(
        operands.low_rank, first_row, 1, GROUP_TILE_ROWS, low_rank, GROUP_TILE_ROWS, TILE_COLUMNS
    )
    load_rows(operands.wide, first_row, 1, GROUP_TILE_ROWS, wide, GROUP_TILE_ROWS, width)
    weight = operands.weights[args.tile_expert_ids[tile] * operands.padded_rank * width :]
    lora_rank = operands.low_rank.width
    matmul_accumulate(wide, GROUP_TILE_ROWS, width, low_rank, TILE_COLUMNS, 1, weight, lora_rank)
    store_rows(wide, width, operands.wide, first_row, 1, GROUP_TILE_ROWS)


@kernel_work
def grouped_wgrad(args: GroupedWgradArgs, expert: int, scratch: Float32Ptr) -> None:
    """Compute one expert's weight gradient, `low_rank.T @ wide`, into `operands.weights`."""
    operands = args.operands
    rank, width = operands.padded_rank, operands.padded_width
    low_rank = scratch
    wide = scratch[GROUP_TILE_ROWS * TILE_COLUMNS :]
    grad = operands.weights[expert * rank * width :]
    fill_zeros(grad, rank * width)
    start = args.expert_ends[expert - 1] if expert else 0
    for first_row in range(start, args.expert_ends[expert], GROUP_TILE_ROWS):
        load_rows(
            operands.low_rank,
            first_row,
            1,
            GROUP_TILE_ROWS,
            low_rank,
            GROUP_TILE_ROWS,
            TILE_COLUMNS,
        )
        load_rows(operands.wide, first_row, 1, GROUP_TILE_ROWS, wide, GROUP_TILE_ROWS, width)
        matmul_accumulate(grad, rank, width, low_rank, 1, TILE_COLUMNS, wide, GROUP_TILE_ROWS)
