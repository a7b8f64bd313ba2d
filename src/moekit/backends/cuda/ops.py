"""The model's operations as Triton kernel launches, which do not wait for the GPU."""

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
from moekit.backends.cuda.kernels.mla import rope_and_write_latent_cache
from moekit.backends.cuda.kernels.moe_permute import (
    ExpertSelection,
    permute_tokens,
    unpermute_tokens,
)
from moekit.backends.cuda.kernels.routing import select_experts
from moekit.backends.cuda.weights import CudaWeight
from moekit.ops.batch import Batch, RoutingOverride
from moekit.ops.fallback import ReferenceFallback, map_operands, note_fallback
from moekit.ops.interface import ExpertWeights, LoraWeights, MlaWeights, Routing
from moekit.ops.reference import REFERENCE, split_kv_b
from moekit.ops.specs import SWIGLU, AttentionSpec, MlaSpec, RouterSpec

Matmul = Callable[[Tensor, CudaWeight], Tensor]

MAX_ROUTER_GEMV_BYTES = 2**25
"""A router has too few outputs to fill the GPU with GEMM tiles. It runs as a GEMV, which reads its
weights again for each token, as long as that reads no more than this in total."""


class NotCapturableError(NotImplementedError):
    """The step needs the host part of the way through, so it cannot be a CUDA graph."""


@dataclass(frozen=True)
class CudaOps(ReferenceFallback):
    """Implements `Ops` for one step of inference."""

    gpu: Gpu
    dtype: torch.dtype  # The type of the activations.
    max_query_len: int = 1  # The step's longest chunk, which chooses attention's tile size.
    num_actual_tokens: Tensor | None = None  # In a CUDA graph, the rows that are not padding.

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
        return rowwise.add_rms_norm(residual, hidden, residual_scale, weight, eps, self.dtype)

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
        config = get_gemm_config(self.gpu, weight.quant_type, len(x))
        return grouped_gemm(self.gpu, config, x, weight, dtype, None, bias, float(scale))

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

    def latent_attention(
        self, q_kv: Tensor, cos_sin: Tensor, batch: Batch, spec: MlaSpec, weights: MlaWeights
    ) -> Tensor:
        """Absorb `kv_b` into the queries and the outputs, and attend over the cached latents."""
        lora = weights.kv_b_lora and LoraWeights(*map(dequantize, weights.kv_b_lora))
        w_k, w_v = split_kv_b(dequantize(weights.kv_b), lora, spec, self.dtype)
        queries = rope_and_write_latent_cache(q_kv, cos_sin, batch, spec, weights.kv_a_norm)
        q = q_kv[:, : spec.q_size].unflatten(1, (spec.num_heads, -1))
        q_nope = q[..., : spec.qk_nope_head_dim]
        queries[..., : spec.kv_lora_rank] = torch.einsum("thn,hnr->thr", q_nope, w_k)
        latents = paged_attention(self.gpu, queries, batch, spec, self.max_query_len)
        latents = latents.unflatten(1, (spec.num_heads, -1))
        return torch.einsum("thr,hvr->thv", latents, w_v).flatten(1).contiguous()

    def route(
        self,
        x: Tensor,
        weight: Tensor,
        spec: RouterSpec,
        bias: Tensor | None = None,
        override: RoutingOverride | None = None,
    ) -> Routing:
        matrix = CudaWeight("f32", tuple(weight.shape), weight, fp32_output=True)
        if len(x) * weight.nbytes <= MAX_ROUTER_GEMV_BYTES:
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
        if not weights.gate_up.gated:
            raise ValueError("the rows of the gate and up projections must be interleaved")
        if routing is None:
            y = _gated_ffn(self.linear, self.linear, x, weights)
            return y if add_to is None else add_to + y

        num_slots = weights.down.num_matrices
        num_experts = num_slots if weights.expert_map is None else len(weights.expert_map)
        selection = ExpertSelection(routing.ids, weights.expert_map, num_experts)
        if len(x) <= MAX_GEMV_TOKENS:
            layout = None
            matmul = lora_matmul = partial(grouped_gemv, out_dtype=self.dtype, selection=selection)
        else:
            rows_per_expert = EXPERT_IMBALANCE_FACTOR * routing.ids.numel() / num_slots
            config = get_gemm_config(self.gpu, weights.down.quant_type, rows_per_expert)
            x, layout = permute_tokens(x, selection, num_slots, config.block_m)
            gemm = partial(grouped_gemm, self.gpu, out_dtype=self.dtype, layout=layout)
            matmul = partial(gemm, config)
            lora_matmul = partial(gemm, get_lora_gemm_config(config.block_m))
        y = _gated_ffn(matmul, lora_matmul, x, weights)
        return unpermute_tokens(y, selection, num_slots, layout, routing.gates, add_to)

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
        if weight.gated:
            values = values.view(weight.num_matrices, -1, 2, weight.shape[-1]).transpose(1, 2)
    return values.reshape(*weight.shape[:-2], weight.num_rows, weight.shape[-1])


def _gated_ffn(matmul: Matmul, lora_matmul: Matmul, x: Tensor, weights: ExpertWeights) -> Tensor:
    def project(rows: Tensor, weight: CudaWeight, lora: LoraWeights | None) -> Tensor:
        y = matmul(rows, weight)
        if lora:
            y += lora_matmul(lora_matmul(rows, lora.a), lora.b)
        return y

    if weights.activation != SWIGLU:
        note_fallback(weights.activation.function)
    if weights.activation == SWIGLU and not weights.gate_up_lora:
        hidden = matmul(x, weights.gate_up)
    else:
        # The matmul's epilogue has only SwiGLU, and LoRA must be added before the activation.
        gate_up = project(x, weights.gate_up.unfused(), weights.gate_up_lora)
        hidden = weights.activation(gate_up[:, 0::2], gate_up[:, 1::2])
    return project(hidden, weights.down, weights.down_lora)
