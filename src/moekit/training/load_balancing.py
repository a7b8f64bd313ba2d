"""Keeping the experts evenly used. For each layer, with `E` experts, `K` chosen and `T` tokens:

    f_i = E / (K T) · (tokens that chose i)        P_i = i's mean score
    expert level: Σ_i f_i P_i                      device level: Σ_d mean(f in d) · sum(P in d)

Both are 1 at balance. Layers add up, so one layer's imbalance cannot cancel another's.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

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

OWN_FIELDS = ("bias_rate", "capacity_factor", "random_second")
"""What moekit's own config keeps, for when training goes on."""


@dataclass(frozen=True)
class AuxLossConfig:
    aux_loss_coef: float = 0.0
    by_sequence: bool = True
    device_loss_coef: float = 0.0
    device_groups: int = 1
    z_loss_coef: float = 0.0
    bias_rate: float = 0.0
    capacity_factor: float | None = None
    random_second: bool = False

    @classmethod
    def from_checkpoint(cls, config: ModelConfig, fields: Mapping[str, Any]) -> "AuxLossConfig":
        """transformers' loss is a mean over the layers, and is `K` at balance."""
        default = get_family(config.family).router_aux_loss_coef
        if default is None:
            own = {name: fields[name] for name in OWN_FIELDS if name in fields}
            return cls(
                fields.get("aux_loss_alpha", 0.001) or 0.0, fields.get("seq_aux", True), **own
            )
        coefficient = fields.get("router_aux_loss_coef", default) or 0.0
        return cls(coefficient * config.top_k / max(config.num_moe_layers, 1), by_sequence=False)

    def to_config_fields(self, config: ModelConfig) -> dict[str, Any]:
        if not config.num_moe_layers:
            return {}
        family = get_family(config.family)
        if family.router_aux_loss_coef is not None:
            return {
                "router_aux_loss_coef": self.aux_loss_coef * config.num_moe_layers / config.top_k
            }
        own = {name: getattr(self, name) for name in OWN_FIELDS if family.is_native}
        return {"aux_loss_alpha": self.aux_loss_coef, "seq_aux": self.by_sequence} | own


def compute_load_balancing_losses(
    counts: Tensor, p: Tensor, devices: Tensor
) -> tuple[Tensor, Tensor]:
    """The expert and device levels, summed over layers and sets of tokens.

    The choices' `counts` and `p` are `[layers, sets, experts]`; `devices` is `[experts, devices]`.
    """
    f = counts.shape[-1] * counts / counts.sum(-1, keepdim=True)
    return (f * p).sum(), ((f @ devices) / devices.sum(0) * (p @ devices)).sum()


def apply_token_dropping(routing: Routing, balance: AuxLossConfig, seed: int) -> Routing:
    """GShard's and Switch's. First choices fill the experts in token order, then second ones."""
    (ids, gates, scores), experts = routing, routing.scores.shape[1]
    if balance.random_second and ids.shape[1] > 1:
        chance = torch.rand(len(ids), generator=torch.Generator().manual_seed(seed))
        ids = ids.clone()
        ids[:, 1].masked_fill_(2 * gates[:, 1] <= chance.to(ids.device), -1)
    if balance.capacity_factor:
        capacity = math.ceil(balance.capacity_factor * ids.numel() / experts)
        queue = ids.T.reshape(1, -1) + 1
        arrivals = (queue == torch.arange(experts + 1, device=ids.device)[:, None]).cumsum(1)
        ids = ids.masked_fill(capacity < arrivals.gather(0, queue).view(ids.T.shape).T, -1)
    return Routing(ids, gates, scores)


class LoadBalancer:
    """Watches the routers from `watch` until `penalty`, so a recomputed layer counts once."""

    def __init__(self, model: Transformer, balance: AuxLossConfig, spread: SingleDevice) -> None:
        self._ranks, self._parallel = spread.dist_context, spread.shard_spec.experts
        self._balance, self._is_hashed = balance, model.config.hash_routing
        self._routers = [layer.ffn.router for layer in model.layers if isinstance(layer.ffn, MoE)]
        self._seen: list[tuple[Tensor, Routing]] | None = None
        self.token_drop_seed: int | None = None  # only while training, when tokens may be dropped
        for index, router in enumerate(self._routers):
            router.register_forward_hook(partial(self._routed, index))

    def start_recording(self, seed: int) -> None:
        self._seen, self.token_drop_seed = [], seed

    def compute_aux_losses(
        self, packed: PackedBatch, tokens: int, sequences: int
    ) -> dict[str, Tensor]:
        """This micro-batch's share of each loss, in a step of so many tokens and sequences.

        `penalty` is their weighted sum, and `load` counts each layer's choices.
        """
        (seen, self._seen), b = (self._seen, None), self._balance
        if not seen:
            return {}
        scores = torch.stack([routing.scores for _, routing in seen])
        ids = torch.stack([routing.ids for _, routing in seen])
        is_real = packed.micro_batch_mask.sum(0)
        picks = torch.zeros_like(scores).scatter_(2, ids, 1)
        loads = {"load": (load := is_real @ picks)}
        if self._parallel.num_shards > 1:
            loads["device_load"] = load.sum(0) @ self._devices(load)
        if self._is_hashed:
            return loads
        if b.by_sequence:
            members = F.one_hot(packed.sequence_ids, packed.num_sequences).T.float()
            counts, shares = members @ picks, is_real * members / (sequences * members.sum(1, True))
        else:
            counts = self._ranks.all_reduce(packed.micro_batch_mask @ picks)
            shares = packed.micro_batch_mask / tokens
        scores = scores if b.aux_loss_coef or b.device_loss_coef else scores.detach()
        expert, device = compute_load_balancing_losses(counts, shares @ scores, self._devices(load))
        losses = {"balance_loss": (b.aux_loss_coef, expert)}
        if b.device_loss_coef:
            losses["device_loss"] = b.device_loss_coef, device
        if b.z_loss_coef:
            inputs = zip((x for x, _ in seen), self._routers, strict=True)
            logits = torch.stack([F.linear(x.float(), router.weight) for x, router in inputs])
            losses["z_loss"] = (
                b.z_loss_coef,
                (is_real * logits.logsumexp(-1).square()).sum() / tokens,
            )
        penalty = torch.stack([factor * loss for factor, loss in losses.values()]).sum()
        means = {name: loss / len(seen) for name, (_, loss) in losses.items()}
        return means | loads | {"penalty": penalty}

    def update_router_biases(self, load: Tensor) -> None:
        """Up for each expert that had less than its share of the step, and down for the rest."""
        for router, counts in zip(self._routers, load, strict=True):
            if router.bias is not None:
                router.bias.data += self._balance.bias_rate * (counts.mean() - counts).sign()

    def _devices(self, load: Tensor) -> Tensor:
        """Where each expert really is, or else where it would be on `device_groups` devices."""
        count, b = load.shape[1], self._balance
        experts, groups = (
            torch.arange(count, device=load.device),
            b.device_groups if b.device_loss_coef else 1,
        )
        if self._parallel.num_shards > 1:
            return F.one_hot(
                experts // self._parallel.chunk_size(count), self._parallel.num_shards
            ).float()
        return F.one_hot(experts * groups // count, groups).float()

    def _routed(self, index: int, _: Router, inputs: tuple[Any, ...], routing: Routing) -> Routing:
        if self._seen is not None:
            self._seen.append((inputs[0], routing))
        if self.token_drop_seed is None:
            return routing
        return apply_token_dropping(routing, self._balance, self.token_drop_seed + index)
