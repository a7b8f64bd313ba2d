"""Training on a GPU against the reference and the CPU, and serving what was trained."""

import gradients
import pytest
import torch
from checkpoints import SmallModel, random_token_ids, relative_error

import moekit
from moekit.backends.cuda.train import CudaTrainingOps
from moekit.training.tokenizer_training import train_tokenizer

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("routing", "lora_rank", "dtype"),
    [
        ("spread", 8, torch.bfloat16),
        ("spread", 3, torch.float32),
        ("one takes all", 0, torch.bfloat16),
        ("some skipped", 3, torch.bfloat16),
        ("all skipped", 0, torch.bfloat16),
    ],
)
def test_experts(each_gpu, routing, lora_rank, dtype):
    gradients.check_experts(CudaTrainingOps(each_gpu, dtype), routing, lora_rank)


def test_experts_with_many_tiles(each_gpu):
    ops = CudaTrainingOps(each_gpu, torch.bfloat16)
    gradients.check_experts(
        ops, "spread", 0, num_tokens=150, hidden_size=264, intermediate_size=136, num_experts=3
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rowwise_ops_and_loss(gpu, dtype):
    gradients.check_rows(CudaTrainingOps(gpu, dtype))
    gradients.check_loss(CudaTrainingOps(gpu, dtype))


TINY = {
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
}
PAIRS = [{"prompt": f"Q{n}", "chosen": "Yes", "rejected": "Not at all"} for n in range(2)]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "shared_expert_intermediate_size": 16}
    model = SmallModel(
        tmp_path_factory.mktemp("tiny"), "qwen2_moe", vocab_size=258, **TINY, **sizes
    )
    train_tokenizer([["a"]], 258, model.folder)
    return model.folder


@pytest.mark.parametrize(
    ("task", "weights", "full", "tolerance"),
    [("sft", "f32", True, 1e-3), ("dpo", "q8", False, 0.05), ("sft", "q4", False, 0.05)],
)
def test_training_run_matches_the_cpu(gpu, tiny, tmp_path, task, weights, full, tolerance):
    settings = {"model": tiny, "weights": weights, "full": full, "steps": 2, "batch_size": 2}
    actual, expected = (
        getattr(moekit, task)(PAIRS, tmp_path / device, device=device, lr=1e-3, **settings)
        for device in ("cuda", "cpu")
    )
    for name in ("loss", "balance_loss", "grad_norm"):
        assert actual[name] == pytest.approx(expected[name], tolerance)


@pytest.mark.parametrize(("weights", "tolerance"), [("f32", 1e-4), ("q8", 0.03)])
@pytest.mark.parametrize("length", [2, 9])
def test_an_adapter_is_served(gpu, tiny, tmp_path, weights, tolerance, length):
    moekit.sft(PAIRS, tmp_path, model=tiny, device="cpu", lr=0.05, steps=1, batch_size=2)
    ids = random_token_ids(length)
    expected, base = (moekit.load(each, "f32", "cpu").logits(ids) for each in (tmp_path, tiny))
    actual = moekit.load(tmp_path, weights, "cuda").logits(ids)
    assert relative_error(actual, expected) < tolerance < relative_error(base, expected) / 3


@pytest.mark.parametrize("settings", [{"architecture": "hash"}, {"bias_rate": 0.05}])
def test_hashed_and_biased_routers_are_served(gpu, tmp_path, settings):
    shape = {"width": 32, "layers": 1, "experts": 4, "vocab_size": 258, "context": 16}
    moekit.train(PAIRS, tmp_path, device="cpu", steps=3, init_std=0.1, **shape, **settings)
    actual, expected = (
        moekit.load(tmp_path, "f32", device).logits(random_token_ids(9))
        for device in ("cuda", "cpu")
    )
    assert relative_error(actual, expected) < 1e-4
