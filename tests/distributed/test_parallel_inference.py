"""A model spread over ranks gives one process's logits. `MOEKIT_TEST_RANKS=4` takes four."""

import json
import os
import subprocess
import sys

import pytest
import torch
from checkpoints import error_of, tokens
from commands import refuse, succeed

import moekit
from moekit.checkpoint.families import read_config
from moekit.checkpoint.lora import LoraAdapter
from moekit.checkpoint.peft import write_adapter
from moekit.checkpoint.resolve import resolve_source
from moekit.engine.args import EngineArgs
from moekit.llm import LLMLoader

RANKS = int(os.environ.get("MOEKIT_TEST_RANKS", 2))
IDS = tokens(70)
WAYS = [(RANKS, 1), (1, RANKS), *[(2, RANKS // 2)] * (RANKS > 2)]
FAMILIES = "mixtral", "deepseek", "granitemoe", "olmoe", "qwen2_moe", "qwen3_moe", "llama"
CASES = [
    (family, *way)
    for family in FAMILIES
    for way in WAYS
    if way[0] == 1 or (family != "llama" and (family, way[0]) != ("granitemoe", 4))
]
ALIGNED = {"hidden_size": 128, "intermediate_size": 128}
PROGRAM = f"""
import json, sys, psutil, torch, moekit
results = []
for options in json.load(sys.stdin):
    llm = moekit.load(**options, step_tokens=48)
    disabled = [1] if llm.config.num_experts else None
    steered = llm.generate({IDS}, max_tokens=5, temperature=0, disabled_experts=disabled)
    results.append((llm.logits({IDS}), steered.token_ids))
psutil.Process().children()[0].kill()
try:
    llm.logits([1])
except moekit.MoekitError as error:
    results.append(str(error))
torch.save(results, sys.argv[1])
"""


def adapter_for(folder, out):
    config = read_config(source := resolve_source(folder))
    adapter = LoraAdapter({}, 1.0).with_all_targets(
        config, 4, random := torch.Generator().manual_seed(0)
    )
    for _, b in adapter.lora_weights.values():
        b.data.normal_(0, 0.1, generator=random)
    out.mkdir(exist_ok=True)
    write_adapter(out, adapter, config, source, "")
    return str(out)


@pytest.fixture(scope="module")
def results(small, tmp_path_factory):
    """The options of each load, and what the ranks made of them."""
    root, loads = tmp_path_factory.mktemp("ranks"), {}
    for family, experts, parts in CASES:
        folder = small(family).folder
        options = {
            "model": str(folder),
            "weights": "f32",
            "adapter": adapter_for(folder, root / family),
        }
        loads[family, experts, parts] = options | {
            "expert_parallel": experts,
            "tensor_parallel": parts,
        }
    for experts, parts in WAYS:
        options = {"model": str(small(**ALIGNED).folder), "weights": "q4", "context": 128}
        loads["q4", experts, parts] = options | {
            "expert_parallel": experts,
            "tensor_parallel": parts,
        }
    share = LLMLoader(
        options["model"], EngineArgs("q4", context=128, expert_parallel=RANKS)
    ).memory_plan
    budget = (
        share.weight_bytes + share.num_pages * share.page_bytes - share.routed_expert_bytes // 2
    )
    loads["paged", *WAYS[0]] = loads["q4", *WAYS[0]] | {"memory": budget}
    command = sys.executable, "-c", PROGRAM, root / "results"
    done = subprocess.run(
        command, input=json.dumps([*loads.values()]), capture_output=True, text=True, timeout=280
    )
    assert done.returncode == 0, done.stderr
    assert "the rest read from the disk" in done.stderr
    *outputs, fault = torch.load(root / "results")
    return dict(zip(loads, zip(loads.values(), outputs, strict=True), strict=True)) | {
        "fault": fault
    }


def alone(options):
    return moekit.load(**{name: v for name, v in options.items() if "parallel" not in name})


@pytest.mark.parametrize("case", CASES, ids=str)
def test_float32_equals_one_process(results, case):
    options, (logits, answer) = results[case]
    llm = alone(options)
    assert error_of(logits, llm.logits(IDS)) < 1e-5
    disabled = [1] if llm.config.num_experts else None
    assert (
        answer
        == llm.generate(IDS, max_tokens=5, temperature=0, disabled_experts=disabled).token_ids
    )


@pytest.mark.parametrize("way", WAYS, ids=str)
def test_blocks_differ_only_by_the_order_of_sums(results, way):
    options, (logits, _) = results["q4", *way]
    expected = alone(options).logits(IDS)
    assert error_of(logits[0], expected[0]) < 1e-5
    assert (logits - expected).abs().median() < 0.01 * expected.std()


def test_a_share_may_be_paged(results):
    assert torch.equal(results["paged", *WAYS[0]][1][0], results["q4", *WAYS[0]][1][0])


def test_a_lost_rank_is_one_clear_error(results):
    assert results["fault"].startswith("Lost contact with another rank")


def test_the_command_starts_and_ends_its_ranks(talker):
    arguments = (
        "generate",
        "Hi",
        "-m",
        talker.folder,
        "--weights",
        "f32",
        "--max-tokens",
        8,
        "--seed",
        0,
    )
    spread = succeed(*arguments, "--tensor-parallel", 2)
    assert spread.stdout == succeed(*arguments).stdout
    assert spread.stderr.count("on each of 2 ranks") == 1
    assert "cannot be cut into 3" in refuse(*arguments, "--tensor-parallel", 3)
    assert "cannot be dealt to 7 ranks" in refuse(*arguments, "--expert-parallel", 7)
