"""Kernels for training: the grouped weight gradient (wgrad), and dequantising whole weights."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moekit.backends.cuda.device import Gpu
from moekit.backends.cuda.kernels.configs import GemmConfig
from moekit.backends.cuda.kernels.gemm import (
    load_quantized_tile,
    load_tile,
    make_tile_descriptor,
    store_tile,
)
from moekit.backends.cuda.weights import ROW_ALIGNMENT, CudaWeight

DEQUANTIZE_BLOCK_N = 32


def grouped_wgrad(
    gpu: Gpu, config: GemmConfig, left: Tensor, right: Tensor, expert_ends: Tensor
) -> Tensor:
    """Return `left.T @ right` over each expert's rows, which end on multiples of `block_k`."""
    num_experts, m, n = len(expert_ends), left.shape[1], right.shape[1]
    out = left.new_empty(num_experts, m, n)
    left_desc = make_tile_descriptor(gpu, left, config.block_k, config.block_m)
    right_desc = make_tile_descriptor(gpu, right, config.block_k, config.block_n)
    grid = triton.cdiv(n, config.block_n), triton.cdiv(m, config.block_m), num_experts
    _grouped_wgrad_kernel[grid](
        left_desc, right_desc, expert_ends, out,
        M=m, N=n, BLOCK_M=config.block_m, BLOCK_N=config.block_n, BLOCK_K=config.block_k,
        num_warps=config.num_warps, num_stages=config.num_stages,
    )  # fmt: skip
    return out


def dequantize_weight(weight: CudaWeight) -> Tensor:
    """Dequantise a stack to bf16, with any gate projection's rows before the up projection's."""
    total_rows, k = len(weight.values), weight.shape[-1]
    out = weight.values.new_empty(weight.num_matrices, weight.num_rows, k, dtype=torch.bfloat16)
    _dequantize_kernel[triton.cdiv(total_rows, DEQUANTIZE_BLOCK_N), triton.cdiv(k, ROW_ALIGNMENT)](
        weight.values, weight.scales, weight.mins, out, total_rows,
        N=weight.num_rows, K=k, W_STRIDE=weight.values.shape[1], BITS=weight.bits,
        GATED=weight.gated, BLOCK_N=DEQUANTIZE_BLOCK_N, BLOCK_K=ROW_ALIGNMENT,
    )  # fmt: skip
    return out


@triton.jit
def _grouped_wgrad_kernel(
    left_desc: tl.tensor, right_desc: tl.tensor, expert_ends_ptr: tl.tensor, out_ptr: tl.tensor,
    M: tl.constexpr, N: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    pid_n, pid_m, expert = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    start = tl.load(expert_ends_ptr + expert - 1, expert > 0, 0)
    end = tl.load(expert_ends_ptr + expert)
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for row in range(start.to(tl.int32), end.to(tl.int32), BLOCK_K):
        left = load_tile(left_desc, row, pid_m, end, M, BLOCK_K, BLOCK_M)
        right = load_tile(right_desc, row, pid_n, end, N, BLOCK_K, BLOCK_N)
        acc = tl.dot(left.T, right, acc, input_precision="tf32x3")
    store_tile(out_ptr, acc, expert * M + pid_m * BLOCK_M, pid_n * BLOCK_N, (expert + 1) * M, N)


@triton.jit
def _dequantize_kernel(
    w_ptr: tl.tensor, scales_ptr: tl.tensor, mins_ptr: tl.tensor, out_ptr: tl.tensor,
    total_rows: tl.tensor, N: tl.constexpr, K: tl.constexpr, W_STRIDE: tl.constexpr,
    BITS: tl.constexpr, GATED: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    first_row = tl.program_id(0) * BLOCK_N
    pid_k = tl.program_id(1)
    w = load_quantized_tile(
        w_ptr, scales_ptr, mins_ptr, first_row, pid_k, total_rows, W_STRIDE, BITS, BLOCK_N, BLOCK_K
    )
    rows = first_row + tl.arange(0, BLOCK_N)[:, None]
    offs_k = pid_k * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
    mask = (rows < total_rows) & (offs_k < K)
    if GATED:  # Undo the interleaving of the gate and up projections.
        rows = rows // N * N + rows % 2 * (N // 2) + rows % N // 2
    tl.store(out_ptr + rows.to(tl.int64) * K + offs_k, w, mask)
