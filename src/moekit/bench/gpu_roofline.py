"""How fast a GPU moves memory and multiplies in bf16, as torch's own libraries do it."""

import time
from collections.abc import Callable

import torch

from moekit.backends.cuda.device import Gpu
from moekit.bench.roofline import Roofline

SIDE = 8192
"""Of the square matrices, whose 134 MB are also too much for any L2 cache."""


def measure_gpu_roofline(gpu: Gpu) -> Roofline:
    a, b, out = torch.randn(3, SIDE, SIDE, dtype=torch.bfloat16, device=gpu.device)
    copy = time_gpu_call(gpu, lambda: out.copy_(a))
    product = time_gpu_call(gpu, lambda: torch.matmul(a, b.T, out=out))
    return Roofline(2 * a.nbytes / copy, SIDE**3 / product)


def time_gpu_call(gpu: Gpu, call: Callable[[], torch.Tensor], repeats: int = 20) -> float:
    """For one call among many queued together: the best of a few rounds."""
    times = []
    with gpu.device_guard():
        for _ in range(4):
            start = time.perf_counter()
            for _ in range(repeats):
                result = call()
            gpu.download(result.view(-1)[:1])()
            times.append((time.perf_counter() - start) / repeats)
    return min(times)
