"""The experts' forward and backward passes, for any back end.

Only the input and the pre-activation are kept between the passes. The gate scales the hidden
activations, not the output, so its gradient needs no output either.
"""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from moekit.ops.interface import Weight
from moekit.ops.training.groups import Groups


class Products(Protocol):
    """What a back end does with rows that are sorted by expert."""

    def multiply(
        self,
        groups: Groups,
        rows: Tensor,
        stack: Weight,
        back: bool = False,
        onto: Tensor | None = None,
    ) -> Tensor:
        """`rows @ matrix.T` with each row's matrix, or going `back`, `rows @ matrix`."""

    def outer(self, groups: Groups, left: Tensor, right: Tensor) -> Tensor:
        """`left.T @ right` over each expert's rows. It is zero for an expert with none."""

    def combine(self, groups: Groups, rows: Tensor) -> Tensor:
        """The sum of each token's rows, in the order of choice."""

    def activate(self, z: Tensor, gates: Tensor) -> Tensor:
        """`gates * silu(z's first half) * its second half`."""

    def activate_back(
        self, z: Tensor, gates: Tensor, d_hidden: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The activation again, and the gradients of `z` and `gates`."""


class Projection(NamedTuple):
    """A stack of matrices, and an adapter's factors if it has one."""

    stack: Weight
    a: Tensor | None = None
    b: Tensor | None = None

    def forward(self, ops: Products, groups: Groups, rows: Tensor) -> tuple[Tensor, Tensor | None]:
        """The outputs, and what lay between the factors."""
        out = ops.multiply(groups, rows, self.stack)
        if self.a is None:
            return out, None
        narrow = ops.multiply(groups, rows, self.a)
        return ops.multiply(groups, narrow, self.b, onto=out), narrow

    def back(self, ops: Products, groups: Groups, d_out: Tensor) -> tuple[Tensor, Tensor | None]:
        """The gradients of the inputs, and of what lay between the factors."""
        d_rows = ops.multiply(groups, d_out, self.stack, back=True)
        if self.a is None:
            return d_rows, None
        d_narrow = ops.multiply(groups, d_out, self.b, back=True)
        return ops.multiply(groups, d_narrow, self.a, back=True, onto=d_rows), d_narrow


class RoutedExperts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, ops: Products, groups: Groups, x: Tensor, gates: Tensor, *weights: Weight
    ) -> Tensor:
        """`weights` are the fields of the gate and up `Projection`, and then the down one's."""
        first, last = Projection(*weights[:3]), Projection(*weights[3:])
        gates = groups.by_row(gates)
        z, first_narrow = first.forward(ops, groups, groups.spread(x))
        y, last_narrow = last.forward(ops, groups, ops.activate(z, gates))
        ctx.ops, ctx.groups = ops, groups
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
        first, last = Projection(*weights[:3]), Projection(*weights[3:])

        dy = groups.spread(dy)
        d_hidden, d_last_narrow = last.back(ops, groups, dy)
        hidden, dz, d_gates = ops.activate_back(z, gates, d_hidden)
        d_rows, d_first_narrow = first.back(ops, groups, dz)
        dx = ops.combine(groups, d_rows)
        del d_hidden, d_rows

        rows, wanted = groups.spread(x), ctx.needs_input_grad[4:]
        pairs = [(dz, rows), (d_first_narrow, rows), (dz, first_narrow)]
        pairs += [(dy, hidden), (d_last_narrow, hidden), (dy, last_narrow)]
        d_weights = [
            ops.outer(groups, *pair) if w else None for pair, w in zip(pairs, wanted, strict=True)
        ]
        return None, None, dx, groups.by_choice(d_gates), *d_weights
