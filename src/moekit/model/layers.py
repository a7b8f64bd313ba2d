"""The building blocks that hold one weight: linear layers, norms and lookup tables."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor, nn

from moekit.model.specs import ParamSpec, Part, Role, ShardedSize, create_parameter, one_part
from moekit.ops.interface import LoraWeights, Ops

LoraProvider = Callable[[], LoraWeights]
"""Gives a weight's LoRA matrices. It is a `LoraLayer` in training, and a constant in inference."""


def lora_weights(adapter: LoraProvider | None) -> LoraWeights | None:
    return None if adapter is None else adapter()


def create_norm_weight(size: int, role: Role = Role.NORM) -> nn.Parameter:
    spec = ParamSpec(
        role=role, shape=(size,), parts=one_part(size), init="ones", weight_decay=False
    )
    return create_parameter(spec)


def create_vocab_table(role: Role, vocab_size: int, num_columns: int) -> nn.Parameter:
    """Create a matrix with a row for each token, such as the embedding or the LM head."""
    spec = ParamSpec(
        role=role, shape=(vocab_size, num_columns), parts=one_part(vocab_size), quantized=True
    )
    if role is Role.HASH_TABLE:
        spec = replace(spec, init="one_hot", trainable=False)
    return create_parameter(spec)


class Linear(nn.Module):
    """A linear layer whose outputs are its `parts`, one after another."""

    def __init__(
        self,
        role: Role,
        in_features: int,
        parts: tuple[Part, ...],
        has_bias: bool = False,
        columns_sharded_by: ShardedSize | None = None,
    ) -> None:
        super().__init__()
        out_features = parts[-1].rows.stop
        self.weight = create_parameter(
            ParamSpec(
                role=role,
                shape=(out_features, in_features),
                parts=parts,
                quantized=True,
                columns_sharded_by=columns_sharded_by,
                lora_attribute="adapter",
            )
        )
        bias_spec = ParamSpec(
            role=role, shape=(out_features,), parts=parts, init="zeros", weight_decay=False
        )
        self.bias = create_parameter(bias_spec) if has_bias else None
        self.adapter: LoraProvider | None = None

    def forward(self, x: Tensor, ops: Ops) -> Tensor:
        return ops.linear(x, self.weight, self.bias, 1.0, lora_weights(self.adapter))


class AddRMSNorm(nn.Module):
    """Adds the previous sublayer's output to the residual stream, and normalises the sum."""

    def __init__(
        self, hidden_size: int, eps: float, residual_scale: float, role: Role = Role.NORM
    ) -> None:
        super().__init__()
        self.weight = create_norm_weight(hidden_size, role)
        self.eps, self.residual_scale = eps, residual_scale

    def forward(self, residual: Tensor, hidden: Tensor | None, ops: Ops) -> tuple[Tensor, Tensor]:
        return ops.add_rms_norm(residual, hidden, self.residual_scale, self.weight, self.eps)
