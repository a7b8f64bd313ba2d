"""Low-rank adaptation: `W + scale * B @ A`, where only `A` and `B` are trained."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import nn

from moekit.ops.interface import LoraWeights


class LoraLayer(nn.Module):
    """Runs of a matrix's rows may have factors of their own, as queries, keys and values do.

    `parts` gives them by their first row. They act as one pair, whose `B` has blocks of zeros.
    """

    def __init__(self, parts: Mapping[int, LoraWeights], rows: int, scale: float) -> None:
        super().__init__()
        self.a = nn.ParameterList(part.a for part in parts.values())
        self.b = nn.ParameterList(part.b for part in parts.values())
        self.firsts, self.rows, self.scale = list(parts), rows, scale

    def forward(self) -> LoraWeights:
        if len(self.a) == 1 and self.b[0].shape[-2] == self.rows:
            return LoraWeights(self.a[0], self.b[0] * self.scale)
        placed = [
            F.pad(b, (0, 0, first, self.rows - first - b.shape[-2]))
            for first, b in zip(self.firsts, self.b, strict=True)
        ]
        return LoraWeights(torch.cat([*self.a], -2), torch.cat(placed, -1) * self.scale)
