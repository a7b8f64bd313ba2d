"""What each parameter declares about itself, so that no other code has to guess from its name."""

import math
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from moekit.quant import Shape

INIT_STD = 0.02

ShardedSize = Literal[
    "num_heads",
    "num_kv_heads",
    "moe_intermediate_size",
    "shared_intermediate_size",
    "intermediate_size",
]
"""The sizes in `ModelConfig` that tensor parallelism divides among the ranks."""


class Role(Enum):
    """What a parameter does in the model."""

    EMBEDDING = auto()
    LM_HEAD = auto()
    NORM = auto()
    FFN_NORM = auto()  # The norm whose output the router and the experts read.
    ATTENTION_INPUT = auto()
    ATTENTION_OUTPUT = auto()
    ROUTER = auto()
    ROUTER_BIAS = auto()
    HASH_TABLE = auto()  # Hash routing's table from token id to expert.
    ROUTED_EXPERT = auto()
    SHARED_EXPERT = auto()
    SHARED_EXPERT_GATE = auto()
    DENSE_FFN = auto()


class Part(NamedTuple):
    """One projection's rows in a parameter. Only fused parameters, such as QKV, have several."""

    name: str
    rows: range
    sharded_by: ShardedSize | None = None  # This makes it a column-parallel linear layer.
    rope_head_dim: int = 0  # This is set if RoPE rotates its output, as some files reorder those.


@dataclass(frozen=True, kw_only=True)
class ParamSpec:
    """The declaration of one parameter: a vector, a matrix, or a stack of matrices."""

    role: Role
    shape: Shape
    parts: tuple[Part, ...]
    quantized: bool = False  # If not, it is float32 in every weight format.
    gated: bool = False  # Its two parts are the gate and up projections of a gated activation.
    columns_sharded_by: ShardedSize | None = None  # This makes it a row-parallel linear layer.
    lora_attribute: str | None = None  # The attribute of its module that holds its LoRA layer.
    init: Literal["normal", "zeros", "ones", "identity", "one_hot"] = "normal"
    trainable: bool = True
    weight_decay: bool = True  # Norms and biases are exempt from it.

    # `parameter_specs` fills these in, since a module does not know its place in the model.
    name: str = ""
    layer: int | None = None

    @property
    def layer_prefix(self) -> str:
        return "" if self.layer is None else f"layers.{self.layer}."

    @property
    def key(self) -> str:
        """The name without the layer's prefix, by which the families' tables list it."""
        return self.name.removeprefix(self.layer_prefix)

    @property
    def lora_path(self) -> str | None:
        """The path from the model to this parameter's LoRA layer, if it can have one."""
        return self.lora_attribute and f"{self.name.rpartition('.')[0]}.{self.lora_attribute}"

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def row_axis(self) -> int:
        """The axis along which `parts` lie. A vector's rows are its elements."""
        return max(len(self.shape) - 2, 0)

    @property
    def is_routed_expert(self) -> bool:
        return self.role is Role.ROUTED_EXPERT

    @property
    def is_router(self) -> bool:
        return self.role in (Role.ROUTER, Role.ROUTER_BIAS, Role.SHARED_EXPERT_GATE)


def one_part(num_rows: int, sharded_by: ShardedSize | None = None) -> tuple[Part]:
    """Return the `parts` of a parameter that is not fused."""
    return (Part("", range(num_rows), sharded_by),)


def create_parameter(spec: ParamSpec) -> nn.Parameter:
    """Initialise a parameter as its spec says, and attach the spec to it."""
    values = torch.empty(spec.shape)
    if values.is_meta:
        pass
    elif spec.init == "normal":
        values.normal_(std=INIT_STD)
    elif spec.init == "identity":
        nn.init.eye_(values)
    elif spec.init == "one_hot":
        values.copy_(F.one_hot(torch.randperm(len(values)) % spec.shape[1], spec.shape[1]))
    else:
        values.fill_(1 if spec.init == "ones" else 0)
    parameter = nn.Parameter(values)
    vars(parameter)["spec"] = spec
    return parameter
