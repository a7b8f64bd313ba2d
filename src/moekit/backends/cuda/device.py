"""Finds a GPU, and makes every call into CUDA other than a kernel launch."""

import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.util import find_spec
from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

# Compute capabilities
AMPERE = (8, 0)
ADA = (8, 9)
HOPPER = (9, 0)


class GpuUnavailableError(Exception):
    """The Triton kernels cannot run on this machine's GPU. The message says why."""


@dataclass(frozen=True)
class Gpu:
    """One CUDA device. Tests replace it with a subclass that runs without a GPU."""

    device: torch.device
    name: str
    capability: tuple[int, int]
    num_sms: int

    @property
    def has_fp8(self) -> bool:
        return self.capability >= ADA

    def get_free_memory(self) -> int:
        """Return the free bytes, including any that torch has cached, as from a deleted model."""
        if torch.cuda.memory_allocated(self.device):
            gc.collect()
        cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        free, _ = torch.cuda.mem_get_info(self.device)
        return free + cached

    def device_guard(self) -> AbstractContextManager[object]:
        """Make this the calling thread's current device, on which Triton launches its kernels."""
        return torch.cuda.device(self.device)

    def upload(self, values: Tensor) -> Tensor:
        """Queue a copy to the GPU, without waiting for the kernels that are already queued."""
        return values.pin_memory().to(self.device, non_blocking=True)

    def download(self, values: Tensor) -> Callable[[], Tensor]:
        """Queue a copy to the host. Return a function that waits for it, but for no later work."""
        copy = values.to("cpu", non_blocking=True)
        copied = torch.cuda.Event()
        copied.record()

        def wait() -> Tensor:
            copied.synchronize()
            return copy

        return wait

    def torch_compile(self, function: Callable[..., T]) -> Callable[..., T]:
        """Fuse a function's torch operations into a few kernels with `torch.compile`."""
        return _compile_once(function)

    def capture_graph(self, step: Callable[[], T]) -> Callable[[], T]:
        """Capture `step` as a CUDA graph, and return a function that replays it.

        This GPU's graphs share a memory pool, so replaying any of them may overwrite the result.
        """
        graph = torch.cuda.CUDAGraph()
        stream = self._capture_stream
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()  # This warm-up compiles and loads the kernels, which a capture cannot do.
        with (
            _gc_disabled(),
            torch.cuda.graph(graph, self._graph_pool, stream, capture_error_mode="thread_local"),
        ):
            result = step()

        def replay() -> T:
            graph.replay()
            return result

        return replay

    @cached_property
    def _capture_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device)

    @cached_property
    def _graph_pool(self) -> "torch.cuda._POOL_HANDLE":
        return torch.cuda.graph_pool_handle()


@cache
def _compile_once(function: Callable[..., T]) -> Callable[..., T]:
    return torch.compile(function)


@contextmanager
def _gc_disabled() -> Iterator[None]:
    """A capture would be invalid if the collector freed another model's graph during it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def find_gpu(index: int | None) -> Gpu | None:
    """Return the GPU with this index, or the current one, or `None` if torch sees no GPU at all."""
    if not torch.cuda.is_available():
        if torch.backends.mps.is_available():
            raise GpuUnavailableError("Triton does not run on Apple's GPUs")
        return None
    if torch.version.hip:
        raise GpuUnavailableError("the kernels are written for NVIDIA's GPUs")
    if index is not None and index >= torch.cuda.device_count():
        raise GpuUnavailableError(f"the last GPU is cuda:{torch.cuda.device_count() - 1}")
    device = torch.device("cuda", torch.cuda.current_device() if index is None else index)
    props = torch.cuda.get_device_properties(device)
    if (props.major, props.minor) < AMPERE:
        raise GpuUnavailableError(f"{props.name} is older than Ampere")
    if not find_spec("triton"):
        raise GpuUnavailableError("Triton is not installed")
    import triton

    try:
        triton.runtime.driver.active.get_current_target()  # This builds Triton's launcher.
    except Exception as error:
        raise GpuUnavailableError(
            f"Triton needs a C compiler and Python's headers ({error})"
        ) from error
    return Gpu(device, props.name, (props.major, props.minor), props.multi_processor_count)
