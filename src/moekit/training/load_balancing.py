"""Load balancing: the auxiliary losses, token dropping, and the auxiliary-loss-free router bias.

The load-balancing losses are DeepSeekMoE's. For a layer with `E` experts, top-`K` routing and `T`
tokens:

    f_i = E / (K T) · (tokens that chose expert i)     P_i = expert i's mean score
    expert level: Σ_i f_i P_i                          device level: Σ_d mean(f in d) · sum(P in d)

Both are 1 at perfect balance. They are computed for each layer and then summed, so that one
layer's imbalance cannot cancel another's. The router z-loss is the mean square of the log-sum-exp
of the router's logits.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moekit.checkpoint.families import get_family
from moekit.config import ModelConfig
from moekit.distributed.single_device import SingleDevice
from moekit.model.moe import MoE, Router
from moekit.model.transformer import Transformer
from moekit.ops.interface import Routing
from moekit.training.packing import PackedBatch

NATIVE_CONFIG_FIELDS = ("bias_rate", "capacity_factor", "random_second")
"""A config of the `moekit` family stores these, so that later training continues with them."""


@dataclass(frozen=True)
class AuxLossConfig:
    """The settings of the auxiliary losses, of the router bias and of token dropping."""

    aux_loss_coef: float = 0.0  # This weights the expert-level load-balancing loss.
    by_sequence: bool = True  # If false, the load is measured over each micro-batch.
    device_loss_coef: float = 0.0
    device_groups: int = 1
    z_loss_coef: float = 0.0
    bias_rate: float = 0.0
    capacity_factor: float | None = None
    random_second: bool = False

    @classmethod
    def from_checkpoint(cls, config: ModelConfig, fields: Mapping[str, Any]) -> "AuxLossConfig":
        """Read the settings from the fields of a `config.json`."""
        default_coef = get_family(config.family).router_aux_loss_coef
        if default_coef is None:
            return cls(
                aux_loss_coef=fields.get("aux_loss_alpha", 0.001) or 0.0,
                by_sequence=fields.get("seq_aux", True),
                **{name: fields[name] for name in NATIVE_CONFIG_FIELDS if name in fields},
            )
        # transformers' loss is a mean over the layers, and is `K` at perfect balance.
        coef = fields.get("router_aux_loss_coef", default_coef) or 0.0
        return cls(coef * config.top_k / max(config.num_moe_layers, 1), by_sequence=False)

    def to_config_fields(self, config: ModelConfig) -> dict[str, Any]:
        """Return the fields of `config.json` that `from_checkpoint` reads."""
        if not config.num_moe_layers:
            return {}
        family = get_family(config.family)
        if family.router_aux_loss_coef is not None:
            coef = self.aux_loss_coef * config.num_moe_layers / config.top_k
            return {"router_aux_loss_coef": coef}
        fields = {"aux_loss_alpha": self.aux_loss_coef, "seq_aux": self.by_sequence}
        if family.is_native:
            fields |= {name: getattr(self, name) for name in NATIVE_CONFIG_FIELDS}
        return fields


def compute_load_balancing_losses(
    counts: Tensor, mean_scores: Tensor, expert_to_device: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the expert-level and device-level losses, summed over layers and sets of tokens.

    A set is a sequence or a micro-batch. `counts`, of the tokens that chose each expert, and
    `mean_scores` are `[layers, sets, experts]`. `expert_to_device` is one-hot `[experts, devices]`.
    """
    num_experts = counts.shape[-1]
    relative_load = num_experts * counts / counts.sum(-1, keepdim=True)
    expert_loss = (relative_load * mean_scores).sum()
    device_load = (relative_load @ expert_to_device) / expert_to_device.sum(0)
    device_loss = (device_load * (mean_scores @ expert_to_device)).sum()
    return expert_loss, device_loss


def apply_token_dropping(routing: Routing, config: AuxLossConfig, seed: int) -> Routing:
    """Apply the token dropping of GShard and Switch, by setting dropped choices' ids to -1.

    First choices fill the experts' capacity in token order, and then second choices do.
    """
    ids = routing.ids
    num_tokens, top_k = ids.shape
    num_experts = routing.scores.shape[1]
    if config.random_second and top_k > 1:
        uniform = torch.rand(num_tokens, generator=torch.Generator().manual_seed(seed))
        ids = ids.clone()
        ids[:, 1].masked_fill_(2 * routing.gates[:, 1] <= uniform.to(ids.device), -1)
    if config.capacity_factor:
        capacity = math.ceil(config.capacity_factor * ids.numel() / num_experts)
        queue = ids.T.reshape(1, -1) + 1  # Choices that are already dropped go to row 0.
        rows = torch.arange(num_experts + 1, device=ids.device)[:, None]
        running_counts = (queue == rows).cumsum(1)
        position_in_expert = running_counts.gather(0, queue).view(top_k, num_tokens).T
        ids = ids.masked_fill(position_in_expert > capacity, -1)
    return Routing(ids, routing.gates, routing.scores)


class _RouterCall(NamedTuple):
    x: Tensor
    routing: Routing


