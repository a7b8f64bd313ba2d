"""A GPU: what it can do, and every call into CUDA other than a kernel's launch."""

import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.util import find_spec
from typing import TypeVar

import torch
from torch import Tensor

Results = TypeVar("Results")

AMPERE, ADA, HOPPER = (8, 0), (8, 9), (9, 0)


class GpuUnavailableError(Exception):
    """Why the Triton kernels cannot run here."""


@dataclass(frozen=True)
class Gpu:
    device: torch.device
    name: str
    capability: tuple[int, int]
    num_sms: int

    @property
    def has_fp8(self) -> bool:
        return self.capability >= ADA

    def get_free_memory(self) -> int:
        """Includes what torch holds in reserve, such as the memory of a model that was dropped."""
        if torch.cuda.memory_allocated(self.device):
            gc.collect()
        reserve = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return torch.cuda.mem_get_info(self.device)[0] + reserve

    def device_guard(self) -> AbstractContextManager[object]:
        """Triton launches on the calling thread's current device."""
        return torch.cuda.device(self.device)

    def upload(self, values: Tensor) -> Tensor:
        """A copy that does not wait for the kernels queued before it."""
        return values.pin_memory().to(self.device, non_blocking=True)

    def download(self, values: Tensor) -> Callable[[], Tensor]:
        """Queue a copy to the host. The result waits for it, and not for anything queued later."""
        copy, copied = values.to("cpu", non_blocking=True), torch.cuda.Event()
        copied.record()

        def wait() -> Tensor:
            copied.synchronize()
            return copy

        return wait

    def torch_compile(self, function: Callable[..., Results]) -> Callable[..., Results]:
        """Plain torch operations, as the few kernels that torch's compiler makes of them."""
        return _compiled(function)

    def capture_graph(self, step: Callable[[], Results]) -> Callable[[], Results]:
        """`step` as a CUDA graph. Replaying any of this GPU's graphs may overwrite its result."""
        graph, stream = torch.cuda.CUDAGraph(), self._capture_stream
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()  # compiles and loads its kernels, which a capture cannot do
        with (
            _no_collection(),
            torch.cuda.graph(graph, self._graph_pool, stream, capture_error_mode="thread_local"),
        ):
            result = step()

        def replay() -> Results:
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
def _compiled(function: Callable[..., Results]) -> Callable[..., Results]:
    return torch.compile(function)


@contextmanager
def _no_collection() -> Iterator[None]:
    """Freeing another model's graph in the middle of a capture would invalidate it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def find_gpu(index: int | None) -> Gpu | None:
    """The GPU of this index, else the current one. `None` if torch sees no GPU of any kind."""
    if not torch.cuda.is_available():
        if torch.backends.mps.is_available():
            raise GpuUnavailableError("Triton does not run on Apple's GPUs")
        return None
    if torch.version.hip:
        raise GpuUnavailableError("the kernels are written for NVIDIA's GPUs")
    if index is not None and index >= torch.cuda.device_count():
        raise GpuUnavailableError(f"the last GPU is cuda:{torch.cuda.device_count() - 1}")
    device = torch.device("cuda", torch.cuda.current_device() if index is None else index)
    chip = torch.cuda.get_device_properties(device)
    if (chip.major, chip.minor) < AMPERE:
        raise GpuUnavailableError(f"{chip.name} is older than Ampere")
    if not find_spec("triton"):
        raise GpuUnavailableError("Triton is not installed")
    import triton

    try:
        triton.runtime.driver.active.get_current_target()  # builds Triton's launcher
    except Exception as error:
        raise GpuUnavailableError(
            f"Triton needs a C compiler and Python's headers ({error})"
        ) from error
    return Gpu(device, chip.name, (chip.major, chip.minor), chip.multi_processor_count)
