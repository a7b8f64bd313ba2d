"""The operations, as launches of kernels. None of them waits for the GPU."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moekit.backends.cuda.device import Gpu
from moekit.backends.cuda.kernels import rowwise
from moekit.backends.cuda.kernels.attention import paged_attention
from moekit.backends.cuda.kernels.configs import (
    EXPERT_IMBALANCE_FACTOR,
    MAX_GEMV_TOKENS,
    get_gemm_config,
    get_lora_gemm_config,
)
from moekit.backends.cuda.kernels.gemm import grouped_gemm
from moekit.backends.cuda.kernels.gemv import grouped_gemv
from moekit.backends.cuda.kernels.gradients import dequantize_weight
from moekit.backends.cuda.kernels.kv_cache import rope_and_write_kv_cache
from moekit.backends.cuda.kernels.moe_permute import (
    ExpertSelection,
    permute_tokens,
    unpermute_tokens,
)
from moekit.backends.cuda.kernels.routing import select_experts
from moekit.backends.cuda.weights import CudaWeight
from moekit.ops.batch import Batch, RoutingOverride
from moekit.ops.fallback import ReferenceFallback, map_operands, note_fallback
from moekit.ops.interface import ExpertWeights, LoraWeights, Routing
from moekit.ops.reference import REFERENCE
from moekit.ops.specs import SWIGLU, AttentionSpec, RouterSpec

Matmul = Callable[[Tensor, CudaWeight], Tensor]

REREAD_BYTES = 2**25
"""A router is too narrow to fill the chip with tiles. Up to this much, each token reads it anew."""


class NotCapturableError(NotImplementedError):
    """The step needs the host in the middle, so it cannot be a CUDA graph."""


@dataclass(frozen=True)
class CudaOps(ReferenceFallback):
    gpu: Gpu
    dtype: torch.dtype  # of activations
    max_query_len: int = 1  # the tokens in the step's longest chunk, to choose attention's tile
    num_actual_tokens: Tensor | None = None  # in a graph, the number of rows that are not padding

    def embed(self, ids: Tensor, table: CudaWeight, scale: float) -> Tensor:
        return rowwise.embed(ids, table, scale)

    def rope_cos_sin(self, positions: Tensor, inv_freq: Tensor) -> Tensor:
        return REFERENCE.rope_cos_sin(positions, inv_freq)

    def add_rms_norm(
        self,
        residual: Tensor,
        hidden: Tensor | None,
        residual_scale: float,
        weight: Tensor,
        eps: float,
    ) -> tuple[Tensor, Tensor]:
        return rowwise.add_norm(residual, hidden, residual_scale, weight, eps, self.dtype)

    def linear(
        self,
        x: Tensor,
        weight: CudaWeight,
        bias: Tensor | None = None,
        scale: float = 1.0,
        lora: LoraWeights | None = None,
    ) -> Tensor:
        if lora:
            y = self.linear(x, weight, bias, scale)
            return y.add_(self.linear(self.linear(x, lora.a), lora.b), alpha=scale)
        dtype = torch.float32 if weight.fp32_output else self.dtype
        if len(x) <= MAX_GEMV_TOKENS:
            return grouped_gemv(x, weight, dtype, None, bias, float(scale))
        tile = get_gemm_config(self.gpu, weight.quant_type, len(x))
        return grouped_gemm(self.gpu, tile, x, weight, dtype, None, bias, float(scale))

    def attention(
        self,
        qkv: Tensor,
        cos_sin: Tensor,
        batch: Batch,
        spec: AttentionSpec,
        qk_norms: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        queries = rope_and_write_kv_cache(qkv, cos_sin, batch, spec, qk_norms)
        return paged_attention(self.gpu, queries, batch, spec, self.max_query_len)

    def route(
        self,
        x: Tensor,
        weight: Tensor,
        spec: RouterSpec,
        bias: Tensor | None = None,
        override: RoutingOverride | None = None,
    ) -> Routing:
        matrix = CudaWeight("f32", tuple(weight.shape), weight, fp32_output=True)
        if len(x) * weight.nbytes <= REREAD_BYTES:
            logits = grouped_gemv(x, matrix, torch.float32)
        else:
            logits = self.linear(x, matrix)
        return select_experts(logits, spec, bias, override, self.num_actual_tokens)

    def experts(
        self,
        x: Tensor,
        weights: ExpertWeights,
        routing: Routing | None = None,
        add_to: Tensor | None = None,
    ) -> Tensor:
        down, slots = weights.down, weights.expert_map
        if not weights.gate_up.swiglu:
            raise ValueError("this operation needs the gate's and up projection's rows interleaved")
        if routing is None:
            y = _network(self.linear, self.linear, x, weights)
            return y if add_to is None else add_to + y

        choices = ExpertSelection(
            routing.ids, slots, down.num_matrices if slots is None else len(slots)
        )
        if len(x) <= MAX_GEMV_TOKENS:
            groups = None
            multiply = multiply_factor = partial(
                grouped_gemv, out_dtype=self.dtype, selection=choices
            )
        else:
            tile = get_gemm_config(
                self.gpu,
                down.quant_type,
                EXPERT_IMBALANCE_FACTOR * routing.ids.numel() / down.num_matrices,
            )
            x, groups = permute_tokens(x, choices, down.num_matrices, tile.block_m)
            multiply, multiply_factor = (
                partial(grouped_gemm, self.gpu, each, out_dtype=self.dtype, groups=groups)
                for each in (tile, get_lora_gemm_config(tile.block_m))
            )
        y = _network(multiply, multiply_factor, x, weights)
        return unpermute_tokens(y, choices, down.num_matrices, groups, routing.gates, add_to)

    def select_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return x.index_select(0, rows)

    def host_callback(
        self, function: Callable[..., object], *tensors: Tensor, capturable: bool = False
    ) -> None:
        if self.num_actual_tokens is not None and not capturable:
            raise NotCapturableError("a CUDA graph would not replay a call to the host")
        function(*tensors)

    def run_reference(self, operation: str, *args: Any) -> Tensor:
        note_fallback(operation)
        if self.num_actual_tokens is not None:
            raise NotCapturableError(f"the reference's {operation} may wait for the GPU")
        operands = map_operands(lambda x: dequantize(x) if isinstance(x, CudaWeight) else x, args)
        result: Tensor = getattr(REFERENCE, operation)(*operands)
        return result


def dequantize(weight: CudaWeight) -> Tensor:
    """Return a weight as a plain tensor, with any gate projection's rows before the others."""
    if weight.bits:
        values = dequantize_weight(weight)
    else:
        values = weight.values if weight.scales is None else weight.values.float() * weight.scales
        if weight.swiglu:
            values = values.view(weight.num_matrices, -1, 2, weight.shape[-1]).transpose(1, 2)
    return values.reshape(*weight.shape[:-2], weight.rows, weight.shape[-1])


def _network(
    multiply: Matmul, multiply_factor: Matmul, x: Tensor, weights: ExpertWeights
) -> Tensor:
    def adapted(rows: Tensor, weight: CudaWeight, factors: LoraWeights | None) -> Tensor:
        y = multiply(rows, weight)
        if factors:
            y += multiply_factor(multiply_factor(rows, factors.a), factors.b)
        return y

    if weights.activation != SWIGLU:
        note_fallback(weights.activation.function)
    if weights.activation == SWIGLU and not weights.gate_up_lora:
        hidden = multiply(x, weights.gate_up)
    else:
        # The matmul's epilogue has only SwiGLU, and LoRA must be added before the activation.
        pairs = adapted(x, weights.gate_up.unfused(), weights.gate_up_lora)
        hidden = weights.activation(pairs[:, 0::2], pairs[:, 1::2])
    return adapted(hidden, weights.down, weights.down_lora)
