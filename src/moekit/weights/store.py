"""Experts that are read from a file into a pool of slots, as they are needed.

Reads are direct: large, several at a time, and with no second copy in the system's page cache.
"""

import mmap
import os
import threading
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import NamedTuple

import numpy as np

from moekit.errors import MoekitError
from moekit.weights.residency import Key, Residency

SECTOR = 4096
READERS = 8
PIECE = 2**22
"""The most that one read takes, so that all readers share a large expert and it arrives first."""

NEARLY_ALL = 0.75
"""A step that wakes this share of a layer's experts is taken to need the next layer's too."""


class Records(NamedTuple):
    """One layer's experts, each in `size` bytes."""

    offset: int
    size: int


class Reader:
    """Fills buffers from a file on threads of its own, and reports each with its tag."""

    def __init__(self, path: Path) -> None:
        self.done: SimpleQueue[tuple[Key, OSError | None]] = SimpleQueue()
        self._jobs: SimpleQueue[tuple[Key, np.ndarray, int] | None] = SimpleQueue()
        for _ in range(READERS):
            arguments = _open_direct(path), self._jobs, self.done
            threading.Thread(target=_serve, args=arguments, daemon=True).start()
            weakref.finalize(self, self._jobs.put, None)

    def read(self, tag: Key, buffer: np.ndarray, offset: int) -> int:
        """Returns the number of reports to expect."""
        for start in (starts := range(0, len(buffer), PIECE)):
            self._jobs.put((tag, buffer[start : start + PIECE], offset + start))
        return len(starts)


class ExpertStore:
    def __init__(self, path: Path, records: Sequence[Records], residency: Residency) -> None:
        size = max(each.size for each in records)
        self.pool, self.residency = aligned(residency.room * size).reshape(-1, size), residency
        self._path, self._records, self._experts = path, records, residency.slots.shape[1]
        self._reader = Reader(path)
        self._pieces: Counter[Key] = Counter()  # that are still to come

    def fetch(self, layer: int, rows: Mapping[int, int]) -> Iterator[list[int]]:
        """The experts of `rows` in waves, those in memory first. A wave stays until the next."""
        if not rows:
            return
        waiting = [(layer, expert) for expert in self.residency.observe(layer, rows)]
        left = {(layer, expert) for expert in rows}.difference(waiting)
        upcoming = self._upcoming(layer) if len(rows) > NEARLY_ALL * self._experts else []
        while left or waiting:
            if waiting:
                started = self._start(waiting, left)
                left, waiting = left.union(started), waiting[len(started) :]
            if upcoming and not waiting:
                early = self._start(upcoming, left.union(self._held(layer + 1)))
                self.residency.count(
                    hits=-len(early), misses=len(early)
                )  # they will look like hits
                upcoming = []
            self._collect(wait=left <= self._pieces.keys())
            if ready := left - self._pieces.keys():
                yield [expert for _, expert in ready]
                left -= ready

    def _upcoming(self, layer: int) -> list[Key]:
        if layer + 1 == len(self._records) or len(self.pool) < 3 * self._experts:
            return []
        return [(layer + 1, int(e)) for e in np.flatnonzero(self.residency.slots[layer + 1] < 0)]

    def _held(self, layer: int) -> list[Key]:
        return [(layer, int(e)) for e in np.flatnonzero(self.residency.slots[layer] >= 0)]

    def _start(self, keys: list[Key], busy: set[Key]) -> list[Key]:
        admitted = self.residency.admit(keys, busy | self._pieces.keys())
        for key in admitted:
            (offset, size), slot = self._records[key[0]], self.pool[self.residency.slots[key]]
            self._pieces[key] = self._reader.read(key, slot[:size], offset + key[1] * size)
        return admitted

    def _collect(self, wait: bool) -> None:
        while self._pieces and (wait or not self._reader.done.empty()):
            (key, error), wait = self._reader.done.get(), False
            self._pieces[key] -= 1
            if error:
                self._abandon()
                raise MoekitError(
                    f"Cannot read an expert from {self._path}: {error.strerror}. Check the disk, "
                    "and load the model again."
                ) from error
            if not self._pieces[key]:
                del self._pieces[key]

    def _abandon(self) -> None:
        for _ in range(self._pieces.total()):
            self._reader.done.get()
        for key in self._pieces:
            self.residency.forget(key)
        self._pieces.clear()


def aligned(size: int) -> np.ndarray:
    """Memory that direct reads can fill, and that is taken only as they do."""
    mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # not every system has huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapping, np.uint8)


def read_range(path: Path, offset: int, size: int) -> np.ndarray:
    data = aligned(size)
    with path.open("rb") as file:
        file.seek(offset)
        file.readinto(data.data)
    return data


def _open_direct(path: Path) -> int:
    try:
        return os.open(path, os.O_RDONLY | os.O_DIRECT)
    except (AttributeError, OSError):  # some systems and file systems have no direct reads
        return os.open(path, os.O_RDONLY)


def _serve(
    file: int,
    jobs: SimpleQueue[tuple[Key, np.ndarray, int] | None],
    done: SimpleQueue[tuple[Key, OSError | None]],
) -> None:
    for tag, buffer, offset in iter(jobs.get, None):
        try:
            is_whole = os.preadv(file, [buffer.data], offset) == len(buffer)
            done.put((tag, None if is_whole else OSError(0, "The file has been cut off")))
        except OSError as error:
            done.put((tag, error))
    os.close(file)
