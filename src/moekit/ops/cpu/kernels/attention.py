"""Causal attention over the paged cache.

Each span of keys gives a query a partial result: its highest score, the sum of its weights,
and its weighted values. Partials are folded in order of span. A long prompt's tasks fold as
they go; a small step makes each span a task and `merge` folds them, to the same bits.
"""

import numpy as np

from moekit.ops.cpu.arguments import Attend, Floats, Halves, Heads, Ints, Merge, Rows, Work
from moekit.ops.cpu.kernels.cache import TINY, keys_in, page_of, scales_in, values_in
from moekit.ops.cpu.kernels.pointers import call, prefetch, view
from moekit.ops.cpu.kernels.registry import compiled, plan, work
from moekit.ops.cpu.kernels.rows import clear_padding, row
from moekit.ops.cpu.kernels.vectors import (
    LANES,
    LOWEST,
    exp2,
    keep,
    lane_max,
    lane_sum,
    load,
    maximum,
    multiply_add,
    splat,
    store,
)
from moekit.ops.cpu.layout import (
    PAGE,
    PANEL,
    PARTIAL_HEADER,
    PARTIAL_ROWS,
    QUERY_ROWS,
    SPAN,
    STRIDE,
    TILE_FIELDS,
)

TOP, TOTAL, UNIT, VALUES = 0, 1, 2, PARTIAL_HEADER
"""A partial's fields. Its values are int32, and `UNIT` is what one of them is worth."""

WEIGHT_PEAK, WEIGHT_SUM = np.float32(32767), np.float32(2**19 - SPAN)


@compiled
def oldest_key(h: Heads, token: int) -> int:
    return max(h.positions[token] + 1 - h.window, 0) if h.window else 0


