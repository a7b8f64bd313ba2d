"""Timing prefill and decode through `llm.generate`, and the limit that each is up against."""

import math
import time
from collections import Counter
from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

import numpy as np

from moekit.bench import gpu_roofline
from moekit.bench.roofline import Roofline, measure_cpu_roofline, measure_disk_bandwidth
from moekit.engine.memory import MemoryPlan
from moekit.llm import LLM
from moekit.model.specs import ParamSpec, Role
from moekit.model.transformer import cache_specs, parameter_specs
from moekit.ops import PAGE_SIZE

DECODED = 64
SHORT_PROMPT = 8


class BenchmarkCase(NamedTuple):
    input_len: int = SHORT_PROMPT
    output_len: int = DECODED  # 0 times the prompt instead
    batch_size: int = 1

    def fits(self, context: int) -> bool:
        return self.input_len + self.output_len <= context

    @property
    def name(self) -> str:
        if not self.output_len:
            return f"prefill {self.input_len}"
        depth = f" at depth {self.input_len}" * (self.input_len > SHORT_PROMPT)
        return f"decode{depth}" + f", {self.batch_size} streams" * (self.batch_size > 1)


CPU_CASES = (
    BenchmarkCase(512, 0),
    BenchmarkCase(2048, 0),
    BenchmarkCase(),
    BenchmarkCase(2048),
    BenchmarkCase(batch_size=16),
)
GPU_CASES = (
    BenchmarkCase(512, 0),
    BenchmarkCase(4096, 0),
    BenchmarkCase(),
    BenchmarkCase(2048),
    BenchmarkCase(batch_size=64),
)


def _runs(llm: LLM, case: BenchmarkCase, repeats: int) -> Iterator[tuple[float, Counter[str]]]:
    """Prompts are fresh and answers are sampled, so that no cache is flattered."""
    random = np.random.default_rng()
    for repeat in range(repeats):
        if not (case.output_len and repeat):
            prompts = random.integers(
                llm.config.vocab_size, size=(case.batch_size, case.input_len)
            ).tolist()
        if case.output_len:
            llm.generate(prompts, max_tokens=1)  # leaves them in the cache
        before, start = Counter(llm.paging), time.perf_counter()
        llm.generate(
            prompts,
            max_tokens=case.output_len or 1,
            temperature=1,
            ignore_eos=True,
            speculate=False,
        )
        rate = case.batch_size * (case.output_len or case.input_len) / (time.perf_counter() - start)
        yield rate, Counter(llm.paging) - before


def measure_throughput(llm: LLM, case: BenchmarkCase, repeats: int) -> tuple[float, float]:
    """The median rate, and the share of the experts in use that had to be paged in."""
    rates, counts = [], Counter[str]()
    for rate, paging in _runs(llm, case, repeats):
        rates.append(rate)
        counts += paging
    return median(rates), counts["misses"] / max(counts.total(), 1)


def estimate_max_throughput(
    placement: MemoryPlan, case: BenchmarkCase, limits: Roofline, miss_rate: float | None = None
) -> float:
    """Tokens a second if only reading memory, only multiplying, or only paging took any time.

    `missed` is the share of the experts in use that are paged in. By default, none is favoured.
    """
    config = placement.config
    backend = placement.backend
    specs = [
        spec
        for spec in parameter_specs(config).values()
        if spec.role is not Role.EMBEDDING or config.tie_word_embeddings
    ]
    rows = case.batch_size if case.output_len else case.input_len
    depth = case.input_len + case.output_len / 2 if case.output_len else case.input_len / 2

    def rows_through(spec: ParamSpec) -> float:
        """Past the last layer's QKV projection, only the rows that need logits have to go on."""
        is_last = spec.layer == config.num_layers - 1 and spec.role is not Role.ATTENTION_INPUT
        return case.batch_size if is_last or spec.layer is None else rows

    products = read = routed = 0.0
    for cache, layout in zip(cache_specs(config), backend.page_layouts, strict=True):
        keys = min(depth, cache.sliding_window or depth)
        products += rows * keys * config.num_heads * (cache.key_dim + cache.value_dim)
        read += case.batch_size * keys * layout.nbytes / PAGE_SIZE
    products *= 1 if placement.gpu else 2  # int16 costs double
    for spec in specs:
        share = config.top_k / config.num_experts if spec.is_routed_expert else 1
        products += spec.numel * share * rows_through(spec)
        woken = backend.parameter_bytes[spec.name] * (1 - (1 - share) ** rows_through(spec))
        read, routed = read + woken, routed + woken * spec.is_routed_expert
    paged = routed * (1 - placement.resident_fraction if miss_rate is None else miss_rate)
    paged *= math.ceil(rows / placement.backend.max_num_batched_tokens)
    return rows / max(
        read / limits.bytes_per_second,
        products / limits.products_per_second,
        paged / (limits.paged_bytes_per_second or math.inf),
    )


def measure_roofline(placement: MemoryPlan) -> Roofline:
    gpu, threads = placement.gpu, placement.backend.num_threads
    limits = gpu_roofline.measure_gpu_roofline(gpu) if gpu else measure_cpu_roofline(threads)
    if not placement.offloads_experts:
        return limits
    slower = measure_cpu_roofline(threads).bytes_per_second if gpu else measure_disk_bandwidth()
    return limits._replace(paged_bytes_per_second=slower)
