"""Where a run computes, in which types, and whether it fits."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from moekit.backends.cpu.packed_file import get_packed_bytes
from moekit.backends.cpu.train.ops import CpuTrainingOps, has_fast_bf16
from moekit.backends.cuda.device import Gpu
from moekit.checkpoint import quant_config
from moekit.config import ModelConfig
from moekit.distributed.group import SINGLE_PROCESS, DistributedContext
from moekit.engine.args import EngineArgs
from moekit.engine.memory import select_gpu
from moekit.errors import MoekitError
from moekit.model.specs import ParamSpec
from moekit.model.transformer import parameter_specs
from moekit.ops.autograd.base import TrainingOps
from moekit.quant.formats import BLOCK_FORMATS
from moekit.training.args import TrainingArgs
from moekit.utils import console, hardware

MICRO_BATCH_TOKENS = {"cpu": 2048, "gpu": 8192}
RESERVE = {"cpu": 2**29, "gpu": 2**31}
"""For the libraries, a piece of the logits, and the allocator's slack."""

HEAP_SLACK = 1.8
"""Micro-batches differ in size, so the heap grows to about this many times what is in use."""

TRAINED_BYTES = 18
"""A weight, its gradient and two moments in float32, and the weight again for the products."""


@dataclass(frozen=True)
class TrainMemoryPlan:
    config: ModelConfig
    args: TrainingArgs
    num_trainable_parameters: int  # parameters
    max_example_tokens: int  # example, in tokens
    gpu: Gpu | None
    available_bytes: int
    weights: str
    recompute: bool
    quantization: quant_config.QuantizationInfo | None = None
    world_size: int = 1

    def __str__(self) -> str:
        products = "bf16" if self.dtype == torch.bfloat16 else "f32"
        label = (
            self.quantization.name if self.quantization and self.weights == "q8" else self.weights
        )
        frozen = "" if self.args.full else f"{label} weights, "
        where = f"{self.gpu.device} ({self.gpu.name})" if self.gpu else "cpu"
        where += f", on each of {self.world_size} ranks" * (self.world_size > 1)
        return f"{frozen}{products} products on {where}" + ", recomputing" * self.recompute

    @property
    def dtype(self) -> torch.dtype:
        is_fast = self.gpu is not None or has_fast_bf16()
        return torch.bfloat16 if is_fast and self.weights != "f32" else torch.float32

    @property
    def micro_batch_tokens(self) -> int:
        return self.args.micro_batch_tokens or MICRO_BATCH_TOKENS["gpu" if self.gpu else "cpu"]

    def build_ops(self) -> TrainingOps:
        if self.gpu is None:
            return CpuTrainingOps(self.dtype)
        from moekit.backends.cuda.train import CudaTrainingOps

        return CudaTrainingOps(self.gpu, self.dtype)

    @property
    def bytes_by_use(self) -> dict[str, int]:
        """The bytes that each rank needs, by use."""
        frozen = 0 if self.args.full else self._frozen_bytes
        return {
            "frozen weights": frozen,
            "trained weights and optimiser": self.num_trainable_parameters
            * TRAINED_BYTES
            // self.world_size,
            "gathered weights": self._gathered_bytes,
            "activations": self._activation_bytes + RESERVE["gpu" if self.gpu else "cpu"],
        }

    @property
    def required_bytes(self) -> int:
        return sum(self.bytes_by_use.values())

    @property
    def fits(self) -> bool:
        return self.required_bytes <= self.available_bytes

    def make_oom_error(self) -> MoekitError:
        smaller = "--lora" if self.args.full else "--weights q4" * (self.weights != "q4")
        return MoekitError(
            f"This run needs {console.format_bytes(self.required_bytes)} of {'GPU ' * bool(self.gpu)}memory, and "
            f"{console.format_bytes(self.available_bytes)} was free. Use {smaller or 'a smaller model'}, "
            "--recompute, or a lower --context and --micro-batch-tokens."
        )

    @cached_property
    def quant_types(self) -> quant_config.QuantTypeMap:
        return quant_config.get_quant_types(
            self.config, self.weights, self.quantization and self.quantization.quant_types
        )

    @property
    def _frozen_bytes(self) -> int:
        def held(spec: ParamSpec) -> int:
            if not quant_config.is_expert_weight(self.config, spec):
                return spec.numel * self.dtype.itemsize // self.world_size
            # FSDP2 cannot shard quantised weights, so only expert parallelism divides them.
            quant_type = self.quant_types[spec.name]
            parts = self.args.expert_parallel if quant_type in BLOCK_FORMATS else self.world_size
            return get_packed_bytes(spec, quant_type) // parts

        return sum(map(held, parameter_specs(self.config).values()))

    @property
    def _gathered_bytes(self) -> int:
        """The embedding and the head, and two layers, with their gradients if they are trained."""
        s, specs = self.args, parameter_specs(self.config).values()
        gathers_experts = self.world_size > s.expert_parallel and self.weights not in BLOCK_FORMATS

        def count(spec: ParamSpec) -> float:
            share = gathers_experts / s.expert_parallel if spec.is_routed_expert else 1
            return spec.numel * share

        last = sum(count(spec) for spec in specs if spec.layer == self.config.num_layers - 1)
        outer = sum(count(spec) for spec in specs if spec.layer is None)
        return round((outer + 2 * last) * (8 if s.full else self.dtype.itemsize)) * (
            self.world_size > 1
        )

    @property
    def _activation_bytes(self) -> int:
        c, size = self.config, self.dtype.itemsize
        most = min(
            self.micro_batch_tokens,
            -(-self.args.batch_size // self.world_size) * self.max_example_tokens,
        )
        hidden = max(
            c.top_k * c.moe_intermediate_size + c.shared_intermediate_size, c.intermediate_size
        )
        heads = 3 * (c.num_heads + c.num_kv_heads) * c.head_dim
        kept = (
            (2 * hidden + heads + 2 * c.hidden_size) * size
            + 12 * c.hidden_size
            + 16 * c.num_experts
        )
        between = (4 + size) * c.hidden_size if self.recompute else kept
        passing = kept + (4 * hidden + 3 * max(c.top_k, 1) * c.hidden_size) * size
        # A layer's experts again: their gradient, or on a GPU, their blocks expanded.
        is_copied = self.args.full or (self.gpu and self.weights not in quant_config.FLOAT_DTYPES)
        stacks = (
            3 * c.num_experts * c.moe_intermediate_size * c.hidden_size * size if is_copied else 0
        )
        stacks //= self.args.expert_parallel
        live = max(most, self.max_example_tokens) * (c.num_layers * between + passing) + stacks
        return live if self.gpu else round(live * HEAP_SLACK)


def plan_train_memory(
    config: ModelConfig,
    settings: TrainingArgs,
    trained: int,
    longest: int,
    quantised: quant_config.QuantizationInfo | None = None,
    ranks: DistributedContext = SINGLE_PROCESS,
) -> TrainMemoryPlan:
    """The most exact, and then the fastest, that fits. If none does, the smallest of them."""
    gpu, _ = select_gpu(EngineArgs(device=settings.device))
    memory = gpu.get_free_memory() if gpu else hardware.available_memory() // ranks.local_world_size
    memory = min(ranks.all_gather(memory))
    candidates: list[str] = [settings.weights]
    if settings.weights == "auto":
        candidates = (
            ["f32"] * (not gpu and not has_fast_bf16()) + ["bf16"] + ["q8"] * (not settings.full)
        )
        candidates = ["q8"] if quantised and not settings.full else candidates
    first = TrainMemoryPlan(
        config,
        settings,
        trained,
        longest,
        gpu,
        memory,
        candidates[0],
        False,
        quantised,
        ranks.world_size,
    )
    options = [
        replace(first, weights=weights, recompute=recompute)
        for weights in candidates
        for recompute in (False, True)
        if settings.recompute in (None, recompute)
    ]
    return next((option for option in options if option.fits), options[-1])


@contextmanager
def retain_freed_memory() -> Iterator[None]:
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
