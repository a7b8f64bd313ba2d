"""Choosing each step's work. Integers only.

A request knows how many of its tokens are cached, and all of them should be. Prefill, chunking,
prefix reuse, decoding and recovery from preemption are all ways of closing that gap.
"""

import math
from bisect import insort
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Generic, NamedTuple, TypeVar

from moekit.engine.kv_cache import Delimiters, PrefixCache, PrefixMatch, count_whole_message_tokens

SHORTEST_CHUNK = 16
OLDEST_SHARE = 0.25
"""Of a step's prefill budget, the part that the oldest prompt keeps however many are shorter."""

_by_priority = attrgetter("priority")


class RequestOwner(NamedTuple):
    """Whom a server computes a sequence for."""

    client: Hashable
    request: Hashable


@dataclass(eq=False)
class Sequence:
    token_ids: list[int]
    logits_start: int  # the first position whose logits are still wanted
    num_computed_tokens: int = 0
    num_cached_tokens: int | None = None  # tokens that were cached already when it first ran
    page_table: list[int] = field(default_factory=list)
    cache_salt: bytes = b""  # sequences share a prefix only if this is equal too
    delimiters: Delimiters = None  # the same for all sequences with one salt
    skip_prefix_cache: bool = False  # it computes all its own tokens, and leaves none in the cache
    at_message_end: bool = False  # its next token would be a delimiter
    paused: bool = False  # it keeps its pages, but gets no work
    owner: RequestOwner | None = None
    arrival: int = 0  # the scheduler sets this and the next two
    priority: tuple[int, int] = (0, 0)  # its owner's turn and its arrival; lower is served first
    expected_cached_tokens: int = 0  # what the prefix cache held of it when it began to wait

    @property
    def num_uncomputed_tokens(self) -> int:
        return len(self.token_ids) - (
            self.num_computed_tokens if self.page_table else self.expected_cached_tokens
        )


S = TypeVar("S", bound=Sequence)


@dataclass
class SchedulerOutput(Generic[S]):
    scheduled: list[tuple[S, int]] = field(
        default_factory=list
    )  # how many tokens of each to compute
    page_copies: list[tuple[int, int]] = field(
        default_factory=list
    )  # pages, from and to, done first


@dataclass
class SchedulingBudget(Generic[S]):
    """A step's tokens and compute, as they are given out."""

    tokens: int
    prefill_budget: float  # for prefill, in which a token costs 1 + position / `doubling`
    attention_crossover: float
    decodes: set[S]
    chunks: dict[S, int] = field(default_factory=dict)

    @property
    def tokens_left(self) -> int:
        return self.tokens - len(self.decodes) - sum(self.chunks.values())

    def give(self, prompt: S, share: float = 1.0) -> None:
        """Lengthen a prompt's chunk with this share of what is left."""
        had, cost = (
            self.chunks.get(prompt, 0),
            1 + prompt.num_computed_tokens / self.attention_crossover,
        )
        affordable = max(self.prefill_budget * share / cost, SHORTEST_CHUNK - had, 0)
        count = math.ceil(
            min(prompt.num_uncomputed_tokens - had, self.tokens_left * share, affordable)
        )
        self.chunks[prompt] = had + count
        self.prefill_budget -= count * cost


