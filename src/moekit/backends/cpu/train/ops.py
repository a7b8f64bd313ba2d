"""The CPU's training back end."""

from functools import partial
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
from moekit.backends.cpu.train.launch import as_matrix, as_numpy, launch
from moekit.backends.cpu.weights import PackedWeight
from moekit.ops.autograd.base import TrainingOps
from moekit.ops.autograd.expert_groups import PaddedExpertGroups
from moekit.ops.batch import Batch
from moekit.ops.interface import Weight
from moekit.ops.specs import AttentionSpec

SHORT = 16
"""With a side up to this long, a product is quicker in one kernel than in oneDNN's many calls."""


def has_fast_bf16() -> bool:
    """Whether this processor multiplies bf16 faster than float32."""
    return bool(torch.cpu._is_avx512_bf16_supported())


class CpuTrainingOps(TrainingOps):
    is_synchronous = True
    max_logits_per_chunk = 2**24

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype, self.device = dtype, torch.device("cpu")

    def get_tile_rows(self, rows_each: float) -> int:
        return kernel.GROUP_TILE_ROWS

    def add_rms_norm(
        self,
        residual: Tensor,
        hidden: Tensor | None,
        residual_scale: float,
        weight: Tensor,
        eps: float,
    ) -> tuple[Tensor, Tensor]:
        total, normed = AddRmsNormFunction.apply(
            residual, hidden, weight, residual_scale, eps, self.dtype
        )
        return total, normed

    def apply_rope(self, heads: Tensor, rotations: Tensor, count: int) -> Tensor:
        turned: Tensor = RopeFunction.apply(heads, rotations, count, 1.0)
        return turned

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
        out = (
            rows.new_empty(len(rows), stack.shape[1 + dgrad])
            if accumulate_into is None
            else accumulate_into
        )
        if isinstance(stack, Tensor) and accumulate_into is None and out.shape[1] <= SHORT:
            _short_product(
                kernel.GroupedShrinkArgs, groups, rows, out, stack.mT if dgrad else stack
            )
            return out
        if isinstance(stack, Tensor) and accumulate_into is not None and rows.shape[1] <= SHORT:
            _short_product(
                kernel.GroupedExpandArgs, groups, out, rows, stack if dgrad else stack.mT
            )
            return out
        pairs = zip(
            rows.split(groups.rows_per_expert), out.split(groups.rows_per_expert), strict=True
        )
        for expert, (x, y) in enumerate(pairs):
            if groups.rows_per_expert[expert]:
                matrix = stack[expert].to(rows.dtype)
                y.addmm_(x, matrix if dgrad else matrix.T, beta=accumulate_into is not None)
        return out

    def grouped_wgrad(self, groups: PaddedExpertGroups, left: Tensor, right: Tensor) -> Tensor:
        if left.shape[1] <= SHORT:
            out = torch.empty(
                len(groups.expert_ends), left.shape[1], right.shape[1], dtype=torch.float32
            )
            return _short_product(kernel.GroupedWgradArgs, groups, right, left, out)
        if right.shape[1] <= SHORT:
            return self.grouped_wgrad(groups, right, left).mT
        out = left.new_empty(len(groups.rows_per_expert), left.shape[1], right.shape[1])
        for a, b, product in zip(
            left.split(groups.rows_per_expert),
            right.split(groups.rows_per_expert),
            out,
            strict=True,
        ):
            torch.mm(a.T, b, out=product)
        return out

    def combine(self, groups: PaddedExpertGroups, rows: Tensor) -> Tensor:
        tokens, chosen = groups.choice_rows.shape
        out = rows.new_empty(tokens, rows.shape[1])
        launch(
            kernel.DenseCombineArgs(
                as_matrix(rows), groups.choice_rows.numpy(), chosen, as_matrix(out)
            ),
            tokens,
        )
        return out

    def activate(self, z: Tensor, gates: Tensor) -> Tensor:
        hidden, absent = z.new_empty(len(z), z.shape[1] // 2), as_matrix(None)
        halves = as_matrix(z, hidden.shape[1])
        launch(
            kernel.DenseSwiGLUArgs(
                halves, gates.numpy(), as_matrix(hidden), absent, absent, NULL_PTR
            ),
            len(z),
        )
        return hidden

    def activate_backward(
        self, z: Tensor, gates: Tensor, d_hidden: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        hidden, dz, d_gates = map(torch.empty_like, (d_hidden, z, gates))
        halves = partial(as_matrix, width=hidden.shape[1])
        gradients = as_matrix(d_hidden), halves(dz), d_gates.numpy()
        launch(
            kernel.DenseSwiGLUArgs(halves(z), gates.numpy(), as_matrix(hidden), *gradients), len(z)
        )
        return hidden, dz, d_gates

    def cross_entropy(
        self, logits: Tensor, targets: Tensor, weights: Tensor, scale: float
    ) -> tuple[Tensor, Tensor]:
        if not 0 <= targets.min() <= targets.max() < logits.shape[1]:
            raise IndexError("a target is outside the vocabulary")
        losses = torch.empty(len(logits), dtype=torch.float32)
        given = as_matrix(logits), targets.contiguous().numpy(), weights.contiguous().numpy(), scale
        launch(kernel.CrossEntropyArgs(*given, losses.numpy()), len(logits))
        return losses, logits


def _short_product(
    kind: Any, groups: PaddedExpertGroups, wide: Tensor, short: Tensor, factors: Tensor
) -> Tensor:
    """Returns the factors, `[experts, short width, wide width]`, as the kernel left them."""
    _, rank, size = factors.shape
    factors = factors.detach().to(torch.float32, memory_format=torch.contiguous_format)
    if rank % kernel.TILE_ROWS or size % kernel.TILE_COLUMNS:
        factors = F.pad(factors, (0, -size % kernel.TILE_COLUMNS, 0, -rank % kernel.TILE_ROWS))
    factors = factors.contiguous()
    operands = kernel.LoraOperands(
        as_matrix(wide), as_matrix(short), as_numpy(factors), *factors.shape[1:]
    )
    tasks = groups.expert_ends if kind is kernel.GroupedWgradArgs else groups.tile_expert_ids.long()
    scratch = kernel.GROUP_TILE_ROWS * (kernel.TILE_COLUMNS + operands.size)
    launch(kind(operands, tasks.numpy()), len(tasks), scratch)
    return factors[:, :rank, :size]


class DequantizingStack:
    """A packed stack that dequantises an expert's matrix each time that it is indexed."""

    def __init__(self, weight: PackedWeight, dtype: torch.dtype) -> None:
        stacks = weight.split()
        experts, self._outputs, inputs = stacks[0].shape
        self.shape = experts, len(stacks) * self._outputs, inputs
        self._stacks, self._dtype = [stack.kernel_view() for stack in stacks], dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, expert: int) -> Tensor:
        out = torch.empty(self.shape[2], self.shape[1], dtype=self._dtype)
        for index, stack in enumerate(self._stacks):
            first = index * self._outputs
            launch(
                kernel.DequantizeArgs(
                    stack, expert, self._outputs, len(out), as_matrix(out), first
                ),
                stack.blocks,
            )
        return out.T
