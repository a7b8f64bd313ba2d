"""The backend for NVIDIA GPUs. It imports no kernel, so memory planning does not need Triton."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from moekit.backends.base import Backend, get_routing_limits
from moekit.backends.cpu import jit
from moekit.backends.cpu.packed_file import get_packed_file
from moekit.backends.cuda.device import Gpu
from moekit.backends.cuda.weights import allocate_weight, upload_lora_weights, upload_weights
from moekit.backends.offload.hybrid import offload_experts
from moekit.backends.offload.policy import EvictionPolicy
from moekit.checkpoint.quant_config import FLOAT_DTYPES
from moekit.checkpoint.reader import Checkpoint
from moekit.model.specs import ParamSpec
from moekit.model.transformer import Transformer, parameter_specs
from moekit.ops import PAGE_SIZE
from moekit.ops.interface import LoraWeights, Weight
from moekit.ops.kv_cache import PageLayout
from moekit.ops.specs import SWIGLU, CacheSpec
from moekit.quant.formats import BLOCK_FORMATS

RESERVED_BYTES = 2**30
"""This is kept free for CUDA graphs, their logits, and the allocator's fragmentation."""


@dataclass(frozen=True, kw_only=True)
class CudaBackend(Backend):
    """With expert offload, the host holds every routed expert, and the GPU caches some of them."""

    gpu: Gpu

    default_token_budget = 4096
    min_kv_cache_tokens = 131072
    token_cost = 0.01
    initial_prefill_budget = None

    @property
    def description(self) -> str:
        return self.gpu.name

    @property
    def device(self) -> torch.device:
        return self.gpu.device

    @property
    def dtype(self) -> torch.dtype:
        return FLOAT_DTYPES.get(self.weight_format, torch.bfloat16)

    @property
    def captures_graphs(self) -> bool:
        """Expert offload waits for the host in the middle of a step, which a graph cannot do."""
        return not self.offloads_experts

    @property
    def workspace_bytes(self) -> int:
        config = self.config
        intermediate = max(
            config.top_k * config.moe_intermediate_size,
            config.shared_intermediate_size,
            config.intermediate_size,
        )
        elements = 2 * (intermediate + (2 * config.top_k + 6) * config.hidden_size)
        bytes_per_token = elements * self.dtype.itemsize + 4 * config.vocab_size
        return RESERVED_BYTES + self.max_num_batched_tokens * bytes_per_token

    def check_hardware(self) -> None:
        if self.offloads_experts:  # The CPU computes the experts that the GPU lacks.
            jit.select_isa()

    def compile_kernels(self) -> None:
        if self.offloads_experts:
            jit.load_kernels()

    def get_weight_bytes(self, spec: ParamSpec, quant_type: str) -> int:
        return allocate_weight(spec, quant_type, torch.device("meta")).nbytes

    def is_on_host(self, spec: ParamSpec) -> bool:
        return self.offloads_experts and spec.is_routed_expert

    def load_weights(
        self, checkpoint: Checkpoint, policies: Sequence[EvictionPolicy] = ()
    ) -> dict[str, Weight]:
        specs = parameter_specs(self.config).values()
        weights: dict[str, Weight] = {
            spec.name: allocate_weight(spec, self.quant_types[spec.name], self.device)
            for spec in specs
            if not self.is_on_host(spec)
        }
        upload_weights(checkpoint, self.config, self.weight_format, weights, self.device)
        if self.offloads_experts:
            file = get_packed_file(checkpoint, self.config, self.weight_format)
            weights |= file.load_mmap([spec.name for spec in specs if self.is_on_host(spec)])
        return weights

    def prepare_lora(self, spec: ParamSpec, lora: LoraWeights) -> LoraWeights:
        if self.is_on_host(spec):
            return lora
        if not spec.quantized:  # It stays a plain tensor, like its weight.
            return LoraWeights(lora.a.to(self.device), lora.b.to(self.device))
        return upload_lora_weights(lora, spec.gated, self.device, self.dtype)

    def finish_loading(self, model: Transformer, policies: Sequence[EvictionPolicy]) -> None:
        model.inv_freq = model.inv_freq.to(self.device)
        if self.offloads_experts:
            offload_experts(
                model,
                policies,
                device=self.device,
                dtype=self.dtype,
                max_num_tokens=self.max_num_batched_tokens,
                max_top_k=get_routing_limits(self.config).max_top_k,
                num_threads=self.num_threads,
            )

    @property
    def supports_offload(self) -> bool:
        has_cpu_kernel = self.config.activation == SWIGLU.function
        is_quantized = self.weight_format in BLOCK_FORMATS
        return self.config.num_moe_layers > 0 and is_quantized and has_cpu_kernel

    @property
    def max_expert_slots(self) -> int:
        """Each layer has a pool of its own, so one slot is room for an expert in every layer."""
        return self.config.num_experts_on_rank

    def build_eviction_policies(self, num_slots: int) -> list[EvictionPolicy]:
        config = self.config
        return [
            EvictionPolicy(1, config.num_experts_on_rank, config.top_k, num_slots)
            for _ in range(config.num_moe_layers)
        ]

    def get_page_layout(self, spec: CacheSpec) -> PageLayout:
        if spec.kind != "kv":
            return super().get_page_layout(spec)
        # The keys' heads come first, and then the values'.
        return PageLayout((2 * spec.num_kv_heads, PAGE_SIZE, spec.key_dim), self.dtype)
