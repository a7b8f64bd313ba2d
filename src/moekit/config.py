"""`ModelConfig`, which describes the architecture of a model of any family."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, astuple, dataclass
from typing import Any, Literal

from moekit.errors import MoekitError

SERIALIZED_NAMES = {
    "hidden_size": "width",
    "num_layers": "layers",
    "max_position_embeddings": "context",
    "tie_word_embeddings": "tied",
    "num_heads": "heads",
    "num_kv_heads": "kv_heads",
    "head_dim": "head_size",
    "sliding_windows": "windows",
    "num_experts": "experts",
    "top_k": "chosen",
    "moe_intermediate_size": "expert_width",
    "norm_topk_prob": "renormalise",
    "shared_intermediate_size": "shared_width",
    "shared_expert_gate": "shared_gate",
    "hash_routing": "hashed",
    "intermediate_size": "dense_width",
}
"""The keys under which stored configs, `run.json` and `moekit info --json` hold these fields."""

OPTIONAL_FIELDS = ("activation", "local_experts", "mla", "yarn")
"""These are serialised only if they are set, so that other models' stored runs still match."""


@dataclass(frozen=True)
class RopeScaling:
    """Linear RoPE scaling, which divides every frequency by `factor`, or Llama 3's variant.

    Llama 3 leaves wavelengths below `short_wavelength` alone, scales those above `long_wavelength`,
    and blends between the two.
    """

    factor: float
    short_wavelength: float = 0.0
    long_wavelength: float = 0.0


@dataclass(frozen=True, kw_only=True)
class YarnScaling:
    """YaRN (arXiv 2309.00071), which extends the context by dividing RoPE's low frequencies.

    A pair that turns more than `beta_fast` times in the original context is left alone, one that
    turns fewer than `beta_slow` times is divided by `factor`, and those between are blended.
    """

    factor: float
    original_max_position_embeddings: float
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    attention_factor: float = 1.0  # The rotated queries and keys are each multiplied by this.
    truncate: bool = True  # The ramp between the two scalings starts and ends on whole pairs.


@dataclass(frozen=True, kw_only=True)
class MlaConfig:
    """The sizes of multi-head latent attention. The rest of a `head_dim` has no RoPE."""

    kv_lora_rank: int
    qk_rope_head_dim: int
    v_head_dim: int


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """A family's file in `checkpoint/families/` fills this in from `config.json`."""

    family: str
    vocab_size: int
    hidden_size: int
    num_layers: int
    max_position_embeddings: int
    norm_eps: float = 1e-5
    tie_word_embeddings: bool = False

    num_heads: int
    num_kv_heads: int
    head_dim: int
    rope_theta: float = 1e6
    rope_scaling: RopeScaling | None = None
    sliding_windows: tuple[int | None, ...] = (None,)  # The pattern repeats over the layers.
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: Literal["head", "projection"] | None = None
    clip_qkv: float | None = None

    num_experts: int = 0
    top_k: int = 0
    moe_intermediate_size: int = 0
    norm_topk_prob: bool = True
    shared_intermediate_size: int = 0  # This is the total over all shared experts.
    shared_expert_gate: bool = False
    router_bias: bool = False
    hash_routing: bool = False  # A token's id alone decides its expert.
    dense_layers: tuple[int, ...] = ()
    intermediate_size: int = 0  # This is the size of the FFN in the dense layers.

    embedding_scale: float = 1.0
    attention_scale: float | None = None  # The default is `head_dim ** -0.5`.
    residual_scale: float = 1.0
    logit_scale: float = 1.0

    activation: Literal["silu", "gelu_tanh"] = "silu"
    mla: MlaConfig | None = None
    yarn: YarnScaling | None = None
    local_experts: int | None = None  # Under expert parallelism, this rank holds only so many.

    def __post_init__(self) -> None:
        if fault := next(self._iter_faults(), None):
            raise MoekitError(f"The model's shape is impossible: {fault}. Correct its config.")

    def _iter_faults(self) -> Iterator[str]:
        positive = ["vocab_size", "hidden_size", "num_layers", "max_position_embeddings"]
        positive += ["num_heads", "num_kv_heads", "head_dim", "norm_eps", "rope_theta"]
        if self.dense_layers:
            positive += ["intermediate_size"]
        if self.num_moe_layers:
            positive += ["num_experts", "top_k", "moe_intermediate_size"]
        for name in positive:
            if not getattr(self, name) > 0:
                yield f"{name} is {getattr(self, name)}"
        if self.num_heads % self.num_kv_heads:
            yield f"{self.num_heads} heads cannot share {self.num_kv_heads} key-value heads"
        if self.mla and not (min(astuple(self.mla)) > 0 and self.rotary_dim < self.head_dim):
            yield "a size of its latent attention is not positive"
        if self.yarn and not self.rope_theta > 1:
            yield "YaRN needs a rope_theta above 1"
        if self.rotary_dim % 2:
            yield f"RoPE cannot pair up a head of size {self.rotary_dim}"
        if self.top_k > self.num_experts:
            yield f"{self.top_k} experts cannot be chosen from {self.num_experts}"
        if any(window is not None and window < 1 for window in self.sliding_windows):
            yield "the sliding window is not positive"
        if self.activation not in ("silu", "gelu_tanh"):
            yield f"the activation {self.activation!r} is not silu or gelu_tanh"

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "ModelConfig":
        """Build a config from the result of `to_dict`, which may have passed through JSON."""
        names = {key: name for name, key in SERIALIZED_NAMES.items()}
        fields: dict[str, Any] = {
            names.get(k, k): tuple(v) if isinstance(v, list) else v for k, v in values.items()
        }
        for name, nested in (
            ("rope_scaling", RopeScaling),
            ("mla", MlaConfig),
            ("yarn", YarnScaling),
        ):
            if fields.get(name):
                fields[name] = nested(**fields[name])
        return cls(**fields)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields under their serialised names, which never change."""
        return {
            SERIALIZED_NAMES.get(name, name): value
            for name, value in asdict(self).items()
            if name not in OPTIONAL_FIELDS or value != getattr(ModelConfig, name)
        }

    @property
    def rotary_dim(self) -> int:
        """The number of each head's dimensions that RoPE rotates."""
        return self.mla.qk_rope_head_dim if self.mla else self.head_dim

    @property
    def num_moe_layers(self) -> int:
        return self.num_layers - len(self.dense_layers)

    @property
    def num_experts_on_rank(self) -> int:
        """The number of each layer's experts whose weights this process holds."""
        return self.num_experts if self.local_experts is None else self.local_experts

    def sliding_window(self, layer: int) -> int | None:
        return self.sliding_windows[layer % len(self.sliding_windows)]
