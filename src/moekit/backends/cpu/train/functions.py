"""The autograd functions for the CPU's RMSNorm, attention and RoPE kernels."""

from typing import Any

import torch
from torch import Tensor

from moekit.backends.cpu.layout import pad_to_panel
from moekit.backends.cpu.train import kernel_args as kernel
from moekit.backends.cpu.train.launch import as_matrix, launch
from moekit.ops.specs import AttentionSpec


class AddRmsNormFunction(torch.autograd.Function):
    """Adds to the residual stream and applies RMSNorm, whose output is in `dtype`."""

    @staticmethod
    def forward(
        ctx: Any,
        residual: Tensor,
        hidden: Tensor | None,
        weight: Tensor,
        residual_scale: float,
        eps: float,
        dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor]:
        residual_out = residual.new_empty(residual.shape)
        normed = residual.new_empty(residual.shape, dtype=dtype)
        inv_rms = torch.empty(len(residual), dtype=torch.float32)
        args = kernel.RmsNormForwardArgs(
            residual=as_matrix(residual),
            hidden=as_matrix(hidden),
            residual_scale=residual_scale,
            weight=as_matrix(weight),
            eps=eps,
            residual_out=as_matrix(residual_out),
            normed=as_matrix(normed),
            inv_rms=inv_rms.numpy(),
        )
        launch(args, len(residual))
        ctx.save_for_backward(residual_out, inv_rms, weight)
        ctx.residual_scale = residual_scale
        return residual_out, normed

    @staticmethod
    def backward(ctx: Any, d_residual_out: Tensor, d_normed: Tensor) -> tuple[Tensor | None, ...]:
        residual_out, inv_rms, weight = ctx.saved_tensors
        _, needs_d_hidden, needs_d_weight, *_ = ctx.needs_input_grad
        num_tasks = -(-len(residual_out) // kernel.NORM_ROWS)
        d_residual = torch.empty_like(residual_out)
        d_hidden = d_normed.new_empty(residual_out.shape) if needs_d_hidden else None
        d_weight_by_task = torch.zeros(num_tasks, len(weight)) if needs_d_weight else None
        args = kernel.RmsNormBackwardArgs(
            num_rows=len(residual_out),
            residual_out=as_matrix(residual_out),
            inv_rms=inv_rms.numpy(),
            weight=as_matrix(weight),
            residual_scale=ctx.residual_scale,
            d_residual_out=as_matrix(d_residual_out),
            d_normed=as_matrix(d_normed),
            d_residual=as_matrix(d_residual),
            d_hidden=as_matrix(d_hidden),
            d_weight=as_matrix(d_weight_by_task),
        )
        launch(args, num_tasks)
        d_weight = None if d_weight_by_task is None else d_weight_by_task.sum(0)
        return d_residual, d_hidden, d_weight, None, None, None


class VarlenAttentionFunction(torch.autograd.Function):
    """Causal attention that saves only its input, and recomputes scores in the backward pass."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, cu_seqlens: Tensor, spec: AttentionSpec) -> Tensor:
        ctx.save_for_backward(qkv)
        ctx.cu_seqlens = cu_seqlens
        ctx.spec = spec
        out = qkv.new_empty(len(qkv), spec.num_heads * spec.head_dim)
        _launch_attention(qkv, cu_seqlens, spec, out, d_qkv=None)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        (qkv,) = ctx.saved_tensors
        d_qkv = qkv.new_empty(qkv.shape)
        _launch_attention(qkv, ctx.cu_seqlens, ctx.spec, d_out, d_qkv)
        return d_qkv, None, None


def _launch_attention(
    qkv: Tensor, cu_seqlens: Tensor, spec: AttentionSpec, out: Tensor, d_qkv: Tensor | None
) -> None:
    max_seqlen = int(cu_seqlens.diff().max())
    args = kernel.VarlenAttentionArgs(
        qkv=as_matrix(qkv),
        cu_seqlens=cu_seqlens.numpy(),
        num_heads=spec.num_heads,
        num_kv_heads=spec.num_kv_heads,
        padded_dim=pad_to_panel(spec.head_dim),
        sliding_window=spec.sliding_window or max_seqlen,
        scale=spec.scale,
        out=as_matrix(out, spec.head_dim),
        d_qkv=as_matrix(d_qkv),
    )
    num_tasks = (len(cu_seqlens) - 1) * spec.num_kv_heads
    launch(args, num_tasks, kernel.attention_scratch_floats(max_seqlen, args.padded_dim))


class RopeFunction(torch.autograd.Function):
    """Applies RoPE to each token's first `num_rotated` heads. The backward pass rotates back."""

    @staticmethod
    def forward(
        ctx: Any, heads: Tensor, cos_sin: Tensor, num_rotated: int, direction: float
    ) -> Tensor:
        ctx.backward_args = cos_sin, num_rotated, -direction
        num_tokens, num_heads, head_dim = heads.shape
        out = heads.new_empty(heads.shape)
        args = kernel.RopeArgs(
            halves=as_matrix(heads, head_dim // 2),
            num_heads=num_heads,
            num_rotated=num_rotated,
            cos_sin=as_matrix(cos_sin, head_dim // 2),
            direction=direction,
            out=as_matrix(out, head_dim // 2),
        )
        launch(args, num_tokens)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        return RopeFunction.apply(d_out, *ctx.backward_args), None, None, None
