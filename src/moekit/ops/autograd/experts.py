"""The experts' forward and backward passes as grouped matmuls, for any backend.

Of the large activations, only the input and the pre-activation are saved for the backward pass.
The routing gate scales the hidden activations rather than the output, so its gradient does not
need the output either.
"""

from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from moekit.ops.autograd.expert_groups import PaddedExpertGroups
from moekit.ops.interface import Weight
from moekit.ops.specs import ActivationSpec


class GroupedExpertOps(Protocol):
    """The operations that a backend provides on rows that are sorted by expert."""

    def grouped_matmul(
        self,
        groups: PaddedExpertGroups,
        rows: Tensor,
        stack: Weight,
        dgrad: bool = False,
        accumulate_into: Tensor | None = None,
    ) -> Tensor:
        """Return `rows @ matrix.T` with each row's own matrix, or `rows @ matrix` if `dgrad`."""

    def grouped_wgrad(self, groups: PaddedExpertGroups, left: Tensor, right: Tensor) -> Tensor:
        """Return `left.T @ right` over each expert's rows. It is zero for an expert with none."""

    def combine(self, groups: PaddedExpertGroups, rows: Tensor) -> Tensor:
        """Sum each token's rows, in the order of its top-k choices."""


class GatedActivation(Protocol):
    """The experts' activation, on the output of the fused gate and up projection."""

    def activate(self, gate_up_out: Tensor, gates: Tensor) -> Tensor:
        """Return the activation of `gate_up_out`, with each row multiplied by its routing gate."""

    def activate_backward(
        self, gate_up_out: Tensor, gates: Tensor, d_hidden: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the activation again, and the gradients of `gate_up_out` and `gates`."""


class ReferenceActivation(NamedTuple):
    """Any activation in plain PyTorch, for when the backend has no kernel for it."""

    spec: ActivationSpec

    def activate(self, gate_up_out: Tensor, gates: Tensor) -> Tensor:
        return (self.spec(*gate_up_out.float().chunk(2, 1)) * gates[:, None]).to(gate_up_out.dtype)

    def activate_backward(
        self, gate_up_out: Tensor, gates: Tensor, d_hidden: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        hidden, (d_gate_up_out, d_gates) = torch.autograd.functional.vjp(
            self.activate, (gate_up_out, gates), d_hidden
        )
        return hidden, d_gate_up_out, d_gates


class ExpertProjection(NamedTuple):
    """One projection of all the experts: a stack of matrices, with LoRA weights if it has them.

    `shrunk` is the output of `lora_a`, which `lora_b` expands. It is `None` without LoRA.
    """

    stack: Weight
    lora_a: Tensor | None = None
    lora_b: Tensor | None = None

    def forward(
        self, ops: GroupedExpertOps, groups: PaddedExpertGroups, rows: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """Return the output and `shrunk`."""
        out = ops.grouped_matmul(groups, rows, self.stack)
        if self.lora_a is None:
            return out, None
        shrunk = ops.grouped_matmul(groups, rows, self.lora_a)
        out = ops.grouped_matmul(groups, shrunk, self.lora_b, accumulate_into=out)
        return out, shrunk

    def dgrad(
        self, ops: GroupedExpertOps, groups: PaddedExpertGroups, d_out: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """Return the gradients of the input and of `shrunk`."""
        d_in = ops.grouped_matmul(groups, d_out, self.stack, dgrad=True)
        if self.lora_a is None:
            return d_in, None
        d_shrunk = ops.grouped_matmul(groups, d_out, self.lora_b, dgrad=True)
        d_in = ops.grouped_matmul(groups, d_shrunk, self.lora_a, dgrad=True, accumulate_into=d_in)
        return d_in, d_shrunk


class _PerInput(NamedTuple):
    """One value for each input of `RoutedExpertsFunction.forward`, in autograd's order."""

    ops: Any = None
    activation: Any = None
    groups: Any = None
    x: Any = None
    gates: Any = None
    gate_up: Any = None
    gate_up_a: Any = None
    gate_up_b: Any = None
    down: Any = None
    down_a: Any = None
    down_b: Any = None


class RoutedExpertsFunction(torch.autograd.Function):
    """Computes `Σ gate_i · expert_i(x)` over each token's experts.

    The LoRA weights are separate inputs, because autograd does not look inside tuples.
    """

    @staticmethod
    def forward(
        ctx: Any,
        ops: GroupedExpertOps,
        activation: GatedActivation,
        groups: PaddedExpertGroups,
        x: Tensor,
        gates: Tensor,
        gate_up: Weight,
        gate_up_a: Tensor | None,
        gate_up_b: Tensor | None,
        down: Weight,
        down_a: Tensor | None,
        down_b: Tensor | None,
    ) -> Tensor:
        gate_up_proj = ExpertProjection(gate_up, gate_up_a, gate_up_b)
        down_proj = ExpertProjection(down, down_a, down_b)
        row_gates = groups.permute_gates(gates)
        gate_up_out, gate_up_shrunk = gate_up_proj.forward(ops, groups, groups.permute(x))
        y, down_shrunk = down_proj.forward(ops, groups, activation.activate(gate_up_out, row_gates))

        ctx.ops = ops
        ctx.activation = activation
        ctx.groups = groups
        _save_by_name(
            ctx,
            x=x,
            row_gates=row_gates,
            gate_up_out=gate_up_out,
            gate_up=gate_up,
            gate_up_a=gate_up_a,
            gate_up_b=gate_up_b,
            gate_up_shrunk=gate_up_shrunk,
            down=down,
            down_a=down_a,
            down_b=down_b,
            down_shrunk=down_shrunk,
        )
        return ops.combine(groups, y)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        ops = ctx.ops
        groups = ctx.groups
        saved = _load_by_name(ctx)
        gate_up_proj = ExpertProjection(saved.gate_up, saved.gate_up_a, saved.gate_up_b)
        down_proj = ExpertProjection(saved.down, saved.down_a, saved.down_b)

        dy = groups.permute(dy)
        d_hidden, d_down_shrunk = down_proj.dgrad(ops, groups, dy)
        hidden, d_gate_up_out, d_gates = ctx.activation.activate_backward(
            saved.gate_up_out, saved.row_gates, d_hidden
        )
        d_rows, d_gate_up_shrunk = gate_up_proj.dgrad(ops, groups, d_gate_up_out)
        dx = ops.combine(groups, d_rows)
        del d_hidden, d_rows  # This frees them before the weights' gradients are allocated.

        def wgrad(is_needed: bool, d_output: Tensor | None, inputs: Tensor | None) -> Any:
            return ops.grouped_wgrad(groups, d_output, inputs) if is_needed else None

        rows = groups.permute(saved.x)
        needs_grad = _PerInput(*ctx.needs_input_grad)
        gradients = _PerInput(
            x=dx,
            gates=groups.unpermute_gates(d_gates),
            gate_up=wgrad(needs_grad.gate_up, d_gate_up_out, rows),
            gate_up_a=wgrad(needs_grad.gate_up_a, d_gate_up_shrunk, rows),
            gate_up_b=wgrad(needs_grad.gate_up_b, d_gate_up_out, saved.gate_up_shrunk),
            down=wgrad(needs_grad.down, dy, hidden),
            down_a=wgrad(needs_grad.down_a, d_down_shrunk, hidden),
            down_b=wgrad(needs_grad.down_b, dy, saved.down_shrunk),
        )
        return tuple(gradients)


def _save_by_name(ctx: Any, **values: Any) -> None:
    """Save values for the backward pass. `save_for_backward` alone cannot take packed weights."""
    tensors = {name: value for name, value in values.items() if isinstance(value, Tensor)}
    ctx.save_for_backward(*tensors.values())
    ctx.tensor_names = list(tensors)
    ctx.other_values = {name: value for name, value in values.items() if name not in tensors}


def _load_by_name(ctx: Any) -> SimpleNamespace:
    tensors = dict(zip(ctx.tensor_names, ctx.saved_tensors, strict=True))
    return SimpleNamespace(**tensors, **ctx.other_values)
