"""Rotating queries and keys, and rounding them and the values to int16.

Integer products run twice as fast as float32. Each vector has its own scale, so they are about
as precise as float16 and cannot overflow.
"""

import math

import numpy as np

from moekit.ops import PAGE
from moekit.ops.cpu.arguments import Bytes, Floats, Halves, Heads, WriteCache
from moekit.ops.cpu.kernels.pointers import view
from moekit.ops.cpu.kernels.registry import compiled, plan, work
from moekit.ops.cpu.kernels.routing import parts
from moekit.ops.cpu.kernels.rows import row, sum_of_squares
from moekit.ops.cpu.kernels.vectors import (
    LANES,
    LOG2_E,
    clamp,
    lane_max,
    load,
    maximum,
    splat,
    store,
)
from moekit.ops.cpu.layout import PANEL

TINY = np.float32(2.0**-100)
KEY_NORM = np.float32(32000)
"""The length of a rounded query or key. Their product is then below 2**31."""
VALUE_PEAK = np.float32(4095)
"""The largest rounded value. The weights of a span sum to below 2**19."""
WRITTEN_TOKENS = 16


@compiled
def page_of(h: Heads, sequence: int, head: int, index: int) -> Bytes:
    """One head's share of the `index`-th page of a sequence."""
    page = h.pages[h.page_bounds[sequence] + index]
    return h.cache[page * h.page_bytes + head * h.head_bytes :]


@compiled
def keys_in(page: Bytes) -> Halves:
    return view(page, np.int16)


@compiled
def values_in(h: Heads, page: Bytes) -> Halves:
    return view(page, np.int16)[PAGE * h.size :]


@compiled
def scales_in(h: Heads, page: Bytes) -> Floats:
    """The keys' scales, followed by the values'."""
    return view(page, np.float32)[PAGE * h.size :]


@compiled
def fetch(a: WriteCache, token: int, head: int, out: Floats) -> None:
    """Copy a head out of the projection: clipped, padded, and rotated unless it is a value."""
    h = a.heads
    source, half = row(a.qkv, token)[head * h.head_size :], h.head_size // 2
    for i in range(0, h.head_size, LANES):
        store(out, i, clamp(load(source, i), a.clip))
    for i in range(h.head_size, h.size):
        out[i] = 0
    if head < h.kv_heads * (h.group + 1):
        cos, sin = row(a.rotations, token), row(a.rotations, token)[half:]
        for i in range(half):
            x, y = out[i], out[half + i]
            out[i], out[half + i] = x * cos[i] - y * sin[i], y * cos[i] + x * sin[i]


@compiled
def round_to(x: Floats, size: int, scale: np.float32, out: Halves) -> np.float32:
    inverse = np.float32(1) / (scale + TINY)
    for i in range(0, size, LANES):
        store(out, i, load(x, i) * inverse)
    return scale


@compiled
def round_key(x: Floats, size: int, out: Halves) -> np.float32:
    return round_to(x, size, np.float32(math.sqrt(sum_of_squares(x, size))) / KEY_NORM, out)


@compiled
def round_value(x: Floats, size: int, out: Halves) -> np.float32:
    peak = splat(0.0)
    for i in range(0, size, LANES):
        peak = maximum(maximum(load(x, i), load(x, i) * -1.0), peak)
    return round_to(x, size, lane_max(peak) / VALUE_PEAK, out)


@plan
def plan_write_cache(a: WriteCache) -> int:
    return parts(a.qkv.live[0], WRITTEN_TOKENS) * a.heads.kv_heads


@work
def write_cache(a: WriteCache, task: int, scratch: Floats) -> None:
    h = a.heads
    first, head = task // h.kv_heads * WRITTEN_TOKENS, task % h.kv_heads
    floats, rounded = scratch, view(scratch[h.size :], np.int16)
    sequence = 0
    for token in range(first, min(first + WRITTEN_TOKENS, a.qkv.live[0])):
        for member in range(h.group):
            fetch(a, token, head * h.group + member, floats)
            query = (head * h.capacity + token) * h.group + member
            scale = round_key(floats, h.size, h.queries[query * h.size :])
            h.query_scales[query] = scale * a.scale * LOG2_E

        while h.bounds[sequence + 1] <= token:
            sequence += 1
        page = page_of(h, sequence, head, h.positions[token] // PAGE)
        slot = h.positions[token] % PAGE

        fetch(a, token, h.kv_heads * h.group + head, floats)
        scales_in(h, page)[slot] = round_key(floats, h.size, rounded)
        keys = view(page, np.int32)[slot // PANEL * PANEL * h.size // 2 + slot % PANEL :]
        for pair in range(h.size // 2):
            keys[pair * PANEL] = view(rounded, np.int32)[pair]

        fetch(a, token, h.kv_heads * (h.group + 1) + head, floats)
        scales_in(h, page)[PAGE + slot] = round_value(floats, h.size, rounded)
        for column in range(0, h.size, PANEL):
            values = values_in(h, page)[column * PAGE + slot // 2 * 2 * PANEL + slot % 2 :]
            for i in range(PANEL):
                values[2 * i] = rounded[column + i]
