"""Timing prefill and decode through `llm.generate`, and the limit that each is up against."""

import math
import time
from typing import NamedTuple

import numpy as np

from moekit.bench.limits import Limits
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


def tokens_per_second(llm: LLM, case: Case, repeats: int) -> list[float]:
    """Prompts are fresh and answers are sampled, so that no cache is flattered."""
    random, rates = np.random.default_rng(), []
    for repeat in range(repeats):
        if not (case.decoded and repeat):
            prompts = random.integers(
                llm.config.vocab_size, size=(case.streams, case.prompt)
            ).tolist()
        if case.decoded:
            llm.generate(prompts, max_tokens=1)  # leaves them in the cache
        start = time.perf_counter()
        llm.generate(
            prompts, max_tokens=case.decoded or 1, temperature=1, ignore_eos=True, speculate=False
        )
        rates.append(case.streams * (case.decoded or case.prompt) / (time.perf_counter() - start))
    return rates


def limit(placement: Placement, case: Case, limits: Limits) -> float:
    """Tokens a second if only reading memory, or only multiplying, took any time."""
    config = placement.config
    shapes = parameter_shapes(config)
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
    for name, shape in shapes.items():
        share = config.chosen / config.experts if ".experts." in name else 1
        products += math.prod(shape) * share * rows_through(name)
        read += placement.parameter_bytes[name] * (1 - (1 - share) ** rows_through(name))
    return rows / max(read / limits.bytes_per_second, products / limits.products_per_second)
