"""Applies RoPE, quantises queries, keys and values to int16, and writes the paged KV cache.

Matmuls in int16 run twice as fast as in float32. Each vector has its own scale, so they are about
as precise as float16 and cannot overflow. `PagedAttentionState` describes a page's layout.
"""

import math

import numpy as np

from moekit.backends.cpu.kernel_args import (
    BytePtr,
    Float32Ptr,
    Int16Ptr,
    PagedAttentionState,
    WriteKvCacheArgs,
)
from moekit.backends.cpu.kernels.intrinsics import cast_ptr
from moekit.backends.cpu.kernels.registry import kernel_helper, kernel_plan, kernel_work
from moekit.backends.cpu.kernels.routing import ceil_div
from moekit.backends.cpu.kernels.rowwise import row_ptr, sum_of_squares
from moekit.backends.cpu.kernels.simd import (
    LANES,
    LOG2_E,
    clamp,
    lane_max,
    load,
    maximum,
    splat,
    store,
)
from moekit.backends.cpu.layout import PANEL_SIZE
from moekit.ops import PAGE_SIZE

SCALE_EPS = np.float32(2.0**-100)
QK_LENGTH = np.float32(32000)
"""A quantised query or key has this L2 norm, so that their dot product is below 2**31."""
MAX_VALUE = np.float32(4095)
"""A quantised value is at most this, and a KV split's probabilities sum to less than 2**19."""
TOKENS_PER_TASK = 16


@kernel_helper
def get_head_page(attn: PagedAttentionState, sequence: int, kv_head: int, index: int) -> BytePtr:
    """Return one KV head's part of a sequence's `index`-th page."""
    page = attn.page_table[attn.page_indptr[sequence] + index]
    return attn.kv_cache[page * attn.page_bytes + kv_head * attn.head_bytes :]


@kernel_helper
def page_keys(page: BytePtr) -> Int16Ptr:
    return cast_ptr(page, np.int16)


@kernel_helper
def page_values(attn: PagedAttentionState, page: BytePtr) -> Int16Ptr:
    return cast_ptr(page, np.int16)[PAGE_SIZE * attn.padded_key_dim :]


@kernel_helper
def page_scales(attn: PagedAttentionState, page: BytePtr) -> Float32Ptr:
    """Return the keys' scales, which the values' scales follow."""
    return cast_ptr(page, np.float32)[
        PAGE_SIZE // 2 * (attn.padded_key_dim + attn.padded_value_dim) :
    ]


@kernel_helper
def load_head(args: WriteKvCacheArgs, token: int, head: int, out: Float32Ptr) -> None:
    """Copy one head of the fused QKV, clipped and padded. Queries and keys also get RoPE."""
    attn = args.attn
    source = row_ptr(args.qkv, token)[head * attn.key_dim :]
    for i in range(0, attn.key_dim, LANES):
        store(out, i, clamp(load(source, i), args.clip_qkv))
    for i in range(attn.key_dim, attn.padded_key_dim):
        out[i] = 0
    if head < attn.num_kv_heads * (attn.gqa_ratio + 1):
        half = attn.key_dim // 2
        cos = row_ptr(args.cos_sin, token)
        sin = cos[half:]
        for i in range(half):
            x, y = out[i], out[half + i]
            out[i], out[half + i] = x * cos[i] - y * sin[i], y * cos[i] + x * sin[i]


@kernel_helper
def quantize_int16(x: Float32Ptr, size: int, scale: np.float32, out: Int16Ptr) -> np.float32:
    inv_scale = np.float32(1) / (scale + SCALE_EPS)
    for i in range(0, size, LANES):
        store(out, i, load(x, i) * inv_scale)
    return scale


@kernel_helper
def quantize_by_norm(x: Float32Ptr, size: int, out: Int16Ptr) -> np.float32:
    """Quantise a query or a key, and return its scale."""
    return quantize_int16(x, size, np.float32(math.sqrt(sum_of_squares(x, size))) / QK_LENGTH, out)


