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
from moekit.generation import Generation

SECONDS = tuple(step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5))


class Metrics:
    def __init__(self, engine: Engine, counts_experts: bool) -> None:
        self._registry = registry = CollectorRegistry()
        registry.register(EngineState(engine))
        if counts_experts:
            registry.register(ExpertLoad(engine))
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

    def count_answers(
        self, generations: Sequence[Generation], usage: dict[str, Any], arrived: float
    ) -> None:
        self._whole.observe(time.perf_counter() - arrived)
        self._tokens.labels("prompt").inc(usage["prompt_tokens"])
        self._tokens.labels("cached").inc(usage["prompt_tokens_details"]["cached_tokens"])
        self._tokens.labels("generated").inc(usage["completion_tokens"])
        for generation in generations:
            if generation.first_at:
                self._first.observe(generation.first_at - arrived)
            if generation.generated > 1:
                self._later.observe(
                    (generation.last_at - generation.first_at) / (generation.generated - 1)
                )

    def exposition(self) -> bytes:
        return generate_latest(self._registry)


class EngineState(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        scheduler, tally, pool = (
            self._engine.scheduler,
            self._engine.tally,
            self._engine.scheduler.pool,
        )
        answers = GaugeMetricFamily("moekit_answers", "In the engine now.", labels=["state"])
        answers.add_metric(["running"], len(scheduler.running))
        answers.add_metric(["waiting"], len(scheduler.waiting))
        pages = GaugeMetricFamily("moekit_cache_pages", "Of 64 tokens each.", labels=["state"])
        pages.add_metric(["used"], pool.pages - pool.available)
        pages.add_metric(["cached"], pool.cached)
        pages.add_metric(["free"], pool.available - pool.cached)
        yield from (answers, pages)
        yield CounterMetricFamily("moekit_steps", "Of the model.", tally.steps)
        yield CounterMetricFamily("moekit_preemptions", "For want of pages.", scheduler.preemptions)
        yield CounterMetricFamily("moekit_drafted_tokens", "Guessed ahead.", tally.drafted)
        yield CounterMetricFamily("moekit_accepted_tokens", "Guessed rightly.", tally.accepted)


class ExpertLoad(Collector):
    """The experts that a token is routed to nearly identify it, so these counts can reveal text."""

    def __init__(self, engine: Engine) -> None:
        self._load = engine.count_load()

    def collect(self) -> Iterator[Metric]:
        load = CounterMetricFamily(
            "moekit_expert_tokens", "Routed to each expert.", labels=["layer", "expert"]
        )
        for layer, counts in zip(self._load.layers, self._load.counts().tolist(), strict=True):
            for expert, count in enumerate(counts):
                load.add_metric([str(layer), str(expert)], count)
        yield load
