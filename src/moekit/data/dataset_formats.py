"""The usual layouts of tuning data, reduced to OpenAI's messages.

A field is read with `Fields.use` only where it goes into the result, so the rest are known.
"""

import json
import re
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from moekit.data.columns import FIELD_COLUMNS, RecordFields, is_blank, is_missing
from moekit.errors import MoekitError
from moekit.text.messages import maybe_parse_json, normalize_messages
from moekit.text.parsers import Tool, ToolConfig

Messages = list[dict[str, Any]]

CONVERSATIONS, TEXTS = FIELD_COLUMNS["messages"], FIELD_COLUMNS["text"]
CONTEXTS = ("input", "context")
PROMPTS = tuple(name for name in FIELD_COLUMNS["prompt"] if name != "context")
ANSWERS = (*FIELD_COLUMNS["completion"], "chosen")
LAYOUT_COLUMNS = {column for columns in FIELD_COLUMNS.values() for column in columns}
MESSAGE_KEYS = {"role", "content", "tool_calls", "weight"}
ROLES = {
    "system": "system", "developer": "system",
    "user": "user", "human": "user", "prompter": "user",
    "assistant": "assistant", "gpt": "assistant", "bot": "assistant", "model": "assistant",
    "chatgpt": "assistant", "function_call": "assistant",
    "tool": "tool", "observation": "tool", "function": "tool", "function_response": "tool",
}  # fmt: skip
SPEAKER = re.compile(r"\n\n(Human|Assistant): ?")
PYTHON_MESSAGES = re.compile(
    r"\[\{('content': .*)?'(role|from)': '(system|user|human|assistant|gpt)'"
)
"""What `DataFrame.to_csv` makes of a list of messages."""


class Conversation(NamedTuple):
    messages: Messages
    tools: tuple[Tool, ...] = ()
    num_prompt_messages: int = 0  # the first so many messages are only a prompt

    @property
    def first_user_text(self) -> str:
        return next((m["content"].strip() for m in self.messages if m["role"] == "user"), "")


def count_known_columns(names: set[str]) -> int:
    """How many are fields of a layout, if there are enough of them for one."""
    is_pair = not names.isdisjoint(PROMPTS) and not names.isdisjoint(ANSWERS)
    wholes = names & {*CONVERSATIONS, *TEXTS, "rejected"}
    return len(wholes | names & {*PROMPTS, *ANSWERS}) if is_pair or wholes else 0


def is_text_record(fields: RecordFields) -> bool:
    return _filled(fields, TEXTS) is not None


def extract_text(fields: RecordFields) -> str:
    name = _first(fields, TEXTS)
    return _text(fields, name) if name else ""


def conversation_to_text(dialogue: Conversation) -> str:
    return "\n\n".join(message["content"] for message in render_tools_as_text(dialogue).messages)


def collect_used_texts(fields: RecordFields, dialogues: Sequence[Conversation]) -> list[str]:
    """Return the texts that a record's dialogues were made of, which another column may repeat."""
    values = [fields[name] for name in fields if name in fields.used and name in LAYOUT_COLUMNS]
    if dialogues and any(isinstance(v, list | Mapping) or _are_messages(v) for v in values):
        return [message["content"] for dialogue in dialogues for message in dialogue.messages]
    return [str(value) for value in values]


def parse_conversation(fields: RecordFields) -> Conversation | None:
    """Return a record's conversation, which for a preference is the chosen side."""
    answer = _first(fields, ANSWERS)
    if name := _filled(fields, CONVERSATIONS):
        messages = _messages(fields.use(name), name)
        if answer and messages[-1]["role"] != "assistant":
            return _answered(fields, answer)
        return Conversation(_with_system(fields, messages), _tools(fields))
    has_prompt = _first(fields, PROMPTS) is not None
    if _first(fields, TEXTS) and not _filled(fields, (*PROMPTS, *ANSWERS)):
        return None  # a row of text, in a table that has conversations too
    if answer and (has_prompt or answer == "chosen"):
        return _answered(fields, answer)
    if has_prompt and (text := _first(fields, TEXTS)):
        return _answered(fields, text)
    return Conversation([]) if _first(fields, CONVERSATIONS) else None


def parse_preference_pair(fields: RecordFields) -> tuple[Conversation, Conversation] | None:
    """Return the chosen and the rejected side. Only what follows their common opening counts."""
    if "chosen" not in fields or "rejected" not in fields:
        return None
    first, second = _answered(fields, "chosen"), _answered(fields, "rejected")
    pairs = zip(first.messages[:-1], second.messages[:-1], strict=False)
    given = sum(takewhile(bool, (a == b for a, b in pairs)))
    return first._replace(num_prompt_messages=given), second._replace(num_prompt_messages=given)


def render_tools_as_text(dialogue: Conversation) -> Conversation:
    """For a model with no format for them: the tools, calls and results as ordinary text."""
    messages = []
    for message in dialogue.messages:
        calls = [
            json.dumps(c["function"], ensure_ascii=False) for c in message.get("tool_calls", ())
        ]
        role = "user" if message["role"] == "tool" else message["role"]
        text = "\n".join(filter(None, [message["content"], *calls]))
        messages.append({"role": role, "content": text, "weight": message.get("weight", 1)})
    if dialogue.tools:
        tools = json.dumps([tool["function"] for tool in dialogue.tools], ensure_ascii=False)
        messages[0]["content"] = f"Tools: {tools}\n\n{messages[0]['content']}"
    return Conversation(messages, (), dialogue.num_prompt_messages)


def _filled(fields: RecordFields, names: tuple[str, ...]) -> str | None:
    for name in names:
        if name in fields and not is_blank(fields[name]):
            return name
    return None


