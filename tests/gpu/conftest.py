"""These tests run on the GPU if there is one, and otherwise in Triton's interpreter."""

from dataclasses import replace

import pytest
import torch

from moekit.backends.cuda.device import ADA, HOPPER, find_gpu

pytest.importorskip("triton")


@pytest.fixture(scope="session")
def gpus():
    """A GPU with Hopper's TMA descriptors and configs if possible, and one with plain loads."""
    if torch.cuda.is_available():
        gpu = find_gpu(None)
        return gpu, replace(gpu, capability=min(gpu.capability, ADA))
    import interpreter

    interpreter.patch_interpreter()
    return interpreter.make_gpu(HOPPER), interpreter.make_gpu(ADA)


@pytest.fixture
def gpu(gpus, monkeypatch):
    """The GPU that loading finds. New tensors hold NaN, to expose reads of uninitialised memory."""
    monkeypatch.setattr("moekit.engine.memory.find_gpu", lambda index: gpus[0])
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield gpus[0]
    torch.use_deterministic_algorithms(False)


@pytest.fixture(params=["descriptors", "plain loads"])
def each_gpu(request, gpu, gpus):
    return gpus[0] if request.param == "descriptors" else gpus[1]
