"""The row-wise steps of training, each in one pass over memory. Their sums have a fixed order."""

import math

import numpy as np

from moekit.backends.cpu.kernel_args import Float32Ptr
from moekit.backends.cpu.kernels.intrinsics import atomic_add, call_void, cast_ptr, not_null
from moekit.backends.cpu.kernels.registry import entry_point, kernel_helper, kernel_work
from moekit.backends.cpu.kernels.rowwise import locate_panel
from moekit.backends.cpu.kernels.simd import (
    LANES,
    LOG2_E,
    LOWEST,
    Vector,
    exp2,
    extract_bits,
    first_lane,
    lane_max,
    lane_sum,
    load_float16,
    load_partial,
    mask_lanes,
    maximum,
    multiply_add,
    sigmoid,
    splat,
    store_partial,
)
from moekit.backends.cpu.layout import K_STEP_BYTES, NUM_PLANES, PANEL_SIZE, SCALE_BYTES
from moekit.backends.cpu.train.kernel_args import (
    NORM_ROWS,
    CrossEntropyArgs,
    DenseCombineArgs,
    DenseMatrix,
    DenseSwiGLUArgs,
    DequantizeArgs,
    ParallelForState,
    RmsNormBackwardArgs,
    RmsNormForwardArgs,
    RopeArgs,
)
from moekit.quant import BLOCK_SIZE


@entry_point("share")
def parallel_for(s: ParallelForState) -> int:
    scratch = s.scratch[atomic_add(s.claimed[1:], 1) * s.scratch_stride :]
    first = atomic_add(s.claimed, s.turn)
    while first < s.tasks:
        for task in range(first, min(first + s.turn, s.tasks)):
            call_void(s.work, s.arguments, task, scratch)
        first = atomic_add(s.claimed, s.turn)
    return 0


@kernel_helper
def load_vector(t: DenseMatrix, row: int, column: int) -> Vector:
    """Past the end of the row are zeros."""
    index, left = row * t.width + column, t.width - column
    if t.is_bf16:
        return load_partial(cast_ptr(t.values, np.uint16), index, left)
    return load_partial(cast_ptr(t.values, np.float32), index, left)


@kernel_helper
def write_some(t: DenseMatrix, index: int, count: int, values: Vector) -> None:
    if t.is_bf16:
        store_partial(cast_ptr(t.values, np.uint16), index, count, values)
    else:
        store_partial(cast_ptr(t.values, np.float32), index, count, values)


@kernel_helper
def store_vector(t: DenseMatrix, row: int, column: int, values: Vector) -> None:
    write_some(t, row * t.width + column, t.width - column, values)


@kernel_work
def swiglu(a: DenseSwiGLUArgs, row: int, _: Float32Ptr) -> None:
    """`z` and `dz` have a row for each half."""
    weight, d_weight = a.gates[row], splat(0.0)
    for i in range(0, a.z.width, LANES):
        gate, up = load_vector(a.z, 2 * row, i), load_vector(a.z, 2 * row + 1, i)
        opening = sigmoid(gate)
        silu = gate * opening
        store_vector(a.hidden, row, i, silu * up * weight)
        if not_null(a.d_gates):
            d = load_vector(a.d_hidden, row, i)
            d_weight = multiply_add(d, silu * up, d_weight)
            store_vector(
                a.dz, 2 * row, i, d * weight * up * multiply_add(silu, 1.0 - opening, opening)
            )
            store_vector(a.dz, 2 * row + 1, i, d * weight * silu)
    if not_null(a.d_gates):
        a.d_gates[row] = lane_sum(d_weight)


@kernel_work
def combine(a: DenseCombineArgs, token: int, _: Float32Ptr) -> None:
    places = a.places[token * a.chosen :]
    for i in range(0, a.out.width, LANES):
        total = splat(0.0)
        for choice in range(a.chosen):
            if places[choice] >= 0:
                total += load_vector(a.rows, places[choice], i)
        store_vector(a.out, token, i, total)


@kernel_work
def add_rms_norm(a: RmsNormForwardArgs, row: int, _: Float32Ptr) -> None:
    squares = splat(0.0)
    for i in range(0, a.stream.width, LANES):
        x = load_vector(a.stream, row, i)
        if not_null(a.branch.values):
            x = multiply_add(load_vector(a.branch, row, i), a.branch_scale, x)
        store_vector(a.total, row, i, x)
        squares = multiply_add(x, x, squares)
    a.inverses[row] = inverse = 1 / math.sqrt(lane_sum(squares) / a.stream.width + a.eps)
    for i in range(0, a.stream.width, LANES):
        store_vector(
            a.normed, row, i, load_vector(a.total, row, i) * inverse * load_vector(a.weight, 0, i)
        )


