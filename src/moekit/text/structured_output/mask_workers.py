"""Starts, calls and replaces the processes that compute token masks."""

import os
import pickle
import re
import subprocess
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Any, TypeVar

from moekit.errors import MoekitError, SchemaError
from moekit.text.structured_output import mask_process
from moekit.text.structured_output.mask_process import (
    EXIT_OVER_LIMIT,
    MAX_MASK_BYTES,
    MAX_MASK_SECONDS,
    READY_LINE,
    MaskRequest,
    MaskResult,
)
from moekit.utils.hardware import child_environment

REPLAY_TOKENS = 32
"""llguidance allows only so much work between two masks, and this many tokens stay within that."""

IDLE_SECONDS = 1

T = TypeVar("T")
new_id = count().__next__


@dataclass
class GrammarSource:
    text: str
    id: int = field(default_factory=new_id)
    is_too_costly: bool = False  # it has ended a process, and is not given another


class FairExecutor:
    """Runs tasks on one thread, for each client in turn. The thread ends when it is idle."""

    def __init__(self) -> None:
        self._queues: dict[Hashable, deque[tuple[Future[Any], Callable[[], Any]]]] = {}
        self._changed, self._has_thread = threading.Condition(), False

    def submit(self, client: Hashable, task: Callable[[], T]) -> "Future[T]":
        future: Future[T] = Future()
        with self._changed:
            self._queues.setdefault(client, deque()).append((future, task))
            self._changed.notify()
            if not self._has_thread:
                threading.Thread(target=self._run, name="moekit-masks", daemon=True).start()
                self._has_thread = True
        return future

    def _run(self) -> None:
        while True:
            with self._changed:
                if not self._changed.wait_for(lambda: self._queues, IDLE_SECONDS):
                    self._has_thread = False
                    return
                client, queue = next(iter(self._queues.items()))
                future, task = queue.popleft()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(task())
                except Exception as error:
                    future.set_exception(error)
            with self._changed:  # those who came meanwhile go first
                del self._queues[client]
                if queue:
                    self._queues[client] = queue


class MaskWorker:
    """One process, whose methods are called only through `executor`."""

    def __init__(self, pickled_vocabulary: bytes) -> None:
        self.executor, self._vocabulary = FairExecutor(), pickled_vocabulary
        self._process: subprocess.Popen[bytes] | None = None
        self._seen: dict[int, int] = {}  # how many of each answer's tokens the process has had
        self.executor.submit(None, self._running)

    def compute_mask(self, answer: int, grammar: GrammarSource, tokens: list[int]) -> MaskResult:
        """The mask after `tokens`. A process that someone else kills is replaced, once."""
        statuses = []
        while not grammar.is_too_costly:
            try:
                return self._replay(answer, grammar, tokens)
            except (EOFError, OSError, pickle.UnpicklingError) as error:
                statuses.append(self._end())
                grammar.is_too_costly = statuses[-1] == EXIT_OVER_LIMIT
                if len(statuses) > 1 and not grammar.is_too_costly:
                    raise MoekitError(
                        f"The process for grammars ended twice, with status {statuses[-1]}. "
                        "Check the free memory, or simplify the schema or grammar."
                    ) from error
        raise _unenforceable(
            f"it takes over {MAX_MASK_SECONDS} s or {MAX_MASK_BYTES >> 20} MiB for one token"
        )

    def free_matcher(self, answer: int) -> None:
        if self._seen.pop(answer, None) is not None:
            self._call(MaskRequest(answer))

    def _replay(self, answer: int, grammar: GrammarSource, tokens: list[int]) -> MaskResult:
        """Sends the tokens that the process lacks, which is all of them if it is a new one."""
        while True:
            seen = self._seen.get(answer)
            if seen is None:
                result, seen = self._call(MaskRequest(answer, [], grammar.id, grammar.text)), 0
            else:
                result = self._call(MaskRequest(answer, new := tokens[seen : seen + REPLAY_TOKENS]))
                seen += len(new)
            self._seen[answer] = seen
            if result.error:
                raise _unenforceable(result.error)
            if seen == len(tokens):
                if result.needs_restart:
                    self._end()
                return result

    def _call(self, call: MaskRequest) -> MaskResult:
        process = self._running()
        assert process.stdin and process.stdout
        process.stdin.write(pickle.dumps(tuple(call)))
        process.stdin.flush()
        return MaskResult(*pickle.load(process.stdout))

    def _running(self) -> "subprocess.Popen[bytes]":
        if self._process is None:
            self._process = process = subprocess.Popen(
                [sys.executable, "-P", "-m", mask_process.__name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,  # a panic's message could quote a user's schema
                env=child_environment(),
                start_new_session=True,  # which the terminal's Ctrl-C does not reach
            )
            self._close = weakref.finalize(self, _close, process, os.getpid())
            assert process.stdin and process.stdout
            # Python may print something of its own as it starts.
            next((line for line in process.stdout if line.endswith(READY_LINE)), None)
            process.stdin.write(self._vocabulary)
            process.stdin.flush()
        return self._process

    def _end(self) -> int | None:
        """Returns the process's exit status. The next call starts another."""
        process, self._process = self._process, None
        self._seen.clear()
        if process is None:
            return None
        self._close()
        return process.returncode


class MaskWorkerPool:
    """New grammars are tried in the slow worker, so that its end costs the other one nothing."""

    def __init__(self, vocabulary: Any) -> None:
        self.pid, pickled = os.getpid(), pickle.dumps(vocabulary)
        self.fast, self.slow = MaskWorker(pickled), MaskWorker(pickled)


def _close(process: "subprocess.Popen[bytes]", parent: int) -> None:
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
