"""The engine's arguments, which are the user's options for loading a model."""

import math
import os
import re
import sys
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral

from moekit.checkpoint import quant_config
from moekit.errors import MoekitError

MAX_VALUES = {
    "context": sys.maxsize,
    "threads": 1024,
    "step_tokens": 8192,
    "expert_parallel": 1024,
    "tensor_parallel": 1024,
}


@dataclass(frozen=True)
class EngineArgs:
    """The validated options of `moekit.load`. `plan_memory` resolves `auto` and `None`."""

    weights: str = "auto"
    device: str = "auto"
    context: int | None = None  # This sets `max_model_len`.
    threads: int | None = None
    step_tokens: int | None = None  # This sets `max_num_batched_tokens`.
    memory: int | str | None = None
    expert_parallel: int = 1
    tensor_parallel: int = 1

    def __post_init__(self) -> None:
        for name, maximum in MAX_VALUES.items():
            if (value := getattr(self, name)) is None:
                continue
            if not isinstance(value, Integral) or not 1 <= int(value) <= maximum:
                allowed = f"from 1 to {maximum:,}" if maximum < sys.maxsize else "of 1 or more"
                raise MoekitError(f"{name} is {value!r}. Give a whole number {allowed}.")
        if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", str(self.device)):
            raise MoekitError(f"Unknown device {self.device!r}. Use auto, cpu, cuda or cuda:N.")
        if self.weights not in ("auto", *quant_config.GPU_WEIGHT_FORMATS):
            known = ", ".join(quant_config.GPU_WEIGHT_FORMATS)
            raise MoekitError(f"Unknown weights {self.weights!r}. Use auto, {known}.")
        if self.world_size > 1 and ":" in str(self.device):
            raise MoekitError("Each rank takes its own GPU. Choose them with CUDA_VISIBLE_DEVICES.")
        _ = self.memory_budget  # This validates `memory`.

    @property
    def world_size(self) -> int:
        return self.expert_parallel * self.tensor_parallel

    @property
    def local_world_size(self) -> int:
        """The number of ranks on this machine."""
        return min(int(os.environ.get("LOCAL_WORLD_SIZE", self.world_size)), self.world_size)

    @cached_property
    def memory_budget(self) -> float:
        """The limit on the weights and the KV cache together, in bytes."""
        if self.memory is None:
            return math.inf
        from pydantic import ByteSize, TypeAdapter  # It is slow to import.

        try:
            return TypeAdapter(ByteSize).validate_python(self.memory)
        except ValueError:
            raise MoekitError(f"memory is {self.memory!r}. Give a size such as 12GB.") from None
