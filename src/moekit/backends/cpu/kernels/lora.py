"""LoRA's shrink and expand matmuls, which run in float32 beside the quantised matmul."""

import numpy as np

from moekit.backends.cpu.kernel_args import Float32Ptr, LoraDelta, LoraShrinkArgs
from moekit.backends.cpu.kernels.intrinsics import cast_ptr
from moekit.backends.cpu.kernels.registry import kernel_helper, kernel_plan, kernel_work
from moekit.backends.cpu.kernels.simd import LANES, lane_sum, load, multiply_add, splat, store
from moekit.backends.cpu.layout import (
    ACT_BLOCK_BYTES,
    GROUP_FIRST_ROW,
    GROUP_MATRIX,
    GROUP_NUM_ROWS,
    LORA_SHRINK_ROWS,
    MAX_GROUP_ROWS,
    NUM_GROUP_FIELDS,
    PANEL_SIZE,
    SCALE_OFFSET,
)
from moekit.quant import BLOCK_SIZE

TASKS_PER_GROUP = MAX_GROUP_ROWS // LORA_SHRINK_ROWS


@kernel_plan
def plan_lora_shrink(args: LoraShrinkArgs) -> int:
    return args.groups.num_groups[0] * TASKS_PER_GROUP


@kernel_work
def lora_shrink(args: LoraShrinkArgs, task: int, scratch: Float32Ptr) -> None:
    """Dequantise a few rows of one group, and multiply them by its A matrix."""
    group = args.groups.table[NUM_GROUP_FIELDS * (task // TASKS_PER_GROUP) :]
    num_blocks = args.x.num_blocks
    width = num_blocks * BLOCK_SIZE
    first_row = group[GROUP_FIRST_ROW] + task % TASKS_PER_GROUP * LORA_SHRINK_ROWS
    group_stop = group[GROUP_FIRST_ROW] + group[GROUP_NUM_ROWS]
    for row in range(first_row, min(first_row + LORA_SHRINK_ROWS, group_stop)):
        for index in range(num_blocks):
            offset = (args.groups.input_rows[row] * num_blocks + index) * ACT_BLOCK_BYTES
            block = args.x.values[offset:]
            scale = cast_ptr(block[SCALE_OFFSET:], np.float32)[0]
            for i in range(0, BLOCK_SIZE, LANES):
                store(scratch, index * BLOCK_SIZE + i, load(block, i) * scale)
        for k in range(args.lora_rank):
            lora_a = args.lora_a[(group[GROUP_MATRIX] * args.lora_rank + k) * width :]
            left = right = splat(0.0)
            for i in range(0, width, 2 * LANES):
                left = multiply_add(load(scratch, i), load(lora_a, i), left)
                right = multiply_add(load(scratch, i + LANES), load(lora_a, i + LANES), right)
            args.out[row * args.lora_rank + k] = lane_sum(left + right)


@kernel_helper
def lora_expand(
    lora: LoraDelta,
    matrix: int,
    num_panels: int,
    panel: int,
    first_row: int,
    num_rows: int,
    out: Float32Ptr,
    stride: int,
) -> None:
    """Multiply the shrunk rows by one panel of a B matrix, and add the result to `out`."""
    lora_b = lora.lora_b[(matrix * lora.lora_rank * num_panels + panel) * PANEL_SIZE :]
    for row in range(num_rows):
        shrunk = lora.shrunk[(first_row + row) * lora.lora_rank :]
        sums = out[row * stride :]
        left, right = load(sums, 0), load(sums, LANES)
        for k in range(lora.lora_rank):
            left = multiply_add(load(lora_b, k * num_panels * PANEL_SIZE), shrunk[k], left)
            right = multiply_add(
                load(lora_b, k * num_panels * PANEL_SIZE + LANES), shrunk[k], right
            )
        store(sums, 0, left)
        store(sums, LANES, right)
