"""Expert offload to disk: a cache that reads experts from a file into slots as they are needed.

Reads are asynchronous, so they overlap computation. They use direct I/O where the system has it,
which avoids a second copy in the operating system's page cache.
"""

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

SECTOR_SIZE = 4096
"""Direct reads need offsets and sizes that are multiples of this."""

MAX_READ_THREADS = 8

MAX_BYTES_IN_FLIGHT = 2**28
"""A few large reads keep the disk as busy as many would, and the first of them ends sooner."""

PREFETCH_LAYER_THRESHOLD = 0.75
"""A step that uses more than this fraction of a layer's experts prefetches all of the next's."""

MIN_LAYERS_TO_PREFETCH = 3
"""Experts are prefetched only if the slots can hold this many whole layers."""

Tag = TypeVar("Tag")


class LayerExtent(NamedTuple):
    """Where one layer's experts lie in the file, one after another."""

    offset: int
    expert_bytes: int


class DiskExpertCache:
    """Holds some experts in `slot_buffer`. `policy.slot_table` says which slot each one is in."""

    def __init__(
        self,
        path: Path,
        extents: Sequence[LayerExtent],
        policy: EvictionPolicy,
        prefetcher: ExpertPrefetcher | None = None,
    ) -> None:
        slot_bytes = max(extent.expert_bytes for extent in extents)
        self.slot_buffer = allocate_aligned(policy.num_slots * slot_bytes).reshape(-1, slot_bytes)
        self.policy = policy
        self._path = path
        self._extents = extents
        self._prefetcher = prefetcher
        self._reader = AsyncFileReader[ExpertKey](path, slot_bytes)
        self._in_flight: set[ExpertKey] = set()

    def fetch(
        self, layer: int, token_counts: Mapping[int, int], x: np.ndarray
    ) -> Iterator[list[int]]:
        """Yield a layer's active experts in groups as they arrive, starting with those in memory.

        A group keeps its slots until the next one is requested. `token_counts` maps each active
        expert to its number of tokens. `x` is the layer's input, from which later layers' experts
        may be predicted and prefetched.
        """
        if not token_counts:
            return
        without_slot = [(layer, e) for e in self.policy.record_access(layer, token_counts)]
        with_slot = {(layer, expert) for expert in token_counts}.difference(without_slot)
        has_prefetched = False
        while with_slot or without_slot:
            if without_slot:
                started = self._start_reads(without_slot, pinned=with_slot)
                with_slot = with_slot.union(started)
                without_slot = without_slot[len(started) :]
            if not without_slot and not has_prefetched:
                has_prefetched = True
                self._prefetch(layer, token_counts, x, pinned=with_slot)
            self._finish_reads(wait=with_slot <= self._in_flight)
            if ready := with_slot - self._in_flight:
                yield [expert for _, expert in ready]
                with_slot -= ready

    def _prefetch(
        self, layer: int, token_counts: Mapping[int, int], x: np.ndarray, pinned: set[ExpertKey]
    ) -> None:
        slot_table = self.policy.slot_table
        num_layers, num_experts = slot_table.shape
        if len(self.slot_buffer) < MIN_LAYERS_TO_PREFETCH * num_experts:
            return
        predicted = []
        if len(x) == 1 and self._prefetcher:
            predicted = self._prefetcher.predict(layer, token_counts, x[0], slot_table)
        elif len(token_counts) > PREFETCH_LAYER_THRESHOLD * num_experts and layer + 1 < num_layers:
            next_layer = [(layer + 1, expert) for expert in range(num_experts)]
            predicted = [key for key in next_layer if slot_table[key] < 0]
            pinned = pinned.union(next_layer)
        if predicted:
            self.policy.prefetched.update(self._start_reads(predicted, pinned))

    def _start_reads(self, keys: list[ExpertKey], pinned: set[ExpertKey]) -> list[ExpertKey]:
        """Start reading as many of `keys` as can get a slot, in order, and return those."""
        admitted = self.policy.admit(keys, pinned | self._in_flight)
        self._in_flight.update(admitted)
        for key in admitted:
            layer, expert = key
            offset, expert_bytes = self._extents[layer]
            slot = self.slot_buffer[self.policy.slot_table[key]]
            self._reader.submit(key, slot[:expert_bytes], offset + expert * expert_bytes)
        return admitted

    def _finish_reads(self, wait: bool) -> None:
        errors = dict(self._reader.poll(wait))
        # After a failure, wait for every other read, so that a later step starts clean.
        while any(errors.values()) and len(errors) < len(self._in_flight):
            errors |= self._reader.poll(wait=True)
        self._in_flight -= errors.keys()
        for key, error in errors.items():
            if error:
                self.policy.evict(key)
        if error := max(errors.values(), default=""):
            raise MoekitError(
                f"Cannot read an expert from {self._path}: {error}. "
                "Check the disk, and load the model again."
            )


class AsyncFileReader(Generic[Tag]):
    """Reads ranges of a file on a pool of threads. The caller identifies each read by a tag."""

    def __init__(self, path: Path, typical_read_bytes: int) -> None:
        self._fd = os.open(path, os.O_RDONLY)
        flags = fcntl.fcntl(self._fd, fcntl.F_GETFL)
        try:
            fcntl.fcntl(self._fd, fcntl.F_SETFL, flags | os.O_DIRECT)
            os.preadv(self._fd, [allocate_aligned(SECTOR_SIZE).data], 0)
        except (AttributeError, OSError):  # Some systems and file systems have no direct I/O.
            fcntl.fcntl(self._fd, fcntl.F_SETFL, flags)
        weakref.finalize(self, os.close, self._fd).atexit = False
        num_threads = min(max(MAX_BYTES_IN_FLIGHT // typical_read_bytes, 2), MAX_READ_THREADS)
        self._pool = ThreadPoolExecutor(num_threads)
        self._pending: deque[tuple[Tag, Future[str]]] = deque()

    def submit(self, tag: Tag, buffer: np.ndarray, offset: int) -> None:
        """Start filling `buffer`, which must be part of the memory from `allocate_aligned`."""
        self._pending.append((tag, self._pool.submit(self._read, buffer, offset)))

    def poll(self, wait: bool) -> list[tuple[Tag, str]]:
        """Return newly finished reads in order, each with an error message or an empty string.

        With `wait`, block until there is at least one, unless no read is pending.
        """
        finished: list[tuple[Tag, str]] = []
        while self._pending:
            tag, future = self._pending[0]
            if not future.done() and (finished or not wait):
                break
            self._pending.popleft()
            finished.append((tag, future.result()))
        return finished

    def _read(self, buffer: np.ndarray, offset: int) -> str:
        try:
            num_bytes = os.preadv(self._fd, [buffer.data], offset)
        except OSError as error:
            return str(error.strerror)
        return "it has been cut off" if num_bytes < len(buffer) else ""


def allocate_aligned(size: int) -> np.ndarray:
    """Allocate memory that is aligned for direct I/O, and is committed only as it is written."""
    mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # Not every system has huge pages.
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapping, np.uint8)


def read_range(path: Path, offset: int, size: int) -> np.ndarray:
    """Read part of a file into aligned memory."""
    data = allocate_aligned(size)
    with path.open("rb") as file:
        file.seek(offset)
        file.readinto(data.data)
    return data
