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

from moekit import ops
from moekit.backends.cuda.device import Gpu
from moekit.backends.cuda.kernels.configs import get_attention_config
from moekit.backends.cuda.kernels.kv_cache import PAGE_SIZE, find_sequence_index
from moekit.ops.batch import Batch
from moekit.ops.specs import AttentionSpec, MlaSpec

MAX_KV_SPLITS = 32

LATENT_BLOCK_N = {torch.bfloat16: 32, torch.float32: 16}

PROGRAMS_PER_SM = 3
"""This many programs on each SM keep enough loads in flight to use the memory's bandwidth."""

MIN_SCORE = tl.constexpr(-1e30)
"""The initial running maximum. With -inf, a fully masked page would give -inf - -inf = NaN."""


def paged_attention(
    gpu: Gpu, queries: Tensor, batch: Batch, spec: AttentionSpec | MlaSpec, max_query_len: int
) -> Tensor:
    """Attend over the KV cache, which must already hold this step's keys and values.

    `max_query_len` only chooses the tile size, so the result is correct for longer chunks too.
    """
    assert batch.kv_cache is not None
    cache = batch.kv_cache.layers[spec.layer]
    num_tokens = len(queries)
    num_seqs = len(batch.cu_seqlens) - 1
    kind, num_kv_heads, key_dim, value_dim, sliding_window = spec.cache
    group_size = spec.num_heads // num_kv_heads
    block_d = max(triton.next_power_of_2(value_dim), 16)
    # A whole page of latents would not fit in shared memory.
    block_n = ops.PAGE_SIZE if kind == "kv" else LATENT_BLOCK_N[queries.dtype]
    head_bytes = max(block_d, key_dim) * queries.itemsize
    config = get_attention_config(gpu, max_query_len, group_size, head_bytes)
    num_full_tiles = num_tokens // (config.block_q // group_size)
    num_busy_programs = max(num_full_tiles, num_seqs) * num_kv_heads
    num_splits = min(max(PROGRAMS_PER_SM * gpu.num_sms // num_busy_programs, 1), MAX_KV_SPLITS)

    out = queries.new_empty(num_tokens, spec.num_heads * value_dim)
    partial_out, lse = out, None
    if num_splits > 1:
        lse = queries.new_empty(num_tokens, spec.num_heads, num_splits, dtype=torch.float32)
        partial_out = lse.new_empty(*lse.shape, value_dim)
    _paged_attention_kernel[(num_full_tiles + num_seqs) * num_kv_heads, num_splits](
        queries, cache, partial_out, lse, batch.positions, batch.cu_seqlens, batch.page_table,
        batch.page_indptr, num_seqs, spec.scale * math.log2(math.e),
        PAGE_STRIDE=cache.stride(0), NUM_KV_HEADS=num_kv_heads, GROUP_SIZE=group_size,
        KEY_DIM=key_dim, HEAD_DIM=value_dim, SLIDING_WINDOW=sliding_window, BLOCK_Q=config.block_q,
        BLOCK_N=block_n, BLOCK_D=block_d, IS_LATENT=kind == "latent",
        BLOCK_ROPE=max(triton.next_power_of_2(key_dim - value_dim), 16),
        num_warps=config.num_warps, num_stages=config.num_stages,
    )  # fmt: skip
    if num_splits > 1:
        _merge_splits_kernel[(num_tokens * spec.num_heads,)](
            partial_out, lse, out, num_splits,
            HEAD_DIM=value_dim, BLOCK_D=block_d, MAX_SPLITS=MAX_KV_SPLITS,
        )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["num_seqs"])
def _paged_attention_kernel(
    q_ptr: tl.tensor, cache_ptr: tl.tensor, out_ptr: tl.tensor, lse_ptr: tl.tensor,
    positions_ptr: tl.tensor, cu_seqlens_ptr: tl.tensor, page_table_ptr: tl.tensor,
    page_indptr_ptr: tl.tensor, num_seqs: tl.tensor, qk_scale: tl.tensor,
    PAGE_STRIDE: tl.constexpr, NUM_KV_HEADS: tl.constexpr, GROUP_SIZE: tl.constexpr,
    KEY_DIM: tl.constexpr, HEAD_DIM: tl.constexpr, SLIDING_WINDOW: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, IS_LATENT: tl.constexpr,
    BLOCK_ROPE: tl.constexpr,
) -> None:  # fmt: skip
    """The online softmax works in base 2, so `qk_scale` includes a factor of log2(e).

    In latent attention, a key's first `HEAD_DIM` elements are also its value, and RoPE's follow.
    """
    # In float32, tf32x3's split operands would not fit in shared memory at a latent's width.
    PRECISION: tl.constexpr = "ieee" if IS_LATENT else "tf32x3"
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
        q = tl.load(q_ptr + rows[:, None] * KEY_DIM + offs_d, q_mask, 0.0)
        if IS_LATENT:
            offs_rope = HEAD_DIM + tl.arange(0, BLOCK_ROPE)[None, :]
            q_rope_mask = (offs_token < q_len)[:, None] & (offs_rope < KEY_DIM)
            q_rope = tl.load(q_ptr + rows[:, None] * KEY_DIM + offs_rope, q_rope_mask, 0.0)

        first_pos = tl.load(positions_ptr + first_token).to(tl.int32)
        kv_len = first_pos + q_len
        if SLIDING_WINDOW is None:
            first_tile = 0
        else:
            first_tile = tl.maximum(first_pos - SLIDING_WINDOW + 1, 0) // BLOCK_N
        split, num_splits = tl.program_id(1), tl.num_programs(1)
        end_tile = tl.cdiv(kv_len, BLOCK_N)
        tiles_per_split = tl.cdiv(end_tile - first_tile, num_splits)
        lo = first_tile + split * tiles_per_split
        hi = tl.minimum(lo + tiles_per_split, end_tile)
        # Every query sees all of the keys before tile `mid`, so they need no mask.
        mid = tl.minimum(tl.maximum(first_pos // BLOCK_N, lo), hi) if SLIDING_WINDOW is None else lo

        k_ptr = cache_ptr + kv_head * PAGE_SIZE * KEY_DIM
        page_table_ptr += tl.load(page_indptr_ptr + seq)
        m_i = tl.full((BLOCK_Q,), MIN_SCORE, tl.float32)
        l_i = tl.zeros((BLOCK_Q,), tl.float32)
        acc = tl.zeros((BLOCK_Q, BLOCK_D), tl.float32)
        for MASKED in tl.static_range(2):
            for i in range(tl.maximum(mid, lo) if MASKED else lo, hi if MASKED else mid):
                offs_n = tl.arange(0, BLOCK_N)
                page_index = i // (PAGE_SIZE // BLOCK_N)
                page = tl.load(page_table_ptr + page_index)
                offs_in_page = i * BLOCK_N - page_index * PAGE_SIZE + offs_n
                k_ptrs = k_ptr + page * PAGE_STRIDE + offs_in_page[:, None] * KEY_DIM
                kv_mask = offs_d < HEAD_DIM
                if MASKED:
                    kv_mask &= (i * BLOCK_N + offs_n < kv_len)[:, None]
                k = tl.load(k_ptrs + offs_d, kv_mask, 0.0)
                if IS_LATENT:
                    # Keys past the sequence's end may hold anything, as their scores are masked.
                    v, k_rope = k, tl.load(k_ptrs + offs_rope, offs_rope < KEY_DIM, 0.0)
                    qk = tl.dot(q_rope, k_rope.T, input_precision=PRECISION)
                else:
                    v = tl.load(k_ptrs + offs_d + NUM_KV_HEADS * PAGE_SIZE * KEY_DIM, kv_mask, 0.0)
                    qk = None
                qk = tl.dot(q, k.T, qk, input_precision=PRECISION) * qk_scale
                if MASKED:
                    distance = (first_pos + offs_token)[:, None] - (i * BLOCK_N + offs_n)[None, :]
                    visible = distance >= 0
                    if SLIDING_WINDOW is not None:
                        visible &= distance < SLIDING_WINDOW
                    qk = tl.where(visible, qk, -float("inf"))
                m_ij = tl.maximum(m_i, tl.max(qk, 1))
                p = tl.exp2(qk - m_ij[:, None])
                alpha = tl.exp2(m_i - m_ij)
                m_i = m_ij
                l_i = l_i * alpha + tl.sum(p, 1)
                acc = tl.dot(p.to(v.dtype), v, acc * alpha[:, None], input_precision=PRECISION)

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
