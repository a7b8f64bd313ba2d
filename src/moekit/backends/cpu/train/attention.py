"""Causal attention over whole sequences, forward and backward, in float32.

A task is one sequence's key-value head. It takes `QUERIES` at a time and keeps them in the lanes,
as `[keys, QUERIES]` and `[size, QUERIES]`, so softmax needs no sum across a vector.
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

QUERIES = TILE_COLUMNS

NEGLIGIBLE = 2.0**-30
"""Adding and removing this zeroes far smaller weights, which would become slow subnormals."""


@kernel_helper
def transpose(values: Float32Ptr, rows: int, columns: int, out: Float32Ptr) -> None:
    for r in range(rows):
        for c in range(columns):
            out[c * rows + r] = values[r * columns + c]


@kernel_helper
def softmax(a: VarlenAttentionArgs, scores: Float32Ptr, keys: int, lead: int) -> None:
    """In place. The first query is `lead` positions after the first key."""
    for lane in range(0, QUERIES, LANES):
        top, total = splat(LOWEST), splat(1e-30)
        for key in range(keys):
            seen_from = key - lead - lane
            values = mask_lanes(
                load(scores, key * QUERIES + lane), seen_from, seen_from + a.window, -math.inf
            )
            store(scores, key * QUERIES + lane, values)
            top = maximum(values, top)
        for i in range(lane, keys * QUERIES, QUERIES):
            values = exp2((load(scores, i) - top) * (a.scale * LOG2_E)) + NEGLIGIBLE - NEGLIGIBLE
            store(scores, i, values)
            total += values
        inverse = 1.0 / total
        for i in range(lane, keys * QUERIES, QUERIES):
            store(scores, i, load(scores, i) * inverse)


@kernel_helper
def softmax_back(a: VarlenAttentionArgs, weights: Float32Ptr, d: Float32Ptr, keys: int) -> None:
    """Turns the gradient of the weights into that of the scores."""
    for lane in range(0, QUERIES, LANES):
        mean = splat(0.0)
        for i in range(lane, keys * QUERIES, QUERIES):
            mean = multiply_add(load(weights, i), load(d, i), mean)
        for i in range(lane, keys * QUERIES, QUERIES):
            store(d, i, load(weights, i) * (load(d, i) - mean) * a.scale)


@kernel_work
def varlen_attention(a: VarlenAttentionArgs, task: int, scratch: Float32Ptr) -> None:
    sequence, kv_head, size = task // a.kv_heads, task % a.kv_heads, a.size
    start, length = a.bounds[sequence], a.bounds[sequence + 1] - a.bounds[sequence]
    every, room = a.heads + 2 * a.kv_heads, (length + QUERIES - 1) // QUERIES * QUERIES
    k, v = scratch, scratch[room * size :]
    dk, dv, weights = v[room * size :], v[2 * room * size :], v[3 * room * size :]
    d_scores, q = weights[room * QUERIES :], weights[2 * room * QUERIES :]
    d_out, turned = q[size * QUERIES :], q[2 * size * QUERIES :]
    k_row, is_back = start * every + a.heads + kv_head, not_null(a.d_qkv.values)
    load_rows(a.qkv, k_row, every, length, k, room, size)
    load_rows(a.qkv, k_row + a.kv_heads, every, length, v, room, size)
    fill_zeros(dk, 2 * room * size * is_back)

    group = a.heads // a.kv_heads
    for first in range(0, length, QUERIES):
        count, low = (
            min(QUERIES, length - first),
            max(first - a.window + 1, 0) // TILE_ROWS * TILE_ROWS,
        )
        keys = (first + count - low + TILE_ROWS - 1) // TILE_ROWS * TILE_ROWS
        for head in range(kv_head * group, (kv_head + 1) * group):
            q_row, out_row = (start + first) * every + head, (start + first) * a.heads + head
            load_rows(a.qkv, q_row, every, count, q, QUERIES, size)
            transpose(q, QUERIES, size, turned)
            fill_zeros(weights, keys * QUERIES)
            matmul_accumulate(weights, keys, QUERIES, k[low * size :], size, 1, turned, size)
            softmax(a, weights, keys, first - low)
            if not is_back:
                fill_zeros(turned, size * QUERIES)
                matmul_accumulate(turned, size, QUERIES, v[low * size :], 1, size, weights, keys)
                transpose(turned, size, QUERIES, q)
                store_rows(q, size, a.out, out_row, a.heads, count)
                continue
            load_rows(a.out, out_row, a.heads, count, d_out, QUERIES, size)
            transpose(d_out, QUERIES, size, turned)
            fill_zeros(d_scores, keys * QUERIES)
            matmul_accumulate(d_scores, keys, QUERIES, v[low * size :], size, 1, turned, size)
            softmax_back(a, weights, d_scores, keys)
            matmul_accumulate(dv[low * size :], keys, size, weights, QUERIES, 1, d_out, count)
            matmul_accumulate(dk[low * size :], keys, size, d_scores, QUERIES, 1, q, count)
            fill_zeros(turned, size * QUERIES)
            matmul_accumulate(turned, size, QUERIES, k[low * size :], 1, size, d_scores, keys)
            transpose(turned, size, QUERIES, q)
            store_rows(q, size, a.d_qkv, q_row, every, count)
    if is_back:
        store_rows(dk, size, a.d_qkv, k_row, every, length)
        store_rows(dv, size, a.d_qkv, k_row + a.kv_heads, every, length)
