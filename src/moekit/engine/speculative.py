"""Speculative decoding with an n-gram proposer, which is also known as prompt lookup decoding.

Draft tokens are copied from earlier in the sequence, so that one step can verify several. The
engine accepts one only if it is the very token that is sampled, so drafts never change the output.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from heapq import merge
from itertools import islice
from typing import NamedTuple

MAX_DRAFT_LENGTH = 31
MAX_NGRAM_LENGTH = 24

MIN_ACCEPTANCE_PROB = 0.1
"""A draft token that is less likely than this is never tried."""

MATCH_LENGTH_BUCKETS = (1, 2, 3, 4, 6, 10, 20)
PRIOR_ACCEPTANCE_RATES = (0.15, 0.3, 0.45, 0.6, 0.72, 0.85, 0.93)
"""The prior probability that a match of at least each length continues for another token."""

PRIOR_WEIGHT = 4
"""The prior counts as this many observations."""

DECAY = 0.98
"""Each observation multiplies the weight of its bucket's earlier ones by this."""


class DraftToken(NamedTuple):
    """A proposed token, and the probability that it and all those before it are accepted."""

    token_id: int
    acceptance_prob: float


class NgramProposer:
    """Proposes the tokens that followed the latest occurrence of a sequence's longest suffix.

    Each new token shows whether the proposal for it was right, whether or not it was in a draft, so
    acceptance rates are measured for free. Tokens are stored as characters, to use `str.rfind`.
    """

    def __init__(self) -> None:
        self._text = ""
        self._match_end = 0  # The position after the matched n-gram, where the draft begins.
        self._match_length = 0
        self._hits = [PRIOR_WEIGHT * rate for rate in PRIOR_ACCEPTANCE_RATES]
        self._trials = [float(PRIOR_WEIGHT)] * len(PRIOR_ACCEPTANCE_RATES)

    def propose(self, token_ids: Sequence[int]) -> Iterator[DraftToken]:
        """Yield draft tokens for a sequence, which must extend the one in the previous call."""
        self._update(token_ids)
        if not self._match_length:
            return
        acceptance_prob = 1.0
        period = len(self._text) - self._match_end  # A draft that reaches the end repeats itself.
        for offset in range(MAX_DRAFT_LENGTH):
            bucket = _get_bucket(self._match_length + offset)
            acceptance_prob *= self._hits[bucket] / self._trials[bucket]
            yield DraftToken(ord(self._text[self._match_end + offset % period]), acceptance_prob)

    def _update(self, token_ids: Sequence[int]) -> None:
        """Extend the match over the new tokens, and record whether it predicted each."""
        if not self._text:
            self._text = "".join(map(chr, token_ids))
            self._find_longest_match()
        for token_id in token_ids[len(self._text) :]:
            self._text += chr(token_id)
            is_hit = self._match_length > 0 and self._text[self._match_end] == chr(token_id)
            if self._match_length:
                bucket = _get_bucket(self._match_length)
                self._hits[bucket] = DECAY * self._hits[bucket] + is_hit
                self._trials[bucket] = DECAY * self._trials[bucket] + 1
            if is_hit:
                self._match_end += 1
                self._match_length += 1
            else:
                self._find_longest_match()

    def _find_longest_match(self) -> None:
        self._match_end = len(self._text) - 1
        self._match_length = 0
        for length in range(1, MAX_NGRAM_LENGTH + 1):
            start = self._text.rfind(self._text[-length:], 0, self._match_end)
            if start < 0:
                break
            self._match_end = start + length
            self._match_length = length


def _get_bucket(match_length: int) -> int:
    return bisect_right(MATCH_LENGTH_BUCKETS, match_length) - 1


def select_drafts(
    proposals: Sequence[Iterator[DraftToken]],
    step_cost: Callable[[int], float],
    max_draft_tokens: int,
) -> list[list[int]]:
    """Return a draft for each request, so as to maximise the expected tokens per unit of cost.

    `step_cost` gives the cost of a step with so many tokens. The first extra tokens activate the
    most new experts, so a long draft may pay where a short one does not.
    """

    def tagged(request_index: int) -> Iterator[tuple[int, DraftToken]]:
        return ((request_index, token) for token in proposals[request_index])

    def descending_prob(candidate: tuple[int, DraftToken]) -> float:
        _, token = candidate
        return -token.acceptance_prob

    num_requests = len(proposals)
    candidates = merge(*map(tagged, range(num_requests)), key=descending_prob)
    considered = []
    expected_tokens = float(num_requests)
    best_rate = num_requests / step_cost(num_requests)
    num_selected = 0
    for request_index, token in islice(candidates, max_draft_tokens):
        if token.acceptance_prob < MIN_ACCEPTANCE_PROB:
            break
        considered.append((request_index, token.token_id))
        expected_tokens += token.acceptance_prob
        rate = expected_tokens / step_cost(num_requests + len(considered))
        if rate > best_rate:
            best_rate = rate
            num_selected = len(considered)
    drafts: list[list[int]] = [[] for _ in proposals]
    for request_index, token_id in considered[:num_selected]:
        drafts[request_index].append(token_id)
    return drafts
