"""The model's operations for training on a CPU, with their backward passes."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moekit.backends.cpu.buffers import NULL_PTR
from moekit.backends.cpu.train import kernel_args as kernel
from moekit.backends.cpu.train.functions import (
    AddRmsNormFunction,
    RopeFunction,
    VarlenAttentionFunction,
)
from moekit.backends.cpu.train.launch import NULL_MATRIX, as_matrix, as_numpy, launch
from moekit.backends.cpu.weights import PackedWeight
from moekit.ops.autograd.base import TrainingOps
from moekit.ops.autograd.expert_groups import PaddedExpertGroups
from moekit.ops.batch import Batch
from moekit.ops.interface import Weight
from moekit.ops.specs import AttentionSpec

MAX_LOW_RANK = 16
"""If a dimension is at most this, one grouped kernel is faster than a oneDNN call per expert."""


def has_fast_bf16() -> bool:
    """Return whether this processor multiplies bf16 faster than float32."""
    return bool(torch.cpu._is_avx512_bf16_supported())


class CpuTrainingOps(TrainingOps):
    """Implements `TrainingOps` with oneDNN's matmuls, through torch, and the Numba kernels."""

    is_synchronous = True
    max_logits_per_chunk = 2**24

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.device = torch.device("cpu")

    def get_tile_rows(self, rows_per_expert: float) -> int:
        return kernel.GROUP_TILE_ROWS

    def add_rms_norm(
        self,
        residual: Tensor,
        hidden: Tensor | None,
        residual_scale: float,
        weight: Tensor,
        eps: float,
    ) -> tuple[Tensor, Tensor]:
        residual, normed = AddRmsNormFunction.apply(
            residual, hidden, weight, residual_scale, eps, self.dtype
        )
        return residual, normed

    def apply_rope(self, heads: Tensor, cos_sin: Tensor, num_rotated: int) -> Tensor:
        rotated: Tensor = RopeFunction.apply(heads, cos_sin, num_rotated, 1.0)
        return rotated

    def attend(self, heads: Tensor, batch: Batch, spec: AttentionSpec) -> Tensor:
        if batch.kv_cache is not None or int(batch.cu_seqlens[-1]) != len(heads):
            raise ValueError("training needs whole sequences, and no cache")
        out: Tensor = VarlenAttentionFunction.apply(heads, batch.cu_seqlens.contiguous(), spec)
        return out

    def grouped_matmul(
        self,
        groups: PaddedExpertGroups,
        rows: Tensor,
        stack: Weight,
        dgrad: bool = False,
        accumulate_into: Tensor | None = None,
    ) -> Tensor:
        accumulate = accumulate_into is not None
        if accumulate_into is None:
            out = rows.new_empty(len(rows), stack.shape[2] if dgrad else stack.shape[1])
        else:
            out = accumulate_into
        if isinstance(stack, Tensor) and not accumulate and out.shape[1] <= MAX_LOW_RANK:
            weights = stack.mT if dgrad else stack
            _launch_low_rank(kernel.GroupedShrinkArgs, groups, rows, out, weights)
            return out
        if isinstance(stack, Tensor) and accumulate and rows.shape[1] <= MAX_LOW_RANK:
            weights = stack if dgrad else stack.mT
            _launch_low_rank(kernel.GroupedExpandArgs, groups, out, rows, weights)
            return out
        sizes = groups.rows_per_expert
        for expert, (x, y) in enumerate(zip(rows.split(sizes), out.split(sizes), strict=True)):
            if sizes[expert]:
                matrix = stack[expert].to(rows.dtype)
                y.addmm_(x, matrix if dgrad else matrix.T, beta=accumulate)
        return out

    def grouped_wgrad(self, groups: PaddedExpertGroups, left: Tensor, right: Tensor) -> Tensor:
        shape = len(groups.expert_ends), left.shape[1], right.shape[1]
        if left.shape[1] <= MAX_LOW_RANK:
            out = torch.empty(shape, dtype=torch.float32)
            return _launch_low_rank(kernel.GroupedWgradArgs, groups, right, left, out)
        if right.shape[1] <= MAX_LOW_RANK:
            return self.grouped_wgrad(groups, right, left).mT
        out = left.new_empty(shape)
        sizes = groups.rows_per_expert
        for a, b, grad in zip(left.split(sizes), right.split(sizes), out, strict=True):
            torch.mm(a.T, b, out=grad)
        return out

    def combine(self, groups: PaddedExpertGroups, rows: Tensor) -> Tensor:
        num_tokens, top_k = groups.choice_rows.shape
        out = rows.new_empty(num_tokens, rows.shape[1])
        args = kernel.DenseCombineArgs(
            expert_outputs=as_matrix(rows),
            sorted_rows=groups.choice_rows.numpy(),
            top_k=top_k,
            out=as_matrix(out),
        )
        launch(args, num_tokens)
        return out

    def activate(self, gate_up_out: Tensor, gates: Tensor) -> Tensor:
        intermediate_size = gate_up_out.shape[1] // 2
        hidden = gate_up_out.new_empty(len(gate_up_out), intermediate_size)
        args = kernel.DenseSwiGLUArgs(
            gate_up=as_matrix(gate_up_out, intermediate_size),
            gates=gates.numpy(),
            hidden=as_matrix(hidden),
            d_hidden=NULL_MATRIX,
            d_gate_up=NULL_MATRIX,
            d_gates=NULL_PTR,
        )
        launch(args, len(gate_up_out))
        return hidden

    def activate_backward(
        self, gate_up_out: Tensor, gates: Tensor, d_hidden: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        intermediate_size = d_hidden.shape[1]
        hidden = torch.empty_like(d_hidden)
        d_gate_up = torch.empty_like(gate_up_out)
        d_gates = torch.empty_like(gates)
        args = kernel.DenseSwiGLUArgs(
            gate_up=as_matrix(gate_up_out, intermediate_size),
            gates=gates.numpy(),
            hidden=as_matrix(hidden),
            d_hidden=as_matrix(d_hidden),
            d_gate_up=as_matrix(d_gate_up, intermediate_size),
            d_gates=d_gates.numpy(),
        )
        launch(args, len(gate_up_out))
        return hidden, d_gate_up, d_gates

    def cross_entropy(
        self, logits: Tensor, targets: Tensor, weights: Tensor, scale: float
    ) -> tuple[Tensor, Tensor]:
        if not 0 <= targets.min() <= targets.max() < logits.shape[1]:
            raise IndexError("a target is outside the vocabulary")
        losses = torch.empty(len(logits), dtype=torch.float32)
        args = kernel.CrossEntropyArgs(
            logits=as_matrix(logits),
            targets=targets.contiguous().numpy(),
            weights=weights.contiguous().numpy(),
            scale=scale,
            losses=losses.numpy(),
        )
        launch(args, len(logits))
        return losses, logits


def _launch_low_rank(
    args_type: Any, groups: PaddedExpertGroups, wide: Tensor, low_rank: Tensor, weights: Tensor
) -> Tensor:
    """Run one of the kernels in `lora.py`, on `weights` of `[num_experts, lora_rank, features]`.

    Return the weights as the kernel left them, which is how wgrad gives its result.
    """
    _, lora_rank, width = weights.shape
    weights = weights.detach().to(torch.float32, memory_format=torch.contiguous_format)
    if lora_rank % kernel.TILE_ROWS or width % kernel.TILE_COLUMNS:
        padding = 0, -width % kernel.TILE_COLUMNS, 0, -lora_rank % kernel.TILE_ROWS
        weights = F.pad(weights, padding)
    weights = weights.contiguous()
    operands = kernel.LoraOperands(
        wide=as_matrix(wide),
        low_rank=as_matrix(low_rank),
        weights=as_numpy(weights),
        padded_rank=weights.shape[1],
        padded_width=weights.shape[2],
    )
    if args_type is kernel.GroupedWgradArgs:
        num_tasks = len(groups.expert_ends)
        args = args_type(operands=operands, expert_ends=groups.expert_ends.numpy())
    else:
        num_tasks = len(groups.tile_expert_ids)
        args = args_type(operands=operands, tile_expert_ids=groups.tile_expert_ids.long().numpy())
    launch(args, num_tasks, kernel.GROUP_TILE_ROWS * (kernel.TILE_COLUMNS + operands.padded_width))
    return weights[:, :lora_rank, :width]


class DequantizingStack:
    """A packed stack that dequantises an expert's matrix each time that it is indexed."""

    def __init__(self, weight: PackedWeight, dtype: torch.dtype) -> None:
        self.shape = weight.shape
        self._parts = [part.kernel_view() for part in weight.split()]
        self._dtype = dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, expert: int) -> Tensor:
        _, out_features, in_features = self.shape
        part_features = out_features // len(self._parts)
        out = torch.empty(in_features, out_features, dtype=self._dtype)
        for index, part in enumerate(self._parts):
            args = kernel.DequantizeArgs(
                weight=part,
                matrix=expert,
                out_features=part_features,
                in_features=in_features,
                out=as_matrix(out),
                first_column=index * part_features,
            )
            launch(args, part.num_blocks)
        return out.T
