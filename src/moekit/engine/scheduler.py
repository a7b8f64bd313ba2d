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

from moekit.engine.pages import Delimiters, Match, PagePool, whole_messages

SHORTEST_CHUNK = 16
OLDEST_SHARE = 0.25
"""Of a step's prefill budget, the part that the oldest prompt keeps however many are shorter."""

_by_priority = attrgetter("priority")


class Owner(NamedTuple):
    """Whom a server computes a sequence for."""

    client: Hashable
    request: Hashable


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    logits_from: int  # the first position whose logits are still wanted
    cached: int = 0
    reused: int | None = None  # tokens that were cached already when it first ran
    pages: list[int] = field(default_factory=list)
    cache_salt: bytes = b""  # sequences share a prefix only if this is equal too
    delimiters: Delimiters = None  # the same for all sequences with one salt
    is_private: bool = False  # it computes all its own tokens, and leaves none in the cache
    ends_message: bool = False  # its next token would be a delimiter
    paused: bool = False  # it keeps its pages, but gets no work
    owner: Owner | None = None
    arrival: int = 0  # the scheduler sets this and the next two
    priority: tuple[int, int] = (0, 0)  # its owner's turn and its arrival; lower is served first
    expected_hit: int = 0  # what the prefix cache held of it when it began to wait

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - (self.cached if self.pages else self.expected_hit)


S = TypeVar("S", bound=Sequence)


@dataclass
class Step(Generic[S]):
    work: list[tuple[S, int]] = field(default_factory=list)  # how many tokens of each to compute
    copies: list[tuple[int, int]] = field(default_factory=list)  # pages, from and to, done first


@dataclass
class Budget(Generic[S]):
    """A step's tokens and compute, as they are given out."""

    tokens: int
    work: float  # for prefill, in which a token costs 1 + position / `doubling`
    doubling: float
    decodes: set[S]
    chunks: dict[S, int] = field(default_factory=dict)

    @property
    def tokens_left(self) -> int:
        return self.tokens - len(self.decodes) - sum(self.chunks.values())

    def give(self, prompt: S, share: float = 1.0) -> None:
        """Lengthen a prompt's chunk with this share of what is left."""
        had, cost = self.chunks.get(prompt, 0), 1 + prompt.cached / self.doubling
        affordable = max(self.work * share / cost, SHORTEST_CHUNK - had, 0)
        count = math.ceil(min(prompt.uncomputed - had, self.tokens_left * share, affordable))
        self.chunks[prompt] = had + count
        self.work -= count * cost


