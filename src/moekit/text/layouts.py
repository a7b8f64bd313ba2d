"""The usual layouts of tuning data, reduced to OpenAI's messages."""

import json
import re
from collections.abc import Mapping
from itertools import takewhile
from typing import Any, NamedTuple

from moekit.errors import MoekitError
from moekit.text.messages import parsed_if_json, plain_messages
from moekit.text.tools import Tool, ToolUse

Messages = list[dict[str, Any]]

CONVERSATIONS = ("messages", "conversations", "conversation")
PROMPTS = ("instruction", "prompt", "question", "query", "input")
CONTEXTS = ("input", "context")
ANSWERS = ("output", "response", "completion", "answer", "chosen")
TEXTS = ("text", "content")
ROLES = {
    "system": "system", "developer": "system",
    "user": "user", "human": "user", "prompter": "user",
    "assistant": "assistant", "gpt": "assistant", "bot": "assistant", "model": "assistant",
    "function_call": "assistant",
    "tool": "tool", "observation": "tool", "function": "tool", "function_response": "tool",
}  # fmt: skip
SPEAKER = re.compile(r"\n\n(Human|Assistant): ?")


class Dialogue(NamedTuple):
    messages: Messages
    tools: tuple[Tool, ...] = ()
    given: int = 0  # the first so many messages are only a prompt

    @property
    def opening(self) -> str:
        return next((m["content"].strip() for m in self.messages if m["role"] == "user"), "")


def known_names(names: set[str]) -> int:
    """How many are fields of a layout, if there are enough of them for one."""
    is_pair = not names.isdisjoint(PROMPTS) and not names.isdisjoint(ANSWERS)
    wholes = names & {*CONVERSATIONS, *TEXTS, "rejected"}
    return len(wholes | names & {*PROMPTS, *ANSWERS}) if is_pair or wholes else 0


def text_of(fields: Mapping[str, Any]) -> str | None:
    name = _first(fields, TEXTS)
    return None if name is None else _text(fields[name], name)


def running_text(fields: Mapping[str, Any]) -> str:
    """Any record as a document."""
    if (text := text_of(fields)) is not None:
        return text
    if dialogue := dialogue_of(fields):
        return "\n\n".join(message["content"] for message in without_tools(dialogue).messages)
    raise unknown(fields, "a field named text")


def dialogue_of(fields: Mapping[str, Any]) -> Dialogue | None:
    """Of a preference, the better side."""
    prompt, answer = _prompt(fields), _first(fields, ANSWERS)
    if _first(fields, CONVERSATIONS) and (prompt[-1]["role"] == "assistant" or not answer):
        return Dialogue(_with_system(fields, prompt), _tools(fields))
    if answer and (prompt or answer == "chosen"):
        return _answered(fields, prompt, answer)
    text = _first(fields, TEXTS)
    return _answered(fields, prompt, text) if prompt and text else None


def preference_of(fields: Mapping[str, Any]) -> tuple[Dialogue, Dialogue]:
    """The chosen and the rejected. Only what follows their common opening counts."""
    if "chosen" not in fields or "rejected" not in fields:
        raise unknown(fields, "prompt, chosen and rejected")
    first, second = (_answered(fields, _prompt(fields), side) for side in ("chosen", "rejected"))
    pairs = zip(first.messages[:-1], second.messages[:-1], strict=False)
    given = sum(takewhile(bool, (a == b for a, b in pairs)))
    return first._replace(given=given), second._replace(given=given)


def unknown(fields: Mapping[str, Any], wanted: str) -> MoekitError:
    return MoekitError(f"Its fields are {', '.join(fields) or 'empty':.100}. Give it {wanted}.")


def without_tools(dialogue: Dialogue) -> Dialogue:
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
    return Dialogue(messages, (), dialogue.given)


def _first(fields: Mapping[str, Any], names: tuple[str, ...]) -> str | None:
    """The first of these fields that is filled in, or else the first that is there."""
    present = [name for name in names if name in fields]
    return next((name for name in present if fields[name] != ""), next(iter(present), None))


def _text(value: Any, name: str) -> str:
    if not isinstance(value, str | int | float):
        raise MoekitError(f"Its {name} is {value!r:.40}. Make that text.")
    return value if isinstance(value, str) else json.dumps(value)


