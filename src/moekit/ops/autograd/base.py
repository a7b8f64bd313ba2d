"""What the training back ends share. Products are in `dtype`; the residual stream is float32."""

from abc import abstractmethod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moekit.ops.autograd.expert_groups import PaddedExpertGroups
from moekit.ops.autograd.experts import (
    GatedActivation,
    GroupedExpertOps,
    ReferenceActivation,
    RoutedExpertsFunction,
)
from moekit.ops.fallback import note_fallback
from moekit.ops.interface import ExpertWeights, Routing
from moekit.ops.reference import ReferenceOps
from moekit.ops.specs import SWIGLU


class TrainingOps(ReferenceOps, GroupedExpertOps, GatedActivation):
    """A subclass supplies the grouped matmuls, SwiGLU and the cross-entropy for its device."""

    dtype: torch.dtype
    device: torch.device
    is_synchronous: bool
    max_logits_per_chunk: int
    vocab_size_multiple = 1

    @abstractmethod
    def get_tile_rows(self, rows_each: float) -> int:
        """The multiple to which each expert's rows are padded."""

    @abstractmethod
    def cross_entropy(
        self, logits: Tensor, targets: Tensor, weights: Tensor, scale: float
    ) -> tuple[Tensor, Tensor]:
        """Each row's loss, and the gradient of their weighted sum, which may replace `logits`."""

    def embed(self, ids: Tensor, table: Tensor, scale: float) -> Tensor:
        return F.embedding(ids, table).float() * scale

    def select_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return x.index_select(0, rows)

    def experts(
        self,
        x: Tensor,
        weights: ExpertWeights,
        routing: Routing | None = None,
        add_to: Tensor | None = None,
    ) -> Tensor:
        def rounded(weight: Any) -> Any:
            is_trained = isinstance(weight, Tensor) and weight.requires_grad
            return weight.to(self.dtype) if is_trained else weight

        down, slots = weights.down, weights.expert_map
        operands = (
            *(rounded(weights.gate_up), *(weights.gate_up_lora or (None, None))),
            *(rounded(down), *(weights.down_lora or (None, None))),
        )
        activation: GatedActivation = self
        if weights.activation != SWIGLU:
            note_fallback(weights.activation.function)
            activation = ReferenceActivation(weights.activation)
        if routing is None:
            ids = torch.zeros(len(x), 1, dtype=torch.int64, device=x.device)
            gates = torch.ones_like(ids, dtype=torch.float32)
        else:
            ids, gates = routing.ids, routing.gates
        if slots is not None:
            ids = torch.where(ids < 0, -1, slots[ids])
        groups = PaddedExpertGroups.from_expert_ids(
            ids, len(down), self.get_tile_rows(ids.numel() / len(down)), self.is_synchronous
        )
        y: Tensor = RoutedExpertsFunction.apply(self, activation, groups, x, gates, *operands)
        return y if add_to is None else add_to + y

    def linear_cross_entropy(
        self, x: Tensor, head: Tensor, targets: Tensor, weights: Tensor, scale: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """The weighted sum of the rows' cross-entropies, and each of them without a gradient."""
        if not torch.is_grad_enabled():
            x, head = x.detach(), head.detach()
        total, losses = _FusedLinearCrossEntropy.apply(self, x, head, targets, weights, scale)
        return total, losses


class _FusedLinearCrossEntropy(torch.autograd.Function):
    """A few rows' logits at a time, whose gradients are taken at once, so that none is kept."""

    @staticmethod
    def forward(
        ctx: Any,
        ops: TrainingOps,
        x: Tensor,
        head: Tensor,
        targets: Tensor,
        weights: Tensor,
        scale: float,
    ) -> tuple[Tensor, Tensor]:
        vocabulary, matrix, losses = len(head), head.to(x.dtype), torch.empty_like(weights)
        if padding := -vocabulary % ops.vocab_size_multiple:
            matrix = F.pad(matrix, (0, 0, 0, padding))
        dx = torch.empty_like(x) if ctx.needs_input_grad[1] else None
        d_head = torch.zeros_like(head) if ctx.needs_input_grad[2] else None
        height = max(ops.max_logits_per_chunk // vocabulary // 64, 1) * 64
        for rows in (slice(start, start + height) for start in range(0, len(x), height)):
            logits = x[rows] @ matrix.T
            logits[:, vocabulary:] = -torch.inf
            losses[rows], d_logits = ops.cross_entropy(logits, targets[rows], weights[rows], scale)
            if dx is not None:
                torch.mm(d_logits, matrix, out=dx[rows])
            if d_head is not None:
                d_head += (d_logits.T @ x[rows])[:vocabulary]
        ctx.gradients = dx, d_head
        ctx.mark_non_differentiable(losses)
        return losses @ weights, losses

    @staticmethod
    def backward(ctx: Any, d_total: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        dx, d_head = (None if d is None else d.mul_(d_total) for d in ctx.gradients)
        del ctx.gradients
        return None, dx, d_head, None, None, None
