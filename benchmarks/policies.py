"""Hit rates of caches of experts, on a trained model's own routing, beside the best possible.

Each text's first tokens are one chunk, and the rest are decoded one by one, which is what counts.

python benchmarks/policies.py TEXT...
"""

import argparse
from collections import Counter, OrderedDict
from collections.abc import Callable
from itertools import chain
from pathlib import Path

import numpy as np
from tables import header, row

import moekit
from moekit.backends.offload.policy import EvictionPolicy

PROMPT, DECODED = 128, 256
Step = tuple[int, Counter[int], bool]
"""A layer, the rows of each expert that it needs, and whether it is decoding."""

Misses = list[int]


def steps_of(llm: moekit.LLM, text: Path) -> list[Step]:
    ids = llm.tokenizer.encode(text.read_text("utf-8-sig")[5000:15000])[: PROMPT + DECODED]
    tokens = llm.generate(ids, max_tokens=0, echo=True, return_experts=True).experts
    chunks = [tokens[:PROMPT], *([token] for token in tokens[PROMPT:])]
    return [
        (layer, Counter(chain(*choices)), len(chunk) == 1)
        for chunk in chunks
        for layer, choices in enumerate(zip(*chunk, strict=True))
    ]


def ours(steps: list[Step], shape: tuple[int, int], slots: int) -> Misses:
    residency, misses = EvictionPolicy(*shape, len(steps[-1][1]), slots), []
    for layer, rows, _ in steps:
        missing = residency.record_access(layer, rows)
        held = [(layer, expert) for expert in rows if expert not in missing]
        residency.admit([(layer, expert) for expert in missing], held)
        misses.append(len(missing))
    return misses


def least_recent(steps: list[Step], _: tuple[int, int], slots: int) -> Misses:
    cache, misses = OrderedDict(), []
    for layer, rows, _ in steps:
        misses.append(sum((layer, expert) not in cache for expert in rows))
        for expert in rows:
            cache[layer, expert] = cache.pop((layer, expert), True)
        while len(cache) > slots:
            cache.popitem(last=False)
    return misses


def by_worth(
    steps: list[Step], shape: tuple[int, int], slots: int, worth: Callable[[int], np.ndarray]
) -> Misses:
    """`worth` gives every expert's after a step. The least worthy that is not in use goes."""
    held, misses = np.zeros(shape, bool), []
    for index, (layer, rows, _) in enumerate(steps):
        misses.append(len(rows) - int(held[layer, list(rows)].sum()))
        held[layer, list(rows)] = False
        values = np.where(held, worth(index), np.inf).ravel()
        held.flat[values.argsort()[: max(held.sum() + len(rows) - slots, 0)]] = False
        held[layer, list(rows)] = True
    return misses


def least_frequent(steps: list[Step], shape: tuple[int, int], slots: int) -> Misses:
    counts = np.zeros(shape)

    def worth(index: int) -> np.ndarray:
        layer, rows, _ = steps[index]
        counts[layer, list(rows)] += list(rows.values())
        return counts

    return by_worth(steps, shape, slots, worth)


def optimal(steps: list[Step], shape: tuple[int, int], slots: int) -> Misses:
    """Belady's: the expert whose next use is furthest away goes."""
    next_use, later = np.full(shape, len(steps)), []
    for index, (layer, rows, _) in reversed(list(enumerate(steps))):
        later.append(next_use[layer, list(rows)])
        next_use[layer, list(rows)] = index

    def worth(index: int) -> np.ndarray:
        layer, rows, _ = steps[index]
        next_use[layer, list(rows)] = later.pop()
        return -next_use

    return by_worth(steps, shape, slots, worth)


POLICIES = {
    "Least recently used": least_recent,
    "Least often used": least_frequent,
    "moekit": ours,
    "Optimal": optimal,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path, nargs="+")
    parser.add_argument("-m", "--model", default=moekit.DEFAULT_MODEL)
    args = parser.parse_args()
    llm = moekit.load(args.model)
    steps = [step for text in args.texts for step in steps_of(llm, text)]
    shape, decoding = (llm.config.num_layers, llm.config.num_experts), [step[2] for step in steps]
    needed = llm.config.top_k * sum(decoding)
    header("Hits while decoding", "Room for", *POLICIES)
    for share in (0.125, 0.25, 0.5, 0.75):
        runs = (run(steps, shape, int(share * np.prod(shape))) for run in POLICIES.values())
        row(f"{share:.1%}", *(f"{1 - np.dot(misses, decoding) / needed:.1%}" for misses in runs))


if __name__ == "__main__":
    main()
