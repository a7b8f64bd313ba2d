"""Routing statistics of one trace or between two, accumulated by window in bounded memory.

Throughout, `ids` is `[tokens, layers, top_k]` with the best expert first. An expert's share is
the fraction of choices that go to it.
"""

from collections import Counter
from math import comb
from typing import Any

import numpy as np

from moekit.analysis.traces import TraceMetadata, TraceWindow
from moekit.errors import MoekitError
from moekit.evaluation.intervals import RateEstimator

DEVICE_COUNTS = (2, 4, 8, 16)
NUM_TYPICAL_TOKENS = 8
DEAD_EXPERT_THRESHOLD = 0.01
"""An expert is dead if it gets less than this fraction of a uniform share."""

NUM_DIFFERING_TOKENS = 20
MIN_OCCURRENCES = 5
"""A comparison lists only tokens that occur at least this often."""

CHOICE_RANKS = ["first", "second", "any"]


def random_repeat_rates(num_experts: int, top_k: int) -> dict[str, float]:
    """Return how often consecutive tokens repeat the first expert, or any, under random routing."""
    disjoint = comb(num_experts - top_k, top_k) / comb(num_experts, top_k)
    return {"first": 1 / num_experts, "any": 1 - disjoint}


def count_experts(ids: np.ndarray, num_experts: int) -> np.ndarray:
    """Return how often each expert is chosen, as `[layers, experts]`."""
    num_layers = ids.shape[1]
    flat = (ids + num_experts * np.arange(num_layers)[:, None]).ravel()
    return np.bincount(flat, minlength=num_layers * num_experts).reshape(num_layers, num_experts)


def count_by_choice_rank(ids: np.ndarray, num_experts: int) -> np.ndarray:
    """Return counts for each of `CHOICE_RANKS`, as `[3, layers, experts]`.

    The counts for any choice are divided by top-k, so each count over the tokens is a share.
    """
    first = count_experts(ids[..., 0:1], num_experts)
    second = count_experts(ids[..., 1:2], num_experts)
    return np.stack([first, second, count_experts(ids, num_experts) / ids.shape[2]])


def to_expert_mask(ids: np.ndarray, num_experts: int) -> np.ndarray:
    """Return whether each expert is chosen, as `[tokens, layers, experts]`."""
    mask = np.zeros((*ids.shape[:2], num_experts), bool)
    np.put_along_axis(mask, ids, True, 2)
    return mask


def entropy(counts: np.ndarray) -> np.ndarray:
    """Return the entropy in bits along the last axis."""
    probabilities = counts / counts.sum(-1, keepdims=True)
    return np.asarray(-(probabilities * np.log2(probabilities.clip(1e-300))).sum(-1))


def explained_entropy(counts: np.ndarray) -> float:
    """Return the fraction of the first choice's entropy that knowing a token's group removes.

    `counts` is `[groups, experts]`. The estimate is leave-one-out: each token is predicted from the
    others of its group, since a token that occurs once would otherwise seem to explain itself.
    """
    prior = counts.sum(0) / counts.sum()
    groups, experts = counts.nonzero()
    observed = counts[groups, experts]
    probabilities = (observed - 1 + prior[experts]) / counts.sum(1)[groups]
    conditional_entropy = -(observed * np.log2(probabilities)).sum() / observed.sum()
    prior_entropy = entropy(prior)
    return max(1 - conditional_entropy / prior_entropy, 0.0) if prior_entropy > 0 else 0.0


