"""From a completion request's bytes to answers in the engine, within the limits."""

import asyncio
import codecs
import time
from dataclasses import dataclass, replace

from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from moekit.errors import MoekitError, PromptTooLong
from moekit.generation import Generation
from moekit.llm import LLM
from moekit.server.choices import Choice
from moekit.server.errors import ApiError
from moekit.server.metrics import Metrics
from moekit.server.protocol import BODY_BYTES, CHOICES, Body, ChatBody
from moekit.server.reply import Reply

STALL_SECONDS = 10
"""Without a limit, a client that stops sending would keep the server from shutting down."""


@dataclass
class Service:
    """What both endpoints share. Only the event loop changes it."""

    llm: LLM
    model: str
    metrics: Metrics
    max_queue: int
    queued: int = 0


@dataclass
class Endpoint:
    service: Service
    body_type: type[Body]
    choice_type: type[Choice]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, arrived, places = self.service, time.perf_counter(), 0
        try:
            body = self.body_type.parse(await _read(Request(scope, receive)))
            places = self._admit(body)
            # Tokenizing and compiling a schema can take a while, and the loop has streams to feed.
            choices = await run_in_threadpool(self._prepare, body)
            reply = Reply(service.llm.engine, service.metrics, service.model, body, choices)
            status = await reply.run(scope, receive, send, arrived)
        except ApiError as error:
            status = error.status
            await error.response()(scope, receive, send)
        except ClientDisconnect:
            status = 499
        finally:
            service.queued -= places
        service.metrics.requests.labels(status).inc()

    def _admit(self, body: Body) -> int:
        service, places = self.service, len(body.prompts()) * (body.n or 1)
        if places > (most := min(CHOICES, service.max_queue)):
            message = f"The request asks for {places:,} answers, and the limit is {most}. Split it."
            raise ApiError(400, message, "n")
        if service.queued + places > service.max_queue:
            message = f"The queue of {service.max_queue} answers is full. Try again shortly."
            raise ApiError(429, message, code="rate_limit_exceeded")
        service.queued += places
        return places

    def _prepare(self, body: Body) -> list[Choice]:
        """With a seed, a prompt's i-th answer has that seed plus i."""
        options, is_chat, generations = body.options(), isinstance(body, ChatBody), []
        try:
            for prompt in body.prompts():
                order = self.service.llm.prepare(prompt, is_chat, options)
                for index in range(body.n or 1):
                    seed = None if body.seed is None else body.seed + index
                    generations.append(
                        Generation(replace(order, options=order.options.updated(seed=seed)))
                    )
        except PromptTooLong as error:
            raise ApiError(
                400, str(error), "messages" if is_chat else "prompt", "context_length_exceeded"
            ) from None
        except MoekitError as error:
            raise ApiError(400, str(error)) from None
        except Exception as error:  # its text may quote the prompt
            raise ApiError(500, f"Preparing the request failed: {type(error).__name__}.") from None
        return [self.choice_type(index, generation) for index, generation in enumerate(generations)]


async def _read(request: Request) -> bytes:
    too_large = ApiError(413, f"The body is over the limit of {BODY_BYTES:,} bytes. Shorten it.")
    if int(request.headers.get("content-length", 0)) > BODY_BYTES:
        raise too_large
    data = bytearray()
    try:
        async with asyncio.timeout(STALL_SECONDS) as deadline:
            async for piece in request.stream():
                deadline.reschedule(asyncio.get_running_loop().time() + STALL_SECONDS)
                data += piece
                if len(data) > BODY_BYTES:
                    raise too_large
    except TimeoutError:
        raise ApiError(408, f"The body stalled for {STALL_SECONDS} s. Send it again.") from None
    return bytes(data).removeprefix(codecs.BOM_UTF8)
