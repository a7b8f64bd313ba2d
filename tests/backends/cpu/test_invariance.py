"""In q8 and q4, a token's logits do not depend on its company: they are equal bit for bit."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from checkpoints import FAMILIES, tokens
from isas import RUNNABLE, get_microkernels

import moekit

OPTIONS = {"max_tokens": 12, "temperature": 1, "seed": 3, "logprobs": 5, "ignore_eos": True}

pytestmark = pytest.mark.parametrize("weights", ["q8", "q4"])


def alone(folder, weights, prompts, **options):
    return [moekit.load(folder, weights).generate(p, **OPTIONS | options).logprobs for p in prompts]


@pytest.mark.parametrize("family", FAMILIES)
def test_chunking_and_threads(small, family, weights):
    folder, ids = small(family).folder, tokens(600)
    expected = moekit.load(folder, weights, threads=1).logits(ids)
    for step_tokens, threads in ((1, 2), (7, 3), (100, 16), (1024, 2)):
        llm = moekit.load(folder, weights, threads=threads, step_tokens=step_tokens)
        assert torch.equal(llm.logits(ids), expected)


def test_window_across_spans(small, weights):
    folder, ids = small("mixtral", sliding_window=300).folder, tokens(900)
    results = [moekit.load(folder, weights, step_tokens=n).logits(ids) for n in (1, 30, 512)]
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize("name", RUNNABLE)
def test_instruction_sets(small, weights, name, monkeypatch):
    folder, ids, tiles = small("qwen2_moe").folder, tokens(300), get_microkernels(name)
    expected = moekit.load(folder, weights).logits(ids)
    monkeypatch.setattr("moekit.backends.cpu.jit.load_microkernels", lambda _: tiles)
    for step_tokens in (3, 512):
        assert torch.equal(
            moekit.load(folder, weights, step_tokens=step_tokens).logits(ids), expected
        )


def test_batching(small, weights):
    folder = small("deepseek").folder
    prompts = [tokens(length, seed=length) for length in (1, 5, 64, 65, 300, 700)]
    expected, llm = alone(folder, weights, prompts), moekit.load(folder, weights)
    assert [done.logprobs for done in llm.generate(prompts, **OPTIONS)] == expected
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda p: llm.generate(p, **OPTIONS).logprobs, prompts)) == expected


def test_prefix_reuse(small, weights):
    folder, start = small().folder, tokens(200)
    shared = (200, 199, 128, 70, 1)
    prompts = [start[:length] + [0] * (5 + length) for length in shared]
    llm = moekit.load(folder, weights)
    llm.generate(start, max_tokens=1)
    results = [llm.generate(prompt, **OPTIONS) for prompt in prompts]
    assert tuple(done.cached_tokens for done in results) == shared
    assert [done.logprobs for done in results] == alone(folder, weights, prompts)


def test_preemption_and_twins_in_a_full_cache(small, weights):
    folder = small().folder
    prompts = [tokens(60), tokens(60), tokens(50, seed=1), tokens(100, seed=2), tokens(60)]
    llm = moekit.load(folder, weights, context=6 * 64)
    results = llm.generate(prompts, **OPTIONS | {"max_tokens": 200})
    assert llm.engine.scheduler.num_preemptions > 0
    assert [done.logprobs for done in results] == alone(folder, weights, prompts, max_tokens=200)
    assert llm.engine.scheduler.prefix_cache.num_available_pages == 6


@pytest.mark.slow
def test_cold_and_warm_caches(small, weights, tmp_path, monkeypatch):
    """Two new processes race to fill one empty cache, and a third finds it warm."""
    folder, ids = small("olmoe").folder, tokens(300)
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
