"""FSDP2 and expert parallelism give the same gradients and results as one process.

The tests use two ranks, or four with `MOEKIT_TEST_RANKS=4`.
"""

import json
import os
import shutil
import socket
import subprocess
import sys

import pytest
import ranks
import test_stored_formats as v1
import torch
from checkpoints import edit_tensors
from commands import refuse
from runs import (
    LICENSE,
    PREFERENCE_PAIRS,
    TINY_MODEL_OPTIONS,
    assert_tensors_close,
    read_metrics,
    write_jsonl,
)
from safetensors.torch import load_file

import moekit

WORLD_SIZE = int(os.environ.get("MOEKIT_TEST_RANKS", 2))
COMMON = {"steps": 3, "weights": "f32", "threads": 1, "device_balance": 0.1, "z_loss": 0.01}
PRETRAINING = {"task": "train", "data": str(LICENSE), **TINY_MODEL_OPTIONS}
TUNING = {"task": "sft", "balance": 0.1, "lr": 1e-2}
JOBS = {
    # This has 15 experts, and micro-batches that do not divide evenly among the ranks.
    "deepseek": PRETRAINING | {"batch_size": 7, "micro_batch_tokens": 70, "balance_by": "batch"},
    "sharded only": PRETRAINING | {"expert_parallel": 1, "bias_rate": 0.01, "dense_layers": 1},
    "hash": PRETRAINING | {"architecture": "hash", "experts": 8, "recompute": True},
    "both axes": PRETRAINING | {"architecture": "mixtral", "expert_parallel": 2, "recompute": True},
    # A batch has one example, so some rank has none.
    "lora": TUNING | {"batch_size": 1, "expert_parallel": 2},
    # The last batch is short.
    "uneven": TUNING | {"batch_size": 17, "steps": None, "full": True, "lr": 1e-4},
    "quantized": TUNING | {"weights": "q4"},
    "gathered at once": PRETRAINING
    | {"min_parameters_to_shard_by_layer": 2**24, "expert_parallel": 2, "recompute": True},
    "dpo": TUNING | {"task": "dpo", "batch_size": 3},
    # The routers choose only the first rank's experts, so the others are sent nothing.
    "idle experts": TUNING | {"model": "collapsed", "full": True, "lr": 1e-4},
}


def torchrun(folder, jobs, *options):
    (folder / "jobs.json").write_text(json.dumps(jobs, default=str))
    command = sys.executable, "-m", "torch.distributed.run", *options, ranks.__file__
    return subprocess.Popen([*command, folder / "jobs.json"], stderr=subprocess.PIPE, text=True)


def wait_for_success(*agents):
    logs = "".join(agent.communicate(timeout=280)[1] for agent in agents)
    assert not any(agent.returncode for agent in agents), logs[-5000:]
    return logs


def collapse_routing(tensors):
    """Give every token one large channel, which sends it to the first two experts without ties."""
    tensors["model.embed_tokens.weight"][:, 0] = 30
    for name in (name for name in tensors if name.endswith("gate.weight")):
        tensors[name][:2, 0] = 1
    return tensors


@pytest.fixture(scope="module")
def runs(small, tmp_path_factory):
    """Run each job in one process and on several ranks, into `name/one` and `name/many`.

    The run in `resumed` moves from one process to several ranks and back, and `unbroken` is the
    same run without interruptions.
    """
    root = tmp_path_factory.mktemp("runs")
    models = {}
    moekit.train(
        PREFERENCE_PAIRS, root / "letters", steps=1, width=8, layers=1, vocab_size=258, context=8
    )
    for name, family in (("usual", "qwen2_moe"), ("collapsed", "mixtral")):
        models[name] = small(family, vocab_size=260).copy(root / name)
        for file in (root / "letters").glob("tokenizer*"):
            shutil.copy(file, models[name])
    edit_tensors(models["collapsed"], collapse_routing)
    data = write_jsonl(root / "sums.jsonl", PREFERENCE_PAIRS)
    many = []
    for name, job in JOBS.items():
        job = COMMON | {"expert_parallel": WORLD_SIZE} | job
        if job["task"] != "train":
            job |= {"data": data, "model": models[job.get("model", "usual")]}
        groups = {"device_groups": job["expert_parallel"]}
        ranks.run(job | groups | {"out": root / name / "one", "expert_parallel": 1})
        many.append(job | groups | {"out": root / name / "many"})

    resumed = many[0] | {"out": root / "resumed", "save_every": 1, "steps": 6}
    ranks.run(resumed | {"expert_parallel": 1, "out": root / "unbroken"})
    ranks.run(resumed | {"expert_parallel": 1, "stop_after": 2})
    again = [resumed | {"stop_after": 4}, resumed | {"stop_after": 5, "expert_parallel": 1}]
    wait_for_success(
        torchrun(root, [*many, *again], "--standalone", f"--nproc-per-node={WORLD_SIZE}")
    )
    assert [path.name for path in (root / "resumed").glob("state*")] == ["state-of-step-4"]
    shutil.copytree(root / "resumed", root / "damaged")
    min((root / "damaged").glob("state*/*")).unlink()
    with pytest.raises(moekit.MoekitError, match="is missing or cut off"):
        ranks.run(resumed | {"expert_parallel": 1, "out": root / "damaged"})
    ranks.run(resumed | {"expert_parallel": 1})
    return root


