"""The row-wise kernels, such as the embedding and RMSNorm, in which each row is one task."""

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
    SelectRowsArgs,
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
    return (rows.width + PANEL_SIZE - 1) // PANEL_SIZE * PANEL_SIZE


@kernel_helper
def clear_padding(rows: RowBuffer, index: int) -> None:
    out = row_ptr(rows, index)
    for i in range(rows.width, padded_width(rows)):
        out[i] = 0


@kernel_helper
def locate_panel(weight: PackedWeightView, matrix: int, panel: int) -> tuple[BytePtr, BytePtr, int]:
    """Return a panel's scales, its codes in the first plane, and the stride between planes."""
    total_blocks = weight.num_panels * weight.num_blocks
    first_block = panel * weight.num_blocks
    slot = weight.slots[matrix] if not_null(weight.slots) else matrix
    start = weight.values[slot * weight.stride :]
    codes = start[total_blocks * weight.scale_bytes + first_block * weight.plane_bytes :]
    return start[first_block * weight.scale_bytes :], codes, total_blocks * weight.plane_bytes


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
def plan_embed(args: EmbedArgs) -> int:
    return args.out.num_rows[0]


@kernel_work
def embed(args: EmbedArgs, token: int, scratch: Float32Ptr) -> None:
    """Dequantise one row of a packed 8-bit table, so that a tied LM head can share its bytes."""
    panel = args.input_ids[token] // PANEL_SIZE
    column = args.input_ids[token] % PANEL_SIZE
    out = row_ptr(args.out, token)
    scales, codes, plane_stride = locate_panel(args.table, 0, panel)
    for block in range(args.table.num_blocks):
        # This widens the float16 scale in the same way as `simd.load_float16`.
        half = cast_ptr(scales, np.int16)[block * PANEL_SIZE + column]
        cast_ptr(scratch, np.int32)[0] = (half << 13) & 0x8FFFE000
        scale = np.float32(scratch[0] * 2.0**112 * args.scale)
        for i in range(BLOCK_SIZE):
            k_step = i // 4
            offset = (
                block * args.table.plane_bytes
                + k_step % NUM_PLANES * plane_stride
                + k_step // NUM_PLANES * K_STEP_BYTES
            )
            code = codes[offset + 4 * column + i % 4]
            out[block * BLOCK_SIZE + i] = (np.float32(code) - np.float32(128)) * scale


@kernel_plan
def plan_rope_cos_sin(args: RopeCosSinArgs) -> int:
    return args.out.num_rows[0]


@kernel_work
def rope_cos_sin(args: RopeCosSinArgs, token: int, scratch: Float32Ptr) -> None:
    out = row_ptr(args.out, token)
    half = args.out.width // 2
    for i in range(half):
        angle = np.float32(args.positions[token]) * args.inv_freq[i]
        out[i], out[half + i] = math.cos(angle), math.sin(angle)


@kernel_plan
def plan_select_rows(args: SelectRowsArgs) -> int:
    return args.num_rows[0]


@kernel_work
def select_rows(args: SelectRowsArgs, row: int, scratch: Float32Ptr) -> None:
    for i in range(args.stride):
        args.out[row * args.stride + i] = args.x[args.indices[row] * args.stride + i]


@kernel_plan
def plan_add_rms_norm(args: AddRmsNormArgs) -> int:
    return args.residual.num_rows[0]


@kernel_work
def add_rms_norm(args: AddRmsNormArgs, token: int, scratch: Float32Ptr) -> None:
    residual = row_ptr(args.residual, token)
    residual_out = row_ptr(args.residual_out, token)
    normed = row_ptr(args.normed, token)
    if not_null(args.hidden.values):
        hidden = row_ptr(args.hidden, token)
        for i in range(0, padded_width(args.residual), LANES):
            total = multiply_add(load(hidden, i), args.residual_scale, load(residual, i))
            store(residual_out, i, total)
    inv_rms = inverse_rms(residual_out, args.residual.width, args.eps)
    for i in range(0, padded_width(args.residual), LANES):
        store(normed, i, load(residual_out, i) * inv_rms * load(args.weight, i))


@kernel_plan
def plan_qk_norm(args: QkNormArgs) -> int:
    return args.qkv.num_rows[0]


@kernel_work
def qk_norm(args: QkNormArgs, token: int, scratch: Float32Ptr) -> None:
    """Apply RMSNorm in place to each head, or to the whole projection if the weight is as long."""
    for head in range(args.num_columns // args.norm_size):
        x = row_ptr(args.qkv, token)[args.first_column + head * args.norm_size :]
        inv_rms = inverse_rms(x, args.norm_size, args.eps)
        for i in range(args.norm_size):
            x[i] = x[i] * inv_rms * args.weight[i]


@kernel_plan
def plan_quantize(args: QuantizeArgs) -> int:
    return args.x.num_rows[0]


@kernel_work
def quantize(args: QuantizeArgs, token: int, scratch: Float32Ptr) -> None:
    out = args.out.values[token * args.out.num_blocks * ACT_BLOCK_BYTES :]
    call_void(args.out.quantize, row_ptr(args.x, token), out, args.out.num_blocks)
