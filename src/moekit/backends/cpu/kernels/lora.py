"""An adapter's two narrow products, in float32, beside the weights' own."""

import numpy as np

from moekit.backends.cpu.kernel_args import Float32Ptr, LoraDelta, LoraShrinkArgs
from moekit.backends.cpu.kernels.intrinsics import cast_ptr
from moekit.backends.cpu.kernels.registry import kernel_helper, kernel_plan, kernel_work
from moekit.backends.cpu.kernels.simd import LANES, lane_sum, load, multiply_add, splat, store
from moekit.backends.cpu.layout import (
    ACT_BLOCK_BYTES,
    LORA_SHRINK_ROWS,
    MAX_GROUP_ROWS,
    PANEL_SIZE,
    SCALE_OFFSET,
)
from moekit.quant import BLOCK_SIZE

SHARES = MAX_GROUP_ROWS // LORA_SHRINK_ROWS


@kernel_plan
def plan_lora_shrink(a: LoraShrinkArgs) -> int:
    return a.groups.total[0] * SHARES


@kernel_work
def lora_shrink(a: LoraShrinkArgs, task: int, scratch: Float32Ptr) -> None:
    group, width = a.groups.table[3 * (task // SHARES) :], a.x.blocks * BLOCK_SIZE
    first = group[1] + task % SHARES * LORA_SHRINK_ROWS
    for place in range(first, min(first + LORA_SHRINK_ROWS, group[1] + group[2])):
        for index in range(a.x.blocks):
            block = a.x.values[(a.groups.sources[place] * a.x.blocks + index) * ACT_BLOCK_BYTES :]
            scale = cast_ptr(block[SCALE_OFFSET:], np.float32)[0]
            for i in range(0, BLOCK_SIZE, LANES):
                store(scratch, index * BLOCK_SIZE + i, load(block, i) * scale)
        for k in range(a.rank):
            factor, left, right = a.a[(group[0] * a.rank + k) * width :], splat(0.0), splat(0.0)
            for i in range(0, width, 2 * LANES):
                left = multiply_add(load(scratch, i), load(factor, i), left)
                right = multiply_add(load(scratch, i + LANES), load(factor, i + LANES), right)
            a.out[place * a.rank + k] = lane_sum(left + right)


@kernel_helper
def lora_expand(
    c: LoraDelta,
    matrix: int,
    panels: int,
    panel: int,
    first: int,
    rows: int,
    out: Float32Ptr,
    stride: int,
) -> None:
    """Add to one panel of a product."""
    b = c.b[(matrix * c.rank * panels + panel) * PANEL_SIZE :]
    for r in range(rows):
        projected, sums = c.projected[(first + r) * c.rank :], out[r * stride :]
        left, right = load(sums, 0), load(sums, LANES)
        for k in range(c.rank):
            left = multiply_add(load(b, k * panels * PANEL_SIZE), projected[k], left)
            right = multiply_add(load(b, k * panels * PANEL_SIZE + LANES), projected[k], right)
        store(sums, 0, left)
        store(sums, LANES, right)
