"""Encoded examples in a temporary file, so that a corpus may be larger than memory."""

import hashlib
import os
import tempfile
import weakref
from array import array
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from moekit import disk_cache
from moekit.errors import MoekitError
from moekit.training.encoding import Example

TOKEN_BYTES = 4


class Store:
    """An example is a run of sequences, and a sequence is a span of the file's tokens."""

    def __init__(self) -> None:
        with _writing_to_cache():
            disk_cache.folder().mkdir(parents=True, exist_ok=True)
            # The system's own temporary folder may be in memory.
            self._file = tempfile.TemporaryFile(buffering=0, dir=disk_cache.folder())  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._starts, self._stops, self._firsts = array("q"), array("q"), array("q", [0])
        self.groups = array("q")  # a hash that is equal for examples that must not be split up
        self.tokens = self.largest_id = 0
        self._digest = hashlib.sha256()

    def __len__(self) -> int:
        return len(self.groups)

    def __getitem__(self, index: int) -> Example:
        spans = range(self._firsts[index], self._firsts[index + 1])
        return [self._read(self._starts[span], self._stops[span]) for span in spans]

    def extend(self, opening: str, examples: list[Example]) -> None:
        """Add the examples of one record. Those with the same `opening` are a group."""
        group = _group_of(opening.encode(errors="replace"))
        for example in examples:
            for sequence in example:
                self._starts.append(self.tokens)
                self.write(sequence)
                self._stops.append(self.tokens)
            self._close(group)

    def write(self, ids: np.ndarray) -> None:
        unwritten = ids.data.cast("B") if len(ids) else b""
        with _writing_to_cache():
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]
        self._digest.update(ids.data)
        self.tokens += len(ids)
        self.largest_id = max(self.largest_id, ids.max(initial=0), ~ids.min(initial=0))

    def cut_windows(self, first: int, length: int) -> None:
        """Make examples of the tokens from `first` on. Each ends with the next one's first."""
        for start in range(first, self.tokens - 1, length):
            self._starts.append(start)
            self._stops.append(min(start + length + 1, self.tokens))
            self._close(_group_of(self._read(start, self._stops[-1]).tobytes()))

    @property
    def fingerprint(self) -> str:
        digest = self._digest.copy()
        digest.update(self._stops.tobytes() + self._firsts.tobytes())
        return digest.hexdigest()[:20]

    @property
    def lengths(self) -> np.ndarray:
        """Each example's tokens."""
        sizes = np.asarray(self._stops) - np.asarray(self._starts) - 1
        return np.add.reduceat(sizes, np.asarray(self._firsts)[:-1])

    def _close(self, group: int) -> None:
        self._firsts.append(len(self._starts))
        self.groups.append(group)

    def _read(self, start: int, stop: int) -> np.ndarray:
        data = os.pread(self._file.fileno(), (stop - start) * TOKEN_BYTES, start * TOKEN_BYTES)
        return np.frombuffer(data, np.int32)


def _group_of(key: bytes) -> int:
    return int.from_bytes(hashlib.sha256(key).digest()[:7])


@contextmanager
def _writing_to_cache() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MoekitError(
            f"Cannot write the tokenized data to {disk_cache.folder()} ({error.strerror}). "
            "Make room there, or set MOEKIT_CACHE to another folder."
        ) from error
