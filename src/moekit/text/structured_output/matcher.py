"""Constrained decoding: masking the tokens that a completion's grammar does not allow next.

Worker processes compute the masks, so a costly grammar never blocks the engine.
"""

import os
import time
from collections.abc import Hashable
from concurrent.futures import Future, wait
from functools import partial

import numpy as np

from moekit.text.structured_output.mask_process import MaskResult
from moekit.text.structured_output.mask_workers import GrammarSource, MaskWorkerPool, new_id

MAX_WAIT_SECONDS = 0.02
"""The engine waits this long for a token mask. After that, the step runs without the request."""

SLOW_MASK_SECONDS = 0.05
"""Once a mask has taken this long, its matcher moves to the worker for slow grammars."""


class CompiledGrammar:
    """A grammar that is known to compile, and to allow some first token."""

    def __init__(self, workers: MaskWorkerPool, text: str) -> None:
        self.workers = workers
        self.source = GrammarSource(text)
        worker = workers.slow
        matcher_id = new_id()
        task = partial(worker.compute_mask, matcher_id, self.source, [])
        first_mask = worker.executor.submit(self, task)
        worker.executor.submit(self, partial(worker.free_matcher, matcher_id))
        self.initial_mask = first_mask.result()

    def create_matcher(self) -> "GrammarMatcher":
        return GrammarMatcher(self)


class GrammarMatcher:
    """One completion's position in a grammar. The next mask is computed in the background."""

    client: Hashable = None  # A worker serves clients round-robin.

    def __init__(self, grammar: CompiledGrammar) -> None:
        self._grammar = grammar
        self._id = new_id()
        self._worker = grammar.workers.fast
        self._tokens: list[int] = []
        self._next_mask: Future[MaskResult] = Future()
        self._next_mask.set_result(grammar.initial_mask)
        self._deadline = 0.0

    def is_ready(self) -> bool:
        """Return whether the next mask is ready, after waiting for it until its deadline."""
        if not self._next_mask.done():
            wait([self._next_mask], max(self._deadline - time.monotonic(), 0))
        return self._next_mask.done()

    def apply_mask(self, logits: np.ndarray) -> np.ndarray:
        """Return the logits, with minus infinity for every token that cannot come next."""
        mask = np.frombuffer(self._next_mask.result().mask, np.uint8)
        is_allowed = np.unpackbits(mask, count=len(logits), bitorder="little").view(bool)
        return np.where(is_allowed, logits, np.float32(-np.inf))

    def accept_token(self, token: int) -> None:
        """Advance past a sampled token, and start computing the next mask."""
        slow = self._grammar.workers.slow
        if self._next_mask.result().seconds > SLOW_MASK_SECONDS and self._worker is not slow:
            self.close()
            self._worker = slow
        self._tokens.append(token)
        task = partial(self._worker.compute_mask, self._id, self._grammar.source, self._tokens)
        self._next_mask = self._worker.executor.submit(self.client, task)
        self._deadline = time.monotonic() + MAX_WAIT_SECONDS

    def close(self) -> None:
        """Free this matcher's state in its worker."""
        if self._tokens and self._grammar.workers.pid == os.getpid():
            self._next_mask.cancel()
            self._worker.executor.submit(self.client, partial(self._worker.free_matcher, self._id))
