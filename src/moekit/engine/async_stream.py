"""The asyncio interface to the engine, which `LLM.submit` returns."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Self

from moekit.engine.engine import Engine
from moekit.engine.outputs import Completion, RequestStats, StreamEvent, TokenDelta
from moekit.engine.request import GenerationRequest, RequestEvent
from moekit.errors import MoekitError

MAX_EVENTS_PER_BATCH = 256


class EngineError(RuntimeError):
    """An unexpected failure on the engine's thread, which is this exception's `__cause__`.

    The cause is wrapped because it may not be an `Exception`: a panic in a Rust library is not.
    """


class AsyncStream:
    """The outputs of a group of requests, which run for as long as its `async with` block.

    Iterating yields lists of the events that are ready, until every request has finished, so a
    reader that falls behind can catch up in few writes. If a request fails, iteration raises its
    `MoekitError`, or else an `EngineError`.
    """

    def __init__(self, engine: Engine, generations: Sequence[GenerationRequest]) -> None:
        self.requests = [generation.prepared for generation in generations]
        self._engine = engine
        self._generations = generations
        self._num_unfinished = len(generations)
        self._events: asyncio.Queue[tuple[int, RequestEvent]] = asyncio.Queue()

    async def __aenter__(self) -> Self:
        loop = asyncio.get_running_loop()
        for index, generation in enumerate(self._generations):
            generation.notify = partial(_post_event, loop, self._events, index)
        self._engine.submit(self._generations)
        return self

    async def __aexit__(self, *_: object) -> None:
        for generation in self._generations:
            generation.cancelled = True

    async def __aiter__(self) -> AsyncIterator[list[StreamEvent]]:
        while self._num_unfinished:
            ready = [await self._events.get()]
            while not self._events.empty() and len(ready) < MAX_EVENTS_PER_BATCH:
                ready.append(self._events.get_nowait())
            yield [self._receive(index, event) for index, event in ready]
            await asyncio.sleep(0)  # A long backlog must not starve the loop's other tasks.

    def get_deltas(self, index: int) -> Sequence[TokenDelta]:
        """Return every token delta of a finished request."""
        return self._generations[index].deltas

    def get_completion(self, index: int) -> Completion:
        """Return the whole output of a finished request."""
        return self._generations[index].to_completion()

    def get_stats(self) -> list[RequestStats]:
        """Return each request's progress so far."""
        return [generation.get_stats() for generation in self._generations]

    def _receive(self, index: int, event: RequestEvent) -> StreamEvent:
        if isinstance(event, TokenDelta):
            return StreamEvent(index, event, None)
        if event is None:
            self._num_unfinished -= 1
            return StreamEvent(index, None, self._generations[index].finish_reason)
        self._num_unfinished = 0  # The rest of this batch is lost, so nothing may wait for it.
        if isinstance(event, MoekitError):
            raise event
        raise EngineError(f"The engine failed with {type(event).__name__}.") from event


def _post_event(
    loop: asyncio.AbstractEventLoop,
    events: asyncio.Queue[tuple[int, RequestEvent]],
    index: int,
    event: RequestEvent,
) -> None:
    """Pass an event from the engine's thread to the event loop, unless that has closed."""
    with suppress(RuntimeError):
        loop.call_soon_threadsafe(events.put_nowait, (index, event))
