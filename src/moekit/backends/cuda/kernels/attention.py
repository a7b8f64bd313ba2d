"""Causal attention over the cache's pages, for prefill and decode alike.

A program takes a tile of one sequence's tokens, with all the query heads that share a key head.
When that makes too few programs, each tile's pages are split among several, and merged after.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from moekit.backends.cuda.device import Gpu
from moekit.backends.cuda.kernels.configs import get_attention_config
from moekit.backends.cuda.kernels.kv_cache import PAGE_SIZE, find_sequence_index
from moekit.ops.batch import Batch
from moekit.ops.specs import AttentionSpec

MOST_SPLITS = 32
PROGRAMS_EACH = 3
"""For each multiprocessor: enough loads in flight to fill the memory's bandwidth."""

LOWEST = tl.constexpr(-1e30)
"""Finite, so that a query that sees no key of a page takes no infinity from another."""


def paged_attention(
    gpu: Gpu, queries: Tensor, batch: Batch, spec: AttentionSpec, max_query_len: int
) -> Tensor:
    """`longest` is the number of tokens in a chunk that the tiles are chosen for."""
    assert batch.kv_cache is not None
    cache = batch.kv_cache.layers[spec.layer]
    tokens, sequences, group = (
        len(queries),
        len(batch.cu_seqlens) - 1,
        spec.num_heads // spec.num_kv_heads,
    )
    span = max(triton.next_power_of_2(spec.head_dim), 16)
    tile = get_attention_config(gpu, max_query_len, group, span * queries.itemsize)
    tile_tokens = tile.block_q // group
    programs = max(tokens // tile_tokens, sequences) * spec.num_kv_heads
    splits = min(max(PROGRAMS_EACH * gpu.num_sms // programs, 1), MOST_SPLITS)

    out, partials, totals = torch.empty_like(queries), None, None
    if splits > 1:
        totals = queries.new_empty(tokens, spec.num_heads, splits, dtype=torch.float32)
        partials = totals.new_empty(*totals.shape, spec.head_dim)
    _attend[(tokens // tile_tokens + sequences) * spec.num_kv_heads, splits](
        queries, cache, out if partials is None else partials, totals,
        batch.positions, batch.cu_seqlens, batch.page_table, batch.page_indptr, sequences,
        spec.scale * math.log2(math.e), PAGE_STRIDE=cache.stride(0), KV_HEADS=spec.num_kv_heads,
        GROUP=group, SIZE=spec.head_dim, WINDOW=spec.sliding_window, QUERIES=tile.block_q, SPAN=span,
        num_warps=tile.num_warps, num_stages=tile.num_stages,
    )  # fmt: skip
    if splits > 1:
        _merge[(tokens * spec.num_heads,)](
            partials, totals, out, splits, spec.head_dim, span, MOST_SPLITS
        )
    return out


@triton.jit(do_not_specialize=["sequences"])
def _attend(
    queries: tl.tensor, cache: tl.tensor, out: tl.tensor, totals: tl.tensor, positions: tl.tensor,
    bounds: tl.tensor, pages: tl.tensor, page_bounds: tl.tensor, sequences: tl.tensor,
    scale: tl.tensor, PAGE_STRIDE: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr,
    SIZE: tl.constexpr, WINDOW: tl.constexpr, QUERIES: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    # Sequence s owns the tiles from bounds[s] // TOKENS + s, of which the last may be empty.
    # Late tiles see the most keys, so they start first.
    TOKENS: tl.constexpr = QUERIES // GROUP
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    tile, kv_head = program // KV_HEADS, program % KV_HEADS
    sequence = find_sequence_index(tile, bounds, sequences, TOKENS, 1)
    start = tl.load(bounds + sequence)
    first = start + (tile - start // TOKENS - sequence) * TOKENS
    count = tl.minimum(tl.load(bounds + sequence + 1) - first, TOKENS).to(tl.int32)
    if count > 0:
        lanes, columns = tl.arange(0, QUERIES), tl.arange(0, SPAN)[None, :]
        tokens = lanes // GROUP
        heads = ((first + tokens) * KV_HEADS + kv_head) * GROUP + lanes % GROUP
        inside = (tokens < count)[:, None] & (columns < SIZE)
        q = tl.load(queries + heads[:, None] * SIZE + columns, inside, 0.0)

        position = tl.load(positions + first).to(tl.int32)
        length = position + count
        oldest = 0 if WINDOW is None else tl.maximum(position - WINDOW + 1, 0) // PAGE_SIZE
        split, splits, newest = tl.program_id(1), tl.num_programs(1), tl.cdiv(length, PAGE_SIZE)
        share = tl.cdiv(newest - oldest, splits)
        low = oldest + split * share
        high = tl.minimum(low + share, newest)
        # Every query sees all of the pages before this one, so they need no mask.
        edge = tl.minimum(tl.maximum(position // PAGE_SIZE, low), high) if WINDOW is None else low

        keys, pages = cache + kv_head * PAGE_SIZE * SIZE, pages + tl.load(page_bounds + sequence)
        top, total = tl.full((QUERIES,), LOWEST, tl.float32), tl.zeros((QUERIES,), tl.float32)
        result = tl.zeros((QUERIES, SPAN), tl.float32)
        for masked in tl.static_range(2):
            for index in range(tl.maximum(edge, low) if masked else low, high if masked else edge):
                slots = tl.arange(0, PAGE_SIZE)
                at = keys + tl.load(pages + index) * PAGE_STRIDE + slots[:, None] * SIZE + columns
                written = columns < SIZE
                if masked:
                    written &= (index * PAGE_SIZE + slots < length)[:, None]
                k = tl.load(at, written, 0.0)
                v = tl.load(at + KV_HEADS * PAGE_SIZE * SIZE, written, 0.0)
                scores = tl.dot(q, k.T, input_precision="tf32x3") * scale
                if masked:
                    ages = (position + tokens)[:, None] - (index * PAGE_SIZE + slots)[None, :]
                    seen = ages >= 0 if WINDOW is None else (ages >= 0) & (ages < WINDOW)
                    scores = tl.where(seen, scores, -float("inf"))
                higher = tl.maximum(top, tl.max(scores, 1))
                weights, fading = tl.exp2(scores - higher[:, None]), tl.exp2(top - higher)
                top, total = higher, total * fading + tl.sum(weights, 1)
                result = tl.dot(
                    weights.to(v.dtype), v, result * fading[:, None], input_precision="tf32x3"
                )

        total = tl.maximum(total, 1.0)  # which is less only if the query saw no key
        if totals is not None:
            heads = heads * splits + split
            tl.store(totals + heads, top + tl.log2(total), tokens < count)
        tl.store(out + heads[:, None] * SIZE + columns, result / total[:, None], inside)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    partials: tl.tensor, totals: tl.tensor, out: tl.tensor, splits: tl.tensor,
    SIZE: tl.constexpr, SPAN: tl.constexpr, MOST_SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    """`totals` holds the logarithm of each split's weight."""
    head, columns = tl.program_id(0).to(tl.int64), tl.arange(0, SPAN)
    parts, used = head * splits + tl.arange(0, MOST_SPLITS), tl.arange(0, MOST_SPLITS) < splits
    logarithms = tl.load(totals + parts, used, LOWEST)
    weights = tl.exp2(logarithms - tl.max(logarithms))
    inside = used[:, None] & (columns < SIZE)[None, :]
    results = tl.load(partials + parts[:, None] * SIZE + columns[None, :], inside, 0.0)
    merged = tl.sum(results * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + head * SIZE + columns, merged, columns < SIZE)
