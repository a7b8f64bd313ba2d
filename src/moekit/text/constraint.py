"""Follows an answer through its grammar, and masks the tokens that cannot come next.

Masks come from worker processes, so a costly grammar never holds up the engine.
"""

import os
import pickle
import re
import subprocess
import sys
import time
import weakref
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from itertools import count
from typing import Any

import numpy as np

from moekit.errors import SchemaError
from moekit.text import mask_worker
from moekit.text.mask_worker import CALL_BYTES, CALL_SECONDS, Call, Result

PATIENCE_SECONDS = 0.02
"""The engine waits this long for a token mask. After that, the batch goes on without its answer."""

SLOW_SECONDS = 0.05
"""Once a mask has taken this long, its answer moves to the worker for slow grammars."""

REPLAY_TOKENS = 32
"""llguidance allows only so much work between two masks, and this many tokens stay within that."""

_answer_ids = count()


class MaskWorker:
    """A worker process, and the one thread that talks to it. A process that ends is replaced."""

    def __init__(self, pickled_vocabulary: bytes) -> None:
        self.thread, self._vocabulary = ThreadPoolExecutor(1, "moekit-masks"), pickled_vocabulary
        self._process: subprocess.Popen[bytes] | None = None
        self._seen: dict[int, int] = {}  # how many of each answer's tokens the process has had
        self.thread.submit(self._start)

    def mask(self, answer: int, grammar: str, tokens: list[int]) -> Result:
        """The mask after `tokens`. An answer that is new to the process is replayed to it."""
        if self._process is None or self._process.poll() is not None:  # someone else killed it
            self._restart()
        while True:
            seen = self._seen.get(answer)
            new = [] if seen is None else tokens[seen : seen + REPLAY_TOKENS]
            result = self._call(Call(answer, grammar if seen is None else None, new))
            self._seen[answer] = (seen or 0) + len(new)
            if result.error:
                raise _unenforceable(result.error)
            if self._seen[answer] == len(tokens):
                if result.is_full:
                    self._restart()
                return result

    def drop(self, answer: int) -> None:
        if self._seen.pop(answer, None) is not None:
            self._call(Call(answer))

    def _call(self, call: Call) -> Result:
        assert self._process and self._process.stdin and self._process.stdout
        try:
            self._process.stdin.write(pickle.dumps(tuple(call)))
            self._process.stdin.flush()
            return Result(*pickle.load(self._process.stdout))
        except (EOFError, OSError, pickle.UnpicklingError):
            self._restart()
            limits = f"{CALL_SECONDS} s or {CALL_BYTES >> 20} MiB"
            raise _unenforceable(f"it takes over {limits} for one token") from None

    def _start(self) -> None:
        self._process = process = subprocess.Popen(
            [sys.executable, "-P", "-m", mask_worker.__name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # a panic's message could quote a user's schema
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            start_new_session=True,  # which the terminal's Ctrl-C does not reach
        )
        self._stop = weakref.finalize(self, _stop, process, os.getpid())
        assert process.stdin
        process.stdin.write(self._vocabulary)
        process.stdin.flush()

    def _restart(self) -> None:
        if self._process:
            self._stop()
        self._seen.clear()
        self._start()


class MaskWorkers:
    """New grammars are tried in the slow worker, so that its end costs the other one nothing."""

    def __init__(self, vocabulary: Any) -> None:
        self.pid, pickled = os.getpid(), pickle.dumps(vocabulary)
        self.fast, self.slow = MaskWorker(pickled), MaskWorker(pickled)


class CompiledGrammar:
    """A grammar that is known to compile, and to allow some first token."""

    def __init__(self, workers: MaskWorkers, source: str) -> None:
        self.workers, self.source = workers, source
        trial, worker = next(_answer_ids), workers.slow
        first = worker.thread.submit(worker.mask, trial, source, [])
        worker.thread.submit(worker.drop, trial)
        self.first = first.result()

    def start(self) -> "Constraint":
        return Constraint(self)


class Constraint:
    def __init__(self, grammar: CompiledGrammar) -> None:
        self._grammar, self._id, self._worker = grammar, next(_answer_ids), grammar.workers.fast
        self._tokens: list[int] = []
        self._next: Future[Result] = Future()
        self._next.set_result(grammar.first)
        self._deadline = 0.0

    def is_ready(self) -> bool:
        """Whether `allowed` would return at once."""
        if not self._next.done():
            wait([self._next], max(self._deadline - time.monotonic(), 0))
        return self._next.done()

    def allowed(self, logits: np.ndarray) -> np.ndarray:
        """The logits, with minus infinity for every token that cannot come next."""
        mask = np.frombuffer(self._next.result().mask, np.uint8)
        return np.where(
            np.unpackbits(mask, count=len(logits), bitorder="little").view(bool),
            logits,
            np.float32(-np.inf),
        )

    def accept(self, token: int) -> None:
        slow = self._grammar.workers.slow
        if self._next.result().seconds > SLOW_SECONDS and self._worker is not slow:
            self.close()
            self._worker = slow
        self._tokens.append(token)
        worker, source = self._worker, self._grammar.source
        self._next = worker.thread.submit(worker.mask, self._id, source, self._tokens)
        self._deadline = time.monotonic() + PATIENCE_SECONDS

    def close(self) -> None:
        if self._grammar.workers.pid == os.getpid():
            self._next.cancel()
            with suppress(RuntimeError):  # the interpreter is exiting
                self._worker.thread.submit(self._worker.drop, self._id)


def _stop(process: "subprocess.Popen[bytes]", parent: int) -> None:
    if os.getpid() == parent:  # and not a fork of it
        with suppress(OSError), process:
            process.kill()


def _unenforceable(error: str) -> SchemaError:
    # llguidance's first line begins with a position in our grammar. A regex's fault comes later.
    first, *others = error.splitlines()
    faults = [line.removeprefix("error:") for line in others if line.startswith("error:")]
    cause = "".join([re.sub(r"^(at )?\d+\(\d+\): ", "", first)[:200], *faults]).rstrip(".")
    return SchemaError(
        f"The schema or grammar cannot be enforced: {cause:.300}. Correct or simplify it."
    )
