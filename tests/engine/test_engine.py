"""The engine's loop, over a runner that samples as a GPU does and whose cache holds tokens."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moekit.config import ModelConfig
from moekit.engine.args import EngineArgs
from moekit.engine.cost_model import PrefillBudget
from moekit.engine.engine import Engine
from moekit.engine.inputs import InputProcessor, PreparedRequest
from moekit.engine.memory import MemoryPlan
from moekit.engine.request import GenerationRequest
from moekit.engine.runners.base import RunnerOutput, StepHandle
from moekit.engine.sampling import Sampler, SamplingParams, sample_token
from moekit.ops import PAGE_SIZE

VOCABULARY, EOS = 12, 11
CONFIG = ModelConfig(
    family="llama", vocab_size=VOCABULARY, hidden_size=2, num_layers=1,
    max_position_embeddings=4096, num_heads=1, num_kv_heads=1, head_dim=2, dense_layers=(0,),
    intermediate_size=2,
)  # fmt: skip


def logits_after(tokens):
    """They depend on the whole prefix, and mostly follow a cycle that lookup can guess."""
    logits = np.random.default_rng([len(tokens), sum(tokens)]).normal(0, 1, VOCABULARY)
    logits[(tokens[-1] + 1) % 5] += 4
    return logits.astype(np.float32)


class TokenRunner:
    samples_on_device = True

    def __init__(self, pages, step_tokens):
        wishes = EngineArgs(context=pages * PAGE_SIZE, step_tokens=step_tokens)
        self.memory_plan = MemoryPlan(CONFIG, wishes, "f32", None, 2**30)
        self.cache, self.launches, self.ahead = np.full((pages, PAGE_SIZE), -1), [], 0

    def launch(self, jobs, copies=(), previous=None, return_routing=False):
        self.launches.append([len(job.chunk.token_ids) for job in jobs])
        self.ahead += bool(previous)
        assert sum(self.launches[-1]) <= self.memory_plan.max_num_batched_tokens
        for source, target in copies:
            self.cache[target] = self.cache[source]
        predictions, drawn = [], []
        for index, ((ids, start, pages, wanted, _), draws, _) in enumerate(jobs):
            ids = [previous[0].token_ids[previous[1][index]]] if previous else ids
            for position, token in enumerate(ids, start):
                self.cache[pages[position // PAGE_SIZE], position % PAGE_SIZE] = token
            seen = self.cache[list(pages)].reshape(-1)[: start + len(ids)].tolist()
            rows = [logits_after(seen[: len(seen) - back]) for back in reversed(range(wanted))]
            tokens = [sample_token(row, draw) for row, draw in zip(rows, draws, strict=False)]
            predictions.append(RunnerOutput(np.array(rows), tokens))
            drawn += tokens
        return StepHandle(lambda: predictions, list, drawn)


def alone(prompt, options):
    sampler, answer = Sampler(options, prompt), []
    while len(answer) < options.max_tokens and EOS not in answer:
        answer.append(sample_token(logits_after(prompt + answer), sampler.get_metadata()))
        sampler.accept(answer[-1])
    return answer


def generation(prompt, options):
    return GenerationRequest(
        PreparedRequest(InputProcessor(CONFIG, 4096, eos_ids={EOS}), prompt, options)
    )


def finish(engine, generations):
    engine.submit(generations)
    answers = [each.result().token_ids for each in generations]
    assert engine.scheduler.prefix_cache.num_available_pages == engine.runner.memory_plan.num_pages
    return answers


requests = st.tuples(
    st.integers(1, 130).map(lambda length: [1, 2] * (length // 2) + [length % 5]),
    st.builds(
        SamplingParams,
        max_tokens=st.integers(1, 90),
        seed=st.integers(0, 2),
        presence_penalty=st.sampled_from([0, 0, 0, 0, 1]),
        speculate=st.booleans(),
    ),
)


@settings(max_examples=100)
@given(st.lists(requests, min_size=1, max_size=6), st.integers(4, 12), st.integers(8, 200))
def test_drafts_and_running_ahead_change_no_answer_and_leak_no_page(plan, pages, step_tokens):
    answers = finish(Engine(TokenRunner(pages, step_tokens)), [generation(*r) for r in plan])
    assert answers == [alone(*request) for request in plan]


def test_every_step_but_the_first_is_launched_before_its_tokens_are_read():
    runner, options = (
        TokenRunner(4, 64),
        SamplingParams(max_tokens=80, ignore_eos=True, speculate=False),
    )
    finish(Engine(runner), [generation([1], options), generation([2, 3], options)])
    assert (len(runner.launches), runner.ahead) == (80, 79)


def test_running_ahead_gives_way_to_drafts():
    engine, options = Engine(TokenRunner(8, 64)), SamplingParams(max_tokens=300, temperature=0)
    finish(engine, [generation([1], replace(options, ignore_eos=True))])
    assert engine.stats.num_steps < 100


def test_a_long_prompt_is_cut_short_only_beside_a_stream(monkeypatch):
    """The clock is the runner's: each token takes 10 ms, so 30 of them fill a step."""
    for streaming in (True, False):
        runner = TokenRunner(40, 512)
        clock = SimpleNamespace(perf_counter=lambda r=runner: sum(map(sum, r.launches)) / 100)
        monkeypatch.setattr("moekit.engine.batch_builder.time", clock)
        monkeypatch.setattr(
            PrefillBudget,
            "__init__",
            lambda self, _: vars(self).update(max_cost=64, attention_crossover=1e9),
        )
        options = SamplingParams(max_tokens=200, ignore_eos=True, speculate=False)
        talker, reader = (
            generation([1], options),
            generation([2] * 2000, replace(options, max_tokens=1)),
        )
        talker.streaming = streaming
        finish(Engine(runner), [talker, reader])
        longest = max(max(counts) for counts in runner.launches[1:])
        assert 25 <= longest <= 32 if streaming else longest == 511


def test_a_server_keeps_its_steps_short_deep_in_a_prompt(monkeypatch):
    """A token at position p costs 1 + p / 500, and no step may cost more than a first full one."""
    monkeypatch.setattr(
        PrefillBudget,
        "__init__",
        lambda self, _: vars(self).update(max_cost=64, attention_crossover=500),
    )
    monkeypatch.setattr(PrefillBudget, "observe", lambda *_: None)
    engine = Engine(runner := TokenRunner(40, 512))
    engine.limit_step_latency()
    finish(engine, [generation([2] * 2000, SamplingParams(max_tokens=1))])
    assert [count for (count,) in runner.launches[:3]] == [512, 253, 203]


def test_a_request_that_fails_outside_a_step_fails_alone(monkeypatch):
    engine, options = Engine(TokenRunner(4, 64)), SamplingParams(max_tokens=5, seed=0)
    too_long, panicking, sound = (generation([1] * n, options) for n in (1000, 2, 3))
    monkeypatch.setattr(panicking, "on_output", lambda _: sys.exit("a panic"))
    engine.submit([too_long, panicking, sound])
    with pytest.raises(ValueError, match="longer than the whole cache"):
        too_long.result()
    with pytest.raises(SystemExit):
        panicking.result()
    assert sound.result().token_ids == alone([1] * 3, options)


def test_min_tokens_holds_when_steps_run_ahead():
    options = SamplingParams(min_tokens=9, max_tokens=30, logit_bias={EOS: 100}, seed=0)
    (answer,) = finish(Engine(TokenRunner(4, 64)), [generation([1], options)])
    assert answer.index(EOS) == 9
