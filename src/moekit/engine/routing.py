"""Routing overrides for a request, and the recording of each step's routing."""

import threading
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from torch import Tensor, nn

from moekit.backends.base import get_routing_limits
from moekit.config import ModelConfig
from moekit.errors import MoekitError
from moekit.model.moe import MoE
from moekit.model.transformer import Transformer
from moekit.ops.batch import Batch
from moekit.ops.interface import Ops, Routing

Array = TypeVar("Array", np.ndarray, Tensor)


def build_routing_rule(
    config: ModelConfig, top_k: int | None, disabled_experts: Any
) -> np.ndarray | None:
    """Return a request's rule for `RoutingOverride`, or `None` if it routes as the model does.

    `disabled_experts` is a list of ids for every layer, or a mapping from a layer to such a list.
    A rule has a row for each layer, which holds top-k and then a 1 for each disabled expert.
    """
    if top_k is None and isinstance(disabled_experts, tuple) and not disabled_experts:
        return None
    moe_layer_ids = _get_moe_layer_ids(config)
    if not moe_layer_ids:
        raise MoekitError("This model has no experts. Leave out the routing options.")
    top_k = top_k or config.top_k
    if top_k > (max_top_k := get_routing_limits(config).max_top_k):
        raise MoekitError(f"experts_per_token is {top_k}. Give 1 to {max_top_k} for this model.")
    rule = np.zeros((config.num_layers, 1 + config.num_experts), np.uint8)
    rule[:, 0] = top_k
    is_disabled = rule[:, 1:]
    if not isinstance(disabled_experts, Mapping):
        disabled_experts = dict.fromkeys(moe_layer_ids, disabled_experts)
    for layer, ids in disabled_experts.items():
        if layer not in moe_layer_ids:
            raise MoekitError(
                f"disabled_experts names layer {layer!r}. "
                f"Use those with experts, from {moe_layer_ids[0]} to {moe_layer_ids[-1]}."
            )
        if not isinstance(ids, Sequence | set) or not all(
            isinstance(expert, Integral) and 0 <= int(expert) < config.num_experts for expert in ids
        ):
            raise MoekitError(
                f"disabled_experts has {ids!r:.60}. "
                f"Give a list of ids from 0 to {config.num_experts - 1}."
            )
        is_disabled[layer][list(ids)] = 1
        if (num_enabled := config.num_experts - len(set(ids))) < top_k:
            raise MoekitError(
                f"disabled_experts leaves {num_enabled} in layer {layer}, and a token needs "
                f"{top_k}. Disable fewer, or lower experts_per_token."
            )
    return rule if top_k != config.top_k or is_disabled.any() else None


class StepRouting(NamedTuple, Generic[Array]):
    """A step's routing. Both fields hold a `[num_tokens, top_k]` array for each MoE layer."""

    ids: Sequence[Array] = ()
    gates: Sequence[Array] = ()


def forward_with_routing(model: Transformer, batch: Batch, ops: Ops) -> tuple[Tensor, ...]:
    """Run the model, and return its logits, each MoE layer's expert ids, and then each one's gates.

    The tuple is flat because a captured graph's outputs are. `unflatten_routing` regroups it.
    """
    routings: list[Routing] = []
    register_hook = nn.Module.register_forward_hook  # `forbid_forward_hooks` shadows the method.
    hooks = [
        register_hook(layer.ffn.router, lambda _, __, routing: routings.append(routing))
        for layer in model.layers
        if isinstance(layer.ffn, MoE)
    ]
    try:
        logits = model(batch, ops)
    finally:
        for hook in hooks:
            hook.remove()
    return logits, *(each.ids for each in routings), *(each.gates for each in routings)


def unflatten_routing(arrays: Sequence[Array]) -> StepRouting[Array]:
    """Regroup the arrays that `forward_with_routing` returns after the logits."""
    num_moe_layers = len(arrays) // 2
    return StepRouting(ids=arrays[:num_moe_layers], gates=arrays[num_moe_layers:])


class ExpertLoadCounter:
    """Counts the tokens that are routed to each expert. Any thread may read the counts."""

    # Counting many small steps costs about as much as counting one, so they are buffered.
    MAX_BUFFERED_STEPS = 64
    MAX_BUFFERED_STEP_TOKENS = 256

    def __init__(self, config: ModelConfig) -> None:
        self.moe_layer_ids = _get_moe_layer_ids(config)
        self._counts = np.zeros((len(self.moe_layer_ids), config.num_experts), np.int64)
        self._buffered_steps: list[list[np.ndarray]] = []
        self._lock = threading.Lock()

    def add(self, ids_by_layer: Sequence[np.ndarray]) -> None:
        """Count one step. Its ids are copied, since the next step may overwrite them."""
        num_tokens = len(ids_by_layer[0]) if ids_by_layer else 0
        with self._lock:
            self._buffered_steps.append([ids.flatten() for ids in ids_by_layer])
            is_full = len(self._buffered_steps) >= self.MAX_BUFFERED_STEPS
            if is_full or num_tokens > self.MAX_BUFFERED_STEP_TOKENS:
                self._flush()

    def counts(self) -> np.ndarray:
        """Return the counts so far, as `[num_moe_layers, num_experts]`."""
        with self._lock:
            self._flush()
            return self._counts.copy()

    def _flush(self) -> None:
        steps_by_layer = zip(*self._buffered_steps, strict=True)
        for counts, steps in zip(self._counts, steps_by_layer, strict=False):
            # The id -1 means no expert. It falls in the first bin, which is dropped.
            counts += np.bincount(np.concatenate(steps) + 1, minlength=1 + len(counts))[1:]
        self._buffered_steps.clear()


def _get_moe_layer_ids(config: ModelConfig) -> list[int]:
    return [layer for layer in range(config.num_layers) if layer not in config.dense_layers]
