"""The scheduler and the prefix cache, on a simulated KV cache."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moekit.engine.kv_cache import PrefixCache
from moekit.engine.scheduler import RequestOwner, Scheduler, Sequence

PAGE_SIZE = 4
EOS = 2

requests = st.tuples(
    st.lists(st.sampled_from([0, 1, 1, EOS]), min_size=1, max_size=14),  # the prompt
    st.integers(0, 10),  # the number of output tokens
    st.integers(0, 12),  # the step at which it arrives
    st.none() | st.integers(0, 25),  # the step at which it is cancelled
    st.none() | st.builds(RequestOwner, st.integers(0, 1), st.integers(0, 1)),
)


class Simulation:
    """Runs a scheduler on a KV cache that holds the whole prefix at each position.

    Each step checks that every sequence finds its own prefixes there. `lengths` maps a sequence to
    the length at which it finishes.
    """

    def __init__(self, num_pages, step_tokens, delimiters=None, prefill_budget=math.inf, **options):
        self.scheduler = Scheduler(PrefixCache(num_pages, PAGE_SIZE), step_tokens, **options)
        self.delimiters = delimiters
        self.prefill_budget = prefill_budget
        self.kv_cache = [[None] * PAGE_SIZE for _ in range(num_pages)]
        self.num_computed_tokens = 0

    def add(self, prompt, **fields):
        sequence = Sequence(list(prompt), len(prompt) - 1, delimiters=self.delimiters, **fields)
        self.scheduler.add(sequence)
        return sequence

    def step(self, lengths):
        step = self.scheduler.schedule(self.prefill_budget, attention_crossover=8)
        counts = [num_tokens for _, num_tokens in step.scheduled]
        assert all(count > 0 for count in counts)
        assert 0 < sum(counts) <= self.scheduler.max_num_batched_tokens
        self.num_computed_tokens += sum(counts)
        for source, target in step.page_copies:
            self.kv_cache[target] = self.kv_cache[source].copy()
        for seq, num_tokens in step.scheduled:
            for position in range(seq.num_computed_tokens, seq.num_computed_tokens + num_tokens):
                page = self.kv_cache[seq.page_table[position // PAGE_SIZE]]
                page[position % PAGE_SIZE] = seq.token_ids[: position + 1]
        for seq, num_tokens in step.scheduled:
            for position in range(seq.num_computed_tokens + num_tokens):
                page = self.kv_cache[seq.page_table[position // PAGE_SIZE]]
                assert page[position % PAGE_SIZE] == seq.token_ids[: position + 1]
            self.scheduler.advance(seq, num_tokens)
            if seq.num_computed_tokens == len(seq.token_ids) == lengths[seq]:
                self.scheduler.remove(seq)
            elif seq.num_computed_tokens == len(seq.token_ids):
                seq.token_ids.append(sum(seq.token_ids[-3:]) % 2)

    def finish(self, lengths):
        while self.scheduler.running or self.scheduler.waiting:
            self.step(lengths)


@settings(max_examples=1500)
@given(
    st.lists(requests, min_size=1, max_size=10),
    st.integers(6, 12),
    st.integers(1, 20),
    st.sampled_from([None, {EOS}]),
    st.sampled_from([math.inf, 3]),
)
def test_every_sequence_reads_its_own_prefix_and_no_page_leaks(
    cases, num_pages, step_tokens, delimiters, prefill_budget
):
    simulation = Simulation(num_pages, step_tokens, delimiters, prefill_budget)
    lengths = {}
    cancelled = {}
    scheduler = simulation.scheduler
    for now in range(26):
        for prompt, num_output_tokens, arrival, cancellation, owner in cases:
            if arrival == now:
                sequence = simulation.add(
                    prompt, owner=owner, at_message_end=num_output_tokens == 1
                )
                lengths[sequence] = len(prompt) + num_output_tokens
                cancelled[sequence] = cancellation
        for sequence in [seq for seq, when in cancelled.items() if when == now]:
            scheduler.remove(sequence)
        if scheduler.running or scheduler.waiting:
            simulation.step(lengths)
    simulation.finish(lengths)
    assert all(len(seq.token_ids) == lengths[seq] for seq in lengths if cancelled[seq] is None)
    allocated = [scheduler.prefix_cache.allocate() for _ in range(num_pages)]
    assert sorted(allocated) == list(range(num_pages))


def test_a_conversation_computes_each_token_once_and_keeps_no_spare_pages():
    simulation = Simulation(100, 5)
    history = []
    for turn in range(12):
        sequence = simulation.add([*history, 1, 0, turn % 2])
        simulation.finish({sequence: len(sequence.token_ids) + 2})
        history = sequence.token_ids
    assert simulation.num_computed_tokens == len(history) == 60
    assert sum(any(page) for page in simulation.kv_cache) <= 60 // PAGE_SIZE + 1


def test_decoding_shares_a_step_with_a_chunk_of_prefill():
    simulation = Simulation(100, 8)
    first = simulation.add([0] * 3)
    simulation.step({first: 9})
    second = simulation.add([1] * 30)
    assert simulation.scheduler.schedule().scheduled == [(first, 1), (second, 7)]


def test_a_short_prompt_starts_at_once_and_a_long_one_still_finishes():
    """Short prompts arrive faster than the steps can compute them, and another long one waits."""
    simulation = Simulation(150, 16)
    long, later = simulation.add([0] * 400), simulation.add([1] * 400)
    lengths = {long: 400, later: 400}
    simulation.step(lengths)
    for step in range(400 // 4):
        shorts = [simulation.add([step, index, 1, 1, 1]) for index in range(3)]
        lengths |= dict.fromkeys(shorts, 5)
        simulation.step(lengths)
        assert step > 0 or shorts[0].logits_start == 5
    assert long.logits_start == 400
    for step in range(400 // 4 + 1):
        lengths |= {simulation.add([step, index, 0, 0, 0]): 5 for index in range(3)}
        simulation.step(lengths)
    assert later.logits_start == 400


def test_prompts_that_arrive_together_compute_their_shared_prefix_once():
    simulation = Simulation(400, 16)
    prompts = [simulation.add([1] * 200 + [0] * tail) for tail in (9, 1, 5, 3)]
    simulation.finish({prompt: len(prompt.token_ids) for prompt in prompts})
    assert simulation.num_computed_tokens <= 200 + 18 + 16


def test_a_turn_whose_history_is_cached_counts_as_short():
    simulation = Simulation(300, 16)
    history = simulation.add([1] * 500)
    simulation.finish({history: 500})
    long, turn = simulation.add([0] * 400), simulation.add([1] * 500 + [0, 0])
    simulation.step({long: 400, turn: 502})
    assert turn.logits_start == 502


@pytest.mark.parametrize(("num_pages", "max_num_seqs"), [(100, 4), (24, 256)])
@pytest.mark.parametrize("is_one_request", [True, False])
def test_newcomers_start_at_once_beside_a_request_or_a_client_that_fills_the_batch(
    num_pages, max_num_seqs, is_one_request
):
    simulation = Simulation(num_pages, 64, max_num_seqs=max_num_seqs)
    owners = [
        RequestOwner(0, 0) if is_one_request else RequestOwner(1, index) for index in range(12)
    ]
    lengths = {simulation.add([n] * 3, owner=owner): 60 for n, owner in enumerate(owners)}
    simulation.step(lengths)
    for request in range(1, 40):
        lengths[newcomer := simulation.add([request] * 5, owner=RequestOwner(0, request))] = 5
        simulation.step(lengths)
        assert newcomer.logits_start == 5
    simulation.finish(lengths)


def test_one_clients_flood_of_shorter_prompts_does_not_keep_anothers_waiting():
    simulation = Simulation(400, 16)
    prompts = [[0] * 400, *([n] * 4 for n in range(1, 100))]
    lengths = {simulation.add(p, owner=RequestOwner(0, n)): len(p) for n, p in enumerate(prompts)}
    simulation.step(lengths)
    lengths[other := simulation.add([100] * 6, owner=RequestOwner(1, 0))] = 6
    simulation.step(lengths)
    assert other.logits_start == 6


def test_a_paused_sequence_keeps_its_pages_while_others_go_on():
    simulation = Simulation(100, 8)
    first, second = simulation.add([0] * 3), simulation.add([1] * 3)
    simulation.step({first: 9, second: 9})
    first.paused = True
    assert simulation.scheduler.schedule().scheduled == [(second, 1)]
    assert first.num_computed_tokens == 3


guesses = st.lists(
    st.tuples(st.lists(st.integers(0, EOS), min_size=1, max_size=6), st.booleans()), max_size=6
)


@settings(max_examples=300)
@given(guesses, guesses, st.sampled_from([[9, EOS, 0], [9], [9, 0, 0, 0]]), st.booleans())
def test_the_prefix_cache_hides_a_secret_unless_its_whole_message_or_page_is_guessed(
    before, after, rest, ends_message
):
    """No guess has the 9 that follows the secret. Some are planted before the secret is sent."""

    def observations(secret):
        simulation = Simulation(40, 8, {EOS})
        seen = []
        for prompt, ends in [*before, (secret + rest, ends_message), *after]:
            sequence = simulation.add(prompt, at_message_end=ends)
            simulation.finish({sequence: len(prompt)})
            num_cached_pages = simulation.scheduler.prefix_cache.num_evictable_pages
            seen.append(
                (sequence.num_cached_tokens, simulation.num_computed_tokens, num_cached_pages)
            )
        return seen

    assert observations([0, 0]) == observations([0, 1]) == observations([1, 0])
