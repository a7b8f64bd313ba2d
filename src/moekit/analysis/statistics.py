"""The numbers of a routing report, gathered a window at a time in bounded memory."""

from collections import Counter
from math import comb
from typing import Any

import numpy as np

from moekit.analysis.traces import TraceMetadata, TraceWindow
from moekit.errors import MoekitError
from moekit.evaluation.intervals import RateEstimator

DEVICES = (2, 4, 8, 16)
TYPICAL_TOKENS = 8
DEAD = 0.01
"""Of an even share. An expert with less is dead."""


def random_repeat_rates(experts: int, chosen: int) -> dict[str, float]:
    return {"first": 1 / experts, "any": 1 - comb(experts - chosen, chosen) / comb(experts, chosen)}


def counts_of(ids: np.ndarray, experts: int) -> np.ndarray:
    """`[layers, experts]` for `[tokens, layers, choices]`."""
    layers = ids.shape[1]
    flat = (ids + experts * np.arange(layers)[:, None]).ravel()
    return np.bincount(flat, minlength=layers * experts).reshape(layers, experts)


def count_by_choice_rank(ids: np.ndarray, experts: int) -> np.ndarray:
    """For first, second and any choice. Over the number of tokens, they are the shares."""
    ranks = [counts_of(ids[..., rank : rank + 1], experts) for rank in range(2)]
    return np.stack([*ranks, counts_of(ids, experts) / ids.shape[2]])


def to_expert_mask(ids: np.ndarray, experts: int) -> np.ndarray:
    """`[tokens, layers, experts]`: whether each was chosen."""
    picks = np.zeros((*ids.shape[:2], experts), bool)
    np.put_along_axis(picks, ids, True, 2)
    return picks


def entropy(counts: np.ndarray) -> np.ndarray:
    """In bits, along the last axis."""
    shares = counts / counts.sum(-1, keepdims=True)
    return np.asarray(-(shares * np.log2(shares.clip(1e-300))).sum(-1))


def explained_entropy(counts: np.ndarray) -> float:
    """The share of the first choice's entropy that knowing a token's group removes.

    `counts` is `[groups, experts]`. Each token is predicted from the others of its group, since a
    token that occurs once would otherwise seem to explain itself.
    """
    overall = counts.sum(0) / counts.sum()
    groups, experts = counts.nonzero()
    seen = counts[groups, experts]
    chances = (seen - 1 + overall[experts]) / counts.sum(1)[groups]
    bits, before = -(seen * np.log2(chances)).sum() / seen.sum(), entropy(overall)
    return max(1 - bits / before, 0.0) if before > 0 else 0.0


