"""The completion endpoint, which reads, admits and prepares a request within the limits."""

import asyncio
import codecs
import logging
import time
from collections.abc import Awaitable, Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from moekit.errors import MoekitError, PromptTooLongError
from moekit.llm import LLM, AsyncStream, PreparedRequest
from moekit.server.admission import LARGE_BODY_THRESHOLD_BYTES, AdmissionController
from moekit.server.codec import BodyT, Codec, TokenUsage
from moekit.server.errors import CLIENT_DISCONNECTED, ApiError
from moekit.server.metrics import ServerMetrics
from moekit.server.responses import ResponseSender, cancel_on_disconnect, to_api_error

logger = logging.getLogger(__name__)

MAX_BODY_BYTES = 8 * 2**20
BODY_STALL_TIMEOUT_SECONDS = 10
BODY_TIMEOUT_SECONDS = 60

MAX_RESPONSE_ENTRIES = 2**20
"""The most logprobs, echoed tokens and per-layer lists of experts that one response may hold."""

MAX_LOGGED_FIELDS = 100

T = TypeVar("T")


@dataclass
class ServerState:
    """The state that all endpoints share. Only the event loop changes it."""

    llm: LLM
    served_model_name: str
    metrics: ServerMetrics
    admission: AdmissionController
    _logged_fields: set[str] = field(default_factory=set)
    _executors: dict[Hashable, ThreadPoolExecutor] = field(default_factory=dict)

    def run_in_executor(
        self, key: Hashable, function: Callable[..., T], *arguments: Any
    ) -> Awaitable[T]:
        """Call a function on the one thread that belongs to `key`, or in the default pool if None.

        Calls with the same key take turns, which bounds their memory and delays no other calls.
        """
        if key is not None and key not in self._executors:
            self._executors[key] = ThreadPoolExecutor(1)
        loop = asyncio.get_running_loop()
        return loop.run_in_executor(self._executors.get(key), function, *arguments)

    def log_ignored_fields(self, names: list[str]) -> None:
        """Log each name the first time that it is seen."""
        for name in names:
            if name not in self._logged_fields and len(self._logged_fields) < MAX_LOGGED_FIELDS:
                self._logged_fields.add(name)
                logger.warning(f"Ignoring the unknown field {name!r} in requests.")


@dataclass
class CompletionEndpoint(Generic[BodyT]):
    """An ASGI application that serves completions in one codec's wire format."""

    state: ServerState
    codec: Codec[BodyT]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        arrival_time = time.perf_counter()
        request = Request(scope, receive)
        with ExitStack() as reservations:
            try:
                body, outputs = await self._admit(request, reservations)
            except ClientDisconnect:
                status = CLIENT_DISCONNECTED
            except Exception as error:
                failure = to_api_error(error)
                status = failure.status
                await failure.to_response(self.codec.encode_error)(scope, receive, send)
            else:
                status = await self._respond(request, send, body, outputs, arrival_time)
        self.state.metrics.requests.labels(status).inc()

    async def _admit(self, request: Request, reservations: ExitStack) -> tuple[BodyT, AsyncStream]:
        """Read, parse and prepare a request. Its quotas are held until `reservations` closes."""
        state = self.state
        client = request.state.client
        data = await _read_body(request, state.admission, reservations)
        executor_key = None
        if len(data) > LARGE_BODY_THRESHOLD_BYTES:
            executor_key = (client, "large")
            body = await state.run_in_executor(executor_key, self.codec.parse, data)
        else:
            body = self.codec.parse(data)
        state.log_ignored_fields(body.check_unknown_fields())

        num_choices = len(body.get_prompts()) * body.num_samples
        reservations.enter_context(state.admission.reserve_queue(num_choices, client))
        if body.has_grammar:
            executor_key = (client, "grammar")
        preparation = state.run_in_executor(executor_key, self._prepare, body, client)
        return body, await cancel_on_disconnect(preparation, request.receive)

    def _prepare(self, body: BodyT, client: int) -> AsyncStream:
        """Do the slow work, off the event loop. Nothing runs until the stream is entered."""
        llm = self.state.llm
        options = body.to_options()
        try:
            prompts = [llm.prepare_request(p, body.is_chat, options) for p in body.get_prompts()]
            prompts = _limit_response_size(llm, prompts, body.num_samples)
        except PromptTooLongError as error:
            raise ApiError(400, str(error), body.prompt_field, "context_length_exceeded") from None
        except MoekitError as error:
            raise ApiError(400, str(error)) from None
        seed = options.get("seed")
        samples = [
            prompt.with_overrides(seed=None if seed is None else seed + index)
            for prompt in prompts
            for index in range(body.num_samples)
        ]
        return llm.submit(
            samples,
            stream=bool(body.stream),
            client=client,
            cache_salt=body.cache_salt or "",
            use_prefix_cache=body.use_prefix_cache,
        )

    async def _respond(
        self, request: Request, send: Send, body: BodyT, outputs: AsyncStream, arrival_time: float
    ) -> int:
        """Run the completions and send them. Return the status to count in the metrics."""
        state = self.state
        encoder = self.codec.create_encoder(body, outputs, state.llm, state.served_model_name)
        sender = ResponseSender(outputs, encoder, self.codec.encode_error, bool(body.stream))
        try:
            return await sender.run(request.scope, request.receive, send)
        finally:
            stats = outputs.get_stats()
            usage = TokenUsage.from_stats(stats, body.num_samples)
            state.metrics.record_request(stats, usage, arrival_time)


