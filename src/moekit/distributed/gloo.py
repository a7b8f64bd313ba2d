"""FSDP2's two collectives for gloo, whose own copy everything and take several times as long."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor


class _Collective:
    """Each has finished when it returns, since a CPU has no idle cores to overlap it on."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)


class AllGather(_Collective):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, **_: object
    ) -> None:
        parts = output_tensor.view(group.size(), -1)
        parts[group.rank()] = input_tensor
        sent = [dist.broadcast(p, None, group, True, group_src=n) for n, p in enumerate(parts)]
        for work in sent:
            work.wait()


class ReduceScatter(_Collective):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, **_: object
    ) -> None:
        terms = torch.empty_like(input_tensor)
        dist.all_to_all_single(terms, input_tensor, group=group)
        torch.sum(terms.view(group.size(), -1), 0, out=output_tensor)
