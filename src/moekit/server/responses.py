"""One answer as an entry of `choices`, whole or a token at a time, for each endpoint."""

import asyncio
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from pydantic_core import to_json
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from moekit.engine.engine import Engine
from moekit.engine.outputs import TokenDelta, new_tool_call_id
from moekit.engine.request import GenerationRequest, RequestEvent
from moekit.server.errors import to_api_error
from moekit.server.metrics import ServerMetrics
from moekit.server.protocol import OpenAIRequest

JsonObject = dict[str, Any]

UNLIKELY = -9999.0
"""OpenAI's stand-in for minus infinity, which JSON lacks."""


class ChoiceEncoder(ABC):
    id_prefix: str
    object_type: str
    chunk_object_type: str

    def __init__(self, index: int, generation: GenerationRequest) -> None:
        self.index, self.request = index, generation
        self._tokenizer = generation.prepared.input_processor.require_tokenizer()

    def encode_full(self) -> JsonObject:
        return self._entry(self._all(), self.request.deltas, is_last=True)

    def encode_chunk(self, update: TokenDelta) -> JsonObject | None:
        """`None` for a token that has nothing to show yet."""
        if not any((update.text, update.reasoning, update.calls, self._has_details)):
            return None
        return self._entry(self._part(update), [update], is_last=False)

    def encode_first_chunk(self) -> JsonObject | None:
        return None

    def encode_final_chunk(self) -> JsonObject:
        return self._entry(self._part(TokenDelta(0)), [], is_last=True)

    @abstractmethod
    def _all(self) -> JsonObject: ...

    @abstractmethod
    def _part(self, update: TokenDelta) -> JsonObject: ...

    @abstractmethod
    def _logprobs(self, updates: Sequence[TokenDelta]) -> JsonObject: ...

    @property
    def _has_details(self) -> bool:
        return self.request.needs_logits or self.request.needs_routing

    def _entry(
        self, content: JsonObject, updates: Sequence[TokenDelta], is_last: bool
    ) -> JsonObject:
        generation = self.request
        entry = {
            "index": self.index,
            **content,
            "logprobs": self._logprobs(updates) if generation.needs_logits and updates else None,
            "finish_reason": generation.finish_reason if is_last else None,
        }
        if generation.needs_routing and updates:
            entry["experts"] = [
                {"token": self._spelling(u.token_id), "token_id": u.token_id, "layers": u.experts}
                for u in updates
            ]
        return entry

    def _spelling(self, token: int) -> str:
        """Parts of a character are escaped, which keeps different tokens apart."""
        return self._tokenizer.token_bytes(token).decode(errors="backslashreplace")


class ChatChoiceEncoder(ChoiceEncoder):
    id_prefix, object_type, chunk_object_type = (
        "chatcmpl",
        "chat.completion",
        "chat.completion.chunk",
    )

    def encode_first_chunk(self) -> JsonObject:
        return self._entry({"delta": {"role": "assistant", "content": ""}}, [], is_last=False)

    def _all(self) -> JsonObject:
        done = self.request.to_completion()
        message = done.message | {"refusal": None}
        if done.tool_calls and not done.text.strip():
            message["content"] = None
        return {"message": message}

    def _part(self, update: TokenDelta) -> JsonObject:
        calls = [
            {
                "index": call,
                "id": new_tool_call_id(),
                "type": "function",
                "function": {"name": name, "arguments": text},
            }
            if name
            else {"index": call, "function": {"arguments": text}}
            for call, name, text in update.calls
        ]
        delta = {"reasoning_content": update.reasoning, "content": update.text, "tool_calls": calls}
        return {"delta": {name: value for name, value in delta.items() if value}}

    def _logprobs(self, updates: Sequence[TokenDelta]) -> JsonObject:
        def scored(token: int, logprob: float) -> JsonObject:
            data = list(self._tokenizer.token_bytes(token))
            return {
                "token": self._spelling(token),
                "logprob": max(logprob, UNLIKELY),
                "bytes": data,
            }

        entries = [
            scored(token, logprob) | {"top_logprobs": [scored(*other) for other in top.items()]}
            for token, logprob, top in filter(None, (update.logprob for update in updates))
            if token not in self.request.prepared.input_processor.eos_ids  # which is no content
        ]
        return {"content": entries, "refusal": None}


class CompletionChoiceEncoder(ChoiceEncoder):
    id_prefix, object_type, chunk_object_type = "cmpl", "text_completion", "text_completion"
    _offset = 0

    def _all(self) -> JsonObject:
        return {"text": "".join(update.text for update in self.request.deltas)}

    def _part(self, update: TokenDelta) -> JsonObject:
        return {"text": update.text}

    def _logprobs(self, updates: Sequence[TokenDelta]) -> JsonObject:
        """An echoed prompt's first token has none. The others' tables include the token itself."""
        offsets: list[int] = []
        tables: list[dict[str, float] | None] = []
        for update in updates:
            offsets.append(self._offset)
            self._offset += len(update.text)
            top = entry.top | {entry.token_id: entry.logprob} if (entry := update.logprob) else {}
            tables.append({self._spelling(t): max(p, UNLIKELY) for t, p in top.items()} or None)
        return {
            "tokens": [self._spelling(update.token_id) for update in updates],
            "token_logprobs": [u.logprob and max(u.logprob.logprob, UNLIKELY) for u in updates],
            "top_logprobs": tables,
            "text_offset": offsets,
        }


