"""The kernels that only training needs: weights' gradients, and blocks expanded to bf16."""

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

EXPANDED_ROWS = 32


def grouped_wgrad(gpu: Gpu, tile: GemmConfig, left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """`left.T @ right` over each group of rows. The groups end on multiples of `tile.depth`."""
    out = left.new_empty(len(ends), left.shape[1], right.shape[1])
    grid = (
        triton.cdiv(out.shape[2], tile.block_n),
        triton.cdiv(out.shape[1], tile.block_m),
        len(out),
    )
    _outer[grid](
        make_tile_descriptor(gpu, left, tile.block_k, tile.block_m), make_tile_descriptor(gpu, right, tile.block_k, tile.block_n), ends,
        out, ROWS=out.shape[1], COLUMNS=out.shape[2], M=tile.block_m, N=tile.block_n, K=tile.block_k,
        num_warps=tile.num_warps, num_stages=tile.num_stages,
    )  # fmt: skip
    return out


def dequantize_weight(weight: CudaWeight) -> Tensor:
    """A stack of blocks in bf16, with a gate's rows before the up projection's."""
    rows, width = len(weight.values), weight.shape[-1]
    out = weight.values.new_empty(weight.num_matrices, weight.rows, width, dtype=torch.bfloat16)
    _expand[triton.cdiv(rows, EXPANDED_ROWS), triton.cdiv(width, ROW_ALIGNMENT)](
        weight.values, weight.scales, weight.mins, out, rows, ROWS=weight.rows, WIDTH=width,
        STORED=weight.values.shape[1], BITS=weight.bits, SWIGLU=weight.swiglu, M=EXPANDED_ROWS,
        K=ROW_ALIGNMENT,
    )  # fmt: skip
    return out


@triton.jit
def _outer(
    left: tl.tensor, right: tl.tensor, ends: tl.tensor, out: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
) -> None:  # fmt: skip
    across, down, group = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    start, stop = tl.load(ends + group - 1, group > 0, 0), tl.load(ends + group)
    sums = tl.zeros((M, N), tl.float32)
    for row in range(start.to(tl.int32), stop.to(tl.int32), K):
        a = load_tile(left, row, down, stop, ROWS, K, M)
        b = load_tile(right, row, across, stop, COLUMNS, K, N)
        sums = tl.dot(a.T, b, sums, input_precision="tf32x3")
    store_tile(out, sums, group * ROWS + down * M, across * N, (group + 1) * ROWS, COLUMNS)


@triton.jit
def _expand(
    words: tl.tensor, scales: tl.tensor, minima: tl.tensor, out: tl.tensor, length: tl.tensor,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, STORED: tl.constexpr, BITS: tl.constexpr,
    SWIGLU: tl.constexpr, M: tl.constexpr, K: tl.constexpr,
) -> None:  # fmt: skip
    first, step = tl.program_id(0) * M, tl.program_id(1)
    values = load_quantized_tile(words, scales, minima, first, step, length, STORED, BITS, M, K)
    rows, columns = first + tl.arange(0, M)[:, None], step * K + tl.arange(0, K)[None, :]
    inside = (rows < length) & (columns < WIDTH)
    if SWIGLU:
        rows = rows // ROWS * ROWS + rows % 2 * (ROWS // 2) + rows % ROWS // 2
    tl.store(out + rows.to(tl.int64) * WIDTH + columns, values, inside)