class Scheduler(Generic[S]):
    """Continuous batching with chunked prefill and preemption.

    Pages and places in the batch go by priority: in order of arrival, but with owners taking turns.
    A sequence may start ahead of its turn, and is then preempted if an earlier one needs the room.
    Compute goes to decoding, then to prompts much shorter than the oldest, which keeps a share.
    """

    def __init__(
        self, prefix_cache: PrefixCache, max_num_batched_tokens: int, max_num_seqs: int = 256
    ) -> None:
        self.prefix_cache, self.max_num_batched_tokens = prefix_cache, max_num_batched_tokens
        self.max_num_seqs = min(max_num_seqs, max_num_batched_tokens)
        self.waiting: list[S] = []  # both are sorted by priority
        self.running: list[S] = []
        self.num_preemptions = self._arrivals = 0
        self._owners_changed = False

    def add(self, sequence: S) -> None:
        if self.prefix_cache.num_pages_for(len(sequence.token_ids)) > self.prefix_cache.num_pages:
            raise ValueError("the sequence is longer than the whole cache")
        self._arrivals += 1
        self._owners_changed |= sequence.owner is not None
        sequence.arrival, sequence.priority = self._arrivals, (0, self._arrivals)
        sequence.expected_cached_tokens = self._length(self._match(sequence))
        insort(self.waiting, sequence, key=_by_priority)

    def remove(self, sequence: S) -> None:
        self._owners_changed |= sequence.owner is not None
        if sequence in self.waiting:
            self.waiting.remove(sequence)
        elif sequence in self.running:
            self._vacate(sequence)

    def schedule(
        self, prefill_budget: float = math.inf, attention_crossover: float = math.inf
    ) -> SchedulerOutput[S]:
        """Choose a step, whose prefill fits the compute budget `work`.

        A token costs 1 + position / `doubling`, since attention grows with the position.
        """
        self._rank()
        for sequence in self.running:  # which loses its last entries if they are preempted
            self._grow(sequence)
        decodes = {s for s in self.running if s.num_uncomputed_tokens == 1 and not s.paused}
        budget = SchedulingBudget(
            self.max_num_batched_tokens, prefill_budget, attention_crossover, decodes
        )
        step: SchedulerOutput[S] = SchedulerOutput()
        self._prefill(step, budget)
        counts = dict.fromkeys(budget.decodes, 1) | budget.chunks
        step.scheduled = [(s, counts[s]) for s in self.running if s in counts]
        return step

    def reserve_draft_pages(self, sequence: S, extra: int) -> int:
        """Find pages for up to `extra` tokens past its end, preempting nobody. Returns how many."""
        needed = self.prefix_cache.num_pages_for(len(sequence.token_ids) + extra)
        while len(sequence.page_table) < needed and self.prefix_cache.num_available_pages:
            sequence.page_table.append(self.prefix_cache.allocate())
        return min(
            extra, len(sequence.page_table) * self.prefix_cache.page_size - len(sequence.token_ids)
        )

    def schedule_ahead(self, running: SchedulerOutput[S]) -> SchedulerOutput[S] | None:
        """The step after one that is still running, if it is just the next token of everyone."""
        self._rank()
        reached = {
            sequence: sequence.num_computed_tokens + count for sequence, count in running.scheduled
        }
        short = [
            s
            for s in self.running
            if len(s.page_table) < self.prefix_cache.num_pages_for(len(s.token_ids) + 1)
        ]
        if (
            not self.running
            or (self.waiting and self._has_place_for(self.waiting[0]))
            or any(reached.get(sequence) != len(sequence.token_ids) for sequence in self.running)
            or len(short) > self.prefix_cache.num_available_pages
        ):
            return None
        for sequence in short:
            sequence.page_table.append(self.prefix_cache.allocate())
        return SchedulerOutput([(sequence, 1) for sequence in self.running])

    def advance(self, sequence: S, count: int) -> None:
        """Record that `count` more tokens are in the cache."""
        size = self.prefix_cache.page_size
        filled = range(
            sequence.num_computed_tokens // size, (sequence.num_computed_tokens + count) // size
        )
        sequence.num_computed_tokens += count
        sequence.logits_start = max(sequence.logits_start, sequence.num_computed_tokens)
        for index in filled:
            self._publish(sequence, index)

    def _rank(self) -> None:
        """Round-robin over clients, and over each one's requests, so that none can take it all."""
        if not self._owners_changed:
            return
        self._owners_changed = False
        order = sorted((*self.running, *self.waiting), key=attrgetter("arrival"))
        for group in (lambda owner: owner, attrgetter("client")):
            turns: Counter[Hashable] = Counter()
            for sequence in order:
                if sequence.owner:
                    sequence.priority = turns[group(sequence.owner)], sequence.arrival
                    turns[group(sequence.owner)] += 1
            order.sort(key=_by_priority)
        self.running.sort(key=_by_priority)
        self.waiting.sort(key=_by_priority)

    def _prefill(self, step: SchedulerOutput[S], budget: SchedulingBudget[S]) -> None:
        """Give the rest of the budget to prompts, and admit those that get some."""
        begun = [s for s in self.running if s.num_uncomputed_tokens > 1 and not s.paused]
        waiting = [s for s in self.waiting if not s.paused]
        if not begun and not waiting:
            return
        oldest = min(begun + waiting[:1], key=attrgetter("arrival"))
        if oldest.page_table or self._admit(oldest, step, budget):
            budget.give(oldest, OLDEST_SHARE)
        # Prompts of like length keep their order, so a prefix that they share is computed once.
        others = sorted((s for s in begun + waiting if s is not oldest), key=_by_priority)
        short = [s for s in others if 2 * s.num_uncomputed_tokens < oldest.num_uncomputed_tokens]
        short.sort(key=lambda s: (s.priority[0], s.num_uncomputed_tokens))
        rest = [s for s in others if 2 * s.num_uncomputed_tokens >= oldest.num_uncomputed_tokens]
        self._fill(step, budget, short)
        # Where steps are kept short for latency, a short prompt does not wait for a full chunk.
        if budget.chunks.keys() <= {oldest} or math.isinf(budget.prefill_budget):
            self._fill(step, budget, [oldest, *rest])

    def _fill(
        self, step: SchedulerOutput[S], budget: SchedulingBudget[S], prompts: list[S]
    ) -> None:
        refused: S | None = None
        for prompt in prompts:
            if not budget.tokens_left or (budget.prefill_budget <= 0 and len(budget.chunks) > 1):
                return
            if refused and not prompt.page_table and _needs_more(prompt, refused):
                continue
            if prompt.page_table or self._admit(prompt, step, budget):
                budget.give(prompt)
            else:
                refused = prompt

    def _match(self, sequence: S) -> PrefixMatch:
        reusable = sequence.token_ids[: 0 if sequence.skip_prefix_cache else sequence.logits_start]
        return self.prefix_cache.match_prefix(sequence.cache_salt, reusable, sequence.delimiters)

    def _length(self, match: PrefixMatch) -> int:
        return len(match.pages) * self.prefix_cache.page_size + match.num_partial_tokens

    def _has_place_for(self, sequence: S) -> bool:
        return (
            len(self.running) < self.max_num_seqs or self.running[-1].priority > sequence.priority
        )

    def _admit(self, sequence: S, step: SchedulerOutput[S], budget: SchedulingBudget[S]) -> bool:
        """Start a waiting sequence, preempting later ones if that makes enough room."""
        if not self._has_place_for(sequence):
            return False
        pool, match = self.prefix_cache, self._match(sequence)
        own = pool.num_pages_for(len(sequence.token_ids))

        def fits() -> bool:
            # A page to spare for each running sequence keeps a newcomer from being preempted.
            needed = own - sum(map(pool.in_use, match.pages)) + len(self.running)
            return needed <= pool.num_available_pages and len(self.running) < self.max_num_seqs

        if not fits():
            kept = [s for s in self.running if s.priority < sequence.priority or s in budget.chunks]
            if len(kept) == len(self.running):
                return False
            shared = set(match.pages).union(*(s.page_table for s in kept))
            if len(shared) + own - len(match.pages) + len(kept) > pool.num_pages:
                return False
            victims = [s for s in self.running if s not in kept]
            while not fits():
                budget.decodes.discard(victims[-1])
                self._preempt(victims.pop())
            match = self._match(sequence)  # they may have replaced its partial page
        self.waiting.remove(sequence)
        insort(self.running, sequence, key=_by_priority)
        sequence.page_table = [pool.acquire(page) for page in match.pages]
        sequence.num_computed_tokens = self._length(match)
        if match.num_partial_tokens:
            sequence.page_table.append(pool.allocate())
            step.page_copies.append((match.partial_page, sequence.page_table[-1]))
        self._grow(sequence)
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = sequence.num_computed_tokens
        return True

    def _grow(self, sequence: S) -> None:
        """Give a sequence pages for all its tokens, unless it has to make way itself."""
        while len(sequence.page_table) < self.prefix_cache.num_pages_for(len(sequence.token_ids)):
            if self.prefix_cache.num_available_pages:
                sequence.page_table.append(self.prefix_cache.allocate())
                continue
            self._preempt(last := self.running[-1])
            if last is sequence:
                return

    def _preempt(self, sequence: S) -> None:
        sequence.expected_cached_tokens = sequence.num_computed_tokens
        self._vacate(sequence)
        insort(self.waiting, sequence, key=_by_priority)
        self.num_preemptions += 1

    def _vacate(self, sequence: S) -> None:
        self.running.remove(sequence)
        if sequence.num_computed_tokens % self.prefix_cache.page_size:
            self._publish(sequence, sequence.num_computed_tokens // self.prefix_cache.page_size)
        for page in reversed(sequence.page_table):
            self.prefix_cache.release(page)
        sequence.page_table, sequence.num_computed_tokens = [], 0

    def _publish(self, sequence: S, index: int) -> None:
        start, pages = index * self.prefix_cache.page_size, sequence.page_table
        tokens = sequence.token_ids[
            start : min(start + self.prefix_cache.page_size, sequence.num_computed_tokens)
        ]
        if len(tokens) < self.prefix_cache.page_size and not sequence.at_message_end:
            tokens = tokens[: count_whole_message_tokens(tokens, sequence.delimiters)]
        if tokens and not sequence.skip_prefix_cache:
            parent = pages[index - 1] if index else sequence.cache_salt
            pages[index] = self.prefix_cache.insert(
                pages[index], parent, tokens, sequence.delimiters
            )


def _needs_more(sequence: Sequence, other: Sequence) -> bool:
    """Whether it is longer and later, and so is not worth trying where the other found no room."""
    return len(sequence.token_ids) >= len(other.token_ids) and sequence.priority > other.priority
