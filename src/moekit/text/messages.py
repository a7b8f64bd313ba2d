"""Normalising OpenAI's forms of a message to the one form that chat templates take."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from moekit.errors import MoekitError

Message = Mapping[str, Any]

UNSUPPORTED_FIELDS = {
    "function_call": "tool_calls",
    "prefix": "continue_final_message",
    "audio": "text alone",
    "images": "text alone",
}
"""Message fields of other APIs that a chat template would drop, each with its alternative."""


def normalize_messages(messages: Any) -> list[dict[str, Any]]:
    """Validate a conversation, and return a copy in the form that chat templates take.

    Content becomes a string, the role `developer` becomes `system`, and the arguments of tool
    calls are parsed as JSON.
    """
    if not isinstance(messages, list | tuple) or not messages:
        raise _malformed_error()
    return [_normalize_message(message) for message in messages]


def maybe_parse_json(text: Any) -> Any:
    """Return the parsed value if `text` is JSON, and otherwise `text` itself."""
    with suppress(TypeError, ValueError, RecursionError):
        return json.loads(text)
    return text


def _normalize_message(message: Any) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise _malformed_error()
    fields = {key: value for key, value in message.items() if value is not None}
    for name, alternative in UNSUPPORTED_FIELDS.items():
        if fields.get(name):
            raise MoekitError(f"A message's {name} is not supported. Use {alternative}.")
    if isinstance(fields.get("reasoning"), str):  # This is vLLM's name for the field.
        fields.setdefault("reasoning_content", fields["reasoning"])
    if tool_calls := fields.pop("tool_calls", None):
        tool_calls = tool_calls if isinstance(tool_calls, list) else [tool_calls]
        fields["tool_calls"] = [_normalize_tool_call(call) for call in tool_calls]
    content = fields.get("content", "" if fields["role"] == "assistant" else None)
    if isinstance(content, list):
        content = "\n".join(map(_get_part_text, content))
    if not isinstance(content, str):
        raise _malformed_error()
    role = "system" if fields["role"] == "developer" else fields["role"]
    return fields | {"role": role, "content": content}


def _get_part_text(part: Any) -> str:
    part_type = part.get("type") if isinstance(part, Mapping) else None
    if part_type not in ("text", "refusal") or not isinstance(part.get(part_type), str):
        raise MoekitError(
            f"A message has a part of type {part_type!r:.30}. "
            'Give parts like {"type": "text", "text": "Hi"}.'
        )
    return str(part[part_type])


def _normalize_tool_call(call: Any) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise MoekitError("A tool call has no function. Give it one, with a name and arguments.")
    arguments = maybe_parse_json(function.get("arguments") or {})
    return {**call, "function": {"name": function["name"], "arguments": arguments}}


def _malformed_error() -> MoekitError:
    return MoekitError(
        'A conversation is a list of messages like {"role": "user", "content": "Hello"}. '
        "Give each a role and its text."
    )
