"""The embedding look-up, and the fused residual add and RMSNorm. The residual is float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moekit.backends.cuda.kernels.dequantize import BLOCK_SIZE, load_int8_codes
from moekit.backends.cuda.weights import CudaWeight


def embed(ids: Tensor, table: CudaWeight, scale: float) -> Tensor:
    """Look up float or 8-bit rows. An id outside the vocabulary, as padding may be, gives zeros."""
    vocab_size, hidden_size = table.shape
    out = ids.new_empty(len(ids), hidden_size, dtype=torch.float32)
    _embed_kernel[(len(ids),)](
        ids, table.values, table.scales, scale, out,
        VOCAB_SIZE=vocab_size, HIDDEN_SIZE=hidden_size, W_STRIDE=table.values.shape[1],
        BLOCK_D=triton.next_power_of_2(hidden_size),
    )  # fmt: skip
    return out


def add_rms_norm(
    residual: Tensor,
    hidden: Tensor | None,
    residual_scale: float,
    weight: Tensor,
    eps: float,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """Return the residual with `residual_scale * hidden` added, and its RMSNorm in `dtype`."""
    new_residual = residual if hidden is None else torch.empty_like(residual)
    normed = torch.empty_like(residual, dtype=dtype)
    block_d = triton.next_power_of_2(len(weight))
    _add_rms_norm_kernel[(len(residual),)](
        residual, hidden, residual_scale, weight, eps, new_residual, normed,
        HIDDEN_SIZE=len(weight), BLOCK_D=block_d, num_warps=4 if block_d <= 2048 else 8,
    )  # fmt: skip
    return new_residual, normed


@triton.jit
def _embed_kernel(
    ids_ptr: tl.tensor, w_ptr: tl.tensor, scales_ptr: tl.tensor, scale: tl.tensor,
    out_ptr: tl.tensor, VOCAB_SIZE: tl.constexpr, HIDDEN_SIZE: tl.constexpr,
    W_STRIDE: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    offs_d = tl.arange(0, BLOCK_D)
    token_id = tl.load(ids_ptr + row)
    mask = (offs_d < HIDDEN_SIZE) & (token_id >= 0) & (token_id < VOCAB_SIZE)
    if scales_ptr is None:
        x = tl.load(w_ptr + token_id * W_STRIDE + offs_d, mask, 0.0).to(tl.float32)
    else:
        ROW_BLOCKS: tl.constexpr = W_STRIDE * 4 // BLOCK_SIZE
        x = load_int8_codes(w_ptr + token_id * W_STRIDE, offs_d, mask).to(tl.float32)
        x *= tl.load(scales_ptr + token_id * ROW_BLOCKS + offs_d // BLOCK_SIZE, mask, 0.0)
    tl.store(out_ptr + row * HIDDEN_SIZE + offs_d, x * scale, offs_d < HIDDEN_SIZE)


@triton.jit
def _add_rms_norm_kernel(
    residual_ptr: tl.tensor, hidden_ptr: tl.tensor, residual_scale: tl.tensor,
    weight_ptr: tl.tensor, eps: tl.tensor, new_residual_ptr: tl.tensor, normed_ptr: tl.tensor,
    HIDDEN_SIZE: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    offs_d = tl.arange(0, BLOCK_D)
    offs = tl.program_id(0).to(tl.int64) * HIDDEN_SIZE + offs_d
    mask = offs_d < HIDDEN_SIZE
    x = tl.load(residual_ptr + offs, mask, 0.0)
    weight = tl.load(weight_ptr + offs_d, mask)
    if hidden_ptr is not None:
        x += tl.load(hidden_ptr + offs, mask, 0.0).to(tl.float32) * residual_scale
        tl.store(new_residual_ptr + offs, x, mask)
    tl.store(normed_ptr + offs, x * tl.rsqrt(tl.sum(x * x) / HIDDEN_SIZE + eps) * weight, mask)