def device_imbalance(counts: np.ndarray, num_devices: int) -> np.ndarray:
    """Return the busiest device's load over the mean, with consecutive experts on each device."""
    num_experts = counts.shape[-1]
    loads = counts @ np.eye(num_devices)[np.arange(num_experts) * num_devices // num_experts]
    return np.asarray(loads.max(-1) / loads.mean(-1))


def summarize_rate(estimator: RateEstimator, names: list[str]) -> dict[str, Any]:
    """Return each row of a rate as `NAME`, and its interval's half-width as `NAME_interval`."""
    rates, intervals = estimator.estimate()
    summary = {}
    for name, rate, interval in zip(names, rates, intervals, strict=True):
        summary[name] = rate
        summary[f"{name}_interval"] = interval
    return summary


def _token_text(metadata: TraceMetadata, token: int) -> str:
    return metadata.pieces[token].decode(errors="backslashreplace")


class RoutingStatistics:
    """Accumulates expert load, repeats, co-activation and specialisation over a trace."""

    def __init__(self, metadata: TraceMetadata) -> None:
        self._metadata = metadata
        num_layers = len(metadata.layers)
        num_experts = metadata.experts
        self._num_tokens = 0
        self._shares = [RateEstimator() for _ in metadata.domains]
        self._repeats = [RateEstimator() for _ in metadata.domains]
        self._load = np.zeros((num_layers, num_experts), np.int64)
        self._gate_sums = np.zeros((num_layers, num_experts))
        # Each pair of a token's experts is counted once, with the better expert as the row.
        self._pair_counts = np.zeros((num_layers, num_experts, num_experts), np.int64)
        self._imbalance_sums = {n: np.zeros(num_layers) for n in DEVICE_COUNTS if n <= num_experts}
        # These two count first choices only.
        self._counts_by_domain = np.zeros((len(metadata.domains), *self._load.shape), np.int64)
        self._counts_by_token: dict[int, np.ndarray] = {}

    def add(self, window: TraceWindow) -> None:
        ids = window.ids
        num_tokens, num_layers, top_k = ids.shape
        num_experts = self._metadata.experts
        layers = np.arange(num_layers)
        first_choices = ids[..., 0]
        self._num_tokens += num_tokens

        counts = count_by_choice_rank(ids, num_experts)
        self._shares[window.domain].add(window.document, counts, num_tokens)
        self._counts_by_domain[window.domain] += counts[0].astype(np.int64)

        same_first = first_choices[1:] == first_choices[:-1]
        previous = to_expert_mask(ids, num_experts)[:-1]
        any_in_common = np.take_along_axis(previous, ids[1:], 2).any(2)
        repeats = np.sum([same_first, any_in_common], 1)
        self._repeats[window.domain].add(window.document, repeats, num_tokens - 1)

        flat_ids = ids + num_experts * layers[:, None]  # These index a flat [layers, experts].
        # A matmul of the masks would wake BLAS's threads, which would spin against the engine's.
        for choice in range(top_k):
            pairs = (flat_ids[..., choice, None] * num_experts + ids[..., choice + 1 :]).ravel()
            np.add.at(self._pair_counts.reshape(-1), pairs, 1)

        load = count_experts(ids, num_experts)
        self._load += load
        gate_sums = np.bincount(flat_ids.ravel(), window.gates.ravel(), load.size)
        self._gate_sums += gate_sums.reshape(load.shape)
        for num_devices, total in self._imbalance_sums.items():
            total += device_imbalance(load, num_devices) * num_tokens

        for token, experts in zip(window.tokens.tolist(), first_choices, strict=True):
            if token not in self._counts_by_token:
                self._counts_by_token[token] = np.zeros(load.shape, np.uint32)
            self._counts_by_token[token][layers, experts] += 1

    def summarize(self) -> dict[str, Any]:
        """Return the report's statistics. The first axis of each array is the layer."""
        num_experts = self._metadata.experts
        load = self._load
        shares = load / load.sum(1, keepdims=True)
        pairs = self._pair_counts + self._pair_counts.mT + load[..., None] * np.eye(num_experts)
        tokens = list(self._counts_by_token)
        explained_by_token = []
        typical_tokens = []
        for layer in range(len(load)):
            counts = np.stack([by_layer[layer] for by_layer in self._counts_by_token.values()])
            explained_by_token.append(explained_entropy(counts))
            typical_tokens.append(self._find_typical_tokens(tokens, counts))
        dead_share = DEAD_EXPERT_THRESHOLD / num_experts
        return {
            "tokens": self._num_tokens,
            "uniform_share": 1 / num_experts,
            "random_repeats": random_repeat_rates(num_experts, self._metadata.chosen),
            "domains": [self._summarize_domain(i) for i in range(len(self._metadata.domains))],
            "load": shares,
            "mean_gate": self._gate_sums / self._num_tokens,
            "entropy": entropy(load),
            "dead_experts": [np.flatnonzero(row < dead_share) for row in shares],
            "coactivation": pairs / load.clip(1)[..., None],
            "explained_by_token": explained_by_token,
            "explained_by_domain": [
                explained_entropy(counts) for counts in self._counts_by_domain.swapaxes(0, 1)
            ],
            "typical_tokens": typical_tokens,
            "device_imbalance": {
                str(num_devices): total / self._num_tokens
                for num_devices, total in self._imbalance_sums.items()
            },
        }

    def _summarize_domain(self, index: int) -> dict[str, Any]:
        unit, clusters = self._shares[index].select_clusters()
        return {
            "name": self._metadata.domains[index],
            "tokens": int(self._counts_by_domain[index, 0].sum()),
            "intervals_over": f"{clusters.num_clusters:,} {unit}",
            "shares": summarize_rate(self._shares[index], CHOICE_RANKS),
            "repeats": summarize_rate(self._repeats[index], ["first", "any"]),
        }

    def _find_typical_tokens(self, tokens: list[int], counts: np.ndarray) -> list[list[str]]:
        """Return for each expert the tokens that choose it first both often and consistently."""
        scores = (counts / counts.sum(1, keepdims=True)) ** 2 * np.log(counts.clip(1))
        best = np.argsort(-scores, 0, kind="stable")[:NUM_TYPICAL_TOKENS].T
        return [
            [_token_text(self._metadata, tokens[row]) for row in rows if scores[row, expert]]
            for expert, rows in enumerate(best)
        ]


class RoutingComparison:
    """Accumulates where two models, or two weight formats, route the same tokens differently."""

    def __init__(self, metadata: TraceMetadata, other: TraceMetadata) -> None:
        if (metadata.layers, metadata.experts) != (other.layers, other.experts):
            raise MoekitError(
                "The two models have different layers or experts. Compare models of the same shape."
            )
        self._metadata = metadata
        self._other = other
        num_domains = len(metadata.domains)
        self._agreement = [RateEstimator() for _ in metadata.domains]
        shape = num_domains, len(CHOICE_RANKS), len(metadata.layers), metadata.experts
        self._count_differences = np.zeros(shape)
        self._num_tokens = np.zeros(num_domains)
        self._occurrences: Counter[int] = Counter()
        self._disagreements: Counter[int] = Counter()  # First choices that differ, by token id.

    def add(self, window: TraceWindow | None, other: TraceWindow | None) -> None:
        """Add a window from each trace. None stands for a trace that has ended."""
        if window is None or other is None or not np.array_equal(window.tokens, other.tokens):
            raise MoekitError(
                "The two sides have different tokens. "
                "Use the same files, window, --max-tokens and tokenizer for both."
            )
        num_experts = self._metadata.experts
        num_tokens = len(window.tokens)
        same_first = window.ids[..., 0] == other.ids[..., 0]
        overlap = np.take_along_axis(to_expert_mask(other.ids, num_experts), window.ids, 2).mean(2)
        agreement = np.sum([same_first, overlap], 1)
        self._agreement[window.domain].add(window.document, agreement, num_tokens)
        counts = count_by_choice_rank(window.ids, num_experts)
        other_counts = count_by_choice_rank(other.ids, num_experts)
        self._count_differences[window.domain] += counts - other_counts
        self._num_tokens[window.domain] += num_tokens
        self._occurrences.update(window.tokens.tolist())
        self._disagreements.update(window.tokens.repeat((~same_first).sum(1)).tolist())

    def summarize(self) -> dict[str, Any]:
        """Return the `comparison` entry of the report."""
        domains = []
        for index, name in enumerate(self._metadata.domains):
            largest_difference = np.abs(self._count_differences[index]).max((0, 2))
            domains.append(
                {
                    "name": name,
                    "agreement": summarize_rate(self._agreement[index], ["first", "any"]),
                    "largest_share_difference": largest_difference / self._num_tokens[index],
                }
            )
        num_layers = len(self._metadata.layers)
        rates = {
            token: count / self._occurrences[token] / num_layers
            for token, count in self._disagreements.items()
            if self._occurrences[token] >= MIN_OCCURRENCES
        }
        differing = sorted(rates, key=lambda token: -rates[token])[:NUM_DIFFERING_TOKENS]
        return {
            "with": self._other.identity,
            "domains": domains,
            "tokens_that_differ": [
                {"token": _token_text(self._metadata, token), "rate": rates[token]}
                for token in differing
            ],
        }
