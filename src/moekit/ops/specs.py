"""The settings that a layer declares for its operations. Every backend reads them by name."""

from typing import Literal, NamedTuple

import torch.nn.functional as F
from torch import Tensor


class CacheSpec(NamedTuple):
    """What one layer keeps in the KV cache for each token. The backend chooses the layout.

    A `kv` layer keeps a key and a value for each head. A `latent` layer keeps only a key, whose
    first `value_dim` elements are also the value.
    """

    kind: Literal["kv", "latent"]
    num_kv_heads: int
    key_dim: int
    value_dim: int
    sliding_window: int | None = None

    @property
    def elements_per_token(self) -> int:
        own_value_dim = self.value_dim if self.kind == "kv" else 0
        return self.num_kv_heads * (self.key_dim + own_value_dim)


class AttentionSpec(NamedTuple):
    """One layer of multi-head or grouped-query attention (GQA)."""

    layer: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float  # The attention scores are multiplied by this before the softmax.
    sliding_window: int | None = None
    clip_qkv: float | None = None
    norm_eps: float = 0.0  # This is the epsilon of QK-norm, if the layer has it.

    @property
    def cache(self) -> CacheSpec:
        return CacheSpec("kv", self.num_kv_heads, self.head_dim, self.head_dim, self.sliding_window)


class MlaSpec(NamedTuple):
    """One layer of multi-head latent attention (MLA)."""

    layer: int
    num_heads: int
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int
    scale: float  # The attention scores are multiplied by this before the softmax.
    rope_factor: float  # The rotated parts of the queries and keys are each multiplied by this.
    norm_eps: float

    @property
    def qk_head_dim(self) -> int:
        return self.qk_nope_head_dim + self.qk_rope_head_dim

    @property
    def q_size(self) -> int:
        return self.num_heads * self.qk_head_dim

    @property
    def cache(self) -> CacheSpec:
        return CacheSpec("latent", 1, self.kv_lora_rank + self.qk_rope_head_dim, self.kv_lora_rank)


class RouterSpec(NamedTuple):
    """How a router turns its logits into the top-k experts and their gates."""

    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    renormalize: bool = True  # The gates of the top-k are scaled to sum to one.
    skip_top_k: int = 0  # An ablation skips this many of each token's best experts.


class ActivationSpec(NamedTuple):
    """The gated activation of a feed-forward network: SwiGLU with `silu`, or else GeGLU."""

    function: Literal["silu", "gelu_tanh"] = "silu"

    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:
        if self.function == "silu":
            return F.silu(gate) * up
        return F.gelu(gate, approximate="tanh") * up


SWIGLU = ActivationSpec("silu")
"""The activation that every backend has a fused kernel for."""
