"""The streaming reasoning parser and tool call parser, and the formats that they read.

An `OutputFormat` declares how a model writes its reasoning and its tool calls. `OutputParser`
reads it to split a completion, and the grammar compiler reads it to constrain one. `ToolConfig`
holds the tools that a request allows.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from moekit.errors import MoekitError
from moekit.text.detokenizer import StopMatcher

ReasoningState = Literal["never", "maybe", "already"]
"""Whether a completion has no reasoning, may open it, or starts inside it."""


class ToolCallFormat(NamedTuple):
    """The tags around tool calls, each of which is `{"name": …, "arguments": …}`.

    With an `end_tag`, each tool call stands between its own pair of tags. Without one, a single
    start tag is followed by a JSON list of all the tool calls.
    """

    start_tags: tuple[str, ...]  # The official tag, then variants that the model also writes.
    end_tag: str | None = None

    @property
    def start_tag(self) -> str:
        """The official start tag, which the chat template writes."""
        return self.start_tags[0]

    @property
    def tags(self) -> tuple[str, ...]:
        return (*self.start_tags, self.end_tag) if self.end_tag else self.start_tags


class OutputFormat(NamedTuple):
    """A model's reasoning tags and tool call format."""

    reasoning_start_tag: str = "<think>"
    reasoning_end_tag: str = "</think>"
    tool_call_format: ToolCallFormat | None = None  # None if moekit knows no format for the model.

    @property
    def reasoning_tags(self) -> tuple[str, str]:
        return self.reasoning_start_tag, self.reasoning_end_tag


DEFAULT_OUTPUT_FORMAT = OutputFormat()

# Granite 3.1 often spells out `<tool_call>` in place of its special token.
GRANITE_TOOL_FORMAT = ToolCallFormat(("<|tool_call|>", "<tool_call>"))
MISTRAL_TOOL_FORMAT = ToolCallFormat(("[TOOL_CALLS]",))
HERMES_TOOL_FORMAT = ToolCallFormat(("<tool_call>",), "</tool_call>")  # Qwen uses it too.

TOOL_CALL_PREFIX = re.compile(r'\{"name": "([^"]*)", "arguments": ')
"""The start of a tool call. The grammar allows no other spacing or order of keys."""


class ToolCallDelta(NamedTuple):
    """A streamed fragment of one tool call."""

    call_index: int
    name: str | None  # Only a tool call's first delta has the name.
    arguments: str


class ParsedDelta(NamedTuple):
    """What one piece of a completion adds to its reasoning, its text and its tool calls."""

    reasoning: str = ""
    text: str = ""
    tool_calls: Sequence[ToolCallDelta] = ()


class OutputParser:
    """Splits a streamed completion into reasoning, then text, then tool calls.

    This is the reasoning parser, and it hands everything after a tool call's start tag to a
    `ToolCallParser`. Stop strings end the text, but are ordinary characters inside reasoning, JSON
    and tool calls. `tool_call_start_tags` is empty if the request allows no tool call.
    """

    def __init__(
        self,
        stops: Sequence[str] = (),
        reasoning_state: ReasoningState = "never",
        tool_call_start_tags: Sequence[str] = (),
        is_json: bool = False,
        continue_final_message: bool = False,
        output_format: OutputFormat = DEFAULT_OUTPUT_FORMAT,
    ) -> None:
        self._output_format = output_format
        self._is_json = is_json
        self._state = reasoning_state
        self._undecided_text = ""  # This is held until it is known not to open the reasoning.
        self._reasoning_end = StopMatcher([output_format.reasoning_end_tag])
        self._tool_call_start = StopMatcher(tool_call_start_tags)
        self._stop_strings = StopMatcher(() if is_json else stops)
        self._tool_call_parser = ToolCallParser()
        self._skips_whitespace = (
            reasoning_state == "already" and not continue_final_message
        ) or is_json

    @property
    def stopped(self) -> bool:
        """Whether a stop string has ended the text."""
        return self._stop_strings.remainder is not None

    def push(self, text: str, final: bool = False, check_stop: bool = True) -> ParsedDelta:
        """Parse the next piece. A partial tag or stop string is held back unless `final` is set."""
        reasoning, text = self._split_reasoning(text, final)
        if self._tool_call_start.remainder is not None:
            return ParsedDelta(tool_calls=self._tool_call_parser.push(text))

        content = self._tool_call_start.push(self._skip_whitespace(text), final)
        tool_call_text = self._tool_call_start.remainder
        if self._is_json and tool_call_text is None and content.strip():
            # The JSON has begun, so a later start tag can only be inside one of its strings.
            content += self._tool_call_start.push("", final=True)
            self._tool_call_start = StopMatcher(())
        if check_stop:
            content = self._stop_strings.push(content, final or tool_call_text is not None)
        tool_calls = () if self.stopped else self._tool_call_parser.push(tool_call_text or "")
        return ParsedDelta(reasoning, content, tool_calls)

    def _split_reasoning(self, text: str, final: bool) -> tuple[str, str]:
        """Return the part of `text` that is reasoning, and the part that follows it."""
        if self._state == "maybe":
            text = self._detect_reasoning(text, final)
        if self._state != "already":
            return "", text
        reasoning = self._skip_whitespace(self._reasoning_end.push(text, final))
        if self._reasoning_end.remainder is None:
            return reasoning, ""
        self._state = "never"
        self._skips_whitespace = True
        return reasoning, self._reasoning_end.remainder

    def _detect_reasoning(self, text: str, final: bool) -> str:
        """Hold text until it shows whether the completion opens with reasoning, then release it."""
        start_tag = self._output_format.reasoning_start_tag
        self._undecided_text += text
        start = self._undecided_text.lstrip()
        if start.startswith(start_tag):
            self._state = "already"
            self._skips_whitespace = True
            return start.removeprefix(start_tag)
        if start_tag.startswith(start) and not final:
            return ""
        self._state = "never"
        return self._undecided_text

    def _skip_whitespace(self, text: str) -> str:
        """Drop the white space after a tag, which belongs to the format and not to the content."""
        if self._skips_whitespace:
            text = text.lstrip()
            self._skips_whitespace = not text
        return text


