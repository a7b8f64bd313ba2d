"""Grouped GEMM on the tensor cores, in which each tile of rows may use a different matrix."""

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

GROUP_SIZE_M = tl.constexpr(8)
"""This many tiles of rows run side by side, so that they share their weights in the L2 cache."""


def grouped_gemm(
    gpu: Gpu,
    config: GemmConfig,
    x: Tensor,
    weight: CudaWeight,
    out_dtype: torch.dtype,
    layout: PermutedLayout | None = None,
    bias: Tensor | None = None,
    scale: float = 1.0,
    dgrad: bool = False,
) -> Tensor:
    """Return `x @ matrix.T`, or with `dgrad`, which needs float weights, `x @ matrix`.

    `layout` gives each tile's matrix. Without it, every row uses the first.
    """
    m, k = x.shape
    n = weight.shape[-1] if dgrad else weight.num_rows
    out = x.new_empty(m, n // weight.num_parts, dtype=out_dtype)
    x, x_scales = _quantize_to_fp8(x) if weight.quant_type == "fp8" else (x, None)

    num_pid_m = triton.cdiv(m, config.block_m)
    config = shrink_config_for_occupancy(config, gpu, num_pid_m, n)
    num_programs = num_pid_m * triton.cdiv(n, config.block_n)
    # These tiles fill an SM. A persistent kernel overlaps one's stores with the next one's loads.
    persistent = (
        gpu.capability == HOPPER and weight.quant_type in ("bf16", "fp8") and not weight.fp32_output
    )
    if persistent:
        num_programs = min(num_programs, gpu.num_sms)

    stored_block_k = config.block_k * weight.bits // 32 if weight.bits else config.block_k
    w_tile = (stored_block_k, config.block_n) if dgrad else (config.block_n, stored_block_k)
    x_desc = make_tile_descriptor(gpu, x, config.block_m, config.block_k)
    w_desc = make_tile_descriptor(gpu, weight.values, *w_tile)
    out_desc = make_tile_descriptor(gpu, out, config.block_m, config.block_n // weight.num_parts)
    _grouped_gemm_kernel[(num_programs,)](
        x_desc, x_scales, w_desc, weight.scales, weight.mins, bias, scale, out_desc,
        layout and layout.tile_experts, layout and layout.num_tiles, m,
        N=n, K=k, W_STRIDE=weight.values.shape[1], BITS=weight.bits, SWIGLU=weight.gated,
        DGRAD=dgrad, PERSISTENT=persistent, BLOCK_M=config.block_m, BLOCK_N=config.block_n,
        BLOCK_K=config.block_k, num_warps=config.num_warps, num_stages=config.num_stages,
    )  # fmt: skip
    return out


def make_tile_descriptor(gpu: Gpu, matrix: Tensor, *tile_shape: int) -> Tensor | TensorDescriptor:
    """Return a TMA descriptor for `load_tile` and `store_tile` if possible, or else the matrix."""
    is_aligned = matrix.stride(0) * matrix.itemsize % 16 == 0
    use_tma = gpu.capability == HOPPER and is_aligned and matrix.dtype != torch.float32
    return TensorDescriptor.from_tensor(matrix, list(tile_shape)) if use_tma else matrix


def _quantize_to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the activations in fp8, and a scale for each row."""
    values = torch.empty_like(x, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(len(x), dtype=torch.float32)
    block_k = triton.next_power_of_2(x.shape[1])
    _quantize_fp8_kernel[(len(x),)](
        x, values, scales, K=x.shape[1], BLOCK_K=block_k, MAX_VALUE=FP8_MAX,
        num_warps=4 if block_k <= 4096 else 8,
    )  # fmt: skip
    return values, scales


@triton.jit
def _quantize_fp8_kernel(
    x_ptr: tl.tensor, out_ptr: tl.tensor, scales_ptr: tl.tensor,
    K: tl.constexpr, BLOCK_K: tl.constexpr, MAX_VALUE: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    offs_k = tl.arange(0, BLOCK_K)
    x = tl.load(x_ptr + row * K + offs_k, offs_k < K, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(x)), 1e-20) / MAX_VALUE
    tl.store(out_ptr + row * K + offs_k, (x / scale).to(tl.float8e4nv), offs_k < K)
    tl.store(scales_ptr + row, scale)


@triton.jit(do_not_specialize=["M"])
def _grouped_gemm_kernel(
    x_desc: tl.tensor, x_scales_ptr: tl.tensor, w_desc: tl.tensor, scales_ptr: tl.tensor,
    mins_ptr: tl.tensor, bias_ptr: tl.tensor, scale: tl.tensor, out_desc: tl.tensor,
    tile_experts_ptr: tl.tensor, num_tiles_ptr: tl.tensor, M: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, W_STRIDE: tl.constexpr, BITS: tl.constexpr,
    SWIGLU: tl.constexpr, DGRAD: tl.constexpr, PERSISTENT: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """`x` is `[M, K]`. Each matrix is stored as `[N, W_STRIDE]`, or with `DGRAD` as `[K, N]`."""
    NUM_PID_N: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    NUM_K_TILES: tl.constexpr = (K + BLOCK_K - 1) // BLOCK_K
    num_pid_m = tl.cdiv(M, BLOCK_M) if tile_experts_ptr is None else tl.load(num_tiles_ptr)
    # Unless it is persistent, a program has one tile, whose output reuses its loads' shared memory.
    OUTER_STAGES: tl.constexpr = None if PERSISTENT else 1
    start_pid, num_programs = tl.program_id(0), tl.num_programs(0)
    for tile_id in tl.range(
        start_pid, num_pid_m * NUM_PID_N, num_programs, num_stages=OUTER_STAGES, flatten=PERSISTENT
    ):
        first_pid_m = tile_id // (GROUP_SIZE_M * NUM_PID_N) * GROUP_SIZE_M
        pid_in_group = tl.cast(tile_id, tl.int32) % (GROUP_SIZE_M * NUM_PID_N)
        group_size_m = tl.minimum(num_pid_m - first_pid_m, GROUP_SIZE_M)
        start_m = (first_pid_m + pid_in_group % group_size_m) * BLOCK_M
        start_n = pid_in_group // group_size_m * BLOCK_N
        # The matrices are stacked along the rows, and this tile's starts at row `w_start`.
        if tile_experts_ptr is None:
            w_start = 0
        else:
            w_start = tl.load(tile_experts_ptr + start_m // BLOCK_M) * (K if DGRAD else N)
        w_row = w_start + start_n
        w_end = w_start + N
        offs_n = tl.minimum(start_n + tl.arange(0, BLOCK_N), N - 1)

        if BITS:
            # The weights are the left operand, which the tensor cores can take from registers.
            acc_t = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
            for k in range(NUM_K_TILES):
                w = load_quantized_tile(
                    w_desc, scales_ptr, mins_ptr, w_row, k, w_end, W_STRIDE, BITS, BLOCK_N, BLOCK_K
                )
                x = load_tile(x_desc, start_m, k, M, K, BLOCK_M, BLOCK_K)
                acc_t = _wait_for_dot(tl.dot(w, x.T, acc_t))
            acc = acc_t.T
        else:
            acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
            for k in range(NUM_K_TILES):
                if DGRAD:
                    k_row = w_start + k * BLOCK_K
                    pid_n = start_n // BLOCK_N
                    w = load_tile(w_desc, k_row, pid_n, w_start + K, N, BLOCK_K, BLOCK_N)
                else:
                    w = load_tile(w_desc, w_row, k, w_end, W_STRIDE, BLOCK_N, BLOCK_K).T
                x = load_tile(x_desc, start_m, k, M, K, BLOCK_M, BLOCK_K).to(w.dtype)
                # Three TF32 matmuls keep float32's precision. Other types ignore this option.
                acc = tl.dot(x, w, acc, input_precision="tf32x3")
            if scales_ptr is not None:
                offs_m = tl.minimum(start_m + tl.arange(0, BLOCK_M), M - 1)
                x_scales = tl.load(x_scales_ptr + offs_m)[:, None]
                acc *= x_scales * tl.load(scales_ptr + w_start + offs_n)[None, :]

        result = apply_epilogue(acc, bias_ptr, offs_n, scale, SWIGLU)
        store_tile(out_desc, result, start_m, start_n // (1 + SWIGLU), M, N // (1 + SWIGLU))


@triton.jit
def _wait_for_dot(acc: tl.tensor) -> tl.tensor:
    """Make Hopper finish an asynchronous dot before the next dequantisation reuses its registers.

    This works around triton-lang/triton#9433. Another warp group uses the tensor cores meanwhile.
    """
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [acc], tl.float32, True, 1)


@triton.jit
def load_tile(
    desc: tl.tensor, row: tl.tensor, col_tile: tl.tensor, num_rows: tl.tensor,
    NUM_COLS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Load a tile through a TMA descriptor or a pointer, with zeros outside the matrix."""
    col = col_tile * BLOCK_COLS
    if isinstance(desc, tl.tensor_descriptor):
        tile = desc.load([row, col])
    else:
        ptrs, mask = _tile_pointers(desc, row, col, num_rows, NUM_COLS, BLOCK_ROWS, BLOCK_COLS)
        tile = tl.load(ptrs, mask, 0.0)
    return tile


@triton.jit
def load_quantized_tile(
    w_desc: tl.tensor, scales_ptr: tl.tensor, mins_ptr: tl.tensor, row: tl.tensor, k: tl.tensor,
    num_rows: tl.tensor, W_STRIDE: tl.constexpr, BITS: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Load the `k`th tile along some rows of block-quantised weights, and dequantise it to bf16."""
    ROW_BLOCKS: tl.constexpr = W_STRIDE // BITS
    TILE_BLOCKS: tl.constexpr = BLOCK_K // BLOCK_SIZE
    words = load_tile(w_desc, row, k, num_rows, W_STRIDE, BLOCK_N, BLOCK_K * BITS // 32)
    scales = load_tile(scales_ptr, row, k, num_rows, ROW_BLOCKS, BLOCK_N, TILE_BLOCKS)
    mins = None
    if mins_ptr is not None:
        mins = load_tile(mins_ptr, row, k, num_rows, ROW_BLOCKS, BLOCK_N, TILE_BLOCKS)
    return dequantize_tile(words, scales, mins, BITS)


@triton.jit
def store_tile(
    desc: tl.tensor, tile: tl.tensor, row: tl.tensor, col: tl.tensor, num_rows: tl.tensor,
    NUM_COLS: tl.constexpr,
) -> None:  # fmt: skip
    """Store the part of a tile that lies inside the matrix."""
    if isinstance(desc, tl.tensor_descriptor):
        desc.store([row, col], tile.to(desc.dtype))
    else:
        ptrs, mask = _tile_pointers(
            desc, row, col, num_rows, NUM_COLS, tile.shape[0], tile.shape[1]
        )
        tl.store(ptrs, tile, mask)


@triton.jit
def _tile_pointers(
    base_ptr: tl.tensor, row: tl.tensor, col: tl.tensor, num_rows: tl.tensor,
    NUM_COLS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    offs_row = tl.arange(0, BLOCK_ROWS)[:, None]
    offs_col = tl.arange(0, BLOCK_COLS)[None, :]
    corner_ptr = base_ptr + tl.cast(row, tl.int64) * NUM_COLS + col
    ptrs = corner_ptr + (offs_row * NUM_COLS + offs_col)
    return ptrs, (row + offs_row < num_rows) & (col + offs_col < NUM_COLS)
