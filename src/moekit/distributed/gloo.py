"""An all-gather and a reduce-scatter for FSDP2 on CPUs.

They replace gloo's own, which copy everything and take several times as long.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor


class _Collective:
    """A synchronous collective. A CPU has no idle cores on which to overlap it with compute."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)


class AllGather(_Collective):
    """An all-gather made of one broadcast from each rank."""

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, **_: object
    ) -> None:
        shards = output_tensor.view(group.size(), -1)
        shards[group.rank()] = input_tensor
        pending = [
            dist.broadcast(shard, group=group, async_op=True, group_src=rank)
            for rank, shard in enumerate(shards)
        ]
        for work in pending:
            work.wait()


class ReduceScatter(_Collective):
    """A reduce-scatter made of an all-to-all and a local sum."""

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, **_: object
    ) -> None:
        received = torch.empty_like(input_tensor)
        dist.all_to_all_single(received, input_tensor, group=group)
        torch.sum(received.view(group.size(), -1), 0, out=output_tensor)
