"""Turning tokens into text as they arrive."""

import codecs
from collections.abc import Sequence


class Detokenizer:
    """Releases only whole characters."""

    def __init__(self, strip_leading_space: bool = False) -> None:
        self._decoder, self._drop_space = (
            codecs.getincrementaldecoder("utf-8")("replace"),
            strip_leading_space,
        )

    def push(self, data: bytes, final: bool = False) -> str:
        text = self._decoder.decode(data, final)
        if self._drop_space and text:
            text, self._drop_space = text.removeprefix(" "), False
        return text


class StopMatcher:
    """Releases the text before the first of some markers, and never a part of one."""

    def __init__(self, markers: Sequence[str]) -> None:
        self.remainder: str | None = None  # what followed the marker, once one has come
        self._markers, self._held = markers, ""

    def push(self, text: str, final: bool = False) -> str:
        text = self._held + text
        if found := [(at + len(m), at) for m in self._markers if (at := text.find(m)) >= 0]:
            end, start = min(found)
            self.remainder = text[end:]
            return text[:start]
        starts = (i for i in range(len(text)) if any(m.startswith(text[i:]) for m in self._markers))
        cut = len(text) if final else next(starts, len(text))
        self._held = text[cut:]
        return text[:cut]
