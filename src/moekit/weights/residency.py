"""Which experts keep a slot, when there are fewer slots than experts.

The one that goes is the one whose next use is expected last. That is the tokens until it is chosen
again, judged by recent ones, plus the way round the layers to its own. `benchmarks/policies.py`
replays real routing through this and through the usual policies.
"""

from collections.abc import Collection, Mapping

import numpy as np

Key = tuple[int, int]
"""A layer, among those with experts, and an expert."""

REMEMBERED = np.array([0.6, 0.97])[:, None]
"""How much of a short and of a long average of each expert's use outlasts a token."""

BLEND = np.array([0.3, 0.7])


class Residency:
    def __init__(self, layers: int, experts: int, chosen: int, slots: int) -> None:
        self.slots = np.full((layers, experts), -1, np.int64)
        self.odds = np.full((layers, experts), chosen / experts)  # of being chosen by a token
        self.room, self.hits, self.misses = slots, 0, 0
        self.early: set[Key] = set()  # fetched for a later layer: kept for it, and no hit there
        self._averages = np.repeat(self.odds[:, None], len(BLEND), 1)
        self._owners = np.zeros(slots, np.int64)  # as indices into the flattened `slots`
        self._free = list(range(slots))[::-1]
        self._layer, self.chosen = 0, chosen

    def observe(self, layer: int, rows: Mapping[int, int]) -> list[int]:
        """Note how many of a step's rows chose each expert. Returns those that have no slot."""
        total, counts = sum(rows.values()), np.zeros(self.slots.shape[1])
        counts[list(rows)] = list(rows.values())
        self._layer, tokens = layer, total / self.chosen
        averages = self._averages[layer]
        averages += (1 - REMEMBERED**tokens) * (counts / tokens - averages)
        self.odds[layer] = BLEND @ averages + 1e-6
        slots = self.slots[layer].tolist()
        missing = [expert for expert in rows if slots[expert] < 0]
        misses = len(missing) + sum((layer, expert) in self.early for expert in rows)
        self.hits, self.misses = self.hits + len(rows) - misses, self.misses + misses
        self.early = {key for key in self.early if key[0] != layer}
        return missing

    def admit(self, keys: list[Key], busy: Collection[Key]) -> list[Key]:
        """Give slots to as many of `keys` as can have one without taking it from the `busy`."""
        layers, experts = self.slots.shape
        if (lacking := len(keys) - len(self._free)) > 0:
            ahead = (self._owners // experts - self._layer - 1) % layers / layers
            wait = ahead + 1 / self.odds.reshape(-1)[self._owners]
            wait[[self.slots[key] for key in self.early]] = 1e-9
            wait[[*self._free, *(slot for key in busy if (slot := self.slots[key]) >= 0)]] = -1
            for slot in wait.argsort()[: -lacking - 1 : -1].tolist():
                if wait[slot] > 0:
                    self.forget(divmod(int(self._owners[slot]), experts))
        admitted = keys[: len(self._free)]
        for layer, expert in admitted:
            self.slots[layer, expert] = slot = self._free.pop()
            self._owners[slot] = layer * experts + expert
        return admitted

    def forget(self, key: Key) -> None:
        self._free.append(int(self.slots[key]))
        self.slots[key] = -1
        self.early.discard(key)