def assert_same_run(ours, expected):
    for step, single in zip(read_metrics(ours), read_metrics(expected), strict=True):
        assert step.get("load") == single.get("load")
        for name in single.keys() - {"load", "tokens_per_second", "device_load"}:
            assert step[name] == pytest.approx(single[name], rel=1e-5, abs=1e-5), name
    ids = list(range(30))
    logits = [{"logits": moekit.load(run, "f32").logits(ids)} for run in (ours, expected)]
    assert_tensors_close(*logits, 1e-4)  # Adam magnifies the rounding of the smallest gradients


@pytest.mark.parametrize("name", JOBS)
def test_ranks_equal_one_process(runs, name):
    gradients = (torch.load(runs / name / f"{run}.gradients") for run in ("many", "one"))
    assert_tensors_close(*gradients, 1e-5)
    assert_same_run(runs / name / "many", runs / name / "one")


def test_each_devices_load_is_logged(runs):
    for step in read_metrics(runs / "idle experts" / "many"):
        assert step["device_load"] == [2 * 2 * step["tokens"], *[0] * (WORLD_SIZE - 1)]


def test_a_run_resumes_on_other_numbers_of_ranks(runs):
    assert_same_run(runs / "resumed", runs / "unbroken")
    assert not [*(runs / "resumed").glob("state*")]


@pytest.mark.slow
def test_a_killed_rank_is_restarted_to_the_same_result(runs, tmp_path):
    """This uses two torchrun agents, as two machines would. Each counts its own restarts."""
    job = COMMON | JOBS["deepseek"] | {"expert_parallel": WORLD_SIZE, "device_groups": WORLD_SIZE}
    job |= {"out": tmp_path / "run", "save_every": 1, "stop_after": 2, "kill_rank": 1}
    with socket.create_server(("127.0.0.1", 0)) as probe:
        options = [f"--rdzv-endpoint=127.0.0.1:{probe.getsockname()[1]}", "--rdzv-backend=c10d"]
    options += "--nnodes=2", f"--nproc-per-node={WORLD_SIZE // 2}", "--local-addr=127.0.0.1"
    logs = wait_for_success(
        *(torchrun(tmp_path, [job], *options, "--max-restarts=2") for _ in range(2))
    )
    assert "Resuming after step 1." in logs
    expected = load_file(runs / "deepseek" / "many" / "model.safetensors")
    assert_tensors_close(load_file(job["out"] / "model.safetensors"), expected, 0)


@pytest.mark.slow
def test_a_version_1_training_state_resumes_on_two_ranks(tmp_path):
    """Its separate gate and up projections must be joined, and then sharded as DTensors."""
    jobs = []
    for expert_parallel in (1, 2):
        out = shutil.copytree(v1.FIXTURES / "train-run", tmp_path / f"run-{expert_parallel}")
        job = {"task": "train", "data": v1.FIXTURES / "text.txt", "out": out}
        jobs.append(job | v1.RUN_OPTIONS | v1.TRAIN_OPTIONS | {"expert_parallel": expert_parallel})
    logs = wait_for_success(torchrun(tmp_path, jobs, "--standalone", "--nproc-per-node=2"))

    # A run that ignored its checkpoint and started again would reach the same result.
    assert logs.count(f"Resuming after step {v1.SAVED_STEP}.") == len(jobs)
    for job in jobs:
        losses = [step["loss"] for step in read_metrics(job["out"])]
        assert losses == pytest.approx(v1.EXPECTED["losses"]["train-run"], abs=1e-4)
        v1.assert_stored_logits(v1.compute_logits(job["out"]), "train-run", atol=1e-3)


def test_without_torchrun_the_error_gives_the_command(tmp_path):
    line = refuse("train", "--data", LICENSE, "--out", tmp_path / "run", "--expert-parallel", 2)
    assert "torchrun --nproc-per-node 2 -m moekit" in line
