"""An adapter's two narrow products, in float32, beside the weights' own."""

import numpy as np

from moekit.ops.cpu.arguments import Correction, Floats, Project
from moekit.ops.cpu.kernels.pointers import view
from moekit.ops.cpu.kernels.registry import compiled, plan, work
from moekit.ops.cpu.kernels.vectors import LANES, lane_sum, load, multiply_add, splat, store
from moekit.ops.cpu.layout import ACTIVATION_BYTES, GROUP_ROWS, PANEL, PROJECTED_ROWS, SCALE_OFFSET
from moekit.weights import BLOCK

SHARES = GROUP_ROWS // PROJECTED_ROWS


@plan
def plan_project(a: Project) -> int:
    return a.groups.total[0] * SHARES


@work
def project(a: Project, task: int, scratch: Floats) -> None:
    group, width = a.groups.table[3 * (task // SHARES) :], a.x.blocks * BLOCK
    first = group[1] + task % SHARES * PROJECTED_ROWS
    for place in range(first, min(first + PROJECTED_ROWS, group[1] + group[2])):
        for index in range(a.x.blocks):
            block = a.x.values[(a.groups.sources[place] * a.x.blocks + index) * ACTIVATION_BYTES :]
            scale = view(block[SCALE_OFFSET:], np.float32)[0]
            for i in range(0, BLOCK, LANES):
                store(scratch, index * BLOCK + i, load(block, i) * scale)
        for k in range(a.rank):
            factor, left, right = a.a[(group[0] * a.rank + k) * width :], splat(0.0), splat(0.0)
            for i in range(0, width, 2 * LANES):
                left = multiply_add(load(scratch, i), load(factor, i), left)
                right = multiply_add(load(scratch, i + LANES), load(factor, i + LANES), right)
            a.out[place * a.rank + k] = lane_sum(left + right)


@compiled
def correct(
    c: Correction,
    matrix: int,
    panels: int,
    panel: int,
    first: int,
    rows: int,
    out: Floats,
    stride: int,
) -> None:
    """Add to one panel of a product."""
    b = c.b[(matrix * c.rank * panels + panel) * PANEL :]
    for r in range(rows):
        projected, sums = c.projected[(first + r) * c.rank :], out[r * stride :]
        left, right = load(sums, 0), load(sums, LANES)
        for k in range(c.rank):
            left = multiply_add(load(b, k * panels * PANEL), projected[k], left)
            right = multiply_add(load(b, k * panels * PANEL + LANES), projected[k], right)
        store(sums, 0, left)
        store(sums, LANES, right)
