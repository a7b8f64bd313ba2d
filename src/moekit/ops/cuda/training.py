"""The GPU's training back end: grouped products in Triton, and row-wise steps that torch fuses."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moekit.ops.cuda import sorting
from moekit.ops.cuda.gemm import multiply_tiles
from moekit.ops.cuda.gpu import Gpu
from moekit.ops.cuda.gradients import expanded, outer_products
from moekit.ops.cuda.matrices import Matrices
from moekit.ops.cuda.tiles import BUSY_EXPERT, fitted, outer_tile, product_tile, tile_of_height
from moekit.ops.interface import Weight
from moekit.ops.reference import REFERENCE
from moekit.ops.training.groups import Groups
from moekit.ops.training.operations import Training

ANY_ROW = 2**31 - 1


class GpuTraining(Training):
    is_synchronous = False
    logits_at_once = 2**27
    vocabulary_multiple = 64  # cuBLAS is several times slower on rows that are not aligned

    def __init__(self, gpu: Gpu, dtype: torch.dtype) -> None:
        self.gpu, self.dtype, self.device = gpu, dtype, gpu.device
        self._kind = "f32" if dtype == torch.float32 else "bf16"

    def tile(self, rows_each: float) -> int:
        return product_tile(self.gpu, self._kind, BUSY_EXPERT * rows_each).rows

    def add_norm(
        self, stream: Tensor, branch: Tensor | None, branch_scale: float, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        return self.gpu.fused(_add_norm)(stream, branch, branch_scale, weight, eps, self.dtype)

    def rotate(self, heads: Tensor, rotations: Tensor, count: int) -> Tensor:
        return self.gpu.fused(REFERENCE.rotate)(heads, rotations, count)

    def multiply(
        self,
        groups: Groups,
        rows: Tensor,
        stack: Weight,
        back: bool = False,
        onto: Tensor | None = None,
    ) -> Tensor:
        """Blocks are expanded first: with this many rows, that is a small part of the product."""
        floats = expanded(stack) if isinstance(stack, Matrices) else stack
        weight = Matrices.of(floats.to(rows.dtype))
        tile = fitted(
            tile_of_height(self.gpu, self._kind, groups.tile), floats.shape[1 + back], rows.shape[1]
        )
        tiles = sorting.Groups(
            groups.places, groups.owners, (groups.ends[-1:] // groups.tile).int()
        )
        out = multiply_tiles(self.gpu, tile, rows, weight, rows.dtype, tiles, back=back)
        return out if onto is None else onto.add_(out)

    def outer(self, groups: Groups, left: Tensor, right: Tensor) -> Tensor:
        tile = outer_tile(self.gpu, self._kind, left.shape[1], right.shape[1], groups.tile)
        return outer_products(self.gpu, tile, left, right, groups.ends)

    def combine(self, groups: Groups, rows: Tensor) -> Tensor:
        """As if each row were an expert, with a gate of one."""
        choices = sorting.Choices(groups.places, None, ANY_ROW)
        placed = sorting.Groups(groups.places, groups.owners, groups.ends)
        gates = torch.ones_like(groups.places, dtype=torch.float32)
        return sorting.combine(rows, choices, ANY_ROW, placed, gates, None)

    def activate(self, z: Tensor, gates: Tensor) -> Tensor:
        return self.gpu.fused(_activate)(z, gates)

    def activate_back(
        self, z: Tensor, gates: Tensor, d_hidden: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        return self.gpu.fused(_activate_back)(z, gates, d_hidden)

    def cross_entropy(
        self, logits: Tensor, targets: Tensor, weights: Tensor, scale: float
    ) -> tuple[Tensor, Tensor]:
        return self.gpu.fused(_cross_entropy)(logits, targets, weights, scale)


def _add_norm(
    stream: Tensor,
    branch: Tensor | None,
    branch_scale: float,
    weight: Tensor,
    eps: float,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    branch = None if branch is None else branch.float()
    total, normed = REFERENCE.add_norm(stream, branch, branch_scale, weight, eps)
    return total, normed.to(dtype)


def _activate(z: Tensor, gates: Tensor) -> Tensor:
    gate, up = z.float().chunk(2, 1)
    return (F.silu(gate) * up * gates[:, None]).to(z.dtype)


def _activate_back(z: Tensor, gates: Tensor, d_hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    (gate, up), d = z.float().chunk(2, 1), d_hidden.float()
    opening, silu, weighted = gate.sigmoid(), F.silu(gate), d * gates[:, None]
    halves = weighted * up * (opening + silu * (1 - opening)), weighted * silu
    dz = torch.cat([half.to(z.dtype) for half in halves], 1)
    return _activate(z, gates), dz, (d * silu * up).sum(1)


def _cross_entropy(
    logits: Tensor, targets: Tensor, weights: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    normaliser = (logits.float() * scale).logsumexp(1, keepdim=True)
    losses = normaliser - logits.gather(1, targets[:, None]).float() * scale
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    errors = (logits.float() * scale - normaliser).exp() - is_target.float()
    return losses[:, 0], (errors * (weights[:, None] * scale)).to(logits.dtype)