@compiled
def list_tiles(h: Heads, tiles: Ints, spans_each: int) -> tuple[int, int]:
    """Cut the step into tiles of tokens and spans. Returns their number and their total rows."""
    most = max(QUERY_ROWS // h.group, 1)
    count = rows = 0
    for sequence in range(h.sequences[0]):
        first = h.bounds[sequence]
        while first < h.bounds[sequence + 1]:
            tokens = min(most, h.bounds[sequence + 1] - first)
            span, stop = oldest_key(h, first) // SPAN, h.positions[first + tokens - 1] // SPAN + 1
            while span < stop:
                tile, spans = tiles[count * TILE_FIELDS :], min(spans_each, stop - span)
                tile[0], tile[1], tile[2] = sequence, first, tokens
                tile[3], tile[4], tile[5] = span, spans, rows
                count, rows, span = count + 1, rows + tokens * spans, span + spans
            first += tokens
    return count, rows


@compiled
def shared_partials(h: Heads, work: Work, head: int, tile: Ints) -> Floats:
    return work.partials[(head * PARTIAL_ROWS + tile[5]) * h.group * (VALUES + h.size) :]


@compiled
def softmax(
    scores: Floats,
    scales: Floats,
    scale: np.float32,
    start: int,
    stop: int,
    weights: Halves,
    partial: Floats,
) -> None:
    """Turn a query's integer scores into int16 weights, which include the values' scales."""
    first, last = start // LANES * LANES, (stop - 1) // LANES * LANES
    highest = splat(LOWEST)
    for i in range(first, last + LANES, LANES):
        values = load(view(scores, np.int32), i) * load(scales, i) * scale
        if i < start or i + LANES > stop:
            values = keep(values, start - i, stop - i, LOWEST)
        store(scores, i, values)
        highest = maximum(values, highest)

    top = lane_max(highest)
    total = mass = peak = splat(0.0)
    for i in range(first, last + LANES, LANES):
        values = exp2(load(scores, i) - top)
        total += values
        values *= load(scales, SPAN + i)
        store(scores, i, values)
        mass, peak = mass + values, maximum(values, peak)

    unit = max(lane_max(peak) / WEIGHT_PEAK, lane_sum(mass) / WEIGHT_SUM) + TINY
    inverse = np.float32(1) / unit
    for i in range(0, SPAN, LANES):
        store(weights, i, load(scores, i) * inverse if first <= i <= last else splat(0.0))
    partial[TOP], partial[TOTAL], partial[UNIT] = top, lane_sum(total), unit


@compiled
def attend_span(
    a: Attend, tile: Ints, head: int, span: int, partials: Floats, scratch: Floats
) -> None:
    h, sequence, first, tokens = a.heads, tile[0], tile[1], tile[2]
    rows, query = tokens * h.group, (head * h.capacity + first) * h.group
    scales, scores = scratch, scratch[2 * SPAN :]
    weights, width = view(scores[rows * STRIDE :], np.int16), VALUES + h.size

    base, newest = span * SPAN, h.positions[first + tokens - 1]
    start, stop = max(oldest_key(h, first) - base, 0) // PAGE * PAGE, min(newest + 1 - base, SPAN)
    for key in range(start, stop, PAGE):
        page = page_of(h, sequence, head, (base + key) // PAGE)
        for i in range(0, 2 * PAGE, LANES):
            prefetch(scales_in(h, page)[i:])
        following = page_of(h, sequence, head, min(base + key + PAGE, newest) // PAGE)
        ahead = keys_in(h, following)
        if key + PAGE >= stop:
            ahead = values_in(h, page_of(h, sequence, head, (base + start) // PAGE))
        for column in range(0, min(PAGE, stop - key), PANEL):
            offset, out = column * h.size, scores[key + column :]
            keys, queries = keys_in(h, page)[offset:], h.queries[query * h.size :]
            call(a.pairs, keys, ahead[offset:], queries, h.size, rows, h.size // 2, out, STRIDE, 0)
        # What lies past the newest key is another sequence's, and may be NaN.
        for i in range(0, PAGE, LANES):
            store(scales, key + i, load(scales_in(h, page), i))
            written = keep(load(scales_in(h, page), PAGE + i), 0, stop - key - i, 0.0)
            store(scales, SPAN + key + i, written)

    for r in range(rows):
        token, partial = first + r // h.group, partials[r * width :]
        low, high = max(oldest_key(h, token) - base, 0), min(h.positions[token] + 1 - base, SPAN)
        partial[TOTAL] = 0
        if low < high:
            scale = h.query_scales[query + r]
            softmax(scores[r * STRIDE :], scales, scale, low, high, weights[r * STRIDE :], partial)

    for key in range(start, stop, PAGE):
        values = values_in(h, page_of(h, sequence, head, (base + key) // PAGE))
        following = page_of(h, sequence, head, min(base + key + PAGE, newest) // PAGE)
        ahead = values_in(h, following) if key + PAGE < stop else keys_in(h, following)
        steps, x = (min(PAGE, stop - key) + 1) // 2, weights[key:]
        for column in range(0, h.size, PANEL):
            at, out = column * PAGE, partials[VALUES + column :]
            call(a.pairs, values[at:], ahead[at:], x, STRIDE, rows, steps, out, width, key - start)


@compiled
def reset(h: Heads, rows: int, states: Floats) -> None:
    width = VALUES + h.size
    for i in range(0, rows * width, LANES):
        store(states, i, 0.0)
    for r in range(rows):
        states[r * width + TOP] = LOWEST


@compiled
def fold(h: Heads, rows: int, partials: Floats, states: Floats) -> None:
    width = VALUES + h.size
    for r in range(rows):
        partial, state = partials[r * width :], states[r * width :]
        if partial[TOTAL] != 0:
            top = max(state[TOP], partial[TOP])
            old, new = exp2(state[TOP] - top), exp2(partial[TOP] - top)
            state[TOP] = top
            state[TOTAL] = lane_max(old * state[TOTAL] + new * partial[TOTAL])
            new *= partial[UNIT]
            for i in range(VALUES, width, LANES):
                added = load(view(partial, np.int32), i) * new
                store(state, i, multiply_add(load(state, i), old, added))


@compiled
def finish(h: Heads, tile: Ints, head: int, states: Floats, out: Rows) -> None:
    for r in range(tile[2] * h.group):
        token, state = tile[1] + r // h.group, states[r * (VALUES + h.size) :]
        target = row(out, token)[(head * h.group + r % h.group) * h.head_size :]
        inverse = np.float32(1) / state[TOTAL]
        for i in range(h.head_size):
            target[i] = state[VALUES + i] * inverse
        if head == 0:
            clear_padding(out, token)


@plan
def plan_attend(a: Attend) -> int:
    tiles, rows = list_tiles(a.heads, a.work.tiles, 2**31)
    split = tiles < rows <= PARTIAL_ROWS and a.out.live[0] <= QUERY_ROWS
    if split:
        tiles, _ = list_tiles(a.heads, a.work.tiles, 1)
    a.work.state[0], a.work.state[1] = tiles, split
    return tiles * a.heads.kv_heads


@work
def attend(a: Attend, task: int, scratch: Floats) -> None:
    h, tiles, split = a.heads, a.work.state[0], a.work.state[1]
    head, tile = task // tiles, a.work.tiles[task % tiles * TILE_FIELDS :]
    if split:
        attend_span(a, tile, head, tile[3], shared_partials(h, a.work, head, tile), scratch)
        return
    rows = tile[2] * h.group
    size = rows * (VALUES + h.size)
    states, partials = scratch, scratch[size:]
    reset(h, rows, states)
    for span in range(tile[3], tile[3] + tile[4]):
        attend_span(a, tile, head, span, partials, scratch[2 * size :])
        fold(h, rows, partials, states)
    finish(h, tile, head, states, a.out)


@plan
def plan_merge(a: Merge) -> int:
    return a.heads.kv_heads if a.work.state[1] else 0


@work
def merge(a: Merge, head: int, states: Floats) -> None:
    h, tiles = a.heads, a.work.state[0]
    for index in range(tiles):
        tile = a.work.tiles[index * TILE_FIELDS :]
        rows = tile[2] * h.group
        if tile[3] == oldest_key(h, tile[1]) // SPAN:
            reset(h, rows, states)
        fold(h, rows, shared_partials(h, a.work, head, tile), states)
        if tile[3] == h.positions[tile[1] + tile[2] - 1] // SPAN:
            finish(h, tile, head, states, a.out)
