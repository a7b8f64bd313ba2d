"""The subprocess in which llguidance compiles grammars and computes token masks.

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

MAX_MASK_SECONDS = 3
"""The CPU time that one mask may take, including the compilation of its grammar."""

MAX_MASK_BYTES = 2**29
"""The memory that one mask may take, including the compilation of its grammar."""

MAX_PROCESS_BYTES = 2**30
"""Lexers keep every state that they visit, so a process that grows past this is restarted."""

READY_LINE = b"moekit is ready\n"
"""The last line on standard output before the results begin."""

EXIT_OVER_LIMIT = 3
"""The exit status after a mask has passed its limit of time or memory."""

POLL_SECONDS = 0.02
STACK_BYTES = 2**29  # llguidance recurses along a schema's references.

PARSER_LIMITS = llguidance.LLParserLimits(step_max_items=20_000_000, verbose_errors=False)
"""The limit is high because a recursive GBNF grammar is parsed a character at a time, over the
whole vocabulary."""


class MaskRequest(NamedTuple):
    """Asks for a matcher's next token mask. If `tokens` is None, it frees the matcher."""

    matcher_id: int
    tokens: list[int] | None = None  # The tokens that the matcher has not consumed yet.
    grammar_id: int = 0
    grammar: str | None = None  # This is set if the process does not have the matcher yet.


class MaskResult(NamedTuple):
    """The reply to a `MaskRequest`."""

    mask: bytes = b""  # One bit for each token, which is set if the token is allowed.
    error: str = ""
    seconds: float = 0.0  # The CPU time that the mask took.
    needs_restart: bool = False  # The process has passed `MAX_PROCESS_BYTES`.


class MaskServer:
    """Serves mask requests on one thread, while another thread enforces the limits."""

    def __init__(self, tokenizer: Any) -> None:
        wrapper = llguidance.TokenizerWrapper(tokenizer)
        self._tokenizer = llguidance.LLTokenizer(wrapper, eos_token=tokenizer.eos_ids)
        self._initial_matchers: dict[int, llguidance.LLMatcher] = {}  # By grammar id.
        self._matchers: dict[int, llguidance.LLMatcher] = {}  # By matcher id.
        self._grammar_ids: dict[int, int] = {}  # By matcher id.
        self._process = psutil.Process()
        self._busy = threading.Event()
        self._rss = self._process.memory_info().rss
        self._start_rss = self._rss
        self._start_time = 0.0

    def serve(self, requests: BinaryIO, results: BinaryIO) -> None:
        try:
            while True:
                request = MaskRequest(*pickle.load(requests))
                self._start_time = time.process_time()
                self._start_rss = self._rss
                self._busy.set()
                result = self._handle(request)
                self._busy.clear()
                pickle.dump(tuple(result), results)
                results.flush()
        finally:
            os._exit(0)  # The parent has closed the pipe, or will see this as a failed request.

    def enforce_limits(self) -> None:
        """Exit the process as soon as a request takes too much time or memory."""
        while self._busy.wait():
            time.sleep(POLL_SECONDS)
            self._rss = self._process.memory_info().rss
            is_over_limit = (
                time.process_time() - self._start_time > MAX_MASK_SECONDS
                or self._rss - self._start_rss > MAX_MASK_BYTES
            )
            if is_over_limit and self._busy.is_set():
                os._exit(EXIT_OVER_LIMIT)

    def _handle(self, request: MaskRequest) -> MaskResult:
        matcher_id, tokens, grammar_id, grammar = request
        if tokens is None:
            self._free_matcher(matcher_id)
            return MaskResult()
        if grammar is not None:
            if grammar_id not in self._initial_matchers:
                self._initial_matchers[grammar_id] = llguidance.LLMatcher(
                    self._tokenizer, grammar, log_level=0, limits=PARSER_LIMITS
                )
            self._matchers[matcher_id] = self._initial_matchers[grammar_id].deep_copy()
            self._grammar_ids[matcher_id] = grammar_id
        matcher = self._matchers[matcher_id]
        matcher.consume_tokens(tokens)
        mask = matcher.compute_bitmask()
        seconds = time.process_time() - self._start_time
        return MaskResult(mask, matcher.get_error(), seconds, self._rss > MAX_PROCESS_BYTES)

    def _free_matcher(self, matcher_id: int) -> None:
        del self._matchers[matcher_id]
        grammar_id = self._grammar_ids.pop(matcher_id)
        if grammar_id not in self._grammar_ids.values():
            del self._initial_matchers[grammar_id]


def main() -> None:
    requests = sys.stdin.buffer
    results = sys.stdout.buffer
    sys.stdout.flush()
    results.write(READY_LINE)
    results.flush()
    server = MaskServer(pickle.load(requests))
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=server.serve, args=(requests, results)).start()
    server.enforce_limits()


if __name__ == "__main__":
    main()
