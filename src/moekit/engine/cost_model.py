"""Models of a step's latency, derived from the model's sizes and fitted online to measurements."""

import math

from moekit.engine.memory import MemoryPlan
from moekit.model.transformer import cache_specs, count_parameters

OFFLOAD_FETCH_COST = 8
"""Fetching an offloaded expert takes about this many times as long as reading a resident one."""

TARGET_STEP_SECONDS = 0.3
"""While a request is streaming, chunked prefill aims at steps that take this long."""


class DecodeCostModel:
    """The time of a decode step, from which speculative decoding chooses its draft lengths.

    It is modelled as the weight bytes of the dense layers and the active experts, plus a cost for
    each token. The unit is the time to read the weights that one token uses.
    """

    def __init__(self, memory_plan: MemoryPlan) -> None:
        config = memory_plan.config
        backend = memory_plan.backend
        self._active_fraction = config.top_k / config.num_experts if config.num_moe_layers else 1.0
        dense_bytes = backend.weight_bytes - backend.routed_expert_bytes
        if not config.tie_word_embeddings:  # A token then reads only one row of the embedding.
            dense_bytes -= backend.parameter_bytes["embedding"]
        offload_slowdown = 1 + OFFLOAD_FETCH_COST * (1 - memory_plan.resident_fraction)
        expert_bytes = backend.routed_expert_bytes * offload_slowdown
        bytes_for_one_token = dense_bytes + expert_bytes * self._active_fraction
        self._dense_cost = dense_bytes / bytes_for_one_token
        self._expert_cost = expert_bytes / bytes_for_one_token
        self._token_cost = backend.token_cost

        # These are moving averages over the observed steps.
        self._log_unit_seconds: float | None = None
        self._mean_token_fraction = 0.0

    def __call__(self, num_tokens: int) -> float:
        experts_read = 1 - (1 - self._active_fraction) ** num_tokens
        return self._dense_cost + self._expert_cost * experts_read + self._token_cost * num_tokens

    def observe(self, num_tokens: int, seconds: float) -> None:
        """Fit the model to one step's measured time.

        The unit follows the machine's speed. The per-token cost moves only when step sizes differ.
        """
        cost = self(num_tokens)
        log_unit_seconds = math.log(seconds / cost)
        token_fraction = self._token_cost * num_tokens / cost
        if self._log_unit_seconds is None:
            self._log_unit_seconds = log_unit_seconds
            self._mean_token_fraction = token_fraction
        error = min(max(log_unit_seconds - self._log_unit_seconds, -0.5), 0.5)
        deviation = token_fraction - self._mean_token_fraction
        self._token_cost = min(max(self._token_cost * math.exp(0.3 * error * deviation), 0.01), 2)
        self._log_unit_seconds += 0.2 * error
        self._mean_token_fraction += 0.2 * deviation


class PrefillBudget:
    """The compute budget of chunked prefill, which keeps a long prompt from stalling streams.

    The unit of `max_cost` is one token at position 0. `attention_crossover` is the position at
    which attention costs as much as the matmuls, so a token there costs two.
    """

    def __init__(self, memory_plan: MemoryPlan) -> None:
        config = memory_plan.config
        backend = memory_plan.backend
        cost_per_key = sum(
            2 * config.num_heads * (spec.key_dim + spec.value_dim) for spec in cache_specs(config)
        )
        _, active_parameters = count_parameters(config)
        self.attention_crossover = active_parameters / cost_per_key
        self.max_cost = float(backend.initial_prefill_budget or backend.max_num_batched_tokens)

    def observe(self, cost: float, seconds: float) -> None:
        """Fit the budget to the measured time of a step whose prefill had this cost."""
        affordable = cost * TARGET_STEP_SECONDS / seconds
        if seconds > TARGET_STEP_SECONDS:
            self.max_cost = affordable
        else:  # A short step is mostly fixed overhead, so it shows only that more would fit.
            self.max_cost = max(self.max_cost, affordable)
