"""The scheduler and its pages, against a cache that holds each position's whole prefix."""

from hypothesis import given, settings
from hypothesis import strategies as st

from moekit.engine.pages import PagePool
from moekit.engine.scheduler import Scheduler, Sequence

PAGE = 4

requests = st.tuples(
    st.lists(st.integers(0, 1), min_size=1, max_size=14),  # the prompt
    st.integers(0, 10),  # tokens to add
    st.integers(0, 12),  # the step at which it arrives
    st.none() | st.integers(0, 25),  # the step at which it is cancelled
)


class Simulation:
    def __init__(self, pages, step_tokens):
        self.scheduler = Scheduler(PagePool(pages, PAGE), step_tokens)
        self.memory, self.computed = [[None] * PAGE for _ in range(pages)], 0

    def add(self, prompt):
        sequence = Sequence(list(prompt), len(prompt) - 1)
        self.scheduler.add(sequence)
        return sequence

    def step(self, lengths):
        step = self.scheduler.schedule()
        assert 0 < sum(count for _, count in step.work) <= self.scheduler.step_tokens
        for source, target in step.copies:
            self.memory[target] = self.memory[source].copy()
        for s, count in step.work:
            self.computed += count
            for i in range(s.cached, s.cached + count):
                self.memory[s.pages[i // PAGE]][i % PAGE] = s.tokens[: i + 1]
        for s, count in step.work:
            for i in range(s.cached + count):
                assert self.memory[s.pages[i // PAGE]][i % PAGE] == s.tokens[: i + 1]
            self.scheduler.advance(s, count)
            if s.cached == len(s.tokens) == lengths[s]:
                self.scheduler.remove(s)
            elif s.cached == len(s.tokens):
                s.tokens.append(sum(s.tokens[-3:]) % 2)

    def finish(self, lengths):
        while self.scheduler.running or self.scheduler.waiting:
            self.step(lengths)


@settings(max_examples=1500)
@given(st.lists(requests, min_size=1, max_size=10), st.integers(6, 12), st.integers(1, 20))
def test_every_sequence_reads_its_own_prefix_and_no_page_leaks(plan, pages, step_tokens):
    simulation, lengths, cancelled = Simulation(pages, step_tokens), {}, {}
    scheduler = simulation.scheduler
    for now in range(26):
        for prompt, added, arrival, cancellation in plan:
            if arrival == now:
                sequence = simulation.add(prompt)
                lengths[sequence], cancelled[sequence] = len(prompt) + added, cancellation
        for sequence in [s for s, when in cancelled.items() if when == now]:
            scheduler.remove(sequence)
        if scheduler.running or scheduler.waiting:
            simulation.step(lengths)
    simulation.finish(lengths)
    assert all(len(s.tokens) == lengths[s] for s in lengths if cancelled[s] is None)
    assert sorted(scheduler.pool.allocate() for _ in range(pages)) == list(range(pages))


def test_a_conversation_computes_each_token_once_and_keeps_no_spare_pages():
    simulation, history = Simulation(100, 5), []
    for turn in range(12):
        sequence = simulation.add([*history, 1, 0, turn % 2])
        simulation.finish({sequence: len(sequence.tokens) + 2})
        history = sequence.tokens
    assert simulation.computed == len(history) == 60
    assert sum(any(page) for page in simulation.memory) <= 60 // PAGE + 1


def test_decoding_shares_a_step_with_a_chunk_of_prefill():
    simulation = Simulation(100, 8)
    first = simulation.add([0] * 3)
    simulation.step({first: 9})
    second = simulation.add([1] * 30)
    assert simulation.scheduler.schedule().work == [(first, 1), (second, 7)]
