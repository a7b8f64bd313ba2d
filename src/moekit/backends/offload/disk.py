"""Experts that are read from a file into a pool of slots, as they are needed."""

import fcntl
import mmap
import os
import weakref
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from moekit.backends.offload.policy import EvictionPolicy, ExpertKey, ExpertPrefetcher
from moekit.errors import MoekitError

NEARLY_ALL = 0.75
"""A step that wakes this share of a layer's experts is taken to need the next layer's too."""

ROOMY = 3
"""Experts are read early only with room for this many layers of them."""


class LayerExtent(NamedTuple):
    """One layer's experts, each in `size` bytes."""

    offset: int
    expert_bytes: int


class DiskExpertCache:
    def __init__(
        self,
        path: Path,
        records: Sequence[LayerExtent],
        residency: EvictionPolicy,
        foresight: ExpertPrefetcher | None = None,
    ) -> None:
        size = max(each.expert_bytes for each in records)
        self.slot_buffer, self.policy = (
            allocate_aligned(residency.num_slots * size).reshape(-1, size),
            residency,
        )
        self._path, self._records, self._foresight = path, records, foresight
        self._reader = AsyncFileReader[ExpertKey](path, size)
        self._coming: set[ExpertKey] = set()

    def fetch(self, layer: int, rows: Mapping[int, int], x: np.ndarray) -> Iterator[list[int]]:
        """The experts of `rows` in waves, those in memory first. A wave stays until the next.

        `x` is the layer's input, from which later layers' experts may be read early.
        """
        if not rows:
            return
        waiting = [(layer, expert) for expert in self.policy.record_access(layer, rows)]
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
        self, layer: int, rows: Mapping[int, int], x: np.ndarray, busy: set[ExpertKey]
    ) -> None:
        slots, expected = self.policy.slot_table, []
        if len(self.slot_buffer) < ROOMY * slots.shape[1]:
            return
        if len(x) == 1 and self._foresight:
            expected = self._foresight.predict(layer, rows, x[0], slots)
        elif len(rows) > NEARLY_ALL * slots.shape[1] and layer + 1 < len(slots):
            keys = [(layer + 1, expert) for expert in range(slots.shape[1])]
            expected, busy = [key for key in keys if slots[key] < 0], busy.union(keys)
        if expected:
            self.policy.prefetched.update(self._start(expected, busy))

    def _start(self, keys: list[ExpertKey], busy: set[ExpertKey]) -> list[ExpertKey]:
        admitted = self.policy.admit(keys, busy | self._coming)
        self._coming.update(admitted)
        for key in admitted:
            (offset, size), slot = (
                self._records[key[0]],
                self.slot_buffer[self.policy.slot_table[key]],
            )
            self._reader.submit(key, slot[:size], offset + key[1] * size)
        return admitted

    def _collect(self, wait: bool) -> None:
        faults = dict(self._reader.poll(wait))
        while any(faults.values()) and len(faults) < len(self._coming):
            faults |= self._reader.poll(wait=True)  # so that a later step starts clean
        self._coming -= faults.keys()
        for key in filter(faults.get, faults):
            self.policy.evict(key)
        if fault := max(faults.values(), default=""):
            raise MoekitError(
                f"Cannot read an expert from {self._path}: {fault}. "
                "Check the disk, and load the model again."
            )


# Reads that go on while the cores compute.
#
# They are direct: large, several at a time, and with no second copy in the system's page cache.

SECTOR_SIZE = 4096
THREADS = 8
MOST_AT_ONCE = 2**28
"""Bytes. Few large reads at a time keep the disk as busy, and let the first of them end sooner."""

Tag = TypeVar("Tag")


class AsyncFileReader(Generic[Tag]):
    def __init__(self, path: Path, usual_size: int) -> None:
        self._file = os.open(path, os.O_RDONLY)
        usual = fcntl.fcntl(self._file, fcntl.F_GETFL)
        try:
            fcntl.fcntl(self._file, fcntl.F_SETFL, usual | os.O_DIRECT)
            os.preadv(self._file, [allocate_aligned(SECTOR_SIZE).data], 0)
        except (AttributeError, OSError):  # some systems and file systems have no direct reads
            fcntl.fcntl(self._file, fcntl.F_SETFL, usual)
        weakref.finalize(self, os.close, self._file).atexit = False
        self._pool = ThreadPoolExecutor(min(max(MOST_AT_ONCE // usual_size, 2), THREADS))
        self._running: deque[tuple[Tag, Future[str]]] = deque()

    def submit(self, tag: Tag, buffer: np.ndarray, offset: int) -> None:
        self._running.append((tag, self._pool.submit(self._read, buffer, offset)))

    def poll(self, wait: bool) -> list[tuple[Tag, str]]:
        """Those not yet reported, each with its fault if any. With `wait`, at least one."""
        done: list[tuple[Tag, str]] = []
        while self._running and (self._running[0][1].done() or (wait and not done)):
            tag, future = self._running.popleft()
            done.append((tag, future.result()))
        return done

    def _read(self, buffer: np.ndarray, offset: int) -> str:
        try:
            size = os.preadv(self._file, [buffer.data], offset)
        except OSError as error:
            return str(error.strerror)
        return "it has been cut off" * (size < len(buffer))


def allocate_aligned(size: int) -> np.ndarray:
    """Memory that direct reads can fill, and that is taken only as they do."""
    mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # not every system has huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapping, np.uint8)


def read_range(path: Path, offset: int, size: int) -> np.ndarray:
    data = allocate_aligned(size)
    with path.open("rb") as file:
        file.seek(offset)
        file.readinto(data.data)
    return data
