"""What a generation gives: updates as it goes, and a completion at its end."""

import secrets
import string
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from moekit.engine.sampling import Logprob
from moekit.text.parsers import ToolCallDelta

FinishReason = Literal["stop", "length", "tool_calls", "cancelled"]
TokenExperts = list[list[int]]
"""Those that took one token: for each layer, best first. A dense layer has none."""


class TokenDelta(NamedTuple):
    """One token, and whatever became final with it."""

    token_id: int
    reasoning: str = ""
    text: str = ""
    calls: Sequence[ToolCallDelta] = ()
    logprob: Logprob | None = None
    experts: TokenExperts | None = None


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON, which is incomplete if the answer was cut short

    @classmethod
    def from_deltas(cls, pieces: Iterable[ToolCallDelta]) -> list["ToolCall"]:
        calls: list[tuple[str, list[str]]] = []
        for piece in pieces:
            if piece.name:
                calls.append((piece.name, []))
            calls[piece.call_index][1].append(piece.arguments)
        return [cls(new_tool_call_id(), name, "".join(arguments)) for name, arguments in calls]

    def to_dict(self) -> dict[str, Any]:
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": self.id, "type": "function", "function": function}


def new_tool_call_id() -> str:
    """Mistral's models were tuned on nine letters and digits."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


@dataclass(frozen=True)
class Completion:
    text: str
    token_ids: list[int]  # includes the token that ended the answer, which `text` leaves out
    finish_reason: FinishReason  # "length": cut short by `max_tokens` or by the context
    prompt_tokens: int
    cached_tokens: int  # of the prompt, those that did not have to be computed
    logprobs: list[Logprob] | None
    reasoning: str
    tool_calls: list[ToolCall]
    experts: list[TokenExperts] | None

    @property
    def message(self) -> dict[str, Any]:
        """To append to a conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [call.to_dict() for call in self.tool_calls]
        return message
