"""The kernels that autograd calls by themselves, each with its backward pass."""

from typing import Any

import torch
from torch import Tensor

from moekit.backends.cpu.layout import pad_to_panel
from moekit.backends.cpu.train import kernel_args as kernel
from moekit.backends.cpu.train.launch import as_matrix, launch
from moekit.ops.specs import AttentionSpec


class AddRmsNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        stream: Tensor,
        branch: Tensor | None,
        weight: Tensor,
        branch_scale: float,
        eps: float,
        dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor]:
        total, normed = stream.new_empty(stream.shape), stream.new_empty(stream.shape, dtype=dtype)
        inverses = torch.empty(len(stream), dtype=torch.float32)
        given = as_matrix(stream), as_matrix(branch), branch_scale, as_matrix(weight), eps
        launch(
            kernel.RmsNormForwardArgs(
                *given, as_matrix(total), as_matrix(normed), inverses.numpy()
            ),
            len(stream),
        )
        ctx.save_for_backward(total, inverses, weight)
        ctx.branch_scale = branch_scale
        return total, normed

    @staticmethod
    def backward(ctx: Any, d_total: Tensor, d_normed: Tensor) -> tuple[Tensor | None, ...]:
        total, inverses, weight = ctx.saved_tensors
        tasks, d_stream = -(-len(total) // kernel.NORM_ROWS), torch.empty_like(total)
        d_branch = d_normed.new_empty(total.shape) if ctx.needs_input_grad[1] else None
        shares = torch.zeros(tasks, len(weight)) if ctx.needs_input_grad[2] else None
        given = len(total), as_matrix(total), inverses.numpy(), as_matrix(weight), ctx.branch_scale
        gradients = map(as_matrix, (d_total, d_normed, d_stream, d_branch, shares))
        launch(kernel.RmsNormBackwardArgs(*given, *gradients), tasks)
        return d_stream, d_branch, None if shares is None else shares.sum(0), None, None, None


class VarlenAttentionFunction(torch.autograd.Function):
    """Only the heads are kept. The backward pass scores them again."""

    @staticmethod
    def forward(ctx: Any, heads: Tensor, bounds: Tensor, spec: AttentionSpec) -> Tensor:
        ctx.save_for_backward(heads)
        ctx.bounds, ctx.spec = bounds, spec
        out = heads.new_empty(len(heads), spec.num_heads * spec.head_dim)
        VarlenAttentionFunction.launch(ctx, heads, out, None)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        (heads,) = ctx.saved_tensors
        d_heads = heads.new_empty(heads.shape)
        VarlenAttentionFunction.launch(ctx, heads, d_out, d_heads)
        return d_heads, None, None

    @staticmethod
    def launch(ctx: Any, heads: Tensor, out: Tensor, d_heads: Tensor | None) -> None:
        spec, longest = ctx.spec, int(ctx.bounds.diff().max())
        size, window = pad_to_panel(spec.head_dim), spec.sliding_window or longest
        arguments = kernel.VarlenAttentionArgs(
            as_matrix(heads), ctx.bounds.numpy(), spec.num_heads, spec.num_kv_heads, size, window, spec.scale,
            as_matrix(out, spec.head_dim), as_matrix(d_heads),
        )  # fmt: skip
        tasks = (len(ctx.bounds) - 1) * spec.num_kv_heads
        launch(arguments, tasks, kernel.attention_scratch_floats(longest, size))


class RopeFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, rotations: Tensor, count: int, direction: float) -> Tensor:
        ctx.undo, out = (rotations, count, -direction), heads.new_empty(heads.shape)
        halves, angles, turned = (
            as_matrix(t, heads.shape[2] // 2) for t in (heads, rotations, out)
        )
        launch(
            kernel.RopeArgs(halves, heads.shape[1], count, angles, direction, turned), len(heads)
        )
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        return RopeFunction.apply(d_out, *ctx.undo), None, None, None
