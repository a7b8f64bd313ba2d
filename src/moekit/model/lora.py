"""Low-rank adaptation (LoRA): `W + scale * B @ A`, where only `A` and `B` are trained."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import nn

from moekit.ops.interface import LoraWeights


class LoraLayer(nn.Module):
    """The trainable LoRA weights of one parameter.

    Each part of a fused parameter, such as Q, K and V, may have its own pair, and `parts` lists
    them by their first row. They act as one pair whose `B` is block-diagonal.
    """

    def __init__(self, parts: Mapping[int, LoraWeights], num_rows: int, scale: float) -> None:
        super().__init__()
        self.a = nn.ParameterList(part.a for part in parts.values())
        self.b = nn.ParameterList(part.b for part in parts.values())
        self.first_rows, self.num_rows, self.scale = list(parts), num_rows, scale

    def forward(self) -> LoraWeights:
        if len(self.a) == 1 and self.b[0].shape[-2] == self.num_rows:
            return LoraWeights(self.a[0], self.b[0] * self.scale)
        padded = [
            F.pad(b, (0, 0, first_row, self.num_rows - first_row - b.shape[-2]))
            for first_row, b in zip(self.first_rows, self.b, strict=True)
        ]
        return LoraWeights(torch.cat(list(self.a), -2), torch.cat(padded, -1) * self.scale)
