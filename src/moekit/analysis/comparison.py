"""Where two models, or two formats of one, route the same tokens differently."""

from collections import Counter
from typing import Any

import numpy as np

from moekit.analysis.statistics import estimates, picks_of, share_counts
from moekit.analysis.traces import Setting, Window
from moekit.errors import MoekitError
from moekit.evaluation.intervals import Rate

LISTED_TOKENS, FEWEST_USES = 20, 5


class Comparison:
    def __init__(self, setting: Setting, other: Setting) -> None:
        if (setting.layers, setting.experts) != (other.layers, other.experts):
            raise MoekitError(
                "The two models have different layers or experts. Compare like with like."
            )
        self._setting, self._other = setting, other
        self._agreement = [Rate() for _ in setting.domains]
        shape = len(setting.domains), 3, len(setting.layers), setting.experts
        self._shifts, self._tokens = np.zeros(shape), np.zeros(len(setting.domains))
        self._uses: Counter[int] = Counter()
        self._changes: Counter[int] = Counter()

    def add(self, ours: Window | None, theirs: Window | None) -> None:
        if ours is None or theirs is None or not np.array_equal(ours.tokens, theirs.tokens):
            raise MoekitError(
                "The two sides have different tokens. "
                "Use the same files, window, --max-tokens and tokenizer for both."
            )
        experts, length = self._setting.experts, len(ours.tokens)
        same = ours.ids[..., 0] == theirs.ids[..., 0]
        shared = np.take_along_axis(picks_of(theirs.ids, experts), ours.ids, 2).mean(2)
        self._agreement[ours.domain].add(ours.document, np.sum([same, shared], 1), length)
        ours_counts, theirs_counts = (share_counts(side.ids, experts) for side in (ours, theirs))
        self._shifts[ours.domain] += ours_counts - theirs_counts
        self._tokens[ours.domain] += length
        self._uses.update(ours.tokens.tolist())
        self._changes.update(ours.tokens.repeat((~same).sum(1)).tolist())

    def numbers(self) -> dict[str, Any]:
        layers, pieces = len(self._setting.layers), self._setting.pieces
        rates = {
            t: n / self._uses[t] / layers
            for t, n in self._changes.items()
            if self._uses[t] >= FEWEST_USES
        }
        return {
            "with": self._other.identity,
            "domains": [
                {
                    "name": name,
                    "agreement": estimates(rate, ["first", "any"]),
                    "largest_share_difference": np.abs(shifts).max((0, 2)) / tokens,
                }
                for name, rate, shifts, tokens in zip(
                    self._setting.domains, self._agreement, self._shifts, self._tokens, strict=True
                )
            ],
            "tokens_that_differ": [
                {"token": pieces[token].decode(errors="backslashreplace"), "rate": rates[token]}
                for token in sorted(rates, key=lambda token: -rates[token])[:LISTED_TOKENS]
            ],
        }
