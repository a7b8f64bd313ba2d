"""Running a request's answers, and sending them whole or as server-sent events."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

from pydantic_core import to_json
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from moekit.completion import Update
from moekit.engine.engine import Engine
from moekit.generation import Event
from moekit.server.choices import Choice, Object
from moekit.server.errors import explained
from moekit.server.metrics import Metrics
from moekit.server.protocol import Body

STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}

T = TypeVar("T")


class Reply:
    """Whatever ends it, a disconnect included, its answers stop and give up their pages."""

    def __init__(
        self, engine: Engine, metrics: Metrics, model: str, body: Body, choices: Sequence[Choice]
    ) -> None:
        self._engine, self._metrics, self._body, self._choices = engine, metrics, body, choices
        self._events: asyncio.Queue[tuple[int, Event]] = asyncio.Queue()
        self._status = 499  # the client left
        self._head = {
            "id": f"{choices[0].id_prefix}-{uuid.uuid4().hex}",
            "object": choices[0].chunk_kind if body.stream else choices[0].kind,
            "created": int(time.time()),
            "model": model,
        }

    async def run(self, scope: Scope, receive: Receive, send: Send, arrived: float) -> int:
        """Returns the status to count."""
        loop, generations = asyncio.get_running_loop(), [c.generation for c in self._choices]
        for choice in self._choices:
            choice.generation.streaming = bool(self._body.stream)
            choice.generation.notify = partial(_notify, loop, self._events, choice.index)
        self._engine.submit(generations)
        try:
            with suppress(ClientDisconnect):
                await while_connected(self._send(scope, receive, send), receive)
        finally:
            for generation in generations:
                generation.cancelled = True
            self._metrics.count_answers(generations, self._usage(), arrived)
        return self._status

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._body.stream:
            events = StreamingResponse(self._stream(), 200, STREAM_HEADERS, "text/event-stream")
            await events.stream_response(send)
            return
        try:
            async for _ in self._batches():
                pass
            # Log-probabilities can make this large, and the loop has streams to feed.
            data = await run_in_threadpool(self._whole)
        except Exception as error:
            failure = explained(error)
            self._status = failure.status
            await failure.response()(scope, receive, send)
            return
        # The stream's end waits until the data has left, so a slow reader keeps its admission.
        headers = {"Content-Length": str(len(data))}
        self._status = 200
        await StreamingResponse(_once(data), 200, headers, "application/json").stream_response(send)

    def _whole(self) -> bytes:
        choices = [choice.whole() for choice in self._choices]
        return to_json(self._head | {"choices": choices, "usage": self._usage()})

    async def _stream(self) -> AsyncIterator[bytes]:
        with_usage = bool(self._body.stream_options and self._body.stream_options.include_usage)
        head = self._head | ({"usage": None} if with_usage else {})

        def chunks(entries: list[Object | None]) -> bytes:
            return b"".join(_event(head | {"choices": [entry]}) for entry in entries if entry)

        yield chunks([choice.opening() for choice in self._choices])
        try:
            async for batch in self._batches():
                yield chunks([c.piece(update) if update else c.ending() for c, update in batch])
        except Exception as error:
            failure = explained(error)
            self._status = failure.status
            yield _event(failure.body())
            return
        self._status = 200
        usage = _event(head | {"choices": [], "usage": self._usage()}) if with_usage else b""
        yield usage + b"data: [DONE]\n\n"

    async def _batches(self) -> AsyncIterator[list[tuple[Choice, Update | None]]]:
        """All events that are ready, until every answer has ended."""
        running = len(self._choices)
        while running:
            events, batch = [await self._events.get()], []
            while not self._events.empty() and len(events) < 256:
                events.append(self._events.get_nowait())
            for index, event in events:
                if isinstance(event, BaseException):
                    raise explained(event)
                running -= event is None
                batch.append((self._choices[index], event))
            yield batch
            await asyncio.sleep(0)  # a long backlog must not keep the loop from the others

    def _usage(self) -> Object:
        generations = [choice.generation for choice in self._choices]
        prompts = generations[:: self._body.n or 1]
        prompt, answer = (
            sum(len(g.order.ids) for g in prompts),
            sum(g.generated for g in generations),
        )
        return {
            "prompt_tokens": prompt,
            "completion_tokens": answer,
            "total_tokens": prompt + answer,
            "prompt_tokens_details": {"cached_tokens": sum(g.reused or 0 for g in prompts)},
        }


def _notify(
    loop: asyncio.AbstractEventLoop,
    events: "asyncio.Queue[tuple[int, Event]]",
    index: int,
    event: Event,
) -> None:
    with suppress(RuntimeError):  # the server has stopped
        loop.call_soon_threadsafe(events.put_nowait, (index, event))


async def while_connected(work: Awaitable[T], receive: Receive) -> T:
    """The result of `work`, which is cancelled if the client leaves first."""
    task, leaving = asyncio.ensure_future(work), asyncio.create_task(_disconnect(receive))
    try:
        await asyncio.wait((task, leaving), return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ClientDisconnect
        return task.result()
    finally:
        task.cancel()
        leaving.cancel()


async def _once(data: bytes) -> AsyncIterator[bytes]:
    yield data


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _event(data: Object) -> bytes:
    return b"data: " + to_json(data) + b"\n\n"
