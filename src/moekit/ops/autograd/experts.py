"""The experts' forward and backward passes, for any back end.

Only the input and the pre-activation are kept between the passes. The gate scales the hidden
activations, not the output, so its gradient needs no output either.
"""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from moekit.ops.autograd.expert_groups import PaddedExpertGroups
from moekit.ops.interface import Weight
from moekit.ops.specs import ActivationSpec


class GroupedExpertOps(Protocol):
    """What a back end does with rows that are sorted by expert."""

    def grouped_matmul(
        self,
        groups: PaddedExpertGroups,
        rows: Tensor,
        stack: Weight,
        dgrad: bool = False,
        accumulate_into: Tensor | None = None,
    ) -> Tensor:
        """`rows @ matrix.T` with each row's matrix, or going `back`, `rows @ matrix`."""

    def grouped_wgrad(self, groups: PaddedExpertGroups, left: Tensor, right: Tensor) -> Tensor:
        """`left.T @ right` over each expert's rows. It is zero for an expert with none."""

    def combine(self, groups: PaddedExpertGroups, rows: Tensor) -> Tensor:
        """The sum of each token's rows, in the order of choice."""


class GatedActivation(Protocol):
    """The experts' activation, on the output `z` of the fused gate and up projection."""

    def activate(self, z: Tensor, gates: Tensor) -> Tensor:
        """Return the activation of `z`, with each row multiplied by its routing gate."""

    def activate_backward(
        self, z: Tensor, gates: Tensor, d_hidden: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the activation again, and the gradients of `z` and `gates`."""


class ReferenceActivation(NamedTuple):
    """Any activation in plain PyTorch, for when the backend has no kernel for it."""

    spec: ActivationSpec

    def activate(self, z: Tensor, gates: Tensor) -> Tensor:
        return (self.spec(*z.float().chunk(2, 1)) * gates[:, None]).to(z.dtype)

    def activate_backward(
        self, z: Tensor, gates: Tensor, d_hidden: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        hidden, (dz, d_gates) = torch.autograd.functional.vjp(self.activate, (z, gates), d_hidden)
        return hidden, dz, d_gates


class ExpertProjection(NamedTuple):
    """A stack of matrices, and an adapter's factors if it has one."""

    stack: Weight
    a: Tensor | None = None
    b: Tensor | None = None

    def forward(
        self, ops: GroupedExpertOps, groups: PaddedExpertGroups, rows: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """The outputs, and what lay between the factors."""
        out = ops.grouped_matmul(groups, rows, self.stack)
        if self.a is None:
            return out, None
        narrow = ops.grouped_matmul(groups, rows, self.a)
        return ops.grouped_matmul(groups, narrow, self.b, accumulate_into=out), narrow

    def dgrad(
        self, ops: GroupedExpertOps, groups: PaddedExpertGroups, d_out: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """The gradients of the inputs, and of what lay between the factors."""
        d_rows = ops.grouped_matmul(groups, d_out, self.stack, dgrad=True)
        if self.a is None:
            return d_rows, None
        d_narrow = ops.grouped_matmul(groups, d_out, self.b, dgrad=True)
        return ops.grouped_matmul(
            groups, d_narrow, self.a, dgrad=True, accumulate_into=d_rows
        ), d_narrow


class RoutedExpertsFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        ops: GroupedExpertOps,
        activation: GatedActivation,
        groups: PaddedExpertGroups,
        x: Tensor,
        gates: Tensor,
        *weights: Weight,
    ) -> Tensor:
        """`weights` are the fields of the gate and up `Projection`, and then the down one's."""
        first, last = ExpertProjection(*weights[:3]), ExpertProjection(*weights[3:])
        gates = groups.permute_gates(gates)
        z, first_narrow = first.forward(ops, groups, groups.permute(x))
        y, last_narrow = last.forward(ops, groups, activation.activate(z, gates))
        ctx.ops, ctx.activation, ctx.groups = ops, activation, groups
        ctx.packed = [None if isinstance(weight, Tensor) else weight for weight in weights]
        tensors = (weight if isinstance(weight, Tensor) else None for weight in weights)
        ctx.save_for_backward(x, gates, z, first_narrow, last_narrow, *tensors)
        return ops.combine(groups, y)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        ops, groups = ctx.ops, ctx.groups
        x, gates, z, first_narrow, last_narrow, *tensors = ctx.saved_tensors
        weights = [
            t if packed is None else packed for t, packed in zip(tensors, ctx.packed, strict=True)
        ]
        first, last = ExpertProjection(*weights[:3]), ExpertProjection(*weights[3:])

        dy = groups.permute(dy)
        d_hidden, d_last_narrow = last.dgrad(ops, groups, dy)
        hidden, dz, d_gates = ctx.activation.activate_backward(z, gates, d_hidden)
        d_rows, d_first_narrow = first.dgrad(ops, groups, dz)
        dx = ops.combine(groups, d_rows)
        del d_hidden, d_rows

        rows, wanted = groups.permute(x), ctx.needs_input_grad[5:]
        pairs = [(dz, rows), (d_first_narrow, rows), (dz, first_narrow)]
        pairs += [(dy, hidden), (d_last_narrow, hidden), (dy, last_narrow)]
        d_weights = [
            ops.grouped_wgrad(groups, *pair) if w else None
            for pair, w in zip(pairs, wanted, strict=True)
        ]
        return None, None, None, dx, groups.unpermute_gates(d_gates), *d_weights
