"""The operations that all of the model's arithmetic goes through.

Activations are `[tokens, width]`. `reference.py` is the specification of each result.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Protocol

from torch import Tensor

from moekit.ops.batch import Batch, RoutingOverride

Weight = Any
"""A matrix `[out, in]` or a stack of them: a tensor, or the back end's packed form of one."""

ScoringFunc = Literal["softmax", "sigmoid"]


class Routing(NamedTuple):
    ids: Tensor  # [tokens, chosen], best first; -1 skips a choice
    gates: Tensor  # [tokens, chosen], float32
    scores: Tensor  # [tokens, experts], float32


class LoraWeights(NamedTuple):
    """An adapter, which adds `b @ a` to a matrix, or to each of a stack."""

    a: Weight  # [..., rank, in]
    b: Weight  # [..., out, rank]


class ExpertWeights(NamedTuple):
    """SwiGLU networks, stacked `[slots, out, in]`."""

    gate: Weight
    up: Weight
    down: Weight
    expert_map: Tensor | None = None  # each expert's slot, or -1 to skip it; by default, its id
    gate_up_lora: LoraWeights | None = None  # the gate's rows, then the up projection's
    down_lora: LoraWeights | None = None


class AttentionSpec(NamedTuple):
    layer: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    sliding_window: int | None = None
    clip_qkv: float | None = None
    norm_eps: float = 0.0


class Ops(Protocol):
    def embed(self, ids: Tensor, table: Weight, scale: float) -> Tensor: ...

    def rope_cos_sin(self, positions: Tensor, inv_freq: Tensor) -> Tensor:
        """RoPE's cosines, then its sines: `[tokens, head size]`."""

    def add_rms_norm(
        self,
        residual: Tensor,
        hidden: Tensor | None,
        residual_scale: float,
        weight: Tensor,
        eps: float,
    ) -> tuple[Tensor, Tensor]:
        """The residual stream with a branch added, and its RMS norm."""

    def linear(
        self,
        x: Tensor,
        weight: Weight,
        bias: Tensor | None = None,
        scale: float = 1.0,
        lora: LoraWeights | None = None,
    ) -> Tensor: ...

    def attention(
        self,
        qkv: Tensor,
        cos_sin: Tensor,
        batch: Batch,
        spec: AttentionSpec,
        qk_norms: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        """Norm, clip and rotate, write the cache, and attend. A norm spans its weight's length."""

    def route(
        self,
        x: Tensor,
        weight: Tensor,
        top_k: int,
        scoring: ScoringFunc,
        renormalise: bool,
        override: RoutingOverride | None = None,
        bias: Tensor | None = None,
        skip_top_k: int = 0,
    ) -> Routing:
        """Always in float32. Ties go to the lower id.

        Steering, a bias that is added to the scores for ranking, and passing over each token's
        best experts change only the choices.
        """

    def experts(
        self,
        x: Tensor,
        weights: ExpertWeights,
        routing: Routing | None = None,
        add_to: Tensor | None = None,
    ) -> Tensor:
        """`onto` plus each chosen expert's gated output, added in the order of choice.

        Without a routing, every token goes through the first network.
        """

    def select_rows(self, x: Tensor, rows: Tensor) -> Tensor: ...

    def host_callback(
        self, function: Callable[..., object], *tensors: Tensor, capturable: bool = False
    ) -> None:
        """Call Python in the middle of each step. It may change the tensors in place.

        If it `only_queues` work on their device, a CUDA graph can hold that work in its place.
        """
