"""The operations through which all of the model's arithmetic goes.

Activations are `[num_tokens, features]`. `reference.py` specifies the result of each operation.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from moekit.ops.batch import Batch, RoutingOverride
from moekit.ops.specs import SWIGLU, ActivationSpec, AttentionSpec, MlaSpec, RouterSpec

Weight = Any
"""A matrix `[out, in]` or a stack of matrices, as a tensor or in a backend's packed layout."""


class Routing(NamedTuple):
    """A router's output for each token."""

    ids: Tensor  # [num_tokens, top_k], best first. An id of -1 skips that choice.
    gates: Tensor  # [num_tokens, top_k], float32
    scores: Tensor  # [num_tokens, num_experts], float32


class LoraWeights(NamedTuple):
    """The LoRA matrices that add `b @ a` to a weight, or to each matrix of a stack."""

    a: Weight  # [..., lora_rank, in]
    b: Weight  # [..., out, lora_rank]


class ExpertWeights(NamedTuple):
    """A stack of gated feed-forward networks, with one slot for each expert that is held."""

    gate_up: Weight  # [slots, 2 * intermediate_size, hidden_size], with the gate projection first
    down: Weight  # [slots, hidden_size, intermediate_size]
    expert_map: Tensor | None = None  # Each expert's slot, or -1 to skip it. The default is its id.
    gate_up_lora: LoraWeights | None = None
    down_lora: LoraWeights | None = None
    activation: ActivationSpec = SWIGLU


class MlaWeights(NamedTuple):
    """The weights that latent attention applies to the latent."""

    kv_a_norm: Tensor
    kv_b: Weight  # [num_heads * (qk_nope_head_dim + v_head_dim), kv_lora_rank]
    kv_b_lora: LoraWeights | None = None


class Ops(Protocol):
    """What a backend provides to the model."""

    def embed(self, ids: Tensor, table: Weight, scale: float) -> Tensor:
        """Look up each token's row of `table`, and multiply it by `scale`."""

    def rope_cos_sin(self, positions: Tensor, inv_freq: Tensor) -> Tensor:
        """Return RoPE's cosines and then its sines, as `[num_tokens, rotary_dim]`."""

    def add_rms_norm(
        self,
        residual: Tensor,
        hidden: Tensor | None,
        residual_scale: float,
        weight: Tensor,
        eps: float,
    ) -> tuple[Tensor, Tensor]:
        """Return the residual stream with `residual_scale * hidden` added, and its RMSNorm."""

    def linear(
        self,
        x: Tensor,
        weight: Weight,
        bias: Tensor | None = None,
        scale: float = 1.0,
        lora: LoraWeights | None = None,
    ) -> Tensor:
        """Return `scale * (x @ weight.T + bias)`, with any LoRA weights added to `weight`."""

    def attention(
        self,
        qkv: Tensor,
        cos_sin: Tensor,
        batch: Batch,
        spec: AttentionSpec,
        qk_norms: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        """Apply QK-norm, clipping and RoPE, write the KV cache, and attend causally.

        A norm covers one head or the whole projection, according to the length of its weight.
        """

    def latent_attention(
        self, q_kv: Tensor, cos_sin: Tensor, batch: Batch, spec: MlaSpec, weights: MlaWeights
    ) -> Tensor:
        """Normalise the latent, apply RoPE, write both to the KV cache, and attend causally.

        A row of `q_kv` holds each head's query, the latent, and the shared key. RoPE rotates that
        key and the end of each query, in neighbouring pairs.
        """

    def route(
        self,
        x: Tensor,
        weight: Tensor,
        spec: RouterSpec,
        bias: Tensor | None = None,
        override: RoutingOverride | None = None,
    ) -> Routing:
        """Select each token's top-k experts, always in float32. A tie goes to the lower id.

        `bias` is added to the scores only to rank them. Like `override` and `spec.skip_top_k`, it
        changes which experts are selected, but not their scores.
        """

    def experts(
        self,
        x: Tensor,
        weights: ExpertWeights,
        routing: Routing | None = None,
        add_to: Tensor | None = None,
    ) -> Tensor:
        """Return `add_to` plus each selected expert's gated output, summed in top-k order.

        Without `routing`, every token goes through the first network of the stack.
        """

    def select_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        """Return `x[rows]`."""

    def host_callback(
        self, function: Callable[..., object], *tensors: Tensor, capturable: bool = False
    ) -> None:
        """Call Python in the middle of every step. The function may change `tensors` in place.

        A `capturable` function only queues work on their device, so a CUDA graph can record it.
        """
