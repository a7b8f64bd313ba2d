"""Causal attention over the paged cache.

Each span of keys gives a query a partial result: its highest score, the sum of its weights,
and its weighted values. Partials are folded in order of span. A long prompt's tasks fold as
they go; a small step makes each span a task and `merge` folds them, to the same bits.
"""

import numpy as np

from moekit.backends.cpu.kernel_args import (
    AttentionWorkspace,
    Float32Ptr,
    Int16Ptr,
    Int64Ptr,
    MergeAttentionArgs,
    PagedAttentionArgs,
    PagedAttentionState,
    RowBuffer,
)
from moekit.backends.cpu.kernels.intrinsics import call_void, cast_ptr, prefetch, ptr_to_int
from moekit.backends.cpu.kernels.kv_cache import (
    SCALE_EPS,
    get_head_page,
    page_keys,
    page_scales,
    page_values,
)
from moekit.backends.cpu.kernels.registry import kernel_helper, kernel_plan, kernel_work
from moekit.backends.cpu.kernels.rowwise import clear_padding, row_ptr
from moekit.backends.cpu.kernels.simd import (
    LANES,
    LOWEST,
    exp2,
    first_lane,
    lane_max,
    lane_sum,
    load,
    mask_lanes,
    maximum,
    multiply_add,
    splat,
    store,
)
from moekit.backends.cpu.layout import (
    KV_SPLIT_SIZE,
    MAX_PARTIAL_ROWS,
    NUM_PLANES,
    NUM_TILE_FIELDS,
    PANEL_SIZE,
    PARTIAL_HEADER,
    QUERY_ROWS,
    SCORE_STRIDE,
)
from moekit.ops import PAGE_SIZE

SEQUENCE, FIRST_TOKEN, TOKENS, FIRST_SPAN, SPANS, FIRST_PARTIAL = range(NUM_TILE_FIELDS)
"""A tile's fields."""

TOP, TOTAL, UNIT, VALUES = 0, 1, 2, PARTIAL_HEADER
"""A partial's fields. Its values are int32, and `UNIT` is what one of them is worth."""

WEIGHT_PEAK, WEIGHT_SUM = np.float32(32767), np.float32(2**19 - KV_SPLIT_SIZE)


@kernel_helper
def oldest_key(h: PagedAttentionState, token: int) -> int:
    return max(h.positions[token] + 1 - h.window, 0) if h.window else 0


