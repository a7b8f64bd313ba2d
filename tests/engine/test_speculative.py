import numpy as np
import pytest
from checkpoints import tokens
from hypothesis import given
from hypothesis import strategies as st

import moekit
from moekit.engine.cost_model import DecodeCostModel
from moekit.engine.speculative import DraftToken, NgramProposer, select_drafts


@given(
    st.lists(st.sampled_from([0, 1, 0xD800, 150_000]), min_size=1, max_size=20), st.integers(1, 20)
)
def test_the_guess_continues_a_longest_match(sequence, given_at_once):
    lookup = NgramProposer()
    for end in range(min(given_at_once, len(sequence)), len(sequence) + 1):
        seen = sequence[:end]
        matches = [
            (length, seen[at])
            for at in range(1, end)
            for length in range(1, at + 1)
            if seen[at - length : at] == seen[-length:]
        ]
        guess = next(lookup.propose(seen), None)
        assert (max(matches)[0], guess.token_id) in matches if matches else guess is None


def test_odds_follow_what_happens():
    def chance_after(sequence):
        lookup = NgramProposer()
        for end in range(1, len(sequence) + 1):
            guess = next(lookup.propose(sequence[:end]), None)
        return guess.acceptance_prob

    noise = np.random.default_rng(0).integers(100, 10**5, 60).tolist()
    assert chance_after([t for other in noise for t in (other, 1, 2, 3, 4)]) < 0.1
    assert chance_after(noise * 2) > 0.95


def test_drafts_are_as_long_as_pays():
    def guesses(odds):
        return (DraftToken(token, odds ** (token + 1)) for token in range(30))

    def lengths(cost, *odds, room=64):
        return [len(draft) for draft in select_drafts([*map(guesses, odds)], cost, room)]

    assert lengths(lambda rows: rows, 0.99) == [0]
    assert lengths(lambda rows: 1, 0.99, room=7) == [7]
    # The second row doubles the cost and later ones are free, so only a long draft pays.
    assert lengths(lambda rows: min(rows, 2), 0.9) == [21]
    assert lengths(lambda rows: min(rows, 2), 0.45) == [0]
    sure, unsure = lengths(lambda rows: 5 + rows, 0.95, 0.3)
    assert sure > 3 > unsure


@pytest.mark.parametrize("row_cost", [0.03, 0.8])
def test_a_rows_cost_is_learned_from_the_clock(small, row_cost):
    cost = DecodeCostModel(moekit.load(small().folder).engine.runner.memory_plan)
    reading = {rows: cost(rows) - 0.2 * rows for rows in (1, 4, 16)}
    random = np.random.default_rng(0)
    for rows in random.choice([1, 1, 4, 16], 1500):
        cost.observe(rows, 0.01 * (reading[rows] + row_cost * rows) * random.lognormal(0, 0.1))
    truth = (reading[16] + 16 * row_cost) / (reading[1] + row_cost)
    assert cost(16) / cost(1) == pytest.approx(truth, rel=0.1)


@pytest.mark.parametrize(
    "options", [{"temperature": 0}, {"temperature": 0.1, "seed": 1, "frequency_penalty": 0.01}]
)
def test_the_answer_is_unchanged(small, options):
    """A bias towards a few tokens makes the answers repeat, so drafts both hold and fail."""
    llm, prompts = moekit.load(small().folder), [tokens(50), tokens(7, seed=1)]
    options |= {
        "max_tokens": 300,
        "logprobs": 2,
        "return_experts": True,
        "logit_bias": {5: 3, 6: 3},
    }
    plain = llm.generate(prompts, speculate=False, ignore_eos=True, **options)
    assert llm.engine.stats.num_draft_tokens == 0
    drafted = llm.generate(prompts, ignore_eos=True, **options)
    assert 20 < llm.engine.stats.num_accepted_tokens < llm.engine.stats.num_draft_tokens
    assert [(d.logprobs, d.experts) for d in drafted] == [(d.logprobs, d.experts) for d in plain]
