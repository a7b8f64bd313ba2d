"""The fused kernel that normalises and rotates latent attention's inputs and writes its cache.

A layer's page is `[PAGE_SIZE, kv_lora_rank + qk_rope_head_dim]`, as in the reference.
"""

import triton
import triton.language as tl
from torch import Tensor

from moekit.backends.cuda.kernels.kv_cache import PAGE_SIZE, find_sequence_index
from moekit.ops.batch import Batch
from moekit.ops.specs import MlaSpec


def rope_and_write_latent_cache(
    q_kv: Tensor, cos_sin: Tensor, batch: Batch, spec: MlaSpec, norm_weight: Tensor
) -> Tensor:
    """Return the queries, `[num_tokens, num_heads, key_dim]`, with only their rotated ends set.

    Rows past the last sequence are padding, and write nothing.
    """
    assert batch.kv_cache is not None
    cache = batch.kv_cache.layers[spec.layer]
    queries = q_kv.new_empty(len(q_kv), spec.num_heads, spec.cache.key_dim)
    _write_latent_kernel[(len(q_kv),)](
        q_kv, cos_sin, norm_weight, queries, cache, batch.positions, batch.cu_seqlens,
        batch.page_table, batch.page_indptr, len(batch.cu_seqlens) - 1, spec.norm_eps,
        spec.rope_factor, PAGE_STRIDE=cache.stride(0), NUM_HEADS=spec.num_heads,
        NOPE_DIM=spec.qk_nope_head_dim, ROPE_DIM=spec.qk_rope_head_dim, RANK=spec.kv_lora_rank,
        BLOCK_H=triton.next_power_of_2(spec.num_heads),
        BLOCK_PAIRS=triton.next_power_of_2(spec.qk_rope_head_dim // 2),
        BLOCK_RANK=triton.next_power_of_2(spec.kv_lora_rank),
    )  # fmt: skip
    return queries


@triton.jit
def _rotate_pairs(
    x_ptrs: tl.tensor, out_ptrs: tl.tensor, offs_pair: tl.tensor, mask: tl.tensor,
    cos: tl.tensor, sin: tl.tensor, NUM_PAIRS: tl.constexpr,
) -> None:  # fmt: skip
    even = tl.load(x_ptrs + 2 * offs_pair, mask, 0.0).to(tl.float32)
    odd = tl.load(x_ptrs + 2 * offs_pair + 1, mask, 0.0).to(tl.float32)
    tl.store(out_ptrs + offs_pair, even * cos - odd * sin, mask)
    tl.store(out_ptrs + NUM_PAIRS + offs_pair, odd * cos + even * sin, mask)


@triton.jit(do_not_specialize=["num_seqs"])
def _write_latent_kernel(
    q_kv_ptr: tl.tensor, cos_sin_ptr: tl.tensor, norm_ptr: tl.tensor, queries_ptr: tl.tensor,
    cache_ptr: tl.tensor, positions_ptr: tl.tensor, cu_seqlens_ptr: tl.tensor,
    page_table_ptr: tl.tensor, page_indptr_ptr: tl.tensor, num_seqs: tl.tensor, eps: tl.tensor,
    rope_factor: tl.tensor, PAGE_STRIDE: tl.constexpr, NUM_HEADS: tl.constexpr,
    NOPE_DIM: tl.constexpr, ROPE_DIM: tl.constexpr, RANK: tl.constexpr, BLOCK_H: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr, BLOCK_RANK: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one token."""
    KEY_DIM: tl.constexpr = RANK + ROPE_DIM
    Q_SIZE: tl.constexpr = NUM_HEADS * (NOPE_DIM + ROPE_DIM)
    NUM_PAIRS: tl.constexpr = ROPE_DIM // 2
    token = tl.program_id(0).to(tl.int64)
    if token < tl.load(cu_seqlens_ptr + num_seqs):
        offs_pair = tl.arange(0, BLOCK_PAIRS)[None, :]
        pair_mask = offs_pair < NUM_PAIRS
        cos_ptrs = cos_sin_ptr + token * ROPE_DIM + offs_pair
        cos = tl.load(cos_ptrs, pair_mask, 0.0) * rope_factor
        sin = tl.load(cos_ptrs + NUM_PAIRS, pair_mask, 0.0) * rope_factor

        q_ptr = q_kv_ptr + token * (Q_SIZE + KEY_DIM)
        heads = tl.arange(0, BLOCK_H)[:, None]
        _rotate_pairs(
            q_ptr + heads * (NOPE_DIM + ROPE_DIM) + NOPE_DIM,
            queries_ptr + (token * NUM_HEADS + heads) * KEY_DIM + RANK,
            offs_pair, (heads < NUM_HEADS) & pair_mask, cos, sin, NUM_PAIRS,
        )  # fmt: skip

        position = tl.load(positions_ptr + token)
        seq = find_sequence_index(token, cu_seqlens_ptr, num_seqs, 1, 0)
        page = tl.load(page_table_ptr + tl.load(page_indptr_ptr + seq) + position // PAGE_SIZE)
        key_ptr = cache_ptr + page * PAGE_STRIDE + position % PAGE_SIZE * KEY_DIM
        offs_rank = tl.arange(0, BLOCK_RANK)
        latent = tl.load(q_ptr + Q_SIZE + offs_rank, offs_rank < RANK, 0.0).to(tl.float32)
        latent *= tl.rsqrt(tl.sum(latent * latent) / RANK + eps)
        latent *= tl.load(norm_ptr + offs_rank, offs_rank < RANK, 0.0)
        tl.store(key_ptr + offs_rank, latent, offs_rank < RANK)
        k_rope_ptr = q_ptr + Q_SIZE + RANK
        _rotate_pairs(k_rope_ptr, key_ptr + RANK, offs_pair, pair_mask, cos, sin, NUM_PAIRS)
