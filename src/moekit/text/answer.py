"""Taking an answer apart as it comes: its thoughts, then its text, then its calls."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from moekit.text.stream import Until

Thinking = Literal["never", "maybe", "already"]
THINK, END_THINK = "<think>", "</think>"

CALL_HEAD = re.compile(r'\{"name": "([^"]*)", "arguments": ')
"""The grammar allows a call to begin in no other way."""


class CallPiece(NamedTuple):
    call: int
    name: str | None  # in a call's first piece
    arguments: str


class Parts(NamedTuple):
    reasoning: str = ""
    text: str = ""
    calls: Sequence[CallPiece] = ()


class AnswerParser:
    """Stop strings end the text. Inside thoughts, JSON and calls they are ordinary characters."""

    def __init__(
        self,
        stops: Sequence[str] = (),
        thinking: Thinking = "never",
        openers: Sequence[str] = (),
        is_json: bool = False,
        continues: bool = False,
    ) -> None:
        self._is_json, stops = is_json, () if is_json else stops
        self._thinking, self._opening = thinking, ""
        self._thoughts, self._text, self._stops = Until([END_THINK]), Until(openers), Until(stops)
        self._calls = CallParser()
        self._strips = (thinking == "already" and not continues) or is_json

    @property
    def stopped(self) -> bool:
        return self._stops.rest is not None

    def push(self, text: str, last: bool = False, may_stop: bool = True) -> Parts:
        reasoning = ""
        if self._thinking == "maybe":
            text = self._look_for_thoughts(text, last)
        if self._thinking == "already":
            reasoning, text = self._stripped(self._thoughts.push(text, last)), ""
            if self._thoughts.rest is not None:
                text, self._thinking, self._strips = self._thoughts.rest, "never", True
        if self._text.rest is not None:
            return Parts(calls=self._calls.push(text))
        said = self._text.push(self._stripped(text), last)
        if self._is_json and self._text.rest is None and said.strip():
            # From here on, what looks like an opener is inside one of the JSON's strings.
            said, self._text = said + self._text.push("", last=True), Until(())
        if may_stop:
            said = self._stops.push(said, last or self._text.rest is not None)
        return Parts(
            reasoning, said, () if self.stopped else self._calls.push(self._text.rest or "")
        )

    def _look_for_thoughts(self, text: str, last: bool) -> str:
        self._opening += text
        start = self._opening.lstrip()
        if start.startswith(THINK):
            self._thinking, self._strips = "already", True
            return start.removeprefix(THINK)
        if THINK.startswith(start) and not last:
            return ""
        self._thinking = "never"
        return self._opening

    def _stripped(self, text: str) -> str:
        """The line breaks after a tag belong to the format."""
        if self._strips:
            text = text.lstrip()
            self._strips = not text
        return text


class CallParser:
    """Finds each call's name, and then passes on its arguments up to their closing brace."""

    def __init__(self) -> None:
        self._calls, self._between = 0, ""
        self._depth: int | None = None  # inside arguments
        self._in_string = self._escaped = False

    def push(self, text: str) -> list[CallPiece]:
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
            pieces.append(CallPiece(self._calls - 1, name, text[:end]))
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