class Scheduler(Generic[S]):
    """Continuous batching with chunked prefill and preemption.

    Pages and places in the batch go by priority: in order of arrival, but with owners taking turns.
    A sequence may start ahead of its turn, and is then preempted if an earlier one needs the room.
    Compute goes to decoding, then to prompts much shorter than the oldest, which keeps a share.
    """

    def __init__(self, pool: PagePool, step_tokens: int, most_running: int = 256) -> None:
        self.pool, self.step_tokens = pool, step_tokens
        self.most_running = min(most_running, step_tokens)
        self.waiting: list[S] = []  # both are sorted by priority
        self.running: list[S] = []
        self.preemptions = self._arrivals = 0
        self._owners_changed = False

    def add(self, sequence: S) -> None:
        if self.pool.pages_for(len(sequence.tokens)) > self.pool.pages:
            raise ValueError("the sequence is longer than the whole cache")
        self._arrivals += 1
        self._owners_changed |= sequence.owner is not None
        sequence.arrival, sequence.priority = self._arrivals, (0, self._arrivals)
        sequence.expected_hit = self._length(self._match(sequence))
        insort(self.waiting, sequence, key=_by_priority)

    def remove(self, sequence: S) -> None:
        self._owners_changed |= sequence.owner is not None
        if sequence in self.waiting:
            self.waiting.remove(sequence)
        elif sequence in self.running:
            self._vacate(sequence)

    def schedule(self, work: float = math.inf, doubling: float = math.inf) -> Step[S]:
        """Choose a step, whose prefill fits the compute budget `work`.

        A token costs 1 + position / `doubling`, since attention grows with the position.
        """
        self._rank()
        for sequence in self.running:  # which loses its last entries if they are preempted
            self._grow(sequence)
        decodes = {s for s in self.running if s.uncomputed == 1 and not s.paused}
        budget = Budget(self.step_tokens, work, doubling, decodes)
        step: Step[S] = Step()
        self._prefill(step, budget)
        counts = dict.fromkeys(budget.decodes, 1) | budget.chunks
        step.work = [(s, counts[s]) for s in self.running if s in counts]
        return step

    def reserve(self, sequence: S, extra: int) -> int:
        """Find pages for up to `extra` tokens past its end, preempting nobody. Returns how many."""
        needed = self.pool.pages_for(len(sequence.tokens) + extra)
        while len(sequence.pages) < needed and self.pool.available:
            sequence.pages.append(self.pool.allocate())
        return min(extra, len(sequence.pages) * self.pool.page_size - len(sequence.tokens))

    def schedule_ahead(self, running: Step[S]) -> Step[S] | None:
        """The step after one that is still running, if it is just the next token of everyone."""
        self._rank()
        reached = {sequence: sequence.cached + count for sequence, count in running.work}
        short = [s for s in self.running if len(s.pages) < self.pool.pages_for(len(s.tokens) + 1)]
        if (
            not self.running
            or (self.waiting and self._has_place_for(self.waiting[0]))
            or any(reached.get(sequence) != len(sequence.tokens) for sequence in self.running)
            or len(short) > self.pool.available
        ):
            return None
        for sequence in short:
            sequence.pages.append(self.pool.allocate())
        return Step([(sequence, 1) for sequence in self.running])

    def advance(self, sequence: S, count: int) -> None:
        """Record that `count` more tokens are in the cache."""
        size = self.pool.page_size
        filled = range(sequence.cached // size, (sequence.cached + count) // size)
        sequence.cached += count
        sequence.logits_from = max(sequence.logits_from, sequence.cached)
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

    def _prefill(self, step: Step[S], budget: Budget[S]) -> None:
        """Give the rest of the budget to prompts, and admit those that get some."""
        begun = [s for s in self.running if s.uncomputed > 1 and not s.paused]
        waiting = [s for s in self.waiting if not s.paused]
        if not begun and not waiting:
            return
        oldest = min(begun + waiting[:1], key=attrgetter("arrival"))
        if oldest.pages or self._admit(oldest, step, budget):
            budget.give(oldest, OLDEST_SHARE)
        # Prompts of like length keep their order, so a prefix that they share is computed once.
        others = sorted((s for s in begun + waiting if s is not oldest), key=_by_priority)
        short = [s for s in others if 2 * s.uncomputed < oldest.uncomputed]
        short.sort(key=lambda s: (s.priority[0], s.uncomputed))
        rest = [s for s in others if 2 * s.uncomputed >= oldest.uncomputed]
        self._fill(step, budget, short)
        # Where steps are kept short for latency, a short prompt does not wait for a full chunk.
        if budget.chunks.keys() <= {oldest} or math.isinf(budget.work):
            self._fill(step, budget, [oldest, *rest])

    def _fill(self, step: Step[S], budget: Budget[S], prompts: list[S]) -> None:
        refused: S | None = None
        for prompt in prompts:
            if not budget.tokens_left or (budget.work <= 0 and len(budget.chunks) > 1):
                return
            if refused and not prompt.pages and _needs_more(prompt, refused):
                continue
            if prompt.pages or self._admit(prompt, step, budget):
                budget.give(prompt)
            else:
                refused = prompt

    def _match(self, sequence: S) -> Match:
        reusable = sequence.tokens[: 0 if sequence.is_private else sequence.logits_from]
        return self.pool.match(sequence.cache_salt, reusable, sequence.delimiters)

    def _length(self, match: Match) -> int:
        return len(match.pages) * self.pool.page_size + match.partial_tokens

    def _has_place_for(self, sequence: S) -> bool:
        return (
            len(self.running) < self.most_running or self.running[-1].priority > sequence.priority
        )

    def _admit(self, sequence: S, step: Step[S], budget: Budget[S]) -> bool:
        """Start a waiting sequence, preempting later ones if that makes enough room."""
        if not self._has_place_for(sequence):
            return False
        pool, match = self.pool, self._match(sequence)
        own = pool.pages_for(len(sequence.tokens))

        def fits() -> bool:
            # A page to spare for each running sequence keeps a newcomer from being preempted.
            needed = own - sum(map(pool.in_use, match.pages)) + len(self.running)
            return needed <= pool.available and len(self.running) < self.most_running

        if not fits():
            kept = [s for s in self.running if s.priority < sequence.priority or s in budget.chunks]
            if len(kept) == len(self.running):
                return False
            shared = set(match.pages).union(*(s.pages for s in kept))
            if len(shared) + own - len(match.pages) + len(kept) > pool.pages:
                return False
            victims = [s for s in self.running if s not in kept]
            while not fits():
                budget.decodes.discard(victims[-1])
                self._preempt(victims.pop())
            match = self._match(sequence)  # they may have replaced its partial page
        self.waiting.remove(sequence)
        insort(self.running, sequence, key=_by_priority)
        sequence.pages = [pool.share(page) for page in match.pages]
        sequence.cached = self._length(match)
        if match.partial_tokens:
            sequence.pages.append(pool.allocate())
            step.copies.append((match.partial_page, sequence.pages[-1]))
        self._grow(sequence)
        if sequence.reused is None:
            sequence.reused = sequence.cached
        return True

    def _grow(self, sequence: S) -> None:
        """Give a sequence pages for all its tokens, unless it has to make way itself."""
        while len(sequence.pages) < self.pool.pages_for(len(sequence.tokens)):
            if self.pool.available:
                sequence.pages.append(self.pool.allocate())
                continue
            self._preempt(last := self.running[-1])
            if last is sequence:
                return

    def _preempt(self, sequence: S) -> None:
        sequence.expected_hit = sequence.cached
        self._vacate(sequence)
        insort(self.waiting, sequence, key=_by_priority)
        self.preemptions += 1

    def _vacate(self, sequence: S) -> None:
        self.running.remove(sequence)
        if sequence.cached % self.pool.page_size:
            self._publish(sequence, sequence.cached // self.pool.page_size)
        for page in reversed(sequence.pages):
            self.pool.release(page)
        sequence.pages, sequence.cached = [], 0

    def _publish(self, sequence: S, index: int) -> None:
        start, pages = index * self.pool.page_size, sequence.pages
        tokens = sequence.tokens[start : min(start + self.pool.page_size, sequence.cached)]
        if len(tokens) < self.pool.page_size and not sequence.ends_message:
            tokens = tokens[: whole_messages(tokens, sequence.delimiters)]
        if tokens and not sequence.is_private:
            parent = pages[index - 1] if index else sequence.cache_salt
            pages[index] = self.pool.publish(pages[index], parent, tokens, sequence.delimiters)


def _needs_more(sequence: Sequence, other: Sequence) -> bool:
    """Whether it is longer and later, and so is not worth trying where the other found no room."""
    return len(sequence.tokens) >= len(other.tokens) and sequence.priority > other.priority
