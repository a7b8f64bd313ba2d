"""Where a model runs, in which format, and how large a cache there is room for."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from moekit.backends.cpu import jit
from moekit.backends.cpu.layout import kv_head_bytes
from moekit.backends.cpu.packed_file import PackedLayout
from moekit.backends.cuda.device import Gpu, GpuUnavailableError, find_gpu
from moekit.backends.cuda.weights import get_gpu_parameter_bytes
from moekit.backends.offload.policy import EvictionPolicy
from moekit.checkpoint import formats
from moekit.config import ModelConfig
from moekit.engine.args import EngineArgs
from moekit.errors import MoekitError
from moekit.ops import PAGE_SIZE
from moekit.quant import QUANT_BITS
from moekit.utils import console, hardware

STEP_TOKENS = {"cpu": 512, "gpu": 4096}
CACHE_TOKENS = {"cpu": 32768, "gpu": 131072}
"""By default the cache holds at least this much, so that a short context still runs in batches."""

HEADROOM_TOKENS = 4096
"""By default it also holds this much past the context, for short requests beside the longest."""

MEMORY_SHARE = 0.75
"""The most that the cache may take of the memory left beside the weights."""

PAGED_SHARE, PAGED_CACHE_SHARE = 0.9, 0.125
"""When experts are paged: the part of that memory to use, and the cache's usual part of it."""

LONG_CONTEXT, SHORT_CONTEXT = 32768, 4096
"""`auto` gives up bf16 to hold the first. Experts are paged to hold the second."""

GPU_RESERVE = 2**30
"""For graphs, their logits, and the allocator's slack."""


