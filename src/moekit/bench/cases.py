"""Timing prefill and decode through `llm.generate`, and the limit that each is up against."""

import math
import time
from collections import Counter
from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

import numpy as np

from moekit.bench import gpu_limits
from moekit.bench.limits import Limits, measure_disk, measure_limits
from moekit.checkpoint.formats import is_routed
from moekit.checkpoint.tensors import parameter_shapes
from moekit.engine.placement import Placement
from moekit.llm import LLM
from moekit.ops import PAGE

DECODED = 64
SHORT_PROMPT = 8


class Case(NamedTuple):
    prompt: int = SHORT_PROMPT
    decoded: int = DECODED  # 0 times the prompt instead
    streams: int = 1

    def fits(self, context: int) -> bool:
        return self.prompt + self.decoded <= context

    @property
    def name(self) -> str:
        if not self.decoded:
            return f"prefill {self.prompt}"
        depth = f" at depth {self.prompt}" * (self.prompt > SHORT_PROMPT)
        return f"decode{depth}" + f", {self.streams} streams" * (self.streams > 1)


CASES = (Case(512, 0), Case(2048, 0), Case(), Case(2048), Case(streams=16))
GPU_CASES = (Case(512, 0), Case(4096, 0), Case(), Case(2048), Case(streams=64))


def _runs(llm: LLM, case: Case, repeats: int) -> Iterator[tuple[float, Counter[str]]]:
    """Prompts are fresh and answers are sampled, so that no cache is flattered."""
    random = np.random.default_rng()
    for repeat in range(repeats):
        if not (case.decoded and repeat):
            prompts = random.integers(
                llm.config.vocab_size, size=(case.streams, case.prompt)
            ).tolist()
        if case.decoded:
            llm.generate(prompts, max_tokens=1)  # leaves them in the cache
        before, start = Counter(llm.paging), time.perf_counter()
        llm.generate(
            prompts, max_tokens=case.decoded or 1, temperature=1, ignore_eos=True, speculate=False
        )
        rate = case.streams * (case.decoded or case.prompt) / (time.perf_counter() - start)
        yield rate, Counter(llm.paging) - before


def timed(llm: LLM, case: Case, repeats: int) -> tuple[float, float]:
    """The median rate, and the share of the experts in use that had to be paged in."""
    rates, counts = [], Counter[str]()
    for rate, paging in _runs(llm, case, repeats):
        rates.append(rate)
        counts += paging
    return median(rates), counts["misses"] / max(counts.total(), 1)


def limit(placement: Placement, case: Case, limits: Limits, missed: float | None = None) -> float:
    """Tokens a second if only reading memory, only multiplying, or only paging took any time.

    `missed` is the share of the experts in use that are paged in. By default, none is favoured.
    """
    config = placement.config
    shapes = dict(parameter_shapes(config))
    if not config.tied:
        del shapes["embedding"]
    rows = case.streams if case.decoded else case.prompt
    depth = case.prompt + case.decoded / 2 if case.decoded else case.prompt / 2
    keys = sum(min(depth, config.window(layer) or depth) for layer in range(config.layers))

    def rows_through(name: str) -> float:
        """Past the last attention, only the rows that want logits go on."""
        in_last = name.startswith(f"layers.{config.layers - 1}.") and "qkv" not in name
        return case.streams if in_last or not name.startswith("layers.") else rows

    products = 2 * rows * keys * config.heads * config.head_size
    products *= 1 if placement.gpu else 2  # int16 costs double
    read = case.streams * keys * placement.page_bytes / (PAGE * config.layers)
    routed = 0.0
    for name, shape in shapes.items():
        share = config.chosen / config.experts if is_routed(name) else 1
        products += math.prod(shape) * share * rows_through(name)
        woken = placement.parameter_bytes[name] * (1 - (1 - share) ** rows_through(name))
        read, routed = read + woken, routed + woken * is_routed(name)
    paged = routed * (1 - placement.resident_share if missed is None else missed)
    paged *= math.ceil(rows / placement.step_tokens)
    return rows / max(
        read / limits.bytes_per_second,
        products / limits.products_per_second,
        paged / (limits.paged_bytes_per_second or math.inf),
    )


def limits_of(placement: Placement) -> Limits:
    gpu, threads = placement.gpu, placement.threads
    limits = gpu_limits.measure(gpu) if gpu else measure_limits(threads)
    if not placement.is_paged:
        return limits
    slower = measure_limits(threads).bytes_per_second if gpu else measure_disk()
    return limits._replace(paged_bytes_per_second=slower)
