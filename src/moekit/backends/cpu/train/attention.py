"""Causal attention over whole sequences of varying length, forward and backward, in float32.

A task is one KV head of one sequence. It takes `TILE_QUERIES` queries at a time and keeps them in
the SIMD lanes, as `[keys, TILE_QUERIES]` and `[dim, TILE_QUERIES]`, so the softmax needs no sum
across a vector.
"""

import math

from moekit.backends.cpu.kernel_args import Float32Ptr
from moekit.backends.cpu.kernels.intrinsics import not_null
from moekit.backends.cpu.kernels.registry import kernel_helper, kernel_work
from moekit.backends.cpu.kernels.simd import (
    LANES,
    LOG2_E,
    LOWEST,
    exp2,
    load,
    mask_lanes,
    maximum,
    multiply_add,
    splat,
    store,
)
from moekit.backends.cpu.train.kernel_args import TILE_COLUMNS, TILE_ROWS, VarlenAttentionArgs
from moekit.backends.cpu.train.matmul import fill_zeros, load_rows, matmul_accumulate, store_rows

TILE_QUERIES = TILE_COLUMNS

NEGLIGIBLE = 2.0**-30
"""Adding and subtracting this flushes tiny probabilities to zero, to avoid slow subnormals."""


@kernel_helper
def transpose(values: Float32Ptr, num_rows: int, num_columns: int, out: Float32Ptr) -> None:
    for row in range(num_rows):
        for column in range(num_columns):
            out[column * num_rows + row] = values[row * num_columns + column]


@kernel_helper
def softmax(args: VarlenAttentionArgs, scores: Float32Ptr, num_keys: int, offset: int) -> None:
    """Mask and normalise in place. The first query is `offset` positions after the first key."""
    for lane in range(0, TILE_QUERIES, LANES):
        max_score = splat(LOWEST)
        sum_exp = splat(1e-30)
        for key in range(num_keys):
            start = key - offset - lane  # This is the first lane whose query sees the key.
            values = load(scores, key * TILE_QUERIES + lane)
            values = mask_lanes(values, start, start + args.sliding_window, -math.inf)
            store(scores, key * TILE_QUERIES + lane, values)
            max_score = maximum(values, max_score)
        for i in range(lane, num_keys * TILE_QUERIES, TILE_QUERIES):
            values = exp2((load(scores, i) - max_score) * (args.scale * LOG2_E))
            values = values + NEGLIGIBLE - NEGLIGIBLE
            store(scores, i, values)
            sum_exp += values
        inv_sum = 1.0 / sum_exp
        for i in range(lane, num_keys * TILE_QUERIES, TILE_QUERIES):
            store(scores, i, load(scores, i) * inv_sum)


@kernel_helper
def softmax_backward(
    args: VarlenAttentionArgs, probs: Float32Ptr, grad: Float32Ptr, num_keys: int
) -> None:
    """Turn the probabilities' gradient into the scores' gradient, in place."""
    for lane in range(0, TILE_QUERIES, LANES):
        mean = splat(0.0)
        for i in range(lane, num_keys * TILE_QUERIES, TILE_QUERIES):
            mean = multiply_add(load(probs, i), load(grad, i), mean)
        for i in range(lane, num_keys * TILE_QUERIES, TILE_QUERIES):
            store(grad, i, load(probs, i) * (load(grad, i) - mean) * args.scale)


@kernel_work
def varlen_attention(args: VarlenAttentionArgs, task: int, scratch: Float32Ptr) -> None:
    """Run the forward pass, or if `d_qkv` is given, recompute the scores and run the backward."""
    sequence = task // args.num_kv_heads
    kv_head = task % args.num_kv_heads
    dim = args.padded_dim
    start = args.cu_seqlens[sequence]
    length = args.cu_seqlens[sequence + 1] - start
    padded_length = (length + TILE_QUERIES - 1) // TILE_QUERIES * TILE_QUERIES
    qkv_heads = args.num_heads + 2 * args.num_kv_heads
    gqa_ratio = args.num_heads // args.num_kv_heads
    is_backward = not_null(args.d_qkv.values)

    k = scratch
    v = k[padded_length * dim :]
    dk = v[padded_length * dim :]
    dv = dk[padded_length * dim :]
    probs = dv[padded_length * dim :]
    d_scores = probs[padded_length * TILE_QUERIES :]
    q = d_scores[padded_length * TILE_QUERIES :]
    d_out = q[dim * TILE_QUERIES :]
    transposed = d_out[dim * TILE_QUERIES :]

    k_row = start * qkv_heads + args.num_heads + kv_head
    v_row = k_row + args.num_kv_heads
    load_rows(args.qkv, k_row, qkv_heads, length, k, padded_length, dim)
    load_rows(args.qkv, v_row, qkv_heads, length, v, padded_length, dim)
    if is_backward:
        fill_zeros(dk, 2 * padded_length * dim)

    for first_query in range(0, length, TILE_QUERIES):
        num_queries = min(TILE_QUERIES, length - first_query)
        first_key = max(first_query - args.sliding_window + 1, 0) // TILE_ROWS * TILE_ROWS
        num_keys = (first_query + num_queries - first_key + TILE_ROWS - 1) // TILE_ROWS * TILE_ROWS
        keys, values = k[first_key * dim :], v[first_key * dim :]
        d_keys, d_values = dk[first_key * dim :], dv[first_key * dim :]
        for head in range(kv_head * gqa_ratio, (kv_head + 1) * gqa_ratio):
            q_row = (start + first_query) * qkv_heads + head
            out_row = (start + first_query) * args.num_heads + head
            load_rows(args.qkv, q_row, qkv_heads, num_queries, q, TILE_QUERIES, dim)
            transpose(q, TILE_QUERIES, dim, transposed)
            fill_zeros(probs, num_keys * TILE_QUERIES)
            matmul_accumulate(probs, num_keys, TILE_QUERIES, keys, dim, 1, transposed, dim)
            softmax(args, probs, num_keys, first_query - first_key)
            if not is_backward:
                fill_zeros(transposed, dim * TILE_QUERIES)
                matmul_accumulate(transposed, dim, TILE_QUERIES, values, 1, dim, probs, num_keys)
                transpose(transposed, dim, TILE_QUERIES, q)
                store_rows(q, dim, args.out, out_row, args.num_heads, num_queries)
                continue
            load_rows(args.out, out_row, args.num_heads, num_queries, d_out, TILE_QUERIES, dim)
            transpose(d_out, TILE_QUERIES, dim, transposed)
            fill_zeros(d_scores, num_keys * TILE_QUERIES)
            matmul_accumulate(d_scores, num_keys, TILE_QUERIES, values, dim, 1, transposed, dim)
            softmax_backward(args, probs, d_scores, num_keys)
            matmul_accumulate(d_values, num_keys, dim, probs, TILE_QUERIES, 1, d_out, num_queries)
            matmul_accumulate(d_keys, num_keys, dim, d_scores, TILE_QUERIES, 1, q, num_queries)
            fill_zeros(transposed, dim * TILE_QUERIES)
            matmul_accumulate(transposed, dim, TILE_QUERIES, keys, 1, dim, d_scores, num_keys)
            transpose(transposed, dim, TILE_QUERIES, q)
            store_rows(q, dim, args.d_qkv, q_row, qkv_heads, num_queries)
    if is_backward:
        store_rows(dk, dim, args.d_qkv, k_row, qkv_heads, length)
        store_rows(dv, dim, args.d_qkv, v_row, qkv_heads, length)
