"""Prometheus metrics for requests, the engine and the load on each expert."""

import time
from collections.abc import Iterator, Sequence

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from moekit.engine.outputs import RequestStats
from moekit.llm import LLM
from moekit.server.codec import TokenUsage

LATENCY_BUCKETS = tuple(digit * 10.0**power for power in range(-3, 3) for digit in (1, 2.5, 5))
"""The histograms' bounds, from 1 ms to 500 s."""


class ServerMetrics:
    """The registry that `/metrics` shows."""

    def __init__(self, llm: LLM, expert_metrics: bool) -> None:
        self._registry = registry = CollectorRegistry()
        registry.register(EngineStatsCollector(llm))
        if expert_metrics:
            llm.track_expert_load()
            registry.register(ExpertLoadCollector(llm))
        ProcessCollector(registry=registry)

        def histogram(name: str, description: str) -> Histogram:
            return Histogram(name, description, buckets=LATENCY_BUCKETS, registry=registry)

        self.requests = Counter(
            "moekit_requests",
            "Completion requests, by HTTP status. 499 means that the client disconnected.",
            ["status"],
            registry=registry,
        )
        self._tokens = Counter(
            "moekit_tokens",
            "Prompt, cached and generated tokens. Cached tokens are the prompt tokens that were "
            "found in the prefix cache.",
            ["kind"],
            registry=registry,
        )
        self._request_latency = histogram(
            "moekit_request_seconds", "End-to-end latency, from a request's arrival to its end."
        )
        self._time_to_first_token = histogram(
            "moekit_first_token_seconds",
            "Time to first token of each completion, from its request's arrival.",
        )
        self._time_per_output_token = histogram(
            "moekit_token_seconds",
            "Mean time per output token of each completion, after its first token.",
        )

    def record_request(
        self, completions: Sequence[RequestStats], usage: TokenUsage, arrival_time: float
    ) -> None:
        self._request_latency.observe(time.perf_counter() - arrival_time)
        self._tokens.labels("prompt").inc(usage.num_prompt_tokens)
        self._tokens.labels("cached").inc(usage.num_cached_tokens)
        self._tokens.labels("generated").inc(usage.num_output_tokens)
        for stats in completions:
            if stats.first_token_time:
                self._time_to_first_token.observe(stats.first_token_time - arrival_time)
            if stats.num_output_tokens > 1:
                decode_seconds = stats.last_token_time - stats.first_token_time
                self._time_per_output_token.observe(decode_seconds / (stats.num_output_tokens - 1))

    def render(self) -> bytes:
        return generate_latest(self._registry)


class EngineStatsCollector(Collector):
    """Reports a snapshot of the engine at each scrape."""

    def __init__(self, llm: LLM) -> None:
        self._llm = llm

    def collect(self) -> Iterator[Metric]:
        stats = self._llm.get_stats()
        completions = GaugeMetricFamily(
            "moekit_answers",
            "Completions that are running or waiting in the scheduler.",
            labels=["state"],
        )
        completions.add_metric(["running"], stats.num_running)
        completions.add_metric(["waiting"], stats.num_waiting)
        yield completions

        pages = GaugeMetricFamily(
            "moekit_cache_pages",
            "KV cache pages of 64 tokens: used by a completion, kept by the prefix cache, or free.",
            labels=["state"],
        )
        pages.add_metric(["used"], stats.num_used_pages)
        pages.add_metric(["cached"], stats.num_cached_pages)
        pages.add_metric(["free"], stats.num_free_pages)
        yield pages

        yield CounterMetricFamily(
            "moekit_steps", "Engine steps, each of which is one forward pass.", stats.num_steps
        )
        yield CounterMetricFamily(
            "moekit_preemptions",
            "Completions preempted because the KV cache or the batch was full.",
            stats.num_preemptions,
        )
        yield CounterMetricFamily(
            "moekit_drafted_tokens",
            "Draft tokens proposed by speculative decoding.",
            stats.num_draft_tokens,
        )
        yield CounterMetricFamily(
            "moekit_accepted_tokens",
            "Draft tokens accepted by speculative decoding.",
            stats.num_accepted_tokens,
        )


class ExpertLoadCollector(Collector):
    """Reports each expert's load. A token's experts nearly identify it, so this can reveal text."""

    def __init__(self, llm: LLM) -> None:
        self._llm = llm

    def collect(self) -> Iterator[Metric]:
        load = CounterMetricFamily(
            "moekit_expert_tokens",
            "Tokens routed to each expert, including rejected draft tokens.",
            labels=["layer", "expert"],
        )
        for layer, counts in self._llm.get_expert_load().items():
            for expert, count in enumerate(counts):
                load.add_metric([str(layer), str(expert)], count)
        yield load
