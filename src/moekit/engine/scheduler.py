"""Choosing each step's work. Integers only.

A request knows how many of its tokens are cached, and all of them should be. Prefill, chunking,
prefix reuse, decoding and recovery from preemption are all ways of closing that gap.
"""

import math
from collections import deque
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from moekit.engine.pages import PagePool

SHORTEST_CHUNK = 16


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    logits_from: int  # the first position whose logits are still wanted
    cached: int = 0
    reused: int | None = None  # tokens that were cached already when it first ran
    pages: list[int] = field(default_factory=list)
    variant: bytes = b""  # sequences share a prefix only if this is equal too
    is_private: bool = False  # it computes all its own tokens, and leaves none in the cache


S = TypeVar("S", bound=Sequence)


@dataclass
class Step(Generic[S]):
    work: list[tuple[S, int]] = field(default_factory=list)  # how many tokens of each to compute
    copies: list[tuple[int, int]] = field(default_factory=list)  # pages, from and to, done first


class Scheduler(Generic[S]):
    """First come, first served. When pages run out, the newest sequence waits and starts again."""

    def __init__(self, pool: PagePool, step_tokens: int, most_running: int = 256) -> None:
        self.pool, self.step_tokens = pool, step_tokens
        self.most_running = min(most_running, step_tokens)
        self.waiting: deque[S] = deque()
        self.running: list[S] = []
        self.preemptions = 0

    def add(self, sequence: S) -> None:
        if self.pool.pages_for(len(sequence.tokens)) > self.pool.pages:
            raise ValueError("the sequence is longer than the whole cache")
        self.waiting.append(sequence)

    def remove(self, sequence: S) -> None:
        if sequence in self.waiting:
            self.waiting.remove(sequence)
        elif sequence in self.running:
            self._vacate(sequence)

    def schedule(self, work: float = math.inf, doubling: float = math.inf) -> Step[S]:
        """Prompts are cut to fit in `work`, of which a token takes 1 + position / `doubling`."""
        step: Step[S] = Step()
        budget, index = self.step_tokens, 0
        while budget and (index < len(self.running) or (work > 0 and self._admit(step))):
            sequence = self.running[index]
            if not self._grow(sequence):
                break
            each = 1 + sequence.cached / doubling
            gap = len(sequence.tokens) - sequence.cached
            count = math.ceil(min(gap, budget, max(work / each, SHORTEST_CHUNK)))
            step.work.append((sequence, count))
            budget, index = budget - count, index + 1
            work -= count * each if gap > 1 else 0
        return step

    def reserve(self, sequence: S, extra: int) -> int:
        """Find pages for up to `extra` tokens past its end, preempting nobody. Returns how many."""
        needed = self.pool.pages_for(len(sequence.tokens) + extra)
        while len(sequence.pages) < needed and self.pool.available:
            sequence.pages.append(self.pool.allocate())
        return min(extra, len(sequence.pages) * self.pool.page_size - len(sequence.tokens))

    def schedule_ahead(self, running: Step[S]) -> Step[S] | None:
        """The step after one that is still running, if it is just the next token of everyone."""
        reached = {sequence: sequence.cached + count for sequence, count in running.work}
        short = [s for s in self.running if len(s.pages) < self.pool.pages_for(len(s.tokens) + 1)]
        if (
            not self.running
            or (self.waiting and len(self.running) < self.most_running)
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

    def _admit(self, step: Step[S]) -> bool:
        if not self.waiting or len(self.running) == self.most_running:
            return False
        sequence, pool = self.waiting[0], self.pool
        reusable = 0 if sequence.is_private else sequence.logits_from
        match = pool.match(sequence.variant, sequence.tokens[:reusable])
        needed = pool.pages_for(len(sequence.tokens)) - sum(map(pool.in_use, match.pages))
        # A page to spare for each running sequence keeps a newcomer from being preempted at once.
        if needed + len(self.running) > pool.available:
            return False
        self.running.append(self.waiting.popleft())
        sequence.pages = [pool.share(page) for page in match.pages]
        sequence.cached = len(match.pages) * pool.page_size + match.partial_tokens
        if match.partial_tokens:
            sequence.pages.append(pool.allocate())
            step.copies.append((match.partial_page, sequence.pages[-1]))
        if sequence.reused is None:
            sequence.reused = sequence.cached
        return True

    def _grow(self, sequence: S) -> bool:
        """Give a sequence pages for all its tokens. False if it had to make way itself."""
        while len(sequence.pages) < self.pool.pages_for(len(sequence.tokens)):
            if self.pool.available:
                sequence.pages.append(self.pool.allocate())
                continue
            newest = self.running[-1]
            self._vacate(newest)
            self.waiting.appendleft(newest)
            self.preemptions += 1
            if newest is sequence:
                return False
        return True

    def _vacate(self, sequence: S) -> None:
        self.running.remove(sequence)
        if sequence.cached % self.pool.page_size:
            self._publish(sequence, sequence.cached // self.pool.page_size)
        for page in reversed(sequence.pages):
            self.pool.release(page)
        sequence.pages, sequence.cached = [], 0

    def _publish(self, sequence: S, index: int) -> None:
        if sequence.is_private:
            return
        start, pages = index * self.pool.page_size, sequence.pages
        tokens = sequence.tokens[start : min(start + self.pool.page_size, sequence.cached)]
        pages[index] = self.pool.publish(
            pages[index], pages[index - 1] if index else sequence.variant, tokens
        )
