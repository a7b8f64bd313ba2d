"""Speculative decoding: the n-gram proposer, the choice of draft lengths, and the cost model."""

import numpy as np
import pytest
from checkpoints import random_token_ids
from hypothesis import given
from hypothesis import strategies as st

import moekit
from moekit.engine.cost_model import DecodeCostModel
from moekit.engine.speculative import DraftToken, NgramProposer, select_drafts


@given(
    st.lists(st.sampled_from([0, 1, 0xD800, 150_000]), min_size=1, max_size=20), st.integers(1, 20)
)
def test_the_proposal_continues_a_longest_match(sequence, prompt_length):
    proposer = NgramProposer()
    for end in range(min(prompt_length, len(sequence)), len(sequence) + 1):
        seen = sequence[:end]
        matches = [
            (length, seen[at])
            for at in range(1, end)
            for length in range(1, at + 1)
            if seen[at - length : at] == seen[-length:]
        ]
        proposed = next(proposer.propose(seen), None)
        assert (max(matches)[0], proposed.token_id) in matches if matches else proposed is None


def test_acceptance_probabilities_follow_the_observed_rates():
    def acceptance_prob_after(sequence):
        proposer = NgramProposer()
        for end in range(1, len(sequence) + 1):
            proposed = next(proposer.propose(sequence[:end]), None)
        return proposed.acceptance_prob

    noise = np.random.default_rng(0).integers(100, 10**5, 60).tolist()
    assert acceptance_prob_after([t for other in noise for t in (other, 1, 2, 3, 4)]) < 0.1
    assert acceptance_prob_after(noise * 2) > 0.95


def test_draft_lengths_maximize_tokens_per_cost():
    def proposals(rate):
        return (DraftToken(token, rate ** (token + 1)) for token in range(30))

    def lengths(cost, *rates, max_draft_tokens=64):
        return [
            len(draft) for draft in select_drafts([*map(proposals, rates)], cost, max_draft_tokens)
        ]

    assert lengths(lambda num_tokens: num_tokens, 0.99) == [0]
    assert lengths(lambda num_tokens: 1, 0.99, max_draft_tokens=7) == [7]
    # The second token doubles the cost and later ones are free, so only a long draft pays.
    assert lengths(lambda num_tokens: min(num_tokens, 2), 0.9) == [21]
    assert lengths(lambda num_tokens: min(num_tokens, 2), 0.45) == [0]
    sure, unsure = lengths(lambda num_tokens: 5 + num_tokens, 0.95, 0.3)
    assert sure > 3 > unsure


@pytest.mark.parametrize("token_cost", [0.03, 0.8])
def test_the_per_token_cost_is_fitted_to_measured_latency(small, token_cost):
    cost = DecodeCostModel(moekit.load(small().folder).engine.runner.memory_plan)
    weight_cost = {num_tokens: cost(num_tokens) - 0.2 * num_tokens for num_tokens in (1, 4, 16)}
    rng = np.random.default_rng(0)
    for num_tokens in rng.choice([1, 1, 4, 16], 1500):
        cost.observe(
            num_tokens,
            0.01 * (weight_cost[num_tokens] + token_cost * num_tokens) * rng.lognormal(0, 0.1),
        )
    truth = (weight_cost[16] + 16 * token_cost) / (weight_cost[1] + token_cost)
    assert cost(16) / cost(1) == pytest.approx(truth, rel=0.1)


@pytest.mark.parametrize(
    "options", [{"temperature": 0}, {"temperature": 0.1, "seed": 1, "frequency_penalty": 0.01}]
)
def test_speculative_decoding_does_not_change_the_output(small, options):
    """A bias towards a few tokens makes the output repeat, so that some drafts are accepted."""
    llm = moekit.load(small().folder)
    prompts = [random_token_ids(50), random_token_ids(7, seed=1)]
    options |= {
        "max_tokens": 300,
        "logprobs": 2,
        "return_experts": True,
        "logit_bias": {5: 3, 6: 3},
    }
    plain = llm.generate(prompts, speculate=False, ignore_eos=True, **options)
    assert llm.engine.stats.num_draft_tokens == 0
    speculative = llm.generate(prompts, ignore_eos=True, **options)
    assert 20 < llm.engine.stats.num_accepted_tokens < llm.engine.stats.num_draft_tokens
    for ours, expected in zip(speculative, plain, strict=True):
        assert ours.logprobs == expected.logprobs
        assert ours.experts == expected.experts
