"""The fused row-wise kernels of training, and the parallel loop that runs any training kernel.

Each kernel makes one pass over memory, and its reductions have a fixed order.
"""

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


@entry_point("openmp")
def parallel_for(state: ParallelForState) -> int:
    """Claim a row of scratch, and then chunks of tasks until none is left."""
    scratch = state.scratch[atomic_add(state.num_claimed[1:], 1) * state.scratch_stride :]
    first = atomic_add(state.num_claimed, state.chunk_size)
    while first < state.num_tasks:
        for task in range(first, min(first + state.chunk_size, state.num_tasks)):
            call_void(state.work, state.args, task, scratch)
        first = atomic_add(state.num_claimed, state.chunk_size)
    return 0


@kernel_helper
def load_vector(matrix: DenseMatrix, row: int, column: int) -> Vector:
    """Load a vector as float32, with zeros in any lanes past the end of the row."""
    index = row * matrix.width + column
    count = matrix.width - column
    if matrix.is_bf16:
        return load_partial(cast_ptr(matrix.values, np.uint16), index, count)
    return load_partial(cast_ptr(matrix.values, np.float32), index, count)


@kernel_helper
def store_lanes(matrix: DenseMatrix, index: int, count: int, values: Vector) -> None:
    """Store up to `count` lanes at a flat index, in the matrix's dtype."""
    if matrix.is_bf16:
        store_partial(cast_ptr(matrix.values, np.uint16), index, count, values)
    else:
        store_partial(cast_ptr(matrix.values, np.float32), index, count, values)


@kernel_helper
def store_vector(matrix: DenseMatrix, row: int, column: int, values: Vector) -> None:
    store_lanes(matrix, row * matrix.width + column, matrix.width - column, values)


@kernel_work
def swiglu(args: DenseSwiGLUArgs, row: int, scratch: Float32Ptr) -> None:
    """Apply SwiGLU and scale by the row's routing gate. With gradients, run the backward too."""
    routing_gate = args.gates[row]
    d_routing_gate = splat(0.0)
    for i in range(0, args.gate_up.width, LANES):
        x = load_vector(args.gate_up, 2 * row, i)
        up = load_vector(args.gate_up, 2 * row + 1, i)
        sigmoid_x = sigmoid(x)
        silu = x * sigmoid_x
        store_vector(args.hidden, row, i, silu * up * routing_gate)
        if not_null(args.d_gates):
            grad = load_vector(args.d_hidden, row, i)
            d_routing_gate = multiply_add(grad, silu * up, d_routing_gate)
            silu_slope = multiply_add(silu, 1.0 - sigmoid_x, sigmoid_x)
            store_vector(args.d_gate_up, 2 * row, i, grad * routing_gate * up * silu_slope)
            store_vector(args.d_gate_up, 2 * row + 1, i, grad * routing_gate * silu)
    if not_null(args.d_gates):
        args.d_gates[row] = lane_sum(d_routing_gate)


@kernel_work
def combine(args: DenseCombineArgs, token: int, scratch: Float32Ptr) -> None:
    """Sum the rows of one token's experts, in top-k order."""
    sorted_rows = args.sorted_rows[token * args.top_k :]
    for i in range(0, args.out.width, LANES):
        total = splat(0.0)
        for choice in range(args.top_k):
            if sorted_rows[choice] >= 0:
                total += load_vector(args.expert_outputs, sorted_rows[choice], i)
        store_vector(args.out, token, i, total)


@kernel_work
def add_rms_norm(args: RmsNormForwardArgs, row: int, scratch: Float32Ptr) -> None:
    width = args.residual.width
    squares = splat(0.0)
    for i in range(0, width, LANES):
        x = load_vector(args.residual, row, i)
        if not_null(args.hidden.values):
            x = multiply_add(load_vector(args.hidden, row, i), args.residual_scale, x)
        store_vector(args.residual_out, row, i, x)
        squares = multiply_add(x, x, squares)
    inv_rms = 1 / math.sqrt(lane_sum(squares) / width + args.eps)
    args.inv_rms[row] = inv_rms
    for i in range(0, width, LANES):
        normed = load_vector(args.residual_out, row, i) * inv_rms * load_vector(args.weight, 0, i)
        store_vector(args.normed, row, i, normed)


