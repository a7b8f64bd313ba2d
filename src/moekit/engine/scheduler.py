"""The scheduler for continuous batching, with chunked prefill, prefix caching and preemption.

A sequence knows how many of its tokens are in the KV cache, and all of them should be. Prefill,
chunking, a prefix cache hit, decoding and recomputation after preemption are all ways of closing
that gap. The scheduler handles only integers, never tensors.
"""

import math
from bisect import insort
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Generic, NamedTuple, TypeVar

from moekit.engine.kv_cache import Delimiters, PrefixCache, PrefixMatch, count_whole_message_tokens

MIN_CHUNK_TOKENS = 16
"""The compute budget never cuts a prefill chunk shorter than this."""

OLDEST_PROMPT_FRACTION = 0.25
"""The oldest prompt gets this fraction of the prefill budget, however many shorter ones wait."""


class RequestOwner(NamedTuple):
    """The client and the HTTP request that a server runs a sequence for."""

    client: Hashable
    request: Hashable


@dataclass(eq=False)
class Sequence:
    """The scheduler's view of a request."""

    token_ids: list[int]
    logits_start: int  # The first position whose logits are still needed.
    num_computed_tokens: int = 0  # These are in the KV cache.
    num_cached_tokens: int | None = None  # Its prefix cache hit when it was first admitted.
    page_table: list[int] = field(default_factory=list)  # This is empty unless it is running.
    cache_salt: bytes = b""  # Sequences share a prefix only if their salts are equal.
    delimiters: Delimiters = None  # All sequences with one salt must have the same.
    skip_prefix_cache: bool = False  # It neither reads the prefix cache nor adds to it.
    at_message_end: bool = False  # Its next token would be a delimiter.
    paused: bool = False  # It keeps its pages, but is not scheduled.
    owner: RequestOwner | None = None

    # The scheduler sets these.
    arrival: int = 0
    turn: int = 0  # Its round in the round-robin over owners.
    expected_cached_tokens: int = 0  # What the prefix cache held of it when it began to wait.

    def is_before(self, other: "Sequence") -> bool:
        """Return whether this sequence has priority over the other."""
        return (self.turn, self.arrival) < (other.turn, other.arrival)

    @property
    def num_uncomputed_tokens(self) -> int:
        """The tokens left to compute. For a waiting sequence, this is an estimate."""
        num_done = self.num_computed_tokens if self.page_table else self.expected_cached_tokens
        return len(self.token_ids) - num_done


SequenceT = TypeVar("SequenceT", bound=Sequence)

_by_priority = attrgetter("turn", "arrival")
_by_arrival = attrgetter("arrival")


@dataclass
class SchedulerOutput(Generic[SequenceT]):
    """One step's work.

    `scheduled` pairs each sequence with its number of tokens to compute. `page_copies` holds the
    source and target of each page to copy before the step runs.
    """

    scheduled: list[tuple[SequenceT, int]] = field(default_factory=list)
    page_copies: list[tuple[int, int]] = field(default_factory=list)


@dataclass
class SchedulingBudget(Generic[SequenceT]):
    """A step's token budget and prefill compute budget, while they are being allocated."""

    max_num_tokens: int
    prefill_budget: float  # What is left of it. `Scheduler.schedule` gives the unit.
    attention_crossover: float
    decodes: set[SequenceT]
    prefill_chunks: dict[SequenceT, int] = field(default_factory=dict)

    @property
    def num_tokens_left(self) -> int:
        return self.max_num_tokens - len(self.decodes) - sum(self.prefill_chunks.values())

    def extend_chunk(self, prompt: SequenceT, fraction: float = 1.0) -> None:
        """Extend a prompt's prefill chunk, spending at most this fraction of what is left."""
        chunk_size = self.prefill_chunks.get(prompt, 0)
        token_cost = 1 + prompt.num_computed_tokens / self.attention_crossover
        affordable = self.prefill_budget * fraction / token_cost
        affordable = max(affordable, MIN_CHUNK_TOKENS - chunk_size, 0)
        remaining = prompt.num_uncomputed_tokens - chunk_size
        num_tokens = math.ceil(min(remaining, self.num_tokens_left * fraction, affordable))
        self.prefill_chunks[prompt] = chunk_size + num_tokens
        self.prefill_budget -= num_tokens * token_cost


