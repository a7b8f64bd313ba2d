"""Checks batch invariance: in q8 and q4, a token's logits are the same bits in any batch."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from checkpoints import FAMILIES, random_token_ids
from isas import RUNNABLE, get_microkernels

import moekit

OPTIONS = {"max_tokens": 12, "temperature": 1, "seed": 3, "logprobs": 5, "ignore_eos": True}

pytestmark = pytest.mark.parametrize("weights", ["q8", "q4"])


def generate_alone(folder, weights, prompts, **options):
    """Return each prompt's logprobs from a fresh engine that runs nothing else."""
    options = OPTIONS | options
    return [moekit.load(folder, weights).generate(prompt, **options).logprobs for prompt in prompts]


@pytest.mark.parametrize("family", FAMILIES)
def test_chunked_prefill_and_threads(small, family, weights):
    folder = small(family).folder
    ids = random_token_ids(600)
    expected = moekit.load(folder, weights, threads=1).logits(ids)
    for step_tokens, threads in ((1, 2), (7, 3), (100, 16), (1024, 2)):
        llm = moekit.load(folder, weights, threads=threads, step_tokens=step_tokens)
        assert torch.equal(llm.logits(ids), expected)


def test_sliding_window_across_kv_splits(small, weights):
    folder = small("mixtral", sliding_window=300).folder
    ids = random_token_ids(900)
    results = [moekit.load(folder, weights, step_tokens=n).logits(ids) for n in (1, 30, 512)]
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize("name", RUNNABLE)
def test_instruction_sets(small, weights, name, monkeypatch):
    folder = small("qwen2_moe").folder
    ids = random_token_ids(300)
    microkernels = get_microkernels(name)
    expected = moekit.load(folder, weights).logits(ids)
    monkeypatch.setattr("moekit.backends.cpu.jit.load_microkernels", lambda _: microkernels)
    for step_tokens in (3, 512):
        llm = moekit.load(folder, weights, step_tokens=step_tokens)
        assert torch.equal(llm.logits(ids), expected)


def test_batching(small, weights):
    folder = small("deepseek").folder
    prompts = [random_token_ids(length, seed=length) for length in (1, 5, 64, 65, 300, 700)]
    expected = generate_alone(folder, weights, prompts)
    llm = moekit.load(folder, weights)
    assert [output.logprobs for output in llm.generate(prompts, **OPTIONS)] == expected
    with ThreadPoolExecutor(6) as pool:
        results = pool.map(lambda prompt: llm.generate(prompt, **OPTIONS), prompts)
        assert [output.logprobs for output in results] == expected


def test_prefix_cache(small, weights):
    folder = small().folder
    prefix = random_token_ids(200)
    shared_lengths = (200, 199, 128, 70, 1)
    prompts = [prefix[:length] + [0] * (5 + length) for length in shared_lengths]
    llm = moekit.load(folder, weights)
    llm.generate(prefix, max_tokens=1)
    results = [llm.generate(prompt, **OPTIONS) for prompt in prompts]
    assert tuple(output.cached_tokens for output in results) == shared_lengths
    assert [output.logprobs for output in results] == generate_alone(folder, weights, prompts)


def test_preemption_and_duplicate_prompts_in_a_full_kv_cache(small, weights):
    folder = small().folder
    prompts = [
        random_token_ids(60),
        random_token_ids(60),
        random_token_ids(50, seed=1),
        random_token_ids(100, seed=2),
        random_token_ids(60),
    ]
    llm = moekit.load(folder, weights, context=6 * 64)
    results = llm.generate(prompts, **OPTIONS | {"max_tokens": 200})
    assert llm.engine.scheduler.num_preemptions > 0
    assert [output.logprobs for output in results] == generate_alone(
        folder, weights, prompts, max_tokens=200
    )
    assert llm.engine.scheduler.prefix_cache.num_available_pages == 6


@pytest.mark.slow
def test_cold_and_warm_disk_cache(small, weights, tmp_path, monkeypatch):
    """Two new processes race to fill one empty cache, and a third finds it warm."""
    folder = small("olmoe").folder
    ids = random_token_ids(300)
    expected = moekit.load(folder, weights).logits(ids)
    monkeypatch.setenv("MOEKIT_CACHE", str(tmp_path / "cache"))
    program = f"""
import moekit, sys, torch
torch.save(moekit.load({str(folder)!r}, {weights!r}).logits({ids}), sys.argv[1])
"""

    def run(name):
        command = [sys.executable, "-c", program, tmp_path / name]
        log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        assert torch.equal(torch.load(tmp_path / name), expected)
        return log

    with ThreadPoolExecutor(2) as pool:
        cold = "".join(pool.map(run, "ab"))
    assert (cold.count("Compiling"), cold.count("Packing")) == (1, 1)
    assert len(run("c").splitlines()) == 1
