"""The memory plan of a training run: its device, precision and activation checkpointing."""

import ctypes
import math
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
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

DEFAULT_MICRO_BATCH_TOKENS = {"cpu": 2048, "gpu": 8192}
RESERVED_BYTES = {"cpu": 2**29, "gpu": 2**31}
"""This is set aside for the libraries, one chunk of the logits, and the allocator's slack."""

HEAP_OVERHEAD = 1.8
"""Micro-batches differ in size, so the CPU's heap grows to about this many times what is in use."""

BYTES_PER_TRAINABLE_PARAMETER = 18
"""This is a weight, its gradient and two moments in float32, and a bf16 copy for the matmuls."""

# These are parameters of glibc's `mallopt`.
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4


@dataclass(frozen=True)
class TrainMemoryPlan:
    """One way to run the training, with an estimate of the memory that each rank needs for it."""

    config: ModelConfig
    args: TrainingArgs
    num_trainable_parameters: int
    max_example_tokens: int
    gpu: Gpu | None
    available_bytes: int
    weights: str  # This is `args.weights`, with `auto` resolved.
    recompute: bool  # This turns on activation checkpointing.
    quantization: quant_config.QuantizationInfo | None = None  # The checkpoint's, if it has one.
    world_size: int = 1

    def __str__(self) -> str:
        parts = []
        if not self.args.full:
            label = self.weights
            if self.quantization and self.weights == "q8":
                label = self.quantization.name
            parts.append(f"{label} weights")
        precision = "bf16" if self.dtype == torch.bfloat16 else "f32"
        device = f"{self.gpu.device} ({self.gpu.name})" if self.gpu else "cpu"
        parts.append(f"{precision} matmuls on {device}")
        if self.world_size > 1:
            parts.append(f"on each of {self.world_size} ranks")
        if self.recompute:
            parts.append("with activation checkpointing")
        return ", ".join(parts)

    @property
    def dtype(self) -> torch.dtype:
        """The compute precision of the matmuls."""
        is_bf16_fast = self.gpu is not None or has_fast_bf16()
        return torch.bfloat16 if is_bf16_fast and self.weights != "f32" else torch.float32

    @property
    def micro_batch_tokens(self) -> int:
        return self.args.micro_batch_tokens or DEFAULT_MICRO_BATCH_TOKENS[self._device_type]

    @cached_property
    def quant_types(self) -> quant_config.QuantTypeMap:
        stored_types = self.quantization.quant_types if self.quantization else None
        return quant_config.get_quant_types(self.config, self.weights, stored_types)

    @property
    def bytes_by_use(self) -> dict[str, int]:
        trainable_bytes = self.num_trainable_parameters * BYTES_PER_TRAINABLE_PARAMETER
        return {
            "frozen weights": 0 if self.args.full else self._frozen_bytes,
            "trained weights and optimiser": trainable_bytes // self.world_size,
            "gathered weights": self._gathered_bytes,
            "activations": self._activation_bytes + RESERVED_BYTES[self._device_type],
        }

    @property
    def required_bytes(self) -> int:
        return sum(self.bytes_by_use.values())

    @property
    def fits(self) -> bool:
        return self.required_bytes <= self.available_bytes

    def build_ops(self) -> TrainingOps:
        if self.gpu is None:
            return CpuTrainingOps(self.dtype)
        from moekit.backends.cuda.train import CudaTrainingOps

        return CudaTrainingOps(self.gpu, self.dtype)

    def make_oom_error(self) -> MoekitError:
        if self.args.full:
            remedy = "--lora"
        elif self.weights != "q4":
            remedy = "--weights q4"
        else:
            remedy = "a smaller model"
        memory = "GPU memory" if self.gpu else "memory"
        return MoekitError(
            f"This run needs {console.format_bytes(self.required_bytes)} of {memory}, and "
            f"{console.format_bytes(self.available_bytes)} was free. Use {remedy}, "
            "--recompute, or a lower --context and --micro-batch-tokens."
        )

    @property
    def _device_type(self) -> str:
        return "gpu" if self.gpu else "cpu"

    @property
    def _frozen_bytes(self) -> int:
        def shard_bytes(spec: ParamSpec) -> int:
            if not quant_config.is_expert_weight(self.config, spec):
                return spec.numel * self.dtype.itemsize // self.world_size
            # FSDP2 cannot shard quantised weights, so only expert parallelism divides them.
            quant_type = self.quant_types[spec.name]
            is_quantized = quant_type in BLOCK_FORMATS
            num_shards = self.args.expert_parallel if is_quantized else self.world_size
            return get_packed_bytes(spec, quant_type) // num_shards

        return sum(map(shard_bytes, parameter_specs(self.config).values()))

    @property
    def _gathered_bytes(self) -> int:
        """What FSDP2 holds unsharded: the embedding, the head and two layers."""
        if self.world_size == 1:
            return 0
        expert_parallel = self.args.expert_parallel
        gathers_experts = self.world_size > expert_parallel and self.weights not in BLOCK_FORMATS
        expert_fraction = 1 / expert_parallel if gathers_experts else 0

        def count_gathered(layer: int | None) -> float:
            return sum(
                spec.numel * (expert_fraction if spec.is_routed_expert else 1)
                for spec in parameter_specs(self.config).values()
                if spec.layer == layer
            )

        num_parameters = count_gathered(None) + 2 * count_gathered(self.config.num_layers - 1)
        # A trainable weight is gathered in float32, and has a float32 gradient.
        bytes_per_parameter = 8 if self.args.full else self.dtype.itemsize
        return round(num_parameters * bytes_per_parameter)

    @property
    def _activation_bytes(self) -> int:
        config = self.config
        hidden_size = config.hidden_size
        itemsize = self.dtype.itemsize

        examples_per_rank = math.ceil(self.args.batch_size / self.world_size)
        num_tokens = min(self.micro_batch_tokens, examples_per_rank * self.max_example_tokens)
        num_tokens = max(num_tokens, self.max_example_tokens)  # An example is never split.

        # These byte counts are for one token in one layer.
        moe_size = config.top_k * config.moe_intermediate_size + config.shared_intermediate_size
        ffn_size = max(moe_size, config.intermediate_size)
        attention_size = 3 * (config.num_heads + config.num_kv_heads) * config.head_dim
        layer_bytes = (2 * ffn_size + attention_size + 2 * hidden_size) * itemsize
        layer_bytes += 12 * hidden_size + 16 * config.num_experts
        saved_bytes = (4 + itemsize) * hidden_size if self.recompute else layer_bytes
        temporary_size = 4 * ffn_size + 3 * max(config.top_k, 1) * hidden_size
        backward_bytes = layer_bytes + temporary_size * itemsize

        total = num_tokens * (config.num_layers * saved_bytes + backward_bytes)
        # One layer's experts are held twice: as their gradient or, on a GPU, dequantised.
        if self.args.full or (self.gpu and self.weights not in quant_config.FLOAT_DTYPES):
            num_weights = 3 * config.num_experts * config.moe_intermediate_size * hidden_size
            total += num_weights * itemsize // self.args.expert_parallel
        return total if self.gpu else round(total * HEAP_OVERHEAD)


