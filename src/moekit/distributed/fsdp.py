"""A model on a mesh of ranks, `[expert parallel, others]`.

The routed experts are dealt over the first axis, and FSDP2 shards them over the second. It shards
all else over every rank, except the routers: they are small, and the balance losses read them.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn.utils import get_total_norm

from moekit.distributed import gloo
from moekit.distributed.all_to_all import AllToAllDispatcher
from moekit.distributed.group import DistributedContext, build_device_mesh
from moekit.distributed.sharding import Partition, ShardSpec
from moekit.distributed.single_device import SingleDevice
from moekit.model.moe import MoE
from moekit.model.transformer import Transformer, parameter_specs_with_lora

MIN_PARAMETERS_TO_SHARD_BY_LAYER = 2**24
"""With fewer weights to gather than this, the layers come at once, which saves their waits."""


class FsdpStrategy(SingleDevice):
    def __init__(
        self, ranks: DistributedContext, expert_parallel: int, device: torch.device, timeout: float
    ) -> None:
        self.dist_context, self._all = ranks, init_device_mesh(device.type, (ranks.world_size,))
        # Neighbours exchange tokens, since they are likeliest to share a machine.
        self._grid = build_device_mesh(
            (expert_parallel, ranks.world_size // expert_parallel), device.type, timeout
        )
        self.shard_spec = ShardSpec(
            experts=Partition(ranks.rank % expert_parallel, expert_parallel)
        )

    def parallelize(self, model: Transformer, device: torch.device) -> None:
        self._experts, others = model.config.num_experts, self._grid["others"]
        specs = parameter_specs_with_lora(model)
        kept = {
            parameter
            for name, parameter in model.named_parameters()
            if specs[name].is_router or (specs[name].is_routed_expert and others.size() == 1)
        }
        for parameter in kept:
            parameter.data = parameter.data.to(device)
        gathered = sum(p.numel() for p in model.layers.parameters() if p not in kept)
        is_small = not self.dist_context.any_rank(
            gathered >= MIN_PARAMETERS_TO_SHARD_BY_LAYER
        )  # the last may hold fewer experts
        for layer in model.layers:
            if isinstance(moe := layer.ffn, MoE) and self.shard_spec.experts.num_shards > 1:
                held = self.shard_spec.experts.chunk_size(self._experts)
                moe.dispatcher = AllToAllDispatcher(self._grid.get_group("neighbours"), held)
                if others.size() > 1:
                    _shard(moe.experts, others, kept)
            if not is_small:
                _shard(layer, self._all, kept)
        # The head is used after `hidden` returns, so it stays whole until the backward pass.
        _shard(model, self._all, kept, reshard_after_forward=False)
        register_fsdp_forward_method(model, "hidden_states")
        super().parallelize(model, device)

    def to_local(self, tensor: Tensor) -> Tensor:
        return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()

    def get_shard_offset(self, name: str) -> tuple[int, int]:
        if not isinstance(whole := self.parameters[name], DTensor):
            return 0, 0
        axis, mesh = _axis(whole), whole.device_mesh
        start = Partition(mesh.get_local_rank(), mesh.size()).chunk_range(whole.shape[axis]).start
        return (start, 0) if whole.ndim == 3 and axis == 0 else (0, start)

    def to_dtensor(self, name: str, local: Tensor) -> Tensor:
        held = self.parameters[name]
        shape, inner = (
            held.shape,
            [Shard(_axis(held)) if isinstance(held, DTensor) else Replicate()],
        )
        mesh, placements = self._all, inner
        if self.specs[name].is_routed_expert:
            shape = torch.Size([self._experts, *shape[1:]])
            mesh, placements = self._grid, [Shard(0), *inner]
        stride = torch.empty(shape, device="meta").stride()
        return DTensor.from_local(local, mesh, placements, shape=shape, stride=stride)

    def gather_parameter(self, name: str) -> Tensor:
        parts = self.to_dtensor(name, self.to_local(self.parameters[name]))
        assert isinstance(parts, DTensor)
        return parts.full_tensor()

    def compute_grad_norm(self, gradients: Mapping[str, Tensor]) -> Tensor:
        copies = [gradient for name, gradient in gradients.items() if self.specs[name].is_router]
        if copies:
            totals = self.dist_context.all_reduce(
                torch.cat([gradient.flatten() for gradient in copies])
            )
            for gradient, total in zip(
                copies, totals.split([*map(torch.numel, copies)]), strict=True
            ):
                gradient.copy_(total.view_as(gradient))
        own = [
            g
            for name, g in gradients.items()
            if self.dist_context.is_main or not self.specs[name].is_router
        ]
        return self.dist_context.all_reduce(get_total_norm(own).square()).sqrt()


def _shard(module: nn.Module, mesh: DeviceMesh, kept: set[nn.Parameter], **options: Any) -> None:
    def by_rows(parameter: nn.Parameter) -> Shard:
        """FSDP2 can cut only the first axis unevenly, and a stack's may be as short as one."""
        return Shard(int(parameter.ndim == 3 and parameter.shape[1] % mesh.size() == 0))

    sharded = fully_shard(
        module, mesh=mesh, shard_placement_fn=by_rows, ignored_params=kept, **options
    )
    # Each rank's loss is its part of the step's mean already, so gradients only add up.
    sharded.set_gradient_divide_factor(1)
    sharded.set_force_sum_reduction_for_comms(True)
    if mesh.device_type == "cpu":  # torch does not export the base classes of these
        sharded.set_custom_all_gather(gloo.AllGather())  # type: ignore[arg-type]
        sharded.set_custom_reduce_scatter(gloo.ReduceScatter())  # type: ignore[arg-type]


def _axis(tensor: DTensor) -> int:
    (placement,) = tensor.placements
    assert isinstance(placement, Shard)
    return placement.dim
