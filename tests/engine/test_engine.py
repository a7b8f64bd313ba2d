"""The engine loop, on a fake runner that samples as a GPU does and caches token ids."""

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
from moekit.engine.routing import StepRouting
from moekit.engine.runners.base import RunnerOutput, StepHandle
from moekit.engine.sampling import Sampler, SamplingParams, sample_token
from moekit.ops import PAGE_SIZE

VOCAB_SIZE = 12
EOS = 11
CONFIG = ModelConfig(
    family="llama", vocab_size=VOCAB_SIZE, hidden_size=2, num_layers=1,
    max_position_embeddings=4096, num_heads=1, num_kv_heads=1, head_dim=2, dense_layers=(0,),
    intermediate_size=2,
)  # fmt: skip


def logits_after(tokens):
    """Return logits that depend on the whole prefix, and mostly follow a predictable cycle."""
    logits = np.random.default_rng([len(tokens), sum(tokens)]).normal(0, 1, VOCAB_SIZE)
    logits[(tokens[-1] + 1) % 5] += 4
    return logits.astype(np.float32)


class TokenRunner:
    """A model runner whose KV cache holds each position's token id."""

    samples_on_device = True

    def __init__(self, num_pages, step_tokens):
        args = EngineArgs(context=num_pages * PAGE_SIZE, step_tokens=step_tokens)
        self.memory_plan = MemoryPlan(CONFIG, args, "f32", None, 2**30)
        self.cache = np.full((num_pages, PAGE_SIZE), -1)
        self.chunk_sizes = []  # This has a list for each step.
        self.num_launched_ahead = 0

    def launch(self, inputs, page_copies=(), previous=None, return_routing=False):
        self.chunk_sizes.append([len(each.chunk.token_ids) for each in inputs])
        self.num_launched_ahead += bool(previous)
        assert sum(self.chunk_sizes[-1]) <= self.memory_plan.backend.max_num_batched_tokens
        for source, target in page_copies:
            self.cache[target] = self.cache[source]
        outputs = []
        for index, (chunk, sampling_metadata, _) in enumerate(inputs):
            token_ids, start, page_table, num_logits, _ = chunk
            if previous:
                previous_step, token_indices = previous
                token_ids = [previous_step.token_ids[token_indices[index]]]
            for position, token_id in enumerate(token_ids, start):
                self.cache[page_table[position // PAGE_SIZE], position % PAGE_SIZE] = token_id
            stop = start + len(token_ids)
            cached = self.cache[list(page_table)].reshape(-1)[:stop].tolist()
            logits = [logits_after(cached[: end + 1]) for end in range(stop - num_logits, stop)]
            sampled = list(map(sample_token, logits, sampling_metadata))
            outputs.append(RunnerOutput(np.array(logits), sampled))
        all_sampled = [token_id for output in outputs for token_id in output.token_ids]
        return StepHandle(lambda: outputs, StepRouting, all_sampled)


def generate_without_engine(prompt, params):
    sampler = Sampler(params, prompt)
    output = []
    while len(output) < params.max_tokens and EOS not in output:
        output.append(sample_token(logits_after(prompt + output), sampler.get_metadata()))
        sampler.accept(output[-1])
    return output


def make_request(prompt, params):
    input_processor = InputProcessor(CONFIG, 4096, eos_ids={EOS})
    return GenerationRequest(PreparedRequest(input_processor, prompt, params))


def run_to_completion(engine, requests):
    """Return each request's output tokens, after checking that no page has leaked."""
    engine.submit(requests)
    outputs = [request.result().token_ids for request in requests]
    assert engine.scheduler.prefix_cache.num_available_pages == engine.runner.memory_plan.num_pages
    return outputs


def set_prefill_budget(monkeypatch, max_cost, attention_crossover):
    def init(self, _):
        self.max_cost = max_cost
        self.attention_crossover = attention_crossover

    monkeypatch.setattr(PrefillBudget, "__init__", init)


prompts_and_params = st.tuples(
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
@given(
    st.lists(prompts_and_params, min_size=1, max_size=6), st.integers(4, 12), st.integers(8, 200)
)
def test_drafts_and_launching_ahead_change_no_output_and_leak_no_page(
    cases, num_pages, step_tokens
):
    engine = Engine(TokenRunner(num_pages, step_tokens))
    outputs = run_to_completion(engine, [make_request(*case) for case in cases])
    assert outputs == [generate_without_engine(*case) for case in cases]


def test_every_step_but_the_first_is_launched_before_its_tokens_are_read():
    runner = TokenRunner(4, 64)
    params = SamplingParams(max_tokens=80, ignore_eos=True, speculate=False)
    run_to_completion(Engine(runner), [make_request([1], params), make_request([2, 3], params)])
    assert len(runner.chunk_sizes) == 80
    assert runner.num_launched_ahead == 79


def test_launching_ahead_gives_way_to_speculative_decoding():
    engine = Engine(TokenRunner(8, 64))
    params = SamplingParams(max_tokens=300, temperature=0, ignore_eos=True)
    run_to_completion(engine, [make_request([1], params)])
    assert engine.stats.num_steps < 100


@pytest.mark.parametrize("streaming", [True, False])
def test_prefill_chunks_are_short_only_beside_a_streaming_request(monkeypatch, streaming):
    """On the fake clock each token takes 10 ms, so 30 of them fill a step."""
    runner = TokenRunner(40, 512)
    clock = SimpleNamespace(perf_counter=lambda: sum(map(sum, runner.chunk_sizes)) / 100)
    monkeypatch.setattr("moekit.engine.batch_builder.time", clock)
    set_prefill_budget(monkeypatch, max_cost=64, attention_crossover=1e9)
    params = SamplingParams(max_tokens=200, ignore_eos=True, speculate=False)
    decoding = make_request([1], params)
    decoding.streaming = streaming
    long_prompt = make_request([2] * 2000, replace(params, max_tokens=1))
    run_to_completion(Engine(runner), [decoding, long_prompt])
    longest = max(max(sizes) for sizes in runner.chunk_sizes[1:])
    assert 25 <= longest <= 32 if streaming else longest == 511


def test_a_server_keeps_its_steps_short_deep_in_a_prompt(monkeypatch):
    """A token at position p costs 1 + p / 500, and no step may cost more than a first full one."""
    set_prefill_budget(monkeypatch, max_cost=64, attention_crossover=500)
    monkeypatch.setattr(PrefillBudget, "observe", lambda *_: None)
    runner = TokenRunner(40, 512)
    engine = Engine(runner)
    engine.limit_step_latency()
    run_to_completion(engine, [make_request([2] * 2000, SamplingParams(max_tokens=1))])
    assert runner.chunk_sizes[:3] == [[512], [253], [203]]


def test_a_request_that_fails_outside_a_step_fails_alone(monkeypatch):
    engine = Engine(TokenRunner(4, 64))
    params = SamplingParams(max_tokens=5, seed=0)
    too_long, panicking, healthy = (make_request([1] * length, params) for length in (1000, 2, 3))
    monkeypatch.setattr(panicking, "on_output", lambda _: sys.exit("a panic"))
    engine.submit([too_long, panicking, healthy])
    with pytest.raises(ValueError, match="longer than the whole cache"):
        too_long.result()
    with pytest.raises(SystemExit):
        panicking.result()
    assert healthy.result().token_ids == generate_without_engine([1] * 3, params)


def test_min_tokens_holds_when_steps_are_launched_ahead():
    params = SamplingParams(min_tokens=9, max_tokens=30, logit_bias={EOS: 100}, seed=0)
    (output,) = run_to_completion(Engine(TokenRunner(4, 64)), [make_request([1], params)])
    assert output.index(EOS) == 9
