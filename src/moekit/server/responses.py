"""Sends a request's completions, as one JSON body or as server-sent events, in any wire format."""

import asyncio
import logging
import traceback
from collections.abc import AsyncIterator, Awaitable
from contextlib import suppress
from typing import TypeVar

from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from moekit.errors import MoekitError, SchemaError
from moekit.llm import AsyncStream, EngineError
from moekit.server.codec import ResponseEncoder
from moekit.server.errors import CLIENT_DISCONNECTED, ApiError, ErrorEncoder

logger = logging.getLogger(__name__)

STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}

T = TypeVar("T")


class ResponseSender:
    """Runs one response. However it ends, its completions stop and free their KV cache pages."""

    def __init__(
        self,
        outputs: AsyncStream,
        encoder: ResponseEncoder,
        encode_error: ErrorEncoder,
        stream: bool,
    ) -> None:
        self._outputs = outputs
        self._encoder = encoder
        self._encode_error = encode_error
        self._stream = stream
        self._status = CLIENT_DISCONNECTED  # until the completions finish or fail

    async def run(self, scope: Scope, receive: Receive, send: Send) -> int:
        """Return the outcome as a status, which for a stream may differ from the 200 it sent."""
        async with self._outputs:
            if self._stream:
                sending = self._send_stream(send)
            else:
                sending = self._send_full(scope, receive, send)
            with suppress(ClientDisconnect):
                await cancel_on_disconnect(sending, receive)
        return self._status

    async def _send_full(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async for _ in self._outputs:
                pass
            # Logprobs can make the body large, and the event loop has streams to serve.
            data = await run_in_threadpool(self._encoder.encode_full)
        except Exception as error:
            failure = to_api_error(error)
            self._status = failure.status
            await failure.to_response(self._encode_error)(scope, receive, send)
            return
        self._status = 200
        # A streamed response ends only once its data has left, so a slow reader keeps its quotas.
        headers = {"Content-Length": str(len(data))}
        response = StreamingResponse(_yield_once(data), 200, headers, "application/json")
        await response.stream_response(send)

    async def _send_stream(self, send: Send) -> None:
        response = StreamingResponse(self._iter_events(), 200, STREAM_HEADERS, "text/event-stream")
        await response.stream_response(send)

    async def _iter_events(self) -> AsyncIterator[bytes]:
        yield self._encoder.encode_stream_start()
        try:
            async for events in self._outputs:
                yield self._encoder.encode_stream_events(events)
        except Exception as error:
            failure = to_api_error(error)
            self._status = failure.status
            yield self._encoder.encode_stream_error(failure)
            return
        self._status = 200
        yield self._encoder.encode_stream_end()


def to_api_error(error: BaseException) -> ApiError:
    """Decide what to tell the client about an exception, and log it if it is unexpected."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, MoekitError):
        return ApiError(400 if isinstance(error, SchemaError) else 500, str(error))
    if isinstance(error, EngineError):
        error = error.__cause__ or error
    # Log the traceback but not the message, which could quote a prompt.
    logger.error("".join(traceback.format_tb(error.__traceback__)) + type(error).__name__)
    return ApiError(500, f"The server failed with {type(error).__name__}. See its log.")


async def cancel_on_disconnect(work: Awaitable[T], receive: Receive) -> T:
    """Await `work`. If the client leaves first, cancel it and raise `ClientDisconnect`."""
    task = asyncio.ensure_future(work)
    disconnect = asyncio.create_task(_wait_for_disconnect(receive))
    try:
        await asyncio.wait((task, disconnect), return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ClientDisconnect
        return task.result()
    finally:
        task.cancel()
        disconnect.cancel()


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _yield_once(data: bytes) -> AsyncIterator[bytes]:
    yield data
