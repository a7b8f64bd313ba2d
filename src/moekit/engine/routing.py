"""Changing which experts a request's tokens may choose, and seeing which they chose."""

import threading
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
from torch import Tensor, nn

from moekit.backends.base import get_routing_limits
from moekit.config import ModelConfig
from moekit.errors import MoekitError
from moekit.model.moe import MoE
from moekit.model.transformer import Transformer
from moekit.ops.batch import Batch
from moekit.ops.interface import Ops, Routing


def build_routing_rule(config: ModelConfig, chosen: int | None, disabled: Any) -> np.ndarray | None:
    """A `Steering` rule, or `None` for the model's own. `disabled` is ids, or ids by layer."""
    if chosen is None and isinstance(disabled, tuple) and not disabled:
        return None
    sparse = [layer for layer in range(config.num_layers) if layer not in config.dense_layers]
    if not sparse:
        raise MoekitError("This model has no experts. Leave out the routing options.")
    chosen = chosen or config.top_k
    if chosen > (most := get_routing_limits(config).max_top_k):
        raise MoekitError(f"experts_per_token is {chosen}. Give 1 to {most} for this model.")
    rule = np.zeros((config.num_layers, 1 + config.num_experts), np.uint8)
    rule[:, 0] = chosen
    each = disabled if isinstance(disabled, Mapping) else dict.fromkeys(sparse, disabled)
    for layer, ids in each.items():
        if layer not in sparse:
            raise MoekitError(
                f"disabled_experts names layer {layer!r}. "
                f"Use those with experts, from {sparse[0]} to {sparse[-1]}."
            )
        if not isinstance(ids, Sequence | set) or not all(
            isinstance(i, Integral) and 0 <= int(i) < config.num_experts for i in ids
        ):
            raise MoekitError(
                f"disabled_experts has {ids!r:.60}. "
                f"Give a list of ids from 0 to {config.num_experts - 1}."
            )
        rule[layer, 1:][list(ids)] = 1
        if (left := config.num_experts - len(set(ids))) < chosen:
            raise MoekitError(
                f"disabled_experts leaves {left} in layer {layer}, and a token needs {chosen}. "
                "Disable fewer, or lower experts_per_token."
            )
    return rule if chosen != config.top_k or rule[:, 1:].any() else None


def forward_with_routing(model: Transformer, batch: Batch, ops: Ops) -> tuple[Tensor, ...]:
    """The logits, then the ids that each router chose, and then their gates."""
    routes: list[Routing] = []
    register = nn.Module.register_forward_hook  # which `refuse_hooks` hides from users
    hooks = [
        register(layer.ffn.router, lambda _, __, routing: routes.append(routing))
        for layer in model.layers
        if isinstance(layer.ffn, MoE)
    ]
    try:
        return model(batch, ops), *(each.ids for each in routes), *(each.gates for each in routes)
    finally:
        for hook in hooks:
            hook.remove()


class ExpertLoadCounter:
    """How many tokens each expert has taken."""

    SAVED_STEPS = 64
    """Counting a step costs as much as counting many, so a few wait to be counted together."""

    def __init__(self, config: ModelConfig) -> None:
        self.moe_layer_ids = [n for n in range(config.num_layers) if n not in config.dense_layers]
        self._counts = np.zeros((len(self.moe_layer_ids), config.num_experts), np.int64)
        self._steps: list[list[np.ndarray]] = []
        self._lock = threading.Lock()

    def add(self, routes: Sequence[np.ndarray]) -> None:
        with self._lock:
            self._steps.append([ids.flatten() for ids in routes])
        if len(self._steps) >= self.SAVED_STEPS or any(len(ids) > 256 for ids in routes[:1]):
            self.counts()

    def counts(self) -> np.ndarray:
        """`[layers with experts, experts]`."""
        with self._lock:
            for counts, steps in zip(self._counts, zip(*self._steps, strict=True), strict=False):
                counts += np.bincount(np.concatenate(steps) + 1, minlength=1 + len(counts))[1:]
            self._steps.clear()
            return self._counts.copy()
