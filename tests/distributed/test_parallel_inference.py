"""Tensor parallelism and expert parallelism give the same logits as one process.

The tests use two ranks, or four with `MOEKIT_TEST_RANKS=4`.
"""

import json
import os
import subprocess
import sys
from typing import NamedTuple

import pytest
import torch
from checkpoints import FAMILIES, random_token_ids, relative_error
from commands import refuse, succeed

import moekit
from moekit.checkpoint.lora import LoraAdapter
from moekit.checkpoint.model_config import read_config
from moekit.checkpoint.peft import write_adapter
from moekit.checkpoint.resolve import resolve_source
from moekit.engine.args import EngineArgs
from moekit.llm import LLMLoader

WORLD_SIZE = int(os.environ.get("MOEKIT_TEST_RANKS", 2))
INPUT_IDS = random_token_ids(70)

# A layout is a pair of expert_parallel and tensor_parallel.
EXPERT_PARALLEL_ONLY = (WORLD_SIZE, 1)
LAYOUTS = [EXPERT_PARALLEL_ONLY, (1, WORLD_SIZE)]
if WORLD_SIZE > 2:
    LAYOUTS.append((2, WORLD_SIZE // 2))

CASES = [
    (family, expert_parallel, tensor_parallel)
    for family in FAMILIES
    if family != "mistral"
    for expert_parallel, tensor_parallel in LAYOUTS
    if expert_parallel == 1
    or (family != "llama" and (family, expert_parallel) != ("granitemoe", 4))
]
BLOCK_ALIGNED = {"hidden_size": 128, "intermediate_size": 128}

# One driver loads every model in turn. It then kills one of its workers.
DRIVER = f"""
import json, sys, psutil, torch, moekit
results = []
for options in json.load(sys.stdin):
    llm = moekit.load(**options, step_tokens=48)
    disabled = [1] if llm.config.num_experts else None
    completion = llm.generate({INPUT_IDS}, max_tokens=5, temperature=0, disabled_experts=disabled)
    results.append((llm.logits({INPUT_IDS}), completion.token_ids))
psutil.Process().children()[0].kill()
try:
    llm.logits([1])
except moekit.MoekitError as error:
    results.append(str(error))
torch.save(results, sys.argv[1])
"""


class Result(NamedTuple):
    load_options: dict
    logits: torch.Tensor
    token_ids: list[int]


def write_random_adapter(model_folder, out):
    source = resolve_source(model_folder)
    config = read_config(source)
    generator = torch.Generator().manual_seed(0)
    adapter = LoraAdapter({}, 1.0).with_all_targets(config, 4, generator)
    for _, lora_b in adapter.lora_weights.values():
        lora_b.data.normal_(0, 0.1, generator=generator)
    out.mkdir(exist_ok=True)
    write_adapter(out, adapter, config, source, "")
    return str(out)


def layout_options(expert_parallel, tensor_parallel):
    return {"expert_parallel": expert_parallel, "tensor_parallel": tensor_parallel}


@pytest.fixture(scope="module")
def results(small, tmp_path_factory):
    """Return each case's `Result`, and under `"lost rank"` the error after a worker has died."""
    root = tmp_path_factory.mktemp("ranks")
    loads = {}
    for family, *layout in CASES:
        folder = small(family).folder
        adapter = write_random_adapter(folder, root / family)
        options = {"model": str(folder), "weights": "f32", "adapter": adapter}
        loads[family, *layout] = options | layout_options(*layout)

    q4_options = {"model": str(small(**BLOCK_ALIGNED).folder), "weights": "q4", "context": 128}
    for layout in LAYOUTS:
        loads["q4", *layout] = q4_options | layout_options(*layout)

    args = EngineArgs("q4", context=128, expert_parallel=WORLD_SIZE)
    plan = LLMLoader(q4_options["model"], args).memory_plan
    resident_bytes = plan.backend.weight_bytes + plan.num_pages * plan.backend.page_bytes
    budget = resident_bytes - plan.backend.routed_expert_bytes // 2
    loads["offloaded"] = loads["q4", *EXPERT_PARALLEL_ONLY] | {"memory": budget}

    command = sys.executable, "-c", DRIVER, root / "results"
    driver = subprocess.run(
        command, input=json.dumps([*loads.values()]), capture_output=True, text=True, timeout=280
    )
    assert driver.returncode == 0, driver.stderr
    assert "the rest read from the disk" in driver.stderr
    *outputs, error = torch.load(root / "results")
    by_case = {
        case: Result(options, *output)
        for (case, options), output in zip(loads.items(), outputs, strict=True)
    }
    return by_case | {"lost rank": error}


def load_in_one_process(options):
    return moekit.load(**{name: value for name, value in options.items() if "parallel" not in name})


@pytest.mark.parametrize("case", CASES, ids=str)
def test_float32_equals_one_process(results, case):
    options, logits, token_ids = results[case]
    llm = load_in_one_process(options)
    assert relative_error(logits, llm.logits(INPUT_IDS)) < 1e-5
    disabled = [1] if llm.config.num_experts else None
    expected = llm.generate(INPUT_IDS, max_tokens=5, temperature=0, disabled_experts=disabled)
    assert token_ids == expected.token_ids


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_quantized_weights_differ_only_by_the_order_of_sums(results, layout):
    options, logits, _ = results["q4", *layout]
    expected = load_in_one_process(options).logits(INPUT_IDS)
    assert relative_error(logits[0], expected[0]) < 1e-5
    assert (logits - expected).abs().median() < 0.01 * expected.std()


def test_a_shard_can_offload_its_experts(results):
    assert torch.equal(results["offloaded"].logits, results["q4", *EXPERT_PARALLEL_ONLY].logits)


def test_a_lost_rank_is_one_clear_error(results):
    assert results["lost rank"].startswith("Lost contact with another rank")


@pytest.mark.slow
def test_the_command_starts_and_ends_its_workers(talker):
    model = "-m", talker.folder, "--weights", "f32"
    command = "generate", "Hi", *model, "--max-tokens", 8, "--seed", 0
    parallel = succeed(*command, "--tensor-parallel", 2)
    assert parallel.stdout == succeed(*command).stdout
    assert parallel.stderr.count("on each of 2 ranks") == 1
    assert "heads cannot be divided among 3 ranks" in refuse(*command, "--tensor-parallel", 3)
    assert "experts cannot be divided among 7 ranks" in refuse(*command, "--expert-parallel", 7)
