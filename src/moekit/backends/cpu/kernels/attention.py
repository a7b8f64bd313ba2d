"""Causal attention over the paged KV cache, with an online softmax as in FlashAttention.

The keys are cut into splits of `KV_SPLIT_SIZE`. Each split gives a query a partial result: its
highest score, the sum of its unnormalised probabilities, and its weighted sum of values. Partial
results are merged in the order of their splits. In a long prefill, each task merges as it goes. In
a small step, each split is a task and `merge_attention` follows, as in Flash-Decoding. Both ways
give the same bits.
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

SEQUENCE, FIRST_TOKEN, NUM_TOKENS, FIRST_SPLIT, NUM_SPLITS, FIRST_PARTIAL = range(NUM_TILE_FIELDS)
"""These index the fields of a tile, which is some tokens of one sequence by some KV splits."""

MAX_SCORE, SUM_EXP, VALUE_SCALE, VALUES = 0, 1, 2, PARTIAL_HEADER
"""These index a partial result, whose values are int32 multiples of `VALUE_SCALE`.

A running result has the same layout, but its values are float32.
"""

NUM_TILES, IS_SPLIT = range(2)
"""These index `AttentionWorkspace.plan`."""

MAX_PROB = np.float32(32767)
MAX_PROB_SUM = np.float32(2**19 - KV_SPLIT_SIZE)
"""A split's int16 probabilities are scaled within these limits, so that int32 sums cannot wrap."""


@kernel_helper
def first_visible_key(attn: PagedAttentionState, token: int) -> int:
    return max(attn.positions[token] + 1 - attn.sliding_window, 0) if attn.sliding_window else 0


