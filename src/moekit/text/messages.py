"""Messages in OpenAI's forms, reduced to the one form that templates take."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from moekit.errors import MoekitError

Message = Mapping[str, Any]

UNSUPPORTED = {
    "function_call": "tool_calls",
    "prefix": "continue_final_message",
    **dict.fromkeys(("audio", "images"), "text alone"),
}
"""Other APIs' fields of a message, which a template would drop, and what to use in their place."""


def normalize_messages(messages: Any) -> list[dict[str, Any]]:
    """Content becomes a string, `developer` becomes `system`, and calls' arguments are parsed."""
    if not isinstance(messages, list | tuple) or not messages:
        raise _malformed()
    return [_plain(message) for message in messages]


def maybe_parse_json(text: Any) -> Any:
    with suppress(TypeError, ValueError, RecursionError):
        return json.loads(text)
    return text


def _plain(message: Any) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise _malformed()
    plain = {key: value for key, value in message.items() if value is not None}
    if unsupported := [field for field in UNSUPPORTED if plain.get(field)]:
        raise MoekitError(
            f"A message's {unsupported[0]} is not supported. Use {UNSUPPORTED[unsupported[0]]}."
        )
    if isinstance(plain.get("reasoning"), str):  # vLLM's name
        plain.setdefault("reasoning_content", plain["reasoning"])
    if calls := plain.pop("tool_calls", None):
        plain["tool_calls"] = [
            _call(call) for call in (calls if isinstance(calls, list) else [calls])
        ]
    content = plain.get("content", "" if plain["role"] == "assistant" else None)
    if isinstance(content, list):
        content = "\n".join(map(_text_of, content))
    if not isinstance(content, str):
        raise _malformed()
    return plain | {
        "role": "system" if plain["role"] == "developer" else plain["role"],
        "content": content,
    }


def _text_of(part: Any) -> str:
    kind = part.get("type") if isinstance(part, Mapping) else None
    if kind not in ("text", "refusal") or not isinstance(part.get(kind), str):
        raise MoekitError(
            f"A message has a part of type {kind!r:.30}. "
            f'Give parts like {{"type": "text", "text": "Hi"}}.'
        )
    return str(part[kind])


def _call(call: Any) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise MoekitError("A tool call has no function. Give it one, with a name and arguments.")
    arguments = maybe_parse_json(function.get("arguments") or {})
    return {**call, "function": {"name": function["name"], "arguments": arguments}}


def _malformed() -> MoekitError:
    return MoekitError(
        'A conversation is a list of messages like {"role": "user", "content": "Hello"}. '
        "Give each a role and its text."
    )
