"""The buffers from which a recording reads its batch, and the checks on what goes into them."""

from collections.abc import Iterable
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from moekit.backends.cpu.buffers import SymbolicTensor, aligned_zeros
from moekit.backends.cpu.kernel_args import RowBuffer
from moekit.ops import PAGE_SIZE
from moekit.ops.batch import Batch, RoutingLimits, RoutingOverride
from moekit.ops.kv_cache import KVCache


class GraphInputs:
    def __init__(self, capacity: int, cache: KVCache | None, limits: RoutingLimits | None) -> None:
        self.max_num_tokens, self.num_pages = capacity, cache.num_pages if cache else 0
        self.vocab_size = 2**62  # until an embedding is recorded
        self.num_tokens, self.num_sequences, self.num_logits = aligned_zeros((3, 1), np.int64)
        self.input_ids, self.positions, self.logits_indices = aligned_zeros((3, capacity), np.int64)
        self.cu_seqlens, self.page_indptr = aligned_zeros((2, capacity + 1), np.int64)
        self.page_table = aligned_zeros(capacity * self.num_pages, np.int64)
        self._counting: dict[int, np.ndarray] = {}

        def column(values: np.ndarray, live: np.ndarray) -> SymbolicTensor:
            return SymbolicTensor.from_rows(RowBuffer(values[:, None], live, 1, 1), values.shape)

        self.rule_indices, steering = aligned_zeros(capacity, np.int64), None
        if limits:
            rules = aligned_zeros((capacity, limits.num_layers, 1 + limits.num_experts), np.uint8)
            steering = RoutingOverride(
                torch.from_numpy(rules),
                column(self.rule_indices, self.num_tokens),
                limits.max_top_k,
            )
        self.batch = Batch(
            input_ids=column(self.input_ids, self.num_tokens),
            positions=column(self.positions, self.num_tokens),
            cu_seqlens=column(self.cu_seqlens, self.num_sequences),
            logits_indices=column(self.logits_indices, self.num_logits),
            kv_cache=cache,
            routing_override=steering,
        )
        self.loaded_batch: Batch | None = None  # The reference fallback reads this.

    def contains_any(self, tensors: Iterable[Tensor]) -> bool:
        fields = *vars(self.batch).values(), *(self.batch.routing_override or ())
        return any(tensor is field for tensor in tensors for field in fields)

    def arange(self, length: int) -> np.ndarray:
        return self._counting.setdefault(length, np.arange(length))

    def load_batch(self, batch: Batch) -> None:
        """Take a batch's indices. This is the only way by which one reaches a kernel.

        They are checked as lists: with the caches cold after a step, NumPy takes far longer.
        """
        if (
            batch.kv_cache is not self.batch.kv_cache
            or batch.page_table is None
            or batch.page_indptr is None
        ):
            raise ValueError("the batch must use the cache that the step was recorded with")
        ids, positions, bounds = (
            batch.input_ids.tolist(),
            batch.positions.tolist(),
            batch.cu_seqlens.tolist(),
        )
        pages, page_bounds = batch.page_table.tolist(), batch.page_indptr.tolist()
        wanted = (
            list(range(len(ids))) if batch.logits_indices is None else batch.logits_indices.tolist()
        )

        _check(
            0 < len(ids) == len(positions) <= self.max_num_tokens >= len(wanted), "number of rows"
        )
        _check(_within(ids, self.vocab_size), "token ids")
        _check(_within(wanted, len(ids)), "wanted rows")
        _check(_within(pages, self.num_pages) and len(pages) <= len(self.page_table), "pages")
        _check(bounds[:1] == [0] and bounds[-1] == len(ids), "bounds")
        _check(len(page_bounds) == len(bounds) and _within(page_bounds, len(pages) + 1), "pages")
        for (start, stop), (first, last) in zip(
            pairwise(bounds), pairwise(page_bounds), strict=True
        ):
            _check(start < stop <= len(ids), "bounds")
            run = range(positions[start], positions[start] + stop - start)
            _check(run.start >= 0 and run.stop <= PAGE_SIZE * (last - first), "positions")
            _check(positions[start:stop] == list(run), "order of positions")

        self.num_tokens[0], self.num_sequences[0], self.num_logits[0] = (
            len(ids),
            len(bounds) - 1,
            len(wanted),
        )
        self.input_ids[: len(ids)], self.positions[: len(ids)] = ids, positions
        self.cu_seqlens[: len(bounds)], self.page_indptr[: len(bounds)] = bounds, page_bounds
        self.logits_indices[: len(wanted)], self.page_table[: len(pages)] = wanted, pages
        self.rule_indices[: len(ids)] = -1
        self.loaded_batch = batch
        if batch.routing_override:
            self._steer(batch.routing_override, len(ids))

    def _steer(self, steering: RoutingOverride, tokens: int) -> None:
        recorded, picks = self.batch.routing_override, steering.rule_indices.numpy()
        if recorded is None or steering.max_top_k > recorded.max_top_k:
            raise ValueError("the step was not recorded for this steering")
        _check(len(picks) == tokens and picks.max() < len(steering.rules), "rules")
        recorded.rules.numpy()[: len(steering.rules)] = steering.rules.numpy()
        self.rule_indices[:tokens] = picks


def _within(indices: list[int], stop: int) -> bool:
    return not indices or (min(indices) >= 0 and max(indices) < stop)


def _check(condition: bool, what: str) -> None:
    if not condition:
        raise IndexError(f"out of range in this batch: {what}")
