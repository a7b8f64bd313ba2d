"""Admission control, which limits the queue and the memory for bodies, in total and per client."""

from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from moekit.server.errors import ApiError

MAX_CHOICES = 128
"""The most completions in one request, which is `n` times the number of prompts."""

BULK_THRESHOLD_CHOICES = 8
"""A request for more completions than this is a bulk request."""

FAIR_FRACTION = 0.75
"""The fraction of a quota that bulk requests may fill, and that any one of several clients may."""

LARGE_BODY_THRESHOLD_BYTES = 64 * 2**10
MAX_TOTAL_LARGE_BODY_BYTES = 128 * 2**20


class Quota:
    """A capacity that clients share. Only the event loop uses it, so it needs no lock."""

    def __init__(self, capacity: int, has_several_clients: bool) -> None:
        self.capacity = capacity
        self._has_several_clients = has_several_clients
        self._used_by_client: Counter[int] = Counter()

    @contextmanager
    def reserve(
        self, amount: int, client: int, refusal: str, is_bulk: bool = False
    ) -> Iterator[None]:
        """Hold `amount` for the length of the block, or raise a 429 that starts with `refusal`."""
        used = self._used_by_client.total()
        used_by_client = self._used_by_client[client]
        fair_limit = self.capacity * FAIR_FRACTION
        # A first reservation is exempt from the fair limit, or a large one could never be made.
        if (
            used + amount > self.capacity
            or (is_bulk and used and used + amount > fair_limit)
            or (
                self._has_several_clients
                and used_by_client
                and used_by_client + amount > fair_limit
            )
        ):
            raise ApiError(429, f"{refusal} Try again shortly.", code="rate_limit_exceeded")
        self._used_by_client[client] += amount
        try:
            yield
        finally:
            self._used_by_client[client] -= amount


class AdmissionController:
    """Holds the server's quotas. A client is identified by the index of its API key."""

    def __init__(self, max_queue: int, has_several_keys: bool) -> None:
        self._queue = Quota(max_queue, has_several_keys)
        self._memory = Quota(MAX_TOTAL_LARGE_BODY_BYTES, has_several_keys)

    def reserve_queue(self, num_choices: int, client: int) -> AbstractContextManager[None]:
        """Reserve a place in the queue for each completion of a request."""
        limit = min(MAX_CHOICES, self._queue.capacity)
        if num_choices > limit:
            message = (
                f"The request asks for {num_choices:,} completions, and the limit is {limit}. "
                "Split it."
            )
            raise ApiError(400, message, "n")
        refusal = f"The queue has no room for {num_choices} more completions."
        is_bulk = num_choices > BULK_THRESHOLD_CHOICES
        return self._queue.reserve(num_choices, client, refusal, is_bulk)

    def reserve_memory(self, num_bytes: int, client: int) -> AbstractContextManager[None]:
        """Reserve memory for a part of a large body."""
        return self._memory.reserve(num_bytes, client, "The server holds too many large requests.")