async def _read_body(
    request: Request, admission: AdmissionController, reservations: ExitStack
) -> bytes:
    """Read a body within its size limit and deadlines, reserving memory for it as it grows."""
    too_large = ApiError(
        413, f"The body is over the limit of {MAX_BODY_BYTES:,} bytes. Shorten it."
    )
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    data = bytearray()
    reserved_bytes = 0
    loop = asyncio.get_running_loop()
    deadline = loop.time() + BODY_TIMEOUT_SECONDS
    try:
        async with asyncio.timeout(BODY_STALL_TIMEOUT_SECONDS) as timeout:
            async for chunk in request.stream():
                timeout.reschedule(min(loop.time() + BODY_STALL_TIMEOUT_SECONDS, deadline))
                data += chunk
                unreserved_bytes = len(data) - reserved_bytes
                if unreserved_bytes > LARGE_BODY_THRESHOLD_BYTES:
                    reservation = admission.reserve_memory(unreserved_bytes, request.state.client)
                    reservations.enter_context(reservation)
                    reserved_bytes = len(data)
                if len(data) > MAX_BODY_BYTES:
                    raise too_large
    except TimeoutError:
        message = (
            f"The body stalled for {BODY_STALL_TIMEOUT_SECONDS} s, "
            f"or took {BODY_TIMEOUT_SECONDS} s. Send it again."
        )
        raise ApiError(408, message) from None
    return bytes(data).removeprefix(codecs.BOM_UTF8)


def _limit_response_size(
    llm: LLM, prompts: list[PreparedRequest], num_samples: int
) -> list[PreparedRequest]:
    """Refuse a response that could exceed `MAX_RESPONSE_ENTRIES`.

    Completions that have no `max_tokens` are given the largest one that fits.
    """
    params = prompts[0].sampling_params
    entries_per_token = 0 if params.logprobs is None else 1 + params.logprobs
    if params.return_experts:
        entries_per_token += llm.config.num_layers
    entries_left = MAX_RESPONSE_ENTRIES // num_samples
    if params.echo:
        num_echoed_tokens = sum(len(prompt.prompt_token_ids) for prompt in prompts)
        entries_left -= num_echoed_tokens * max(entries_per_token, 1)

    token_limit = llm.max_model_len
    if entries_per_token:
        token_limit = entries_left // (entries_per_token * len(prompts))
    tokens_needed = max(params.min_tokens, 1) if params.max_tokens is None else params.max_tokens
    if entries_left < 0 or min(tokens_needed, llm.max_model_len) > token_limit:
        raise MoekitError(
            f"The response could hold over {MAX_RESPONSE_ENTRIES:,} log-probabilities, echoed "
            "tokens or experts. Lower n, max_tokens or the number of log-probabilities, or split "
            "the request."
        )
    if params.max_tokens is None and token_limit < llm.max_model_len:
        return [prompt.with_overrides(max_tokens=token_limit) for prompt in prompts]
    return prompts
