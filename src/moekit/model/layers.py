"""The modules that hold one weight."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from moekit.ops.interface import LoraWeights, Ops

INIT_STD = 0.02

LoraProvider = Callable[[], LoraWeights]
"""A module, while its factors are being trained."""


def matrix(*shape: int) -> nn.Parameter:
    weight = torch.empty(shape)
    return nn.Parameter(weight if weight.is_meta else weight.normal_(std=INIT_STD))


def lora_weights(adapter: LoraProvider | None) -> LoraWeights | None:
    return None if adapter is None else adapter()


class Linear(nn.Module):
    def __init__(self, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__()
        self.weight = matrix(outputs, inputs)
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None
        self.adapter: LoraProvider | None = None

    def forward(self, x: Tensor, ops: Ops) -> Tensor:
        return ops.linear(x, self.weight, self.bias, lora=lora_weights(self.adapter))


class AddRMSNorm(nn.Module):
    """Adds the previous branch to the residual stream, and normalises it for the next."""

    def __init__(self, width: int, eps: float, branch_scale: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps, self.branch_scale = eps, branch_scale

    def forward(self, stream: Tensor, branch: Tensor | None, ops: Ops) -> tuple[Tensor, Tensor]:
        return ops.add_rms_norm(stream, branch, self.branch_scale, self.weight, self.eps)
