"""Batched sampling on the GPU, so that only tokens go to the host. It mirrors `sample_token`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from moekit.backends.cuda.device import Gpu
from moekit.engine import sampling
from moekit.engine.sampling import SamplingMetadata

MAX_BLOCK_SIZE = 8192
INVALID_TOKEN_ID = tl.constexpr(sampling.INVALID_TOKEN_ID)


class _RowParams(NamedTuple):
    """One row of the uploaded table of sampling parameters. The kernel relies on this order."""

    inv_temperature: float  # 0 means greedy.
    uniform: float
    min_p: float
    top_k: int
    top_p: float


def sample_batch(gpu: Gpu, logits: Tensor, metadata: Sequence[SamplingMetadata]) -> Tensor:
    """Sample a token for each row. Penalties and biases change `logits` in place."""
    token_ids = logits.new_empty(len(metadata), dtype=torch.int64)
    if not metadata:
        return token_ids
    vocab_size = logits.shape[1]
    _apply_penalties(gpu, logits, metadata)
    rows = [_get_row_params(each, vocab_size) for each in metadata]
    params = gpu.upload(torch.tensor(rows, dtype=torch.float32))
    cutoff_ids = None
    if any(row.top_k < vocab_size or row.top_p < 1 for row in rows):
        inv_temperature, _, _, top_k, top_p = params.split(1, dim=1)
        cutoff_ids = _find_cutoff_ids(logits, inv_temperature, top_k, top_p)
    block_size = min(triton.next_power_of_2(vocab_size), MAX_BLOCK_SIZE)
    num_blocks = triton.next_power_of_2(triton.cdiv(vocab_size, block_size))
    _sample_kernel[(len(metadata),)](
        logits, params, cutoff_ids, token_ids, params.shape[1], vocab_size, block_size, num_blocks,
        num_warps=16,
    )  # fmt: skip
    return token_ids


def _get_row_params(metadata: SamplingMetadata, vocab_size: int) -> _RowParams:
    params = metadata.sampling_params
    if params.is_greedy:
        return _RowParams(inv_temperature=0, uniform=0, min_p=0, top_k=vocab_size, top_p=1)
    top_k = params.top_k if params.top_k > 0 else vocab_size
    return _RowParams(1 / params.temperature, metadata.uniform, params.min_p, top_k, params.top_p)


def _apply_penalties(gpu: Gpu, logits: Tensor, metadata: Sequence[SamplingMetadata]) -> None:
    def upload(arrays: list[np.ndarray], dtype: type) -> Tensor:
        return gpu.upload(torch.from_numpy(np.concatenate(arrays).astype(dtype)))

    flat_logits = logits.view(-1)
    rows = list(zip(range(0, logits.numel(), logits.shape[1]), metadata, strict=True))
    if any(len(each.penalized_ids) for each in metadata):
        indices = upload([offset + each.penalized_ids for offset, each in rows], np.int64)
        penalties = [
            np.full(len(each.penalized_ids), each.sampling_params.repetition_penalty)
            for each in metadata
        ]
        values = flat_logits[indices]
        flat_logits[indices] = values * upload(penalties, np.float32) ** -values.sign()
    if any(len(each.bias_ids) for each in metadata):
        indices = upload([offset + each.bias_ids for offset, each in rows], np.int64)
        biases = upload([each.bias_values for each in metadata], np.float32)
        flat_logits.index_add_(0, indices, biases)


def _find_cutoff_ids(
    logits: Tensor, inv_temperature: Tensor, top_k: Tensor, top_p: Tensor
) -> Tensor:
    """Return each row's least likely token among those that top-k and then top-p keep."""
    sorted_logits, sorted_ids = logits.sort(descending=True, stable=True)
    in_top_k = torch.arange(logits.shape[1], device=logits.device) < top_k
    probs = ((sorted_logits - sorted_logits[:, :1]) * inv_temperature).exp() * in_top_k
    cdf = probs.cumsum(1, dtype=torch.float64)
    return sorted_ids.gather(1, (cdf < top_p * cdf[:, -1:]).sum(1, keepdim=True))


