"""Turning tokens into text as they arrive."""

import codecs
from collections.abc import Sequence


class TextStream:
    """Releases only text that is final: whole characters that cannot begin a stop string."""

    def __init__(self, stops: Sequence[str] = (), drop_space: bool = False) -> None:
        self.stopped = False
        self._stops, self._drop_space = stops, drop_space
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""

    def push(self, data: bytes, last: bool = False) -> str:
        text = self._held + self._decoder.decode(data, last)
        if self._drop_space and text:
            text, self._drop_space = text.removeprefix(" "), False
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            self.stopped = True
            return text[: min(found)[1]]
        starts = (i for i in range(len(text)) if any(s.startswith(text[i:]) for s in self._stops))
        cut = len(text) if last else next(starts, len(text))
        self._held = text[cut:]
        return text[:cut]
