"""Causal attention over whole sequences, forward and backward, in float32.

A task is one sequence's key-value head. It takes `QUERIES` at a time and keeps them in the lanes,
as `[keys, QUERIES]` and `[size, QUERIES]`, so softmax needs no sum across a vector.
"""

import math

from moekit.ops.cpu.arguments import Floats
from moekit.ops.cpu.kernels.pointers import present
from moekit.ops.cpu.kernels.registry import compiled, work
from moekit.ops.cpu.kernels.vectors import (
    LANES,
    LOG2_E,
    LOWEST,
    exp2,
    keep,
    load,
    maximum,
    multiply_add,
    splat,
    store,
)
from moekit.ops.cpu.training.arguments import TILE_COLUMNS, TILE_ROWS, Attention
from moekit.ops.cpu.training.tile import add_product, clear, fetch, put

QUERIES = TILE_COLUMNS

NEGLIGIBLE = 2.0**-30
"""Adding and removing this zeroes far smaller weights, which would become slow subnormals."""


@compiled
def transpose(values: Floats, rows: int, columns: int, out: Floats) -> None:
    for r in range(rows):
        for c in range(columns):
            out[c * rows + r] = values[r * columns + c]


@compiled
def softmax(a: Attention, scores: Floats, keys: int, lead: int) -> None:
    """In place. The first query is `lead` positions after the first key."""
    for lane in range(0, QUERIES, LANES):
        top, total = splat(LOWEST), splat(1e-30)
        for key in range(keys):
            seen_from = key - lead - lane
            values = keep(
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


@compiled
def softmax_back(a: Attention, weights: Floats, d: Floats, keys: int) -> None:
    """Turns the gradient of the weights into that of the scores."""
    for lane in range(0, QUERIES, LANES):
        mean = splat(0.0)
        for i in range(lane, keys * QUERIES, QUERIES):
            mean = multiply_add(load(weights, i), load(d, i), mean)
        for i in range(lane, keys * QUERIES, QUERIES):
            store(d, i, load(weights, i) * (load(d, i) - mean) * a.scale)


@work
def attend(a: Attention, task: int, scratch: Floats) -> None:
    sequence, kv_head, size = task // a.kv_heads, task % a.kv_heads, a.size
    start, length = a.bounds[sequence], a.bounds[sequence + 1] - a.bounds[sequence]
    every, room = a.heads + 2 * a.kv_heads, (length + QUERIES - 1) // QUERIES * QUERIES
    k, v = scratch, scratch[room * size :]
    dk, dv, weights = v[room * size :], v[2 * room * size :], v[3 * room * size :]
    d_scores, q = weights[room * QUERIES :], weights[2 * room * QUERIES :]
    d_out, turned = q[size * QUERIES :], q[2 * size * QUERIES :]
    k_row, is_back = start * every + a.heads + kv_head, present(a.d_qkv.values)
    fetch(a.qkv, k_row, every, length, k, room, size)
    fetch(a.qkv, k_row + a.kv_heads, every, length, v, room, size)
    clear(dk, 2 * room * size * is_back)

    group = a.heads // a.kv_heads
    for first in range(0, length, QUERIES):
        count, low = (
            min(QUERIES, length - first),
            max(first - a.window + 1, 0) // TILE_ROWS * TILE_ROWS,
        )
        keys = (first + count - low + TILE_ROWS - 1) // TILE_ROWS * TILE_ROWS
        for head in range(kv_head * group, (kv_head + 1) * group):
            q_row, out_row = (start + first) * every + head, (start + first) * a.heads + head
            fetch(a.qkv, q_row, every, count, q, QUERIES, size)
            transpose(q, QUERIES, size, turned)
            clear(weights, keys * QUERIES)
            add_product(weights, keys, QUERIES, k[low * size :], size, 1, turned, size)
            softmax(a, weights, keys, first - low)
            if not is_back:
                clear(turned, size * QUERIES)
                add_product(turned, size, QUERIES, v[low * size :], 1, size, weights, keys)
                transpose(turned, size, QUERIES, q)
                put(q, size, a.out, out_row, a.heads, count)
                continue
            fetch(a.out, out_row, a.heads, count, d_out, QUERIES, size)
            transpose(d_out, QUERIES, size, turned)
            clear(d_scores, keys * QUERIES)
            add_product(d_scores, keys, QUERIES, v[low * size :], size, 1, turned, size)
            softmax_back(a, weights, d_scores, keys)
            add_product(dv[low * size :], keys, size, weights, QUERIES, 1, d_out, count)
            add_product(dk[low * size :], keys, size, d_scores, QUERIES, 1, q, count)
            clear(turned, size * QUERIES)
            add_product(turned, size, QUERIES, k[low * size :], 1, size, d_scores, keys)
            transpose(turned, size, QUERIES, q)
            put(q, size, a.d_qkv, q_row, every, count)
    if is_back:
        put(dk, size, a.d_qkv, k_row, every, length)
        put(dv, size, a.d_qkv, k_row + a.kv_heads, every, length)
