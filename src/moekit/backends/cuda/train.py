"""Training on a GPU: grouped matmuls in Triton, and row-wise operations in `torch.compile`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moekit.backends.cuda.device import Gpu
from moekit.backends.cuda.kernels.configs import (
    EXPERT_IMBALANCE_FACTOR,
    fit_config_to_shape,
    get_gemm_config,
    get_gemm_config_for_block_m,
    get_wgrad_config,
)
from moekit.backends.cuda.kernels.gemm import grouped_gemm
from moekit.backends.cuda.kernels.gradients import dequantize_weight, grouped_wgrad
from moekit.backends.cuda.kernels.moe_permute import (
    ExpertSelection,
    PermutedLayout,
    unpermute_tokens,
)
from moekit.backends.cuda.weights import CudaWeight
from moekit.ops.autograd.base import TrainingOps
from moekit.ops.autograd.expert_groups import PaddedExpertGroups
from moekit.ops.interface import Weight
from moekit.ops.reference import REFERENCE

MAX_ROWS = 2**31 - 1
"""A bound on row indices that every row passes."""


class CudaTrainingOps(TrainingOps):
    """The differentiable operations for a GPU."""

    is_synchronous = False
    max_logits_per_chunk = 2**27
    vocab_size_multiple = 64  # cuBLAS is several times slower on rows that are not aligned.

    def __init__(self, gpu: Gpu, dtype: torch.dtype) -> None:
        self.gpu = gpu
        self.dtype = dtype
        self.device = gpu.device
        self._quant_type = "f32" if dtype == torch.float32 else "bf16"

    def get_tile_rows(self, rows_per_expert: float) -> int:
        num_rows = EXPERT_IMBALANCE_FACTOR * rows_per_expert
        return get_gemm_config(self.gpu, self._quant_type, num_rows).block_m

    def add_rms_norm(
        self,
        residual: Tensor,
        hidden: Tensor | None,
        residual_scale: float,
        weight: Tensor,
        eps: float,
    ) -> tuple[Tensor, Tensor]:
        return self.gpu.torch_compile(_add_rms_norm)(
            residual, hidden, residual_scale, weight, eps, self.dtype
        )

    def apply_rope(self, heads: Tensor, cos_sin: Tensor, num_heads: int) -> Tensor:
        return self.gpu.torch_compile(REFERENCE.apply_rope)(heads, cos_sin, num_heads)

    def grouped_matmul(
        self,
        groups: PaddedExpertGroups,
        rows: Tensor,
        stack: Weight,
        dgrad: bool = False,
        accumulate_into: Tensor | None = None,
    ) -> Tensor:
        """Quantised weights are dequantised first, which costs little beside so many rows."""
        floats = dequantize_weight(stack) if isinstance(stack, CudaWeight) else stack
        weight = CudaWeight.from_tensor(floats.to(rows.dtype))
        config = get_gemm_config_for_block_m(self.gpu, self._quant_type, groups.tile_rows)
        config = fit_config_to_shape(config, n=floats.shape[2 if dgrad else 1], k=rows.shape[1])
        num_tiles = (groups.expert_ends[-1:] // groups.tile_rows).int()
        layout = PermutedLayout(groups.choice_rows, groups.tile_expert_ids, num_tiles)
        out = grouped_gemm(self.gpu, config, rows, weight, rows.dtype, layout, dgrad=dgrad)
        return out if accumulate_into is None else accumulate_into.add_(out)

    def grouped_wgrad(self, groups: PaddedExpertGroups, left: Tensor, right: Tensor) -> Tensor:
        m, n = left.shape[1], right.shape[1]
        config = get_wgrad_config(self.gpu, self._quant_type, m, n, groups.tile_rows)
        return grouped_wgrad(self.gpu, config, left, right, groups.expert_ends)

    def combine(self, groups: PaddedExpertGroups, rows: Tensor) -> Tensor:
        """Sum each token's rows with the unpermute kernel, as if each row were an expert."""
        selection = ExpertSelection(groups.choice_rows, None, MAX_ROWS)
        layout = PermutedLayout(groups.choice_rows, groups.tile_expert_ids, groups.expert_ends)
        gates = torch.ones_like(groups.choice_rows, dtype=torch.float32)
        return unpermute_tokens(rows, selection, MAX_ROWS, layout, gates, None)

    def activate(self, gate_up: Tensor, gates: Tensor) -> Tensor:
        return self.gpu.torch_compile(_swiglu)(gate_up, gates)

    def activate_backward(
        self, gate_up: Tensor, gates: Tensor, d_hidden: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        return self.gpu.torch_compile(_swiglu_backward)(gate_up, gates, d_hidden)

    def cross_entropy(
        self, logits: Tensor, targets: Tensor, weights: Tensor, scale: float
    ) -> tuple[Tensor, Tensor]:
        return self.gpu.torch_compile(_cross_entropy)(logits, targets, weights, scale)


def _add_rms_norm(
    residual: Tensor,
    hidden: Tensor | None,
    residual_scale: float,
    weight: Tensor,
    eps: float,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    hidden = None if hidden is None else hidden.float()
    residual, normed = REFERENCE.add_rms_norm(residual, hidden, residual_scale, weight, eps)
    return residual, normed.to(dtype)


def _swiglu(gate_up: Tensor, gates: Tensor) -> Tensor:
    """Apply SwiGLU, and scale each row by its routing weight in `gates`."""
    gate_proj, up_proj = gate_up.float().chunk(2, 1)
    return (F.silu(gate_proj) * up_proj * gates[:, None]).to(gate_up.dtype)


def _swiglu_backward(
    gate_up: Tensor, gates: Tensor, d_hidden: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the recomputed output of `_swiglu`, and the gradients of its two arguments."""
    gate_proj, up_proj = gate_up.float().chunk(2, 1)
    d_hidden = d_hidden.float()
    sigmoid = gate_proj.sigmoid()
    silu = F.silu(gate_proj)
    d_swiglu = d_hidden * gates[:, None]
    d_gate_proj = d_swiglu * up_proj * (sigmoid + silu * (1 - sigmoid))
    d_up_proj = d_swiglu * silu
    d_gate_up = torch.cat([d_gate_proj.to(gate_up.dtype), d_up_proj.to(gate_up.dtype)], 1)
    return _swiglu(gate_up, gates), d_gate_up, (d_hidden * silu * up_proj).sum(1)


def _cross_entropy(
    logits: Tensor, targets: Tensor, weights: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    lse = (logits.float() * scale).logsumexp(1, keepdim=True)
    losses = lse - logits.gather(1, targets[:, None]).float() * scale
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    d_logits = (logits.float() * scale - lse).exp() - is_target.float()
    return losses[:, 0], (d_logits * (weights[:, None] * scale)).to(logits.dtype)
