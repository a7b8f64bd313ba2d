"""Where a run computes, in which types, and whether it fits."""

import ctypes
import math
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from moekit import console, hardware
from moekit.checkpoint import formats
from moekit.checkpoint.tensors import parameter_shapes
from moekit.config import ModelConfig
from moekit.engine.placement import gpu_for
from moekit.engine.wishes import Wishes
from moekit.errors import MoekitError
from moekit.ops.cpu.training.operations import CpuTraining, has_bf16
from moekit.ops.cuda.gpu import Gpu
from moekit.ops.training.operations import Training
from moekit.parallel.ranks import ALONE, Ranks
from moekit.training.settings import Settings
from moekit.weights import BITS, Shape

MICRO_BATCH_TOKENS = {"cpu": 2048, "gpu": 8192}
RESERVE = {"cpu": 2**29, "gpu": 2**31}
"""For the libraries, a piece of the logits, and the allocator's slack."""

HEAP_SLACK = 1.8
"""Micro-batches differ in size, so the heap grows to about this many times what is in use."""

TRAINED_BYTES = 18
"""A weight, its gradient and two moments in float32, and the weight again for the products."""


@dataclass(frozen=True)
class Footing:
    config: ModelConfig
    settings: Settings
    trained: int  # parameters
    longest: int  # example, in tokens
    gpu: Gpu | None
    memory: int
    weights: str
    recompute: bool
    quantised: formats.Quantised | None = None
    ranks: int = 1

    def __str__(self) -> str:
        products = "bf16" if self.dtype == torch.bfloat16 else "f32"
        label = self.quantised.name if self.quantised and self.weights == "q8" else self.weights
        frozen = "" if self.settings.full else f"{label} weights, "
        where = f"{self.gpu.device} ({self.gpu.name})" if self.gpu else "cpu"
        where += f", on each of {self.ranks} ranks" * (self.ranks > 1)
        return f"{frozen}{products} products on {where}" + ", recomputing" * self.recompute

    @property
    def dtype(self) -> torch.dtype:
        is_fast = self.gpu is not None or has_bf16()
        return torch.bfloat16 if is_fast and self.weights != "f32" else torch.float32

    @property
    def micro_batch_tokens(self) -> int:
        return self.settings.micro_batch_tokens or MICRO_BATCH_TOKENS["gpu" if self.gpu else "cpu"]

    def back_end(self) -> Training:
        if self.gpu is None:
            return CpuTraining(self.dtype)
        from moekit.ops.cuda.training import GpuTraining

        return GpuTraining(self.gpu, self.dtype)

    @property
    def parts(self) -> dict[str, int]:
        """The bytes that each rank needs, by use."""
        frozen = 0 if self.settings.full else self._frozen_bytes
        return {
            "frozen weights": frozen,
            "trained weights and optimiser": self.trained * TRAINED_BYTES // self.ranks,
            "gathered weights": self._gathered_bytes,
            "activations": self._activation_bytes + RESERVE["gpu" if self.gpu else "cpu"],
        }

    @property
    def needed(self) -> int:
        return sum(self.parts.values())

    @property
    def fits(self) -> bool:
        return self.needed <= self.memory

    def shortage(self) -> MoekitError:
        smaller = "--lora" if self.settings.full else "--weights q4" * (self.weights != "q4")
        return MoekitError(
            f"This run needs {console.size(self.needed)} of {'GPU ' * bool(self.gpu)}memory, and "
            f"{console.size(self.memory)} was free. Use {smaller or 'a smaller model'}, "
            "--recompute, or a lower --context and --micro-batch-tokens."
        )

    @cached_property
    def kinds(self) -> formats.Kinds:
        return formats.kinds_of(self.config, self.weights, self.quantised and self.quantised.kinds)

    @property
    def _frozen_bytes(self) -> int:
        def held(name: str, shape: Shape) -> int:
            if not formats.is_bulk(self.config, name, shape):
                return math.prod(shape) * self.dtype.itemsize // self.ranks
            # FSDP2 cannot shard blocks, so only expert parallelism divides them.
            parts = self.settings.expert_parallel if self.kinds[name] in BITS else self.ranks
            return formats.bytes_of(shape, self.kinds[name]) // parts

        return sum(held(name, shape) for name, shape in parameter_shapes(self.config).items())

    @property
    def _gathered_bytes(self) -> int:
        """The embedding and the head, and two layers, with their gradients if they are trained."""
        s, shapes = self.settings, parameter_shapes(self.config)
        gathers_experts = self.ranks > s.expert_parallel and self.weights not in BITS

        def count(name: str) -> float:
            share = gathers_experts / s.expert_parallel if formats.is_routed(name) else 1
            return math.prod(shapes[name]) * share

        last = sum(count(n) for n in shapes if n.startswith(f"layers.{self.config.layers - 1}."))
        outer = sum(count(name) for name in shapes if not name.startswith("layers."))
        return round((outer + 2 * last) * (8 if s.full else self.dtype.itemsize)) * (self.ranks > 1)

    @property
    def _activation_bytes(self) -> int:
        c, size = self.config, self.dtype.itemsize
        most = min(
            self.micro_batch_tokens, -(-self.settings.batch_size // self.ranks) * self.longest
        )
        hidden = max(c.chosen * c.expert_width + c.shared_width, c.dense_width)
        heads = 3 * (c.heads + c.kv_heads) * c.head_size
        kept = (2 * hidden + heads + 2 * c.width) * size + 12 * c.width + 16 * c.experts
        between = (4 + size) * c.width if self.recompute else kept
        passing = kept + (4 * hidden + 3 * max(c.chosen, 1) * c.width) * size
        # A layer's experts again: their gradient, or on a GPU, their blocks expanded.
        is_copied = self.settings.full or (self.gpu and self.weights not in formats.FLOAT_TYPES)
        stacks = 3 * c.experts * c.expert_width * c.width * size if is_copied else 0
        stacks //= self.settings.expert_parallel
        live = max(most, self.longest) * (c.layers * between + passing) + stacks
        return live if self.gpu else round(live * HEAP_SLACK)


def find_footing(
    config: ModelConfig,
    settings: Settings,
    trained: int,
    longest: int,
    quantised: formats.Quantised | None = None,
    ranks: Ranks = ALONE,
) -> Footing:
    """The most exact, and then the fastest, that fits. If none does, the smallest of them."""
    gpu, _ = gpu_for(Wishes(device=settings.device))
    memory = gpu.free_memory() if gpu else hardware.available_memory() // ranks.neighbours
    memory = min(ranks.everyones(memory))
    candidates: list[str] = [settings.weights]
    if settings.weights == "auto":
        candidates = (
            ["f32"] * (not gpu and not has_bf16()) + ["bf16"] + ["q8"] * (not settings.full)
        )
        candidates = ["q8"] if quantised and not settings.full else candidates
    first = Footing(
        config,
        settings,
        trained,
        longest,
        gpu,
        memory,
        candidates[0],
        False,
        quantised,
        ranks.count,
    )
    options = [
        replace(first, weights=weights, recompute=recompute)
        for weights in candidates
        for recompute in (False, True)
        if settings.recompute in (None, recompute)
    ]
    return next((option for option in options if option.fits), options[-1])


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """glibc gives large blocks back at once, and faulting them in again costs a tenth of a step."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc, trim_threshold, mmap_max = ctypes.CDLL(None), -1, -4
    libc.mallopt(mmap_max, 0)
    libc.mallopt(trim_threshold, -1)
    try:
        yield
    finally:
        libc.mallopt(mmap_max, 2**16)
        libc.mallopt(trim_threshold, 2**26)
        libc.malloc_trim(0)
