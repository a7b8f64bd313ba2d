"""Mistral's instruction format, token for token as `mistral-common` writes it."""

import json
from collections.abc import Sequence
from typing import Any

from moekit.errors import MoekitError
from moekit.text.messages import Message, maybe_parse_json
from moekit.text.parsers import Tool
from moekit.text.tokenizer import Tokenizer

FOLLOWERS = {None: ["user"], "user": ["assistant"], "assistant": ["user", "tool"]}
FOLLOWERS["tool"] = ["tool", "assistant", "user"]

MISTRAL_CHAT_TEMPLATE = (
    "<s>{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% elif m.role == 'assistant' %}{{ m.content }}</s>"
    "{% else %}{{ raise_exception('This role is not supported.') }}{% endif %}{% endfor %}"
)
"""What Mistral's own layout leaves unsaid."""


def encode_mistral(
    tokenizer: Tokenizer, messages: Sequence[Message], tools: Sequence[Tool], answered: bool
) -> list[int]:
    turns, markup = _turns(messages), tokenizer.encode_with_special_tokens
    if not turns or (turns[-1]["role"] == "assistant") != answered:
        raise _out_of_order()
    # Where [INST] has become a special token, the system text has moved to the last turn.
    marked = tokenizer.token_to_id("[INST]") is not None
    host = [turn for turn in turns if turn["role"] == "user"][-1 if marked else 0]
    system = [m["content"] for m in messages if m["role"] == "system" and m["content"]]
    host["content"] = "\n\n".join([*system, host["content"]])

    def tagged(tag: str, value: Any, closed: bool = True) -> list[int]:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        return markup(f"[{tag}]") + tokenizer.encode(text) + markup(f"[/{tag}]" * closed)

    ids = markup("<s>")
    for turn in turns:
        text = turn["content"]
        if turn is host and tools:
            ids += tagged("AVAILABLE_TOOLS", [_described(tool["function"]) for tool in tools])
        if turn["role"] == "user":
            ids += tagged("INST", text) if marked else tokenizer.encode(f"[INST] {text} [/INST]")
        elif turn["role"] == "tool":
            result = {"content": maybe_parse_json(text), "call_id": turn.get("tool_call_id")}
            ids += tagged("TOOL_RESULTS", result)
        else:
            ids += tokenizer.encode(text.rstrip(" ") if marked else text)
            if calls := turn.get("tool_calls"):
                written = [c["function"] | ({"id": c["id"]} if c.get("id") else {}) for c in calls]
                ids += tagged("TOOL_CALLS", written, closed=False)
            ids += markup("</s>")
    return ids


def _turns(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Without the system's messages, and with runs from one speaker joined."""
    turns: list[dict[str, Any]] = []
    for message in messages:
        role, last = message["role"], turns[-1]["role"] if turns else None
        if role == last != "tool":
            turns[-1]["content"] += "\n\n" + message["content"]
            turns[-1]["tool_calls"] = turns[-1].get("tool_calls", []) + message.get(
                "tool_calls", []
            )
        elif role in FOLLOWERS[last]:
            turns.append(dict(message))
        elif role != "system":
            raise _out_of_order()
    return turns


def _described(function: Tool) -> Tool:
    fields = {
        "description": function.get("description") or "",
        "parameters": function.get("parameters") or {},
    }
    return {"type": "function", "function": {"name": function["name"], **fields}}


def _out_of_order() -> MoekitError:
    return MoekitError(
        "This model needs user and assistant turns that begin and end with the user's. "
        "Check the roles and their order."
    )
