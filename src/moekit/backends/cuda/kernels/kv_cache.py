"""The fused kernel that applies QK-norm, clipping and RoPE, and writes the paged KV cache.

A layer's page is `[2 * num_kv_heads, PAGE_SIZE, head_dim]`, with the keys before the values.
"""

import triton
import triton.language as tl
from torch import Tensor

from moekit import ops
from moekit.ops.batch import Batch
from moekit.ops.specs import AttentionSpec

PAGE_SIZE = tl.constexpr(ops.PAGE_SIZE)

BLOCK_SEQS = tl.constexpr(256)
"""`find_sequence_index` compares this many sequences at a time."""


def rope_and_write_kv_cache(
    qkv: Tensor,
    cos_sin: Tensor,
    batch: Batch,
    spec: AttentionSpec,
    qk_norms: tuple[Tensor, Tensor] | None,
) -> Tensor:
    """Return the rotated queries. Rows after the last sequence are padding, and write nothing."""
    assert batch.kv_cache is not None
    cache = batch.kv_cache.layers[spec.layer]
    queries = qkv.new_empty(len(qkv), spec.num_heads * spec.head_dim)
    q_norm, k_norm = qk_norms or (None, None)
    _rope_and_write_kernel[len(qkv), 3](
        qkv, cos_sin, q_norm, k_norm, spec.norm_eps, queries, cache, batch.positions,
        batch.cu_seqlens, batch.page_table, batch.page_indptr, len(batch.cu_seqlens) - 1,
        PAGE_STRIDE=cache.stride(0), NUM_HEADS=spec.num_heads, NUM_KV_HEADS=spec.num_kv_heads,
        HALF_DIM=spec.head_dim // 2, CLIP_QKV=spec.clip_qkv,
        NORM_PER_HEAD=q_norm is not None and len(q_norm) == spec.head_dim,
        BLOCK_H=triton.next_power_of_2(spec.num_heads),
        BLOCK_D=triton.next_power_of_2(spec.head_dim // 2),
    )  # fmt: skip
    return queries


@triton.jit
def find_sequence_index(
    tile: tl.tensor, cu_seqlens_ptr: tl.tensor, num_seqs: tl.tensor,
    TILE_TOKENS: tl.constexpr, EXTRA_TILES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return the sequence that a tile of tokens belongs to.

    The first tile of sequence `s` is `cu_seqlens[s] // TILE_TOKENS + EXTRA_TILES * s`.
    """
    index = -1
    for start in range(0, num_seqs, BLOCK_SEQS):
        seqs = start + tl.arange(0, BLOCK_SEQS)
        seq_starts = tl.load(cu_seqlens_ptr + seqs, seqs < num_seqs, 0)
        first_tiles = seq_starts // TILE_TOKENS + EXTRA_TILES * seqs
        index += tl.sum(((seqs < num_seqs) & (first_tiles <= tile)).to(tl.int32))
    return index


@triton.jit(do_not_specialize=["num_seqs"])
def _rope_and_write_kernel(
    qkv_ptr: tl.tensor, cos_sin_ptr: tl.tensor, q_norm_ptr: tl.tensor, k_norm_ptr: tl.tensor,
    eps: tl.tensor, q_ptr: tl.tensor, cache_ptr: tl.tensor, positions_ptr: tl.tensor,
    cu_seqlens_ptr: tl.tensor, page_table_ptr: tl.tensor, page_indptr_ptr: tl.tensor,
    num_seqs: tl.tensor, PAGE_STRIDE: tl.constexpr, NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr, HALF_DIM: tl.constexpr, CLIP_QKV: tl.constexpr,
    NORM_PER_HEAD: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one part of one token: its queries (0), keys (1) or values (2).

    `x1` and `x2` are the two halves of each head, which RoPE rotates into each other.
    """
    HEAD_DIM: tl.constexpr = 2 * HALF_DIM
    token, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if token < tl.load(cu_seqlens_ptr + num_seqs):
        offs_h = tl.arange(0, BLOCK_H)[:, None]
        offs_d = tl.arange(0, BLOCK_D)[None, :]
        num_heads = tl.where(part == 0, NUM_HEADS, NUM_KV_HEADS)
        first_head = token * (NUM_HEADS + 2 * NUM_KV_HEADS)
        first_head += tl.where(part == 0, 0, NUM_HEADS + (part - 1) * NUM_KV_HEADS)
        offs = offs_h * HEAD_DIM + offs_d
        mask = (offs_h < num_heads) & (offs_d < HALF_DIM)
        x1 = tl.load(qkv_ptr + first_head * HEAD_DIM + offs, mask, 0.0).to(tl.float32)
        x2 = tl.load(qkv_ptr + first_head * HEAD_DIM + HALF_DIM + offs, mask, 0.0).to(tl.float32)

        if q_norm_ptr is not None:  # noqa: SIM102 (Only this test is made at compile time.)
            if part < 2:
                norm_ptrs = tl.where(part == 0, q_norm_ptr, k_norm_ptr)
                squares = x1 * x1 + x2 * x2
                if NORM_PER_HEAD:
                    norm_ptrs += offs - offs_h * HEAD_DIM
                    rstd = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / HEAD_DIM + eps)
                else:
                    norm_ptrs += offs
                    rstd = tl.rsqrt(tl.sum(squares) / (num_heads * HEAD_DIM) + eps)
                x1 *= rstd * tl.load(norm_ptrs, mask, 0.0)
                x2 *= rstd * tl.load(norm_ptrs + HALF_DIM, mask, 0.0)
        if CLIP_QKV is not None:
            x1 = tl.clamp(x1, -CLIP_QKV, CLIP_QKV)
            x2 = tl.clamp(x2, -CLIP_QKV, CLIP_QKV)
        if part < 2:
            cos = tl.load(cos_sin_ptr + token * HEAD_DIM + offs_d, offs_d < HALF_DIM)
            sin = tl.load(cos_sin_ptr + token * HEAD_DIM + HALF_DIM + offs_d, offs_d < HALF_DIM)
            x1, x2 = x1 * cos - x2 * sin, x2 * cos + x1 * sin

        if part == 0:
            out_ptrs = q_ptr + token * NUM_HEADS * HEAD_DIM + offs
        else:
            position = tl.load(positions_ptr + token)
            seq = find_sequence_index(token, cu_seqlens_ptr, num_seqs, 1, 0)
            page = tl.load(page_table_ptr + tl.load(page_indptr_ptr + seq) + position // PAGE_SIZE)
            page_rows = ((part - 1) * NUM_KV_HEADS + offs_h) * PAGE_SIZE + position % PAGE_SIZE
            out_ptrs = cache_ptr + page * PAGE_STRIDE + page_rows * HEAD_DIM + offs_d
        tl.store(out_ptrs, x1, mask)
        tl.store(out_ptrs + HALF_DIM, x2, mask)
