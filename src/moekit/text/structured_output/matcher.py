"""Follows an answer through its grammar, and masks the tokens that cannot come next.

Masks come from worker processes, so a costly grammar never holds up the engine.
"""

import os
import time
from collections.abc import Hashable
from concurrent.futures import Future, wait
from functools import partial

import numpy as np

from moekit.text.structured_output.mask_process import MaskResult
from moekit.text.structured_output.mask_workers import GrammarSource, MaskWorkerPool, new_id

PATIENCE_SECONDS = 0.02
"""The engine waits this long for a token mask. After that, the batch goes on without its answer."""

SLOW_SECONDS = 0.05
"""Once a mask has taken this long, its answer moves to the worker for slow grammars."""


class CompiledGrammar:
    """A grammar that is known to compile, and to allow some first token."""

    def __init__(self, workers: MaskWorkerPool, text: str) -> None:
        self.workers, self.source = workers, GrammarSource(text)
        trial, worker = new_id(), workers.slow
        first = worker.executor.submit(self, partial(worker.compute_mask, trial, self.source, []))
        worker.executor.submit(self, partial(worker.free_matcher, trial))
        self.initial_mask = first.result()

    def create_matcher(self) -> "GrammarMatcher":
        return GrammarMatcher(self)


class GrammarMatcher:
    client: Hashable = None  # clients take turns in a worker

    def __init__(self, grammar: CompiledGrammar) -> None:
        self._grammar, self._id, self._worker = grammar, new_id(), grammar.workers.fast
        self._tokens: list[int] = []
        self._next: Future[MaskResult] = Future()
        self._next.set_result(grammar.initial_mask)
        self._deadline = 0.0

    def is_ready(self) -> bool:
        """Whether `allowed` would return at once."""
        if not self._next.done():
            wait([self._next], max(self._deadline - time.monotonic(), 0))
        return self._next.done()

    def apply_mask(self, logits: np.ndarray) -> np.ndarray:
        """The logits, with minus infinity for every token that cannot come next."""
        mask = np.frombuffer(self._next.result().mask, np.uint8)
        return np.where(
            np.unpackbits(mask, count=len(logits), bitorder="little").view(bool),
            logits,
            np.float32(-np.inf),
        )

    def accept_token(self, token: int) -> None:
        slow = self._grammar.workers.slow
        if self._next.result().seconds > SLOW_SECONDS and self._worker is not slow:
            self.close()
            self._worker = slow
        self._tokens.append(token)
        task = partial(self._worker.compute_mask, self._id, self._grammar.source, self._tokens)
        self._next = self._worker.executor.submit(self.client, task)
        self._deadline = time.monotonic() + PATIENCE_SECONDS

    def close(self) -> None:
        if self._tokens and self._grammar.workers.pid == os.getpid():
            self._next.cancel()
            self._worker.executor.submit(self.client, partial(self._worker.free_matcher, self._id))
