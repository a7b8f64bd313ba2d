"""What steps cost on this machine: a shape from the model's sizes, fitted to the clock."""

import math

from moekit.engine.memory import MemoryPlan
from moekit.model.transformer import cache_specs, count_parameters

PAGING_COST = 8
"""Fetching an expert takes about this many times as long as reading it where it is used."""

STEP_SECONDS = 0.3
"""While answers stream, a prompt is cut into chunks that take about this long."""


class DecodeCostModel:
    """The time of a step with a few rows: reading the experts that they wake, and multiplying."""

    def __init__(self, placement: MemoryPlan) -> None:
        config, sizes = placement.config, placement.backend.parameter_bytes
        self._share = config.top_k / config.num_experts if config.num_moe_layers else 1.0
        routed: float = placement.backend.routed_expert_bytes
        fixed = (
            placement.backend.weight_bytes
            - routed
            - (0 if config.tie_word_embeddings else sizes["embedding"])
        )
        routed *= 1 + PAGING_COST * (1 - placement.resident_fraction)
        one_token = fixed + routed * self._share
        self._fixed, self._routed = fixed / one_token, routed / one_token
        self._row = placement.backend.token_cost
        self._log_unit: float | None = None
        self._usual_weight = 0.0

    def __call__(self, rows: int) -> float:
        return self._fixed + self._routed * (1 - (1 - self._share) ** rows) + self._row * rows

    def observe(self, rows: int, seconds: float) -> None:
        """The unit follows the machine's speed. A row's cost moves only when step sizes differ."""
        cost = self(rows)
        log_unit, weight = math.log(seconds / cost), self._row * rows / cost
        if self._log_unit is None:
            self._log_unit, self._usual_weight = log_unit, weight
        error = min(max(log_unit - self._log_unit, -0.5), 0.5)
        self._row = min(
            max(self._row * math.exp(0.3 * error * (weight - self._usual_weight)), 0.01), 2
        )
        self._log_unit += 0.2 * error
        self._usual_weight += 0.2 * (weight - self._usual_weight)


class PrefillBudget:
    """How much work a step may have before streams would be felt to stall.

    The unit is one token at position 0. A token at `doubling` costs two, because of attention.
    """

    def __init__(self, placement: MemoryPlan) -> None:
        c = placement.config
        backend = placement.backend
        cost_per_key = sum(2 * c.num_heads * (s.key_dim + s.value_dim) for s in cache_specs(c))
        _, active_parameters = count_parameters(c)
        self.attention_crossover = active_parameters / cost_per_key
        self.max_cost = float(backend.initial_prefill_budget or backend.max_num_batched_tokens)

    def observe(self, work: float, seconds: float) -> None:
        # A short step is mostly fixed costs, so it shows only that more would fit.
        fitting = work * STEP_SECONDS / seconds
        self.max_cost = fitting if seconds > STEP_SECONDS else max(self.max_cost, fitting)
