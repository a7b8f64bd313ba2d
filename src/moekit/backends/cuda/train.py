"""The GPU's training back end: grouped products in Triton, and row-wise steps that torch fuses."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moekit.backends.cuda.device import Gpu
from moekit.backends.cuda.kernels import moe_permute
from moekit.backends.cuda.kernels.configs import (
    EXPERT_IMBALANCE_FACTOR,
    fit_config_to_shape,
    get_gemm_config,
    get_gemm_config_for_block_m,
    get_wgrad_config,
)
from moekit.backends.cuda.kernels.gemm import grouped_gemm
from moekit.backends.cuda.kernels.gradients import dequantize_weight, grouped_wgrad
from moekit.backends.cuda.weights import CudaWeight
from moekit.ops.autograd.base import TrainingOps
from moekit.ops.autograd.expert_groups import PaddedExpertGroups
from moekit.ops.interface import Weight
from moekit.ops.reference import REFERENCE

ANY_ROW = 2**31 - 1


class CudaTrainingOps(TrainingOps):
    is_synchronous = False
    max_logits_per_chunk = 2**27
    vocab_size_multiple = 64  # cuBLAS is several times slower on rows that are not aligned

    def __init__(self, gpu: Gpu, dtype: torch.dtype) -> None:
        self.gpu, self.dtype, self.device = gpu, dtype, gpu.device
        self._kind = "f32" if dtype == torch.float32 else "bf16"

    def get_tile_rows(self, rows_each: float) -> int:
        return get_gemm_config(self.gpu, self._kind, EXPERT_IMBALANCE_FACTOR * rows_each).block_m

    def add_rms_norm(
        self,
        residual: Tensor,
        hidden: Tensor | None,
        residual_scale: float,
        weight: Tensor,
        eps: float,
    ) -> tuple[Tensor, Tensor]:
        return self.gpu.torch_compile(_add_norm)(
            residual, hidden, residual_scale, weight, eps, self.dtype
        )

    def apply_rope(self, heads: Tensor, rotations: Tensor, count: int) -> Tensor:
        return self.gpu.torch_compile(REFERENCE.apply_rope)(heads, rotations, count)

    def grouped_matmul(
        self,
        groups: PaddedExpertGroups,
        rows: Tensor,
        stack: Weight,
        dgrad: bool = False,
        accumulate_into: Tensor | None = None,
    ) -> Tensor:
        """Blocks are expanded first: with this many rows, that is a small part of the product."""
        floats = dequantize_weight(stack) if isinstance(stack, CudaWeight) else stack
        weight = CudaWeight.from_tensor(floats.to(rows.dtype))
        tile = fit_config_to_shape(
            get_gemm_config_for_block_m(self.gpu, self._kind, groups.tile_rows),
            floats.shape[1 + dgrad],
            rows.shape[1],
        )
        tiles = moe_permute.PermutedLayout(
            groups.choice_rows,
            groups.tile_expert_ids,
            (groups.expert_ends[-1:] // groups.tile_rows).int(),
        )
        out = grouped_gemm(self.gpu, tile, rows, weight, rows.dtype, tiles, dgrad=dgrad)
        return out if accumulate_into is None else accumulate_into.add_(out)

    def grouped_wgrad(self, groups: PaddedExpertGroups, left: Tensor, right: Tensor) -> Tensor:
        tile = get_wgrad_config(
            self.gpu, self._kind, left.shape[1], right.shape[1], groups.tile_rows
        )
        return grouped_wgrad(self.gpu, tile, left, right, groups.expert_ends)

    def combine(self, groups: PaddedExpertGroups, rows: Tensor) -> Tensor:
        """As if each row were an expert, with a gate of one."""
        choices = moe_permute.ExpertSelection(groups.choice_rows, None, ANY_ROW)
        placed = moe_permute.PermutedLayout(
            groups.choice_rows, groups.tile_expert_ids, groups.expert_ends
        )
        gates = torch.ones_like(groups.choice_rows, dtype=torch.float32)
        return moe_permute.unpermute_tokens(rows, choices, ANY_ROW, placed, gates, None)

    def activate(self, z: Tensor, gates: Tensor) -> Tensor:
        return self.gpu.torch_compile(_activate)(z, gates)

    def activate_backward(
        self, z: Tensor, gates: Tensor, d_hidden: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        return self.gpu.torch_compile(_activate_back)(z, gates, d_hidden)

    def cross_entropy(
        self, logits: Tensor, targets: Tensor, weights: Tensor, scale: float
    ) -> tuple[Tensor, Tensor]:
        return self.gpu.torch_compile(_cross_entropy)(logits, targets, weights, scale)


def _add_norm(
    stream: Tensor,
    branch: Tensor | None,
    branch_scale: float,
    weight: Tensor,
    eps: float,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    branch = None if branch is None else branch.float()
    total, normed = REFERENCE.add_rms_norm(stream, branch, branch_scale, weight, eps)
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