@kernel_work
def add_rms_norm_backward(args: RmsNormBackwardArgs, task: int, scratch: Float32Ptr) -> None:
    x = args.residual_out
    for row in range(task * NORM_ROWS, min((task + 1) * NORM_ROWS, args.num_rows)):
        inv_rms = args.inv_rms[row]
        dot = splat(0.0)
        for i in range(0, x.width, LANES):
            grad = load_vector(args.d_normed, row, i) * load_vector(x, row, i) * inv_rms
            dot = multiply_add(grad, load_vector(args.weight, 0, i), dot)
            if not_null(args.d_weight.values):
                store_vector(args.d_weight, task, i, load_vector(args.d_weight, task, i) + grad)
        # The gradient through the RMS itself is a multiple of the row.
        x_coefficient = -lane_sum(dot) / x.width * inv_rms
        for i in range(0, x.width, LANES):
            grad = load_vector(args.d_normed, row, i) * load_vector(args.weight, 0, i)
            grad = multiply_add(load_vector(x, row, i), x_coefficient, grad)
            grad = multiply_add(grad, inv_rms, load_vector(args.d_residual_out, row, i))
            store_vector(args.d_residual, row, i, grad)
            if not_null(args.d_hidden.values):
                store_vector(args.d_hidden, row, i, grad * args.residual_scale)


@kernel_work
def rope(args: RopeArgs, token: int, scratch: Float32Ptr) -> None:
    for i in range(0, args.halves.width, LANES):
        cos = load_vector(args.cos_sin, 2 * token, i)
        sin = load_vector(args.cos_sin, 2 * token + 1, i) * args.direction
        for head in range(args.num_heads):
            row = 2 * (token * args.num_heads + head)
            first, second = load_vector(args.halves, row, i), load_vector(args.halves, row + 1, i)
            if head < args.num_rotated:
                first, second = first * cos - second * sin, second * cos + first * sin
            store_vector(args.out, row, i, first)
            store_vector(args.out, row + 1, i, second)


@kernel_work
def cross_entropy(args: CrossEntropyArgs, row: int, scratch: Float32Ptr) -> None:
    """Compute one row's loss, and overwrite its logits with the weighted loss's gradient."""
    logits = args.logits
    vocab_size = logits.width
    target = args.targets[row]
    log2_scale = args.scale * LOG2_E
    maxima = splat(LOWEST)
    for i in range(0, vocab_size, LANES):
        maxima = maximum(mask_lanes(load_vector(logits, row, i), 0, vocab_size - i, LOWEST), maxima)
    max_logit = lane_max(maxima)
    sums = splat(0.0)
    for i in range(0, vocab_size, LANES):
        exponentials = exp2((load_vector(logits, row, i) - max_logit) * log2_scale)
        sums += mask_lanes(exponentials, 0, vocab_size - i, 0.0)
    sum_exp = lane_sum(sums)
    weight = args.weights[row] * args.scale
    target_logit = first_lane(load_vector(logits, row, target))
    loss = math.log(sum_exp) - (target_logit - max_logit) * args.scale
    for i in range(0, vocab_size, LANES):
        # Subnormal gradients would slow the matmuls that read them.
        exponents = maximum(-60.0, (load_vector(logits, row, i) - max_logit) * log2_scale)
        store_vector(logits, row, i, exp2(exponents) * (weight / sum_exp))
    args.losses[row] = loss
    store_lanes(logits, row * vocab_size + target, 1, splat(math.expm1(-loss) * weight))


@kernel_work
def dequantize(args: DequantizeArgs, block: int, scratch: Float32Ptr) -> None:
    """Dequantise one block of every row of a packed matrix, into its transpose.

    The lanes of a k-step are output features, so the transpose needs no shuffle.
    """
    weight = args.weight
    bits = 8 * NUM_PLANES * weight.plane_bytes // (PANEL_SIZE * BLOCK_SIZE)
    for column in range(0, args.out_features, LANES):
        scales, codes, plane_stride = locate_panel(weight, args.matrix, column // PANEL_SIZE)
        params = cast_ptr(scales[block * weight.scale_bytes :], np.int16)[column % PANEL_SIZE :]
        scale = load_float16(params, 0)
        offset = scale * -float(1 << (bits - 1))
        if weight.scale_bytes > SCALE_BYTES:  # The format has mins.
            offset = load_float16(params, PANEL_SIZE)
        codes = codes[block * weight.plane_bytes + 4 * (column % PANEL_SIZE) :]
        columns_left = args.out_features - column
        for i in range(min(BLOCK_SIZE, args.in_features - block * BLOCK_SIZE)):
            step = i // 4 * bits // 8  # Two 4-bit k-steps share one stored step.
            words = codes[step % NUM_PLANES * plane_stride + step // NUM_PLANES * K_STEP_BYTES :]
            code = extract_bits(words, 8 * (i % 4) + i // 4 * bits % 8, bits)
            index = (block * BLOCK_SIZE + i) * args.out.width + args.first_column + column
            store_lanes(args.out, index, columns_left, multiply_add(code, scale, offset))
