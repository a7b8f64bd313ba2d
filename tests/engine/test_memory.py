"""Which device and format are chosen, for GPUs of several sizes that are only described."""

from dataclasses import dataclass

import pytest
import torch

from moekit import MoekitError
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
def placed(monkeypatch):
    def placed(gpu_gib, host_gib=16, capability=gpus.HOPPER, **wishes):
        @dataclass(frozen=True)
        class Described(gpus.Gpu):
            def get_free_memory(self):
                return gpu_gib * 2**30

        gpu = Described(torch.device("cuda:0"), "a card", capability, 100)
        monkeypatch.setattr("moekit.engine.memory.find_gpu", lambda index: gpu)
        monkeypatch.setattr(hardware, "available_memory", lambda: host_gib * 2**30)
        placement = plan_memory(MIXTRAL, EngineArgs(**wishes))
        placement.check_fits("Mixtral")
        return placement

    return placed


def test_mixtral_fits_one_80_gb_card_at_full_context(placed):
    placement = placed(78)
    assert str(placement) == "q8 on cuda:0 (a card), context 32,768"
    assert placement.non_kv_cache_bytes + placement.num_pages * placement.page_bytes < 72 * 2**30
    assert placement.weight_bytes == pytest.approx(46.7e9 * 8.5 / 8, rel=0.001)


def test_auto_prefers_bf16_while_a_long_context_fits(placed):
    assert (placed(139).weight_format, placed(91).weight_format) == ("bf16", "q8")
    assert placed(91, context=1024).weight_format == "bf16"


def test_a_small_gpu_shares_the_experts_with_the_host(placed):
    for placement in (placed(24, 128, weights="q4"), placed(78, 128, weights="q4", memory="21GB")):
        assert str(placement).endswith("room for 62% of the experts, the rest in the host's memory")
        held = placement.weight_bytes - placement.routed_expert_bytes * (
            1 - placement.resident_fraction
        )
        assert held + placement.num_pages * placement.page_bytes < 21e9


def test_without_room_on_either_the_cpu_pages_and_says_why(placed):
    assert "; the GPU has only 25.77 GB free; room for 25% of the experts" in str(placed(24))
    assert placed(4, 128).device == placed(78, 128, device="cpu").device == "cpu"


@pytest.mark.parametrize(
    ("sizes", "wishes", "message"),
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
def test_refusals_say_what_would_fit(placed, sizes, wishes, message):
    with pytest.raises(MoekitError, match=message):
        placed(*sizes, **wishes)


def test_apples_gpu_gives_way_to_the_cpu_kernels(monkeypatch):
    monkeypatch.setattr("moekit.engine.memory.find_gpu", gpus.find_gpu)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(MoekitError, match="Cannot run on cuda:1: torch finds no GPU"):
        plan_memory(MIXTRAL, EngineArgs(device="cuda:1"))
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    for device in ("auto", "mps"):
        placement = plan_memory(MIXTRAL, EngineArgs(device=device))
        assert placement.uses_cpu_kernels
        assert "; Triton does not run on Apple's GPUs" in str(placement)
