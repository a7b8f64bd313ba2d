"""Grouped matmuls on quantised weights. A task multiplies one group of rows by one panel.

A dense layer is the case in which every group has the same matrix.
"""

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
from moekit.backends.cpu.layout import (
    ACT_BLOCK_BYTES,
    GROUP_FIRST_ROW,
    GROUP_MATRIX,
    GROUP_NUM_ROWS,
    MAX_GROUP_ROWS,
    NUM_GROUP_FIELDS,
    PANEL_SIZE,
)


@kernel_helper
def locate_task(groups: GroupTable, weight: PackedWeightView, task: int) -> tuple[int, int, int]:
    """Return a task's panel, its first sorted row and its number of rows."""
    group = groups.table[NUM_GROUP_FIELDS * (task // weight.num_panels) :]
    return task % weight.num_panels, group[GROUP_FIRST_ROW], group[GROUP_NUM_ROWS]


@kernel_helper
def matmul_panel(
    groups: GroupTable,
    weight: PackedWeightView,
    lora: LoraDelta,
    x: QuantizedRows,
    task: int,
    out: Float32Ptr,
    stride: int,
) -> None:
    """Write one task's outputs to `out`, with any LoRA delta added."""
    panel, first_row, num_rows = locate_task(groups, weight, task)
    matrix = groups.table[NUM_GROUP_FIELDS * (task // weight.num_panels) + GROUP_MATRIX]
    scales, codes, plane_stride = locate_panel(weight, matrix, panel)
    call_void(
        weight.matmul,
        scales,
        codes,
        plane_stride,
        x.values,
        groups.input_rows[first_row:],
        num_rows,
        x.num_blocks,
        out,
        stride,
    )
    if lora.lora_rank:
        lora_expand(lora, matrix, weight.num_panels, panel, first_row, num_rows, out, stride)


@kernel_plan
def plan_matmul(args: MatmulArgs) -> int:
    return args.groups.num_groups[0] * args.weight.num_panels


@kernel_work
def matmul(args: MatmulArgs, task: int, scratch: Float32Ptr) -> None:
    """Compute one tile of `scale * (x @ weight.T + bias)`."""
    panel, first_row, num_rows = locate_task(args.groups, args.weight, task)
    tile = row_ptr(args.out, first_row)[panel * PANEL_SIZE :]
    matmul_panel(args.groups, args.weight, args.lora, args.x, task, tile, args.out.stride)
    if args.scale == 1 and not not_null(args.bias):
        return
    for row in range(first_row, first_row + num_rows):
        out = row_ptr(args.out, row)
        for i in range(panel * PANEL_SIZE, (panel + 1) * PANEL_SIZE, LANES):
            values = load(out, i) + load(args.bias, i) if not_null(args.bias) else load(out, i)
            store(out, i, values * args.scale)


@kernel_plan
def plan_swiglu(args: SwiGLUArgs) -> int:
    return args.groups.num_groups[0] * args.gate_proj.num_panels


@kernel_work
def swiglu(args: SwiGLUArgs, task: int, scratch: Float32Ptr) -> None:
    """Compute one tile of the gate and up projections, and apply SwiGLU.

    A panel of outputs is one block of the down projection's input, so it is also quantised here.
    """
    panel, first_row, num_rows = locate_task(args.groups, args.gate_proj, task)
    gate = scratch
    up = scratch[MAX_GROUP_ROWS * PANEL_SIZE :]
    matmul_panel(args.groups, args.gate_proj, args.gate_lora, args.x, task, gate, PANEL_SIZE)
    matmul_panel(args.groups, args.up_proj, args.up_lora, args.x, task, up, PANEL_SIZE)
    for i in range(0, num_rows * PANEL_SIZE, LANES):
        store(up, i, load(gate, i) * sigmoid(load(gate, i)) * load(up, i))
    for row in range(num_rows):
        block = (first_row + row) * args.out.num_blocks + panel
        out = args.out.values[block * ACT_BLOCK_BYTES :]
        call_void(args.out.quantize, up[row * PANEL_SIZE :], out, 1)
