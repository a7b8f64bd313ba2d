"""The kernels around multi-head latent attention (MLA), in its absorbed form.

A grouped matmul takes each head's query into the latent space, `paged_attention` attends over the
cached latents as one KV head, and another grouped matmul projects each head's result to its value.
The int16 matmuls read keys and values in different layouts, so the cache holds the latent in both.
"""

import numpy as np

from moekit.backends.cpu.kernel_args import (
    Float32Ptr,
    GatherHeadsArgs,
    HeadRows,
    QuantizeHeadsArgs,
    WriteLatentCacheArgs,
)
from moekit.backends.cpu.kernels.intrinsics import call_void
from moekit.backends.cpu.kernels.kv_cache import get_head_page, store_key, store_query, store_value
from moekit.backends.cpu.kernels.registry import kernel_helper, kernel_plan, kernel_work
from moekit.backends.cpu.kernels.rowwise import clear_padding, inverse_rms, row_ptr
from moekit.backends.cpu.kernels.simd import LANES, load, store
from moekit.backends.cpu.layout import ACT_BLOCK_BYTES
from moekit.ops import PAGE_SIZE
from moekit.quant import BLOCK_SIZE


@kernel_helper
def copy(source: Float32Ptr, size: int, out: Float32Ptr) -> None:
    whole = size // LANES * LANES
    for i in range(0, whole, LANES):
        store(out, i, load(source, i))
    for i in range(whole, size):
        out[i] = source[i]


@kernel_helper
def clear(x: Float32Ptr, start: int, stop: int) -> None:
    for i in range(start, stop):
        x[i] = 0


@kernel_helper
def head_row(heads: HeadRows, token: int, head: int) -> Float32Ptr:
    return row_ptr(heads.rows, heads.sorted_rows[token * heads.num_heads + head])


@kernel_plan
def plan_quantize_heads(args: QuantizeHeadsArgs) -> int:
    return args.x.num_rows[0]


@kernel_work
def quantize_heads(args: QuantizeHeadsArgs, token: int, scratch: Float32Ptr) -> None:
    """Quantise each of a token's heads as a row of its own."""
    num_blocks = args.out.num_blocks
    clear(scratch, args.head_dim, num_blocks * BLOCK_SIZE)
    for head in range(args.num_heads):
        copy(row_ptr(args.x, token)[head * args.head_stride :], args.head_dim, scratch)
        row = args.sorted_rows[token * args.num_heads + head]
        out = args.out.values[row * num_blocks * ACT_BLOCK_BYTES :]
        call_void(args.out.quantize, scratch, out, num_blocks)


@kernel_helper
def append_rotated(args: WriteLatentCacheArgs, token: int, x: Float32Ptr, key: Float32Ptr) -> None:
    """Apply RoPE to the neighbouring pairs of `x`, and write them after the latent in `key`."""
    half = args.cos_sin.width // 2
    cos = row_ptr(args.cos_sin, token)
    sin = cos[half:]
    out = key[args.attn.value_dim :]
    factor = np.float32(args.rope_factor)
    for i in range(half):
        even, odd = x[2 * i] * factor, x[2 * i + 1] * factor
        out[i], out[half + i] = even * cos[i] - odd * sin[i], odd * cos[i] + even * sin[i]
    clear(key, args.attn.key_dim, args.attn.padded_key_dim)


@kernel_plan
def plan_write_latent_cache(args: WriteLatentCacheArgs) -> int:
    return args.q_kv.num_rows[0]


@kernel_work
def write_latent_cache(args: WriteLatentCacheArgs, token: int, scratch: Float32Ptr) -> None:
    """Store one token's latent and rotated key, and quantise its absorbed queries."""
    attn = args.attn
    rank = attn.value_dim
    q = row_ptr(args.q_kv, token)
    for head in range(attn.gqa_ratio):
        copy(head_row(args.absorbed_queries, token, head), rank, scratch)
        q_rope = q[(head + 1) * args.qk_head_dim - args.cos_sin.width :]
        append_rotated(args, token, q_rope, scratch)
        store_query(attn, token, head, scratch, args.scale)

    sequence = 0
    while attn.cu_seqlens[sequence + 1] <= token:
        sequence += 1
    page = get_head_page(attn, sequence, 0, attn.positions[token] // PAGE_SIZE)
    offset = attn.positions[token] % PAGE_SIZE
    latent = q[attn.gqa_ratio * args.qk_head_dim :]
    inv_rms = inverse_rms(latent, rank, args.norm_eps)
    for i in range(rank):
        scratch[i] = latent[i] * inv_rms * args.norm_weight[i]
    append_rotated(args, token, latent[rank:], scratch)
    store_key(attn, page, offset, scratch)
    clear(scratch, rank, attn.padded_value_dim)
    store_value(attn, page, offset, scratch)


@kernel_plan
def plan_gather_heads(args: GatherHeadsArgs) -> int:
    return args.out.num_rows[0]


@kernel_work
def gather_heads(args: GatherHeadsArgs, token: int, scratch: Float32Ptr) -> None:
    """Put a token's heads side by side again."""
    size = args.heads.rows.width
    for head in range(args.heads.num_heads):
        copy(head_row(args.heads, token, head), size, row_ptr(args.out, token)[head * size :])
    clear_padding(args.out, token)
