"""Training on several ranks, with FSDP2 for data parallelism and with expert parallelism.

The ranks form a two-dimensional device mesh. Expert parallelism divides the routed experts along
its inner axis, and FSDP2 shards them further along its outer axis. FSDP2 shards every other
parameter over all ranks, except the routers. Those are replicated, because they are small and the
load-balancing losses read them.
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
"""If the layers have fewer sharded parameters, one all-gather for all saves a wait for each."""


class FsdpStrategy(SingleDevice):
    """The parallelism strategy for several ranks. `SingleDevice` documents the methods."""

    def __init__(
        self,
        context: DistributedContext,
        expert_parallel: int,
        device: torch.device,
        timeout_seconds: float,
    ) -> None:
        self.dist_context = context
        self.shard_spec = ShardSpec(
            experts=Partition(context.rank % expert_parallel, expert_parallel)
        )
        self._world_mesh = init_device_mesh(device.type, (context.world_size,))
        # The all-to-all is among consecutive ranks, which are the likeliest to share a machine.
        shape = expert_parallel, context.world_size // expert_parallel
        self._expert_mesh = build_device_mesh(shape, device.type, timeout_seconds)

    def parallelize(self, model: Transformer, device: torch.device) -> None:
        self._num_experts = model.config.num_experts
        expert_fsdp_mesh = self._expert_mesh["outer"]
        shards_experts = expert_fsdp_mesh.size() > 1
        specs = parameter_specs_with_lora(model)
        ignored = {
            parameter
            for name, parameter in model.named_parameters()
            if specs[name].is_router or (specs[name].is_routed_expert and not shards_experts)
        }
        for parameter in ignored:
            parameter.data = parameter.data.to(device)
        num_sharded = sum(each.numel() for each in model.layers.parameters() if each not in ignored)
        # The ranks must agree on this, although the last may hold fewer experts.
        shards_by_layer = self.dist_context.any_rank(
            num_sharded >= MIN_PARAMETERS_TO_SHARD_BY_LAYER
        )
        for layer in model.layers:
            if isinstance(moe := layer.ffn, MoE) and self.shard_spec.experts.num_shards > 1:
                experts_per_rank = self.shard_spec.experts.chunk_size(self._num_experts)
                group = self._expert_mesh.get_group("inner")
                moe.dispatcher = AllToAllDispatcher(group, experts_per_rank)
                if shards_experts:
                    _apply_fsdp(moe.experts, expert_fsdp_mesh, ignored)
            if shards_by_layer:
                _apply_fsdp(layer, self._world_mesh, ignored)
        # The LM head is used after `hidden_states` returns, so it stays gathered until backward.
        _apply_fsdp(model, self._world_mesh, ignored, reshard_after_forward=False)
        register_fsdp_forward_method(model, "hidden_states")
        super().parallelize(model, device)

    def to_local(self, tensor: Tensor) -> Tensor:
        return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()

    def get_shard_offset(self, name: str) -> tuple[int, int]:
        parameter = self.parameters[name]
        if not isinstance(parameter, DTensor):
            return 0, 0
        axis = _get_sharded_axis(parameter)
        mesh = parameter.device_mesh
        partition = Partition(mesh.get_local_rank(), mesh.size())
        start = partition.chunk_range(parameter.shape[axis]).start
        is_sharded_by_matrix = parameter.ndim == 3 and axis == 0
        return (start, 0) if is_sharded_by_matrix else (0, start)

    def to_dtensor(self, name: str, local: Tensor) -> Tensor:
        parameter = self.parameters[name]
        fsdp_placement = (
            Shard(_get_sharded_axis(parameter)) if isinstance(parameter, DTensor) else Replicate()
        )
        if self.specs[name].is_routed_expert:
            shape = torch.Size([self._num_experts, *parameter.shape[1:]])
            mesh = self._expert_mesh
            placements = [Shard(0), fsdp_placement]
        else:
            shape = parameter.shape
            mesh = self._world_mesh
            placements = [fsdp_placement]
        stride = torch.empty(shape, device="meta").stride()
        return DTensor.from_local(local, mesh, placements, shape=shape, stride=stride)

    def gather_parameter(self, name: str) -> Tensor:
        sharded = self.to_dtensor(name, self.to_local(self.parameters[name]))
        assert isinstance(sharded, DTensor)
        return sharded.full_tensor()

    def compute_grad_norm(self, gradients: Mapping[str, Tensor]) -> Tensor:
        context = self.dist_context
        # FSDP2 ignores the routers, so their gradients need an all-reduce of their own.
        replicated = [grad for name, grad in gradients.items() if self.specs[name].is_router]
        if replicated:
            totals = context.all_reduce(torch.cat([grad.flatten() for grad in replicated]))
            sizes = [grad.numel() for grad in replicated]
            for grad, total in zip(replicated, totals.split(sizes), strict=True):
                grad.copy_(total.view_as(grad))
        counted_here = [
            grad
            for name, grad in gradients.items()
            if context.is_main or not self.specs[name].is_router
        ]
        return context.all_reduce(get_total_norm(counted_here).square()).sqrt()


def _apply_fsdp(
    module: nn.Module, mesh: DeviceMesh, ignored: set[nn.Parameter], **options: Any
) -> None:
    def get_placement(parameter: nn.Parameter) -> Shard:
        # A stack may hold only one matrix, so it is sharded by rows if they divide evenly.
        # FSDP2 can shard only the first axis unevenly.
        has_even_rows = parameter.ndim == 3 and parameter.shape[1] % mesh.size() == 0
        return Shard(1 if has_even_rows else 0)

    sharded = fully_shard(
        module, mesh=mesh, shard_placement_fn=get_placement, ignored_params=ignored, **options
    )
    # Each rank's loss is already its part of the step's mean, so gradients are only summed.
    sharded.set_gradient_divide_factor(1)
    sharded.set_force_sum_reduction_for_comms(True)
    if mesh.device_type == "cpu":  # torch does not export the base classes of these.
        sharded.set_custom_all_gather(gloo.AllGather())  # type: ignore[arg-type]
        sharded.set_custom_reduce_scatter(gloo.ReduceScatter())  # type: ignore[arg-type]


def _get_sharded_axis(tensor: DTensor) -> int:
    (placement,) = tensor.placements
    assert isinstance(placement, Shard)
    return placement.dim
