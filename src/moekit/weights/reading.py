"""Reads that go on while the cores compute.

They are direct: large, several at a time, and with no second copy in the system's page cache.
"""

import fcntl
import mmap
import os
import weakref
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np

SECTOR = 4096
THREADS = 8
MOST_AT_ONCE = 2**28
"""Bytes. Few large reads at a time keep the disk as busy, and let the first of them end sooner."""

Tag = TypeVar("Tag")


class Reader(Generic[Tag]):
    def __init__(self, path: Path, usual_size: int) -> None:
        self._file = os.open(path, os.O_RDONLY)
        usual = fcntl.fcntl(self._file, fcntl.F_GETFL)
        try:
            fcntl.fcntl(self._file, fcntl.F_SETFL, usual | os.O_DIRECT)
            os.preadv(self._file, [aligned(SECTOR).data], 0)
        except (AttributeError, OSError):  # some systems and file systems have no direct reads
            fcntl.fcntl(self._file, fcntl.F_SETFL, usual)
        weakref.finalize(self, os.close, self._file).atexit = False
        self._pool = ThreadPoolExecutor(min(max(MOST_AT_ONCE // usual_size, 2), THREADS))
        self._running: deque[tuple[Tag, Future[str]]] = deque()

    def start(self, tag: Tag, buffer: np.ndarray, offset: int) -> None:
        self._running.append((tag, self._pool.submit(self._read, buffer, offset)))

    def finished(self, wait: bool) -> list[tuple[Tag, str]]:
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
