"""The operations that all of the model's arithmetic goes through.

Activations are `[tokens, width]`. `reference.py` is the specification of each result.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Protocol

from torch import Tensor

from moekit.ops.batch import Batch, Steering

Weight = Any
"""A matrix `[out, in]` or a stack of them: a tensor, or the back end's packed form of one."""

Scoring = Literal["softmax", "sigmoid"]


class Routing(NamedTuple):
    ids: Tensor  # [tokens, chosen], best first; -1 skips a choice
    gates: Tensor  # [tokens, chosen], float32
    scores: Tensor  # [tokens, experts], float32


class Factors(NamedTuple):
    """An adapter, which adds `b @ a` to a matrix, or to each of a stack."""

    a: Weight  # [..., rank, in]
    b: Weight  # [..., out, rank]


class ExpertWeights(NamedTuple):
    """SwiGLU networks, stacked `[slots, out, in]`."""

    gate: Weight
    up: Weight
    down: Weight
    slots: Tensor | None = None  # each expert's slot, or -1 to skip it; by default, its id
    gate_up_factors: Factors | None = None  # the gate's rows, then the up projection's
    down_factors: Factors | None = None


class AttentionSpec(NamedTuple):
    layer: int
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int | None = None
    clip: float | None = None
    norm_eps: float = 0.0


class Ops(Protocol):
    def embed(self, ids: Tensor, table: Weight, scale: float) -> Tensor: ...

    def rotations(self, positions: Tensor, frequencies: Tensor) -> Tensor:
        """RoPE's cosines, then its sines: `[tokens, head size]`."""

    def add_norm(
        self, stream: Tensor, branch: Tensor | None, branch_scale: float, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        """The residual stream with a branch added, and its RMS norm."""

    def linear(
        self,
        x: Tensor,
        weight: Weight,
        bias: Tensor | None = None,
        scale: float = 1.0,
        factors: Factors | None = None,
    ) -> Tensor: ...

    def attention(
        self,
        qkv: Tensor,
        rotations: Tensor,
        batch: Batch,
        spec: AttentionSpec,
        qk_norms: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        """Norm, clip and rotate, write the cache, and attend. A norm spans its weight's length."""

    def route(
        self,
        x: Tensor,
        weight: Tensor,
        chosen: int,
        scoring: Scoring,
        renormalise: bool,
        steering: Steering | None = None,
        bias: Tensor | None = None,
        passed_over: int = 0,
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
        onto: Tensor | None = None,
    ) -> Tensor:
        """`onto` plus each chosen expert's gated output, added in the order of choice.

        Without a routing, every token goes through the first network.
        """

    def select(self, x: Tensor, rows: Tensor) -> Tensor: ...

    def on_host(
        self, function: Callable[..., object], *tensors: Tensor, only_queues: bool = False
    ) -> None:
        """Call Python in the middle of each step. It may change the tensors in place.

        If it `only_queues` work on their device, a CUDA graph can hold that work in its place.
        """
