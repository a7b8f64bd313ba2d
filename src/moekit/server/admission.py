"""Admission control: what all requests together may hold, and how much of it one client may."""

from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from moekit.server.errors import ApiError
from moekit.server.protocol import MAX_CHOICES

FAIR_SHARE = 0.75
"""Of the queue or the memory. The rest is kept from bulk requests, and from any one API key."""
BULK_ANSWERS = 8
"""A request for more answers than this is a bulk request."""

LARGE_BODY_THRESHOLD_BYTES, LARGE_BYTES = 64 * 2**10, 128 * 2**20
"""Bodies past the first size are large, and together they may take the second."""


class Quota:
    """An amount that clients share. Only the event loop uses it, so it needs no lock."""

    def __init__(self, total: int, has_several_clients: bool) -> None:
        self.total, self._has_several_clients = total, has_several_clients
        self._held: Counter[int] = Counter()

    @contextmanager
    def hold(self, amount: int, client: int, cause: str, is_bulk: bool = False) -> Iterator[None]:
        used, own, share = self._held.total(), self._held[client], self.total * FAIR_SHARE
        if (
            used + amount > self.total
            or (is_bulk and used and used + amount > share)
            or (self._has_several_clients and own and own + amount > share)
        ):
            raise ApiError(429, f"{cause} Try again shortly.", code="rate_limit_exceeded")
        self._held[client] += amount
        try:
            yield
        finally:
            self._held[client] -= amount


class AdmissionController:
    """A client is the index of an API key."""

    def __init__(self, max_queue: int, has_several_keys: bool) -> None:
        self._queue = Quota(max_queue, has_several_keys)
        self._memory = Quota(LARGE_BYTES, has_several_keys)

    def reserve_queue(self, count: int, client: int) -> AbstractContextManager[None]:
        """Holds places in the queue."""
        if count > (most := min(MAX_CHOICES, self._queue.total)):
            message = f"The request asks for {count:,} answers, and the limit is {most}. Split it."
            raise ApiError(400, message, "n")
        cause = f"The queue has no room for {count} more answers."
        return self._queue.hold(count, client, cause, is_bulk=count > BULK_ANSWERS)

    def reserve_memory(self, size: int, client: int) -> AbstractContextManager[None]:
        """Holds room for a part of a large body."""
        return self._memory.hold(size, client, "The server holds too many large requests.")
