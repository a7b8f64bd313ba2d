"""Taking an answer apart as it comes: its thoughts, then its text, then its calls."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from moekit.errors import MoekitError
from moekit.text.detokenizer import StopMatcher

ReasoningState = Literal["never", "maybe", "already"]
THINK_START, THINK_END = "<think>", "</think>"

CALL_HEAD = re.compile(r'\{"name": "([^"]*)", "arguments": ')
"""The grammar allows a call to begin in no other way."""


class ToolCallDelta(NamedTuple):
    call_index: int
    name: str | None  # in a call's first piece
    arguments: str


class ParsedDelta(NamedTuple):
    reasoning: str = ""
    text: str = ""
    calls: Sequence[ToolCallDelta] = ()


class OutputParser:
    """Stop strings end the text. Inside thoughts, JSON and calls they are ordinary characters."""

    def __init__(
        self,
        stops: Sequence[str] = (),
        thinking: ReasoningState = "never",
        tool_call_start_tags: Sequence[str] = (),
        is_json: bool = False,
        continues: bool = False,
    ) -> None:
        self._is_json, stops = is_json, () if is_json else stops
        self._thinking, self._opening = thinking, ""
        self._thoughts, self._text, self._stops = (
            StopMatcher([THINK_END]),
            StopMatcher(tool_call_start_tags),
            StopMatcher(stops),
        )
        self._calls = ToolCallParser()
        self._strips = (thinking == "already" and not continues) or is_json

    @property
    def stopped(self) -> bool:
        return self._stops.remainder is not None

    def push(self, text: str, final: bool = False, check_stop: bool = True) -> ParsedDelta:
        reasoning = ""
        if self._thinking == "maybe":
            text = self._look_for_thoughts(text, final)
        if self._thinking == "already":
            reasoning, text = self._stripped(self._thoughts.push(text, final)), ""
            if self._thoughts.remainder is not None:
                text, self._thinking, self._strips = self._thoughts.remainder, "never", True
        if self._text.remainder is not None:
            return ParsedDelta(calls=self._calls.push(text))
        said = self._text.push(self._stripped(text), final)
        if self._is_json and self._text.remainder is None and said.strip():
            # From here on, what looks like an opener is inside one of the JSON's strings.
            said, self._text = said + self._text.push("", final=True), StopMatcher(())
        if check_stop:
            said = self._stops.push(said, final or self._text.remainder is not None)
        return ParsedDelta(
            reasoning, said, () if self.stopped else self._calls.push(self._text.remainder or "")
        )

    def _look_for_thoughts(self, text: str, last: bool) -> str:
        self._opening += text
        start = self._opening.lstrip()
        if start.startswith(THINK_START):
            self._thinking, self._strips = "already", True
            return start.removeprefix(THINK_START)
        if THINK_START.startswith(start) and not last:
            return ""
        self._thinking = "never"
        return self._opening

    def _stripped(self, text: str) -> str:
        """The line breaks after a tag belong to the format."""
        if self._strips:
            text = text.lstrip()
            self._strips = not text
        return text


class ToolCallParser:
    """Finds each call's name, and then passes on its arguments up to their closing brace."""

    def __init__(self) -> None:
        self._calls, self._between = 0, ""
        self._depth: int | None = None  # inside arguments
        self._in_string = self._escaped = False

    def push(self, text: str) -> list[ToolCallDelta]:
        pieces = []
        while text:
            name = None
            if self._depth is None:
                self._between += text
                if not (head := CALL_HEAD.search(self._between)):
                    break
                name, text = head[1], self._between[head.end() :]
                self._calls, self._between, self._depth = self._calls + 1, "", 0
            end = self._scan(text)
            pieces.append(ToolCallDelta(self._calls - 1, name, text[:end]))
            text = text[end:]
        return pieces

    def _scan(self, text: str) -> int:
        assert self._depth is not None
        for index, character in enumerate(text):
            if self._in_string:
                self._in_string = self._escaped or character != '"'
                self._escaped = character == "\\" and not self._escaped
            elif character == '"':
                self._in_string = True
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if self._depth == 0:
                    self._depth = None
                    return index + 1
        return len(text)


# Tools that a model may call, and how each family writes a call.

Tool = Mapping[str, Any]
"""As OpenAI has it: `{"type": "function", "function": {"name", "description", "parameters"}}`."""


class ToolCallFormat(NamedTuple):
    """A call is `{"name": …, "arguments": …}`: in one JSON list, or each between its own tags."""

    start_tags: tuple[str, ...]  # the first is the family's own
    end_tag: str | None = None  # none for a list


GRANITE_TOOL_FORMAT = ToolCallFormat(
    ("<|tool_call|>", "<tool_call>")
)  # 3.1 often spells out the second
MISTRAL_TOOL_FORMAT = ToolCallFormat(("[TOOL_CALLS]",))
HERMES_TOOL_FORMAT = ToolCallFormat(("<tool_call>",), "</tool_call>")  # Qwen's too


class ToolConfig(NamedTuple):
    """What one answer may call."""

    tools: tuple[Tool, ...] = ()  # those that the prompt describes
    allowed_tools: tuple[Tool, ...] = ()
    required: bool = False
    parallel: bool = True

    @classmethod
    def from_options(cls, tools: Any, choice: Any, parallel: bool | None) -> "ToolConfig":
        offered, choice = _checked(tools), choice or "auto"
        if choice == "none" or (choice == "auto" and not offered):
            return cls()
        names, required = _allowed(choice)
        known = [tool["function"]["name"] for tool in offered]
        if not offered or names == [] or any(name not in known for name in names or ()):
            raise MoekitError("tool_choice asks for a tool that is not in tools. Add it there.")
        chosen = tuple(t for t in offered if names is None or t["function"]["name"] in names)
        is_one = isinstance(choice, Mapping) and choice.get("type") == "function"
        return cls(offered, chosen, required, parallel is not False and not is_one)


def _allowed(choice: Any) -> tuple[list[str] | None, bool]:
    """The names that may be called, if not all, and whether one must be."""
    match choice:
        case "auto" | "required":
            return None, choice == "required"
        case {"type": "function", "function": {"name": str(name)}}:
            return [name], True
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(tools)}}:
            return [tool["function"]["name"] for tool in _checked(tools)], mode == "required"
    raise MoekitError(
        f'tool_choice is {choice!r:.50}. Give "auto", "none", "required" or '
        '{"type": "function", "function": {"name": …}}.'
    )


def _checked(tools: Any) -> tuple[Tool, ...]:
    checked = tuple(tools) if isinstance(tools, list | tuple) else () if tools is None else (tools,)
    names = set()
    for tool in checked:
        match tool:
            case {"type": "function", "function": {"name": str(name)}}:
                if not re.fullmatch(r"[\w.:/-]{1,128}", name, re.ASCII) or name in names:
                    raise MoekitError(
                        f"A tool is named {name!r:.50}. "
                        "Give each its own name of letters, digits, _ and -."
                    )
                names.add(name)
            case _:
                raise MoekitError(
                    f"Cannot use {tool!r:.50} as a tool. "
                    'Give {"type": "function", "function": {"name": …, "parameters": …}}.'
                )
    return checked
