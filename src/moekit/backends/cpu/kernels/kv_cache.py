"""Rotating queries and keys, and rounding them and the values to int16.

Integer products run twice as fast as float32. Each vector has its own scale, so they are about
as precise as float16 and cannot overflow.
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
KEY_NORM = np.float32(32000)
"""The length of a rounded query or key. Their product is then below 2**31."""
VALUE_PEAK = np.float32(4095)
"""The largest rounded value. The weights of a span sum to below 2**19."""
WRITTEN_TOKENS = 16


@kernel_helper
def get_head_page(h: PagedAttentionState, sequence: int, head: int, index: int) -> BytePtr:
    """One head's share of the `index`-th page of a sequence."""
    page = h.pages[h.page_bounds[sequence] + index]
    return h.cache[page * h.page_bytes + head * h.head_bytes :]


@kernel_helper
def page_keys(page: BytePtr) -> Int16Ptr:
    return cast_ptr(page, np.int16)


@kernel_helper
def page_values(h: PagedAttentionState, page: BytePtr) -> Int16Ptr:
    return cast_ptr(page, np.int16)[PAGE_SIZE * h.size :]


@kernel_helper
def page_scales(h: PagedAttentionState, page: BytePtr) -> Float32Ptr:
    """The keys' scales, followed by the values'."""
    return cast_ptr(page, np.float32)[PAGE_SIZE * h.size :]


@kernel_helper
def fetch(a: WriteKvCacheArgs, token: int, head: int, out: Float32Ptr) -> None:
    """Copy a head out of the projection: clipped, padded, and rotated unless it is a value."""
    h = a.heads
    source, half = row_ptr(a.qkv, token)[head * h.head_size :], h.head_size // 2
    for i in range(0, h.head_size, LANES):
        store(out, i, clamp(load(source, i), a.clip))
    for i in range(h.head_size, h.size):
        out[i] = 0
    if head < h.kv_heads * (h.group + 1):
        cos, sin = row_ptr(a.rotations, token), row_ptr(a.rotations, token)[half:]
        for i in range(half):
            x, y = out[i], out[half + i]
            out[i], out[half + i] = x * cos[i] - y * sin[i], y * cos[i] + x * sin[i]


@kernel_helper
def round_to(x: Float32Ptr, size: int, scale: np.float32, out: Int16Ptr) -> np.float32:
    inverse = np.float32(1) / (scale + SCALE_EPS)
    for i in range(0, size, LANES):
        store(out, i, load(x, i) * inverse)
    return scale


@kernel_helper
def round_key(x: Float32Ptr, size: int, out: Int16Ptr) -> np.float32:
    return round_to(x, size, np.float32(math.sqrt(sum_of_squares(x, size))) / KEY_NORM, out)


@kernel_helper
def round_value(x: Float32Ptr, size: int, out: Int16Ptr) -> np.float32:
    peak = splat(0.0)
    for i in range(0, size, LANES):
        peak = maximum(maximum(load(x, i), load(x, i) * -1.0), peak)
    return round_to(x, size, lane_max(peak) / VALUE_PEAK, out)


@kernel_plan
def plan_write_kv_cache(a: WriteKvCacheArgs) -> int:
    return ceil_div(a.qkv.live[0], WRITTEN_TOKENS) * a.heads.kv_heads


@kernel_work
def write_kv_cache(a: WriteKvCacheArgs, task: int, scratch: Float32Ptr) -> None:
    h = a.heads
    first, head = task // h.kv_heads * WRITTEN_TOKENS, task % h.kv_heads
    floats, rounded = scratch, cast_ptr(scratch[h.size :], np.int16)
    sequence = 0
    for token in range(first, min(first + WRITTEN_TOKENS, a.qkv.live[0])):
        for member in range(h.group):
            fetch(a, token, head * h.group + member, floats)
            query = (head * h.capacity + token) * h.group + member
            scale = round_key(floats, h.size, h.queries[query * h.size :])
            h.query_scales[query] = scale * a.scale * LOG2_E

        while h.bounds[sequence + 1] <= token:
            sequence += 1
        page = get_head_page(h, sequence, head, h.positions[token] // PAGE_SIZE)
        slot = h.positions[token] % PAGE_SIZE

        fetch(a, token, h.kv_heads * h.group + head, floats)
        page_scales(h, page)[slot] = round_key(floats, h.size, rounded)
        keys = cast_ptr(page, np.int32)[
            slot // PANEL_SIZE * PANEL_SIZE * h.size // 2 + slot % PANEL_SIZE :
        ]
        for pair in range(h.size // 2):
            keys[pair * PANEL_SIZE] = cast_ptr(rounded, np.int32)[pair]

        fetch(a, token, h.kv_heads * (h.group + 1) + head, floats)
        page_scales(h, page)[PAGE_SIZE + slot] = round_value(floats, h.size, rounded)
        for column in range(0, h.size, PANEL_SIZE):
            values = page_values(h, page)[
                column * PAGE_SIZE + slot // 2 * 2 * PANEL_SIZE + slot % 2 :
            ]
            for i in range(PANEL_SIZE):
                values[2 * i] = rounded[column + i]
