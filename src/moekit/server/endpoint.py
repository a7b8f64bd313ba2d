"""From a completion request's bytes to answers in the engine, within the limits."""

import asyncio
import codecs
import time
from collections.abc import Awaitable, Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from moekit import console
from moekit.engine.scheduler import Owner
from moekit.errors import MoekitError, PromptTooLong
from moekit.generation import Generation
from moekit.llm import LLM
from moekit.order import Order
from moekit.server.admission import SMALL_BYTES, Admission
from moekit.server.choices import Choice
from moekit.server.errors import ApiError, explained
from moekit.server.fields import MOST_UNKNOWN, ignored_fields
from moekit.server.metrics import Metrics
from moekit.server.protocol import BODY_BYTES, Body, ChatBody
from moekit.server.reply import Reply, while_connected

STALL_SECONDS, BODY_SECONDS = 10, 60
"""The longest pause in a body, and the longest time for all of it."""

DETAILS = 2**20
"""In one reply: log-probabilities, echoed tokens, and a token's experts in one layer."""

T = TypeVar("T")


@dataclass
class Service:
    """What both endpoints share. Only the event loop changes it."""

    llm: LLM
    model: str
    metrics: Metrics
    admission: Admission
    noted_fields: set[str] = field(default_factory=set)
    _lanes: dict[Hashable, ThreadPoolExecutor] = field(default_factory=dict)

    def off_loop(self, lane: Hashable, work: Callable[..., T], *arguments: Any) -> Awaitable[T]:
        """Work in one lane takes turns, which bounds its memory and delays nothing outside it."""
        if lane and lane not in self._lanes:
            self._lanes[lane] = ThreadPoolExecutor(1)
        return asyncio.get_running_loop().run_in_executor(self._lanes.get(lane), work, *arguments)

    def note_ignored(self, fields: list[str]) -> None:
        for name in fields:
            if name not in self.noted_fields and len(self.noted_fields) < MOST_UNKNOWN:
                self.noted_fields.add(name)
                console.note(f"Ignoring the unknown field {name!r} in requests.")


@dataclass
class Endpoint:
    service: Service
    body_type: type[Body]
    choice_type: type[Choice]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        arrived = time.perf_counter()
        with ExitStack() as held:
            try:
                reply = await self._admit(Request(scope, receive), held)
            except ClientDisconnect:
                status = 499
            except Exception as error:
                failure = explained(error)
                status = failure.status
                await failure.response()(scope, receive, send)
            else:
                status = await reply.run(scope, receive, send, arrived)
        self.service.metrics.requests.labels(status).inc()

    async def _admit(self, request: Request, held: ExitStack) -> Reply:
        """Reads and checks a request. Whatever room it is given is held until `held` closes."""
        service, admission, client = self.service, self.service.admission, request.state.client
        data = await _read(request, admission, held)
        lane = (client, "large") if len(data) > SMALL_BYTES else None
        parse = self.body_type.parse
        body = await service.off_loop(lane, parse, data) if lane else parse(data)
        service.note_ignored(ignored_fields(body.model_extra or {}, self.body_type.model_fields))
        held.enter_context(admission.answers(body.answers, client))
        lane = (client, "grammar") if body.has_grammar else lane
        preparing = service.off_loop(lane, self._prepare, body, client)
        choices = await while_connected(preparing, request.receive)
        return Reply(service.llm.engine, service.metrics, service.model, body, choices)

    def _prepare(self, body: Body, client: int) -> list[Choice]:
        """With a seed, a prompt's i-th answer has that seed plus i."""
        options, is_chat, n = body.options(), isinstance(body, ChatBody), body.n or 1
        try:
            orders = [self.service.llm.prepare(p, is_chat, options) for p in body.prompts()]
            orders = _within_details(orders, n)
        except PromptTooLong as error:
            raise ApiError(
                400, str(error), "messages" if is_chat else "prompt", "context_length_exceeded"
            ) from None
        except MoekitError as error:
            raise ApiError(400, str(error)) from None
        owner, salt = Owner(client, request=object()), f"{client}:{body.cache_salt or ''}".encode()
        choices: list[Choice] = []
        for order in orders:
            for index in range(n):
                seed = None if options["seed"] is None else options["seed"] + index
                generation = Generation(replace(order, options=order.options.updated(seed=seed)))
                generation.isolate(owner, salt, uses_cache=body.cache_prompt is not False)
                choices.append(self.choice_type(len(choices), generation))
        return choices


def _within_details(orders: list[Order], n: int) -> list[Order]:
    """Refuses a reply past `DETAILS`. Answers with no `max_tokens` get the most that fits."""
    options, prompts = orders[0].options, orders[0].prompts
    per_token = 0 if options.logprobs is None else 1 + options.logprobs
    per_token += prompts.config.layers if options.return_experts else 0
    echoed = sum(len(order.ids) for order in orders) if options.echo else 0
    left = DETAILS // n - echoed * max(per_token, 1)
    most_tokens = left // (per_token * len(orders)) if per_token else prompts.context
    wanted = max(options.min_tokens, 1) if options.max_tokens is None else options.max_tokens
    if left < 0 or min(wanted, prompts.context) > most_tokens:
        raise MoekitError(
            f"The reply could hold over {DETAILS:,} log-probabilities, echoed tokens or experts. "
            "Lower n, max_tokens or the number of log-probabilities, or split the request."
        )
    if options.max_tokens is None and most_tokens < prompts.context:
        return [replace(order, options=options.updated(max_tokens=most_tokens)) for order in orders]
    return orders


async def _read(request: Request, admission: Admission, held: ExitStack) -> bytes:
    too_large = ApiError(413, f"The body is over the limit of {BODY_BYTES:,} bytes. Shorten it.")
    if int(request.headers.get("content-length", 0)) > BODY_BYTES:
        raise too_large
    data, admitted, loop = bytearray(), 0, asyncio.get_running_loop()
    end = loop.time() + BODY_SECONDS
    try:
        async with asyncio.timeout(STALL_SECONDS) as deadline:
            async for piece in request.stream():
                deadline.reschedule(min(loop.time() + STALL_SECONDS, end))
                data += piece
                if len(data) - admitted > SMALL_BYTES:
                    held.enter_context(admission.memory(len(data) - admitted, request.state.client))
                    admitted = len(data)
                if len(data) > BODY_BYTES:
                    raise too_large
    except TimeoutError:
        message = (
            f"The body stalled for {STALL_SECONDS} s, or took {BODY_SECONDS} s. Send it again."
        )
        raise ApiError(408, message) from None
    return bytes(data).removeprefix(codecs.BOM_UTF8)
