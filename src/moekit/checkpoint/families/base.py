"""What a family declares: its config, its tensor names, its GGUF metadata and its adapters."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field

from moekit.checkpoint.config_reader import ConfigReader, JsonDict
from moekit.config import ModelConfig
from moekit.quant import Shape


@dataclass(frozen=True, kw_only=True)
class GgufMapping:
    """How a family differs from the common metadata in `checkpoint/gguf/hparams.py`."""

    architecture: str
    interleaves_rope: bool = False  # The converter puts each pair that RoPE rotates side by side.
    needs_lm_head: bool = False  # llama.cpp cannot tie the LM head to the embedding.

    matches: Callable[[ConfigReader], bool] = lambda metadata: True
    """Tells whether a file of this architecture is this family's, where several share it."""

    read: Callable[[ConfigReader, Mapping[str, Shape]], JsonDict] = lambda metadata, shapes: {}
    """Gives the further fields of `config.json`, from the metadata and the tensors' shapes."""

    write: Callable[[ModelConfig], JsonDict] = lambda config: {}
    """Gives the further metadata keys, without the architecture's prefix."""

    unsupported: Callable[[ModelConfig], Mapping[str, bool]] = lambda config: {}
    """Lists features that llama.cpp's code for the family lacks, and whether a model has each."""


@dataclass(frozen=True, kw_only=True)
class Family:
    """One `model_type` of `config.json`. Standard names are those in `tensor_layouts.py`."""

    model_type: str
    transformers_class: str

    parse_config: Callable[[ConfigReader], JsonDict]
    """Gives the fields of `ModelConfig` from `config.json`."""

    export_config: Callable[[ModelConfig], JsonDict] | None = None
    """Gives `config.json` for a model whose shape moekit has made or changed."""

    supported_values: Mapping[str, Container[object]] = field(default_factory=dict)
    """Adds to, or overrides, the values that `decoder.SUPPORTED_VALUES` accepts."""

    tensor_names: Mapping[str, str] = field(default_factory=dict)
    """The tensor's name for each parameter that the standard decoder lacks."""

    renames: Mapping[str, str] = field(default_factory=dict)
    """Maps pieces of the standard tensor names to those in the family's checkpoints."""

    aliases: Mapping[str, str] = field(default_factory=dict)
    """Maps regular expressions for other spellings, which are only read, to the standard ones."""

    peft_renames: Mapping[str, str] = field(default_factory=dict)
    """Maps pieces of the standard names to those of transformers' modules, which PEFT targets."""

    stacks_experts: bool = False  # Its checkpoints hold all of a layer's experts in one tensor.
    is_native: bool = False  # It is moekit's own config format.
    gguf: GgufMapping | None = None

    router_aux_loss_coef: float | None = None
    """transformers' default, in families that use its load-balancing loss and not DeepSeek's.

    `training/load_balancing.py` computes both losses.
    """

    get_warnings: Callable[[ModelConfig], list[str]] = lambda config: []
    """Gives the known mistakes in a config, which `moekit info` shows."""

    upcycled_fields: Mapping[str, object] = field(default_factory=dict)
    """Further fields of `config.json` for a dense model that is upcycled into this family."""

    @property
    def identity(self) -> JsonDict:
        """The fields by which `config.json` names this family."""
        return {"architectures": [self.transformers_class], "model_type": self.model_type}


def rename(name: str, renames: Mapping[str, str]) -> str:
    """Replace each key of `renames` in a tensor's name by its value, in order."""
    for old, new in renames.items():
        name = name.replace(old, new)
    return name
