"""The row-wise steps of training, each in one pass over memory. Their sums have a fixed order."""

import math

import numpy as np

from moekit.ops.cpu.arguments import Floats
from moekit.ops.cpu.kernels.pointers import atomic_add, call, present, view
from moekit.ops.cpu.kernels.registry import compiled, entry_point, work
from moekit.ops.cpu.kernels.rows import panel_of
from moekit.ops.cpu.kernels.vectors import (
    LANES,
    LOG2_E,
    LOWEST,
    Vector,
    bit_field,
    exp2,
    first_lane,
    keep,
    lane_max,
    lane_sum,
    load_float16,
    load_some,
    maximum,
    multiply_add,
    sigmoid,
    splat,
    store_some,
)
from moekit.ops.cpu.layout import PANEL, PLANES, SCALE_BYTES, STEP_BYTES
from moekit.ops.cpu.training.arguments import (
    NORM_ROWS,
    Activate,
    CrossEntropy,
    Expand,
    Norm,
    NormBack,
    Rotate,
    Shared,
    Sum,
    Table,
)
from moekit.weights import BLOCK


@entry_point("share")
def share(s: Shared) -> int:
    scratch = s.scratch[atomic_add(s.claimed[1:], 1) * s.scratch_stride :]
    first = atomic_add(s.claimed, s.turn)
    while first < s.tasks:
        for task in range(first, min(first + s.turn, s.tasks)):
            call(s.work, s.arguments, task, scratch)
        first = atomic_add(s.claimed, s.turn)
    return 0


@compiled
def read(t: Table, row: int, column: int) -> Vector:
    """Past the end of the row are zeros."""
    index, left = row * t.width + column, t.width - column
    if t.is_bf16:
        return load_some(view(t.values, np.uint16), index, left)
    return load_some(view(t.values, np.float32), index, left)


@compiled
def write_some(t: Table, index: int, count: int, values: Vector) -> None:
    if t.is_bf16:
        store_some(view(t.values, np.uint16), index, count, values)
    else:
        store_some(view(t.values, np.float32), index, count, values)


@compiled
def write(t: Table, row: int, column: int, values: Vector) -> None:
    write_some(t, row * t.width + column, t.width - column, values)


@work
def activate(a: Activate, row: int, _: Floats) -> None:
    """`z` and `dz` have a row for each half."""
    weight, d_weight = a.gates[row], splat(0.0)
    for i in range(0, a.z.width, LANES):
        gate, up = read(a.z, 2 * row, i), read(a.z, 2 * row + 1, i)
        opening = sigmoid(gate)
        silu = gate * opening
        write(a.hidden, row, i, silu * up * weight)
        if present(a.d_gates):
            d = read(a.d_hidden, row, i)
            d_weight = multiply_add(d, silu * up, d_weight)
            write(a.dz, 2 * row, i, d * weight * up * multiply_add(silu, 1.0 - opening, opening))
            write(a.dz, 2 * row + 1, i, d * weight * silu)
    if present(a.d_gates):
        a.d_gates[row] = lane_sum(d_weight)


@work
def add_up(a: Sum, token: int, _: Floats) -> None:
    places = a.places[token * a.chosen :]
    for i in range(0, a.out.width, LANES):
        total = splat(0.0)
        for choice in range(a.chosen):
            if places[choice] >= 0:
                total += read(a.rows, places[choice], i)
        write(a.out, token, i, total)


@work
def norm(a: Norm, row: int, _: Floats) -> None:
    squares = splat(0.0)
    for i in range(0, a.stream.width, LANES):
        x = read(a.stream, row, i)
        if present(a.branch.values):
            x = multiply_add(read(a.branch, row, i), a.branch_scale, x)
        write(a.total, row, i, x)
        squares = multiply_add(x, x, squares)
    a.inverses[row] = inverse = 1 / math.sqrt(lane_sum(squares) / a.stream.width + a.eps)
    for i in range(0, a.stream.width, LANES):
        write(a.normed, row, i, read(a.total, row, i) * inverse * read(a.weight, 0, i))


