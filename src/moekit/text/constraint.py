"""Follows an answer through a compiled grammar, and masks the tokens that cannot come next."""

import os
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache

import llguidance
import numpy as np

from moekit.errors import SchemaError

LIMITS = llguidance.LLParserLimits(max_lexer_states=50_000, verbose_errors=False)
"""The lexer keeps every state that a mask visits. This many take up to about 30 MB."""

STACK_BYTES = 2**29
"""llguidance recurses along a schema's references, and a full stack would end the process."""
STARTING = threading.Lock()

PATIENCE_SECONDS = 0.02
"""The engine waits this long for a token mask. After that, the batch goes on without its answer."""

SLOW_SECONDS = 0.005
"""After a mask that takes this long, the next goes to a thread where it delays only its like."""

REPLAY_TOKENS = 32
"""The lexer may do only so much work between two masks, and this many tokens stay within that."""


@cache
def _worker(is_slow: bool) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "moekit-slow-masks" if is_slow else "moekit-masks")


if hasattr(os, "register_at_fork"):  # a child process has none of its parent's threads
    os.register_at_fork(after_in_child=_worker.cache_clear)


class CompiledGrammar:
    """A grammar that is known to compile, and to allow some first token."""

    def __init__(self, vocabulary: llguidance.LLTokenizer, source: str) -> None:
        self._vocabulary, self._source, started = vocabulary, source, time.monotonic()
        self._unused = [self.new_matcher()]
        self._unused[0].compute_bitmask()
        _check(self._unused[0])
        self.is_slow = time.monotonic() - started > PATIENCE_SECONDS

    def new_matcher(self) -> llguidance.LLMatcher:
        """Compiled afresh, because `deep_copy` would share the lexer's states and its lock."""
        with ThreadPoolExecutor(1) as deep:
            with STARTING:
                usual = threading.stack_size(STACK_BYTES)
                matcher = deep.submit(
                    llguidance.LLMatcher, self._vocabulary, self._source, log_level=0, limits=LIMITS
                )
                threading.stack_size(usual)
            return matcher.result()

    def start(self) -> "Constraint":
        return Constraint(self, self._unused.pop() if self._unused else None)


class Constraint:
    """Masks are computed off the engine's thread, so a costly grammar slows only its own answer."""

    def __init__(self, grammar: CompiledGrammar, matcher: llguidance.LLMatcher | None) -> None:
        self._grammar, self._matcher, self._is_slow = grammar, matcher, grammar.is_slow
        self._tokens: list[int] = []
        self._ask_for_mask()

    def is_ready(self) -> bool:
        """Whether `allowed` would return at once."""
        if not self._mask.done():
            wait([self._mask], max(self._deadline - time.monotonic(), 0))
        return self._mask.done()

    def allowed(self, logits: np.ndarray) -> np.ndarray:
        """The logits, with minus infinity for every token that cannot come next."""
        mask = np.frombuffer(self._mask.result(), np.uint8)
        return np.where(
            np.unpackbits(mask, count=len(logits), bitorder="little").view(bool),
            logits,
            np.float32(-np.inf),
        )

    def accept(self, token: int) -> bool:
        """Returns whether that completes the answer."""
        assert self._matcher is not None
        self._tokens.append(token)
        self._matcher.consume_token(token)
        _check(self._matcher)
        if self._matcher.is_stopped():
            return True
        self._ask_for_mask()
        return False

    def close(self) -> None:
        self._mask.cancel()

    def _ask_for_mask(self) -> None:
        self._mask = _worker(self._is_slow).submit(self._next_mask)
        self._deadline = time.monotonic() + PATIENCE_SECONDS

    def _next_mask(self) -> bytes:
        self._matcher = self._matcher or self._grammar.new_matcher()
        started = time.thread_time()
        mask = self._matcher.compute_bitmask()
        if self._tokens and "too many states" in self._matcher.get_error():
            # A long string of bounded length gets here. Most of those states are behind it now.
            self._matcher = self._grammar.new_matcher()
            for start in range(0, len(self._tokens), REPLAY_TOKENS):
                self._matcher.consume_tokens(self._tokens[start : start + REPLAY_TOKENS])
                mask = self._matcher.compute_bitmask()
        _check(self._matcher)
        self._is_slow = time.thread_time() - started > SLOW_SECONDS
        return mask


def _check(matcher: llguidance.LLMatcher) -> None:
    if matcher.is_error():
        # Its first line begins with a position in our grammar. A regex's fault is on a later one.
        first, *others = matcher.get_error().splitlines()
        faults = [line.removeprefix("error:") for line in others if line.startswith("error:")]
        cause = "".join([re.sub(r"^(at )?\d+\(\d+\): ", "", first)[:200], *faults]).rstrip(".")
        raise SchemaError(
            f"The schema or grammar cannot be enforced: {cause:.300}. Correct or simplify it."
        )
