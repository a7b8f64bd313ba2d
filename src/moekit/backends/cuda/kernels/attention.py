"""Paged causal attention in the style of FlashAttention, for both prefill and decode.

A program computes one tile of a sequence's tokens, for all the query heads that share a KV head.
If that gives too few programs to fill the GPU, each tile's pages are split among several programs
(split-KV, as in Flash-Decoding), and a second kernel merges their results.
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

MAX_KV_SPLITS = 32

PROGRAMS_PER_SM = 3
"""This many programs on each SM keep enough loads in flight to use the memory's bandwidth."""

MIN_SCORE = tl.constexpr(-1e30)
"""The initial running maximum. With -inf, a fully masked page would give -inf - -inf = NaN."""


def paged_attention(
    gpu: Gpu, queries: Tensor, batch: Batch, spec: AttentionSpec, max_query_len: int
) -> Tensor:
    """Attend over the KV cache, which must already hold this step's keys and values.

    `max_query_len` only chooses the tile size, so the result is correct for longer chunks too.
    """
    assert batch.kv_cache is not None
    cache = batch.kv_cache.layers[spec.layer]
    num_tokens = len(queries)
    num_seqs = len(batch.cu_seqlens) - 1
    group_size = spec.num_heads // spec.num_kv_heads
    block_d = max(triton.next_power_of_2(spec.head_dim), 16)
    config = get_attention_config(gpu, max_query_len, group_size, block_d * queries.itemsize)
    num_full_tiles = num_tokens // (config.block_q // group_size)
    num_busy_programs = max(num_full_tiles, num_seqs) * spec.num_kv_heads
    num_splits = min(max(PROGRAMS_PER_SM * gpu.num_sms // num_busy_programs, 1), MAX_KV_SPLITS)

    out = torch.empty_like(queries)
    partial_out, lse = out, None
    if num_splits > 1:
        lse = queries.new_empty(num_tokens, spec.num_heads, num_splits, dtype=torch.float32)
        partial_out = lse.new_empty(*lse.shape, spec.head_dim)
    _paged_attention_kernel[(num_full_tiles + num_seqs) * spec.num_kv_heads, num_splits](
        queries, cache, partial_out, lse, batch.positions, batch.cu_seqlens, batch.page_table,
        batch.page_indptr, num_seqs, spec.scale * math.log2(math.e),
        PAGE_STRIDE=cache.stride(0), NUM_KV_HEADS=spec.num_kv_heads, GROUP_SIZE=group_size,
        HEAD_DIM=spec.head_dim, SLIDING_WINDOW=spec.sliding_window, BLOCK_Q=config.block_q,
        BLOCK_D=block_d, num_warps=config.num_warps, num_stages=config.num_stages,
    )  # fmt: skip
    if num_splits > 1:
        _merge_splits_kernel[(num_tokens * spec.num_heads,)](
            partial_out, lse, out, num_splits,
            HEAD_DIM=spec.head_dim, BLOCK_D=block_d, MAX_SPLITS=MAX_KV_SPLITS,
        )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["num_seqs"])
def _paged_attention_kernel(
    q_ptr: tl.tensor, cache_ptr: tl.tensor, out_ptr: tl.tensor, lse_ptr: tl.tensor,
    positions_ptr: tl.tensor, cu_seqlens_ptr: tl.tensor, page_table_ptr: tl.tensor,
    page_indptr_ptr: tl.tensor, num_seqs: tl.tensor, qk_scale: tl.tensor,
    PAGE_STRIDE: tl.constexpr, NUM_KV_HEADS: tl.constexpr, GROUP_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr, SLIDING_WINDOW: tl.constexpr, BLOCK_Q: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """The online softmax works in base 2, so `qk_scale` includes a factor of log2(e)."""
    # Sequence s has the tiles from cu_seqlens[s] // TILE_TOKENS + s on. Its last may be empty.
    # Late tiles attend to the most keys, so they are scheduled first.
    TILE_TOKENS: tl.constexpr = BLOCK_Q // GROUP_SIZE
    pid = tl.num_programs(0) - 1 - tl.program_id(0)
    tile, kv_head = pid // NUM_KV_HEADS, pid % NUM_KV_HEADS
    seq = find_sequence_index(tile, cu_seqlens_ptr, num_seqs, TILE_TOKENS, 1)
    seq_start = tl.load(cu_seqlens_ptr + seq)
    first_token = seq_start + (tile - seq_start // TILE_TOKENS - seq) * TILE_TOKENS
    q_len = tl.minimum(tl.load(cu_seqlens_ptr + seq + 1) - first_token, TILE_TOKENS).to(tl.int32)
    if q_len > 0:
        offs_q = tl.arange(0, BLOCK_Q)
        offs_d = tl.arange(0, BLOCK_D)[None, :]
        offs_token = offs_q // GROUP_SIZE
        # A row is one head of one token.
        group_start = ((first_token + offs_token) * NUM_KV_HEADS + kv_head) * GROUP_SIZE
        rows = group_start + offs_q % GROUP_SIZE
        q_mask = (offs_token < q_len)[:, None] & (offs_d < HEAD_DIM)
        q = tl.load(q_ptr + rows[:, None] * HEAD_DIM + offs_d, q_mask, 0.0)

        first_pos = tl.load(positions_ptr + first_token).to(tl.int32)
        kv_len = first_pos + q_len
        if SLIDING_WINDOW is None:
            first_page = 0
        else:
            first_page = tl.maximum(first_pos - SLIDING_WINDOW + 1, 0) // PAGE_SIZE
        split, num_splits = tl.program_id(1), tl.num_programs(1)
        end_page = tl.cdiv(kv_len, PAGE_SIZE)
        pages_per_split = tl.cdiv(end_page - first_page, num_splits)
        lo = first_page + split * pages_per_split
        hi = tl.minimum(lo + pages_per_split, end_page)
        # Every query sees all of the pages before `mid`, so they need no mask.
        if SLIDING_WINDOW is None:
            mid = tl.minimum(tl.maximum(first_pos // PAGE_SIZE, lo), hi)
        else:
            mid = lo

        k_ptr = cache_ptr + kv_head * PAGE_SIZE * HEAD_DIM
        page_table_ptr += tl.load(page_indptr_ptr + seq)
        m_i = tl.full((BLOCK_Q,), MIN_SCORE, tl.float32)
        l_i = tl.zeros((BLOCK_Q,), tl.float32)
        acc = tl.zeros((BLOCK_Q, BLOCK_D), tl.float32)
        for MASKED in tl.static_range(2):
            for i in range(tl.maximum(mid, lo) if MASKED else lo, hi if MASKED else mid):
                offs_n = tl.arange(0, PAGE_SIZE)
                page_ptr = k_ptr + tl.load(page_table_ptr + i) * PAGE_STRIDE
                k_ptrs = page_ptr + offs_n[:, None] * HEAD_DIM + offs_d
                kv_mask = offs_d < HEAD_DIM
                if MASKED:
                    kv_mask &= (i * PAGE_SIZE + offs_n < kv_len)[:, None]
                k = tl.load(k_ptrs, kv_mask, 0.0)
                v = tl.load(k_ptrs + NUM_KV_HEADS * PAGE_SIZE * HEAD_DIM, kv_mask, 0.0)
                qk = tl.dot(q, k.T, input_precision="tf32x3") * qk_scale
                if MASKED:
                    distance = (first_pos + offs_token)[:, None] - (i * PAGE_SIZE + offs_n)[None, :]
                    visible = distance >= 0
                    if SLIDING_WINDOW is not None:
                        visible &= distance < SLIDING_WINDOW
                    qk = tl.where(visible, qk, -float("inf"))
                m_ij = tl.maximum(m_i, tl.max(qk, 1))
                p = tl.exp2(qk - m_ij[:, None])
                alpha = tl.exp2(m_i - m_ij)
                m_i = m_ij
                l_i = l_i * alpha + tl.sum(p, 1)
                acc = tl.dot(p.to(v.dtype), v, acc * alpha[:, None], input_precision="tf32x3")

        l_i = tl.maximum(l_i, 1.0)  # It is below one only if the query saw no key.
        if lse_ptr is not None:
            rows = rows * num_splits + split
            tl.store(lse_ptr + rows, m_i + tl.log2(l_i), offs_token < q_len)
        tl.store(out_ptr + rows[:, None] * HEAD_DIM + offs_d, acc / l_i[:, None], q_mask)


@triton.jit(do_not_specialize=["num_splits"])
def _merge_splits_kernel(
    partial_ptr: tl.tensor, lse_ptr: tl.tensor, out_ptr: tl.tensor, num_splits: tl.tensor,
    HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, MAX_SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    """Average one row's partial outputs, weighted by each split's log-sum-exp in base 2."""
    row = tl.program_id(0).to(tl.int64)
    offs_d = tl.arange(0, BLOCK_D)
    offs_split = row * num_splits + tl.arange(0, MAX_SPLITS)
    split_mask = tl.arange(0, MAX_SPLITS) < num_splits
    lse = tl.load(lse_ptr + offs_split, split_mask, MIN_SCORE)
    weights = tl.exp2(lse - tl.max(lse))
    mask = split_mask[:, None] & (offs_d < HEAD_DIM)[None, :]
    partials = tl.load(partial_ptr + offs_split[:, None] * HEAD_DIM + offs_d[None, :], mask, 0.0)
    merged = tl.sum(partials * weights[:, None], 0) / tl.sum(weights)
    tl.store(out_ptr + row * HEAD_DIM + offs_d, merged, offs_d < HEAD_DIM)
