"""Encoded examples in a temporary file, so that a corpus may be larger than memory."""

import hashlib
import os
import tempfile
import weakref
from array import array
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from moekit.errors import MoekitError
from moekit.training.encoding import Example
from moekit.utils import disk_cache

TOKEN_BYTES = 4


class TokenStore:
    """An example is a run of sequences, and a sequence is a span of the file's tokens."""

    def __init__(self) -> None:
        with _writing_to_cache():
            disk_cache.get_cache_dir().mkdir(parents=True, exist_ok=True)
            # The system's own temporary folder may be in memory.
            self._file = tempfile.TemporaryFile(buffering=0, dir=disk_cache.get_cache_dir())  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._starts, self._stops, self._firsts = array("q"), array("q"), array("q", [0])
        self.group_hashes = array(
            "q"
        )  # a hash that is equal for examples that must not be split up
        self.num_tokens = self.max_token_id = 0
        self._digest = hashlib.sha256()

    def __len__(self) -> int:
        return len(self.group_hashes)

    def __getitem__(self, index: int) -> Example:
        spans = range(self._firsts[index], self._firsts[index + 1])
        return [self._read(self._starts[span], self._stops[span]) for span in spans]

    def add_examples(self, opening: str, examples: list[Example]) -> None:
        """Add the examples of one record. Those with the same `opening` are a group."""
        group = _hash_group_key(opening.encode(errors="replace"))
        for example in examples:
            for sequence in example:
                self._starts.append(self.num_tokens)
                self.write_tokens(sequence)
                self._stops.append(self.num_tokens)
            self._close(group)

    def write_tokens(self, ids: np.ndarray) -> None:
        unwritten = ids.data.cast("B") if len(ids) else b""
        with _writing_to_cache():
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]
        self._digest.update(ids.data)
        self.num_tokens += len(ids)
        self.max_token_id = max(self.max_token_id, ids.max(initial=0), ~ids.min(initial=0))

    def add_windows(self, first: int, length: int) -> None:
        """Make examples of the tokens from `first` on. Each ends with the next one's first."""
        for start in range(first, self.num_tokens - 1, length):
            self._starts.append(start)
            self._stops.append(min(start + length + 1, self.num_tokens))
            self._close(_hash_group_key(self._read(start, self._stops[-1]).tobytes()))

    @property
    def fingerprint(self) -> str:
        digest = self._digest.copy()
        digest.update(self._stops.tobytes() + self._firsts.tobytes())
        return digest.hexdigest()[:20]

    @property
    def example_lengths(self) -> np.ndarray:
        """Each example's tokens."""
        sizes = np.asarray(self._stops) - np.asarray(self._starts) - 1
        return np.add.reduceat(sizes, np.asarray(self._firsts)[:-1])

    def _close(self, group: int) -> None:
        self._firsts.append(len(self._starts))
        self.group_hashes.append(group)

    def _read(self, start: int, stop: int) -> np.ndarray:
        data = os.pread(self._file.fileno(), (stop - start) * TOKEN_BYTES, start * TOKEN_BYTES)
        return np.frombuffer(data, np.int32)


def _hash_group_key(key: bytes) -> int:
    return int.from_bytes(hashlib.sha256(key).digest()[:7])


@contextmanager
def _writing_to_cache() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MoekitError(
            f"Cannot write the tokenized data to {disk_cache.get_cache_dir()} ({error.strerror}). "
            "Make room there, or set MOEKIT_CACHE to another folder."
        ) from error
