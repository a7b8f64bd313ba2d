"""The CPU's training back end."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moekit.ops.batch import Batch
from moekit.ops.cpu.buffers import ABSENT
from moekit.ops.cpu.panels import Panels
from moekit.ops.cpu.training import arguments as kernel
from moekit.ops.cpu.training.functions import AddNorm, Attend, Rotate
from moekit.ops.cpu.training.launch import array, launch, table
from moekit.ops.interface import AttentionSpec, Weight
from moekit.ops.training.groups import Groups
from moekit.ops.training.operations import Training

SHORT = 16
"""With a side up to this long, a product is quicker in one kernel than in oneDNN's many calls."""


def has_bf16() -> bool:
    """Whether this processor multiplies bf16 faster than float32."""
    return bool(torch.cpu._is_avx512_bf16_supported())


class CpuTraining(Training):
    is_synchronous = True
    logits_at_once = 2**24

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype, self.device = dtype, torch.device("cpu")

    def tile(self, rows_each: float) -> int:
        return kernel.GROUP_TILE

    def add_norm(
        self, stream: Tensor, branch: Tensor | None, branch_scale: float, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        total, normed = AddNorm.apply(stream, branch, weight, branch_scale, eps, self.dtype)
        return total, normed

    def rotate(self, heads: Tensor, rotations: Tensor, count: int) -> Tensor:
        turned: Tensor = Rotate.apply(heads, rotations, count, 1.0)
        return turned

    def attend(self, heads: Tensor, batch: Batch, spec: AttentionSpec) -> Tensor:
        if batch.cache is not None or int(batch.bounds[-1]) != len(heads):
            raise ValueError("training needs whole sequences, and no cache")
        out: Tensor = Attend.apply(heads, batch.bounds.contiguous(), spec)
        return out

    def multiply(
        self,
        groups: Groups,
        rows: Tensor,
        stack: Weight,
        back: bool = False,
        onto: Tensor | None = None,
    ) -> Tensor:
        out = rows.new_empty(len(rows), stack.shape[1 + back]) if onto is None else onto
        if isinstance(stack, Tensor) and onto is None and out.shape[1] <= SHORT:
            _short_product(kernel.Narrow, groups, rows, out, stack.mT if back else stack)
            return out
        if isinstance(stack, Tensor) and onto is not None and rows.shape[1] <= SHORT:
            _short_product(kernel.Widen, groups, out, rows, stack if back else stack.mT)
            return out
        pairs = zip(rows.split(groups.sizes), out.split(groups.sizes), strict=True)
        for expert, (x, y) in enumerate(pairs):
            if groups.sizes[expert]:
                matrix = stack[expert].to(rows.dtype)
                y.addmm_(x, matrix if back else matrix.T, beta=onto is not None)
        return out

    def outer(self, groups: Groups, left: Tensor, right: Tensor) -> Tensor:
        if left.shape[1] <= SHORT:
            out = torch.empty(len(groups.ends), left.shape[1], right.shape[1], dtype=torch.float32)
            return _short_product(kernel.Outer, groups, right, left, out)
        if right.shape[1] <= SHORT:
            return self.outer(groups, right, left).mT
        out = left.new_empty(len(groups.sizes), left.shape[1], right.shape[1])
        for a, b, product in zip(
            left.split(groups.sizes), right.split(groups.sizes), out, strict=True
        ):
            torch.mm(a.T, b, out=product)
        return out

    def combine(self, groups: Groups, rows: Tensor) -> Tensor:
        tokens, chosen = groups.places.shape
        out = rows.new_empty(tokens, rows.shape[1])
        launch(kernel.Sum(table(rows), groups.places.numpy(), chosen, table(out)), tokens)
        return out

    def activate(self, z: Tensor, gates: Tensor) -> Tensor:
        hidden, absent = z.new_empty(len(z), z.shape[1] // 2), table(None)
        halves = table(z, hidden.shape[1])
        launch(
            kernel.Activate(halves, gates.numpy(), table(hidden), absent, absent, ABSENT), len(z)
        )
        return hidden

    def activate_back(
        self, z: Tensor, gates: Tensor, d_hidden: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        hidden, dz, d_gates = map(torch.empty_like, (d_hidden, z, gates))
        halves = partial(table, width=hidden.shape[1])
        gradients = table(d_hidden), halves(dz), d_gates.numpy()
        launch(kernel.Activate(halves(z), gates.numpy(), table(hidden), *gradients), len(z))
        return hidden, dz, d_gates

    def cross_entropy(
        self, logits: Tensor, targets: Tensor, weights: Tensor, scale: float
    ) -> tuple[Tensor, Tensor]:
        if not 0 <= targets.min() <= targets.max() < logits.shape[1]:
            raise IndexError("a target is outside the vocabulary")
        losses = torch.empty(len(logits), dtype=torch.float32)
        given = table(logits), targets.contiguous().numpy(), weights.contiguous().numpy(), scale
        launch(kernel.CrossEntropy(*given, losses.numpy()), len(logits))
        return losses, logits


def _short_product(
    kind: Any, groups: Groups, wide: Tensor, short: Tensor, factors: Tensor
) -> Tensor:
    """Returns the factors, `[experts, short width, wide width]`, as the kernel left them."""
    _, rank, size = factors.shape
    factors = factors.detach().to(torch.float32, memory_format=torch.contiguous_format)
    if rank % kernel.TILE_ROWS or size % kernel.TILE_COLUMNS:
        factors = F.pad(factors, (0, -size % kernel.TILE_COLUMNS, 0, -rank % kernel.TILE_ROWS))
    factors = factors.contiguous()
    operands = kernel.Operands(table(wide), table(short), array(factors), *factors.shape[1:])
    tasks = groups.ends if kind is kernel.Outer else groups.owners.long()
    scratch = kernel.GROUP_TILE * (kernel.TILE_COLUMNS + operands.size)
    launch(kind(operands, tasks.numpy()), len(tasks), scratch)
    return factors[:, :rank, :size]


class Expanding:
    """Packed stacks, one above the other, that give an expert's matrix as floats when asked."""

    def __init__(self, stacks: Sequence[Panels], dtype: torch.dtype) -> None:
        experts, self._outputs, inputs = stacks[0].shape
        self.shape = experts, len(stacks) * self._outputs, inputs
        self._stacks, self._dtype = [stack.for_kernels() for stack in stacks], dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, expert: int) -> Tensor:
        out = torch.empty(self.shape[2], self.shape[1], dtype=self._dtype)
        for index, stack in enumerate(self._stacks):
            first = index * self._outputs
            launch(
                kernel.Expand(stack, expert, self._outputs, len(out), table(out), first),
                stack.blocks,
            )
        return out.T
