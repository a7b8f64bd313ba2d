"""OpenAI's envelope: the response object, its streamed chunks, its usage and its errors."""

import time
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pydantic_core import to_json

from moekit.engine.outputs import StreamEvent
from moekit.llm import LLM, AsyncStream
from moekit.server.codec import Codec, JsonObject, ResponseEncoder, TokenUsage
from moekit.server.errors import ApiError
from moekit.server.openai.choices import ChatChoiceEncoder, ChoiceEncoder, CompletionChoiceEncoder
from moekit.server.openai.protocol import ChatCompletionRequest, CompletionRequest, OpenAIRequest

ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def encode_error(error: ApiError) -> JsonObject:
    default_type = "server_error" if error.status >= 500 else "invalid_request_error"
    return {
        "error": {
            "message": error.message,
            "type": ERROR_TYPES.get(error.status, default_type),
            "param": error.param,
            "code": error.code,
        }
    }


class OpenAIResponseEncoder(ResponseEncoder):
    """Wraps the entries of `choices` in a response object, or in one chunk each."""

    def __init__(
        self,
        body: OpenAIRequest,
        outputs: AsyncStream,
        choices: Sequence[ChoiceEncoder],
        served_model_name: str,
    ) -> None:
        self._outputs = outputs
        self._choices = choices
        self._num_samples = body.num_samples
        self._streams_usage = bool(
            body.stream and body.stream_options and body.stream_options.include_usage
        )
        self._envelope: JsonObject = {
            "id": f"{choices[0].id_prefix}-{uuid.uuid4().hex}",
            "object": choices[0].chunk_object_type if body.stream else choices[0].object_type,
            "created": int(time.time()),
            "model": served_model_name,
        }
        if self._streams_usage:
            self._envelope["usage"] = None  # Only the last chunk fills it in.

    def encode_full(self) -> bytes:
        choices = [
            choice.encode_full(self._outputs.get_completion(index), self._outputs.get_deltas(index))
            for index, choice in enumerate(self._choices)
        ]
        return to_json(self._envelope | {"choices": choices, "usage": self._encode_usage()})

    def encode_stream_start(self) -> bytes:
        return self._encode_chunks(choice.encode_first_chunk() for choice in self._choices)

    def encode_stream_events(self, events: Sequence[StreamEvent]) -> bytes:
        return self._encode_chunks(
            self._choices[index].encode_chunk(delta)
            if delta
            else self._choices[index].encode_final_chunk(finish_reason)
            for index, delta, finish_reason in events
        )

    def encode_stream_end(self) -> bytes:
        done = b"data: [DONE]\n\n"
        if not self._streams_usage:
            return done
        return _encode_event(self._envelope | {"choices": [], "usage": self._encode_usage()}) + done

    def encode_stream_error(self, error: ApiError) -> bytes:
        return _encode_event(encode_error(error))

    def _encode_chunks(self, entries: Iterable[JsonObject | None]) -> bytes:
        return b"".join(
            _encode_event(self._envelope | {"choices": [entry]}) for entry in entries if entry
        )

    def _encode_usage(self) -> JsonObject:
        usage = TokenUsage.from_stats(self._outputs.get_stats(), self._num_samples)
        return {
            "prompt_tokens": usage.num_prompt_tokens,
            "completion_tokens": usage.num_output_tokens,
            "total_tokens": usage.num_prompt_tokens + usage.num_output_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.num_cached_tokens},
        }


@dataclass(frozen=True)
class OpenAICodec(Codec[OpenAIRequest]):
    """One of OpenAI's endpoints. They differ in their request bodies and in their choices."""

    body_type: type[OpenAIRequest]
    choice_type: type[ChoiceEncoder]

    def parse(self, data: bytes) -> OpenAIRequest:
        return self.body_type.parse(data)

    def create_encoder(
        self, body: OpenAIRequest, outputs: AsyncStream, llm: LLM, served_model_name: str
    ) -> ResponseEncoder:
        choices = [
            self.choice_type(index, request.sampling_params, llm)
            for index, request in enumerate(outputs.requests)
        ]
        return OpenAIResponseEncoder(body, outputs, choices, served_model_name)

    def encode_error(self, error: ApiError) -> JsonObject:
        return encode_error(error)


CHAT_COMPLETIONS = OpenAICodec(ChatCompletionRequest, ChatChoiceEncoder)
COMPLETIONS = OpenAICodec(CompletionRequest, CompletionChoiceEncoder)


def _encode_event(data: JsonObject) -> bytes:
    """Frame an object as a server-sent event."""
    return b"data: " + to_json(data) + b"\n\n"
