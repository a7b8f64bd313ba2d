"""Guessing the next tokens from the context, so that one step can check several.

A guess is kept only if it is the very token that is sampled, so it never changes an answer.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from heapq import merge
from itertools import islice
from typing import NamedTuple

LONGEST_DRAFT = 31
LONGEST_SEARCH = 24

MATCH_LENGTHS = (1, 2, 3, 4, 6, 10, 20)
PRIOR_ODDS = (0.15, 0.3, 0.45, 0.6, 0.72, 0.85, 0.93)
"""That a match of at least that length goes on for another token, until a request shows its own."""

PRIOR_WEIGHT, MEMORY = 4, 0.98


class DraftToken(NamedTuple):
    token_id: int
    acceptance_prob: float  # that it and all guesses before it are right


class NgramProposer:
    """Follows the latest earlier place where a sequence's longest ending occurs.

    Every token shows whether the guess for it was right, drafted or not, so the odds are measured
    for free. Tokens are held as characters, for `str.rfind`.
    """

    def __init__(self) -> None:
        self._text, self._source, self._matched = "", 0, 0
        self._hits = [PRIOR_WEIGHT * odds for odds in PRIOR_ODDS]
        self._tries = [float(PRIOR_WEIGHT)] * len(PRIOR_ODDS)

    def propose(self, tokens: Sequence[int]) -> Iterator[DraftToken]:
        self._follow(tokens)
        chance, period = 1.0, len(self._text) - self._source
        for ahead in range(LONGEST_DRAFT if self._matched else 0):
            kind = _kind(self._matched + ahead)
            chance *= self._hits[kind] / self._tries[kind]
            yield DraftToken(ord(self._text[self._source + ahead % period]), chance)

    def _follow(self, tokens: Sequence[int]) -> None:
        if not self._text:
            self._text = "".join(map(chr, tokens))
            self._search()
        for token in tokens[len(self._text) :]:
            self._text += chr(token)
            hit = self._matched > 0 and self._text[self._source] == chr(token)
            if self._matched:
                kind = _kind(self._matched)
                self._hits[kind] = MEMORY * self._hits[kind] + hit
                self._tries[kind] = MEMORY * self._tries[kind] + 1
            if hit:
                self._source, self._matched = self._source + 1, self._matched + 1
            else:
                self._search()

    def _search(self) -> None:
        self._source, self._matched = len(self._text) - 1, 0
        for length in range(1, LONGEST_SEARCH + 1):
            if (found := self._text.rfind(self._text[-length:], 0, self._source)) < 0:
                break
            self._source, self._matched = found + length, length


def _kind(matched: int) -> int:
    return bisect_right(MATCH_LENGTHS, matched) - 1


def select_drafts(
    guesses: Sequence[Iterator[DraftToken]], cost: Callable[[int], float], room: int
) -> list[list[int]]:
    """The drafts that give the most tokens for the `cost` of a step with so many rows.

    The first extra rows wake the most experts, so a long draft may pay where a short one does not.
    """

    def ranked(owner: int) -> Iterator[tuple[float, int, int]]:
        return ((guess.acceptance_prob, owner, guess.token_id) for guess in guesses[owner])

    rows = len(guesses)
    likeliest = merge(*map(ranked, range(rows)), key=lambda entry: -entry[0])
    tried, expected, best_rate, best = [], float(rows), rows / cost(rows), 0
    for chance, owner, token in islice(likeliest, room):
        if chance < 0.1:
            break
        tried.append((owner, token))
        expected += chance
        if (rate := expected / cost(rows + len(tried))) > best_rate:
            best_rate, best = rate, len(tried)
    drafts: list[list[int]] = [[] for _ in guesses]
    for owner, token in tried[:best]:
        drafts[owner].append(token)
    return drafts
