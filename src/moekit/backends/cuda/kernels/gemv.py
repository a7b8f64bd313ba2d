"""Products with a few rows: one vector for each choice of an expert, at the speed of memory."""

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

OUTPUTS = tl.constexpr(4)
"""Rows of the weights in one program."""

LOAD_BYTES = 16
ROUNDED_BLOCKS = 8


def grouped_gemv(
    x: Tensor,
    weight: CudaWeight,
    out_dtype: torch.dtype,
    selection: ExpertSelection | None = None,
    bias: Tensor | None = None,
    scale: float = 1.0,
) -> Tensor:
    """A row for each choice, unless it is skipped. `x` has a row for each token or choice."""
    vectors = len(x) if selection is None else selection.ids.numel()
    out = x.new_empty(vectors, weight.shape[-2], dtype=out_dtype)
    values, x_scales = weight.values, None
    if weight.bits:
        x, x_scales = _rounded(x, values.shape[1] // weight.bits, weight.bits)
    loads = triton.cdiv(values.shape[1] * values.itemsize, LOAD_BYTES)
    threads = min(max(triton.next_power_of_2(loads), 32), 128)
    ids, slots, experts = selection or (None, None, 1)
    _multiply[(vectors * triton.cdiv(weight.rows, OUTPUTS.value),)](
        x, x_scales, values, weight.scales, weight.mins, bias, scale, out, ids, slots, vectors,
        EXPERTS=experts, MATRICES=weight.num_matrices, SHARING=vectors // len(x), ROWS=weight.rows,
        WIDTH=values.shape[1], BITS=weight.bits, SWIGLU=weight.swiglu,
        DEPTH=threads * LOAD_BYTES // values.itemsize, num_warps=threads // 32,
    )  # fmt: skip
    return out


def _rounded(x: Tensor, blocks: int, bits: int) -> tuple[Tensor, Tensor]:
    """Int8 blocks, as words in the order of the weights' codes, and their scales."""
    padded = blocks * BLOCK_SIZE.value
    codes = x.new_empty(len(x), padded, dtype=torch.int8)
    scales = x.new_empty(len(x), blocks, dtype=torch.float32)
    grid = triton.cdiv(blocks, ROUNDED_BLOCKS), len(x)
    _round[grid](x, codes, scales, x.shape[1], padded, bits, ROUNDED_BLOCKS)
    return codes.view(torch.int32), scales


@triton.jit
def _round(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, BITS: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    row, blocks = tl.program_id(1), tl.program_id(0) * BLOCKS + tl.arange(0, BLOCKS)
    columns = blocks[:, None] * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)[None, :]
    sources = blocks[:, None] * BLOCK_SIZE + byte_to_column(BITS)[None, :]
    values = tl.load(x + row * WIDTH + sources, sources < WIDTH, 0.0).to(tl.float32)
    # The sum carries a NaN into the scale, which the maximum would drop.
    scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-30) / 127 + tl.sum(values * 0, 1)
    levels = tl.floor(values / scale[:, None] + 0.5)
    tl.store(codes + row * PADDED + columns, levels.to(tl.int8), columns < PADDED)
    tl.store(scales + row * (PADDED // BLOCK_SIZE) + blocks, scale, blocks < PADDED // BLOCK_SIZE)


@triton.jit(do_not_specialize=["vectors"])
def _multiply(
    x: tl.tensor, x_scales: tl.tensor, weights: tl.tensor, scales: tl.tensor, minima: tl.tensor,
    bias: tl.tensor, scale: tl.tensor, out: tl.tensor, ids: tl.tensor, slots: tl.tensor,
    vectors: tl.tensor, EXPERTS: tl.constexpr, MATRICES: tl.constexpr, SHARING: tl.constexpr,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, BITS: tl.constexpr, SWIGLU: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    # Vectors vary fastest, so two that chose one expert read it from memory once.
    vector, tile = tl.program_id(0) % vectors, tl.program_id(0) // vectors
    slot = tl.zeros((), tl.int64)
    if ids is not None:
        slot = lookup_slot(tl.load(ids + vector), slots, EXPERTS, MATRICES)
    if slot >= 0:
        outputs = tl.minimum(tile * OUTPUTS + tl.arange(0, OUTPUTS), ROWS - 1)
        rows, source = slot * ROWS + outputs, vector // SHARING
        if BITS:
            BLOCKS: tl.constexpr = WIDTH // BITS
            y = _dot_blocks(
                x + source * BLOCKS * (BLOCK_SIZE // 4), x_scales + source * BLOCKS, weights, scales,
                minima, slot * ROWS + tile * OUTPUTS, slot * ROWS + ROWS - 1, WIDTH, BITS, DEPTH,
            )  # fmt: skip
        else:
            y = _dot_floats(x + source * WIDTH, weights, rows, WIDTH, DEPTH)
            if scales is not None:
                y *= tl.load(scales + rows)
        result = apply_epilogue(y[None, :], bias, outputs, scale, SWIGLU)
        RESULTS: tl.constexpr = ROWS // (1 + SWIGLU)
        columns = tile * result.shape[1] + tl.arange(0, result.shape[1])[None, :]
        tl.store(out + vector * RESULTS + columns, result, columns < RESULTS)


@triton.jit
def _dot_floats(
    x: tl.tensor, weights: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tensor:
    sums = tl.zeros((rows.shape[0], DEPTH), tl.float32)
    for start in range(0, WIDTH, DEPTH):
        columns = start + tl.arange(0, DEPTH)[None, :]
        inside = columns < WIDTH
        w = tl.load(
            weights + rows[:, None] * WIDTH + columns, inside, 0.0, eviction_policy="evict_first"
        )
        sums += w.to(tl.float32) * tl.load(x + columns, inside, 0.0).to(tl.float32)
    return tl.sum(sums, 1)


@triton.jit
def _dot_blocks(
    x: tl.tensor, x_scales: tl.tensor, weights: tl.tensor, scales: tl.tensor, minima: tl.tensor,
    first: tl.tensor, last: tl.tensor, WORDS: tl.constexpr, BITS: tl.constexpr, DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Each thread takes one run of codes from each of four rows.

    The rows are loaded one by one. As an axis, Triton may deal them to other threads than `x`.
    """
    sums = tl.zeros((DEPTH // 4, 2, 2), tl.float32)
    for start in range(0, WORDS // 4, DEPTH // 4):
        runs = start + tl.arange(0, DEPTH // 4)
        a = _dot_runs(x, x_scales, weights, scales, minima, first, runs, WORDS, BITS)
        b = _dot_runs(x, x_scales, weights, scales, minima, min(first + 1, last), runs, WORDS, BITS)
        c = _dot_runs(x, x_scales, weights, scales, minima, min(first + 2, last), runs, WORDS, BITS)
        d = _dot_runs(x, x_scales, weights, scales, minima, min(first + 3, last), runs, WORDS, BITS)
        sums += tl.join(tl.join(a, c), tl.join(b, d))
    return tl.sum(sums, 0).reshape(4) / (1 if BITS == 8 else 16)


@triton.jit
def _dot_runs(
    x: tl.tensor, x_scales: tl.tensor, weights: tl.tensor, scales: tl.tensor, minima: tl.tensor,
    row: tl.tensor, runs: tl.tensor, WORDS: tl.constexpr, BITS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    HALVES: tl.constexpr = 8 // BITS  # of a block, in a run
    blocks, inside, at = runs * HALVES // 2, runs < WORDS // 4, 4 * runs[:, None]
    four, within = tl.arange(0, 4)[None, :], inside[:, None]
    w = tl.load(weights + row * WORDS + at + four, within, 0, eviction_policy="evict_first")
    dots, sums = tl.zeros_like(w), tl.zeros_like(w)
    for half in tl.static_range(HALVES):
        levels = tl.load(x + HALVES * at + 4 * half + four, within, 0)
        dots += dp4a(w if BITS == 8 else unpack_nibbles_x16(w, half), levels)
        if minima is not None:
            sums += dp4a(tl.full(w.shape, 0x10101010, tl.int32), levels)
    scale = tl.load(scales + row * (WORDS // BITS) + blocks, inside, 0.0).to(tl.float32)
    result = tl.sum(dots, 1).to(tl.float32) * scale
    if minima is not None:
        minimum = tl.load(minima + row * (WORDS // BITS) + blocks, inside, 0.0)
        result += tl.sum(sums, 1).to(tl.float32) * zero_code_value(scale, minimum)
    return result * tl.load(x_scales + blocks, inside, 0.0)
