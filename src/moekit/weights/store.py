"""Experts that are read from a file into a pool of slots, as they are needed."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from moekit.errors import MoekitError
from moekit.weights.foresight import Foresight
from moekit.weights.reading import Reader, aligned
from moekit.weights.residency import Key, Residency

NEARLY_ALL = 0.75
"""A step that wakes this share of a layer's experts is taken to need the next layer's too."""

ROOMY = 3
"""Experts are read early only with room for this many layers of them."""


class Records(NamedTuple):
    """One layer's experts, each in `size` bytes."""

    offset: int
    size: int


class ExpertStore:
    def __init__(
        self,
        path: Path,
        records: Sequence[Records],
        residency: Residency,
        foresight: Foresight | None = None,
    ) -> None:
        size = max(each.size for each in records)
        self.pool, self.residency = aligned(residency.room * size).reshape(-1, size), residency
        self._path, self._records, self._foresight = path, records, foresight
        self._reader = Reader[Key](path, size)
        self._coming: set[Key] = set()

    def fetch(self, layer: int, rows: Mapping[int, int], x: np.ndarray) -> Iterator[list[int]]:
        """The experts of `rows` in waves, those in memory first. A wave stays until the next.

        `x` is the layer's input, from which later layers' experts may be read early.
        """
        if not rows:
            return
        waiting = [(layer, expert) for expert in self.residency.observe(layer, rows)]
        left = {(layer, expert) for expert in rows}.difference(waiting)
        has_looked = False
        while left or waiting:
            if waiting:
                started = self._start(waiting, left)
                left, waiting = left.union(started), waiting[len(started) :]
            if not waiting and not has_looked:
                has_looked = True
                self._read_early(layer, rows, x, left)
            self._collect(wait=left <= self._coming)
            if ready := left - self._coming:
                yield [expert for _, expert in ready]
                left -= ready

    def _read_early(
        self, layer: int, rows: Mapping[int, int], x: np.ndarray, busy: set[Key]
    ) -> None:
        slots, expected = self.residency.slots, []
        if len(self.pool) < ROOMY * slots.shape[1]:
            return
        if len(x) == 1 and self._foresight:
            expected = self._foresight.expect(layer, rows, x[0], slots)
        elif len(rows) > NEARLY_ALL * slots.shape[1] and layer + 1 < len(slots):
            keys = [(layer + 1, expert) for expert in range(slots.shape[1])]
            expected, busy = [key for key in keys if slots[key] < 0], busy.union(keys)
        if expected:
            self.residency.early.update(self._start(expected, busy))

    def _start(self, keys: list[Key], busy: set[Key]) -> list[Key]:
        admitted = self.residency.admit(keys, busy | self._coming)
        self._coming.update(admitted)
        for key in admitted:
            (offset, size), slot = self._records[key[0]], self.pool[self.residency.slots[key]]
            self._reader.start(key, slot[:size], offset + key[1] * size)
        return admitted

    def _collect(self, wait: bool) -> None:
        faults = dict(self._reader.finished(wait))
        while any(faults.values()) and len(faults) < len(self._coming):
            faults |= self._reader.finished(wait=True)  # so that a later step starts clean
        self._coming -= faults.keys()
        for key in filter(faults.get, faults):
            self.residency.forget(key)
        if fault := max(faults.values(), default=""):
            raise MoekitError(
                f"Cannot read an expert from {self._path}: {fault}. "
                "Check the disk, and load the model again."
            )