@kernel_helper
def list_tiles(h: PagedAttentionState, tiles: Int64Ptr, spans_each: int) -> tuple[int, int]:
    """Cut the step into tiles of tokens and spans. Returns their number and their total rows."""
    most = max(QUERY_ROWS // h.group, 1)
    count = rows = 0
    for sequence in range(h.sequences[0]):
        first = h.bounds[sequence]
        while first < h.bounds[sequence + 1]:
            tokens = min(most, h.bounds[sequence + 1] - first)
            span, stop = (
                oldest_key(h, first) // KV_SPLIT_SIZE,
                h.positions[first + tokens - 1] // KV_SPLIT_SIZE + 1,
            )
            while span < stop:
                tile, spans = tiles[count * NUM_TILE_FIELDS :], min(spans_each, stop - span)
                tile[SEQUENCE], tile[FIRST_TOKEN], tile[TOKENS] = sequence, first, tokens
                tile[FIRST_SPAN], tile[SPANS], tile[FIRST_PARTIAL] = span, spans, rows
                count, rows, span = count + 1, rows + tokens * spans, span + spans
            first += tokens
    return count, rows


@kernel_helper
def shared_partials(
    h: PagedAttentionState, work: AttentionWorkspace, head: int, tile: Int64Ptr
) -> Float32Ptr:
    return work.partials[
        (head * MAX_PARTIAL_ROWS + tile[FIRST_PARTIAL]) * h.group * (VALUES + h.size) :
    ]


@kernel_helper
def softmax(
    scores: Float32Ptr,
    scales: Float32Ptr,
    scale: np.float32,
    start: int,
    stop: int,
    weights: Int16Ptr,
    partial: Float32Ptr,
) -> None:
    """Turn a query's integer scores into int16 weights, which include the values' scales."""
    first, last = start // LANES * LANES, (stop - 1) // LANES * LANES
    highest = splat(LOWEST)
    for i in range(first, last + LANES, LANES):
        values = load(cast_ptr(scores, np.int32), i) * load(scales, i) * scale
        if i < start or i + LANES > stop:
            values = mask_lanes(values, start - i, stop - i, LOWEST)
        store(scores, i, values)
        highest = maximum(values, highest)

    top = lane_max(highest)
    total = mass = peak = splat(0.0)
    for i in range(first, last + LANES, LANES):
        values = exp2(load(scores, i) - top)
        total += values
        values *= load(scales, KV_SPLIT_SIZE + i)
        store(scores, i, values)
        mass, peak = mass + values, maximum(values, peak)

    unit = max(lane_max(peak) / WEIGHT_PEAK, lane_sum(mass) / WEIGHT_SUM) + SCALE_EPS
    inverse = np.float32(1) / unit
    for i in range(0, KV_SPLIT_SIZE, LANES):
        store(weights, i, load(scores, i) * inverse if first <= i <= last else splat(0.0))
    partial[TOP], partial[TOTAL], partial[UNIT] = top, lane_sum(total), unit


@kernel_helper
def look_ahead(
    h: PagedAttentionState, tile: Int64Ptr, head: int, span: int, ahead: Int64Ptr
) -> None:
    """Point the tiles' prefetching at a span: at its pages, or at the quarters of its only one."""
    first, last = (
        span * KV_SPLIT_SIZE // PAGE_SIZE,
        h.positions[tile[FIRST_TOKEN] + tile[TOKENS] - 1] // PAGE_SIZE,
    )
    for stream in range(NUM_PLANES):
        page = get_head_page(h, tile[SEQUENCE], head, min(first + stream, last))
        ahead[stream] = ptr_to_int(page) + (stream * PAGE_SIZE * h.size if first == last else 0)
        for i in range(0, 2 * PAGE_SIZE, LANES):
            prefetch(page_scales(h, page)[i:])


@kernel_helper
def attend_span(
    a: PagedAttentionArgs,
    tile: Int64Ptr,
    head: int,
    span: int,
    ahead: Int64Ptr,
    partials: Float32Ptr,
    scratch: Float32Ptr,
) -> None:
    h, sequence, first, tokens = a.heads, tile[SEQUENCE], tile[FIRST_TOKEN], tile[TOKENS]
    rows, query = tokens * h.group, (head * h.capacity + first) * h.group
    scales, scores, queries = scratch, scratch[2 * KV_SPLIT_SIZE :], h.queries[query * h.size :]
    weights, width = cast_ptr(scores[rows * SCORE_STRIDE :], np.int16), VALUES + h.size

    base, newest = span * KV_SPLIT_SIZE, h.positions[first + tokens - 1]
    start, stop = (
        max(oldest_key(h, first) - base, 0) // PAGE_SIZE * PAGE_SIZE,
        min(newest + 1 - base, KV_SPLIT_SIZE),
    )
    for key in range(start, stop, PAGE_SIZE):
        page = get_head_page(h, sequence, head, (base + key) // PAGE_SIZE)
        for column in range(0, min(PAGE_SIZE, stop - key), PANEL_SIZE):
            keys, out = page_keys(page)[column * h.size :], scores[key + column :]
            call_void(
                a.pairs, keys, h.size // 2, queries, h.size, rows, out, SCORE_STRIDE, 0, ahead
            )
        # What lies past the newest key is another sequence's, and may be NaN.
        for i in range(0, PAGE_SIZE, LANES):
            store(scales, key + i, load(page_scales(h, page), i))
            written = mask_lanes(load(page_scales(h, page), PAGE_SIZE + i), 0, stop - key - i, 0.0)
            store(scales, KV_SPLIT_SIZE + key + i, written)

    for r in range(rows):
        token, partial = first + r // h.group, partials[r * width :]
        low, high = (
            max(oldest_key(h, token) - base, 0),
            min(h.positions[token] + 1 - base, KV_SPLIT_SIZE),
        )
        partial[TOTAL] = 0
        if low < high:
            scale = h.query_scales[query + r]
            softmax(
                scores[r * SCORE_STRIDE :],
                scales,
                scale,
                low,
                high,
                weights[r * SCORE_STRIDE :],
                partial,
            )

    for key in range(start, stop, PAGE_SIZE):
        page = get_head_page(h, sequence, head, (base + key) // PAGE_SIZE)
        steps, x = (min(PAGE_SIZE, stop - key) + 3) // 4 * 2, weights[key:]
        for column in range(0, h.size, PANEL_SIZE):
            values, out = page_values(h, page)[column * PAGE_SIZE :], partials[VALUES + column :]
            call_void(a.pairs, values, steps, x, SCORE_STRIDE, rows, out, width, key - start, ahead)


@kernel_helper
def reset(h: PagedAttentionState, rows: int, states: Float32Ptr) -> None:
    width = VALUES + h.size
    for i in range(0, rows * width, LANES):
        store(states, i, 0.0)
    for r in range(rows):
        states[r * width + TOP] = LOWEST


@kernel_helper
def fold(h: PagedAttentionState, rows: int, partials: Float32Ptr, states: Float32Ptr) -> None:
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
                added = load(cast_ptr(partial, np.int32), i) * new
                store(state, i, multiply_add(load(state, i), old, added))


@kernel_helper
def finish(
    h: PagedAttentionState, tile: Int64Ptr, head: int, states: Float32Ptr, out: RowBuffer
) -> None:
    for r in range(tile[TOKENS] * h.group):
        token, state = tile[FIRST_TOKEN] + r // h.group, states[r * (VALUES + h.size) :]
        target = row_ptr(out, token)[(head * h.group + r % h.group) * h.head_size :]
        inverse = np.float32(1) / state[TOTAL]
        for i in range(h.head_size):
            target[i] = state[VALUES + i] * inverse
        if head == 0:
            clear_padding(out, token)


@kernel_plan
def plan_paged_attention(a: PagedAttentionArgs) -> int:
    tiles, rows = list_tiles(a.heads, a.work.tiles, 2**31)
    split = tiles < rows <= MAX_PARTIAL_ROWS and a.out.live[0] <= QUERY_ROWS
    if split:
        tiles, _ = list_tiles(a.heads, a.work.tiles, 1)
    a.work.state[0], a.work.state[1] = tiles, split
    return tiles * a.heads.kv_heads


@kernel_work
def paged_attention(a: PagedAttentionArgs, task: int, scratch: Float32Ptr) -> None:
    h, tiles, split = a.heads, a.work.state[0], a.work.state[1]
    head, tile = task // tiles, a.work.tiles[task % tiles * NUM_TILE_FIELDS :]
    following = min(task + 1, tiles * h.kv_heads - 1)
    next_head, next_tile = following // tiles, a.work.tiles[following % tiles * NUM_TILE_FIELDS :]
    rows, last = tile[TOKENS] * h.group, tile[FIRST_SPAN] + tile[SPANS] - 1
    size = rows * (VALUES + h.size)
    ahead, states = cast_ptr(scratch, np.int64), scratch[LANES:]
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


@kernel_plan
def plan_merge_attention(a: MergeAttentionArgs) -> int:
    return a.heads.kv_heads if a.work.state[1] else 0


@kernel_work
def merge_attention(a: MergeAttentionArgs, head: int, states: Float32Ptr) -> None:
    h, tiles = a.heads, a.work.state[0]
    for index in range(tiles):
        tile = a.work.tiles[index * NUM_TILE_FIELDS :]
        rows = tile[TOKENS] * h.group
        if tile[FIRST_SPAN] == oldest_key(h, tile[FIRST_TOKEN]) // KV_SPLIT_SIZE:
            reset(h, rows, states)
        fold(h, rows, shared_partials(h, a.work, head, tile), states)
        if tile[FIRST_SPAN] == h.positions[tile[FIRST_TOKEN] + tile[TOKENS] - 1] // KV_SPLIT_SIZE:
            finish(h, tile, head, states, a.out)
