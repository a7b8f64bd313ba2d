"""Admission control: what all requests together may hold, and how much of it one client may."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from moekit.server.errors import ApiError
from moekit.server.protocol import CHOICES

FAIR_SHARE = 0.75
"""Of the queue. The rest is kept free from bulk requests, and from any one of several API keys."""
BULK_ANSWERS = 8
"""A request for more answers than this is a bulk request."""

SMALL_BYTES, LARGE_BYTES = 64 * 2**10, 128 * 2**20
"""Requests past the first size are large, and together they may take the second."""
GRAMMAR_WEIGHT = 8
"""Each answer has its own copy of the compiled grammar, which counts this many times its source."""


class Admission:
    """Only the event loop uses it, so it needs no lock."""

    def __init__(self, max_queue: int, has_several_keys: bool) -> None:
        self._max_queue, self._has_several_keys = max_queue, has_several_keys
        self._answers: Counter[int] = Counter()  # by API key
        self._bytes = 0

    @contextmanager
    def answers(self, count: int, client: int) -> Iterator[None]:
        """Holds places in the queue."""
        if count > (most := min(CHOICES, self._max_queue)):
            message = f"The request asks for {count:,} answers, and the limit is {most}. Split it."
            raise ApiError(400, message, "n")
        queued, own, share = (
            self._answers.total(),
            self._answers[client],
            self._max_queue * FAIR_SHARE,
        )
        if (
            queued + count > self._max_queue
            or (count > BULK_ANSWERS and queued and queued + count > share)
            or (self._has_several_keys and own and own + count > share)
        ):
            raise _busy(f"The queue has no room for {count} more answers.")
        self._answers[client] += count
        try:
            yield
        finally:
            self._answers[client] -= count

    @contextmanager
    def memory(self, size: int) -> Iterator[None]:
        """Holds room for a part of a body, or for grammars. A small one needs none."""
        size = size if size > SMALL_BYTES else 0
        if size > LARGE_BYTES:
            raise ApiError(400, "The grammar is too large for so many answers. Lower n.", "n")
        if self._bytes + size > LARGE_BYTES:
            raise _busy("The server holds too many large requests.")
        self._bytes += size
        try:
            yield
        finally:
            self._bytes -= size


def _busy(cause: str) -> ApiError:
    return ApiError(429, f"{cause} Try again shortly.", code="rate_limit_exceeded")
