"""Tools that a model may call, and how each family writes a call."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from moekit.errors import MoekitError

Tool = Mapping[str, Any]
"""As OpenAI has it: `{"type": "function", "function": {"name", "description", "parameters"}}`."""


class CallFormat(NamedTuple):
    """A call is `{"name": …, "arguments": …}`: in one JSON list, or each between its own tags."""

    openers: tuple[str, ...]  # the first is the family's own
    closer: str | None = None  # none for a list


GRANITE = CallFormat(("<|tool_call|>", "<tool_call>"))  # 3.1 often spells out the second
MISTRAL = CallFormat(("[TOOL_CALLS]",))
HERMES = CallFormat(("<tool_call>",), "</tool_call>")  # Qwen's too


class ToolUse(NamedTuple):
    """What one answer may call."""

    offered: tuple[Tool, ...] = ()  # those that the prompt describes
    callable: tuple[Tool, ...] = ()
    required: bool = False
    parallel: bool = True

    @classmethod
    def of(cls, tools: Any, choice: Any, parallel: bool | None) -> "ToolUse":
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
