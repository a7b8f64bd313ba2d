"""A GPU's roofline: the memory bandwidth and bf16 matmul rate that torch reaches on it."""

import time
from collections.abc import Callable

import torch

from moekit.backends.cuda.device import Gpu
from moekit.bench.roofline import Roofline

MATRIX_SIZE = 8192
"""The side of the square matrices. Each takes 134 MB, which no L2 cache can hold."""

NUM_TRIALS = 4


def measure_gpu_roofline(gpu: Gpu) -> Roofline:
    a, b, out = torch.randn(3, MATRIX_SIZE, MATRIX_SIZE, dtype=torch.bfloat16, device=gpu.device)
    copy_seconds = time_gpu_call(gpu, lambda: out.copy_(a))
    matmul_seconds = time_gpu_call(gpu, lambda: torch.matmul(a, b.T, out=out))
    return Roofline(2 * a.nbytes / copy_seconds, MATRIX_SIZE**3 / matmul_seconds)


def time_gpu_call(gpu: Gpu, call: Callable[[], torch.Tensor], repeats: int = 20) -> float:
    """Return the seconds for one call when `repeats` are queued together, in the best trial."""
    times = []
    with gpu.device_guard():
        for _ in range(NUM_TRIALS):
            start = time.perf_counter()
            for _ in range(repeats):
                result = call()
            gpu.download(result.view(-1)[:1])()  # Reading a result waits for the queued work.
            times.append((time.perf_counter() - start) / repeats)
    return min(times)
