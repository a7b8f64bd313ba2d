"""What the training backends share: the experts, and the fused linear cross-entropy loss."""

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
from moekit.ops.interface import ExpertWeights, Routing, Weight
from moekit.ops.reference import ReferenceOps
from moekit.ops.specs import SWIGLU

CHUNK_ROW_MULTIPLE = 64


class TrainingOps(ReferenceOps, GroupedExpertOps, GatedActivation):
    """Mixed-precision operations: the matmuls are in `dtype`, and the residual stream is float32.

    A subclass supplies the grouped matmuls, SwiGLU and the cross-entropy for its device.
    """

    dtype: torch.dtype
    device: torch.device
    is_synchronous: bool  # If true, reading a tensor's values does not stall the device.
    max_logits_per_chunk: int
    vocab_size_multiple = 1  # The LM head is padded to a multiple of this many rows.

    @abstractmethod
    def get_tile_rows(self, rows_per_expert: float, /) -> int:
        """Return the multiple to which each expert's rows are padded, given their mean number."""

    @abstractmethod
    def cross_entropy(
        self, logits: Tensor, targets: Tensor, weights: Tensor, scale: float
    ) -> tuple[Tensor, Tensor]:
        """Return each row's loss, and the gradient of their weighted sum.

        The gradient may overwrite `logits`.
        """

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
        gate_up = self._cast_if_trainable(weights.gate_up)
        down = self._cast_if_trainable(weights.down)
        gate_up_a, gate_up_b = weights.gate_up_lora or (None, None)
        down_a, down_b = weights.down_lora or (None, None)

        activation: GatedActivation = self
        if weights.activation != SWIGLU:
            note_fallback(weights.activation.function)
            activation = ReferenceActivation(weights.activation)

        if routing is None:  # Every token goes to the only expert, with a gate of 1.
            ids = torch.zeros(len(x), 1, dtype=torch.int64, device=x.device)
            gates = torch.ones_like(ids, dtype=torch.float32)
        else:
            ids = routing.ids
            gates = routing.gates
        if weights.expert_map is not None:
            ids = torch.where(ids < 0, -1, weights.expert_map[ids])
        num_slots = len(down)
        tile_rows = self.get_tile_rows(ids.numel() / num_slots)
        groups = PaddedExpertGroups.from_expert_ids(ids, num_slots, tile_rows, self.is_synchronous)

        y: Tensor = RoutedExpertsFunction.apply(
            self, activation, groups, x, gates, gate_up, gate_up_a, gate_up_b, down, down_a, down_b
        )
        return y if add_to is None else add_to + y

    def linear_cross_entropy(
        self, x: Tensor, lm_head: Tensor, targets: Tensor, weights: Tensor, scale: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """Compute the cross-entropy of the logits `scale * x @ lm_head.T`, without storing them.

        Return the weighted sum of the rows' losses, and each row's loss, which has no gradient.
        """
        if not torch.is_grad_enabled():
            x = x.detach()
            lm_head = lm_head.detach()
        total, losses = _FusedLinearCrossEntropy.apply(self, x, lm_head, targets, weights, scale)
        return total, losses

    def _cast_if_trainable(self, weight: Weight) -> Weight:
        """Cast a trainable float32 weight to `dtype`. A frozen one is already in its format."""
        is_trainable = isinstance(weight, Tensor) and weight.requires_grad
        return weight.to(self.dtype) if is_trainable else weight


class _FusedLinearCrossEntropy(torch.autograd.Function):
    """Computes the logits in chunks of rows, and each chunk's gradients in the forward pass.

    No logits are kept, and the backward pass only scales the gradients.
    """

    @staticmethod
    def forward(
        ctx: Any,
        ops: TrainingOps,
        x: Tensor,
        lm_head: Tensor,
        targets: Tensor,
        weights: Tensor,
        scale: float,
    ) -> tuple[Tensor, Tensor]:
        vocab_size = len(lm_head)
        padded_head = lm_head.to(x.dtype)
        if padding := -vocab_size % ops.vocab_size_multiple:
            padded_head = F.pad(padded_head, (0, 0, 0, padding))
        _, x_needs_grad, head_needs_grad, *_ = ctx.needs_input_grad
        dx = torch.empty_like(x) if x_needs_grad else None
        d_head = torch.zeros_like(lm_head) if head_needs_grad else None
        losses = torch.empty_like(weights)

        max_rows = ops.max_logits_per_chunk // vocab_size
        chunk_rows = max(max_rows // CHUNK_ROW_MULTIPLE, 1) * CHUNK_ROW_MULTIPLE
        for start in range(0, len(x), chunk_rows):
            rows = slice(start, start + chunk_rows)
            logits = x[rows] @ padded_head.T
            logits[:, vocab_size:] = -torch.inf
            losses[rows], d_logits = ops.cross_entropy(logits, targets[rows], weights[rows], scale)
            if dx is not None:
                torch.mm(d_logits, padded_head, out=dx[rows])
            if d_head is not None:
                d_head += (d_logits.T @ x[rows])[:vocab_size]
        ctx.gradients = dx, d_head
        ctx.mark_non_differentiable(losses)
        return losses @ weights, losses

    @staticmethod
    def backward(ctx: Any, d_total: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        dx, d_head = ctx.gradients
        del ctx.gradients
        for gradient in (dx, d_head):
            if gradient is not None:
                gradient.mul_(d_total)
        return None, dx, d_head, None, None, None
