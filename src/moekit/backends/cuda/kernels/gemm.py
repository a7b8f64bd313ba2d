"""Products with many rows, on the matrix units. Each tile of rows may have its own matrix."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from moekit.backends.cuda.device import HOPPER, Gpu
from moekit.backends.cuda.kernels.configs import GemmConfig, shrink_config_for_occupancy
from moekit.backends.cuda.kernels.dequantize import BLOCK_SIZE, dequantize_tile
from moekit.backends.cuda.kernels.epilogue import apply_epilogue
from moekit.backends.cuda.kernels.moe_permute import PermutedLayout
from moekit.backends.cuda.weights import FP8_MAX, CudaWeight

BAND = tl.constexpr(8)
"""Tiles of rows that run side by side, and share their weights through the L2 cache."""


def grouped_gemm(
    gpu: Gpu,
    tile: GemmConfig,
    x: Tensor,
    weight: CudaWeight,
    out_dtype: torch.dtype,
    groups: PermutedLayout | None = None,
    bias: Tensor | None = None,
    scale: float = 1.0,
    dgrad: bool = False,
) -> Tensor:
    """`x @ matrix.T`, or going `back` through a matrix of floats, `x @ matrix`."""
    outputs = weight.shape[-1] if dgrad else weight.rows
    out = x.new_empty(len(x), outputs // (1 + weight.swiglu), dtype=out_dtype)
    x, x_scales = _as_fp8(x) if weight.quant_type == "fp8" else (x, None)
    row_tiles, depth = triton.cdiv(len(x), tile.block_m), tile.block_k * (weight.bits or 32) // 32
    tile = shrink_config_for_occupancy(tile, gpu, row_tiles, outputs)
    programs = row_tiles * triton.cdiv(outputs, tile.block_n)
    # These tiles fill a multiprocessor, whose next loads can then overlap its last stores.
    persistent = (
        gpu.capability == HOPPER and weight.quant_type in ("bf16", "fp8") and not weight.fp32_output
    )
    piece = (depth, tile.block_n) if dgrad else (tile.block_n, depth)

    _multiply[(min(programs, gpu.num_sms) if persistent else programs,)](
        make_tile_descriptor(gpu, x, tile.block_m, tile.block_k), x_scales,
        make_tile_descriptor(gpu, weight.values, *piece), weight.scales, weight.mins, bias, scale,
        make_tile_descriptor(gpu, out, tile.block_m, tile.block_n // (1 + weight.swiglu)),
        groups and groups.tile_experts, groups and groups.num_tiles, len(x),
        ROWS=outputs, WIDTH=x.shape[1], STORED=weight.values.shape[1], BITS=weight.bits,
        SWIGLU=weight.swiglu, BACK=dgrad, PERSISTENT=persistent, M=tile.block_m, N=tile.block_n,
        K=tile.block_k, num_warps=tile.num_warps, num_stages=tile.num_stages,
    )  # fmt: skip
    return out


def make_tile_descriptor(gpu: Gpu, matrix: Tensor, *shape: int) -> Tensor | TensorDescriptor:
    """For `load_tile` and `store_tile`."""
    aligned = matrix.stride(0) * matrix.itemsize % 16 == 0
    fast = gpu.capability == HOPPER and aligned and matrix.dtype != torch.float32
    return TensorDescriptor.from_tensor(matrix, list(shape)) if fast else matrix


def _as_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    values = torch.empty_like(x, dtype=torch.float8_e4m3fn)
    scales, span = x.new_empty(len(x), dtype=torch.float32), triton.next_power_of_2(x.shape[1])
    _round_rows[(len(x),)](
        x, values, scales, x.shape[1], span, FP8_MAX, num_warps=4 if span <= 4096 else 8
    )
    return values, scales


@triton.jit
def _round_rows(
    x: tl.tensor, out: tl.tensor, scales: tl.tensor,
    WIDTH: tl.constexpr, SPAN: tl.constexpr, LARGEST: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, SPAN)
    values = tl.load(x + row * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values)), 1e-20) / LARGEST
    tl.store(out + row * WIDTH + columns, (values / scale).to(tl.float8e4nv), columns < WIDTH)
    tl.store(scales + row, scale)


@triton.jit(do_not_specialize=["length"])
def _multiply(
    x: tl.tensor, x_scales: tl.tensor, weights: tl.tensor, scales: tl.tensor, minima: tl.tensor,
    bias: tl.tensor, scale: tl.tensor, out: tl.tensor, owners: tl.tensor, live_tiles: tl.tensor,
    length: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr, STORED: tl.constexpr,
    BITS: tl.constexpr, SWIGLU: tl.constexpr, BACK: tl.constexpr, PERSISTENT: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
) -> None:  # fmt: skip
    """`x` is `[length, WIDTH]`. A matrix is `[ROWS, STORED]`, or `[WIDTH, ROWS]` if `BACK`."""
    ACROSS: tl.constexpr = (ROWS + N - 1) // N
    STEPS: tl.constexpr = (WIDTH + K - 1) // K
    down = tl.cdiv(length, M) if owners is None else tl.load(live_tiles)
    # Unless it is persistent a program has one tile, whose result reuses its loads' shared memory.
    STAGES: tl.constexpr = None if PERSISTENT else 1
    first_tile, programs = tl.program_id(0), tl.num_programs(0)
    for tile in tl.range(
        first_tile, down * ACROSS, programs, num_stages=STAGES, flatten=PERSISTENT
    ):
        band, within = tile // (BAND * ACROSS) * BAND, tl.cast(tile, tl.int32) % (BAND * ACROSS)
        height = tl.minimum(down - band, BAND)
        row, column = (band + within % height) * M, within // height * N
        matrix = 0 if owners is None else tl.load(owners + row // M) * (WIDTH if BACK else ROWS)
        first, last = matrix + column, matrix + ROWS
        outputs = tl.minimum(column + tl.arange(0, N), ROWS - 1)

        if BITS:
            # The weights are the left operand, which can go from registers to the matrix unit.
            turned = tl.zeros((N, M), tl.float32)
            for step in range(STEPS):
                w = load_quantized_tile(
                    weights, scales, minima, first, step, last, STORED, BITS, N, K
                )
                turned = tl.dot(w, load_tile(x, row, step, length, WIDTH, M, K).T, turned)
                turned = _settled(turned)
            sums = turned.T
        else:
            sums = tl.zeros((M, N), tl.float32)
            for step in range(STEPS):
                if BACK:
                    w = load_tile(
                        weights, matrix + step * K, column // N, matrix + WIDTH, ROWS, K, N
                    )
                else:
                    w = load_tile(weights, first, step, last, STORED, N, K).T
                a = load_tile(x, row, step, length, WIDTH, M, K).to(w.dtype)
                # Three products keep float32's precision. Other types ignore this.
                sums = tl.dot(a, w, sums, input_precision="tf32x3")
            if scales is not None:
                rows = tl.minimum(row + tl.arange(0, M), length - 1)
                sums *= (
                    tl.load(x_scales + rows)[:, None] * tl.load(scales + matrix + outputs)[None, :]
                )

        result = apply_epilogue(sums, bias, outputs, scale, SWIGLU)
        store_tile(out, result, row, column // (1 + SWIGLU), length, ROWS // (1 + SWIGLU))


@triton.jit
def _settled(sums: tl.tensor) -> tl.tensor:
    """Makes Hopper finish a product, whose registers the next expansion would otherwise overwrite.

    This is triton-lang/triton#9433. Another warp group keeps the matrix unit busy meanwhile.
    """
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [sums], tl.float32, True, 1)


@triton.jit
def load_tile(
    matrix: tl.tensor, row: tl.tensor, step: tl.tensor, length: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A tile, with zeros outside the matrix: by Hopper's copy engine, or by plain loads."""
    column = step * COLUMNS
    if isinstance(matrix, tl.tensor_descriptor):
        tile = matrix.load([row, column])
    else:
        pointers, inside = _locate(matrix, row, column, length, WIDTH, ROWS, COLUMNS)
        tile = tl.load(pointers, inside, 0.0)
    return tile


