"""Grouped matrix products. A task is one group of rows times one panel of its matrix."""

from moekit.backends.cpu.kernel_args import (
    Float32Ptr,
    GroupTable,
    LoraDelta,
    MatmulArgs,
    PackedWeightView,
    QuantizedRows,
    SwiGLUArgs,
)
from moekit.backends.cpu.kernels.intrinsics import call_void, not_null
from moekit.backends.cpu.kernels.lora import lora_expand
from moekit.backends.cpu.kernels.registry import kernel_helper, kernel_plan, kernel_work
from moekit.backends.cpu.kernels.rowwise import locate_panel, row_ptr
from moekit.backends.cpu.kernels.simd import LANES, load, sigmoid, store
from moekit.backends.cpu.layout import ACT_BLOCK_BYTES, MAX_GROUP_ROWS, PANEL_SIZE


@kernel_helper
def locate(groups: GroupTable, weights: PackedWeightView, task: int) -> tuple[int, int, int]:
    """A task's panel, first place and number of rows."""
    group = groups.table[3 * (task // weights.panels) :]
    return task % weights.panels, group[1], group[2]


@kernel_helper
def product(
    groups: GroupTable,
    weights: PackedWeightView,
    correction: LoraDelta,
    x: QuantizedRows,
    task: int,
    out: Float32Ptr,
    stride: int,
) -> None:
    panel, first, rows = locate(groups, weights, task)
    matrix = groups.table[3 * (task // weights.panels)]
    scales, codes, plane = locate_panel(weights, matrix, panel)
    sources = groups.sources[first:]
    call_void(
        weights.multiply, scales, codes, plane, x.values, sources, rows, x.blocks, out, stride
    )
    if correction.rank:
        lora_expand(correction, matrix, weights.panels, panel, first, rows, out, stride)


@kernel_plan
def plan_matmul(a: MatmulArgs) -> int:
    return a.groups.total[0] * a.weights.panels


@kernel_work
def matmul(a: MatmulArgs, task: int, scratch: Float32Ptr) -> None:
    panel, first, rows = locate(a.groups, a.weights, task)
    corner = row_ptr(a.out, first)[panel * PANEL_SIZE :]
    product(a.groups, a.weights, a.correction, a.x, task, corner, a.out.stride)
    if a.scale == 1 and not not_null(a.bias):
        return
    for place in range(first, first + rows):
        out = row_ptr(a.out, place)
        for i in range(panel * PANEL_SIZE, (panel + 1) * PANEL_SIZE, LANES):
            values = load(out, i) + load(a.bias, i) if not_null(a.bias) else load(out, i)
            store(out, i, values * a.scale)


@kernel_plan
def plan_swiglu(a: SwiGLUArgs) -> int:
    return a.groups.total[0] * a.gate.panels


@kernel_work
def swiglu(a: SwiGLUArgs, task: int, scratch: Float32Ptr) -> None:
    """A panel of outputs is one block of the next product's input, so it is rounded here."""
    panel, first, rows = locate(a.groups, a.gate, task)
    gate, up = scratch, scratch[MAX_GROUP_ROWS * PANEL_SIZE :]
    product(a.groups, a.gate, a.gate_correction, a.x, task, gate, PANEL_SIZE)
    product(a.groups, a.up, a.up_correction, a.x, task, up, PANEL_SIZE)
    for i in range(0, rows * PANEL_SIZE, LANES):
        store(up, i, load(gate, i) * sigmoid(load(gate, i)) * load(up, i))
    for r in range(rows):
        out = a.out.values[((first + r) * a.out.blocks + panel) * ACT_BLOCK_BYTES :]
        call_void(a.out.quantise, up[r * PANEL_SIZE :], out, 1)
