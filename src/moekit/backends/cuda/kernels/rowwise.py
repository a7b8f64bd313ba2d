"""The operations that take one row at a time. The residual stream is float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moekit.backends.cuda.kernels.dequantize import BLOCK_SIZE, load_int8_codes
from moekit.backends.cuda.weights import CudaWeight


def embed(ids: Tensor, table: CudaWeight, scale: float) -> Tensor:
    """An id outside the vocabulary, as padding may have, gives zeros."""
    vocabulary, width = table.shape
    out = ids.new_empty(len(ids), width, dtype=torch.float32)
    _embed[(len(ids),)](
        ids, table.values, table.scales, scale, out,
        vocabulary, width, table.values.shape[1], triton.next_power_of_2(width),
    )  # fmt: skip
    return out


def add_norm(
    stream: Tensor,
    branch: Tensor | None,
    branch_scale: float,
    weight: Tensor,
    eps: float,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    total = stream if branch is None else torch.empty_like(stream)
    normed, span = torch.empty_like(stream, dtype=dtype), triton.next_power_of_2(len(weight))
    _add_norm[(len(stream),)](
        stream, branch, branch_scale, weight, eps, total, normed, len(weight), span,
        num_warps=4 if span <= 2048 else 8,
    )  # fmt: skip
    return total, normed


@triton.jit
def _embed(
    ids: tl.tensor, table: tl.tensor, scales: tl.tensor, scale: tl.tensor, out: tl.tensor,
    VOCABULARY: tl.constexpr, WIDTH: tl.constexpr, STORED: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, SPAN)
    token = tl.load(ids + row)
    inside = (columns < WIDTH) & (token >= 0) & (token < VOCABULARY)
    if scales is None:
        values = tl.load(table + token * STORED + columns, inside, 0.0).to(tl.float32)
    else:
        values = load_int8_codes(table + token * STORED, columns, inside).to(tl.float32)
        values *= tl.load(
            scales + token * (STORED * 4 // BLOCK_SIZE) + columns // BLOCK_SIZE, inside, 0.0
        )
    tl.store(out + row * WIDTH + columns, values * scale, columns < WIDTH)


@triton.jit
def _add_norm(
    stream: tl.tensor, branch: tl.tensor, branch_scale: tl.tensor, weight: tl.tensor,
    eps: tl.tensor, total: tl.tensor, normed: tl.tensor, WIDTH: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, SPAN)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    x, gain = tl.load(stream + at, inside, 0.0), tl.load(weight + columns, inside)
    if branch is not None:
        x += tl.load(branch + at, inside, 0.0).to(tl.float32) * branch_scale
        tl.store(total + at, x, inside)
    tl.store(normed + at, x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * gain, inside)
