"""Memory planning, which chooses the device, the weight format and the size of the KV cache."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from moekit.backends.base import Backend
from moekit.backends.cpu.backend import CpuBackend
from moekit.backends.cuda.backend import CudaBackend
from moekit.backends.cuda.device import Gpu, GpuUnavailableError, find_gpu
from moekit.backends.eager import EagerBackend
from moekit.backends.offload.policy import EvictionPolicy
from moekit.checkpoint import quant_config
from moekit.config import ModelConfig
from moekit.distributed.group import DistributedContext
from moekit.engine.args import EngineArgs
from moekit.errors import MoekitError
from moekit.ops import PAGE_SIZE
from moekit.utils import hardware
from moekit.utils.console import format_bytes

HEADROOM_TOKENS = 4096
"""By default the KV cache exceeds the context by this much, so short requests fit beside it."""

KV_CACHE_MEMORY_FRACTION = 0.75
"""The KV cache takes at most this fraction of the memory that the weights leave free."""

OFFLOAD_MEMORY_FRACTION = 0.9
"""With expert offload, the KV cache and the expert slots together take this fraction of it."""

OFFLOAD_KV_CACHE_FRACTION = 0.125
"""With expert offload, the KV cache usually gets this fraction of what those two take."""

LONG_CONTEXT = 32768
"""`auto` chooses bf16 only if the KV cache then has room for this many tokens."""

SHORT_CONTEXT = 4096
"""Experts are offloaded if the KV cache would otherwise have no room for this many tokens."""


@dataclass(frozen=True)
class MemoryPlan:
    """How one rank's memory is divided among the weights, the KV cache and the expert slots.

    A plan allocates nothing, so alternatives can be compared before the weights are downloaded.
    """

    config: ModelConfig
    args: EngineArgs
    weight_format: str
    gpu: Gpu | None
    available_memory: int  # The device's free bytes before loading.
    cpu_fallback_reason: str = ""  # This is set if there is a GPU that goes unused.
    quantization_info: quant_config.QuantizationInfo | None = None
    offloads_experts: bool = False  # A CPU offloads to the disk, and a GPU to the host's memory.
    num_pages_override: int = 0  # A worker sets this, since its KV cache must match the driver's.

    def __str__(self) -> str:
        details = self.backend.description
        if self.args.world_size > 1:
            details += f", on each of {self.args.world_size} ranks"
        summary = f"{self.format_label} on {self.backend.device} ({details})"
        clauses = [f"{summary}, context {self.max_model_len:,}"]
        if self.cpu_fallback_reason:
            clauses.append(self.cpu_fallback_reason)
        if self.offloads_experts:
            rest = "in the host's memory" if self.gpu else "read from the disk"
            clauses.append(f"room for {self.resident_fraction:.0%} of the experts, the rest {rest}")
        return "; ".join(clauses)

    @property
    def format_label(self) -> str:
        """The format to show. `q8` loads a quantised checkpoint as it is, so that has its name."""
        if self.quantization_info and self.weight_format == "q8":
            return self.quantization_info.name
        return self.weight_format

    @cached_property
    def backend(self) -> Backend:
        stored = self.quantization_info and self.quantization_info.quant_types
        cores_per_rank = max(hardware.usable_cores() // self.args.local_world_size, 1)
        settings: dict[str, Any] = {
            "config": self.config,
            "weight_format": self.weight_format,
            "quant_types": quant_config.get_quant_types(self.config, self.weight_format, stored),
            "num_threads": int(self.args.threads or cores_per_rank),
            "token_budget": self.args.step_tokens,
            "offloads_experts": self.offloads_experts,
        }
        if self.gpu:
            return CudaBackend(gpu=self.gpu, **settings)
        if self.weight_format in quant_config.FLOAT_DTYPES:
            return EagerBackend(**settings)
        return CpuBackend(**settings)

    @property
    def min_weight_bytes(self) -> int:
        """The weights that must be resident. With offload, they include only one expert slot."""
        backend = self.backend
        if not self.offloads_experts:
            return backend.weight_bytes
        return backend.weight_bytes - backend.routed_expert_bytes + backend.expert_slot_bytes

    @property
    def non_kv_cache_bytes(self) -> int:
        return self.min_weight_bytes + self.backend.workspace_bytes

    @property
    def spare_bytes(self) -> int:
        """The memory for the KV cache and, with offload, for the expert slots after the first."""
        fraction = OFFLOAD_MEMORY_FRACTION if self.offloads_experts else KV_CACHE_MEMORY_FRACTION
        within_available = (self.available_memory - self.non_kv_cache_bytes) * fraction
        within_budget = self.args.memory_budget - self.min_weight_bytes
        return int(min(within_available, within_budget))

    @property
    def max_num_pages(self) -> int:
        """The number of KV cache pages that would fit."""
        return self.spare_bytes // self.backend.page_bytes

    @property
    def num_pages(self) -> int:
        """The number of KV cache pages to allocate."""
        if self.num_pages_override:
            return self.num_pages_override
        model_context = self.config.max_position_embeddings
        num_tokens = max(model_context + HEADROOM_TOKENS, self.backend.min_kv_cache_tokens)
        if self.offloads_experts:
            capacity = self.max_num_pages * PAGE_SIZE
            min_tokens = min(SHORT_CONTEXT, model_context, capacity // 2)
            num_tokens = min(num_tokens, max(int(capacity * OFFLOAD_KV_CACHE_FRACTION), min_tokens))
        num_pages = -(-int(self.args.context or num_tokens) // PAGE_SIZE)
        return max(min(num_pages, self.max_num_pages), 1)

    @property
    def num_expert_slots(self) -> int:
        """The number of expert slots, if experts are offloaded."""
        remaining_bytes = self.spare_bytes - self.num_pages * self.backend.page_bytes
        extra_slots = max(remaining_bytes // self.backend.expert_slot_bytes, 0)
        return min(1 + extra_slots, self.backend.max_expert_slots)

    @property
    def resident_fraction(self) -> float:
        """The fraction of the routed experts that fit in the device's memory."""
        return (
            self.num_expert_slots / self.backend.max_expert_slots if self.offloads_experts else 1.0
        )

    def build_eviction_policies(self) -> list[EvictionPolicy]:
        return (
            self.backend.build_eviction_policies(self.num_expert_slots)
            if self.offloads_experts
            else []
        )

    @property
    def max_model_len(self) -> int:
        """The most tokens that one sequence may have."""
        if self.args.context:
            return int(self.args.context)
        return int(min(self.config.max_position_embeddings, self.num_pages * PAGE_SIZE))

    def fits_context(self, default_tokens: int) -> bool:
        """Return whether the weights fit with the user's context, or else with this many tokens."""
        num_tokens = self.args.context or min(default_tokens, self.config.max_position_embeddings)
        return self.max_num_pages * PAGE_SIZE >= num_tokens

    def plans_for_all_formats(self) -> list["MemoryPlan"]:
        """Return a plan without offload for each weight format that the device supports."""
        has_fp8 = self.gpu and self.gpu.has_fp8
        names = quant_config.GPU_WEIGHT_FORMATS if has_fp8 else quant_config.WEIGHT_FORMATS
        return [replace(self, weight_format=name, offloads_experts=False) for name in names]

    def check_fits(self, model_name: str) -> None:
        """Raise an error that says what would fit, unless this plan does."""
        context = self.args.context
        if context and context > self.config.max_position_embeddings:
            raise MoekitError(
                f"A context of {context:,} tokens is more than the model's "
                f"{self.config.max_position_embeddings:,}. Lower it."
            )
        if self.max_num_pages < 1:
            raise MoekitError(self._describe_shortage(model_name))
        if context and not self.fits_context(context):
            needed = format_bytes(-(-context // PAGE_SIZE) * self.backend.page_bytes)
            raise MoekitError(
                f"A context of {context:,} tokens needs {needed} beside the weights, "
                f"and there is room for {self.max_num_pages * PAGE_SIZE:,} tokens. Lower it."
            )

    @contextmanager
    def explain_oom(self) -> Iterator[None]:
        """Explain an out-of-memory error, as when another program takes memory that was free."""
        try:
            yield
        except torch.OutOfMemoryError as error:
            smaller_formats = "".join(
                f", --weights {plan.weight_format} ({format_bytes(plan.non_kv_cache_bytes)})"
                for plan in self.plans_for_all_formats()
                if plan.backend.weight_bytes < self.backend.weight_bytes
            )
            raise MoekitError(
                f"{self.backend.device} ran out of memory: {self.weight_format} needs "
                f"{format_bytes(self.non_kv_cache_bytes)}, and the KV cache "
                f"{format_bytes(self.num_pages * self.backend.page_bytes)}. "
                f"Stop other programs on it, or use a shorter --context{smaller_formats}."
            ) from error

    def _describe_shortage(self, model_name: str) -> str:
        """Return the error message for a model that leaves no room for a single page."""
        needed = format_bytes(self.non_kv_cache_bytes + self.backend.page_bytes)
        memory = "GPU memory" if self.gpu else "memory"
        cause = f"{model_name} needs {needed} of {memory} in {self.format_label}"
        if self.offloads_experts:
            cause += ", even with its experts offloaded"
        if self.args.memory_budget < self.min_weight_bytes + self.backend.page_bytes:
            limit = f"the budget is {format_bytes(self.args.memory_budget)}"
            remedy = "raise --memory"
        else:
            limit = f"{format_bytes(self.available_memory)} is available"
            remedy = "free some memory"
        return f"{cause}, and {limit}. {self._suggest_alternative()}, or {remedy}."

    def _suggest_alternative(self) -> str:
        def fits(**changes: Any) -> bool:
            args = replace(self.args, **changes)
            return plan_memory(self.config, args, self.quantization_info).fits_context(1)

        for weight_format in quant_config.WEIGHT_FORMATS:
            if fits(weights=weight_format):
                return f"Use --weights {weight_format}"
        return "Use --device cpu" if fits(weights="auto", device="cpu") else "Use a smaller model"


def plan_memory(
    config: ModelConfig,
    args: EngineArgs,
    quantization_info: quant_config.QuantizationInfo | None = None,
) -> MemoryPlan:
    """Return the best plan that the arguments allow, or if none fits, the one to report.

    The order of preference is the GPU in bf16, the GPU in q8, the GPU with expert offload, and the
    CPU. The caller must still call `check_fits`.
    """
    gpu, fallback_reason = select_gpu(args)
    weight_format = "q8" if args.weights == "auto" else args.weights
    host_memory = hardware.available_memory() // args.local_world_size
    host = MemoryPlan(
        config, args, weight_format, None, host_memory, fallback_reason, quantization_info
    )
    runs_on_cpu = weight_format != "fp8"
    needs_offload = (
        runs_on_cpu and host.backend.supports_offload and not host.fits_context(SHORT_CONTEXT)
    )
    on_cpu = replace(host, offloads_experts=needs_offload)
    if gpu is None:
        return on_cpu

    on_gpu = replace(host, gpu=gpu, available_memory=gpu.get_free_memory())
    in_bf16 = replace(on_gpu, weight_format="bf16")
    if args.weights == "auto" and not quantization_info and in_bf16.fits_context(LONG_CONTEXT):
        return in_bf16
    if on_gpu.fits_context(SHORT_CONTEXT):
        return on_gpu

    if on_gpu.backend.supports_offload and args.world_size == 1:
        offloaded = replace(on_gpu, offloads_experts=True)
        if offloaded.fits_context(SHORT_CONTEXT):
            host_bytes = host.backend.routed_expert_bytes * (1 - offloaded.resident_fraction)
            if host_bytes < OFFLOAD_MEMORY_FRACTION * host_memory:
                return offloaded

    may_fall_back = args.device == "auto" and runs_on_cpu and args.world_size == 1
    if may_fall_back and on_cpu.fits_context(SHORT_CONTEXT):
        if args.memory_budget < on_gpu.available_memory:
            fallback_reason = "--memory is too little for the GPU"
        else:
            fallback_reason = f"the GPU has only {format_bytes(on_gpu.available_memory)} free"
        return replace(on_cpu, cpu_fallback_reason=fallback_reason)
    return on_gpu


def claim_rank_gpu(context: DistributedContext, device: str) -> bool:
    """Make this rank's own GPU the current one, and return whether the rank will use it."""
    context.set_cuda_device(device)
    gpu, _ = select_gpu(EngineArgs(device=device, expert_parallel=context.world_size))
    return gpu is not None


def select_gpu(args: EngineArgs) -> tuple[Gpu | None, str]:
    """Return the GPU to plan for, if any, and the reason if one is present but unusable."""
    device_type, _, index = str(args.device).partition(":")
    gpu = None
    reason = ""
    if device_type == "mps":
        reason = "Triton does not run on Apple's GPUs"
    elif device_type != "cpu":
        try:
            gpu = find_gpu(int(index) if index else None)
        except GpuUnavailableError as error:
            reason = str(error)
    if device_type == "cuda" and gpu is None:
        cause = reason or "torch finds no GPU"
        raise MoekitError(f"Cannot run on {args.device}: {cause}. Use --device auto.")
    if args.weights == "fp8" and not (gpu and gpu.has_fp8):
        raise MoekitError("fp8 needs a GPU of the Ada or Hopper generation, or later. Use q8.")
    return gpu, reason
