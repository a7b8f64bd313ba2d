"""Expert parallelism for training: each rank has its own tokens, and some of the experts.

A token goes once to each rank that holds any of its choices, and comes back as the sum over those.
With two experts on each rank, a token that chose experts (3, 0, 2) is sent as

    to rank 0: (-, 0, -)        to rank 1: (1, -, 0)
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from moekit.ops.interface import Ops, Routing


class AllToAllDispatcher:
    """A dispatcher. Each rank of the group holds `held` consecutive experts, or the last, fewer."""

    def __init__(self, group: dist.ProcessGroup, held: int) -> None:
        self._group, self._held = group, held

    def __call__(
        self, experts: nn.Module, x: Tensor, ops: Ops, routing: Routing, onto: Tensor | None
    ) -> Tensor:
        homes = routing.ids.div(self._held, rounding_mode="floor")
        ranks = torch.arange(self._group.size(), device=x.device)
        is_needed = (homes == ranks[:, None, None]).any(-1)
        targets, tokens = is_needed.nonzero(as_tuple=True)
        leaving, arriving = is_needed.sum(1), torch.empty_like(ranks)
        dist.all_to_all_single(arriving, leaving, group=self._group)
        there = self._group, leaving.tolist(), arriving.tolist()
        back = self._group, there[2], there[1]

        ids = torch.where(homes[tokens] == targets[:, None], routing.ids[tokens] % self._held, -1)
        choices = torch.cat([ids.float(), routing.gates[tokens]], 1)
        choices, rows = _AllToAllFunction.apply(*there, choices, x.index_select(0, tokens))
        if is_idle := not len(rows):  # the experts still run, for their gradients of zero
            rows, choices = F.pad(rows, (0, 0, 0, 1)), F.pad(choices, (0, 0, 0, 1), value=-1)
        ids, gates = choices.chunk(2, 1)
        y = experts(rows, ops, Routing(ids.detach().long(), gates, routing.scores))
        (y,) = _AllToAllFunction.apply(*back, y[:0] if is_idle else y)

        total = torch.zeros_like(x) if onto is None else onto.clone()
        # A rank at a time, so that no two rows meet in one token and the order is fixed.
        for own, part in zip(tokens.split(there[1]), y.split(there[1]), strict=True):
            total.index_add_(0, own, part)
        return total


class _AllToAllFunction(torch.autograd.Function):
    """The rows of several tables travel at once, so that there is one wait."""

    @staticmethod
    def forward(
        ctx: Any, group: dist.ProcessGroup, leaving: list[int], arriving: list[int], *tables: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.way_back = group, arriving, leaving
        arrived = tuple(table.new_empty(sum(arriving), table.shape[1]) for table in tables)
        under_way = [
            dist.all_to_all_single(out, table.contiguous(), arriving, leaving, group, async_op=True)
            for out, table in zip(arrived, tables, strict=True)
        ]
        for work in under_way:
            work.wait()
        return arrived

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *_AllToAllFunction.apply(*ctx.way_back, *gradients)