@work
def norm_back(a: NormBack, task: int, _: Floats) -> None:
    for row in range(task * NORM_ROWS, min((task + 1) * NORM_ROWS, a.rows)):
        inverse, along = a.inverses[row], splat(0.0)
        for i in range(0, a.total.width, LANES):
            d = read(a.d_normed, row, i) * read(a.total, row, i) * inverse
            along = multiply_add(d, read(a.weight, 0, i), along)
            if present(a.d_weight.values):
                write(a.d_weight, task, i, read(a.d_weight, task, i) + d)
        pull = -lane_sum(along) / a.total.width * inverse
        for i in range(0, a.total.width, LANES):
            d = read(a.d_normed, row, i) * read(a.weight, 0, i)
            d = multiply_add(read(a.total, row, i), pull, d)
            d = multiply_add(d, inverse, read(a.d_total, row, i))
            write(a.d_stream, row, i, d)
            if present(a.d_branch.values):
                write(a.d_branch, row, i, d * a.branch_scale)


@work
def rotate(a: Rotate, token: int, _: Floats) -> None:
    for i in range(0, a.halves.width, LANES):
        cos = read(a.rotations, 2 * token, i)
        sin = read(a.rotations, 2 * token + 1, i) * a.direction
        for head in range(a.heads):
            row = 2 * (token * a.heads + head)
            first, second = read(a.halves, row, i), read(a.halves, row + 1, i)
            if head < a.turned:
                first, second = first * cos - second * sin, second * cos + first * sin
            write(a.out, row, i, first)
            write(a.out, row + 1, i, second)


@work
def cross_entropy(a: CrossEntropy, row: int, _: Floats) -> None:
    width, target, steep = a.logits.width, a.targets[row], a.scale * LOG2_E
    tops, totals = splat(LOWEST), splat(0.0)
    for i in range(0, width, LANES):
        tops = maximum(keep(read(a.logits, row, i), 0, width - i, LOWEST), tops)
    top = lane_max(tops)
    for i in range(0, width, LANES):
        totals += keep(exp2((read(a.logits, row, i) - top) * steep), 0, width - i, 0.0)
    total, weight = lane_sum(totals), a.weights[row] * a.scale
    loss = math.log(total) - (first_lane(read(a.logits, row, target)) - top) * a.scale
    for i in range(0, width, LANES):
        # Subnormal gradients would slow the products that read them.
        exponents = maximum(-60.0, (read(a.logits, row, i) - top) * steep)
        write(a.logits, row, i, exp2(exponents) * (weight / total))
    a.losses[row] = loss
    write_some(a.logits, row * width + target, 1, splat(math.expm1(-loss) * weight))


@work
def expand(a: Expand, block: int, _: Floats) -> None:
    """A step's lanes are outputs, so the matrix comes out transposed with no shuffle."""
    bits = 8 * PLANES * a.weights.plane_bytes // (PANEL * BLOCK)
    for column in range(0, a.outputs, LANES):
        scales, codes, plane = panel_of(a.weights, a.matrix, column // PANEL)
        factors = view(scales[block * a.weights.factor_bytes :], np.int16)[column % PANEL :]
        scale, left = load_float16(factors, 0), a.outputs - column
        offset = scale * -float(1 << (bits - 1))
        if a.weights.factor_bytes > SCALE_BYTES:
            offset = load_float16(factors, PANEL)
        codes = codes[block * a.weights.plane_bytes + 4 * (column % PANEL) :]
        for i in range(min(BLOCK, a.inputs - block * BLOCK)):
            packed = i // 4 * bits // 8
            words = codes[packed % PLANES * plane + packed // PLANES * STEP_BYTES :]
            code = bit_field(words, 8 * (i % 4) + i // 4 * bits % 8, bits)
            index = (block * BLOCK + i) * a.out.width + a.first + column
            write_some(a.out, index, left, multiply_add(code, scale, offset))
