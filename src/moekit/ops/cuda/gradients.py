"""The kernels that only training needs: weights' gradients, and blocks expanded to bf16."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moekit.ops.cuda.gemm import load_blocks, load_tile, store_tile, tiled
from moekit.ops.cuda.gpu import Gpu
from moekit.ops.cuda.matrices import ROW_MULTIPLE, Matrices
from moekit.ops.cuda.tiles import Tile

EXPANDED_ROWS = 32


def outer_products(gpu: Gpu, tile: Tile, left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """`left.T @ right` over each group of rows. The groups end on multiples of `tile.depth`."""
    out = left.new_empty(len(ends), left.shape[1], right.shape[1])
    grid = triton.cdiv(out.shape[2], tile.columns), triton.cdiv(out.shape[1], tile.rows), len(out)
    _outer[grid](
        tiled(gpu, left, tile.depth, tile.rows), tiled(gpu, right, tile.depth, tile.columns), ends,
        out, ROWS=out.shape[1], COLUMNS=out.shape[2], M=tile.rows, N=tile.columns, K=tile.depth,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return out


def expanded(weight: Matrices) -> Tensor:
    """A stack of blocks in bf16, with a gate's rows before the up projection's."""
    rows, width = len(weight.values), weight.shape[-1]
    out = weight.values.new_empty(weight.count, weight.rows, width, dtype=torch.bfloat16)
    _expand[triton.cdiv(rows, EXPANDED_ROWS), triton.cdiv(width, ROW_MULTIPLE)](
        weight.values, weight.scales, weight.minima, out, rows, ROWS=weight.rows, WIDTH=width,
        STORED=weight.values.shape[1], BITS=weight.bits, SWIGLU=weight.swiglu, M=EXPANDED_ROWS,
        K=ROW_MULTIPLE,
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
    values = load_blocks(words, scales, minima, first, step, length, STORED, BITS, M, K)
    rows, columns = first + tl.arange(0, M)[:, None], step * K + tl.arange(0, K)[None, :]
    inside = (rows < length) & (columns < WIDTH)
    if SWIGLU:
        rows = rows // ROWS * ROWS + rows % 2 * (ROWS // 2) + rows % ROWS // 2
    tl.store(out + rows.to(tl.int64) * WIDTH + columns, values, inside)