class ToolCallParser:
    """A streaming tool call parser. It finds each name, then passes the arguments through."""

    def __init__(self) -> None:
        self._num_calls = 0
        self._buffer = ""  # The text since the last tool call's arguments.
        self._depth: int | None = None  # The depth of braces, or None outside the arguments.
        self._in_string = False
        self._escaped = False

    def push(self, text: str) -> list[ToolCallDelta]:
        deltas = []
        while text:
            name = None
            if self._depth is None:
                self._buffer += text
                if not (prefix := TOOL_CALL_PREFIX.search(self._buffer)):
                    break
                name = prefix[1]
                text = self._buffer[prefix.end() :]
                self._num_calls += 1
                self._buffer = ""
                self._depth = 0
            end = self._scan_arguments(text)
            deltas.append(ToolCallDelta(self._num_calls - 1, name, text[:end]))
            text = text[end:]
        return deltas

    def _scan_arguments(self, text: str) -> int:
        """Return how many characters of `text` belong to the current tool call's arguments."""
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


Tool = Mapping[str, Any]
"""OpenAI's form: `{"type": "function", "function": {"name", "description", "parameters"}}`."""


class ToolConfig(NamedTuple):
    """The tools that one completion may call."""

    tools: tuple[Tool, ...] = ()  # The prompt describes all of these.
    allowed_tools: tuple[Tool, ...] = ()  # The grammar allows only these.
    required: bool = False  # The completion must call a tool.
    parallel: bool = True  # It may make several tool calls.

    @classmethod
    def from_options(cls, tools: Any, choice: Any, parallel: bool | None) -> "ToolConfig":
        """Validate OpenAI's `tools`, `tool_choice` and `parallel_tool_calls`."""
        offered = _validate_tools(tools)
        choice = choice or "auto"
        if choice == "none" or (choice == "auto" and not offered):
            return cls()
        names, required = _parse_tool_choice(choice)
        known = [tool["function"]["name"] for tool in offered]
        names = known if names is None else names
        if not names or any(name not in known for name in names):
            raise MoekitError("tool_choice asks for a tool that is not in tools. Add it there.")
        allowed = tuple(tool for tool in offered if tool["function"]["name"] in names)
        names_one_tool = isinstance(choice, Mapping) and choice.get("type") == "function"
        return cls(offered, allowed, required, parallel is not False and not names_one_tool)


def _parse_tool_choice(choice: Any) -> tuple[list[str] | None, bool]:
    """Return the names that may be called (None for all), and whether a tool call is required."""
    match choice:
        case "auto" | "required":
            return None, choice == "required"
        case {"type": "function", "function": {"name": str(name)}}:
            return [name], True
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(tools)}}:
            return [tool["function"]["name"] for tool in _validate_tools(tools)], mode == "required"
    raise MoekitError(
        f'tool_choice is {choice!r:.50}. Give "auto", "none", "required" or '
        '{"type": "function", "function": {"name": …}}.'
    )


def _validate_tools(tools: Any) -> tuple[Tool, ...]:
    if tools is None:
        return ()
    tools = tools if isinstance(tools, list | tuple) else [tools]
    names = set()
    for tool in tools:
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
    return tuple(tools)
