"""The numbers of a routing report, gathered a window at a time in bounded memory."""

from math import comb
from typing import Any

import numpy as np

from moekit.analysis.traces import Setting, Window
from moekit.evaluation.intervals import Rate

DEVICES = (2, 4, 8, 16)
TYPICAL_TOKENS = 8
DEAD = 0.01
"""Of an even share. An expert with less is dead."""


def random_repeats(experts: int, chosen: int) -> dict[str, float]:
    return {"first": 1 / experts, "any": 1 - comb(experts - chosen, chosen) / comb(experts, chosen)}


def counts_of(ids: np.ndarray, experts: int) -> np.ndarray:
    """`[layers, experts]` for `[tokens, layers, choices]`."""
    layers = ids.shape[1]
    flat = (ids + experts * np.arange(layers)[:, None]).ravel()
    return np.bincount(flat, minlength=layers * experts).reshape(layers, experts)


def share_counts(ids: np.ndarray, experts: int) -> np.ndarray:
    """For first, second and any choice. Over the number of tokens, they are the shares."""
    ranks = [counts_of(ids[..., rank : rank + 1], experts) for rank in range(2)]
    return np.stack([*ranks, counts_of(ids, experts) / ids.shape[2]])


def picks_of(ids: np.ndarray, experts: int) -> np.ndarray:
    """`[tokens, layers, experts]`: whether each was chosen."""
    picks = np.zeros((*ids.shape[:2], experts), bool)
    np.put_along_axis(picks, ids, True, 2)
    return picks


def entropy(counts: np.ndarray) -> np.ndarray:
    """In bits, along the last axis."""
    shares = counts / counts.sum(-1, keepdims=True)
    return np.asarray(-(shares * np.log2(shares.clip(1e-300))).sum(-1))


def explained(counts: np.ndarray) -> float:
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


def estimates(rate: Rate, names: list[str]) -> dict[str, Any]:
    """Each named part of a rate, and half of its interval as `NAME_interval`."""
    values, intervals = rate.estimate()
    pairs = zip(names, values, intervals, strict=True)
    return {
        key: v
        for name, *both in pairs
        for key, v in zip((name, f"{name}_interval"), both, strict=True)
    }


class Statistics:
    def __init__(self, setting: Setting) -> None:
        self._setting, (layers, experts) = setting, (len(setting.layers), setting.experts)
        self._shares = [Rate() for _ in setting.domains]
        self._repeats = [Rate() for _ in setting.domains]
        self._by_domain = np.zeros((len(setting.domains), layers, experts), np.int64)
        self._load = np.zeros((layers, experts), np.int64)
        self._pairs = np.zeros((layers, experts, experts), np.int64)  # the better one first
        self._gates = np.zeros((layers, experts))
        self._devices = {n: np.zeros(layers) for n in DEVICES if n <= experts}
        self._by_token: dict[int, np.ndarray] = {}  # of first choices
        self.tokens = 0

    def add(self, window: Window) -> None:
        ids, experts, length = window.ids, self._setting.experts, len(window.tokens)
        picks, first = picks_of(ids, experts), ids[..., 0]
        counts, every = share_counts(ids, experts), counts_of(ids, experts)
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

    def numbers(self) -> dict[str, Any]:
        """Arrays are `[layers, ...]`."""
        s, load = self._setting, self._load
        together = self._pairs + self._pairs.mT + load[..., None] * np.eye(s.experts)
        shares, tokens = load / load.sum(1, keepdims=True), list(self._by_token)
        by_token = (
            np.stack([c[layer] for c in self._by_token.values()]) for layer in range(len(load))
        )
        about_tokens = [(explained(counts), self._typical(tokens, counts)) for counts in by_token]
        return {
            "tokens": self.tokens,
            "uniform_share": 1 / s.experts,
            "random_repeats": random_repeats(s.experts, s.chosen),
            "domains": [self._domain(index) for index in range(len(s.domains))],
            "load": shares,
            "mean_gate": self._gates / self.tokens,
            "entropy": entropy(load),
            "dead_experts": [np.flatnonzero(each < DEAD / s.experts) for each in shares],
            "coactivation": together / load.clip(1)[..., None],
            "explained_by_token": [share for share, _ in about_tokens],
            "explained_by_domain": [explained(counts) for counts in self._by_domain.swapaxes(0, 1)],
            "typical_tokens": [typical for _, typical in about_tokens],
            "device_imbalance": {str(n): total / self.tokens for n, total in self._devices.items()},
        }

    def _domain(self, index: int) -> dict[str, Any]:
        unit, clusters = self._shares[index].clusters()
        return {
            "name": self._setting.domains[index],
            "tokens": int(self._by_domain[index, 0].sum()),
            "intervals_over": f"{clusters.count:,} {unit}",
            "shares": estimates(self._shares[index], ["first", "second", "any"]),
            "repeats": estimates(self._repeats[index], ["first", "any"]),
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
