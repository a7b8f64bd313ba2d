"""The buffers from which a recording reads its batch, and the checks on what goes into them."""

from collections.abc import Iterable
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from moekit.ops import PAGE
from moekit.ops.batch import Batch, Steering, SteeringLimits
from moekit.ops.cpu.arguments import Rows
from moekit.ops.cpu.buffers import Deferred, allocate


class Inputs:
    def __init__(self, capacity: int, cache: Tensor, limits: SteeringLimits | None) -> None:
        self.capacity, self.cache = capacity, cache.numpy()
        self.vocab_size = 2**62  # until an embedding is recorded
        self.tokens, self.sequences, self.wanted_rows = allocate((3, 1), np.int64)
        self.ids, self.positions, self.wanted = allocate((3, capacity), np.int64)
        self.bounds, self.page_bounds = allocate((2, capacity + 1), np.int64)
        self.pages = allocate(capacity * len(cache), np.int64)
        self._counting: dict[int, np.ndarray] = {}

        def column(values: np.ndarray, live: np.ndarray) -> Deferred:
            return Deferred.of(Rows(values[:, None], live, 1, 1), values.shape)

        self.picks, steering = allocate(capacity, np.int64), None
        if limits:
            rules = allocate((capacity, limits.layers, 1 + limits.experts), np.uint8)
            steering = Steering(
                torch.from_numpy(rules), column(self.picks, self.tokens), limits.most
            )
        self.batch = Batch(
            ids=column(self.ids, self.tokens),
            positions=column(self.positions, self.tokens),
            bounds=column(self.bounds, self.sequences),
            wanted=column(self.wanted, self.wanted_rows),
            cache=cache,
            steering=steering,
        )

    def holds(self, tensors: Iterable[Tensor]) -> bool:
        fields = *vars(self.batch).values(), *(self.batch.steering or ())
        return any(tensor is field for tensor in tensors for field in fields)

    def counting(self, length: int) -> np.ndarray:
        return self._counting.setdefault(length, np.arange(length))

    def load(self, batch: Batch) -> None:
        """Take a batch's indices. This is the only way by which one reaches a kernel.

        They are checked as lists: with the caches cold after a step, NumPy takes far longer.
        """
        if batch.cache is not self.batch.cache or batch.pages is None or batch.page_bounds is None:
            raise ValueError("the batch must use the cache that the step was recorded with")
        ids, positions, bounds = batch.ids.tolist(), batch.positions.tolist(), batch.bounds.tolist()
        pages, page_bounds = batch.pages.tolist(), batch.page_bounds.tolist()
        wanted = list(range(len(ids))) if batch.wanted is None else batch.wanted.tolist()

        _check(0 < len(ids) == len(positions) <= self.capacity >= len(wanted), "number of rows")
        _check(_within(ids, self.vocab_size), "token ids")
        _check(_within(wanted, len(ids)), "wanted rows")
        _check(_within(pages, len(self.cache)) and len(pages) <= len(self.pages), "pages")
        _check(bounds[:1] == [0] and bounds[-1] == len(ids), "bounds")
        _check(len(page_bounds) == len(bounds) and _within(page_bounds, len(pages) + 1), "pages")
        for (start, stop), (first, last) in zip(
            pairwise(bounds), pairwise(page_bounds), strict=True
        ):
            _check(start < stop <= len(ids), "bounds")
            run = range(positions[start], positions[start] + stop - start)
            _check(run.start >= 0 and run.stop <= PAGE * (last - first), "positions")
            _check(positions[start:stop] == list(run), "order of positions")

        self.tokens[0], self.sequences[0], self.wanted_rows[0] = (
            len(ids),
            len(bounds) - 1,
            len(wanted),
        )
        self.ids[: len(ids)], self.positions[: len(ids)] = ids, positions
        self.bounds[: len(bounds)], self.page_bounds[: len(bounds)] = bounds, page_bounds
        self.wanted[: len(wanted)], self.pages[: len(pages)] = wanted, pages
        self.picks[: len(ids)] = -1
        if batch.steering:
            self._steer(batch.steering, len(ids))

    def _steer(self, steering: Steering, tokens: int) -> None:
        recorded, picks = self.batch.steering, steering.picks.numpy()
        if recorded is None or steering.most > recorded.most:
            raise ValueError("the step was not recorded for this steering")
        _check(len(picks) == tokens and picks.max() < len(steering.rules), "rules")
        recorded.rules.numpy()[: len(steering.rules)] = steering.rules.numpy()
        self.picks[:tokens] = picks


def _within(indices: list[int], stop: int) -> bool:
    return not indices or (min(indices) >= 0 and max(indices) < stop)


def _check(condition: bool, what: str) -> None:
    if not condition:
        raise IndexError(f"out of range in this batch: {what}")
