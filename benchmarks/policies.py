"""Compare the hit rates of expert cache eviction policies, on a trained model's own routing.

Each text's first tokens are prefilled as one chunk. The rest are decoded one by one, and only they
count towards the hit rate.

python benchmarks/policies.py TEXT...
"""

import argparse
from collections import Counter, OrderedDict
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tables import header, row

import moekit
from moekit.backends.offload.policy import EvictionPolicy, ExpertKey

INPUT_LEN = 128
OUTPUT_LEN = 256


class Access(NamedTuple):
    """One layer's use of its experts in one step."""

    layer: int
    token_counts: Counter[int]
    is_decode: bool


TableShape = tuple[int, int]
"""The numbers of layers and of experts."""

Misses = list[int]
"""The number of misses in each access."""


def record_trace(llm: moekit.LLM, text: Path) -> list[Access]:
    ids = llm.tokenizer.encode(text.read_text("utf-8-sig")[5000:15000])[: INPUT_LEN + OUTPUT_LEN]
    routing = llm.generate(ids, max_tokens=0, echo=True, return_experts=True).experts
    chunks = [routing[:INPUT_LEN], *([token] for token in routing[INPUT_LEN:])]
    return [
        Access(layer, Counter(chain(*choices)), is_decode=len(chunk) == 1)
        for chunk in chunks
        for layer, choices in enumerate(zip(*chunk, strict=True))
    ]


def simulate_moekit(trace: list[Access], shape: TableShape, num_slots: int) -> Misses:
    top_k = len(trace[-1].token_counts)
    policy = EvictionPolicy(*shape, top_k, num_slots)
    misses = []
    for layer, token_counts, _ in trace:
        missing = policy.record_access(layer, token_counts)
        pinned = [(layer, expert) for expert in token_counts if expert not in missing]
        policy.admit([(layer, expert) for expert in missing], pinned)
        misses.append(len(missing))
    return misses


def simulate_lru(trace: list[Access], shape: TableShape, num_slots: int) -> Misses:
    cache: OrderedDict[ExpertKey, None] = OrderedDict()
    misses = []
    for layer, token_counts, _ in trace:
        misses.append(sum((layer, expert) not in cache for expert in token_counts))
        for expert in token_counts:
            cache[layer, expert] = None
            cache.move_to_end((layer, expert))
        while len(cache) > num_slots:
            cache.popitem(last=False)
    return misses


def simulate_lfu(trace: list[Access], shape: TableShape, num_slots: int) -> Misses:
    counts = np.zeros(shape)

    def update_priorities(access: Access) -> np.ndarray:
        counts[access.layer, list(access.token_counts)] += list(access.token_counts.values())
        return counts

    return simulate_by_priority(trace, shape, num_slots, update_priorities)


def simulate_belady(trace: list[Access], shape: TableShape, num_slots: int) -> Misses:
    """The optimal policy evicts the expert whose next use is furthest away."""
    next_use = np.full(shape, len(trace))
    following_uses = []
    for index, (layer, token_counts, _) in reversed(list(enumerate(trace))):
        following_uses.append(next_use[layer, list(token_counts)])
        next_use[layer, list(token_counts)] = index

    def update_priorities(access: Access) -> np.ndarray:
        next_use[access.layer, list(access.token_counts)] = following_uses.pop()
        return -next_use

    return simulate_by_priority(trace, shape, num_slots, update_priorities)


def simulate_by_priority(
    trace: list[Access],
    shape: TableShape,
    num_slots: int,
    update_priorities: Callable[[Access], np.ndarray],
) -> Misses:
    """Evict the experts with the lowest priority, among those that are not in use."""
    is_resident = np.zeros(shape, bool)
    misses = []
    for access in trace:
        layer, experts = access.layer, list(access.token_counts)
        misses.append(len(experts) - int(is_resident[layer, experts].sum()))
        is_resident[layer, experts] = False
        priorities = np.where(is_resident, update_priorities(access), np.inf).ravel()
        num_to_evict = max(int(is_resident.sum()) + len(experts) - num_slots, 0)
        is_resident.flat[priorities.argsort()[:num_to_evict]] = False
        is_resident[layer, experts] = True
    return misses


POLICIES = {
    "LRU": simulate_lru,
    "LFU": simulate_lfu,
    "moekit": simulate_moekit,
    "Optimal": simulate_belady,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path, nargs="+")
    parser.add_argument("-m", "--model", default=moekit.DEFAULT_MODEL)
    args = parser.parse_args()
    llm = moekit.load(args.model)
    trace = [access for text in args.texts for access in record_trace(llm, text)]
    shape = (llm.config.num_layers, llm.config.num_experts)
    is_decode = [access.is_decode for access in trace]
    num_lookups = llm.config.top_k * sum(is_decode)
    header("Hit rate while decoding", "Resident experts", *POLICIES)
    for fraction in (0.125, 0.25, 0.5, 0.75):
        num_slots = int(fraction * np.prod(shape))
        runs = [simulate(trace, shape, num_slots) for simulate in POLICIES.values()]
        hit_rates = [1 - np.dot(misses, is_decode) / num_lookups for misses in runs]
        row(f"{fraction:.1%}", *(f"{rate:.1%}" for rate in hit_rates))


if __name__ == "__main__":
    main()
