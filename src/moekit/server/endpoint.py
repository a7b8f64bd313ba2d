"""From a completion request's bytes to answers in the engine, within the limits."""

import asyncio
import codecs
import logging
import time
from collections.abc import Awaitable, Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from moekit.engine.inputs import PreparedRequest
from moekit.engine.request import GenerationRequest
from moekit.engine.scheduler import RequestOwner
from moekit.errors import MoekitError, PromptTooLongError
from moekit.llm import LLM
from moekit.server.admission import LARGE_BODY_THRESHOLD_BYTES, AdmissionController
from moekit.server.errors import ApiError, to_api_error
from moekit.server.fields import MAX_UNKNOWN_FIELDS, check_unknown_fields
from moekit.server.metrics import ServerMetrics
from moekit.server.protocol import MAX_BODY_BYTES, ChatCompletionRequest, OpenAIRequest
from moekit.server.responses import ChoiceEncoder, ResponseSender, cancel_on_disconnect

logger = logging.getLogger(__name__)

STALL_SECONDS, BODY_SECONDS = 10, 60
"""The longest pause in a body, and the longest time for all of it."""

DETAILS = 2**20
"""In one reply: log-probabilities, echoed tokens, and a token's experts in one layer."""

T = TypeVar("T")


@dataclass
class ServerState:
    """What both endpoints share. Only the event loop changes it."""

    llm: LLM
    served_model_name: str
    metrics: ServerMetrics
    admission: AdmissionController
    noted_fields: set[str] = field(default_factory=set)
    _lanes: dict[Hashable, ThreadPoolExecutor] = field(default_factory=dict)

    def run_in_executor(
        self, lane: Hashable, work: Callable[..., T], *arguments: Any
    ) -> Awaitable[T]:
        """Work in one lane takes turns, which bounds its memory and delays nothing outside it."""
        if lane and lane not in self._lanes:
            self._lanes[lane] = ThreadPoolExecutor(1)
        return asyncio.get_running_loop().run_in_executor(self._lanes.get(lane), work, *arguments)

    def log_ignored_fields(self, fields: list[str]) -> None:
        for name in fields:
            if name not in self.noted_fields and len(self.noted_fields) < MAX_UNKNOWN_FIELDS:
                self.noted_fields.add(name)
                logger.info(f"Ignoring the unknown field {name!r} in requests.")


@dataclass
class CompletionEndpoint:
    service: ServerState
    body_type: type[OpenAIRequest]
    choice_type: type[ChoiceEncoder]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        arrived = time.perf_counter()
        with ExitStack() as held:
            try:
                reply = await self._admit(Request(scope, receive), held)
            except ClientDisconnect:
                status = 499
            except Exception as error:
                failure = to_api_error(error)
                status = failure.status
                await failure.to_response()(scope, receive, send)
            else:
                status = await reply.run(scope, receive, send, arrived)
        self.service.metrics.requests.labels(status).inc()

    async def _admit(self, request: Request, held: ExitStack) -> ResponseSender:
        """Reads and checks a request. Whatever room it is given is held until `held` closes."""
        service, admission, client = self.service, self.service.admission, request.state.client
        data = await _read(request, admission, held)
        lane = (client, "large") if len(data) > LARGE_BODY_THRESHOLD_BYTES else None
        parse = self.body_type.parse
        body = await service.run_in_executor(lane, parse, data) if lane else parse(data)
        service.log_ignored_fields(
            check_unknown_fields(body.model_extra or {}, self.body_type.model_fields)
        )
        held.enter_context(admission.reserve_queue(body.num_choices, client))
        lane = (client, "grammar") if body.has_grammar else lane
        preparing = service.run_in_executor(lane, self._prepare, body, client)
        choices = await cancel_on_disconnect(preparing, request.receive)
        return ResponseSender(
            service.llm.engine, service.metrics, service.served_model_name, body, choices
        )

    def _prepare(self, body: OpenAIRequest, client: int) -> list[ChoiceEncoder]:
        """With a seed, a prompt's i-th answer has that seed plus i."""
        options, is_chat, n = (
            body.to_options(),
            isinstance(body, ChatCompletionRequest),
            body.n or 1,
        )
        try:
            orders = [
                self.service.llm.prepare_request(p, is_chat, options) for p in body.get_prompts()
            ]
            orders = _within_details(orders, n)
        except PromptTooLongError as error:
            raise ApiError(
                400, str(error), "messages" if is_chat else "prompt", "context_length_exceeded"
            ) from None
        except MoekitError as error:
            raise ApiError(400, str(error)) from None
        owner, salt = (
            RequestOwner(client, request=object()),
            f"{client}:{body.cache_salt or ''}".encode(),
        )
        choices: list[ChoiceEncoder] = []
        for order in orders:
            for index in range(n):
                seed = None if options["seed"] is None else options["seed"] + index
                generation = GenerationRequest(
                    replace(order, sampling_params=order.sampling_params.with_overrides(seed=seed))
                )
                generation.isolate(owner, salt, use_prefix_cache=body.cache_prompt is not False)
                choices.append(self.choice_type(len(choices), generation))
        return choices


def _within_details(orders: list[PreparedRequest], n: int) -> list[PreparedRequest]:
    """Refuses a reply past `DETAILS`. Answers with no `max_tokens` get the most that fits."""
    options, prompts = orders[0].sampling_params, orders[0].input_processor
    per_token = 0 if options.logprobs is None else 1 + options.logprobs
    per_token += prompts.config.num_layers if options.return_experts else 0
    echoed = sum(len(order.prompt_token_ids) for order in orders) if options.echo else 0
    left = DETAILS // n - echoed * max(per_token, 1)
    most_tokens = left // (per_token * len(orders)) if per_token else prompts.max_model_len
    wanted = max(options.min_tokens, 1) if options.max_tokens is None else options.max_tokens
    if left < 0 or min(wanted, prompts.max_model_len) > most_tokens:
        raise MoekitError(
            f"The reply could hold over {DETAILS:,} log-probabilities, echoed tokens or experts. "
            "Lower n, max_tokens or the number of log-probabilities, or split the request."
        )
    if options.max_tokens is None and most_tokens < prompts.max_model_len:
        return [
            replace(order, sampling_params=options.with_overrides(max_tokens=most_tokens))
            for order in orders
        ]
    return orders


async def _read(request: Request, admission: AdmissionController, held: ExitStack) -> bytes:
    too_large = ApiError(
        413, f"The body is over the limit of {MAX_BODY_BYTES:,} bytes. Shorten it."
    )
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    data, admitted, loop = bytearray(), 0, asyncio.get_running_loop()
    end = loop.time() + BODY_SECONDS
    try:
        async with asyncio.timeout(STALL_SECONDS) as deadline:
            async for piece in request.stream():
                deadline.reschedule(min(loop.time() + STALL_SECONDS, end))
                data += piece
                if len(data) - admitted > LARGE_BODY_THRESHOLD_BYTES:
                    held.enter_context(
                        admission.reserve_memory(len(data) - admitted, request.state.client)
                    )
                    admitted = len(data)
                if len(data) > MAX_BODY_BYTES:
                    raise too_large
    except TimeoutError:
        message = (
            f"The body stalled for {STALL_SECONDS} s, or took {BODY_SECONDS} s. Send it again."
        )
        raise ApiError(408, message) from None
    return bytes(data).removeprefix(codecs.BOM_UTF8)
