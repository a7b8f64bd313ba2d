"""Mistral's instruction format, token for token as `mistral-common` writes it."""

import json
from collections.abc import Sequence
from typing import Any

from moekit.errors import MoekitError
from moekit.text.messages import Message, maybe_parse_json
from moekit.text.parsers import Tool
from moekit.text.tokenizer import Tokenizer

NEXT_ROLES = {
    None: ["user"],
    "user": ["assistant"],
    "assistant": ["user", "tool"],
    "tool": ["tool", "assistant", "user"],
}
"""The roles that may follow each role. None stands for the start of the conversation."""

MISTRAL_CHAT_TEMPLATE = (
    "<s>{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% elif m.role == 'assistant' %}{{ m.content }}</s>"
    "{% else %}{{ raise_exception('This role is not supported.') }}{% endif %}{% endfor %}"
)
"""The chat template to save with a checkpoint from Mistral's own layout, which has none."""


def encode_mistral(
    tokenizer: Tokenizer,
    messages: Sequence[Message],
    tools: Sequence[Tool],
    ends_with_assistant: bool,
) -> list[int]:
    """Encode normalised messages. `ends_with_assistant` says whose turn must be the last."""
    turns = _merge_turns(messages)
    if not turns or (turns[-1]["role"] == "assistant") != ends_with_assistant:
        raise _role_order_error()
    # In versions where [INST] is a special token, the system text goes into the last user turn.
    has_inst_token = tokenizer.token_to_id("[INST]") is not None
    user_turns = [turn for turn in turns if turn["role"] == "user"]
    system_turn = user_turns[-1] if has_inst_token else user_turns[0]
    system = [m["content"] for m in messages if m["role"] == "system" and m["content"]]
    system_turn["content"] = "\n\n".join([*system, system_turn["content"]])

    encode_special = tokenizer.encode_with_special_tokens

    def encode_tagged(tag: str, value: Any, closed: bool = True) -> list[int]:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        ids = encode_special(f"[{tag}]") + tokenizer.encode(text)
        return ids + encode_special(f"[/{tag}]") if closed else ids

    ids = encode_special("<s>")
    for turn in turns:
        text = turn["content"]
        if turn is system_turn and tools:
            ids += encode_tagged("AVAILABLE_TOOLS", [_describe_tool(tool) for tool in tools])
        if turn["role"] == "user" and has_inst_token:
            ids += encode_tagged("INST", text)
        elif turn["role"] == "user":
            ids += tokenizer.encode(f"[INST] {text} [/INST]")
        elif turn["role"] == "tool":
            result = {"content": maybe_parse_json(text), "call_id": turn.get("tool_call_id")}
            ids += encode_tagged("TOOL_RESULTS", result)
        else:
            ids += tokenizer.encode(text.rstrip(" ") if has_inst_token else text)
            if tool_calls := [_describe_tool_call(call) for call in turn.get("tool_calls", ())]:
                ids += encode_tagged("TOOL_CALLS", tool_calls, closed=False)
            ids += encode_special("</s>")
    return ids


def _merge_turns(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Drop system messages, and join consecutive messages of the user or of the assistant."""
    turns: list[dict[str, Any]] = []
    for message in messages:
        role = message["role"]
        last_role = turns[-1]["role"] if turns else None
        if role == last_role and role != "tool":
            last = turns[-1]
            last["content"] += "\n\n" + message["content"]
            last["tool_calls"] = last.get("tool_calls", []) + message.get("tool_calls", [])
        elif role in NEXT_ROLES[last_role]:
            turns.append(dict(message))
        elif role != "system":
            raise _role_order_error()
    return turns


def _describe_tool(tool: Tool) -> Tool:
    function = tool["function"]
    fields = {
        "name": function["name"],
        "description": function.get("description") or "",
        "parameters": function.get("parameters") or {},
    }
    return {"type": "function", "function": fields}


def _describe_tool_call(call: dict[str, Any]) -> Any:
    return call["function"] | {"id": call["id"]} if call.get("id") else call["function"]


def _role_order_error() -> MoekitError:
    return MoekitError(
        "This model needs user and assistant turns that begin and end with the user's. "
        "Check the roles and their order."
    )
