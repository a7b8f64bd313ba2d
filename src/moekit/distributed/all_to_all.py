"""The all-to-all token dispatcher, which implements expert parallelism for training.

Each rank has its own tokens and some of the experts. A token is sent once to each rank that holds
any of its top-k experts, and comes back as the sum over those experts. With two experts on each
rank, a token that is routed to experts (3, 0, 2) is sent with these local expert ids:

    to rank 0: (-1, 0, -1)        to rank 1: (1, -1, 0)
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from moekit.ops.interface import Ops, Routing


class AllToAllDispatcher:
    """Dispatches tokens to their experts' ranks, runs the experts, and combines the outputs.

    Each rank of the group holds `experts_per_rank` consecutive experts. The last may hold fewer.
    """

    def __init__(self, group: dist.ProcessGroup, experts_per_rank: int) -> None:
        self._group = group
        self._experts_per_rank = experts_per_rank

    def __call__(
        self, experts: nn.Module, x: Tensor, ops: Ops, routing: Routing, add_to: Tensor | None
    ) -> Tensor:
        group = self._group
        expert_ranks = routing.ids.div(self._experts_per_rank, rounding_mode="floor")
        ranks = torch.arange(group.size(), device=x.device)
        is_sent = (expert_ranks == ranks[:, None, None]).any(-1)  # [num_ranks, num_tokens]
        destinations, token_indices = is_sent.nonzero(as_tuple=True)
        send_counts = is_sent.sum(1)
        receive_counts = torch.empty_like(ranks)
        dist.all_to_all_single(receive_counts, send_counts, group=group)
        send_splits = send_counts.tolist()
        receive_splits = receive_counts.tolist()

        # Dispatch. The ids travel as floats, in one tensor with the gates.
        is_at_destination = expert_ranks[token_indices] == destinations[:, None]
        ids = torch.where(
            is_at_destination, routing.ids[token_indices] % self._experts_per_rank, -1
        )
        ids_and_gates = torch.cat([ids.float(), routing.gates[token_indices]], 1)
        ids_and_gates, hidden = _AllToAllFunction.apply(
            group, send_splits, receive_splits, ids_and_gates, x.index_select(0, token_indices)
        )

        # With no tokens, the experts run on a row of padding, so that they get zero gradients.
        if is_idle := len(hidden) == 0:
            hidden = F.pad(hidden, (0, 0, 0, 1))
            ids_and_gates = F.pad(ids_and_gates, (0, 0, 0, 1), value=-1)
        ids, gates = ids_and_gates.chunk(2, 1)
        y = experts(hidden, ops, Routing(ids.detach().long(), gates, routing.scores))

        # Combine, one rank at a time, so that no two rows add to a token at once.
        # The order of summation is then fixed.
        (y,) = _AllToAllFunction.apply(group, receive_splits, send_splits, y[:0] if is_idle else y)
        output = torch.zeros_like(x) if add_to is None else add_to.clone()
        for indices, rows in zip(
            token_indices.split(send_splits), y.split(send_splits), strict=True
        ):
            output.index_add_(0, indices, rows)
        return output


class _AllToAllFunction(torch.autograd.Function):
    """A differentiable all-to-all of the rows of several tensors, which are all sent at once."""

    @staticmethod
    def forward(
        ctx: Any,
        group: dist.ProcessGroup,
        send_splits: list[int],
        receive_splits: list[int],
        *tensors: Tensor,
    ) -> tuple[Tensor, ...]:
        ctx.backward_args = group, receive_splits, send_splits
        received = tuple(each.new_empty(sum(receive_splits), each.shape[1]) for each in tensors)
        pending = [
            dist.all_to_all_single(
                output, tensor.contiguous(), receive_splits, send_splits, group, async_op=True
            )
            for output, tensor in zip(received, tensors, strict=True)
        ]
        for work in pending:
            work.wait()
        return received

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *_AllToAllFunction.apply(*ctx.backward_args, *gradients)
