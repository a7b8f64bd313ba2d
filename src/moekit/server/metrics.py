"""What Prometheus reads."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from moekit.engine.engine import Engine
from moekit.engine.request import GenerationRequest

SECONDS = tuple(step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5))


class ServerMetrics:
    def __init__(self, engine: Engine, counts_experts: bool) -> None:
        self._registry = registry = CollectorRegistry()
        registry.register(EngineStatsCollector(engine))
        if counts_experts:
            registry.register(ExpertLoadCollector(engine))
        ProcessCollector(registry=registry)

        def histogram(name: str, text: str) -> Histogram:
            return Histogram(f"moekit_{name}_seconds", text, buckets=SECONDS, registry=registry)

        self.requests = Counter(
            "moekit_requests", "By status; 499 is a disconnect.", ["status"], registry=registry
        )
        self._tokens = Counter(
            "moekit_tokens", "Cached ones are among the prompt's.", ["kind"], registry=registry
        )
        self._whole = histogram("request", "From a request's arrival to its end.")
        self._first = histogram("first_token", "From a request's arrival to its first token.")
        self._later = histogram("token", "An answer's mean time for each later token.")

    def record_request(
        self, generations: Sequence[GenerationRequest], usage: dict[str, Any], arrived: float
    ) -> None:
        self._whole.observe(time.perf_counter() - arrived)
        self._tokens.labels("prompt").inc(usage["prompt_tokens"])
        self._tokens.labels("cached").inc(usage["prompt_tokens_details"]["cached_tokens"])
        self._tokens.labels("generated").inc(usage["completion_tokens"])
        for generation in generations:
            if generation.first_token_time:
                self._first.observe(generation.first_token_time - arrived)
            if generation.num_output_tokens > 1:
                self._later.observe(
                    (generation.last_token_time - generation.first_token_time)
                    / (generation.num_output_tokens - 1)
                )

    def render(self) -> bytes:
        return generate_latest(self._registry)


class EngineStatsCollector(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        scheduler, tally, pool = (
            self._engine.scheduler,
            self._engine.stats,
            self._engine.scheduler.prefix_cache,
        )
        answers = GaugeMetricFamily("moekit_answers", "In the engine now.", labels=["state"])
        answers.add_metric(["running"], len(scheduler.running))
        answers.add_metric(["waiting"], len(scheduler.waiting))
        pages = GaugeMetricFamily("moekit_cache_pages", "Of 64 tokens each.", labels=["state"])
        pages.add_metric(["used"], pool.num_pages - pool.num_available_pages)
        pages.add_metric(["cached"], pool.num_evictable_pages)
        pages.add_metric(["free"], pool.num_available_pages - pool.num_evictable_pages)
        yield from (answers, pages)
        yield CounterMetricFamily("moekit_steps", "Of the model.", tally.num_steps)
        yield CounterMetricFamily(
            "moekit_preemptions", "For want of pages.", scheduler.num_preemptions
        )
        yield CounterMetricFamily("moekit_drafted_tokens", "Guessed ahead.", tally.num_draft_tokens)
        yield CounterMetricFamily(
            "moekit_accepted_tokens", "Guessed rightly.", tally.num_accepted_tokens
        )


class ExpertLoadCollector(Collector):
    """The experts that a token is routed to nearly identify it, so these counts can reveal text."""

    def __init__(self, engine: Engine) -> None:
        self._load = engine.track_expert_load()

    def collect(self) -> Iterator[Metric]:
        load = CounterMetricFamily(
            "moekit_expert_tokens", "Routed to each expert.", labels=["layer", "expert"]
        )
        for layer, counts in zip(
            self._load.moe_layer_ids, self._load.counts().tolist(), strict=True
        ):
            for expert, count in enumerate(counts):
                load.add_metric([str(layer), str(expert)], count)
        yield load
