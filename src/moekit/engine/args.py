"""What the user asked for in loading a model, checked."""

import math
import os
import re
import sys
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral

from moekit.checkpoint import quant_config
from moekit.errors import MoekitError


@dataclass(frozen=True)
class EngineArgs:
    weights: str = "auto"
    device: str = "auto"
    context: int | None = None
    threads: int | None = None
    step_tokens: int | None = None
    memory: int | str | None = None
    expert_parallel: int = 1
    tensor_parallel: int = 1

    def __post_init__(self) -> None:
        limits = {"context": sys.maxsize, "threads": 1024, "step_tokens": 8192}
        for name, most in (limits | {"expert_parallel": 1024, "tensor_parallel": 1024}).items():
            if (value := getattr(self, name)) is None:
                continue
            if not isinstance(value, Integral) or not 1 <= int(value) <= most:
                limit = f"from 1 to {most:,}" if most < sys.maxsize else "of 1 or more"
                raise MoekitError(f"{name} is {value!r}. Give a whole number {limit}.")
        if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", str(self.device)):
            raise MoekitError(f"Unknown device {self.device!r}. Use auto, cpu, cuda or cuda:N.")
        if self.weights not in ("auto", *quant_config.GPU_WEIGHT_FORMATS):
            known = ", ".join(quant_config.GPU_WEIGHT_FORMATS)
            raise MoekitError(f"Unknown weights {self.weights!r}. Use auto, {known}.")
        if self.world_size > 1 and ":" in str(self.device):
            raise MoekitError("Each rank takes its own GPU. Choose them with CUDA_VISIBLE_DEVICES.")
        _ = self.memory_budget

    @property
    def world_size(self) -> int:
        return self.expert_parallel * self.tensor_parallel

    @property
    def local_world_size(self) -> int:
        """The ranks that share this machine."""
        return min(int(os.environ.get("LOCAL_WORLD_SIZE", self.world_size)), self.world_size)

    @cached_property
    def memory_budget(self) -> float:
        """Bytes, for weights and cache."""
        if self.memory is None:
            return math.inf
        from pydantic import ByteSize, TypeAdapter

        try:
            return TypeAdapter(ByteSize).validate_python(self.memory)
        except ValueError:
            raise MoekitError(f"memory is {self.memory!r}. Give a size such as 12GB.") from None
