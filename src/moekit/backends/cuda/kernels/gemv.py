"""Grouped GEMV for a few tokens, where reading the weights is what takes the time.

Each choice of an expert is one matrix-vector multiplication. With block-quantised weights, the
activations are quantised to int8 blocks first, and the dot products use `dp4a`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moekit.backends.cuda.kernels.dequantize import (
    BLOCK_SIZE,
    byte_to_column,
    dp4a,
    unpack_nibbles_x16,
    zero_code_value,
)
from moekit.backends.cuda.kernels.epilogue import apply_epilogue
from moekit.backends.cuda.kernels.moe_permute import ExpertSelection, lookup_slot
from moekit.backends.cuda.weights import CudaWeight

BLOCK_N = tl.constexpr(4)
"""The rows of the weights that one program reads. `_dot_quantized` is unrolled for four."""

BYTES_PER_LOAD = 16
QUANT_BLOCKS_PER_PROGRAM = 8


def grouped_gemv(
    x: Tensor,
    weight: CudaWeight,
    out_dtype: torch.dtype,
    selection: ExpertSelection | None = None,
    bias: Tensor | None = None,
    scale: float = 1.0,
) -> Tensor:
    """Return a row for each choice in `selection`, or without one, for each row of `x`.

    `x` has a row for each token or for each choice. A skipped choice's output is left unwritten.
    """
    num_vectors = len(x) if selection is None else selection.ids.numel()
    out = x.new_empty(num_vectors, weight.shape[-2], dtype=out_dtype)
    w_stride, itemsize = weight.values.shape[1], weight.values.itemsize
    x_scales = None
    if weight.bits:
        x, x_scales = _quantize_to_int8(x, w_stride // weight.bits, weight.bits)
    loads_per_row = triton.cdiv(w_stride * itemsize, BYTES_PER_LOAD)
    num_threads = min(max(triton.next_power_of_2(loads_per_row), 32), 128)
    ids, expert_map, num_experts = selection or (None, None, 1)
    _grouped_gemv_kernel[(num_vectors * triton.cdiv(weight.num_rows, BLOCK_N.value),)](
        x, x_scales, weight.values, weight.scales, weight.mins, bias, scale, out, ids, expert_map,
        num_vectors, NUM_EXPERTS=num_experts, NUM_SLOTS=weight.num_matrices,
        VECTORS_PER_INPUT=num_vectors // len(x), N=weight.num_rows, W_STRIDE=w_stride,
        BITS=weight.bits, SWIGLU=weight.gated, BLOCK_K=num_threads * BYTES_PER_LOAD // itemsize,
        num_warps=num_threads // 32,
    )  # fmt: skip
    return out


def _quantize_to_int8(x: Tensor, num_blocks: int, weight_bits: int) -> tuple[Tensor, Tensor]:
    """Return int8 codes, as words in the order of the weights' codes, and each block's scale."""
    padded_k = num_blocks * BLOCK_SIZE.value
    codes = x.new_empty(len(x), padded_k, dtype=torch.int8)
    scales = x.new_empty(len(x), num_blocks, dtype=torch.float32)
    _quantize_int8_kernel[triton.cdiv(num_blocks, QUANT_BLOCKS_PER_PROGRAM), len(x)](
        x, codes, scales,
        K=x.shape[1], PADDED_K=padded_k, BITS=weight_bits, NUM_BLOCKS=QUANT_BLOCKS_PER_PROGRAM,
    )  # fmt: skip
    return codes.view(torch.int32), scales


@triton.jit
def _quantize_int8_kernel(
    x_ptr: tl.tensor, codes_ptr: tl.tensor, scales_ptr: tl.tensor,
    K: tl.constexpr, PADDED_K: tl.constexpr, BITS: tl.constexpr, NUM_BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    ROW_BLOCKS: tl.constexpr = PADDED_K // BLOCK_SIZE
    row = tl.program_id(1)
    blocks = tl.program_id(0) * NUM_BLOCKS + tl.arange(0, NUM_BLOCKS)
    dst_cols = blocks[:, None] * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)[None, :]
    src_cols = blocks[:, None] * BLOCK_SIZE + byte_to_column(BITS)[None, :]
    x = tl.load(x_ptr + row * K + src_cols, src_cols < K, 0.0).to(tl.float32)
    # The maximum would drop a NaN, so the sum carries it into the scale.
    scale = tl.maximum(tl.max(tl.abs(x), 1), 1e-30) / 127 + tl.sum(x * 0, 1)
    codes = tl.floor(x / scale[:, None] + 0.5)
    tl.store(codes_ptr + row * PADDED_K + dst_cols, codes.to(tl.int8), dst_cols < PADDED_K)
    tl.store(scales_ptr + row * ROW_BLOCKS + blocks, scale, blocks < ROW_BLOCKS)


@triton.jit(do_not_specialize=["num_vectors"])
def _grouped_gemv_kernel(
    x_ptr: tl.tensor, x_scales_ptr: tl.tensor, w_ptr: tl.tensor, scales_ptr: tl.tensor,
    mins_ptr: tl.tensor, bias_ptr: tl.tensor, scale: tl.tensor, out_ptr: tl.tensor,
    ids_ptr: tl.tensor, expert_map_ptr: tl.tensor, num_vectors: tl.tensor,
    NUM_EXPERTS: tl.constexpr, NUM_SLOTS: tl.constexpr, VECTORS_PER_INPUT: tl.constexpr,
    N: tl.constexpr, W_STRIDE: tl.constexpr, BITS: tl.constexpr, SWIGLU: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """`W_STRIDE` and `BLOCK_K` count stored elements, which are words if `BITS` is not zero."""
    # The vector varies fastest, so two that chose the same expert read it from memory once.
    vector, pid_n = tl.program_id(0) % num_vectors, tl.program_id(0) // num_vectors
    slot = tl.zeros((), tl.int64)
    if ids_ptr is not None:
        slot = lookup_slot(tl.load(ids_ptr + vector), expert_map_ptr, NUM_EXPERTS, NUM_SLOTS)
    if slot >= 0:
        offs_n = tl.minimum(pid_n * BLOCK_N + tl.arange(0, BLOCK_N), N - 1)
        w_rows = slot * N + offs_n
        x_row = vector // VECTORS_PER_INPUT
        if BITS:
            ROW_BLOCKS: tl.constexpr = W_STRIDE // BITS
            acc = _dot_quantized(
                x_ptr + x_row * ROW_BLOCKS * (BLOCK_SIZE // 4), x_scales_ptr + x_row * ROW_BLOCKS,
                w_ptr, scales_ptr, mins_ptr, slot * N + pid_n * BLOCK_N, slot * N + N - 1,
                W_STRIDE, BITS, BLOCK_K,
            )  # fmt: skip
        else:
            acc = _dot_float(x_ptr + x_row * W_STRIDE, w_ptr, w_rows, W_STRIDE, BLOCK_K)
            if scales_ptr is not None:
                acc *= tl.load(scales_ptr + w_rows)
        result = apply_epilogue(acc[None, :], bias_ptr, offs_n, scale, SWIGLU)
        OUT_N: tl.constexpr = N // (1 + SWIGLU)
        offs_out = pid_n * result.shape[1] + tl.arange(0, result.shape[1])[None, :]
        tl.store(out_ptr + vector * OUT_N + offs_out, result, offs_out < OUT_N)


@triton.jit
def _dot_float(
    x_ptr: tl.tensor, w_ptr: tl.tensor, rows: tl.tensor, K: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    acc = tl.zeros((rows.shape[0], BLOCK_K), tl.float32)
    for start in range(0, K, BLOCK_K):
        offs_k = start + tl.arange(0, BLOCK_K)[None, :]
        mask = offs_k < K
        w = tl.load(w_ptr + rows[:, None] * K + offs_k, mask, 0.0, eviction_policy="evict_first")
        acc += w.to(tl.float32) * tl.load(x_ptr + offs_k, mask, 0.0).to(tl.float32)
    return tl.sum(acc, 1)


@triton.jit
def _dot_quantized(
    x_ptr: tl.tensor, xs_ptr: tl.tensor, w_ptr: tl.tensor, scales_ptr: tl.tensor,
    mins_ptr: tl.tensor, row: tl.tensor, last_row: tl.tensor,
    W_STRIDE: tl.constexpr, BITS: tl.constexpr, BLOCK_K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Multiply `x` by the four rows from `row` on. Each thread takes one run of codes in each.

    The rows are loaded one by one. If they were an axis of a tensor, Triton might give them to
    threads other than those that hold `x`. `xs_ptr` points to the scales of `x`.
    """
    acc = tl.zeros((BLOCK_K // 4, 2, 2), tl.float32)
    for start in range(0, W_STRIDE // 4, BLOCK_K // 4):
        runs = start + tl.arange(0, BLOCK_K // 4)
        dot0 = _dot_runs(x_ptr, xs_ptr, w_ptr, scales_ptr, mins_ptr, row, runs, W_STRIDE, BITS)
        row1 = min(row + 1, last_row)
        dot1 = _dot_runs(x_ptr, xs_ptr, w_ptr, scales_ptr, mins_ptr, row1, runs, W_STRIDE, BITS)
        row2 = min(row + 2, last_row)
        dot2 = _dot_runs(x_ptr, xs_ptr, w_ptr, scales_ptr, mins_ptr, row2, runs, W_STRIDE, BITS)
        row3 = min(row + 3, last_row)
        dot3 = _dot_runs(x_ptr, xs_ptr, w_ptr, scales_ptr, mins_ptr, row3, runs, W_STRIDE, BITS)
        acc += tl.join(tl.join(dot0, dot2), tl.join(dot1, dot3))
    # Unpacked 4-bit codes are 16 times too large.
    return tl.sum(acc, 0).reshape(4) / (1 if BITS == 8 else 16)


@triton.jit
def _dot_runs(
    x_ptr: tl.tensor, x_scales_ptr: tl.tensor, w_ptr: tl.tensor, scales_ptr: tl.tensor,
    mins_ptr: tl.tensor, row: tl.tensor, runs: tl.tensor,
    W_STRIDE: tl.constexpr, BITS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return the scaled dot product with `x` of each run of four words in one row."""
    HALF_BLOCKS: tl.constexpr = 8 // BITS  # A run is half a block of 8 bits, or a whole one of 4.
    blocks = runs * HALF_BLOCKS // 2
    mask = runs < W_STRIDE // 4
    run_starts = 4 * runs[:, None]
    offs_word = tl.arange(0, 4)[None, :]
    word_mask = mask[:, None]
    w_ptrs = w_ptr + row * W_STRIDE + run_starts + offs_word
    w = tl.load(w_ptrs, word_mask, 0, eviction_policy="evict_first")
    dots = tl.zeros_like(w)
    x_sums = tl.zeros_like(w)
    for half in tl.static_range(HALF_BLOCKS):
        x = tl.load(x_ptr + HALF_BLOCKS * run_starts + 4 * half + offs_word, word_mask, 0)
        dots += dp4a(w if BITS == 8 else unpack_nibbles_x16(w, half), x)
        if mins_ptr is not None:
            x_sums += dp4a(tl.full(w.shape, 0x10101010, tl.int32), x)
    scales = tl.load(scales_ptr + row * (W_STRIDE // BITS) + blocks, mask, 0.0).to(tl.float32)
    result = tl.sum(dots, 1).to(tl.float32) * scales
    if mins_ptr is not None:
        mins = tl.load(mins_ptr + row * (W_STRIDE // BITS) + blocks, mask, 0.0)
        result += tl.sum(x_sums, 1).to(tl.float32) * zero_code_value(scales, mins)
    return result * tl.load(x_scales_ptr + blocks, mask, 0.0)
