"""The eviction and prefetch policies of an expert cache with fewer slots than experts.

Eviction approximates Belady's rule: it removes the expert whose next use is expected to come last.
`benchmarks/policies.py` replays real routing through it and through the usual policies.
"""

from collections.abc import Collection, Container, Mapping

import numpy as np

ExpertKey = tuple[int, int]
"""The index of a layer among the MoE layers, and an expert's id."""

USAGE_EMA_DECAY = np.array([0.6, 0.97])[:, None]
"""The decay per token of a short and a long moving average of each expert's use."""

USAGE_EMA_WEIGHTS = np.array([0.3, 0.7])
"""The weights with which the two averages are mixed into a probability."""

PREFETCH_LAYERS_AHEAD = 3
MIN_PREFETCH_PRECISION = 0.7
PRECISION_EMA_DECAY = 0.98


class EvictionPolicy:
    """Assigns slots to experts, and counts hits and misses.

    The expected wait for an expert's next use is the number of tokens until it is selected again,
    as estimated from recent routing, plus the fraction of a step until its layer runs.
    """

    def __init__(self, num_layers: int, num_experts: int, top_k: int, num_slots: int) -> None:
        self.top_k = top_k
        self.num_slots = num_slots
        self.hits = 0
        self.misses = 0
        # Each expert's slot, or -1.
        self.slot_table = np.full((num_layers, num_experts), -1, np.int64)
        # The estimated probability that a token selects each expert.
        self.routing_probs = np.full((num_layers, num_experts), top_k / num_experts)
        # Until their layer runs, these are the last to be evicted. Using one counts as a miss.
        self.prefetched: set[ExpertKey] = set()
        self._usage_emas = np.repeat(self.routing_probs[:, None], len(USAGE_EMA_WEIGHTS), 1)
        self._slot_experts = np.zeros(num_slots, np.int64)  # Flat indices into `slot_table`.
        self._free_slots = list(reversed(range(num_slots)))
        self._current_layer = 0

    def record_access(self, layer: int, token_counts: Mapping[int, int]) -> list[int]:
        """Record how many of a step's tokens selected each expert. Return those with no slot."""
        self._current_layer = layer
        counts = np.zeros(self.slot_table.shape[1])
        counts[list(token_counts)] = list(token_counts.values())
        num_tokens = sum(token_counts.values()) / self.top_k
        emas = self._usage_emas[layer]
        emas += (1 - USAGE_EMA_DECAY**num_tokens) * (counts / num_tokens - emas)
        self.routing_probs[layer] = USAGE_EMA_WEIGHTS @ emas + 1e-6

        slots = self.slot_table[layer].tolist()
        missing = [expert for expert in token_counts if slots[expert] < 0]
        num_misses = len(missing) + sum((layer, e) in self.prefetched for e in token_counts)
        self.hits += len(token_counts) - num_misses
        self.misses += num_misses
        self.prefetched = {key for key in self.prefetched if key[0] != layer}
        return missing

    def admit(self, keys: list[ExpertKey], pinned: Collection[ExpertKey]) -> list[ExpertKey]:
        """Give slots to as many of `keys` as possible, in order, without evicting the `pinned`."""
        num_layers, num_experts = self.slot_table.shape
        num_to_evict = len(keys) - len(self._free_slots)
        if num_to_evict > 0:
            layers_away = (self._slot_experts // num_experts - self._current_layer - 1) % num_layers
            wait = layers_away / num_layers + 1 / self.routing_probs.reshape(-1)[self._slot_experts]
            wait[[self.slot_table[key] for key in self.prefetched]] = 1e-9
            pinned_slots = [slot for key in pinned if (slot := self.slot_table[key]) >= 0]
            wait[self._free_slots + pinned_slots] = -1
            for slot in wait.argsort()[::-1][:num_to_evict].tolist():
                if wait[slot] > 0:
                    self.evict(divmod(int(self._slot_experts[slot]), num_experts))
        admitted = keys[: len(self._free_slots)]
        for layer, expert in admitted:
            slot = self._free_slots.pop()
            self.slot_table[layer, expert] = slot
            self._slot_experts[slot] = layer * num_experts + expert
        return admitted

    def evict(self, key: ExpertKey) -> None:
        self._free_slots.append(int(self.slot_table[key]))
        self.slot_table[key] = -1
        self.prefetched.discard(key)


class ExpertPrefetcher:
    """Predicts the next layers' experts, so that they can be read while this layer computes.

    The residual stream changes little between layers, so later routers are applied to this layer's
    input. Precision is tracked for each distance in layers and each place in the top-k, and a
    prediction is acted on only while that precision stays high.
    """

    def __init__(self, router_weights: np.ndarray, norm_weights: np.ndarray, top_k: int) -> None:
        """`router_weights` is `[layers, experts, hidden_size]`. Each norm precedes its router."""
        self._routers = router_weights * norm_weights[:, None]
        self._inverse_norm_weights = np.divide(
            1, norm_weights, np.zeros_like(norm_weights), where=norm_weights != 0
        )
        self._top_k = top_k
        self._precision = [[MIN_PREFETCH_PRECISION] * top_k for _ in range(PREFETCH_LAYERS_AHEAD)]
        # For each layer, the (distance, place, expert) of predictions that await its routing.
        self._unchecked: list[list[tuple[int, int, int]]] = [[] for _ in router_weights]

    def predict(
        self, layer: int, active_experts: Container[int], x: np.ndarray, slot_table: np.ndarray
    ) -> list[ExpertKey]:
        """Return experts to prefetch, nearest layer first, given one token's input to `layer`."""
        for distance, place, expert in self._unchecked[layer]:
            precision = self._precision[distance]
            was_right = expert in active_experts
            precision[place] += (1 - PRECISION_EMA_DECAY) * (was_right - precision[place])
        self._unchecked[layer].clear()

        later = slice(layer + 1, layer + 1 + PREFETCH_LAYERS_AHEAD)
        normalized = x * self._inverse_norm_weights[layer]
        # `@` would start BLAS threads, which would spin against the kernels' threads.
        logits = np.einsum("leh,h->le", self._routers[later], normalized)
        top_experts = (-logits).argsort()[:, : self._top_k].tolist()
        slots = slot_table[later].tolist()
        predicted = []
        for distance, experts in enumerate(top_experts):
            for place, expert in enumerate(experts):
                if slots[distance][expert] < 0:
                    self._unchecked[layer + 1 + distance].append((distance, place, expert))
                    if self._precision[distance][place] >= MIN_PREFETCH_PRECISION:
                        predicted.append((layer + 1 + distance, expert))
        return predicted