class Scheduler(Generic[SequenceT]):
    """Chooses each step's tokens, and allocates their KV cache pages.

    Pages and places in the batch go by priority, which is the order of arrival with owners taking
    turns. A sequence may start ahead of its turn, and is then preempted if an earlier one needs the
    room. Compute goes first to decoding, and then to prompts that are much shorter than the oldest
    one, although the oldest always keeps a fraction.
    """

    def __init__(
        self, prefix_cache: PrefixCache, max_num_batched_tokens: int, max_num_seqs: int = 256
    ) -> None:
        self.prefix_cache = prefix_cache
        self.max_num_batched_tokens = max_num_batched_tokens
        self.max_num_seqs = min(max_num_seqs, max_num_batched_tokens)
        # Both queues are sorted by priority.
        self.waiting: list[SequenceT] = []
        self.running: list[SequenceT] = []
        self.num_preemptions = 0
        self._num_arrivals = 0
        self._owners_changed = False

    def add(self, sequence: SequenceT) -> None:
        if self.prefix_cache.num_pages_for(len(sequence.token_ids)) > self.prefix_cache.num_pages:
            raise ValueError("the sequence is longer than the whole cache")
        self._num_arrivals += 1
        self._owners_changed |= sequence.owner is not None
        sequence.arrival = self._num_arrivals
        sequence.turn = 0
        sequence.expected_cached_tokens = self._num_matched_tokens(self._match_prefix(sequence))
        insort(self.waiting, sequence, key=_by_priority)

    def remove(self, sequence: SequenceT) -> None:
        self._owners_changed |= sequence.owner is not None
        if sequence in self.waiting:
            self.waiting.remove(sequence)
        elif sequence in self.running:
            self._free(sequence)

    def schedule(
        self, prefill_budget: float = math.inf, attention_crossover: float = math.inf
    ) -> SchedulerOutput[SequenceT]:
        """Choose the next step: a token for each decoding sequence, and then prefill chunks.

        The chunks must fit the compute budget `prefill_budget`. Since attention grows with the
        position, a token costs 1 + position / `attention_crossover` of it.
        """
        self._update_priorities()
        for sequence in self.running:  # Preemption may shorten this list from its end meanwhile.
            self._allocate_pages(sequence)
        decodes = {seq for seq in self.running if seq.num_uncomputed_tokens == 1 and not seq.paused}
        budget = SchedulingBudget(
            self.max_num_batched_tokens, prefill_budget, attention_crossover, decodes
        )
        step: SchedulerOutput[SequenceT] = SchedulerOutput()
        self._schedule_chunked_prefill(step, budget)
        num_tokens = dict.fromkeys(budget.decodes, 1) | budget.prefill_chunks
        step.scheduled = [(seq, num_tokens[seq]) for seq in self.running if seq in num_tokens]
        return step

    def reserve_draft_pages(self, sequence: SequenceT, num_draft_tokens: int) -> int:
        """Allocate pages for draft tokens without preemption, and return how many tokens fit."""
        cache = self.prefix_cache
        num_pages = cache.num_pages_for(len(sequence.token_ids) + num_draft_tokens)
        while len(sequence.page_table) < num_pages and cache.num_available_pages:
            sequence.page_table.append(cache.allocate())
        capacity = len(sequence.page_table) * cache.page_size
        return min(num_draft_tokens, capacity - len(sequence.token_ids))

    def schedule_ahead(
        self, inflight: SchedulerOutput[SequenceT]
    ) -> SchedulerOutput[SequenceT] | None:
        """Schedule the step after one that is still running, if it is a plain decode step.

        Return `None` if that step would need any prefill, admission or preemption.
        """
        self._update_priorities()
        if not self.running or (self.waiting and self._has_place_in_batch(self.waiting[0])):
            return None
        computed_after = {
            seq: seq.num_computed_tokens + num_tokens for seq, num_tokens in inflight.scheduled
        }
        if any(computed_after.get(seq) != len(seq.token_ids) for seq in self.running):
            return None
        cache = self.prefix_cache
        need_a_page = [
            seq
            for seq in self.running
            if len(seq.page_table) < cache.num_pages_for(len(seq.token_ids) + 1)
        ]
        if len(need_a_page) > cache.num_available_pages:
            return None
        for sequence in need_a_page:
            sequence.page_table.append(cache.allocate())
        return SchedulerOutput([(sequence, 1) for sequence in self.running])

    def advance(self, sequence: SequenceT, num_tokens: int) -> None:
        """Record that more tokens are computed, and add the pages they fill to the prefix cache."""
        page_size = self.prefix_cache.page_size
        first_page = sequence.num_computed_tokens // page_size
        sequence.num_computed_tokens += num_tokens
        sequence.logits_start = max(sequence.logits_start, sequence.num_computed_tokens)
        for index in range(first_page, sequence.num_computed_tokens // page_size):
            self._cache_page(sequence, index)

    def _update_priorities(self) -> None:
        """Order sequences round-robin over clients and their requests, so that none is starved."""
        if not self._owners_changed:
            return
        self._owners_changed = False
        sequences = sorted((*self.running, *self.waiting), key=_by_arrival)
        # The first pass interleaves the requests, and the second interleaves the clients.
        for get_group in (lambda owner: owner, attrgetter("client")):
            turns: Counter[Hashable] = Counter()
            for sequence in sequences:
                if sequence.owner:
                    group = get_group(sequence.owner)
                    sequence.turn = turns[group]
                    turns[group] += 1
            sequences.sort(key=_by_priority)
        self.running.sort(key=_by_priority)
        self.waiting.sort(key=_by_priority)

    # Chunked prefill

    def _schedule_chunked_prefill(
        self, step: SchedulerOutput[SequenceT], budget: SchedulingBudget[SequenceT]
    ) -> None:
        """Give the rest of the budget to prompts, and admit the waiting ones that get some."""
        started = [seq for seq in self.running if seq.num_uncomputed_tokens > 1 and not seq.paused]
        waiting = [seq for seq in self.waiting if not seq.paused]
        if not started and not waiting:
            return
        oldest = min(started + waiting[:1], key=_by_arrival)
        if oldest.page_table or self._try_admit(oldest, step, budget):
            budget.extend_chunk(oldest, OLDEST_PROMPT_FRACTION)
        # Prompts of similar length keep their order, so a prefix that they share is computed once.
        others = sorted((seq for seq in started + waiting if seq is not oldest), key=_by_priority)
        oldest_length = oldest.num_uncomputed_tokens
        short = [seq for seq in others if 2 * seq.num_uncomputed_tokens < oldest_length]
        long = [seq for seq in others if 2 * seq.num_uncomputed_tokens >= oldest_length]
        short.sort(key=lambda seq: (seq.turn, seq.num_uncomputed_tokens))
        self._schedule_chunks(step, budget, short)
        # Where steps are kept short for latency, a short prompt does not wait for a full chunk.
        if budget.prefill_chunks.keys() <= {oldest} or math.isinf(budget.prefill_budget):
            self._schedule_chunks(step, budget, [oldest, *long])

    def _schedule_chunks(
        self,
        step: SchedulerOutput[SequenceT],
        budget: SchedulingBudget[SequenceT],
        prompts: list[SequenceT],
    ) -> None:
        """Give each prompt in turn the longest chunk that the budget allows."""
        refused: SequenceT | None = None
        for prompt in prompts:
            is_out_of_compute = budget.prefill_budget <= 0 and len(budget.prefill_chunks) > 1
            if not budget.num_tokens_left or is_out_of_compute:
                return
            if refused and not prompt.page_table and _is_longer_and_later(prompt, refused):
                continue  # It is not worth trying where the other found no room.
            if prompt.page_table or self._try_admit(prompt, step, budget):
                budget.extend_chunk(prompt)
            else:
                refused = prompt

    # Admission and preemption

    def _has_place_in_batch(self, sequence: SequenceT) -> bool:
        """Return whether the batch has a free place, or one that this sequence may preempt."""
        return len(self.running) < self.max_num_seqs or sequence.is_before(self.running[-1])

    def _try_admit(
        self,
        sequence: SequenceT,
        step: SchedulerOutput[SequenceT],
        budget: SchedulingBudget[SequenceT],
    ) -> bool:
        """Start a waiting sequence if it fits, or if preempting later ones makes it fit."""
        if not self._has_place_in_batch(sequence):
            return False
        cache = self.prefix_cache
        match = self._match_prefix(sequence)
        num_pages = cache.num_pages_for(len(sequence.token_ids))

        def fits() -> bool:
            # A spare page for each running sequence keeps the new one from being preempted at once.
            needed = num_pages - sum(map(cache.in_use, match.pages)) + len(self.running)
            return needed <= cache.num_available_pages and len(self.running) < self.max_num_seqs

        if not fits():
            protected = [
                seq
                for seq in self.running
                if seq.is_before(sequence) or seq in budget.prefill_chunks
            ]
            if len(protected) == len(self.running):
                return False
            kept_pages = set(match.pages).union(*(seq.page_table for seq in protected))
            num_new_pages = num_pages - len(match.pages)
            if len(kept_pages) + num_new_pages + len(protected) > cache.num_pages:
                return False
            victims = [seq for seq in self.running if seq not in protected]
            while not fits():
                victim = victims.pop()
                budget.decodes.discard(victim)
                self._preempt(victim)
            match = self._match_prefix(sequence)  # A victim may have replaced its partial page.

        self.waiting.remove(sequence)
        insort(self.running, sequence, key=_by_priority)
        sequence.page_table = [cache.acquire(page) for page in match.pages]
        sequence.num_computed_tokens = self._num_matched_tokens(match)
        if match.num_partial_tokens:
            sequence.page_table.append(cache.allocate())
            step.page_copies.append((match.partial_page, sequence.page_table[-1]))
        self._allocate_pages(sequence)
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = sequence.num_computed_tokens
        return True

    def _allocate_pages(self, sequence: SequenceT) -> None:
        """Allocate pages for all of a sequence's tokens.

        If the KV cache is full, this preempts the last running sequence, which may be this one.
        """
        cache = self.prefix_cache
        while len(sequence.page_table) < cache.num_pages_for(len(sequence.token_ids)):
            if cache.num_available_pages:
                sequence.page_table.append(cache.allocate())
                continue
            victim = self.running[-1]
            self._preempt(victim)
            if victim is sequence:
                return

    def _preempt(self, sequence: SequenceT) -> None:
        """Make a sequence wait again. It will recompute whatever the prefix cache has lost."""
        sequence.expected_cached_tokens = sequence.num_computed_tokens
        self._free(sequence)
        insort(self.waiting, sequence, key=_by_priority)
        self.num_preemptions += 1

    def _free(self, sequence: SequenceT) -> None:
        """Take a sequence out of the batch, and release its pages to the prefix cache."""
        self.running.remove(sequence)
        last_page, num_partial = divmod(sequence.num_computed_tokens, self.prefix_cache.page_size)
        if num_partial:
            self._cache_page(sequence, last_page)
        for page in reversed(sequence.page_table):
            self.prefix_cache.release(page)
        sequence.page_table = []
        sequence.num_computed_tokens = 0

    # The prefix cache

    def _match_prefix(self, sequence: SequenceT) -> PrefixMatch:
        # A token whose logits are needed must be computed, even if it is cached.
        reusable = [] if sequence.skip_prefix_cache else sequence.token_ids[: sequence.logits_start]
        return self.prefix_cache.match_prefix(sequence.cache_salt, reusable, sequence.delimiters)

    def _num_matched_tokens(self, match: PrefixMatch) -> int:
        return len(match.pages) * self.prefix_cache.page_size + match.num_partial_tokens

    def _cache_page(self, sequence: SequenceT, index: int) -> None:
        """Insert the computed part of the page at this index into the prefix cache."""
        cache = self.prefix_cache
        start = index * cache.page_size
        stop = min(start + cache.page_size, sequence.num_computed_tokens)
        token_ids = sequence.token_ids[start:stop]
        if len(token_ids) < cache.page_size and not sequence.at_message_end:
            token_ids = token_ids[: count_whole_message_tokens(token_ids, sequence.delimiters)]
        if token_ids and not sequence.skip_prefix_cache:
            pages = sequence.page_table
            parent = pages[index - 1] if index else sequence.cache_salt
            pages[index] = cache.insert(pages[index], parent, token_ids, sequence.delimiters)


def _is_longer_and_later(sequence: Sequence, other: Sequence) -> bool:
    return len(sequence.token_ids) >= len(other.token_ids) and other.is_before(sequence)
