"""These tests run on the GPU if there is one, and otherwise in Triton's interpreter."""

from dataclasses import replace

import pytest
import torch

from moekit.backends.cuda.device import ADA, HOPPER, find_gpu

pytest.importorskip("triton")


@pytest.fixture(scope="session")
def chips():
    """One with Hopper's descriptors and tiles, if possible, and one with plain loads."""
    if torch.cuda.is_available():
        gpu = find_gpu(None)
        return gpu, replace(gpu, capability=min(gpu.capability, ADA))
    import interpreter

    interpreter.complete()
    return interpreter.chip(HOPPER), interpreter.chip(ADA)


@pytest.fixture
def gpu(chips, monkeypatch):
    """Loading finds it. Fresh tensors hold NaN, to expose a read of what was never written."""
    monkeypatch.setattr("moekit.engine.memory.find_gpu", lambda index: chips[0])
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield chips[0]
    torch.use_deterministic_algorithms(False)


@pytest.fixture(params=["descriptors", "plain loads"])
def each_gpu(request, gpu, chips):
    return chips[request.param == "plain loads"]