def _prompt(fields: Mapping[str, Any]) -> Messages:
    if name := _first(fields, CONVERSATIONS):
        return _messages(fields[name], name)
    if (name := _first(fields, PROMPTS)) is None:
        return []
    if _are_messages(fields[name]):
        return _messages(fields[name], name)
    given = {n: _text(fields[n], n) for n in (*PROMPTS, *CONTEXTS) if n in fields}
    # Some sets also hold the first again, inside a template of their own.
    parts = [text for n, text in given.items() if n in (name, *CONTEXTS) or given[name] not in text]
    turns = [("user", "\n\n".join(filter(str.strip, parts)))]
    for question, answer in reversed(_history(fields)):
        turns[:0] = ("user", question), ("assistant", answer)
    return _messages([{"role": role, "content": text} for role, text in turns], name)


def _history(fields: Mapping[str, Any]) -> list[list[str]]:
    history = parsed_if_json(fields.get("history")) or []
    if not isinstance(history, list) or any(
        not isinstance(p, list) or len(p) != 2 for p in history
    ):
        raise MoekitError("Its history is malformed. Make it a list of [question, answer] pairs.")
    return history


def _answered(fields: Mapping[str, Any], prompt: Messages, name: str) -> Dialogue:
    value = fields[name]
    if _are_messages(value):
        answer = _messages(value, name)
    else:
        answer = [{"role": "assistant", "content": _text(value, name)}]
    if answer[0]["role"] != "assistant":  # it repeats the prompt
        prompt = []
    elif not prompt:
        raise unknown(fields, "a prompt as well")
    elif prompt[-1]["role"] == "assistant":  # the whole conversation, beside its last answer
        prompt = prompt[:-1]
    messages = _with_system(fields, prompt + answer)
    return Dialogue(messages, _tools(fields), len(messages) - len(answer))


def _are_messages(value: Any) -> bool:
    """Text that is JSON is just text, unless it is a list of messages, as in a table's cell."""
    if not isinstance(value, str):
        first = value[0] if isinstance(value, list) and value else value
        return isinstance(first, Mapping) and bool({"role", "from"} & first.keys())
    match parsed_if_json(value):
        case [{"role": str(speaker), "content": _} | {"from": str(speaker), "value": _}, *_]:
            return speaker.lower() in ROLES
    return bool(SPEAKER.match(value))


def _messages(value: Any, name: str) -> Messages:
    if isinstance(value, str) and SPEAKER.match(value):  # Anthropic's transcripts
        _, *parts = SPEAKER.split(value)
        turns = zip(parts[::2], parts[1::2], strict=True)
        value = [{"role": role, "content": text} for role, text in turns if text]
    value = parsed_if_json(value)
    value = [value] if isinstance(value, Mapping) else value
    if not isinstance(value, list) or not all(isinstance(each, Mapping) for each in value):
        raise MoekitError(f"Its {name} is {value!r:.40}. Make that a list of messages.")
    return plain_messages([_message(each) for each in value])


def _message(given: Mapping[str, Any]) -> dict[str, Any]:
    message = {key.lower(): value for key, value in given.items() if value is not None}
    speaker = str(message.pop("from", None) or message.get("role")).strip().lower()
    if speaker not in ROLES:
        raise MoekitError(
            f"A message's role is {speaker!r:.30}. Use system, user, assistant or tool."
        )
    content = message.pop("value", message.get("content"))
    calls = (
        parsed_if_json(content)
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


def _with_system(fields: Mapping[str, Any], messages: Messages) -> Messages:
    name = _first(fields, ("system", "system_prompt"))
    if name and fields[name] and messages[0]["role"] != "system":
        return [{"role": "system", "content": _text(fields[name], name)}, *messages]
    return messages


def _tools(fields: Mapping[str, Any]) -> tuple[Tool, ...]:
    tools = parsed_if_json(fields.get("tools") or fields.get("functions")) or []
    wrapped = [
        tool
        if isinstance(tool, Mapping) and "function" in tool
        else {"type": "function", "function": tool}
        for tool in (tools if isinstance(tools, list) else [tools])
    ]
    return ToolUse.of(wrapped, None, None).offered
