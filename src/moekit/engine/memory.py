"""Where a model runs, in which format, and how large a cache there is room for."""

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
from moekit.utils import console, hardware

HEADROOM_TOKENS = 4096
"""By default it also holds this much past the context, for short requests beside the longest."""

MEMORY_SHARE = 0.75
"""The most that the cache may take of the memory left beside the weights."""

PAGED_SHARE, PAGED_CACHE_SHARE = 0.9, 0.125
"""When experts are paged: the part of that memory to use, and the cache's usual part of it."""

LONG_CONTEXT, SHORT_CONTEXT = 32768, 4096
"""`auto` gives up bf16 to hold the first. Experts are paged to hold the second."""


@dataclass(frozen=True)
class MemoryPlan:
    config: ModelConfig
    args: EngineArgs
    weight_format: str
    gpu: Gpu | None
    available_memory: int  # that was available there before loading
    cpu_fallback_reason: str = ""  # if there is a GPU that goes unused
    quantization_info: quant_config.QuantizationInfo | None = None
    offloads_experts: bool = (
        False  # routed experts wait on the disk, or beside a GPU, in the host's memory
    )
    num_pages_override: int = 0  # by the ranks, whose caches must be alike

    def __str__(self) -> str:
        how = self.backend.description
        reason = f"; {self.cpu_fallback_reason}" * bool(self.cpu_fallback_reason)
        if self.args.world_size > 1:
            how += f", on each of {self.args.world_size} ranks"
        if self.offloads_experts:
            rest = "in the host's memory" if self.gpu else "read from the disk"
            reason += f"; room for {self.resident_fraction:.0%} of the experts, the rest {rest}"
        return f"{self.format_label} on {self.backend.device} ({how}), context {self.max_model_len:,}{reason}"

    @property
    def format_label(self) -> str:
        """`q8` leaves a quantised checkpoint as it is."""
        return (
            self.quantization_info.name
            if self.quantization_info and self.weight_format == "q8"
            else self.weight_format
        )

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
        """For the cache, and for more experts than the least."""
        share = PAGED_SHARE if self.offloads_experts else MEMORY_SHARE
        within_budget = self.args.memory_budget - self.min_weight_bytes
        return int(min((self.available_memory - self.non_kv_cache_bytes) * share, within_budget))

    @property
    def max_num_pages(self) -> int:
        return self.spare_bytes // self.backend.page_bytes

    @property
    def num_pages(self) -> int:
        if self.num_pages_override:
            return self.num_pages_override
        longest = self.config.max_position_embeddings + HEADROOM_TOKENS
        tokens = max(longest, self.backend.min_kv_cache_tokens)
        if self.offloads_experts:
            room = self.max_num_pages * PAGE_SIZE
            short = min(SHORT_CONTEXT, self.config.max_position_embeddings, room // 2)
            tokens = min(tokens, max(int(room * PAGED_CACHE_SHARE), short))
        return max(min(-(-int(self.args.context or tokens) // PAGE_SIZE), self.max_num_pages), 1)

    @property
    def num_slots(self) -> int:
        """When experts are paged."""
        more = (
            self.spare_bytes - self.num_pages * self.backend.page_bytes
        ) // self.backend.expert_slot_bytes
        return min(1 + max(more, 0), self.backend.max_expert_slots)

    @property
    def resident_fraction(self) -> float:
        """Of the routed experts."""
        return self.num_slots / self.backend.max_expert_slots if self.offloads_experts else 1.0

    def build_eviction_policies(self) -> list[EvictionPolicy]:
        return self.backend.build_eviction_policies(self.num_slots) if self.offloads_experts else []

    @property
    def max_model_len(self) -> int:
        """The longest sequence."""
        return int(
            self.args.context
            or min(self.config.max_position_embeddings, self.num_pages * PAGE_SIZE)
        )

    def fits_context(self, tokens: int) -> bool:
        """The weights, and the context that was asked for, or else this many tokens."""
        return self.max_num_pages * PAGE_SIZE >= (
            self.args.context or min(tokens, self.config.max_position_embeddings)
        )

    def plans_for_all_formats(self) -> list["MemoryPlan"]:
        names = (
            quant_config.GPU_WEIGHT_FORMATS
            if self.gpu and self.gpu.has_fp8
            else quant_config.WEIGHT_FORMATS
        )
        return [replace(self, weight_format=name, offloads_experts=False) for name in names]

    def check_fits(self, name: str) -> None:
        context = self.args.context
        if context and context > self.config.max_position_embeddings:
            raise MoekitError(
                f"A context of {context:,} tokens is more than the model's "
                f"{self.config.max_position_embeddings:,}. Lower it."
            )
        if self.max_num_pages < 1:
            is_over_budget = (
                self.args.memory_budget < self.min_weight_bytes + self.backend.page_bytes
            )
            needed = console.format_bytes(self.non_kv_cache_bytes + self.backend.page_bytes)
            has, free = (
                f"{console.format_bytes(self.available_memory)} is available",
                "free some memory",
            )
            if is_over_budget:
                has, free = (
                    f"the budget is {console.format_bytes(self.args.memory_budget)}",
                    "raise --memory",
                )
            raise MoekitError(
                f"{name} needs {needed} of {'GPU ' * bool(self.gpu)}memory in {self.format_label}"
                f"{', even with its experts paged' * self.offloads_experts}, and {has}. "
                f"{self._remedy()}, or {free}."
            )
        if context and not self.fits_context(context):
            needed = console.format_bytes(-(-context // PAGE_SIZE) * self.backend.page_bytes)
            raise MoekitError(
                f"A context of {context:,} tokens needs {needed} beside the weights, "
                f"and there is room for {self.max_num_pages * PAGE_SIZE:,} tokens. Lower it."
            )

    @contextmanager
    def explain_oom(self) -> Iterator[None]:
        """For when another program has taken the memory that was free."""
        try:
            yield
        except torch.OutOfMemoryError as error:
            smaller = [
                p
                for p in self.plans_for_all_formats()
                if p.backend.weight_bytes < self.backend.weight_bytes
            ]
            sizes = "".join(
                f", --weights {p.weight_format} ({console.format_bytes(p.non_kv_cache_bytes)})"
                for p in smaller
            )
            raise MoekitError(
                f"{self.backend.device} ran out of memory: {self.weight_format} needs "
                f"{console.format_bytes(self.non_kv_cache_bytes)}, and the cache "
                f"{console.format_bytes(self.num_pages * self.backend.page_bytes)}. Stop other programs on it, "
                f"or use a shorter --context{sizes}."
            ) from error

    def _remedy(self) -> str:
        def fits(**changes: Any) -> bool:
            return plan_memory(
                self.config, replace(self.args, **changes), self.quantization_info
            ).fits_context(1)

        for other in quant_config.WEIGHT_FORMATS:
            if fits(weights=other):
                return f"Use --weights {other}"
        return "Use --device cpu" if fits(weights="auto", device="cpu") else "Use a smaller model"


def plan_memory(
    config: ModelConfig, args: EngineArgs, quantised: quant_config.QuantizationInfo | None = None
) -> MemoryPlan:
    """The best choice that the wishes leave open. If none fits, the one to complain about."""
    gpu, why_cpu = select_gpu(args)
    weights = "q8" if args.weights == "auto" else args.weights
    memory = hardware.available_memory() // args.local_world_size
    host = MemoryPlan(config, args, weights, None, memory, why_cpu, quantised)
    needs_offload = (
        weights != "fp8" and host.backend.supports_offload and not host.fits_context(SHORT_CONTEXT)
    )
    on_cpu = replace(host, offloads_experts=needs_offload)
    if gpu is None:
        return on_cpu

    on_gpu = replace(host, gpu=gpu, available_memory=gpu.get_free_memory())
    unrounded = replace(on_gpu, weight_format="bf16")
    if args.weights == "auto" and not quantised and unrounded.fits_context(LONG_CONTEXT):
        return unrounded
    if on_gpu.fits_context(SHORT_CONTEXT):
        return on_gpu
    if (
        on_gpu.backend.supports_offload
        and args.world_size == 1
        and (shared := replace(on_gpu, offloads_experts=True)).fits_context(SHORT_CONTEXT)
    ):
        left_over = host.backend.routed_expert_bytes * (1 - shared.resident_fraction)
        if left_over < PAGED_SHARE * host.available_memory:
            return shared
    may_leave = args.device == "auto" and weights != "fp8" and args.world_size == 1
    if may_leave and on_cpu.fits_context(SHORT_CONTEXT):
        is_budget = args.memory_budget < on_gpu.available_memory
        why = f"the GPU has only {console.format_bytes(on_gpu.available_memory)} free"
        return replace(
            on_cpu, cpu_fallback_reason="--memory is too little for the GPU" if is_budget else why
        )
    return on_gpu


def claim_rank_gpu(context: DistributedContext, device: str) -> bool:
    """Make this rank's own GPU the current one, and return whether the rank will use it."""
    context.set_cuda_device(device)
    gpu, _ = select_gpu(EngineArgs(device=device, expert_parallel=context.world_size))
    return gpu is not None


def select_gpu(wishes: EngineArgs) -> tuple[Gpu | None, str]:
    """The GPU to consider, or the reason why one that is there cannot be used."""
    (kind, _, index), gpu, obstacle = str(wishes.device).partition(":"), None, ""
    try:
        if kind == "mps":
            raise GpuUnavailableError("Triton does not run on Apple's GPUs")
        gpu = None if kind == "cpu" else find_gpu(int(index) if index else None)
    except GpuUnavailableError as error:
        obstacle = str(error)
    if kind == "cuda" and gpu is None:
        cause = obstacle or "torch finds no GPU"
        raise MoekitError(f"Cannot run on {wishes.device}: {cause}. Use --device auto.")
    if wishes.weights == "fp8" and not (gpu and gpu.has_fp8):
        raise MoekitError("fp8 needs a GPU of the Ada or Hopper generation, or later. Use q8.")
    return gpu, obstacle
