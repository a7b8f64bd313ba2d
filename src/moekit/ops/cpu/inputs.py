"""The buffers from which a recording reads its batch, and the checks on what goes into them."""

from collections.abc import Iterable

import numpy as np
from torch import Tensor

from moekit.ops.batch import Batch
from moekit.ops.cpu.arguments import Rows
from moekit.ops.cpu.buffers import Deferred, allocate
from moekit.ops.cpu.layout import PAGE


class Inputs:
    def __init__(self, capacity: int, cache: Tensor) -> None:
        self.capacity, self.cache = capacity, cache.numpy()
        self.vocab_size = 2**62  # until an embedding is recorded
        self.tokens, self.sequences, self.wanted_rows = allocate((3, 1), np.int64)
        self.ids, self.positions, self.wanted = allocate((3, capacity), np.int64)
        self.bounds, self.page_bounds = allocate((2, capacity + 1), np.int64)
        self.pages = allocate(capacity * len(cache), np.int64)
        self._counting: dict[int, np.ndarray] = {}

        def column(values: np.ndarray, live: np.ndarray) -> Deferred:
            return Deferred.of(Rows(values[:, None], live, 1, 1), values.shape)

        self.batch = Batch(
            ids=column(self.ids, self.tokens),
            positions=column(self.positions, self.tokens),
            bounds=column(self.bounds, self.sequences),
            wanted=column(self.wanted, self.wanted_rows),
            cache=cache,
        )

    def holds(self, tensors: Iterable[Tensor]) -> bool:
        return any(tensor is field for tensor in tensors for field in vars(self.batch).values())

    def counting(self, length: int) -> np.ndarray:
        return self._counting.setdefault(length, np.arange(length))

    def load(self, batch: Batch) -> None:
        """Take a batch's indices. This is the only way by which one reaches a kernel."""
        if batch.cache is not self.batch.cache or batch.pages is None or batch.page_bounds is None:
            raise ValueError("the batch must use the cache that the step was recorded with")
        ids, positions, bounds = batch.ids.numpy(), batch.positions.numpy(), batch.bounds.numpy()
        pages, page_bounds = batch.pages.numpy(), batch.page_bounds.numpy()
        wanted = np.arange(len(ids)) if batch.wanted is None else batch.wanted.numpy()
        lengths = bounds[1:] - bounds[:-1]

        _check(0 < len(ids) <= self.capacity and len(wanted) <= self.capacity, "number of rows")
        _check(_within(ids, self.vocab_size), "token ids")
        _check(_within(wanted, len(ids)), "wanted rows")
        _check(_within(pages, len(self.cache)) and len(pages) <= len(self.pages), "pages")
        _check(_within(bounds, len(ids) + 1) and len(bounds) > 1, "bounds")
        _check(bounds[0] == 0 and bounds[-1] == len(ids) and lengths.min() > 0, "bounds")
        _check(len(page_bounds) == len(bounds) and _within(page_bounds, len(pages) + 1), "pages")
        _check(len(positions) == len(ids) and positions.min() >= 0, "positions")
        offsets = positions - np.arange(len(ids))
        _check((offsets == offsets[bounds[:-1]].repeat(lengths)).all(), "order of positions")
        room = PAGE * (page_bounds[1:] - page_bounds[:-1])
        _check((positions[bounds[1:] - 1] < room).all(), "positions")

        self.tokens[0], self.sequences[0], self.wanted_rows[0] = len(ids), len(lengths), len(wanted)
        self.ids[: len(ids)], self.positions[: len(ids)] = ids, positions
        self.bounds[: len(bounds)], self.page_bounds[: len(bounds)] = bounds, page_bounds
        self.wanted[: len(wanted)], self.pages[: len(pages)] = wanted, pages


def _within(indices: np.ndarray, stop: int) -> bool:
    """As unsigned numbers, negative indices are too large."""
    return indices.dtype == np.int64 and indices.view(np.uint64).max(initial=0) < stop


def _check(condition: object, what: str) -> None:
    if not condition:
        raise IndexError(f"out of range in this batch: {what}")