def plan_train_memory(
    config: ModelConfig,
    args: TrainingArgs,
    num_trainable_parameters: int,
    max_example_tokens: int,
    quantization: quant_config.QuantizationInfo | None = None,
    dist_context: DistributedContext = SINGLE_PROCESS,
) -> TrainMemoryPlan:
    """Return the most precise, and then the fastest, plan that fits, or else the smallest."""
    gpu, _ = select_gpu(EngineArgs(device=args.device))
    if gpu:
        free_bytes = gpu.get_free_memory()
    else:
        free_bytes = hardware.available_memory() // dist_context.local_world_size
    available_bytes = min(dist_context.all_gather(free_bytes))
    plans = [
        TrainMemoryPlan(
            config=config,
            args=args,
            num_trainable_parameters=num_trainable_parameters,
            max_example_tokens=max_example_tokens,
            gpu=gpu,
            available_bytes=available_bytes,
            weights=weights,
            recompute=recompute,
            quantization=quantization,
            world_size=dist_context.world_size,
        )
        for weights in _list_weight_formats(args, gpu, is_quantized=bool(quantization))
        for recompute in (False, True)
        if args.recompute in (None, recompute)
    ]
    return next((plan for plan in plans if plan.fits), plans[-1])


def _list_weight_formats(args: TrainingArgs, gpu: Gpu | None, is_quantized: bool) -> list[str]:
    """Return the formats to try, in order of preference."""
    if args.weights != "auto":
        return [args.weights]
    if is_quantized and not args.full:
        return ["q8"]
    formats = ["bf16"] if gpu or has_fast_bf16() else ["f32", "bf16"]
    return formats if args.full else [*formats, "q8"]


@contextmanager
def retain_freed_memory() -> Iterator[None]:
    """Stop glibc from returning freed memory to the OS.

    It otherwise returns large allocations at once, and the page faults cost a tenth of a step.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_MAX, 0)
    libc.mallopt(M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        libc.mallopt(M_MMAP_MAX, 2**16)
        libc.mallopt(M_TRIM_THRESHOLD, 2**26)
        libc.malloc_trim(0)