def busiest_device(counts: np.ndarray, devices: int) -> np.ndarray:
    """Its load over the mean, with consecutive experts on each."""
    experts = counts.shape[-1]
    loads = counts @ np.eye(devices)[np.arange(experts) * devices // experts]
    return np.asarray(loads.max(-1) / loads.mean(-1))


def summarize_rate(rate: RateEstimator, names: list[str]) -> dict[str, Any]:
    """Each named part of a rate, and half of its interval as `NAME_interval`."""
    values, intervals = rate.estimate()
    pairs = zip(names, values, intervals, strict=True)
    return {
        key: v
        for name, *both in pairs
        for key, v in zip((name, f"{name}_interval"), both, strict=True)
    }


class RoutingStatistics:
    def __init__(self, setting: TraceMetadata) -> None:
        self._setting, (layers, experts) = setting, (len(setting.layers), setting.experts)
        self._shares = [RateEstimator() for _ in setting.domains]
        self._repeats = [RateEstimator() for _ in setting.domains]
        self._by_domain = np.zeros((len(setting.domains), layers, experts), np.int64)
        self._load = np.zeros((layers, experts), np.int64)
        self._pairs = np.zeros((layers, experts, experts), np.int64)  # the better one first
        self._gates = np.zeros((layers, experts))
        self._devices = {n: np.zeros(layers) for n in DEVICES if n <= experts}
        self._by_token: dict[int, np.ndarray] = {}  # of first choices
        self.tokens = 0

    def add(self, window: TraceWindow) -> None:
        ids, experts, length = window.ids, self._setting.experts, len(window.tokens)
        picks, first = to_expert_mask(ids, experts), ids[..., 0]
        counts, every = count_by_choice_rank(ids, experts), counts_of(ids, experts)
        self._shares[window.domain].add(window.document, counts, length)
        repeats = first[1:] == first[:-1], np.take_along_axis(picks[:-1], ids[1:], 2).any(2)
        self._repeats[window.domain].add(window.document, np.sum(repeats, 1), length - 1)

        self._by_domain[window.domain] += counts[0].astype(np.int64)
        places = ids + experts * np.arange(ids.shape[1])[:, None]
        # Counted, since a product would wake BLAS's threads to spin against the engine's.
        for rank in range(ids.shape[2]):
            pairs = (places[..., rank, None] * experts + ids[..., rank + 1 :]).ravel()
            np.add.at(self._pairs.reshape(-1), pairs, 1)
        self._load += every
        self._gates += np.bincount(places.ravel(), window.gates.ravel(), every.size).reshape(
            every.shape
        )
        for devices, total in self._devices.items():
            total += busiest_device(every, devices) * length
        layers = np.arange(ids.shape[1])
        for token, chosen in zip(window.tokens.tolist(), first, strict=True):
            if token not in self._by_token:
                self._by_token[token] = np.zeros(every.shape, np.uint32)
            self._by_token[token][layers, chosen] += 1
        self.tokens += length

    def summarize(self) -> dict[str, Any]:
        """Arrays are `[layers, ...]`."""
        s, load = self._setting, self._load
        together = self._pairs + self._pairs.mT + load[..., None] * np.eye(s.experts)
        shares, tokens = load / load.sum(1, keepdims=True), list(self._by_token)
        by_token = (
            np.stack([c[layer] for c in self._by_token.values()]) for layer in range(len(load))
        )
        about_tokens = [
            (explained_entropy(counts), self._typical(tokens, counts)) for counts in by_token
        ]
        return {
            "tokens": self.tokens,
            "uniform_share": 1 / s.experts,
            "random_repeats": random_repeat_rates(s.experts, s.chosen),
            "domains": [self._domain(index) for index in range(len(s.domains))],
            "load": shares,
            "mean_gate": self._gates / self.tokens,
            "entropy": entropy(load),
            "dead_experts": [np.flatnonzero(each < DEAD / s.experts) for each in shares],
            "coactivation": together / load.clip(1)[..., None],
            "explained_by_token": [share for share, _ in about_tokens],
            "explained_by_domain": [
                explained_entropy(counts) for counts in self._by_domain.swapaxes(0, 1)
            ],
            "typical_tokens": [typical for _, typical in about_tokens],
            "device_imbalance": {str(n): total / self.tokens for n, total in self._devices.items()},
        }

    def _domain(self, index: int) -> dict[str, Any]:
        unit, clusters = self._shares[index].select_clusters()
        return {
            "name": self._setting.domains[index],
            "tokens": int(self._by_domain[index, 0].sum()),
            "intervals_over": f"{clusters.num_clusters:,} {unit}",
            "shares": summarize_rate(self._shares[index], ["first", "second", "any"]),
            "repeats": summarize_rate(self._repeats[index], ["first", "any"]),
        }

    def _typical(self, tokens: list[int], counts: np.ndarray) -> list[list[str]]:
        """For each expert, the tokens that take it first both often and faithfully."""
        merits = (counts / counts.sum(1, keepdims=True)) ** 2 * np.log(counts.clip(1))
        best = np.argsort(-merits, 0, kind="stable")[:TYPICAL_TOKENS].T
        return [
            [
                self._setting.pieces[tokens[row]].decode(errors="backslashreplace")
                for row in rows
                if merits[row, expert]
            ]
            for expert, rows in enumerate(best)
        ]


# Where two models, or two formats of one, route the same tokens differently.

LISTED_TOKENS, FEWEST_USES = 20, 5


class RoutingComparison:
    def __init__(self, setting: TraceMetadata, other: TraceMetadata) -> None:
        if (setting.layers, setting.experts) != (other.layers, other.experts):
            raise MoekitError(
                "The two models have different layers or experts. Compare like with like."
            )
        self._setting, self._other = setting, other
        self._agreement = [RateEstimator() for _ in setting.domains]
        shape = len(setting.domains), 3, len(setting.layers), setting.experts
        self._shifts, self._tokens = np.zeros(shape), np.zeros(len(setting.domains))
        self._uses: Counter[int] = Counter()
        self._changes: Counter[int] = Counter()

    def add(self, ours: TraceWindow | None, theirs: TraceWindow | None) -> None:
        if ours is None or theirs is None or not np.array_equal(ours.tokens, theirs.tokens):
            raise MoekitError(
                "The two sides have different tokens. "
                "Use the same files, window, --max-tokens and tokenizer for both."
            )
        experts, length = self._setting.experts, len(ours.tokens)
        same = ours.ids[..., 0] == theirs.ids[..., 0]
        shared = np.take_along_axis(to_expert_mask(theirs.ids, experts), ours.ids, 2).mean(2)
        self._agreement[ours.domain].add(ours.document, np.sum([same, shared], 1), length)
        ours_counts, theirs_counts = (
            count_by_choice_rank(side.ids, experts) for side in (ours, theirs)
        )
        self._shifts[ours.domain] += ours_counts - theirs_counts
        self._tokens[ours.domain] += length
        self._uses.update(ours.tokens.tolist())
        self._changes.update(ours.tokens.repeat((~same).sum(1)).tolist())

    def summarize(self) -> dict[str, Any]:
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
                    "agreement": summarize_rate(rate, ["first", "any"]),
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
