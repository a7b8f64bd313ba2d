"""Expert and tensor parallelism for inference: every rank runs every token on its own share.

What a rank's share makes of a token is a partial sum, which all ranks add up after attention and
after the feed-forward network. So they hold the same stream, and their routers choose alike.
"""

from functools import cache, partial
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moekit.checkpoint.share import Cut, Share
from moekit.config import ModelConfig
from moekit.engine.wishes import Wishes
from moekit.model.moe import MoE
from moekit.model.transformer import Layer, Transformer
from moekit.parallel.crew import TIMEOUT
from moekit.parallel.ranks import grid_of


def share_of(wishes: Wishes, rank: int) -> Share:
    """Neighbours cut up the same experts, since they also add up after attention."""
    run, part = divmod(rank, wishes.tensor_parallel)
    cuts = Cut(run, wishes.expert_parallel), Cut(part, wishes.tensor_parallel)
    return Share(*cuts, always_on=Cut(rank, wishes.ranks))


def connect(model: Transformer, whole: ModelConfig, share: Share, device: str) -> None:
    held, slots = share.experts.chunk_of(whole.experts), torch.full((whole.experts,), -1)
    slots[held.start : held.stop] = torch.arange(len(held))
    same_experts = _neighbours(device.partition(":")[0], share.experts.of, share.tensor.of)
    for layer in cast(list[Layer], model.layers):
        layer.ffn.register_forward_hook(partial(_add_up, None), with_kwargs=True)
        if isinstance(layer.ffn, MoE) and share.experts.of > 1:
            layer.ffn.experts.slots = slots.to(device)
        if share.splits_heads(whole):
            layer.attention.register_forward_hook(partial(_add_up, same_experts), with_kwargs=True)
            if share.tensor.number and layer.attention.out.bias is not None:
                layer.attention.out.bias.data.zero_()  # only one of them may add it


@cache
def _neighbours(device_type: str, runs: int, parts: int) -> dist.ProcessGroup:
    return grid_of((parts, runs), device_type, TIMEOUT).get_group("neighbours")


def _add_up(
    group: dist.ProcessGroup | None, _: nn.Module, __: object, named: dict[str, Any], y: Tensor
) -> None:
    named["ops"].on_host(partial(_all_reduce, group), y, only_queues=True)


def _all_reduce(group: dist.ProcessGroup | None, y: Tensor) -> None:
    dense = y.contiguous()
    dist.all_reduce(dense, group=group)
    if dense is not y:
        y.numpy()[:] = dense.numpy()  # torch's threads would spin against the kernels'
