"""The mixture-of-experts layer.

    y = shared(x) + Σ gate_i(x) · expert_i(x), over the `chosen` experts of highest score

Mixtral renormalises the chosen scores and has no shared expert. DeepSeekMoE does the opposite.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from moekit.errors import MoekitError
from moekit.model.layers import LoraProvider, lora_weights, matrix
from moekit.ops.batch import RoutingOverride
from moekit.ops.interface import ExpertWeights, Ops, Routing, ScoringFunc
from moekit.ops.reference import REFERENCE


class Router(nn.Module):
    """A bias favours some experts in the choice, and leaves their gates alone."""

    def __init__(
        self,
        width: int,
        experts: int,
        chosen: int,
        renormalise: bool,
        scoring: ScoringFunc = "softmax",
        biased: bool = False,
    ) -> None:
        super().__init__()
        self.weight = matrix(experts, width)
        self.bias = nn.Parameter(torch.zeros(experts)) if biased else None
        self.adapter: LoraProvider | None = None
        self.top_k, self.renormalize = chosen, renormalise
        self.skip_top_k = 0  # each token's best experts, for an ablation
        self.scoring: ScoringFunc = scoring

    def forward(
        self, x: Tensor, ops: Ops = REFERENCE, override: RoutingOverride | None = None
    ) -> Routing:
        settings = self.top_k, self.scoring, self.renormalize
        weight: Tensor = self.weight
        if factors := lora_weights(self.adapter):  # a router is small, and float32
            weight = torch.addmm(weight, factors.b, factors.a)
        return ops.route(x, weight, *settings, override, self.bias, self.skip_top_k)


class Experts(nn.Module):
    """A stack of SwiGLU networks, `down(silu(gate x) * up x)`. A dense FFN is a stack of one."""

    def __init__(self, width: int, expert_width: int, experts: int = 1) -> None:
        super().__init__()
        self.gate = matrix(experts, expert_width, width)
        self.up = matrix(experts, expert_width, width)
        self.down = matrix(experts, width, expert_width)
        self.expert_map: Tensor | None = None  # if the stacks hold only some of the experts
        self.gate_up_adapter: LoraProvider | None = None
        self.down_adapter: LoraProvider | None = None

    @property
    def weights(self) -> ExpertWeights:
        factors = lora_weights(self.gate_up_adapter), lora_weights(self.down_adapter)
        return ExpertWeights(self.gate, self.up, self.down, self.expert_map, *factors)

    def forward(
        self,
        x: Tensor,
        ops: Ops = REFERENCE,
        routing: Routing | None = None,
        add_to: Tensor | None = None,
    ) -> Tensor:
        return ops.experts(x, self.weights, routing, add_to)


def dispatch_locally(
    experts: nn.Module, x: Tensor, ops: Ops, routing: Routing, onto: Tensor | None
) -> Tensor:
    """The dispatcher for experts that are all here. Others take the tokens to them, and back."""
    y: Tensor = experts(x, ops, routing, add_to=onto)
    return y


class MoE(nn.Module):
    """Maps `[..., width]` to `[..., width]`.

    `shared_width` is that of all shared experts together. With `shared_gate`, as in Qwen2-MoE,
    a sigmoid of the input scales their output.
    """

    def __init__(
        self,
        width: int,
        expert_width: int,
        experts: int = 8,
        chosen: int = 2,
        *,
        renormalise: bool = True,
        shared_width: int = 0,
        shared_gate: bool = False,
        biased: bool = False,
        key_width: int = 0,
    ) -> None:
        super().__init__()
        if not 1 <= chosen <= experts:
            raise MoekitError(
                f"Cannot choose {chosen} of {experts} experts. Choose 1 to {experts}."
            )
        self.router = Router(key_width or width, experts, chosen, renormalise, biased=biased)
        self.dispatcher: Callable[..., Tensor] = dispatch_locally
        self.experts = Experts(width, expert_width, experts)
        self.shared = Experts(width, shared_width) if shared_width else None
        self.shared_router = Router(width, 1, 1, False, "sigmoid") if shared_gate else None

    def forward(
        self,
        x: Tensor,
        ops: Ops = REFERENCE,
        override: RoutingOverride | None = None,
        keys: Tensor | None = None,
        rows: Tensor | None = None,
    ) -> Tensor:
        """The router reads `keys`, by default `x`. `rows` are those that `x` has, if not all."""
        keys = x if keys is None else keys
        if x.ndim != 2:
            x_rows, key_rows = (each.reshape(-1, each.shape[-1]) for each in (x, keys))
            return self.forward(x_rows, ops, override, key_rows).view_as(x)
        shared = None
        if self.shared:
            shared = self.shared(x, ops, self.shared_router(x, ops) if self.shared_router else None)
        # A router that a user has fitted need not know of steering.
        routing = self.router(keys, ops, override) if override else self.router(keys, ops)
        if rows is not None:
            routing = Routing(
                ops.select_rows(routing.ids, rows),
                ops.select_rows(routing.gates, rows),
                routing.scores,
            )
        return self.dispatcher(self.experts, x, ops, routing, shared)