@triton.jit
def _sample_kernel(
    logits: tl.tensor, params_ptr: tl.tensor, cutoff_ids: tl.tensor, token_ids: tl.tensor,
    NUM_PARAMS: tl.constexpr, VOCAB_SIZE: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    NUM_BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    """Sample one row by inverse transform sampling, first over blocks and then within one."""
    row = tl.program_id(0).to(tl.int64)
    offsets = tl.arange(0, BLOCK_SIZE)
    logits += row * VOCAB_SIZE
    params_ptr += row * NUM_PARAMS
    inv_temperature = tl.load(params_ptr)
    uniform = tl.load(params_ptr + 1)
    min_p = tl.load(params_ptr + 2)

    lane_max = tl.full((BLOCK_SIZE,), -float("inf"), tl.float32)
    lane_argmax = offsets
    for start in range(0, VOCAB_SIZE, BLOCK_SIZE):
        values = tl.load(logits + start + offsets, start + offsets < VOCAB_SIZE, -float("inf"))
        values = tl.where(values == values, values, float("inf"))  # A NaN must not go unnoticed.
        lane_argmax = tl.where(values > lane_max, start + offsets, lane_argmax)
        lane_max = tl.maximum(lane_max, values)
    max_logit = tl.max(lane_max)
    token_id = tl.min(tl.where(lane_max == max_logit, lane_argmax, VOCAB_SIZE))

    if tl.abs(max_logit) == float("inf"):
        token_id = tl.full((), INVALID_TOKEN_ID, tl.int32)
    elif inv_temperature > 0:
        cutoff_id = VOCAB_SIZE if cutoff_ids is None else tl.load(cutoff_ids + row)
        cutoff_logit = -float("inf") if cutoff_ids is None else tl.load(logits + cutoff_id)
        blocks = tl.arange(0, NUM_BLOCKS)
        block_sums = tl.zeros((NUM_BLOCKS,), tl.float32)
        for start in range(0, VOCAB_SIZE, BLOCK_SIZE):
            probs = _load_probs(
                logits, start + offsets, max_logit, inv_temperature, min_p, cutoff_logit, cutoff_id,
                VOCAB_SIZE,
            )  # fmt: skip
            block_sums = tl.where(blocks == start // BLOCK_SIZE, tl.sum(probs), block_sums)
        block, remainder = _invert_cdf(block_sums, uniform * tl.sum(block_sums))
        ids = block * BLOCK_SIZE + offsets
        block_probs = _load_probs(
            logits, ids, max_logit, inv_temperature, min_p, cutoff_logit, cutoff_id, VOCAB_SIZE
        )
        index, _ = _invert_cdf(block_probs, remainder)
        token_id = block * BLOCK_SIZE + index
    tl.store(token_ids + row, token_id)


@triton.jit
def _load_probs(
    logits: tl.tensor, ids: tl.tensor, max_logit: tl.tensor, inv_temperature: tl.tensor,
    min_p: tl.tensor, cutoff_logit: tl.tensor, cutoff_id: tl.tensor, VOCAB_SIZE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return unnormalised probabilities, which are 0 for tokens that a filter removes."""
    values = tl.load(logits + ids, ids < VOCAB_SIZE, -float("inf"))
    probs = tl.exp((values - max_logit) * inv_temperature)
    within_cutoff = (values > cutoff_logit) | ((values == cutoff_logit) & (ids <= cutoff_id))
    return tl.where((probs >= min_p) & within_cutoff, probs, 0.0)


@triton.jit
def _invert_cdf(probs: tl.tensor, target: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the index at which the cumulative sum passes `target`, and what is left of `target`.

    The index never has a probability of 0, whatever the rounding.
    """
    indices = tl.arange(0, probs.shape[0])
    sum_before = tl.cumsum(probs, 0) - probs
    first = tl.min(tl.where(probs > 0, indices, probs.shape[0] - 1))
    index = tl.max(tl.where((probs > 0) & (sum_before <= target), indices, first))
    return index, target - tl.sum(tl.where(indices == index, sum_before, 0.0))
