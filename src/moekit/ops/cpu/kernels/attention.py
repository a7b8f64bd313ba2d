"""Causal attention over the paged cache.

Each span of keys gives a query a partial result: its highest score, the sum of its weights,
and its weighted values. Partials are folded in order of span. A long prompt's tasks fold as
they go; a small step makes each span a task and `merge` folds them, to the same bits.
"""

import numpy as np

from moekit.ops import PAGE
from moekit.ops.cpu.arguments import Attend, Floats, Halves, Heads, Ints, Merge, Rows, Work
from moekit.ops.cpu.kernels.cache import TINY, keys_in, page_of, scales_in, values_in
from moekit.ops.cpu.kernels.pointers import address, call, prefetch, view
from moekit.ops.cpu.kernels.registry import compiled, plan, work
from moekit.ops.cpu.kernels.rows import clear_padding, row
from moekit.ops.cpu.kernels.vectors import (
    LANES,
    LOWEST,
    exp2,
    first_lane,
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
    PANEL,
    PARTIAL_HEADER,
    PARTIAL_ROWS,
    PLANES,
    QUERY_ROWS,
    SPAN,
    STRIDE,
    TILE_FIELDS,
)

SEQUENCE, FIRST_TOKEN, TOKENS, FIRST_SPAN, SPANS, FIRST_PARTIAL = range(TILE_FIELDS)
"""A tile's fields."""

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
                tile[SEQUENCE], tile[FIRST_TOKEN], tile[TOKENS] = sequence, first, tokens
                tile[FIRST_SPAN], tile[SPANS], tile[FIRST_PARTIAL] = span, spans, rows
                count, rows, span = count + 1, rows + tokens * spans, span + spans
            first += tokens
    return count, rows


@compiled
def shared_partials(h: Heads, work: Work, head: int, tile: Ints) -> Floats:
    return work.partials[
        (head * PARTIAL_ROWS + tile[FIRST_PARTIAL]) * h.group * (VALUES + h.size) :
    ]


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
def look_ahead(h: Heads, tile: Ints, head: int, span: int, ahead: Ints) -> None:
    """Point the tiles' prefetching at a span: at its pages, or at the quarters of its only one."""
    first, last = span * SPAN // PAGE, h.positions[tile[FIRST_TOKEN] + tile[TOKENS] - 1] // PAGE
    for stream in range(PLANES):
        page = page_of(h, tile[SEQUENCE], head, min(first + stream, last))
        ahead[stream] = address(page) + (stream * PAGE * h.size if first == last else 0)
        for i in range(0, 2 * PAGE, LANES):
            prefetch(scales_in(h, page)[i:])


@compiled
def attend_span(
    a: Attend, tile: Ints, head: int, span: int, ahead: Ints, partials: Floats, scratch: Floats
) -> None:
    h, sequence, first, tokens = a.heads, tile[SEQUENCE], tile[FIRST_TOKEN], tile[TOKENS]
    rows, query = tokens * h.group, (head * h.capacity + first) * h.group
    scales, scores, queries = scratch, scratch[2 * SPAN :], h.queries[query * h.size :]
    weights, width = view(scores[rows * STRIDE :], np.int16), VALUES + h.size

    base, newest = span * SPAN, h.positions[first + tokens - 1]
    start, stop = max(oldest_key(h, first) - base, 0) // PAGE * PAGE, min(newest + 1 - base, SPAN)
    for key in range(start, stop, PAGE):
        page = page_of(h, sequence, head, (base + key) // PAGE)
        for column in range(0, min(PAGE, stop - key), PANEL):
            keys, out = keys_in(page)[column * h.size :], scores[key + column :]
            call(a.pairs, keys, h.size // 2, queries, h.size, rows, out, STRIDE, 0, ahead)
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
        page = page_of(h, sequence, head, (base + key) // PAGE)
        steps, x = (min(PAGE, stop - key) + 3) // 4 * 2, weights[key:]
        for column in range(0, h.size, PANEL):
            values, out = values_in(h, page)[column * PAGE :], partials[VALUES + column :]
            call(a.pairs, values, steps, x, STRIDE, rows, out, width, key - start, ahead)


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
            state[TOTAL] = first_lane(old * state[TOTAL] + new * partial[TOTAL])
            new *= partial[UNIT]
            for i in range(VALUES, width, LANES):
                added = load(view(partial, np.int32), i) * new
                store(state, i, multiply_add(load(state, i), old, added))


@compiled
def finish(h: Heads, tile: Ints, head: int, states: Floats, out: Rows) -> None:
    for r in range(tile[TOKENS] * h.group):
        token, state = tile[FIRST_TOKEN] + r // h.group, states[r * (VALUES + h.size) :]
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
    following = min(task + 1, tiles * h.kv_heads - 1)
    next_head, next_tile = following // tiles, a.work.tiles[following % tiles * TILE_FIELDS :]
    rows, last = tile[TOKENS] * h.group, tile[FIRST_SPAN] + tile[SPANS] - 1
    size = rows * (VALUES + h.size)
    ahead, states = view(scratch, np.int64), scratch[LANES:]
    partials = shared_partials(h, a.work, head, tile) if split else states[size:]
    reset(h, rows, states)
    for span in range(tile[FIRST_SPAN], last + 1):
        if span < last:
            look_ahead(h, tile, head, span + 1, ahead)
        else:
            look_ahead(h, next_tile, next_head, next_tile[FIRST_SPAN], ahead)
        attend_span(a, tile, head, span, ahead, partials, states[2 * size :])
        if not split:
            fold(h, rows, partials, states)
    if not split:
        finish(h, tile, head, states, a.out)


@plan
def plan_merge(a: Merge) -> int:
    return a.heads.kv_heads if a.work.state[1] else 0


@work
def merge(a: Merge, head: int, states: Floats) -> None:
    h, tiles = a.heads, a.work.state[0]
    for index in range(tiles):
        tile = a.work.tiles[index * TILE_FIELDS :]
        rows = tile[TOKENS] * h.group
        if tile[FIRST_SPAN] == oldest_key(h, tile[FIRST_TOKEN]) // SPAN:
            reset(h, rows, states)
        fold(h, rows, shared_partials(h, a.work, head, tile), states)
        if tile[FIRST_SPAN] == h.positions[tile[FIRST_TOKEN] + tile[TOKENS] - 1] // SPAN:
            finish(h, tile, head, states, a.out)