@dataclass(frozen=True)
class MemoryPlan:
    config: ModelConfig
    args: EngineArgs
    weight_format: str
    gpu: Gpu | None
    available_memory: int  # that was available there before loading
    cpu_fallback_reason: str = ""  # if there is a GPU that goes unused
    quantization_info: formats.QuantizationInfo | None = None
    offloads_experts: bool = (
        False  # routed experts wait on the disk, or beside a GPU, in the host's memory
    )
    num_pages_override: int = 0  # by the ranks, whose caches must be alike

    def __str__(self) -> str:
        if self.gpu:
            how = self.gpu.name
        else:
            back_end = jit.select_isa().name if self.uses_cpu_kernels else "torch"
            how = f"{back_end}, {self.num_threads} thread{'s' * (self.num_threads > 1)}"
        reason = f"; {self.cpu_fallback_reason}" * bool(self.cpu_fallback_reason)
        if self.args.world_size > 1:
            how += f", on each of {self.args.world_size} ranks"
        if self.offloads_experts:
            rest = "in the host's memory" if self.gpu else "read from the disk"
            reason += f"; room for {self.resident_fraction:.0%} of the experts, the rest {rest}"
        return (
            f"{self.format_label} on {self.device} ({how}), context {self.max_model_len:,}{reason}"
        )

    @property
    def format_label(self) -> str:
        """`q8` leaves a quantised checkpoint as it is."""
        return (
            self.quantization_info.name
            if self.quantization_info and self.weight_format == "q8"
            else self.weight_format
        )

    @property
    def device(self) -> str:
        return str(self.gpu.device) if self.gpu else "cpu"

    @property
    def uses_cpu_kernels(self) -> bool:
        return not self.gpu and self.weight_format not in formats.FLOAT_DTYPES

    @property
    def dtype(self) -> torch.dtype:
        """Of activations and the cache, except in the CPU kernels."""
        return formats.FLOAT_DTYPES.get(self.weight_format, torch.bfloat16)

    @cached_property
    def num_threads(self) -> int:
        return int(
            self.args.threads or max(hardware.usable_cores() // self.args.local_world_size, 1)
        )

    @property
    def max_num_batched_tokens(self) -> int:
        return int(self.args.step_tokens or STEP_TOKENS["gpu" if self.gpu else "cpu"])

    @cached_property
    def quant_types(self) -> formats.QuantTypeMap:
        return formats.get_quant_types(
            self.config,
            self.weight_format,
            self.quantization_info and self.quantization_info.quant_types,
        )

    @cached_property
    def parameter_bytes(self) -> dict[str, int]:
        return (get_gpu_parameter_bytes if self.gpu else formats.cpu_parameter_bytes)(
            self.config, self.quant_types
        )

    @cached_property
    def weight_bytes(self) -> int:
        return sum(self.parameter_bytes.values())

    @cached_property
    def routed_expert_bytes(self) -> int:
        return sum(
            size for name, size in self.parameter_bytes.items() if formats.is_routed_expert(name)
        )

    @cached_property
    def slot_bytes(self) -> int:
        """Room for one more expert: the largest, or on a GPU, one in every layer."""
        if self.gpu:
            return self.routed_expert_bytes // self.config.num_local_experts
        return max(
            records.expert_bytes
            for records in PackedLayout(self.config, self.quant_types).expert_records
        )

    @property
    def min_weight_bytes(self) -> int:
        return self.weight_bytes - (
            self.routed_expert_bytes - self.slot_bytes if self.offloads_experts else 0
        )

    @property
    def non_kv_cache_bytes(self) -> int:
        """All that it needs but the cache. On a GPU, that includes a step's rows and logits."""
        if not self.gpu:
            return self.min_weight_bytes
        c = self.config
        hidden = max(
            c.top_k * c.moe_intermediate_size, c.shared_intermediate_size, c.intermediate_size
        )
        activations = 2 * (hidden + (2 * c.top_k + 6) * c.hidden_size) * self.dtype.itemsize
        step = self.max_num_batched_tokens * (activations + 4 * c.vocab_size)
        return self.min_weight_bytes + GPU_RESERVE + step

    @property
    def spare_bytes(self) -> int:
        """For the cache, and for more experts than the least."""
        share = PAGED_SHARE if self.offloads_experts else MEMORY_SHARE
        within_budget = self.args.memory_budget - self.min_weight_bytes
        return int(min((self.available_memory - self.non_kv_cache_bytes) * share, within_budget))

    @property
    def page_bytes(self) -> int:
        size = self.config.head_dim
        head = (
            kv_head_bytes(size)
            if self.uses_cpu_kernels
            else 2 * PAGE_SIZE * size * self.dtype.itemsize
        )
        return self.config.num_layers * self.config.num_kv_heads * head

    @property
    def max_num_pages(self) -> int:
        return self.spare_bytes // self.page_bytes

    @property
    def num_pages(self) -> int:
        if self.num_pages_override:
            return self.num_pages_override
        longest = self.config.max_position_embeddings + HEADROOM_TOKENS
        tokens = max(longest, CACHE_TOKENS["gpu" if self.gpu else "cpu"])
        if self.offloads_experts:
            room = self.max_num_pages * PAGE_SIZE
            short = min(SHORT_CONTEXT, self.config.max_position_embeddings, room // 2)
            tokens = min(tokens, max(int(room * PAGED_CACHE_SHARE), short))
        return max(min(-(-int(self.args.context or tokens) // PAGE_SIZE), self.max_num_pages), 1)

    @property
    def num_slots(self) -> int:
        """When experts are paged."""
        more = (self.spare_bytes - self.num_pages * self.page_bytes) // self.slot_bytes
        return min(1 + max(more, 0), self._all_slots)

    @property
    def resident_fraction(self) -> float:
        """Of the routed experts."""
        return self.num_slots / self._all_slots if self.offloads_experts else 1.0

    def build_eviction_policy(self) -> EvictionPolicy:
        """A new record of the slots: all of them, or on a GPU, one layer's."""
        c = self.config
        return EvictionPolicy(
            1 if self.gpu else c.num_moe_layers, c.num_local_experts, c.top_k, self.num_slots
        )

    @property
    def _all_slots(self) -> int:
        return self.config.num_local_experts * (1 if self.gpu else self.config.num_moe_layers)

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
            formats.GPU_WEIGHT_FORMATS if self.gpu and self.gpu.has_fp8 else formats.WEIGHT_FORMATS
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
            is_over_budget = self.args.memory_budget < self.min_weight_bytes + self.page_bytes
            needed = console.format_bytes(self.non_kv_cache_bytes + self.page_bytes)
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
            needed = console.format_bytes(-(-context // PAGE_SIZE) * self.page_bytes)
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
                p for p in self.plans_for_all_formats() if p.weight_bytes < self.weight_bytes
            ]
            sizes = "".join(
                f", --weights {p.weight_format} ({console.format_bytes(p.non_kv_cache_bytes)})"
                for p in smaller
            )
            raise MoekitError(
                f"{self.device} ran out of memory: {self.weight_format} needs "
                f"{console.format_bytes(self.non_kv_cache_bytes)}, and the cache "
                f"{console.format_bytes(self.num_pages * self.page_bytes)}. Stop other programs on it, "
                f"or use a shorter --context{sizes}."
            ) from error

    def _remedy(self) -> str:
        def fits(**changes: Any) -> bool:
            return plan_memory(
                self.config, replace(self.args, **changes), self.quantization_info
            ).fits_context(1)

        for other in formats.WEIGHT_FORMATS:
            if fits(weights=other):
                return f"Use --weights {other}"
        return "Use --device cpu" if fits(weights="auto", device="cpu") else "Use a smaller model"


def plan_memory(
    config: ModelConfig, args: EngineArgs, quantised: formats.QuantizationInfo | None = None
) -> MemoryPlan:
    """The best choice that the wishes leave open. If none fits, the one to complain about."""
    gpu, why_cpu = select_gpu(args)
    weights = "q8" if args.weights == "auto" else args.weights
    can_page = weights in QUANT_BITS and config.num_moe_layers > 0
    memory = hardware.available_memory() // args.local_world_size
    host = MemoryPlan(config, args, weights, None, memory, why_cpu, quantised)
    on_cpu = replace(host, offloads_experts=can_page and not host.fits_context(SHORT_CONTEXT))
    if gpu is None:
        return on_cpu

    on_gpu = replace(host, gpu=gpu, available_memory=gpu.get_free_memory())
    unrounded = replace(on_gpu, weight_format="bf16")
    if args.weights == "auto" and not quantised and unrounded.fits_context(LONG_CONTEXT):
        return unrounded
    if on_gpu.fits_context(SHORT_CONTEXT):
        return on_gpu
    if (
        can_page
        and args.world_size == 1
        and (shared := replace(on_gpu, offloads_experts=True)).fits_context(SHORT_CONTEXT)
    ):
        left_over = host.routed_expert_bytes * (1 - shared.resident_fraction)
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
