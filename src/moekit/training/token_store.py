"""Tokenized examples in a temporary file, so that a corpus may be larger than memory."""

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

BYTES_PER_TOKEN = 4


class TokenStore:
    """An append-only file of int32 token ids, with an index of its examples in memory.

    A sequence is a span of the file, and an example is one or more consecutive sequences. Examples
    with the same group hash must stay on one side of the held-out split.
    """

    def __init__(self) -> None:
        with _explain_write_errors():
            # The system's temporary folder may be in memory, so the file goes in the disk cache.
            cache_dir = disk_cache.get_cache_dir()
            cache_dir.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(buffering=0, dir=cache_dir)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.num_tokens = 0
        self.max_token_id = 0
        self.group_hashes = array("q")
        self._sequence_starts = array("q")
        self._sequence_stops = array("q")
        self._example_indptr = array("q", [0])  # Example i has the sequences from [i] to [i + 1].
        self._digest = hashlib.sha256()

    def __len__(self) -> int:
        return len(self.group_hashes)

    def __getitem__(self, index: int) -> Example:
        return [
            self._read(self._sequence_starts[sequence], self._sequence_stops[sequence])
            for sequence in range(self._example_indptr[index], self._example_indptr[index + 1])
        ]

    @property
    def fingerprint(self) -> str:
        """A hash of the tokens, and of their division into sequences and examples."""
        digest = self._digest.copy()
        digest.update(self._sequence_stops.tobytes() + self._example_indptr.tobytes())
        return digest.hexdigest()[:20]

    @property
    def example_lengths(self) -> np.ndarray:
        """The number of input tokens in each example."""
        lengths = np.asarray(self._sequence_stops) - np.asarray(self._sequence_starts) - 1
        return np.add.reduceat(lengths, np.asarray(self._example_indptr)[:-1])

    def add_examples(self, group_key: str, examples: list[Example]) -> None:
        """Add the examples of one record. Records with the same `group_key` form a group."""
        group_hash = _hash_group_key(group_key.encode(errors="replace"))
        for example in examples:
            for sequence in example:
                self._sequence_starts.append(self.num_tokens)
                self.write_tokens(sequence)
                self._sequence_stops.append(self.num_tokens)
            self._end_example(group_hash)

    def write_tokens(self, ids: np.ndarray) -> None:
        """Append tokens to the file, without making an example of them."""
        unwritten = ids.data.cast("B") if len(ids) else b""
        with _explain_write_errors():
            while unwritten:
                num_written = self._file.write(unwritten)
                unwritten = unwritten[num_written:]
        self._digest.update(ids.data)
        self.num_tokens += len(ids)
        self.max_token_id = max(self.max_token_id, ids.max(initial=0), ~ids.min(initial=0))

    def add_windows(self, first_token: int, window_length: int) -> None:
        """Split the tokens from `first_token` onwards into examples.

        Each window also includes the next window's first token, as its last label.
        """
        for start in range(first_token, self.num_tokens - 1, window_length):
            stop = min(start + window_length + 1, self.num_tokens)
            self._sequence_starts.append(start)
            self._sequence_stops.append(stop)
            self._end_example(_hash_group_key(self._read(start, stop).tobytes()))

    def _end_example(self, group_hash: int) -> None:
        self._example_indptr.append(len(self._sequence_starts))
        self.group_hashes.append(group_hash)

    def _read(self, start: int, stop: int) -> np.ndarray:
        num_bytes = (stop - start) * BYTES_PER_TOKEN
        data = os.pread(self._file.fileno(), num_bytes, start * BYTES_PER_TOKEN)
        return np.frombuffer(data, np.int32)


def _hash_group_key(key: bytes) -> int:
    return int.from_bytes(hashlib.sha256(key).digest()[:7])


@contextmanager
def _explain_write_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MoekitError(
            f"Cannot write the tokenized data to {disk_cache.get_cache_dir()} ({error.strerror}). "
            "Make room there, or set MOEKIT_CACHE to another folder."
        ) from error
