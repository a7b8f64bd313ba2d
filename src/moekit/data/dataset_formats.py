"""Converts the usual fine-tuning formats, such as Alpaca and ShareGPT, to OpenAI's messages.

A field is read with `RecordFields.use` only if it goes into the result, so that the reader can tell
which columns went unused.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from moekit.data.columns import FIELD_COLUMNS, RecordFields, is_blank, is_missing
from moekit.errors import MoekitError
from moekit.text.messages import maybe_parse_json, normalize_messages
from moekit.text.parsers import Tool, ToolConfig

Messages = list[dict[str, Any]]

MESSAGE_COLUMNS = FIELD_COLUMNS["messages"]
TEXT_COLUMNS = FIELD_COLUMNS["text"]
CONTEXT_COLUMNS = ("input", "context")
PROMPT_COLUMNS = tuple(name for name in FIELD_COLUMNS["prompt"] if name != "context")
ANSWER_COLUMNS = (*FIELD_COLUMNS["completion"], "chosen")
KNOWN_COLUMNS = {column for columns in FIELD_COLUMNS.values() for column in columns}
MESSAGE_KEYS = {"role", "content", "tool_calls", "weight"}
ROLES = {
    "system": "system", "developer": "system",
    "user": "user", "human": "user", "prompter": "user",
    "assistant": "assistant", "gpt": "assistant", "bot": "assistant", "model": "assistant",
    "chatgpt": "assistant", "function_call": "assistant",
    "tool": "tool", "observation": "tool", "function": "tool", "function_response": "tool",
}  # fmt: skip
TRANSCRIPT_SPEAKER = re.compile(r"\n\n(Human|Assistant): ?")
MESSAGES_REPR = re.compile(
    r"\[\{('content': .*)?'(role|from)': '(system|user|human|assistant|gpt)'"
)
"""Matches the Python `repr` that `DataFrame.to_csv` writes for a list of messages."""


class Conversation(NamedTuple):
    """Messages in OpenAI's format, with the tools that they may call."""

    messages: Messages
    tools: tuple[Tool, ...] = ()
    num_prompt_messages: int = 0  # this many leading messages are not trained on

    @property
    def first_user_text(self) -> str:
        texts = (message["content"] for message in self.messages if message["role"] == "user")
        return next(texts, "").strip()


def count_known_columns(names: set[str]) -> int:
    """Count the names that belong to a dataset format, or return 0 if they do not make one up."""
    is_pair = not names.isdisjoint(PROMPT_COLUMNS) and not names.isdisjoint(ANSWER_COLUMNS)
    standalone = names & {*MESSAGE_COLUMNS, *TEXT_COLUMNS, "rejected"}
    return (
        len(standalone | (names & {*PROMPT_COLUMNS, *ANSWER_COLUMNS}))
        if is_pair or standalone
        else 0
    )


def is_text_record(fields: RecordFields) -> bool:
    return _find_filled(fields, TEXT_COLUMNS) is not None


def extract_text(fields: RecordFields) -> str:
    name = _find_field(fields, TEXT_COLUMNS)
    return _read_text(fields, name) if name else ""


def conversation_to_text(conversation: Conversation) -> str:
    """Join the messages as paragraphs, without a chat template."""
    return "\n\n".join(
        message["content"] for message in render_tools_as_text(conversation).messages
    )


def collect_used_texts(fields: RecordFields, conversations: Sequence[Conversation]) -> list[str]:
    """Return the texts that were read from a record, which an unused column may repeat."""
    values = [fields[name] for name in fields if name in fields.used and name in KNOWN_COLUMNS]
    if conversations and any(
        isinstance(value, list | Mapping) or _are_messages(value) for value in values
    ):
        return [
            message["content"]
            for conversation in conversations
            for message in conversation.messages
        ]
    return [str(value) for value in values]


def parse_conversation(fields: RecordFields) -> Conversation | None:
    """Return a record's conversation, if it has one. Of a preference pair, it is the chosen one."""
    answer = _find_field(fields, ANSWER_COLUMNS)
    if name := _find_filled(fields, MESSAGE_COLUMNS):
        messages = _parse_messages(fields.use(name), name)
        if answer and messages[-1]["role"] != "assistant":
            return _build_conversation(fields, answer)
        return Conversation(_prepend_system(fields, messages), _read_tools(fields))
    has_prompt = _find_field(fields, PROMPT_COLUMNS) is not None
    if _find_field(fields, TEXT_COLUMNS) and not _find_filled(
        fields, (*PROMPT_COLUMNS, *ANSWER_COLUMNS)
    ):
        return None  # a row of text, in a table that has conversations too
    if answer and (has_prompt or answer == "chosen"):
        return _build_conversation(fields, answer)
    if has_prompt and (text := _find_field(fields, TEXT_COLUMNS)):
        return _build_conversation(fields, text)
    return Conversation([]) if _find_field(fields, MESSAGE_COLUMNS) else None