@kernel_work
def add_rms_norm_backward(a: RmsNormBackwardArgs, task: int, _: Float32Ptr) -> None:
    for row in range(task * NORM_ROWS, min((task + 1) * NORM_ROWS, a.rows)):
        inverse, along = a.inverses[row], splat(0.0)
        for i in range(0, a.total.width, LANES):
            d = load_vector(a.d_normed, row, i) * load_vector(a.total, row, i) * inverse
            along = multiply_add(d, load_vector(a.weight, 0, i), along)
            if not_null(a.d_weight.values):
                store_vector(a.d_weight, task, i, load_vector(a.d_weight, task, i) + d)
        pull = -lane_sum(along) / a.total.width * inverse
        for i in range(0, a.total.width, LANES):
            d = load_vector(a.d_normed, row, i) * load_vector(a.weight, 0, i)
            d = multiply_add(load_vector(a.total, row, i), pull, d)
            d = multiply_add(d, inverse, load_vector(a.d_total, row, i))
            store_vector(a.d_stream, row, i, d)
            if not_null(a.d_branch.values):
                store_vector(a.d_branch, row, i, d * a.branch_scale)


@kernel_work
def rope(a: RopeArgs, token: int, _: Float32Ptr) -> None:
    for i in range(0, a.halves.width, LANES):
        cos = load_vector(a.rotations, 2 * token, i)
        sin = load_vector(a.rotations, 2 * token + 1, i) * a.direction
        for head in range(a.heads):
            row = 2 * (token * a.heads + head)
            first, second = load_vector(a.halves, row, i), load_vector(a.halves, row + 1, i)
            if head < a.turned:
                first, second = first * cos - second * sin, second * cos + first * sin
            store_vector(a.out, row, i, first)
            store_vector(a.out, row + 1, i, second)


@kernel_work
def cross_entropy(a: CrossEntropyArgs, row: int, _: Float32Ptr) -> None:
    width, target, steep = a.logits.width, a.targets[row], a.scale * LOG2_E
    tops, totals = splat(LOWEST), splat(0.0)
    for i in range(0, width, LANES):
        tops = maximum(mask_lanes(load_vector(a.logits, row, i), 0, width - i, LOWEST), tops)
    top = lane_max(tops)
    for i in range(0, width, LANES):
        totals += mask_lanes(exp2((load_vector(a.logits, row, i) - top) * steep), 0, width - i, 0.0)
    total, weight = lane_sum(totals), a.weights[row] * a.scale
    loss = math.log(total) - (first_lane(load_vector(a.logits, row, target)) - top) * a.scale
    for i in range(0, width, LANES):
        # Subnormal gradients would slow the products that read them.
        exponents = maximum(-60.0, (load_vector(a.logits, row, i) - top) * steep)
        store_vector(a.logits, row, i, exp2(exponents) * (weight / total))
    a.losses[row] = loss
    write_some(a.logits, row * width + target, 1, splat(math.expm1(-loss) * weight))


@kernel_work
def dequantize(a: DequantizeArgs, block: int, _: Float32Ptr) -> None:
    """A step's lanes are outputs, so the matrix comes out transposed with no shuffle."""
    bits = 8 * NUM_PLANES * a.weights.plane_bytes // (PANEL_SIZE * BLOCK_SIZE)
    for column in range(0, a.outputs, LANES):
        scales, codes, plane = locate_panel(a.weights, a.matrix, column // PANEL_SIZE)
        factors = cast_ptr(scales[block * a.weights.factor_bytes :], np.int16)[
            column % PANEL_SIZE :
        ]
        scale, left = load_float16(factors, 0), a.outputs - column
        offset = scale * -float(1 << (bits - 1))
        if a.weights.factor_bytes > SCALE_BYTES:
            offset = load_float16(factors, PANEL_SIZE)
        codes = codes[block * a.weights.plane_bytes + 4 * (column % PANEL_SIZE) :]
        for i in range(min(BLOCK_SIZE, a.inputs - block * BLOCK_SIZE)):
            packed = i // 4 * bits // 8
            words = codes[packed % NUM_PLANES * plane + packed // NUM_PLANES * K_STEP_BYTES :]
            code = extract_bits(words, 8 * (i % 4) + i // 4 * bits % 8, bits)
            index = (block * BLOCK_SIZE + i) * a.out.width + a.first + column
            write_some(a.out, index, left, multiply_add(code, scale, offset))
