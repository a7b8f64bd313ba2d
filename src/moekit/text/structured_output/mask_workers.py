"""The workers that compute token masks, each in a subprocess that can be restarted."""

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
"""Tokens are replayed this many at a time, to stay within llguidance's work limit for a mask."""

IDLE_SECONDS = 1

T = TypeVar("T")
new_id = count().__next__


@dataclass
class GrammarSource:
    """A grammar in Lark's syntax, with the id under which the workers cache it."""

    text: str
    id: int = field(default_factory=new_id)
    is_too_costly: bool = False  # It has ended a process by passing a limit, so it is not retried.


class FairExecutor:
    """Runs tasks on one thread, round-robin over clients. The thread exits when it is idle."""

    def __init__(self) -> None:
        self._queues: dict[Hashable, deque[tuple[Future[Any], Callable[[], Any]]]] = {}
        self._changed = threading.Condition()
        self._has_thread = False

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
            with self._changed:  # Move this client behind any that arrived meanwhile.
                del self._queues[client]
                if queue:
                    self._queues[client] = queue


class MaskWorker:
    """The parent's handle on one mask process. Call its methods only through `executor`."""

    def __init__(self, pickled_tokenizer: bytes) -> None:
        self.executor = FairExecutor()
        self._pickled_tokenizer = pickled_tokenizer
        self._process: subprocess.Popen[bytes] | None = None
        self._num_sent: dict[int, int] = {}  # The tokens that the process has had, by matcher id.
        self.executor.submit(None, self._ensure_started)

    def compute_mask(
        self, matcher_id: int, grammar: GrammarSource, tokens: list[int]
    ) -> MaskResult:
        """Return the mask after `tokens`. A process that is killed or crashes is restarted once."""
        has_restarted = False
        while not grammar.is_too_costly:
            try:
                return self._replay(matcher_id, grammar, tokens)
            except (EOFError, OSError, pickle.UnpicklingError) as error:
                status = self._stop()
                grammar.is_too_costly = status == EXIT_OVER_LIMIT
                if has_restarted and not grammar.is_too_costly:
                    raise MoekitError(
                        f"The process for grammars ended twice, with status {status}. "
                        "Check the free memory, or simplify the schema or grammar."
                    ) from error
                has_restarted = True
        raise _unenforceable_error(
            f"it takes over {MAX_MASK_SECONDS} s or {MAX_MASK_BYTES >> 20} MiB for one token"
        )

    def free_matcher(self, matcher_id: int) -> None:
        if self._num_sent.pop(matcher_id, None) is not None:
            self._send(MaskRequest(matcher_id))

    def _replay(self, matcher_id: int, grammar: GrammarSource, tokens: list[int]) -> MaskResult:
        """Send the tokens that the process lacks, which is all of them after a restart."""
        while True:
            num_sent = self._num_sent.get(matcher_id)
            if num_sent is None:
                result = self._send(MaskRequest(matcher_id, [], grammar.id, grammar.text))
                num_sent = 0
            else:
                new_tokens = tokens[num_sent : num_sent + REPLAY_TOKENS]
                result = self._send(MaskRequest(matcher_id, new_tokens))
                num_sent += len(new_tokens)
            self._num_sent[matcher_id] = num_sent
            if result.error:
                raise _unenforceable_error(result.error)
            if num_sent == len(tokens):
                if result.needs_restart:
                    self._stop()
                return result

    def _send(self, request: MaskRequest) -> MaskResult:
        process = self._ensure_started()
        assert process.stdin and process.stdout
        process.stdin.write(pickle.dumps(tuple(request)))
        process.stdin.flush()
        return MaskResult(*pickle.load(process.stdout))

    def _ensure_started(self) -> "subprocess.Popen[bytes]":
        if self._process is None:
            self._process = process = subprocess.Popen(
                [sys.executable, "-P", "-m", mask_process.__name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,  # A panic's message could quote a user's schema.
                env=child_environment(),
                start_new_session=True,  # The terminal's Ctrl-C must not reach it.
            )
            self._finalizer = weakref.finalize(self, _kill, process, os.getpid())
            assert process.stdin and process.stdout
            # Python may print something of its own as it starts.
            next((line for line in process.stdout if line.endswith(READY_LINE)), None)
            process.stdin.write(self._pickled_tokenizer)
            process.stdin.flush()
        return self._process

    def _stop(self) -> int | None:
        """Stop the process and return its exit status. The next request starts another."""
        process, self._process = self._process, None
        self._num_sent.clear()
        if process is None:
            return None
        self._finalizer()
        return process.returncode


class MaskWorkerPool:
    """A worker for fast grammars and a worker for slow ones.

    New grammars are tried in the slow worker, so one that ends its process does not disturb the
    fast worker.
    """

    def __init__(self, tokenizer: Any) -> None:
        self.pid = os.getpid()
        pickled = pickle.dumps(tokenizer)
        self.fast = MaskWorker(pickled)
        self.slow = MaskWorker(pickled)


def _kill(process: "subprocess.Popen[bytes]", parent_pid: int) -> None:
    if os.getpid() == parent_pid:  # A fork of the parent must leave the process alone.
        with suppress(OSError), process:
            process.kill()


def _unenforceable_error(error: str) -> SchemaError:
    # llguidance's first line begins with a position in our grammar. A regex's error comes later.
    first, *others = error.splitlines()
    details = [line.removeprefix("error:") for line in others if line.startswith("error:")]
    cause = "".join([re.sub(r"^(at )?\d+\(\d+\): ", "", first)[:200], *details]).rstrip(".")
    return SchemaError(
        f"The schema or grammar cannot be enforced: {cause:.300}. Correct or simplify it."
    )