def parse_preference_pair(fields: RecordFields) -> tuple[Conversation, Conversation] | None:
    """Return the chosen and the rejected conversation, whose common prefix is their prompt."""
    if "chosen" not in fields or "rejected" not in fields:
        return None
    chosen = _build_conversation(fields, "chosen")
    rejected = _build_conversation(fields, "rejected")
    num_common = 0
    for left, right in zip(chosen.messages[:-1], rejected.messages[:-1], strict=False):
        if left != right:
            break
        num_common += 1
    return (
        chosen._replace(num_prompt_messages=num_common),
        rejected._replace(num_prompt_messages=num_common),
    )


def render_tools_as_text(conversation: Conversation) -> Conversation:
    """Write tools, tool calls and their results as text, for a model with no format for them."""
    messages = []
    for message in conversation.messages:
        calls = [
            json.dumps(call["function"], ensure_ascii=False)
            for call in message.get("tool_calls", ())
        ]
        role = "user" if message["role"] == "tool" else message["role"]
        text = "\n".join(filter(None, [message["content"], *calls]))
        messages.append({"role": role, "content": text, "weight": message.get("weight", 1)})
    if conversation.tools:
        tools = json.dumps([tool["function"] for tool in conversation.tools], ensure_ascii=False)
        messages[0]["content"] = f"Tools: {tools}\n\n{messages[0]['content']}"
    return Conversation(messages, (), conversation.num_prompt_messages)


def _find_filled(fields: RecordFields, names: tuple[str, ...]) -> str | None:
    for name in names:
        if name in fields and not is_blank(fields[name]):
            return name
    return None


def _find_field(fields: RecordFields, names: tuple[str, ...]) -> str | None:
    """Return the first of these fields that is filled in, or else the first that is there."""
    present = [name for name in names if name in fields]
    return (_find_filled(fields, names) or present[0]) if present else None


def _read_text(fields: RecordFields, name: str) -> str:
    value = fields.use(name)
    if isinstance(value, str) and MESSAGES_REPR.match(value):
        raise MoekitError(
            f"Its {name} holds messages as Python prints them. Save the data as JSON Lines."
        )
    if not isinstance(value, str | int | float):
        raise MoekitError(
            f"Its {name} is {value!r:.40}. Make that text, or map it with --columns, "
            "which writes lists and objects out."
        )
    return value if isinstance(value, str) else json.dumps(value)


def _read_prompt(fields: RecordFields) -> Messages:
    """Read the messages that come before a record's answer."""
    if name := _find_filled(fields, MESSAGE_COLUMNS):
        return _parse_messages(fields.use(name), name)
    if (name := _find_field(fields, PROMPT_COLUMNS)) is None:
        return []
    if _are_messages(fields[name]):
        return _parse_messages(fields.use(name), name)
    parts = {
        column: _read_text(fields, column) for column in FIELD_COLUMNS["prompt"] if column in fields
    }
    # A second prompt that contains the first may be a templated copy of it, so leave it unused.
    for other in parts.keys() - {name, *CONTEXT_COLUMNS}:
        if parts[name].strip() and parts[name] in parts[other]:
            fields.used.remove(other)
            del parts[other]
    turns = []
    for question, answer in _read_history(fields):
        turns += [("user", question), ("assistant", answer)]
    turns.append(("user", "\n\n".join(filter(str.strip, parts.values()))))
    return _parse_messages([{"role": role, "content": text} for role, text in turns], name)


def _read_history(fields: RecordFields) -> list[list[str]]:
    history = maybe_parse_json(fields.use("history") or []) if "history" in fields else []
    if not isinstance(history, list) or any(
        not isinstance(pair, list | tuple) or len(pair) != 2 for pair in history
    ):
        raise MoekitError("Its history is malformed. Make it a list of [question, answer] pairs.")
    return history


