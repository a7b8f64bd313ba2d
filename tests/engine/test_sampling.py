"""Sampling on the host, against transformers' logits processors."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from moekit import MoekitError
from moekit.engine.sampling import Sampler, SamplingParams, compute_logprobs, sample_token

LOGITS = np.random.default_rng(0).normal(0, 2, 1000).astype(np.float32)


def sample(sampler, logits):
    sampler.accept(token := sample_token(logits, sampler.get_metadata()))
    return token


class EvenSweep:
    """A fake random generator, whose numbers sweep [0, 1) evenly."""

    def __init__(self, count):
        self.random = iter((np.arange(count) + 0.5) / count).__next__


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.0},
        {"temperature": 0.5, "top_k": 7},
        {"temperature": 1.3, "top_p": 0.9},
        {"temperature": 1.0, "top_p": 0.0},
        {"temperature": 1.0, "min_p": 0.05},
        {"temperature": 2.0, "top_k": 400, "top_p": 0.8, "min_p": 0.1},
    ],
)
def test_distribution_matches_transformers(options):
    warpers = {
        "temperature": transformers.TemperatureLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
    }
    scores = torch.from_numpy(LOGITS)[None]
    num_samples = 4000
    for name, value in options.items():
        scores = warpers[name](value)(None, scores)
    expected = scores[0].softmax(-1).numpy()
    sampler = Sampler(SamplingParams(**options), [])
    sampler._rng = EvenSweep(num_samples)
    counts = np.bincount(
        [sample(sampler, LOGITS) for _ in range(num_samples)], minlength=len(LOGITS)
    )
    assert np.abs(counts - expected * num_samples).max() <= 1.01
    assert not counts[expected == 0].any()


@given(st.floats(0.5, 3), st.floats(-2, 2), st.floats(-2, 2))
def test_penalties_match_their_definitions(repetition, presence, frequency):
    params = SamplingParams(
        temperature=0,
        repetition_penalty=repetition,
        presence_penalty=presence,
        frequency_penalty=frequency,
    )
    logits = LOGITS[:12] - 1
    prompt = [6, 9, 9]
    output = []
    sampler = Sampler(params, prompt)
    before = logits.copy()
    for _ in range(15):
        penalize = transformers.RepetitionPenaltyLogitsProcessor(repetition)
        scores = penalize(torch.tensor([prompt + output]), torch.from_numpy(logits)[None])[0]
        for token in set(output):
            scores[token] -= presence + frequency * output.count(token)
        output.append(sample(sampler, logits))
        assert scores[output[-1]] > scores.max() - 1e-5
    assert np.array_equal(logits, before)


def test_only_a_seed_makes_sampling_repeatable():
    def sample_with(seed):
        sampler = Sampler(SamplingParams(seed=seed), [])
        return [sample(sampler, LOGITS) for _ in range(30)]

    assert sample_with(-1) == sample_with(-1) != sample_with(1)
    assert sample_with(None) != sample_with(None)


def test_logprobs_match_log_softmax():
    expected = torch.from_numpy(LOGITS).log_softmax(-1)
    entry = compute_logprobs(LOGITS, 5, 3)
    assert entry.logprob == pytest.approx(expected[5].item(), abs=1e-5)
    assert list(entry.top) == expected.topk(3).indices.tolist()
    assert list(entry.top.values()) == pytest.approx(expected.topk(3).values.tolist(), abs=1e-5)


def test_nan_logits_are_an_error():
    with pytest.raises(MoekitError, match="not finite"):
        sample(Sampler(SamplingParams(), []), np.array([0, np.nan, 1], np.float32))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -1),
        ("temperature", float("nan")),
        ("top_p", 1.5),
        ("top_k", 2.5),
        ("max_tokens", 0),
        ("seed", "1"),
        ("stop", [""]),
        ("stop", 3),
        ("stop_token_ids", ["a"]),
        ("max_new_tokens", 3),
    ],
)
def test_bad_option_is_named(name, value):
    with pytest.raises(MoekitError, match=name):
        SamplingParams().with_overrides(**{name: value})


def test_numpy_numbers_are_valid_options():
    params = SamplingParams(
        max_tokens=np.int64(3), top_p=np.float32(0.5), stop_token_ids=[np.int32(1)]
    )
    assert (params.max_tokens, params.top_p) == (3, 0.5)
