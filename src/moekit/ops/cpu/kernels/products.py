"""Grouped matrix products. A task is one group of rows times one panel of its matrix."""

from moekit.ops.cpu.arguments import (
    Correction,
    Floats,
    Groups,
    Matrices,
    Multiply,
    Quantised,
    SwiGLU,
)
from moekit.ops.cpu.kernels.adapters import correct
from moekit.ops.cpu.kernels.pointers import call, present
from moekit.ops.cpu.kernels.registry import compiled, plan, work
from moekit.ops.cpu.kernels.rows import panel_of, row
from moekit.ops.cpu.kernels.vectors import LANES, load, sigmoid, store
from moekit.ops.cpu.layout import ACTIVATION_BYTES, GROUP_ROWS, PANEL


@compiled
def locate(groups: Groups, weights: Matrices, task: int) -> tuple[int, int, int]:
    """A task's panel, first place and number of rows."""
    group = groups.table[3 * (task // weights.panels) :]
    return task % weights.panels, group[1], group[2]


@compiled
def product(
    groups: Groups,
    weights: Matrices,
    correction: Correction,
    x: Quantised,
    task: int,
    out: Floats,
    stride: int,
) -> None:
    panel, first, rows = locate(groups, weights, task)
    matrix = groups.table[3 * (task // weights.panels)]
    scales, codes, plane = panel_of(weights, matrix, panel)
    sources = groups.sources[first:]
    call(weights.multiply, scales, codes, plane, x.values, sources, rows, x.blocks, out, stride)
    if correction.rank:
        correct(correction, matrix, weights.panels, panel, first, rows, out, stride)


@plan
def plan_multiply(a: Multiply) -> int:
    return a.groups.total[0] * a.weights.panels


@work
def multiply(a: Multiply, task: int, scratch: Floats) -> None:
    panel, first, rows = locate(a.groups, a.weights, task)
    corner = row(a.out, first)[panel * PANEL :]
    product(a.groups, a.weights, a.correction, a.x, task, corner, a.out.stride)
    if a.scale == 1 and not present(a.bias):
        return
    for place in range(first, first + rows):
        out = row(a.out, place)
        for i in range(panel * PANEL, (panel + 1) * PANEL, LANES):
            values = load(out, i) + load(a.bias, i) if present(a.bias) else load(out, i)
            store(out, i, values * a.scale)


@plan
def plan_swiglu(a: SwiGLU) -> int:
    return a.groups.total[0] * a.gate.panels


@work
def swiglu(a: SwiGLU, task: int, scratch: Floats) -> None:
    """A panel of outputs is one block of the next product's input, so it is rounded here."""
    panel, first, rows = locate(a.groups, a.gate, task)
    gate, up = scratch, scratch[GROUP_ROWS * PANEL :]
    product(a.groups, a.gate, a.gate_correction, a.x, task, gate, PANEL)
    product(a.groups, a.up, a.up_correction, a.x, task, up, PANEL)
    for i in range(0, rows * PANEL, LANES):
        store(up, i, load(gate, i) * sigmoid(load(gate, i)) * load(up, i))
    for r in range(rows):
        out = a.out.values[((first + r) * a.out.blocks + panel) * ACTIVATION_BYTES :]
        call(a.out.quantise, up[r * PANEL :], out, 1)