class LoadBalancer:
    """Hooks the routers, to compute the auxiliary losses and to apply token dropping.

    It records only from `start_recording` to `compute_aux_losses`, so a layer that activation
    checkpointing runs again in the backward pass counts once.
    """

    def __init__(self, model: Transformer, config: AuxLossConfig, strategy: SingleDevice) -> None:
        self.token_drop_seed: int | None = None  # `None` turns token dropping off, for evaluation.
        self._config = config
        self._dist_context = strategy.dist_context
        self._expert_partition = strategy.shard_spec.experts
        self._has_hash_routing = model.config.hash_routing
        self._routers = [layer.ffn.router for layer in model.layers if isinstance(layer.ffn, MoE)]
        self._calls: list[_RouterCall] | None = None
        for index, router in enumerate(self._routers):
            router.register_forward_hook(partial(self._router_hook, index))

    def start_recording(self, seed: int) -> None:
        """Call this before each micro-batch's forward pass. The seed is for token dropping."""
        self._calls = []
        self.token_drop_seed = seed

    def compute_aux_losses(
        self, packed: PackedBatch, num_step_tokens: int, num_step_sequences: int
    ) -> dict[str, Tensor]:
        """Return this micro-batch's contribution to the step's auxiliary losses.

        `aux_loss` is the weighted sum to differentiate. The other losses are means over the
        layers, for logging, and `load` counts the tokens of each expert in each layer.
        """
        config = self._config
        calls = self._calls
        self._calls = None
        if not calls:
            return {}
        scores = torch.stack([call.routing.scores for call in calls])
        ids = torch.stack([call.routing.ids for call in calls])
        token_mask = packed.micro_batch_mask.sum(0)  # This is 0 for a dummy example's tokens.
        expert_mask = torch.zeros_like(scores).scatter_(2, ids, 1)
        load = token_mask @ expert_mask
        loads = {"load": load}
        if self._expert_partition.num_shards > 1:
            loads["device_load"] = load.sum(0) @ self._map_experts_to_devices(load)
        if self._has_hash_routing:
            return loads

        if config.by_sequence:
            sequence_mask = F.one_hot(packed.sequence_ids, packed.num_sequences).T.float()
            counts = sequence_mask @ expert_mask
            lengths = sequence_mask.sum(1, keepdim=True)
            token_weights = token_mask * sequence_mask / (num_step_sequences * lengths)
        else:
            counts = self._dist_context.all_reduce(packed.micro_batch_mask @ expert_mask)
            token_weights = packed.micro_batch_mask / num_step_tokens
        if not config.aux_loss_coef and not config.device_loss_coef:
            scores = scores.detach()
        expert_loss, device_loss = compute_load_balancing_losses(
            counts, token_weights @ scores, self._map_experts_to_devices(load)
        )

        terms = {"balance_loss": (config.aux_loss_coef, expert_loss)}
        if config.device_loss_coef:
            terms["device_loss"] = (config.device_loss_coef, device_loss)
        if config.z_loss_coef:
            z_loss = self._sum_router_z_loss(calls, token_mask) / num_step_tokens
            terms["z_loss"] = (config.z_loss_coef, z_loss)
        aux_loss = torch.stack([coef * loss for coef, loss in terms.values()]).sum()
        layer_means = {name: loss / len(calls) for name, (_, loss) in terms.items()}
        return layer_means | loads | {"aux_loss": aux_loss}

    def update_router_biases(self, load: Tensor) -> None:
        """Apply DeepSeek-V3's auxiliary-loss-free load balancing after a step.

        An expert's bias goes up if its load was below the mean, and down if it was above.
        """
        for router, counts in zip(self._routers, load, strict=True):
            if router.bias is not None:
                router.bias.data += self._config.bias_rate * (counts.mean() - counts).sign()

    def _sum_router_z_loss(self, calls: list[_RouterCall], token_mask: Tensor) -> Tensor:
        """Return the router z-loss, summed over layers and tokens."""
        logits = [
            F.linear(call.x.float(), router.weight)
            for call, router in zip(calls, self._routers, strict=True)
        ]
        return (token_mask * torch.stack(logits).logsumexp(-1).square()).sum()

    def _map_experts_to_devices(self, load: Tensor) -> Tensor:
        """Return each expert's device as one-hot `[experts, devices]`.

        Without expert parallelism, the devices are `device_groups` groups of consecutive experts.
        """
        num_experts = load.shape[1]
        expert_ids = torch.arange(num_experts, device=load.device)
        partition = self._expert_partition
        if partition.num_shards > 1:
            devices = expert_ids // partition.chunk_size(num_experts)
            return F.one_hot(devices, partition.num_shards).float()
        num_groups = self._config.device_groups if self._config.device_loss_coef else 1
        return F.one_hot(expert_ids * num_groups // num_experts, num_groups).float()

    def _router_hook(
        self, index: int, _: Router, inputs: tuple[Any, ...], routing: Routing
    ) -> Routing:
        if self._calls is not None:
            self._calls.append(_RouterCall(inputs[0], routing))
        if self.token_drop_seed is None:
            return routing
        return apply_token_dropping(routing, self._config, self.token_drop_seed + index)
