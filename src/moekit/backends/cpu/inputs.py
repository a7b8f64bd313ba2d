"""The static input buffers of a CPU graph, and the bounds checks on what is copied into them."""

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
    """A graph is captured on the symbolic `batch`, and `load_batch` fills it for each replay."""

    def __init__(
        self, max_num_tokens: int, kv_cache: KVCache | None, routing_limits: RoutingLimits | None
    ) -> None:
        self.max_num_tokens = max_num_tokens
        self.num_pages = kv_cache.num_pages if kv_cache else 0
        self.vocab_size = 2**62  # Capturing an embedding lowers this.
        self.num_tokens, self.num_sequences, self.num_logits = aligned_zeros((3, 1), np.int64)
        self.input_ids = aligned_zeros(max_num_tokens, np.int64)
        self.positions = aligned_zeros(max_num_tokens, np.int64)
        self.logits_indices = aligned_zeros(max_num_tokens, np.int64)
        self.rule_indices = aligned_zeros(max_num_tokens, np.int64)
        self.cu_seqlens = aligned_zeros(max_num_tokens + 1, np.int64)
        self.page_indptr = aligned_zeros(max_num_tokens + 1, np.int64)
        self.page_table = aligned_zeros(max_num_tokens * self.num_pages, np.int64)
        self._aranges: dict[int, np.ndarray] = {}

        override = None
        if routing_limits:
            shape = max_num_tokens, routing_limits.num_layers, 1 + routing_limits.num_experts
            override = RoutingOverride(
                rules=torch.from_numpy(aligned_zeros(shape, np.uint8)),
                rule_indices=_as_column(self.rule_indices, self.num_tokens),
                max_top_k=routing_limits.max_top_k,
            )
        self.batch = Batch(
            input_ids=_as_column(self.input_ids, self.num_tokens),
            positions=_as_column(self.positions, self.num_tokens),
            cu_seqlens=_as_column(self.cu_seqlens, self.num_sequences),
            logits_indices=_as_column(self.logits_indices, self.num_logits),
            kv_cache=kv_cache,
            routing_override=override,
        )
        self.loaded_batch: Batch | None = None  # The reference fallback reads this.

    def contains_any(self, tensors: Iterable[Tensor]) -> bool:
        """Return whether any of `tensors` is a field of the symbolic batch."""
        fields = *vars(self.batch).values(), *(self.batch.routing_override or ())
        return any(tensor is field for tensor in tensors for field in fields)

    def arange(self, length: int) -> np.ndarray:
        """Return `np.arange(length)`, as one array that all layers share."""
        return self._aranges.setdefault(length, np.arange(length))

    def load_batch(self, batch: Batch) -> None:
        """Check a batch's indices and copy them in. They reach a kernel in no other way.

        The checks use lists, because NumPy is far slower with the CPU's caches cold after a step.
        """
        if (
            batch.kv_cache is not self.batch.kv_cache
            or batch.page_table is None
            or batch.page_indptr is None
        ):
            raise ValueError("the batch must use the KV cache that the graph was captured with")
        input_ids = batch.input_ids.tolist()
        positions = batch.positions.tolist()
        cu_seqlens = batch.cu_seqlens.tolist()
        page_table = batch.page_table.tolist()
        page_indptr = batch.page_indptr.tolist()
        num_tokens = len(input_ids)
        if batch.logits_indices is None:
            logits_indices = list(range(num_tokens))
        else:
            logits_indices = batch.logits_indices.tolist()

        _check(0 < num_tokens <= self.max_num_tokens, "the number of tokens")
        _check(len(positions) == num_tokens, "the number of positions")
        _check(_all_below(input_ids, self.vocab_size), "input_ids")
        _check(len(logits_indices) <= self.max_num_tokens, "the number of logits_indices")
        _check(_all_below(logits_indices, num_tokens), "logits_indices")
        _check(len(page_table) <= len(self.page_table), "the length of page_table")
        _check(_all_below(page_table, self.num_pages), "page_table")
        _check(cu_seqlens[:1] == [0] and cu_seqlens[-1] == num_tokens, "cu_seqlens")
        _check(len(page_indptr) == len(cu_seqlens), "the length of page_indptr")
        _check(_all_below(page_indptr, len(page_table) + 1), "page_indptr")
        sequences = zip(pairwise(cu_seqlens), pairwise(page_indptr), strict=True)
        for (start, stop), (page_start, page_stop) in sequences:
            _check(start < stop <= num_tokens, "cu_seqlens")
            expected = range(positions[start], positions[start] + stop - start)
            max_length = PAGE_SIZE * (page_stop - page_start)
            _check(expected.start >= 0 and expected.stop <= max_length, "positions")
            _check(positions[start:stop] == list(expected), "the order of positions")

        self.num_tokens[0] = num_tokens
        self.num_sequences[0] = len(cu_seqlens) - 1
        self.num_logits[0] = len(logits_indices)
        self.input_ids[:num_tokens] = input_ids
        self.positions[:num_tokens] = positions
        self.cu_seqlens[: len(cu_seqlens)] = cu_seqlens
        self.page_indptr[: len(page_indptr)] = page_indptr
        self.logits_indices[: len(logits_indices)] = logits_indices
        self.page_table[: len(page_table)] = page_table
        self.rule_indices[:num_tokens] = -1
        self.loaded_batch = batch
        if batch.routing_override:
            self._load_routing_override(batch.routing_override, num_tokens)

    def _load_routing_override(self, override: RoutingOverride, num_tokens: int) -> None:
        captured = self.batch.routing_override
        if captured is None or override.max_top_k > captured.max_top_k:
            raise ValueError("the graph was not captured for this routing override")
        rule_indices = override.rule_indices.numpy()
        num_rules = len(override.rules)
        _check(len(rule_indices) == num_tokens and rule_indices.max() < num_rules, "rule_indices")
        captured.rules.numpy()[:num_rules] = override.rules.numpy()
        self.rule_indices[:num_tokens] = rule_indices


def _as_column(values: np.ndarray, num_rows: np.ndarray) -> SymbolicTensor:
    rows = RowBuffer(values=values[:, None], num_rows=num_rows, width=1, stride=1)
    return SymbolicTensor.from_rows(rows, values.shape)


def _all_below(indices: list[int], stop: int) -> bool:
    """Return whether every index is in `range(stop)`."""
    return not indices or (min(indices) >= 0 and max(indices) < stop)


def _check(condition: bool, what: str) -> None:
    if not condition:
        raise IndexError(f"out of range in this batch: {what}")
