"""Follows one answer through a compiled grammar, and masks the tokens that cannot come next."""

import os
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache

import llguidance
import numpy as np

from moekit.errors import SchemaError

PATIENCE_SECONDS = 0.02
"""The engine waits this long for a token mask. After that, the batch goes on without its answer."""

SLOW_SECONDS = 0.005
"""After a mask that takes this long, the next goes to a thread where it delays only its like."""

RESET_SECONDS = 0.1
"""The lexer keeps every state that a mask visits, up to 150 MB for a second's work. After this much
work, the matcher is made again from the answer's tokens, which drops the other states."""


@cache
def _worker(is_slow: bool) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "moekit-slow-masks" if is_slow else "moekit-masks")


if hasattr(os, "register_at_fork"):  # a child process has none of its parent's threads
    os.register_at_fork(after_in_child=_worker.cache_clear)


class CompiledGrammar:
    """The state before the first token, which all answers to a request start from."""

    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self.matcher, self.first_mask = matcher, _mask(matcher)

    def start(self) -> "Constraint":
        return Constraint(self)


class Constraint:
    """Masks are computed off the engine's thread, so a costly grammar slows only its own answer."""

    def __init__(self, grammar: CompiledGrammar) -> None:
        self._grammar, self._matcher = grammar, grammar.matcher.deep_copy()
        self._tokens: list[int] = []
        self._mask: Future[bytes] = Future()
        self._mask.set_result(grammar.first_mask)
        self._deadline, self._is_slow, self._until_reset = 0.0, False, RESET_SECONDS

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
        self._tokens.append(token)
        self._matcher.consume_token(token)
        _check(self._matcher)
        if self._matcher.is_stopped():
            return True
        self._mask = _worker(self._is_slow).submit(self._next_mask)
        self._deadline = time.monotonic() + PATIENCE_SECONDS
        return False

    def _next_mask(self) -> bytes:
        started = time.thread_time()
        if self._until_reset < 0:
            self._matcher = self._grammar.matcher.deep_copy()
            self._matcher.consume_tokens(self._tokens)
            # A long answer is replayed less often, which keeps the total time linear.
            self._until_reset = RESET_SECONDS + 4 * (time.thread_time() - started)
        mask = _mask(self._matcher)
        seconds = time.thread_time() - started
        self._is_slow, self._until_reset = seconds > SLOW_SECONDS, self._until_reset - seconds
        return mask


def _mask(matcher: llguidance.LLMatcher) -> bytes:
    mask = matcher.compute_bitmask()
    _check(matcher)
    return mask


def _check(matcher: llguidance.LLMatcher) -> None:
    if matcher.is_error():
        cause = matcher.get_error().partition("\n")[0].rstrip(".")
        raise SchemaError(
            f"The schema or grammar cannot be enforced: {cause:.300}. Correct or simplify it."
        )
