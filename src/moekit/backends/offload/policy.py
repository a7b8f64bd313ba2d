"""Which experts keep a slot, when there are fewer slots than experts.

The one that goes is the one whose next use is expected last. That is the tokens until it is chosen
again, judged by recent ones, plus the way round the layers to its own. `benchmarks/policies.py`
replays real routing through this and through the usual policies.
"""

from collections.abc import Collection, Container, Mapping

import numpy as np

ExpertKey = tuple[int, int]
"""A layer, among those with experts, and an expert."""

USAGE_EMA_DECAY = np.array([0.6, 0.97])[:, None]
"""How much of a short and of a long average of each expert's use outlasts a token."""

BLEND = np.array([0.3, 0.7])


class EvictionPolicy:
    def __init__(self, layers: int, experts: int, chosen: int, slots: int) -> None:
        self.slot_table = np.full((layers, experts), -1, np.int64)
        self.routing_probs = np.full(
            (layers, experts), chosen / experts
        )  # of being chosen by a token
        self.num_slots, self.hits, self.misses = slots, 0, 0
        self.prefetched: set[ExpertKey] = (
            set()
        )  # fetched for a later layer: kept for it, and no hit there
        self._averages = np.repeat(self.routing_probs[:, None], len(BLEND), 1)
        self._owners = np.zeros(slots, np.int64)  # as indices into the flattened `slots`
        self._free = list(range(slots))[::-1]
        self._layer, self.top_k = 0, chosen

    def record_access(self, layer: int, rows: Mapping[int, int]) -> list[int]:
        """Note how many of a step's rows chose each expert. Returns those that have no slot."""
        total, counts = sum(rows.values()), np.zeros(self.slot_table.shape[1])
        counts[list(rows)] = list(rows.values())
        self._layer, tokens = layer, total / self.top_k
        averages = self._averages[layer]
        averages += (1 - USAGE_EMA_DECAY**tokens) * (counts / tokens - averages)
        self.routing_probs[layer] = BLEND @ averages + 1e-6
        slots = self.slot_table[layer].tolist()
        missing = [expert for expert in rows if slots[expert] < 0]
        misses = len(missing) + sum((layer, expert) in self.prefetched for expert in rows)
        self.hits, self.misses = self.hits + len(rows) - misses, self.misses + misses
        self.prefetched = {key for key in self.prefetched if key[0] != layer}
        return missing

    def admit(self, keys: list[ExpertKey], pinned: Collection[ExpertKey]) -> list[ExpertKey]:
        """Give slots to as many of `keys` as can have one without taking it from the `busy`."""
        layers, experts = self.slot_table.shape
        if (lacking := len(keys) - len(self._free)) > 0:
            ahead = (self._owners // experts - self._layer - 1) % layers / layers
            wait = ahead + 1 / self.routing_probs.reshape(-1)[self._owners]
            wait[[self.slot_table[key] for key in self.prefetched]] = 1e-9
            wait[
                [*self._free, *(slot for key in pinned if (slot := self.slot_table[key]) >= 0)]
            ] = -1
            for slot in wait.argsort()[: -lacking - 1 : -1].tolist():
                if wait[slot] > 0:
                    self.evict(divmod(int(self._owners[slot]), experts))
        admitted = keys[: len(self._free)]
        for layer, expert in admitted:
            self.slot_table[layer, expert] = slot = self._free.pop()
            self._owners[slot] = layer * experts + expert
        return admitted

    def evict(self, key: ExpertKey) -> None:
        self._free.append(int(self.slot_table[key]))
        self.slot_table[key] = -1
        self.prefetched.discard(key)


# Guessing the next layers' experts, so that they can be read while this layer computes.
#
# The residual stream changes little from layer to layer, so later routers are shown this layer's.
# A kind of guess is acted on only while it keeps coming true.


LAYERS_AHEAD = 3
TRUSTED = 0.7
PRECISION_EMA_DECAY = 0.98


class ExpertPrefetcher:
    def __init__(self, routers: np.ndarray, gains: np.ndarray, top_k: int) -> None:
        """`routers` is `[layers, experts, width]`, and `gains` are the norms' before them."""
        self._routers, self._chosen = routers * gains[:, None], top_k
        self._undoing = np.divide(1, gains, np.zeros_like(gains), where=gains != 0)
        self._precision = [[TRUSTED] * top_k for _ in range(LAYERS_AHEAD)]  # by distance and rank
        self._open: list[list[tuple[int, int, int]]] = [[] for _ in routers]

    def predict(
        self, layer: int, needed: Container[int], x: np.ndarray, slots: np.ndarray
    ) -> list[ExpertKey]:
        """From one token's input to a layer, the experts that later ones lack, nearest first."""
        for distance, rank, expert in self._open[layer]:
            precision = self._precision[distance]
            precision[rank] += (1 - PRECISION_EMA_DECAY) * ((expert in needed) - precision[rank])
        self._open[layer].clear()

        later = slice(layer + 1, layer + 1 + LAYERS_AHEAD)
        # Not `@`, whose threads would spin against the kernels'.
        logits = np.einsum("lew,w->le", self._routers[later], x * self._undoing[layer])
        guesses, expected = (-logits).argsort()[:, : self._chosen].tolist(), []
        for distance, (experts, held) in enumerate(
            zip(guesses, slots[later].tolist(), strict=True)
        ):
            for rank, expert in enumerate(experts):
                if held[expert] < 0:
                    self._open[layer + 1 + distance].append((distance, rank, expert))
                    if self._precision[distance][rank] >= TRUSTED:
                        expected.append((layer + 1 + distance, expert))
        return expected