@kernel_helper
def quantize_by_absmax(x: Float32Ptr, size: int, out: Int16Ptr) -> np.float32:
    """Quantise a value, and return its scale."""
    absmax = splat(0.0)
    for i in range(0, size, LANES):
        absmax = maximum(maximum(load(x, i), load(x, i) * -1.0), absmax)
    return quantize_int16(x, size, lane_max(absmax) / MAX_VALUE, out)


@kernel_helper
def store_query(
    attn: PagedAttentionState, token: int, head: int, x: Float32Ptr, softmax_scale: float
) -> None:
    kv_head = head // attn.gqa_ratio
    query = (kv_head * attn.max_num_tokens + token) * attn.gqa_ratio + head % attn.gqa_ratio
    scale = quantize_by_norm(x, attn.padded_key_dim, attn.queries[query * attn.padded_key_dim :])
    attn.query_scales[query] = scale * softmax_scale * LOG2_E


@kernel_helper
def store_key(attn: PagedAttentionState, page: BytePtr, offset: int, x: Float32Ptr) -> None:
    """Quantise a padded key into a page. The memory that follows it in `x` is used as scratch."""
    dim = attn.padded_key_dim
    quantized = cast_ptr(x[dim:], np.int16)
    page_scales(attn, page)[offset] = quantize_by_norm(x, dim, quantized)
    first_pair = offset // PANEL_SIZE * PANEL_SIZE * dim // 2 + offset % PANEL_SIZE
    keys = cast_ptr(page, np.int32)[first_pair:]
    for pair in range(dim // 2):
        keys[pair * PANEL_SIZE] = cast_ptr(quantized, np.int32)[pair]


@kernel_helper
def store_value(attn: PagedAttentionState, page: BytePtr, offset: int, x: Float32Ptr) -> None:
    """Quantise a padded value into a page. The memory that follows it in `x` is used as scratch."""
    dim = attn.padded_value_dim
    quantized = cast_ptr(x[dim:], np.int16)
    page_scales(attn, page)[PAGE_SIZE + offset] = quantize_by_absmax(x, dim, quantized)
    for column in range(0, dim, PANEL_SIZE):
        first_value = column * PAGE_SIZE + offset // 2 * 2 * PANEL_SIZE + offset % 2
        values = page_values(attn, page)[first_value:]
        for i in range(PANEL_SIZE):
            values[2 * i] = quantized[column + i]


@kernel_plan
def plan_write_kv_cache(args: WriteKvCacheArgs) -> int:
    return ceil_div(args.qkv.num_rows[0], TOKENS_PER_TASK) * args.attn.num_kv_heads


@kernel_work
def write_kv_cache(args: WriteKvCacheArgs, task: int, scratch: Float32Ptr) -> None:
    """Store a few tokens' keys and values for one KV head, and quantise its queries."""
    attn = args.attn
    first_token = task // attn.num_kv_heads * TOKENS_PER_TASK
    kv_head = task % attn.num_kv_heads
    num_heads = attn.num_kv_heads * attn.gqa_ratio
    sequence = 0
    for token in range(first_token, min(first_token + TOKENS_PER_TASK, args.qkv.num_rows[0])):
        for head in range(kv_head * attn.gqa_ratio, (kv_head + 1) * attn.gqa_ratio):
            load_head(args, token, head, scratch)
            store_query(attn, token, head, scratch, args.scale)

        while attn.cu_seqlens[sequence + 1] <= token:
            sequence += 1
        page = get_head_page(attn, sequence, kv_head, attn.positions[token] // PAGE_SIZE)
        offset = attn.positions[token] % PAGE_SIZE
        load_head(args, token, num_heads + kv_head, scratch)
        store_key(attn, page, offset, scratch)
        load_head(args, token, num_heads + attn.num_kv_heads + kv_head, scratch)
        store_value(attn, page, offset, scratch)
