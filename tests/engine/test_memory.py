"""The device and weight format that memory planning chooses, on fake GPUs of several sizes."""

from dataclasses import dataclass

import pytest
import torch

from moekit import MoekitError
from moekit.backends.cpu.backend import CpuBackend
from moekit.backends.cuda import device as gpus
from moekit.config import ModelConfig
from moekit.engine.args import EngineArgs
from moekit.engine.memory import plan_memory
from moekit.utils import hardware

MIXTRAL = ModelConfig(
    family="mixtral", vocab_size=32000, hidden_size=4096, num_layers=32,
    max_position_embeddings=32768, num_heads=32, num_kv_heads=8, head_dim=128, num_experts=8,
    top_k=2, moe_intermediate_size=14336,
)  # fmt: skip


@pytest.fixture
def plan_for(monkeypatch):
    def plan_for(gpu_gib, host_gib=16, capability=gpus.HOPPER, **options):
        @dataclass(frozen=True)
        class FakeGpu(gpus.Gpu):
            def get_free_memory(self):
                return gpu_gib * 2**30

        gpu = FakeGpu(torch.device("cuda:0"), "a card", capability, 100)
        monkeypatch.setattr("moekit.engine.memory.find_gpu", lambda index: gpu)
        monkeypatch.setattr(hardware, "available_memory", lambda: host_gib * 2**30)
        plan = plan_memory(MIXTRAL, EngineArgs(**options))
        plan.check_fits("Mixtral")
        return plan

    return plan_for


def test_mixtral_fits_one_80_gb_card_at_full_context(plan_for):
    plan = plan_for(78)
    assert str(plan) == "q8 on cuda:0 (a card), context 32,768"
    assert plan.non_kv_cache_bytes + plan.num_pages * plan.backend.page_bytes < 72 * 2**30
    assert plan.backend.weight_bytes == pytest.approx(46.7e9 * 8.5 / 8, rel=0.001)


def test_auto_prefers_bf16_while_a_long_context_fits(plan_for):
    assert (plan_for(139).weight_format, plan_for(91).weight_format) == ("bf16", "q8")
    assert plan_for(91, context=1024).weight_format == "bf16"


def test_a_small_gpu_offloads_experts_to_the_host(plan_for):
    for plan in (plan_for(24, 128, weights="q4"), plan_for(78, 128, weights="q4", memory="21GB")):
        assert str(plan).endswith("room for 62% of the experts, the rest in the host's memory")
        backend = plan.backend
        offloaded_bytes = backend.routed_expert_bytes * (1 - plan.resident_fraction)
        assert backend.weight_bytes - offloaded_bytes + plan.num_pages * backend.page_bytes < 21e9


def test_without_room_on_either_the_cpu_offloads_to_disk_and_says_why(plan_for):
    assert "; the GPU has only 25.77 GB free; room for 25% of the experts" in str(plan_for(24))
    for plan in (plan_for(4, 128), plan_for(78, 128, device="cpu")):
        assert plan.backend.device == torch.device("cpu")


@pytest.mark.parametrize(
    ("machine", "options", "message"),
    [
        (
            (40, 8),
            {"device": "cuda"},
            "of GPU memory in q8, and 42.95 GB is available. Use --weights q4",
        ),
        ((78,), {"weights": "bf16"}, "Use --weights q8"),
        ((4, 128), {"device": "cuda"}, "Use --device cpu"),
        ((4, 1), {}, "Use a smaller model"),
        ((52, 1), {"context": 32768}, "there is room for"),
        ((78, 16, gpus.AMPERE), {"weights": "fp8"}, "fp8 needs a GPU of the Ada"),
        ((78,), {"weights": "fp8", "device": "cpu"}, "fp8 needs a GPU"),
    ],
)
def test_refusals_say_what_would_fit(plan_for, machine, options, message):
    with pytest.raises(MoekitError, match=message):
        plan_for(*machine, **options)


def test_apples_gpu_falls_back_to_the_cpu_kernels(monkeypatch):
    monkeypatch.setattr("moekit.engine.memory.find_gpu", gpus.find_gpu)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(MoekitError, match="Cannot run on cuda:1: torch finds no GPU"):
        plan_memory(MIXTRAL, EngineArgs(device="cuda:1"))
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    for device in ("auto", "mps"):
        plan = plan_memory(MIXTRAL, EngineArgs(device=device))
        assert isinstance(plan.backend, CpuBackend)
        assert "; Triton does not run on Apple's GPUs" in str(plan)
