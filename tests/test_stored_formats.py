"""Files that commit 4aea694 wrote must open for ever, and give the results that they gave then.

A failure here is a bug in the code. Never rewrite the fixtures to make a test pass.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch

import moekit

FIXTURES = Path(__file__).parent / "fixtures" / "v1"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
INPUT_IDS = EXPECTED["ids"]
MODELS = ("base", "adapter", "q8", "q4", "hash", "router-bias")

# The options with which the interrupted runs were started. A run resumes only with the same ones.
RUN_OPTIONS = {"weights": "f32", "threads": 1, "batch_size": 4, "lr": 0.01, "steps": 6}
SFT_OPTIONS = {"model": "base", "rank": 2}
TRAIN_OPTIONS = {
    "architecture": "deepseek",
    "vocab_size": 288,
    "context": 64,
    "width": 8,
    "layers": 2,
    "heads": 2,
    "kv_heads": 1,
    "ffn_width": 8,
    "experts": 4,
    "segments": 2,
    "shared_experts": 1,
    "init_std": 0.2,
}
SAVED_STEP = 3


@pytest.fixture(autouse=True)
def copy_of_fixtures(tmp_path, monkeypatch):
    """Each test works in its own copy, since the files name one another by relative paths."""
    monkeypatch.chdir(shutil.copytree(FIXTURES, tmp_path / "v1"))


def assert_stored_logits(logits, name, atol=1e-4):
    """The default tolerance allows only for another processor's float32 rounding."""
    expected = torch.tensor(EXPECTED["logits"][name])
    torch.testing.assert_close(logits[-1], expected, atol=atol, rtol=0)


def compute_logits(folder):
    with torch.no_grad():
        return moekit.load_model(folder)(torch.tensor([INPUT_IDS]))[0]


def assert_contains(actual, expected, path="numbers"):
    """Compare nested JSON values. A later release may add keys to an object."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value, f"{path}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), path
        for index, value in enumerate(expected):
            assert_contains(actual[index], value, f"{path}[{index}]")
    else:
        assert actual == pytest.approx(expected, abs=2e-5), path


@pytest.mark.parametrize("name", MODELS)
def test_a_model_loads_as_a_module(name):
    assert_stored_logits(compute_logits(name), name)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_loads_in_the_engine(name):
    llm = moekit.load(name, weights="f32", threads=1)
    assert_stored_logits(llm.logits(INPUT_IDS), name)
    assert llm.tokenizer.encode("The miller mends a red gate.") == EXPECTED["token_ids"]


def test_an_adapter_loads_on_a_base_that_has_moved():
    Path("base").rename("moved")
    llm = moekit.load("moved", adapter="adapter", weights="f32", threads=1)
    assert_stored_logits(llm.logits(INPUT_IDS), "adapter")


def test_a_trace_gives_the_same_report():
    assert_contains(moekit.analysis.routing("routing.trace").numbers, EXPECTED["report"])


@pytest.mark.parametrize(
    ("task", "data", "options"),
    [("train", "text.txt", TRAIN_OPTIONS), ("sft", "chats.jsonl", SFT_OPTIONS)],
    ids=["train", "sft"],
)
def test_an_interrupted_run_resumes_to_the_uninterrupted_result(task, data, options):
    name = f"{task}-run"
    steps = []
    getattr(moekit, task)(data, name, callbacks=[steps.append], **RUN_OPTIONS, **options)

    # A run that ignored its checkpoint and started again would reach the same result.
    assert steps[0]["step"] == SAVED_STEP + 1
    lines = Path(name, "metrics.jsonl").read_text().splitlines()
    losses = [json.loads(line)["loss"] for line in lines]
    assert losses == pytest.approx(EXPECTED["losses"][name], abs=1e-4)
    assert_stored_logits(compute_logits(name), name, atol=1e-3)