def _first(fields: RecordFields, names: tuple[str, ...]) -> str | None:
    """Return the first of these fields that is filled in, or else the first that is there."""
    present = [name for name in names if name in fields]
    return (_filled(fields, names) or present[0]) if present else None


def _text(fields: RecordFields, name: str) -> str:
    value = fields.use(name)
    if isinstance(value, str) and PYTHON_MESSAGES.match(value):
        raise MoekitError(
            f"Its {name} holds messages as Python prints them. Save the data as JSON Lines."
        )
    if not isinstance(value, str | int | float):
        raise MoekitError(
            f"Its {name} is {value!r:.40}. Make that text, or map it with --columns, "
            "which writes lists and objects out."
        )
    return value if isinstance(value, str) else json.dumps(value)


def _prompt(fields: RecordFields) -> Messages:
    if name := _filled(fields, CONVERSATIONS):
        return _messages(fields.use(name), name)
    if (name := _first(fields, PROMPTS)) is None:
        return []
    if _are_messages(fields[name]):
        return _messages(fields.use(name), name)
    parts = {each: _text(fields, each) for each in FIELD_COLUMNS["prompt"] if each in fields}
    # A second prompt that holds the first may be the same in a template, so it is not joined on.
    for other in parts.keys() - {name, *CONTEXTS}:
        if parts[name].strip() and parts[name] in parts[other]:
            fields.used.remove(other)
            del parts[other]
    turns = []
    for question, answer in _history(fields):
        turns += [("user", question), ("assistant", answer)]
    turns.append(("user", "\n\n".join(filter(str.strip, parts.values()))))
    return _messages([{"role": role, "content": text} for role, text in turns], name)


def _history(fields: RecordFields) -> list[list[str]]:
    history = maybe_parse_json(fields.use("history") or []) if "history" in fields else []
    if not isinstance(history, list) or any(
        not isinstance(pair, list | tuple) or len(pair) != 2 for pair in history
    ):
        raise MoekitError("Its history is malformed. Make it a list of [question, answer] pairs.")
    return history


def _answered(fields: RecordFields, name: str) -> Conversation:
    answer, used_before = _answer(fields, name), set(fields.used)
    prompt = _prompt(fields)
    if prompt and prompt[-1]["role"] == "assistant":  # the whole conversation, with an answer
        last = prompt.pop()["content"]
        sides = [
            _answer(RecordFields(fields), each) for each in (*ANSWERS, "rejected") if each in fields
        ]
        if all(side[-1]["content"] != last for side in sides):
            raise MoekitError(
                f"Its prompt ends with an answer, which {name} would replace. Take that one out."
            )
    if answer[0]["role"] != "assistant":  # it begins with a prompt of its own
        repeated = {message["content"].strip() for message in answer}
        if {message["content"].strip() for message in prompt} - repeated - {""}:
            fields.used = used_before
        prompt = []
    elif not prompt:
        raise MoekitError(f"Its {name} answers no prompt. Map one with --columns prompt=NAME.")
    messages = _with_system(fields, prompt + answer)
    return Conversation(messages, _tools(fields), len(messages) - len(answer))


def _answer(fields: RecordFields, name: str) -> Messages:
    if _are_messages(fields[name]):
        return _messages(fields.use(name), name)
    return [{"role": "assistant", "content": _text(fields, name)}]


def _are_messages(value: Any) -> bool:
    """Text that is JSON is just text, unless it is a list of messages, as in a table's cell."""
    if not isinstance(value, str):
        first = value[0] if isinstance(value, list) and value else value
        return isinstance(first, Mapping) and bool({"role", "from"} & first.keys())
    match maybe_parse_json(value):
        case [{"role": str(speaker), "content": _} | {"from": str(speaker), "value": _}, *_]:
            return speaker.lower() in ROLES
    return bool(SPEAKER.match(value))


def _messages(value: Any, name: str) -> Messages:
    if isinstance(value, str) and SPEAKER.match(value):  # Anthropic's transcripts
        _, *parts = SPEAKER.split(value)
        turns = zip(parts[::2], parts[1::2], strict=True)
        value = [{"role": role, "content": text} for role, text in turns if text]
    value = maybe_parse_json(value)
    value = [value] if isinstance(value, Mapping) else value
    if not isinstance(value, list) or not all(isinstance(each, Mapping) for each in value):
        raise MoekitError(f"Its {name} is {value!r:.40}. Make that a list of messages.")
    return normalize_messages([_message(each) for each in value])


def _message(given: Mapping[str, Any]) -> dict[str, Any]:
    message = {str(key).lower(): value for key, value in given.items() if not is_missing(value)}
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
            {"function": c} for c in (calls if isinstance(calls, list) else [calls])
        ]
    if speaker != "function_call" and content is None and not message.get("tool_calls"):
        raise MoekitError(f"A message from {speaker} has no content. Add its text.")
    return message | {
        "role": ROLES[speaker],
        "content": None if speaker == "function_call" else content,
    }


def _with_system(fields: RecordFields, messages: Messages) -> Messages:
    name = _first(fields, FIELD_COLUMNS["system"])
    if name and messages[0]["role"] != "system" and fields.use(name):
        return [{"role": "system", "content": _text(fields, name)}, *messages]
    return messages


def _tools(fields: RecordFields) -> tuple[Tool, ...]:
    name = _first(fields, FIELD_COLUMNS["tools"])
    tools = (maybe_parse_json(fields.use(name)) if name else None) or []
    wrapped = [
        tool
        if isinstance(tool, Mapping) and "function" in tool
        else {"type": "function", "function": tool}
        for tool in (tools if isinstance(tools, list) else [tools])
    ]
    return ToolConfig.from_options(wrapped, None, None).tools
