"""One description of a model's shape, which covers every family."""

from dataclasses import dataclass
from typing import Literal

from moekit.errors import MoekitError


@dataclass(frozen=True)
class RopeScaling:
    """Slow rotations are divided by `factor`: all of them, or Llama 3's blend by wavelength."""

    factor: float
    short_wavelength: float = 0.0
    long_wavelength: float = 0.0


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    family: str
    vocab_size: int
    width: int
    layers: int
    context: int
    norm_eps: float = 1e-5
    tied: bool = False

    heads: int
    kv_heads: int
    head_size: int
    rope_theta: float = 1e6
    rope_scaling: RopeScaling | None = None
    windows: tuple[int | None, ...] = (None,)  # repeated over the layers
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: Literal["head", "projection"] | None = None
    clip_qkv: float | None = None

    experts: int = 0
    chosen: int = 0
    expert_width: int = 0
    renormalise: bool = True
    shared_width: int = 0
    shared_gate: bool = False
    router_bias: bool = False
    hashed: bool = False  # a token's id alone decides its expert
    dense_layers: tuple[int, ...] = ()
    dense_width: int = 0

    embedding_scale: float = 1.0
    attention_scale: float | None = None  # by default, one over the root of the head size
    residual_scale: float = 1.0
    logit_scale: float = 1.0

    def __post_init__(self) -> None:
        sizes = ["vocab_size", "width", "layers", "context", "heads", "kv_heads", "head_size"]
        sizes += ["norm_eps", "rope_theta"]
        sizes += ["dense_width"] if self.dense_layers else []
        sizes += ["experts", "chosen", "expert_width"] if self.sparse_layers else []
        faults = [
            f"{name} is {getattr(self, name)}" for name in sizes if not getattr(self, name) > 0
        ]
        if self.kv_heads > 0 and self.heads % self.kv_heads:
            faults.append(f"{self.heads} heads cannot share {self.kv_heads} key-value heads")
        if self.head_size % 2:
            faults.append(f"RoPE cannot pair up a head of size {self.head_size}")
        if self.chosen > self.experts:
            faults.append(f"{self.chosen} experts cannot be chosen from {self.experts}")
        if any(window is not None and window < 1 for window in self.windows):
            faults.append("the sliding window is not positive")
        if faults:
            raise MoekitError(f"The model's shape is impossible: {faults[0]}. Correct its config.")

    @property
    def sparse_layers(self) -> int:
        return self.layers - len(self.dense_layers)

    @property
    def held_experts(self) -> int:
        """Those of a layer whose weights this process has."""
        return self.experts

    @property
    def qkv_rows(self) -> dict[str, range]:
        """Where the queries, keys and values lie in a layer's one projection."""
        q, kv = self.heads * self.head_size, self.kv_heads * self.head_size
        return {"q": range(q), "k": range(q, q + kv), "v": range(q + kv, q + 2 * kv)}

    def window(self, layer: int) -> int | None:
        return self.windows[layer % len(self.windows)]
