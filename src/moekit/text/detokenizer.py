"""The incremental detokenizer, and the matching of stop strings in streamed text."""

import codecs
from collections.abc import Sequence


class Detokenizer:
    """Decodes tokens' bytes as they arrive, and holds back an incomplete UTF-8 character."""

    def __init__(self, strip_leading_space: bool = False) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._strip_leading_space = strip_leading_space

    def push(self, data: bytes, final: bool = False) -> str:
        text = self._decoder.decode(data, final)
        if self._strip_leading_space and text:
            text = text.removeprefix(" ")
            self._strip_leading_space = False
        return text


class StopMatcher:
    """Passes streamed text through, up to the first stop string that is completed."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.remainder: str | None = None  # The text after the stop string, once one has matched.
        self._stops = stops
        self._held = ""

    def push(self, text: str, final: bool = False) -> str:
        """Return the text that cannot be part of a stop string. `final` releases the rest too."""
        text = self._held + text
        matches = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if matches:
            end, start = min(matches)
            self.remainder = text[end:]
            return text[:start]
        cut = len(text) if final else self._find_partial_match(text)
        self._held = text[cut:]
        return text[:cut]

    def _find_partial_match(self, text: str) -> int:
        """Return where the longest suffix that could grow into a stop string starts."""
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                return start
        return len(text)
