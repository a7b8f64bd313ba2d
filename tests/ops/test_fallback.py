"""An operation that a backend has no kernel for falls back to the reference."""

import json

import pytest
import torch
from checkpoints import random_token_ids, relative_error

import moekit
from moekit.backends.cpu.ops import CpuOps
from moekit.backends.cpu.train.ops import CpuTrainingOps
from moekit.checkpoint.families import native
from moekit.checkpoint.model_config import parse_hf_config
from moekit.ops.fallback import note_fallback


@pytest.fixture(scope="module")
def geglu(small):
    """A Qwen2-MoE with GeGLU, which only moekit's own config can describe, and its oracle."""
    model = small("qwen2_moe", hidden_act="gelu_pytorch_tanh")
    path = model.folder / "config.json"
    fields = native.export_config(
        parse_hf_config(json.loads(path.read_text()) | {"hidden_act": "silu"})
    )
    fields["model"]["activation"] = "gelu_tanh"
    path.write_text(json.dumps(fields))
    return model


def test_the_reference_has_geglu(geglu):
    ids = random_token_ids(20)
    assert relative_error(moekit.load(geglu.folder, "f32").logits(ids), geglu.logits(ids)) < 1e-5


def test_quantized_experts_fall_back_with_one_warning(geglu, capsys):
    note_fallback.cache_clear()
    llm, ids = moekit.load(geglu.folder, "q8", step_tokens=8), random_token_ids(20)
    assert capsys.readouterr().err.count("experts has no kernel") == 1
    difference = (llm.logits(ids) - geglu.logits(ids)).abs().amax(1)
    assert difference.median() < 0.02 * geglu.logits(ids).abs().max()
    # The first chunks of this prompt need no logits, so their last layer has no rows.
    assert (
        len(llm.generate(random_token_ids(30, seed=1), max_tokens=3, ignore_eos=True).token_ids)
        == 3
    )


def test_training_falls_back_for_the_activation(geglu):
    model, ids = moekit.load_model(geglu.folder), torch.tensor([random_token_ids(20)])
    parameters = list(model.parameters())
    expected = torch.autograd.grad(model(ids).square().mean(), parameters)
    ops = CpuTrainingOps(torch.float32)
    found = torch.autograd.grad(model(ids, ops).square().mean(), parameters)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5)


def test_a_missing_operation_falls_back(small, monkeypatch):
    model, ids = small("mistral"), random_token_ids(20)
    with_kernel = moekit.load(model.folder, "q8").logits(ids)
    monkeypatch.delattr(CpuOps, "linear")
    assert relative_error(moekit.load(model.folder, "q8").logits(ids), with_kernel) < 0.02
