"""The plain data that the engine gives back: token deltas, completions and statistics."""

import secrets
import string
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from moekit.engine.sampling import Logprob
from moekit.text.parsers import ToolCallDelta

FinishReason = Literal["stop", "length", "tool_calls", "cancelled"]

TokenExperts = list[list[int]]
"""The experts that one token was routed to in each layer, best first. A dense layer has none."""


class TokenDelta(NamedTuple):
    """One token, with the reasoning, text and tool-call pieces that became final with it."""

    token_id: int
    reasoning: str = ""
    text: str = ""
    calls: Sequence[ToolCallDelta] = ()
    logprob: Logprob | None = None
    experts: TokenExperts | None = None


class StreamEvent(NamedTuple):
    """A token of one request in an `AsyncStream`, or else the end of that request."""

    request_index: int
    delta: TokenDelta | None
    finish_reason: FinishReason | None


@dataclass(frozen=True)
class ToolCall:
    """A call of a tool by the model."""

    id: str
    name: str
    arguments: str  # JSON, which is incomplete if the completion was cut short

    @classmethod
    def from_deltas(cls, deltas: Iterable[ToolCallDelta]) -> list["ToolCall"]:
        """Join streamed pieces into whole tool calls, and give each a new id."""
        names: list[str] = []
        arguments: list[list[str]] = []
        for delta in deltas:
            if delta.name:
                names.append(delta.name)
                arguments.append([])
            arguments[delta.call_index].append(delta.arguments)
        return [
            cls(new_tool_call_id(), name, "".join(pieces))
            for name, pieces in zip(names, arguments, strict=True)
        ]

    def to_dict(self) -> dict[str, Any]:
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": self.id, "type": "function", "function": function}


def new_tool_call_id() -> str:
    """Make an id of nine letters and digits, the format that Mistral's models were tuned on."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


@dataclass(frozen=True)
class Completion:
    """The whole output of one request."""

    text: str
    token_ids: list[int]  # includes the token that ended the completion, which `text` leaves out
    finish_reason: FinishReason  # "length" means cut short by `max_tokens` or by the context
    prompt_tokens: int
    cached_tokens: int  # the prompt tokens that were found in the prefix cache
    logprobs: list[Logprob] | None
    reasoning: str
    tool_calls: list[ToolCall]
    experts: list[TokenExperts] | None

    @property
    def message(self) -> dict[str, Any]:
        """The completion as an assistant message, ready to append to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [call.to_dict() for call in self.tool_calls]
        return message


class RequestStats(NamedTuple):
    """One request's progress. Times are by `time.perf_counter`, and 0 until the first token."""

    num_prompt_tokens: int
    num_cached_tokens: int
    num_output_tokens: int
    first_token_time: float
    last_token_time: float


class LLMStats(NamedTuple):
    """A snapshot of an engine's requests, KV cache, counters and health."""

    num_running: int
    num_waiting: int
    num_used_pages: int
    num_cached_pages: int  # held only by the prefix cache, and so evictable
    num_free_pages: int
    num_steps: int
    num_preemptions: int
    num_draft_tokens: int
    num_accepted_tokens: int
    failure: str | None  # a lost rank, or the type of the last step's error; None if healthy