@triton.jit
def load_quantized_tile(
    words: tl.tensor, scales: tl.tensor, minima: tl.tensor, row: tl.tensor, step: tl.tensor,
    length: tl.tensor, STORED: tl.constexpr, BITS: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A tile of weights in blocks, as bf16."""
    codes = load_tile(words, row, step, length, STORED, ROWS, COLUMNS * BITS // 32)
    factors = load_tile(scales, row, step, length, STORED // BITS, ROWS, COLUMNS // BLOCK_SIZE)
    if minima is not None:
        minima = load_tile(minima, row, step, length, STORED // BITS, ROWS, COLUMNS // BLOCK_SIZE)
    return dequantize_tile(codes, factors, minima, BITS)


@triton.jit
def store_tile(
    matrix: tl.tensor, tile: tl.tensor, row: tl.tensor, column: tl.tensor, length: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    if isinstance(matrix, tl.tensor_descriptor):
        matrix.store([row, column], tile.to(matrix.dtype))
    else:
        pointers, inside = _locate(matrix, row, column, length, WIDTH, tile.shape[0], tile.shape[1])
        tl.store(pointers, tile, inside)


@triton.jit
def _locate(
    matrix: tl.tensor, row: tl.tensor, column: tl.tensor, length: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    corner = matrix + tl.cast(row, tl.int64) * WIDTH + column
    return corner + (rows * WIDTH + columns), (row + rows < length) & (column + columns < WIDTH)