def _build_conversation(fields: RecordFields, name: str) -> Conversation:
    """Build the conversation that ends with the answer in the field `name`."""
    answer = _read_answer(fields, name)
    used_before = set(fields.used)
    prompt = _read_prompt(fields)
    if prompt and prompt[-1]["role"] == "assistant":  # the prompt includes an answer
        last = prompt.pop()["content"]
        scratch = RecordFields(fields)  # reading from a copy marks nothing as used
        candidates = [
            _read_answer(scratch, column)
            for column in (*ANSWER_COLUMNS, "rejected")
            if column in fields
        ]
        if all(candidate[-1]["content"] != last for candidate in candidates):
            raise MoekitError(
                f"Its prompt ends with an answer, which {name} would replace. Take that one out."
            )
    if answer[0]["role"] != "assistant":  # the answer includes its own prompt
        repeated = {message["content"].strip() for message in answer}
        if {message["content"].strip() for message in prompt} - repeated - {""}:
            fields.used = used_before  # the prompt column differs, and so goes unused
        prompt = []
    elif not prompt:
        raise MoekitError(f"Its {name} answers no prompt. Map one with --columns prompt=NAME.")
    messages = _prepend_system(fields, prompt + answer)
    return Conversation(messages, _read_tools(fields), len(messages) - len(answer))


def _read_answer(fields: RecordFields, name: str) -> Messages:
    if _are_messages(fields[name]):
        return _parse_messages(fields.use(name), name)
    return [{"role": "assistant", "content": _read_text(fields, name)}]


def _are_messages(value: Any) -> bool:
    """Return whether a value holds messages, which in a string are JSON or a transcript."""
    if not isinstance(value, str):
        first = value[0] if isinstance(value, list) and value else value
        return isinstance(first, Mapping) and bool({"role", "from"} & first.keys())
    match maybe_parse_json(value):
        case [{"role": str(speaker), "content": _} | {"from": str(speaker), "value": _}, *_]:
            return speaker.lower() in ROLES
    return bool(TRANSCRIPT_SPEAKER.match(value))


def _parse_messages(value: Any, name: str) -> Messages:
    if isinstance(value, str) and TRANSCRIPT_SPEAKER.match(
        value
    ):  # a transcript, as in Anthropic's HH-RLHF
        _, *parts = TRANSCRIPT_SPEAKER.split(value)
        turns = zip(parts[::2], parts[1::2], strict=True)
        value = [{"role": role, "content": text} for role, text in turns if text]
    value = maybe_parse_json(value)
    value = [value] if isinstance(value, Mapping) else value
    if not isinstance(value, list) or not all(isinstance(item, Mapping) for item in value):
        raise MoekitError(f"Its {name} is {value!r:.40}. Make that a list of messages.")
    return normalize_messages([_parse_message(item) for item in value])


def _parse_message(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Convert one message, which may use ShareGPT's keys and roles, to OpenAI's format."""
    message = {str(key).lower(): value for key, value in stored.items() if not is_missing(value)}
    speaker = str(message.pop("from", None) or message.get("role")).strip().lower()
    if speaker not in ROLES:
        raise MoekitError(
            f"A message's role is {speaker!r:.30}. Use system, user, assistant or tool."
        )
    content = message["content"] if "content" in message else message.pop("value", None)
    if message.get("weight", 1) not in (0, 1):
        raise MoekitError(f"A message's weight is {message['weight']!r:.30}. Make it 0 or 1.")
    calls = (
        maybe_parse_json(content)
        if speaker == "function_call"
        else message.pop("function_call", None)
    )
    if calls:
        message["tool_calls"] = [
            {"function": call} for call in (calls if isinstance(calls, list) else [calls])
        ]
    if speaker != "function_call" and content is None and not message.get("tool_calls"):
        raise MoekitError(f"A message from {speaker} has no content. Add its text.")
    return message | {
        "role": ROLES[speaker],
        "content": None if speaker == "function_call" else content,
    }


def _prepend_system(fields: RecordFields, messages: Messages) -> Messages:
    name = _find_field(fields, FIELD_COLUMNS["system"])
    if name and messages[0]["role"] != "system" and fields.use(name):
        return [{"role": "system", "content": _read_text(fields, name)}, *messages]
    return messages


def _read_tools(fields: RecordFields) -> tuple[Tool, ...]:
    name = _find_field(fields, FIELD_COLUMNS["tools"])
    tools = (maybe_parse_json(fields.use(name)) if name else None) or []
    wrapped = [
        tool
        if isinstance(tool, Mapping) and "function" in tool
        else {"type": "function", "function": tool}
        for tool in (tools if isinstance(tools, list) else [tools])
    ]
    return ToolConfig.from_options(wrapped, None, None).tools