@kernel_helper
def list_tiles(attn: PagedAttentionState, tiles: Int64Ptr, max_splits: int) -> tuple[int, int]:
    """Cut the step into tiles, and return the numbers of tiles and of (token, split) pairs."""
    max_tokens = max(QUERY_ROWS // attn.gqa_ratio, 1)
    num_tiles = num_partials = 0
    for sequence in range(attn.num_sequences[0]):
        first_token = attn.cu_seqlens[sequence]
        while first_token < attn.cu_seqlens[sequence + 1]:
            num_tokens = min(max_tokens, attn.cu_seqlens[sequence + 1] - first_token)
            split = first_visible_key(attn, first_token) // KV_SPLIT_SIZE
            split_stop = attn.positions[first_token + num_tokens - 1] // KV_SPLIT_SIZE + 1
            while split < split_stop:
                num_splits = min(max_splits, split_stop - split)
                tile = tiles[num_tiles * NUM_TILE_FIELDS :]
                tile[SEQUENCE] = sequence
                tile[FIRST_TOKEN] = first_token
                tile[NUM_TOKENS] = num_tokens
                tile[FIRST_SPLIT] = split
                tile[NUM_SPLITS] = num_splits
                tile[FIRST_PARTIAL] = num_partials
                num_tiles += 1
                num_partials += num_tokens * num_splits
                split += num_splits
            first_token += num_tokens
    return num_tiles, num_partials


@kernel_helper
def last_position(attn: PagedAttentionState, tile: Int64Ptr) -> int:
    return attn.positions[tile[FIRST_TOKEN] + tile[NUM_TOKENS] - 1]


@kernel_helper
def shared_partials(
    attn: PagedAttentionState, workspace: AttentionWorkspace, kv_head: int, tile: Int64Ptr
) -> Float32Ptr:
    """Return where a tile leaves its partial results for `merge_attention`."""
    first_row = (kv_head * MAX_PARTIAL_ROWS + tile[FIRST_PARTIAL]) * attn.gqa_ratio
    return workspace.partials[first_row * (VALUES + attn.padded_value_dim) :]


@kernel_helper
def softmax(
    scores: Float32Ptr,
    kv_scales: Float32Ptr,
    query_scale: np.float32,
    start: int,
    stop: int,
    probs: Int16Ptr,
    partial: Float32Ptr,
) -> None:
    """Turn one query's int32 scores for keys `start` to `stop` into int16 probabilities.

    These are not normalised, and they include the values' scales.
    """
    first = start // LANES * LANES
    last = (stop - 1) // LANES * LANES
    maxima = splat(LOWEST)
    for i in range(first, last + LANES, LANES):
        values = load(cast_ptr(scores, np.int32), i) * load(kv_scales, i) * query_scale
        if i < start or i + LANES > stop:
            values = mask_lanes(values, start - i, stop - i, LOWEST)
        store(scores, i, values)
        maxima = maximum(values, maxima)

    max_score = lane_max(maxima)
    sum_exp = prob_sum = prob_max = splat(0.0)
    for i in range(first, last + LANES, LANES):
        values = exp2(load(scores, i) - max_score)
        sum_exp += values
        values *= load(kv_scales, KV_SPLIT_SIZE + i)
        store(scores, i, values)
        prob_sum += values
        prob_max = maximum(values, prob_max)

    scale = max(lane_max(prob_max) / MAX_PROB, lane_sum(prob_sum) / MAX_PROB_SUM) + SCALE_EPS
    inv_scale = np.float32(1) / scale
    for i in range(0, KV_SPLIT_SIZE, LANES):
        store(probs, i, load(scores, i) * inv_scale if first <= i <= last else splat(0.0))
    partial[MAX_SCORE] = max_score
    partial[SUM_EXP] = lane_sum(sum_exp)
    partial[VALUE_SCALE] = scale


@kernel_helper
def set_prefetch_ptrs(
    attn: PagedAttentionState, tile: Int64Ptr, kv_head: int, split: int, prefetch_ptrs: Int64Ptr
) -> None:
    """Make the microkernel prefetch a split's pages, or the quarters of its only page."""
    first_page = split * KV_SPLIT_SIZE // PAGE_SIZE
    last_page = last_position(attn, tile) // PAGE_SIZE
    mean_dim = (attn.padded_key_dim + attn.padded_value_dim) // 2
    for stream in range(NUM_PLANES):
        page = get_head_page(attn, tile[SEQUENCE], kv_head, min(first_page + stream, last_page))
        offset = stream * PAGE_SIZE * mean_dim if first_page == last_page else 0
        prefetch_ptrs[stream] = ptr_to_int(page) + offset
        for i in range(0, 2 * PAGE_SIZE, LANES):
            prefetch(page_scales(attn, page)[i:])


@kernel_helper
def attend_split(
    args: PagedAttentionArgs,
    tile: Int64Ptr,
    kv_head: int,
    split: int,
    prefetch_ptrs: Int64Ptr,
    partials: Float32Ptr,
    scratch: Float32Ptr,
) -> None:
    """Compute the partial result of each of a tile's queries over one split of the keys."""
    attn = args.attn
    dim = attn.padded_key_dim
    sequence = tile[SEQUENCE]
    first_token = tile[FIRST_TOKEN]
    num_rows = tile[NUM_TOKENS] * attn.gqa_ratio
    first_query = (kv_head * attn.max_num_tokens + first_token) * attn.gqa_ratio
    queries = attn.queries[first_query * dim :]
    partial_size = VALUES + attn.padded_value_dim
    kv_scales = scratch
    scores = scratch[2 * KV_SPLIT_SIZE :]
    probs = cast_ptr(scores[num_rows * SCORE_STRIDE :], np.int16)

    # Keys are counted from `base`, which is the split's first position.
    base = split * KV_SPLIT_SIZE
    start = max(first_visible_key(attn, first_token) - base, 0) // PAGE_SIZE * PAGE_SIZE
    stop = min(last_position(attn, tile) + 1 - base, KV_SPLIT_SIZE)

    # scores = queries @ keys.T
    for key in range(start, stop, PAGE_SIZE):
        page = get_head_page(attn, sequence, kv_head, (base + key) // PAGE_SIZE)
        for column in range(0, min(PAGE_SIZE, stop - key), PANEL_SIZE):
            call_void(
                args.matmul_int16,
                page_keys(page)[column * dim :],
                dim // 2,
                queries,
                dim,
                num_rows,
                scores[key + column :],
                SCORE_STRIDE,
                0,
                prefetch_ptrs,
            )
        # Whatever lies past the newest key was another sequence's, and may be NaN.
        for i in range(0, PAGE_SIZE, LANES):
            store(kv_scales, key + i, load(page_scales(attn, page), i))
            value_scales = load(page_scales(attn, page), PAGE_SIZE + i)
            value_scales = mask_lanes(value_scales, 0, stop - key - i, 0.0)
            store(kv_scales, KV_SPLIT_SIZE + key + i, value_scales)

    for row in range(num_rows):
        token = first_token + row // attn.gqa_ratio
        partial = partials[row * partial_size :]
        low = max(first_visible_key(attn, token) - base, 0)
        high = min(attn.positions[token] + 1 - base, KV_SPLIT_SIZE)
        partial[SUM_EXP] = 0
        if low < high:
            query_scale = attn.query_scales[first_query + row]
            offset = row * SCORE_STRIDE
            softmax(scores[offset:], kv_scales, query_scale, low, high, probs[offset:], partial)

    # partials = probs @ values
    for key in range(start, stop, PAGE_SIZE):
        page = get_head_page(attn, sequence, kv_head, (base + key) // PAGE_SIZE)
        num_k_steps = (min(PAGE_SIZE, stop - key) + 3) // 4 * 2
        for column in range(0, attn.padded_value_dim, PANEL_SIZE):
            call_void(
                args.matmul_int16,
                page_values(attn, page)[column * PAGE_SIZE :],
                num_k_steps,
                probs[key:],
                SCORE_STRIDE,
                num_rows,
                partials[VALUES + column :],
                partial_size,
                key - start,  # Every page after the first accumulates.
                prefetch_ptrs,
            )


@kernel_helper
def reset_results(attn: PagedAttentionState, num_rows: int, results: Float32Ptr) -> None:
    size = VALUES + attn.padded_value_dim
    for i in range(0, num_rows * size, LANES):
        store(results, i, 0.0)
    for row in range(num_rows):
        results[row * size + MAX_SCORE] = LOWEST


@kernel_helper
def merge_partials(
    attn: PagedAttentionState, num_rows: int, partials: Float32Ptr, results: Float32Ptr
) -> None:
    """Add one split's partial results to the running results, rescaled to a common maximum."""
    size = VALUES + attn.padded_value_dim
    for row in range(num_rows):
        partial = partials[row * size :]
        result = results[row * size :]
        if partial[SUM_EXP] != 0:
            max_score = max(result[MAX_SCORE], partial[MAX_SCORE])
            old_scale = exp2(result[MAX_SCORE] - max_score)
            new_scale = exp2(partial[MAX_SCORE] - max_score)
            result[MAX_SCORE] = max_score
            result[SUM_EXP] = first_lane(old_scale * result[SUM_EXP] + new_scale * partial[SUM_EXP])
            new_scale *= partial[VALUE_SCALE]
            for i in range(VALUES, size, LANES):
                added = load(cast_ptr(partial, np.int32), i) * new_scale
                store(result, i, multiply_add(load(result, i), old_scale, added))


@kernel_helper
def write_output(
    attn: PagedAttentionState, tile: Int64Ptr, kv_head: int, results: Float32Ptr, out: RowBuffer
) -> None:
    """Normalise a tile's running results, and write them to their heads' columns of `out`."""
    for row in range(tile[NUM_TOKENS] * attn.gqa_ratio):
        token = tile[FIRST_TOKEN] + row // attn.gqa_ratio
        head = kv_head * attn.gqa_ratio + row % attn.gqa_ratio
        result = results[row * (VALUES + attn.padded_value_dim) :]
        target = row_ptr(out, token)[head * attn.value_dim :]
        inv_sum = np.float32(1) / result[SUM_EXP]
        for i in range(attn.value_dim):
            target[i] = result[VALUES + i] * inv_sum
        if kv_head == 0:
            clear_padding(out, token)


@kernel_plan
def plan_paged_attention(args: PagedAttentionArgs) -> int:
    num_tiles, num_partials = list_tiles(args.attn, args.workspace.tiles, 2**31)
    is_split = num_tiles < num_partials <= MAX_PARTIAL_ROWS and args.out.num_rows[0] <= QUERY_ROWS
    if is_split:
        num_tiles, _ = list_tiles(args.attn, args.workspace.tiles, 1)
    args.workspace.plan[NUM_TILES] = num_tiles
    args.workspace.plan[IS_SPLIT] = is_split
    return num_tiles * args.attn.num_kv_heads


@kernel_work
def paged_attention(args: PagedAttentionArgs, task: int, scratch: Float32Ptr) -> None:
    """Attend for one tile and one KV head, and prefetch what the next task will read."""
    attn = args.attn
    workspace = args.workspace
    num_tiles = workspace.plan[NUM_TILES]
    is_split = workspace.plan[IS_SPLIT]
    kv_head = task // num_tiles
    tile = workspace.tiles[task % num_tiles * NUM_TILE_FIELDS :]
    next_task = min(task + 1, num_tiles * attn.num_kv_heads - 1)
    next_kv_head = next_task // num_tiles
    next_tile = workspace.tiles[next_task % num_tiles * NUM_TILE_FIELDS :]

    num_rows = tile[NUM_TOKENS] * attn.gqa_ratio
    last_split = tile[FIRST_SPLIT] + tile[NUM_SPLITS] - 1
    size = num_rows * (VALUES + attn.padded_value_dim)
    prefetch_ptrs = cast_ptr(scratch, np.int64)
    results = scratch[LANES:]
    partials = shared_partials(attn, workspace, kv_head, tile) if is_split else results[size:]
    reset_results(attn, num_rows, results)
    for split in range(tile[FIRST_SPLIT], last_split + 1):
        if split < last_split:
            set_prefetch_ptrs(attn, tile, kv_head, split + 1, prefetch_ptrs)
        else:
            set_prefetch_ptrs(attn, next_tile, next_kv_head, next_tile[FIRST_SPLIT], prefetch_ptrs)
        attend_split(args, tile, kv_head, split, prefetch_ptrs, partials, results[2 * size :])
        if not is_split:
            merge_partials(attn, num_rows, partials, results)
    if not is_split:
        write_output(attn, tile, kv_head, results, args.out)


@kernel_plan
def plan_merge_attention(args: MergeAttentionArgs) -> int:
    return args.attn.num_kv_heads if args.workspace.plan[IS_SPLIT] else 0


@kernel_work
def merge_attention(args: MergeAttentionArgs, kv_head: int, results: Float32Ptr) -> None:
    """Merge one KV head's partial results, if each split was a task of its own."""
    attn = args.attn
    for index in range(args.workspace.plan[NUM_TILES]):
        tile = args.workspace.tiles[index * NUM_TILE_FIELDS :]
        num_rows = tile[NUM_TOKENS] * attn.gqa_ratio
        if tile[FIRST_SPLIT] == first_visible_key(attn, tile[FIRST_TOKEN]) // KV_SPLIT_SIZE:
            reset_results(attn, num_rows, results)
        partials = shared_partials(attn, args.workspace, kv_head, tile)
        merge_partials(attn, num_rows, partials, results)
        if tile[FIRST_SPLIT] == last_position(attn, tile) // KV_SPLIT_SIZE:
            write_output(attn, tile, kv_head, results, args.out)
