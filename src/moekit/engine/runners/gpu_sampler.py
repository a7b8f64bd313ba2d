"""`sampling.choose` for many rows at once, on the GPU, so that only tokens go to the host."""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from moekit.backends.cuda.device import Gpu
from moekit.engine import sampling
from moekit.engine.sampling import SamplingMetadata

STRETCH = 8192
NOT_FINITE = tl.constexpr(sampling.INVALID_TOKEN_ID)


def sample_batch(gpu: Gpu, logits: Tensor, draws: Sequence[SamplingMetadata]) -> Tensor:
    """A token for each row. Penalties change `logits` in place."""
    tokens, vocabulary = logits.new_empty(len(draws), dtype=torch.int64), logits.shape[1]
    if not draws:
        return tokens
    _penalise(gpu, logits, draws)
    table = [
        (0, 0, 0, vocabulary, 1)
        if o.is_greedy
        else (1 / o.temperature, uniform, o.min_p, o.top_k if o.top_k > 0 else vocabulary, o.top_p)
        for o, uniform, *_ in draws
    ]
    settings, last_kept = gpu.upload(torch.tensor(table, dtype=torch.float32)), None
    if any(top_k < vocabulary or top_p < 1 for *_, top_k, top_p in table):
        last_kept = _last_kept(logits, settings[:, :1], settings[:, 3:4], settings[:, 4:])
    stretch = min(triton.next_power_of_2(vocabulary), STRETCH)
    stretches = triton.next_power_of_2(triton.cdiv(vocabulary, stretch))
    _choose[(len(draws),)](
        logits, settings, last_kept, tokens, settings.shape[1], vocabulary, stretch, stretches,
        num_warps=16,
    )  # fmt: skip
    return tokens


def _penalise(gpu: Gpu, logits: Tensor, draws: Sequence[SamplingMetadata]) -> None:
    def joined(parts: list[np.ndarray], dtype: type) -> Tensor:
        return gpu.upload(torch.from_numpy(np.concatenate(parts).astype(dtype)))

    flat, starts = (
        logits.view(-1),
        list(zip(range(0, logits.numel(), logits.shape[1]), draws, strict=True)),
    )
    if any(len(draw.penalized_ids) for draw in draws):
        at = joined([start + draw.penalized_ids for start, draw in starts], np.int64)
        each = [
            np.full(len(draw.penalized_ids), draw.sampling_params.repetition_penalty)
            for draw in draws
        ]
        values = flat[at]
        flat[at] = values * joined(each, np.float32) ** -values.sign()
    if any(len(draw.bias_ids) for draw in draws):
        at = joined([start + draw.bias_ids for start, draw in starts], np.int64)
        flat.index_add_(0, at, joined([draw.bias_values for draw in draws], np.float32))


def _last_kept(logits: Tensor, coldness: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """The least likely token that top-k and then top-p keep."""
    ranked, ids = logits.sort(descending=True, stable=True)
    kept = torch.arange(logits.shape[1], device=logits.device) < top_k
    sums = (((ranked - ranked[:, :1]) * coldness).exp() * kept).cumsum(1, dtype=torch.float64)
    return ids.gather(1, (sums < top_p * sums[:, -1:]).sum(1, keepdim=True))


@triton.jit
def _choose(
    logits: tl.tensor, settings: tl.tensor, last_kept: tl.tensor, tokens: tl.tensor,
    SETTINGS: tl.constexpr, VOCABULARY: tl.constexpr, STRETCH: tl.constexpr,
    STRETCHES: tl.constexpr,
) -> None:  # fmt: skip
    row, offsets = tl.program_id(0).to(tl.int64), tl.arange(0, STRETCH)
    logits, settings = logits + row * VOCABULARY, settings + row * SETTINGS
    coldness, uniform, min_p = tl.load(settings), tl.load(settings + 1), tl.load(settings + 2)

    highest, leaders = tl.full((STRETCH,), -float("inf"), tl.float32), offsets
    for start in range(0, VOCABULARY, STRETCH):
        values = tl.load(logits + start + offsets, start + offsets < VOCABULARY, -float("inf"))
        values = tl.where(values == values, values, float("inf"))  # NaN must not go unnoticed
        leaders, highest = (
            tl.where(values > highest, start + offsets, leaders),
            tl.maximum(highest, values),
        )
    top = tl.max(highest)
    token = tl.min(tl.where(highest == top, leaders, VOCABULARY))

    if tl.abs(top) == float("inf"):
        token = tl.full((), NOT_FINITE, tl.int32)
    elif coldness > 0:
        last = VOCABULARY if last_kept is None else tl.load(last_kept + row)
        floor = -float("inf") if last_kept is None else tl.load(logits + last)
        stretches, sums = tl.arange(0, STRETCHES), tl.zeros((STRETCHES,), tl.float32)
        for start in range(0, VOCABULARY, STRETCH):
            weights = _weights(
                logits, start + offsets, top, coldness, min_p, floor, last, VOCABULARY
            )
            sums = tl.where(stretches == start // STRETCH, tl.sum(weights), sums)
        stretch, left = _invert(sums, uniform * tl.sum(sums))
        ids = stretch * STRETCH + offsets
        within, _ = _invert(
            _weights(logits, ids, top, coldness, min_p, floor, last, VOCABULARY), left
        )
        token = stretch * STRETCH + within
    tl.store(tokens + row, token)


@triton.jit
def _weights(
    logits: tl.tensor, ids: tl.tensor, top: tl.tensor, coldness: tl.tensor, min_p: tl.tensor,
    floor: tl.tensor, last: tl.tensor, VOCABULARY: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    values = tl.load(logits + ids, ids < VOCABULARY, -float("inf"))
    weights = tl.exp((values - top) * coldness)
    kept = (weights >= min_p) & ((values > floor) | ((values == floor) & (ids <= last)))
    return tl.where(kept, weights, 0.0)


@triton.jit
def _invert(weights: tl.tensor, target: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The entry in which the cumulative sum passes `target`, and how far in. Never an empty one."""
    entries, before = tl.arange(0, weights.shape[0]), tl.cumsum(weights, 0) - weights
    first = tl.min(tl.where(weights > 0, entries, weights.shape[0] - 1))
    entry = tl.max(tl.where((weights > 0) & (before <= target), entries, first))
    return entry, target - tl.sum(tl.where(entries == entry, before, 0.0))
