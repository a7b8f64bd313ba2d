"""Prefill and decode benchmarks through `llm.generate`, and the roofline estimate for each."""

import math
import time
from collections import Counter
from statistics import median
from typing import NamedTuple

import numpy as np

from moekit.bench.gpu_roofline import measure_gpu_roofline
from moekit.bench.roofline import Roofline, measure_cpu_roofline, measure_disk_bandwidth
from moekit.engine.memory import MemoryPlan
from moekit.llm import LLM
from moekit.model.specs import ParamSpec, Role
from moekit.model.transformer import cache_specs, parameter_specs
from moekit.ops import PAGE_SIZE

DEFAULT_INPUT_LEN = 8
DEFAULT_OUTPUT_LEN = 64


class BenchmarkCase(NamedTuple):
    """A workload to time. It measures decode, or prefill if `output_len` is 0."""

    input_len: int = DEFAULT_INPUT_LEN
    output_len: int = DEFAULT_OUTPUT_LEN
    batch_size: int = 1

    def fits(self, max_model_len: int) -> bool:
        return self.input_len + self.output_len <= max_model_len

    @property
    def is_decode(self) -> bool:
        return self.output_len > 0

    @property
    def name(self) -> str:
        if not self.is_decode:
            return f"prefill {self.input_len}"
        name = "decode"
        if self.input_len > DEFAULT_INPUT_LEN:
            name += f" at depth {self.input_len}"
        if self.batch_size > 1:
            name += f", {self.batch_size} streams"
        return name


CPU_CASES = (
    BenchmarkCase(input_len=512, output_len=0),
    BenchmarkCase(input_len=2048, output_len=0),
    BenchmarkCase(),
    BenchmarkCase(input_len=2048),
    BenchmarkCase(batch_size=16),
)
GPU_CASES = (
    BenchmarkCase(input_len=512, output_len=0),
    BenchmarkCase(input_len=4096, output_len=0),
    BenchmarkCase(),
    BenchmarkCase(input_len=2048),
    BenchmarkCase(batch_size=64),
)


def measure_throughput(llm: LLM, case: BenchmarkCase, repeats: int) -> tuple[float, float]:
    """Return the median tokens a second, and the miss rate of the cache of offloaded experts.

    Each prefill has new random prompts, and decode samples its tokens, so that neither the prefix
    cache nor the expert cache has an unrealistic hit rate.
    """
    rng = np.random.default_rng()
    num_tokens = case.batch_size * (case.output_len or case.input_len)
    rates = []
    expert_lookups = Counter[str]()
    for repeat in range(repeats):
        if repeat == 0 or not case.is_decode:
            shape = (case.batch_size, case.input_len)
            prompts = rng.integers(llm.config.vocab_size, size=shape).tolist()
        if case.is_decode:
            llm.generate(prompts, max_tokens=1)  # This puts the prompts in the prefix cache.
        lookups_before = Counter(llm.paging)
        start = time.perf_counter()
        llm.generate(
            prompts,
            max_tokens=case.output_len or 1,
            temperature=1,
            ignore_eos=True,
            speculate=False,
        )
        rates.append(num_tokens / (time.perf_counter() - start))
        expert_lookups += Counter(llm.paging) - lookups_before
    return median(rates), expert_lookups["misses"] / max(expert_lookups.total(), 1)


def estimate_max_throughput(
    plan: MemoryPlan, case: BenchmarkCase, roofline: Roofline, miss_rate: float | None = None
) -> float:
    """Return the roofline estimate of a case, in tokens a second.

    Only the slowest of three things is taken to cost any time: reading memory, multiplying, and
    fetching offloaded experts. `miss_rate` is the fraction of the active experts that must be
    fetched. Its default assumes that all experts are equally likely to be chosen.
    """
    config = plan.config
    backend = plan.backend
    if case.is_decode:
        num_tokens = case.batch_size
        mean_position = case.input_len + case.output_len / 2
    else:
        num_tokens = case.input_len
        mean_position = case.input_len / 2

    def num_tokens_through(spec: ParamSpec) -> int:
        """After the last layer's QKV projection, only the tokens that need logits are computed."""
        is_last = spec.layer == config.num_layers - 1 and spec.role is not Role.ATTENTION_INPUT
        return case.batch_size if is_last or spec.layer is None else num_tokens

    multiply_adds = bytes_read = expert_bytes = 0.0
    for cache, layout in zip(cache_specs(config), backend.page_layouts, strict=True):
        num_keys = min(mean_position, cache.sliding_window or mean_position)
        multiply_adds += (
            num_tokens * num_keys * config.num_heads * (cache.key_dim + cache.value_dim)
        )
        bytes_read += case.batch_size * num_keys * layout.nbytes / PAGE_SIZE
    if not plan.gpu:
        multiply_adds *= 2  # Attention on a CPU uses int16, at twice the cost of int8.

    for spec in parameter_specs(config).values():
        if spec.role is Role.EMBEDDING and not config.tie_word_embeddings:
            continue
        fraction_per_token = config.top_k / config.num_experts if spec.is_routed_expert else 1
        multiply_adds += spec.numel * fraction_per_token * num_tokens_through(spec)
        active_fraction = 1 - (1 - fraction_per_token) ** num_tokens_through(spec)
        active_bytes = backend.parameter_bytes[spec.name] * active_fraction
        bytes_read += active_bytes
        if spec.is_routed_expert:
            expert_bytes += active_bytes

    if miss_rate is None:
        miss_rate = 1 - plan.resident_fraction
    num_steps = math.ceil(num_tokens / backend.max_num_batched_tokens)
    bytes_fetched = expert_bytes * miss_rate * num_steps
    return num_tokens / max(
        bytes_read / roofline.bytes_per_second,
        multiply_adds / roofline.products_per_second,
        bytes_fetched / (roofline.paged_bytes_per_second or math.inf),
    )


def measure_roofline(plan: MemoryPlan) -> Roofline:
    """Measure the device that a plan uses, and the memory or disk that it offloads experts to."""
    num_threads = plan.backend.num_threads
    roofline = measure_gpu_roofline(plan.gpu) if plan.gpu else measure_cpu_roofline(num_threads)
    if not plan.offloads_experts:
        return roofline
    if plan.gpu:
        offload_bandwidth = measure_cpu_roofline(num_threads).bytes_per_second
    else:
        offload_bandwidth = measure_disk_bandwidth()
    return roofline._replace(paged_bytes_per_second=offload_bandwidth)
