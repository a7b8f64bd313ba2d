"""The process in which llguidance compiles grammars and computes token masks.

llguidance limits most of its work, but a grammar of a few hundred bytes can still take it minutes
and gigabytes, or overflow its stack. Only a process can be stopped in the middle of that.
"""

import os
import pickle
import sys
import threading
import time
from typing import Any, BinaryIO, NamedTuple

import llguidance
import psutil

MAX_MASK_SECONDS, MAX_MASK_BYTES = 3, 2**29
"""The processor time and the memory that one mask may take, with its grammar's compilation."""

TOTAL_BYTES = 2**30
"""Lexers keep every state that they visit. Past this, the process is replaced by a fresh one."""

READY_LINE, EXIT_OVER_LIMIT = b"moekit is ready\n", 3
"""The last line before the results begin, and an exit status."""

POLL_SECONDS = 0.02
STACK_BYTES = 2**29  # llguidance recurses along a schema's references

LIMITS = llguidance.LLParserLimits(step_max_items=20_000_000, verbose_errors=False)
"""A recursive GBNF grammar is parsed a character at a time, over the whole vocabulary."""


class MaskRequest(NamedTuple):
    """Asks for an answer's next mask or, without tokens, drops the answer."""

    matcher_id: int
    tokens: list[int] | None = None  # those that this process has not seen
    grammar_id: int = 0
    grammar: str | None = None  # if it does not know the answer yet


class MaskResult(NamedTuple):
    mask: bytes = b""
    error: str = ""
    seconds: float = 0.0
    needs_restart: bool = False  # the process has passed `TOTAL_BYTES`


class MaskServer:
    def __init__(self, vocabulary: Any) -> None:
        wrapper = llguidance.TokenizerWrapper(vocabulary)
        self._vocabulary = llguidance.LLTokenizer(wrapper, eos_token=vocabulary.eos_ids)
        self._grammars: dict[int, llguidance.LLMatcher] = {}  # before any token
        self._answers: dict[int, tuple[llguidance.LLMatcher, int]] = {}  # with its grammar's id
        self._process, self._busy = psutil.Process(), threading.Event()
        self._started, self._bytes = 0.0, self._process.memory_info().rss
        self._bytes_before = self._bytes

    def serve(self, calls: BinaryIO, results: BinaryIO) -> None:
        try:
            while True:
                call = MaskRequest(*pickle.load(calls))
                self._started, self._bytes_before = time.process_time(), self._bytes
                self._busy.set()
                result = self._answer(call)
                self._busy.clear()
                pickle.dump(tuple(result), results)
                results.flush()
        finally:
            os._exit(0)  # the parent has closed the pipe, or takes this for a failed call

    def enforce_limits(self) -> None:
        while self._busy.wait():
            time.sleep(POLL_SECONDS)
            self._bytes = self._process.memory_info().rss
            is_over = (
                time.process_time() - self._started > MAX_MASK_SECONDS
                or self._bytes - self._bytes_before > MAX_MASK_BYTES
            )
            if is_over and self._busy.is_set():
                os._exit(EXIT_OVER_LIMIT)

    def _answer(self, call: MaskRequest) -> MaskResult:
        if call.tokens is None:
            _, grammar_id = self._answers.pop(call.matcher_id)
            if all(other != grammar_id for _, other in self._answers.values()):
                del self._grammars[grammar_id]
            return MaskResult()
        if call.grammar is not None:
            if call.grammar_id not in self._grammars:
                self._grammars[call.grammar_id] = llguidance.LLMatcher(
                    self._vocabulary, call.grammar, log_level=0, limits=LIMITS
                )
            start = self._grammars[call.grammar_id].deep_copy()
            self._answers[call.matcher_id] = start, call.grammar_id
        matcher, _ = self._answers[call.matcher_id]
        matcher.consume_tokens(call.tokens)
        mask, seconds = matcher.compute_bitmask(), time.process_time() - self._started
        return MaskResult(mask, matcher.get_error(), seconds, self._bytes > TOTAL_BYTES)


def main() -> None:
    calls, results = sys.stdin.buffer, sys.stdout.buffer
    sys.stdout.flush()
    results.write(READY_LINE)
    results.flush()
    matchers = MaskServer(pickle.load(calls))
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=matchers.serve, args=(calls, results)).start()
    matchers.enforce_limits()


if __name__ == "__main__":
    main()
