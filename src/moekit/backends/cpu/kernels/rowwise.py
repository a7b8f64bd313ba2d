"""Kernels that treat each row of activations by itself."""

import math

import numpy as np

from moekit.backends.cpu.kernel_args import (
    AddRmsNormArgs,
    BytePtr,
    EmbedArgs,
    Float32Ptr,
    PackedWeightView,
    QkNormArgs,
    QuantizeArgs,
    RopeCosSinArgs,
    RowBuffer,
    SelectArgs,
)
from moekit.backends.cpu.kernels.intrinsics import call_void, cast_ptr, not_null
from moekit.backends.cpu.kernels.registry import kernel_helper, kernel_plan, kernel_work
from moekit.backends.cpu.kernels.simd import (
    LANES,
    lane_sum,
    load,
    mask_lanes,
    multiply_add,
    splat,
    store,
)
from moekit.backends.cpu.layout import ACT_BLOCK_BYTES, K_STEP_BYTES, NUM_PLANES, PANEL_SIZE
from moekit.quant import BLOCK_SIZE


@kernel_helper
def row_ptr(rows: RowBuffer, index: int) -> Float32Ptr:
    return rows.values[index * rows.stride :]


@kernel_helper
def padded_width(rows: RowBuffer) -> int:
    """The width with its padding."""
    return (rows.width + PANEL_SIZE - 1) // PANEL_SIZE * PANEL_SIZE


@kernel_helper
def clear_padding(rows: RowBuffer, index: int) -> None:
    out = row_ptr(rows, index)
    for i in range(rows.width, padded_width(rows)):
        out[i] = 0


@kernel_helper
def locate_panel(
    weights: PackedWeightView, matrix: int, panel: int
) -> tuple[BytePtr, BytePtr, int]:
    """A panel's factors, its codes in the first plane, and the distance to the next plane."""
    blocks, before = weights.panels * weights.blocks, panel * weights.blocks
    slot = weights.slots[matrix] if not_null(weights.slots) else matrix
    start = weights.values[slot * weights.stride :]
    codes = start[blocks * weights.factor_bytes + before * weights.plane_bytes :]
    return start[before * weights.factor_bytes :], codes, blocks * weights.plane_bytes


@kernel_helper
def sum_of_squares(x: Float32Ptr, size: int) -> np.float32:
    total = splat(0.0)
    for i in range(0, size, LANES):
        values = load(x, i)
        if size - i < LANES:
            values = mask_lanes(values, 0, size - i, 0.0)
        total = multiply_add(values, values, total)
    return lane_sum(total)


@kernel_helper
def inverse_rms(x: Float32Ptr, size: int, eps: float) -> np.float32:
    return np.float32(1 / math.sqrt(sum_of_squares(x, size) / size + eps))


@kernel_plan
def plan_embed(a: EmbedArgs) -> int:
    return a.out.live[0]


@kernel_work
def embed(a: EmbedArgs, token: int, scratch: Float32Ptr) -> None:
    """Expand one column of a panel, so that a tied head and embedding share their bytes."""
    panel, column = a.ids[token] // PANEL_SIZE, a.ids[token] % PANEL_SIZE
    out = row_ptr(a.out, token)
    scales, codes, plane = locate_panel(a.table, 0, panel)
    for block in range(a.table.blocks):
        half = cast_ptr(scales, np.int16)[block * PANEL_SIZE + column]
        cast_ptr(scratch, np.int32)[0] = (half << 13) & 0x8FFFE000
        scale = np.float32(scratch[0] * 2.0**112 * a.scale)
        for i in range(BLOCK_SIZE):
            step = (
                block * a.table.plane_bytes
                + i // 4 % NUM_PLANES * plane
                + i // 4 // NUM_PLANES * K_STEP_BYTES
            )
            value = codes[step + 4 * column + i % 4]
            out[block * BLOCK_SIZE + i] = (np.float32(value) - np.float32(128)) * scale


@kernel_plan
def plan_rope_cos_sin(a: RopeCosSinArgs) -> int:
    return a.out.live[0]


@kernel_work
def rope_cos_sin(a: RopeCosSinArgs, token: int, scratch: Float32Ptr) -> None:
    out, half = row_ptr(a.out, token), a.out.width // 2
    for i in range(half):
        angle = np.float32(a.positions[token]) * a.frequencies[i]
        out[i], out[half + i] = math.cos(angle), math.sin(angle)


@kernel_plan
def plan_select(a: SelectArgs) -> int:
    return a.live[0]


@kernel_work
def select(a: SelectArgs, index: int, scratch: Float32Ptr) -> None:
    for i in range(a.stride):
        a.out[index * a.stride + i] = a.x[a.wanted[index] * a.stride + i]


@kernel_plan
def plan_add_rms_norm(a: AddRmsNormArgs) -> int:
    return a.stream.live[0]


@kernel_work
def add_rms_norm(a: AddRmsNormArgs, token: int, scratch: Float32Ptr) -> None:
    stream, total, normed = (
        row_ptr(a.stream, token),
        row_ptr(a.total, token),
        row_ptr(a.normed, token),
    )
    if not_null(a.branch.values):
        branch = row_ptr(a.branch, token)
        for i in range(0, padded_width(a.stream), LANES):
            store(total, i, multiply_add(load(branch, i), a.branch_scale, load(stream, i)))
    inverse = inverse_rms(total, a.stream.width, a.eps)
    for i in range(0, padded_width(a.stream), LANES):
        store(normed, i, load(total, i) * inverse * load(a.weight, i))


@kernel_plan
def plan_qk_norm(a: QkNormArgs) -> int:
    return a.qkv.live[0]


@kernel_work
def qk_norm(a: QkNormArgs, token: int, scratch: Float32Ptr) -> None:
    for head in range(a.columns // a.size):
        x = row_ptr(a.qkv, token)[a.first + head * a.size :]
        inverse = inverse_rms(x, a.size, a.eps)
        for i in range(a.size):
            x[i] = x[i] * inverse * a.weight[i]


@kernel_plan
def plan_quantize(a: QuantizeArgs) -> int:
    return a.x.live[0]


@kernel_work
def quantize(a: QuantizeArgs, token: int, scratch: Float32Ptr) -> None:
    out = a.out.values[token * a.out.blocks * ACT_BLOCK_BYTES :]
    call_void(a.out.quantise, row_ptr(a.x, token), out, a.out.blocks)
