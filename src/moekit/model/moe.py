"""The mixture-of-experts layer.

    y = shared(x) + Σ gate_i(x) · expert_i(x), over the top-k experts by score

Mixtral renormalises the top-k scores and has no shared expert. DeepSeekMoE does the opposite.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from moekit.errors import MoekitError
from moekit.model.layers import LoraProvider, lora_weights
from moekit.model.specs import ParamSpec, Part, Role, ShardedSize, create_parameter, one_part
from moekit.ops.batch import RoutingOverride
from moekit.ops.interface import ExpertWeights, Ops, Routing
from moekit.ops.reference import REFERENCE
from moekit.ops.specs import SWIGLU, ActivationSpec, RouterSpec

INTERMEDIATE_SIZES: dict[Role, ShardedSize] = {
    Role.ROUTED_EXPERT: "moe_intermediate_size",
    Role.SHARED_EXPERT: "shared_intermediate_size",
    Role.DENSE_FFN: "intermediate_size",
}


class Router(nn.Module):
    """Selects each token's experts. A bias changes the selection, but not the gates."""

    def __init__(
        self,
        in_features: int,
        num_experts: int,
        spec: RouterSpec,
        *,
        role: Role = Role.ROUTER,
        has_bias: bool = False,
        is_fixed: bool = False,
    ) -> None:
        super().__init__()
        self.spec = spec
        rows = one_part(num_experts)
        weight = ParamSpec(
            role=role, shape=(num_experts, in_features), parts=rows, lora_attribute="adapter"
        )
        self.weight = create_parameter(
            replace(weight, init="identity", trainable=False) if is_fixed else weight
        )
        # Auxiliary-loss-free load balancing moves the bias, and the optimiser does not.
        bias = ParamSpec(
            role=Role.ROUTER_BIAS, shape=(num_experts,), parts=rows, init="zeros", trainable=False
        )
        self.bias = create_parameter(bias) if has_bias else None
        self.adapter: LoraProvider | None = None

    def forward(
        self, x: Tensor, ops: Ops = REFERENCE, override: RoutingOverride | None = None
    ) -> Routing:
        weight: Tensor = self.weight
        if lora := lora_weights(self.adapter):  # A router is small and float32, so it is merged.
            weight = torch.addmm(weight, lora.b, lora.a)
        return ops.route(x, weight, self.spec, self.bias, override)


class Experts(nn.Module):
    """A stack of gated feed-forward networks. A dense FFN or a shared expert is a stack of one."""

    def __init__(
        self,
        role: Role,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int = 1,
        activation: ActivationSpec = SWIGLU,
    ) -> None:
        super().__init__()
        sharded_by = INTERMEDIATE_SIZES[role]
        self.gate_up = create_parameter(
            ParamSpec(
                role=role,
                shape=(num_experts, 2 * intermediate_size, hidden_size),
                parts=(
                    Part("gate", range(intermediate_size), sharded_by),
                    Part("up", range(intermediate_size, 2 * intermediate_size), sharded_by),
                ),
                quantized=True,
                gated=True,
                lora_attribute="gate_up_adapter",
            )
        )
        self.down = create_parameter(
            ParamSpec(
                role=role,
                shape=(num_experts, hidden_size, intermediate_size),
                parts=one_part(hidden_size),
                quantized=True,
                columns_sharded_by=sharded_by,
                lora_attribute="down_adapter",
            )
        )
        self.activation = activation
        self.expert_map: Tensor | None = None  # This is set if only some experts are held here.
        self.gate_up_adapter: LoraProvider | None = None
        self.down_adapter: LoraProvider | None = None

    @property
    def weights(self) -> ExpertWeights:
        return ExpertWeights(
            gate_up=self.gate_up,
            down=self.down,
            expert_map=self.expert_map,
            gate_up_lora=lora_weights(self.gate_up_adapter),
            down_lora=lora_weights(self.down_adapter),
            activation=self.activation,
        )

    def forward(
        self,
        x: Tensor,
        ops: Ops = REFERENCE,
        routing: Routing | None = None,
        add_to: Tensor | None = None,
    ) -> Tensor:
        return ops.experts(x, self.weights, routing, add_to)


def dispatch_locally(
    experts: nn.Module, x: Tensor, ops: Ops, routing: Routing, add_to: Tensor | None
) -> Tensor:
    """Run experts that are all on this rank. Expert parallelism uses `AllToAllDispatcher`."""
    y: Tensor = experts(x, ops, routing, add_to=add_to)
    return y


class MoE(nn.Module):
    """A mixture-of-experts layer, which maps `[..., width]` to `[..., width]`.

    Each token goes to `chosen` (the top-k) of the `experts`, whose intermediate size is
    `expert_width`. `shared_width` is the intermediate size of all shared experts together. With
    `shared_gate`, as in Qwen2-MoE, a sigmoid of the input scales their output. With `hashed`, the
    router is fixed, and `forward` takes each token's expert as a one-hot `router_input`.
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
        hashed: bool = False,
        activation: ActivationSpec = SWIGLU,
    ) -> None:
        super().__init__()
        if not 1 <= chosen <= experts:
            raise MoekitError(
                f"Cannot choose {chosen} of {experts} experts. Choose 1 to {experts}."
            )
        self.router = Router(
            experts if hashed else width,
            experts,
            RouterSpec(chosen, renormalize=renormalise),
            has_bias=biased,
            is_fixed=hashed,
        )
        self.dispatcher: Callable[..., Tensor] = dispatch_locally
        self.experts = Experts(Role.ROUTED_EXPERT, width, expert_width, experts, activation)
        self.shared = (
            Experts(Role.SHARED_EXPERT, width, shared_width, 1, activation)
            if shared_width
            else None
        )
        sigmoid_gate = RouterSpec(top_k=1, scoring="sigmoid", renormalize=False)
        self.shared_router = (
            Router(width, 1, sigmoid_gate, role=Role.SHARED_EXPERT_GATE) if shared_gate else None
        )

    def forward(
        self,
        x: Tensor,
        ops: Ops = REFERENCE,
        override: RoutingOverride | None = None,
        router_input: Tensor | None = None,
        rows: Tensor | None = None,
    ) -> Tensor:
        """The router reads `router_input`, or else `x`. `x` may hold only some `rows` of it."""
        router_input = x if router_input is None else router_input
        if x.ndim != 2:
            flat_x, flat_input = (each.reshape(-1, each.shape[-1]) for each in (x, router_input))
            return self.forward(flat_x, ops, override, flat_input).view_as(x)
        shared = None
        if self.shared:
            shared = self.shared(x, ops, self.shared_router(x, ops) if self.shared_router else None)
        # A router that a user has substituted need not accept an override.
        routing: Routing = (
            self.router(router_input, ops, override) if override else self.router(router_input, ops)
        )
        if rows is not None:
            routing = routing._replace(
                ids=ops.select_rows(routing.ids, rows), gates=ops.select_rows(routing.gates, rows)
            )
        return self.dispatcher(self.experts, x, ops, routing, shared)
