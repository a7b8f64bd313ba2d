"""Where a model runs, in which format, and how large a cache there is room for."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from moekit import console, hardware
from moekit.checkpoint import formats
from moekit.checkpoint.packed import Layout
from moekit.checkpoint.to_gpu import gpu_sizes
from moekit.config import ModelConfig
from moekit.engine.wishes import Wishes
from moekit.errors import MoekitError
from moekit.ops import PAGE
from moekit.ops.cpu import libraries
from moekit.ops.cpu.layout import head_bytes
from moekit.ops.cuda.gpu import Gpu, NoGpu, find_gpu
from moekit.weights import BITS
from moekit.weights.residency import Residency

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
class Placement:
    config: ModelConfig
    wishes: Wishes
    weights: str
    gpu: Gpu | None
    memory: int  # that was available there before loading
    why_cpu: str = ""  # if there is a GPU that goes unused
    quantised: formats.Quantised | None = None
    is_paged: bool = False  # routed experts wait on the disk, or beside a GPU, in the host's memory
    agreed_pages: int = 0  # by the ranks, whose caches must be alike

    def __str__(self) -> str:
        if self.gpu:
            how = self.gpu.name
        else:
            back_end = libraries.chosen_form().name if self.uses_cpu_kernels else "torch"
            how = f"{back_end}, {self.threads} thread{'s' * (self.threads > 1)}"
        reason = f"; {self.why_cpu}" * bool(self.why_cpu)
        if self.wishes.ranks > 1:
            how += f", on each of {self.wishes.ranks} ranks"
        if self.is_paged:
            rest = "in the host's memory" if self.gpu else "read from the disk"
            reason += f"; room for {self.resident_share:.0%} of the experts, the rest {rest}"
        return f"{self.label} on {self.device} ({how}), context {self.context:,}{reason}"

    @property
    def label(self) -> str:
        """`q8` leaves a quantised checkpoint as it is."""
        return self.quantised.name if self.quantised and self.weights == "q8" else self.weights

    @property
    def device(self) -> str:
        return str(self.gpu.device) if self.gpu else "cpu"

    @property
    def uses_cpu_kernels(self) -> bool:
        return not self.gpu and self.weights not in formats.FLOAT_TYPES

    @property
    def dtype(self) -> torch.dtype:
        """Of activations and the cache, except in the CPU kernels."""
        return formats.FLOAT_TYPES.get(self.weights, torch.bfloat16)

    @cached_property
    def threads(self) -> int:
        return int(self.wishes.threads or max(hardware.usable_cores() // self.wishes.neighbours, 1))

    @property
    def step_tokens(self) -> int:
        return int(self.wishes.step_tokens or STEP_TOKENS["gpu" if self.gpu else "cpu"])

    @cached_property
    def kinds(self) -> formats.Kinds:
        return formats.kinds_of(self.config, self.weights, self.quantised and self.quantised.kinds)

    @cached_property
    def parameter_bytes(self) -> dict[str, int]:
        return (gpu_sizes if self.gpu else formats.cpu_sizes)(self.config, self.kinds)

    @cached_property
    def weight_bytes(self) -> int:
        return sum(self.parameter_bytes.values())

    @cached_property
    def routed_bytes(self) -> int:
        return sum(size for name, size in self.parameter_bytes.items() if formats.is_routed(name))

    @cached_property
    def slot_bytes(self) -> int:
        """Room for one more expert: the largest, or on a GPU, one in every layer."""
        if self.gpu:
            return self.routed_bytes // self.config.held_experts
        return max(records.size for records in Layout(self.config, self.kinds).records)

    @property
    def least_weight_bytes(self) -> int:
        return self.weight_bytes - (self.routed_bytes - self.slot_bytes if self.is_paged else 0)

    @property
    def fixed_bytes(self) -> int:
        """All that it needs but the cache. On a GPU, that includes a step's rows and logits."""
        if not self.gpu:
            return self.least_weight_bytes
        c = self.config
        hidden = max(c.chosen * c.expert_width, c.shared_width, c.dense_width)
        activations = 2 * (hidden + (2 * c.chosen + 6) * c.width) * self.dtype.itemsize
        step = self.step_tokens * (activations + 4 * c.vocab_size)
        return self.least_weight_bytes + GPU_RESERVE + step

    @property
    def spare_bytes(self) -> int:
        """For the cache, and for more experts than the least."""
        share = PAGED_SHARE if self.is_paged else MEMORY_SHARE
        within_budget = self.wishes.budget - self.least_weight_bytes
        return int(min((self.memory - self.fixed_bytes) * share, within_budget))

    @property
    def page_bytes(self) -> int:
        size = self.config.head_size
        head = head_bytes(size) if self.uses_cpu_kernels else 2 * PAGE * size * self.dtype.itemsize
        return self.config.layers * self.config.kv_heads * head

    @property
    def fitting_pages(self) -> int:
        return self.spare_bytes // self.page_bytes

    @property
    def pages(self) -> int:
        if self.agreed_pages:
            return self.agreed_pages
        longest = self.config.context + HEADROOM_TOKENS
        tokens = max(longest, CACHE_TOKENS["gpu" if self.gpu else "cpu"])
        if self.is_paged:
            room = self.fitting_pages * PAGE
            short = min(SHORT_CONTEXT, self.config.context, room // 2)
            tokens = min(tokens, max(int(room * PAGED_CACHE_SHARE), short))
        return max(min(-(-int(self.wishes.context or tokens) // PAGE), self.fitting_pages), 1)

    @property
    def slots(self) -> int:
        """When experts are paged."""
        more = (self.spare_bytes - self.pages * self.page_bytes) // self.slot_bytes
        return min(1 + max(more, 0), self._all_slots)

    @property
    def resident_share(self) -> float:
        """Of the routed experts."""
        return self.slots / self._all_slots if self.is_paged else 1.0

    def residency(self) -> Residency:
        """A new record of the slots: all of them, or on a GPU, one layer's."""
        c = self.config
        return Residency(1 if self.gpu else c.sparse_layers, c.held_experts, c.chosen, self.slots)

    @property
    def _all_slots(self) -> int:
        return self.config.held_experts * (1 if self.gpu else self.config.sparse_layers)

    @property
    def context(self) -> int:
        """The longest sequence."""
        return int(self.wishes.context or min(self.config.context, self.pages * PAGE))

    def holds(self, tokens: int) -> bool:
        """The weights, and the context that was asked for, or else this many tokens."""
        return self.fitting_pages * PAGE >= (
            self.wishes.context or min(tokens, self.config.context)
        )

    def in_each_format(self) -> list["Placement"]:
        names = formats.GPU_FORMATS if self.gpu and self.gpu.has_fp8 else formats.FORMATS
        return [replace(self, weights=name, is_paged=False) for name in names]

    def require_room(self, name: str) -> None:
        context = self.wishes.context
        if context and context > self.config.context:
            raise MoekitError(
                f"A context of {context:,} tokens is more than the model's "
                f"{self.config.context:,}. Lower it."
            )
        if self.fitting_pages < 1:
            is_over_budget = self.wishes.budget < self.least_weight_bytes + self.page_bytes
            needed = console.size(self.fixed_bytes + self.page_bytes)
            has, free = f"{console.size(self.memory)} is available", "free some memory"
            if is_over_budget:
                has, free = f"the budget is {console.size(self.wishes.budget)}", "raise --memory"
            raise MoekitError(
                f"{name} needs {needed} of {'GPU ' * bool(self.gpu)}memory in {self.label}"
                f"{', even with its experts paged' * self.is_paged}, and {has}. "
                f"{self._remedy()}, or {free}."
            )
        if context and not self.holds(context):
            needed = console.size(-(-context // PAGE) * self.page_bytes)
            raise MoekitError(
                f"A context of {context:,} tokens needs {needed} beside the weights, "
                f"and there is room for {self.fitting_pages * PAGE:,} tokens. Lower it."
            )

    @contextmanager
    def explaining_memory(self) -> Iterator[None]:
        """For when another program has taken the memory that was free."""
        try:
            yield
        except torch.OutOfMemoryError as error:
            smaller = [p for p in self.in_each_format() if p.weight_bytes < self.weight_bytes]
            sizes = "".join(
                f", --weights {p.weights} ({console.size(p.fixed_bytes)})" for p in smaller
            )
            raise MoekitError(
                f"{self.device} ran out of memory: {self.weights} needs "
                f"{console.size(self.fixed_bytes)}, and the cache "
                f"{console.size(self.pages * self.page_bytes)}. Stop other programs on it, "
                f"or use a shorter --context{sizes}."
            ) from error

    def _remedy(self) -> str:
        def fits(**changes: Any) -> bool:
            return place(self.config, replace(self.wishes, **changes), self.quantised).holds(1)

        for other in formats.FORMATS:
            if fits(weights=other):
                return f"Use --weights {other}"
        return "Use --device cpu" if fits(weights="auto", device="cpu") else "Use a smaller model"


def place(
    config: ModelConfig, wishes: Wishes, quantised: formats.Quantised | None = None
) -> Placement:
    """The best choice that the wishes leave open. If none fits, the one to complain about."""
    gpu, why_cpu = gpu_for(wishes)
    weights = "q8" if wishes.weights == "auto" else wishes.weights
    can_page = weights in BITS and config.sparse_layers > 0
    memory = hardware.available_memory() // wishes.neighbours
    host = Placement(config, wishes, weights, None, memory, why_cpu, quantised)
    on_cpu = replace(host, is_paged=can_page and not host.holds(SHORT_CONTEXT))
    if gpu is None:
        return on_cpu

    on_gpu = replace(host, gpu=gpu, memory=gpu.free_memory())
    unrounded = replace(on_gpu, weights="bf16")
    if wishes.weights == "auto" and not quantised and unrounded.holds(LONG_CONTEXT):
        return unrounded
    if on_gpu.holds(SHORT_CONTEXT):
        return on_gpu
    if (
        can_page
        and wishes.ranks == 1
        and (shared := replace(on_gpu, is_paged=True)).holds(SHORT_CONTEXT)
    ):
        left_over = host.routed_bytes * (1 - shared.resident_share)
        if left_over < PAGED_SHARE * host.memory:
            return shared
    may_leave = wishes.device == "auto" and weights != "fp8" and wishes.ranks == 1
    if may_leave and on_cpu.holds(SHORT_CONTEXT):
        is_budget = wishes.budget < on_gpu.memory
        why = f"the GPU has only {console.size(on_gpu.memory)} free"
        return replace(on_cpu, why_cpu="--memory is too little for the GPU" if is_budget else why)
    return on_gpu


def gpu_for(wishes: Wishes) -> tuple[Gpu | None, str]:
    """The GPU to consider, or the reason why one that is there cannot be used."""
    (kind, _, index), gpu, obstacle = str(wishes.device).partition(":"), None, ""
    try:
        if kind == "mps":
            raise NoGpu("Triton does not run on Apple's GPUs")
        gpu = None if kind == "cpu" else find_gpu(int(index) if index else None)
    except NoGpu as error:
        obstacle = str(error)
    if kind == "cuda" and gpu is None:
        cause = obstacle or "torch finds no GPU"
        raise MoekitError(f"Cannot run on {wishes.device}: {cause}. Use --device auto.")
    if wishes.weights == "fp8" and not (gpu and gpu.has_fp8):
        raise MoekitError("fp8 needs a GPU of the Ada or Hopper generation, or later. Use q8.")
    return gpu, obstacle