# Running a request's answers, and sending them whole or as server-sent events.

STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}

T = TypeVar("T")


class ResponseSender:
    """Whatever ends it, a disconnect included, its answers stop and give up their pages."""

    def __init__(
        self,
        engine: Engine,
        metrics: ServerMetrics,
        model: str,
        body: OpenAIRequest,
        choices: Sequence[ChoiceEncoder],
    ) -> None:
        self._engine, self._metrics, self._body, self._choices = engine, metrics, body, choices
        self._events: asyncio.Queue[tuple[int, RequestEvent]] = asyncio.Queue()
        self._status = 499  # the client left
        self._head = {
            "id": f"{choices[0].id_prefix}-{uuid.uuid4().hex}",
            "object": choices[0].chunk_object_type if body.stream else choices[0].object_type,
            "created": int(time.time()),
            "model": model,
        }

    async def run(self, scope: Scope, receive: Receive, send: Send, arrived: float) -> int:
        """Returns the status to count."""
        loop, generations = asyncio.get_running_loop(), [c.request for c in self._choices]
        for choice in self._choices:
            choice.request.streaming = bool(self._body.stream)
            choice.request.notify = partial(_notify, loop, self._events, choice.index)
        self._engine.submit(generations)
        try:
            with suppress(ClientDisconnect):
                await cancel_on_disconnect(self._send(scope, receive, send), receive)
        finally:
            for generation in generations:
                generation.cancelled = True
            self._metrics.record_request(generations, self._usage(), arrived)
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
            failure = to_api_error(error)
            self._status = failure.status
            await failure.to_response()(scope, receive, send)
            return
        # The stream's end waits until the data has left, so a slow reader keeps its admission.
        headers = {"Content-Length": str(len(data))}
        self._status = 200
        await StreamingResponse(_once(data), 200, headers, "application/json").stream_response(send)

    def _whole(self) -> bytes:
        choices = [choice.encode_full() for choice in self._choices]
        return to_json(self._head | {"choices": choices, "usage": self._usage()})

    async def _stream(self) -> AsyncIterator[bytes]:
        with_usage = bool(self._body.stream_options and self._body.stream_options.include_usage)
        head = self._head | ({"usage": None} if with_usage else {})

        def chunks(entries: list[JsonObject | None]) -> bytes:
            return b"".join(_event(head | {"choices": [entry]}) for entry in entries if entry)

        yield chunks([choice.encode_first_chunk() for choice in self._choices])
        try:
            async for batch in self._batches():
                yield chunks(
                    [
                        c.encode_chunk(update) if update else c.encode_final_chunk()
                        for c, update in batch
                    ]
                )
        except Exception as error:
            failure = to_api_error(error)
            self._status = failure.status
            yield _event(failure.to_dict())
            return
        self._status = 200
        usage = _event(head | {"choices": [], "usage": self._usage()}) if with_usage else b""
        yield usage + b"data: [DONE]\n\n"

    async def _batches(self) -> AsyncIterator[list[tuple[ChoiceEncoder, TokenDelta | None]]]:
        """All events that are ready, until every answer has ended."""
        running = len(self._choices)
        while running:
            events, batch = [await self._events.get()], []
            while not self._events.empty() and len(events) < 256:
                events.append(self._events.get_nowait())
            for index, event in events:
                if isinstance(event, BaseException):
                    raise to_api_error(event)
                running -= event is None
                batch.append((self._choices[index], event))
            yield batch
            await asyncio.sleep(0)  # a long backlog must not keep the loop from the others

    def _usage(self) -> JsonObject:
        generations = [choice.request for choice in self._choices]
        prompts = generations[:: self._body.n or 1]
        prompt, answer = (
            sum(len(g.prepared.prompt_token_ids) for g in prompts),
            sum(g.num_output_tokens for g in generations),
        )
        return {
            "prompt_tokens": prompt,
            "completion_tokens": answer,
            "total_tokens": prompt + answer,
            "prompt_tokens_details": {
                "cached_tokens": sum(g.num_cached_tokens or 0 for g in prompts)
            },
        }


def _notify(
    loop: asyncio.AbstractEventLoop,
    events: "asyncio.Queue[tuple[int, RequestEvent]]",
    index: int,
    event: RequestEvent,
) -> None:
    with suppress(RuntimeError):  # the server has stopped
        loop.call_soon_threadsafe(events.put_nowait, (index, event))


async def cancel_on_disconnect(work: Awaitable[T], receive: Receive) -> T:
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


def _event(data: JsonObject) -> bytes:
    return b"data: " + to_json(data) + b"\n\n"
