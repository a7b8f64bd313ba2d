"""The loop: choose the work, run it, record the result."""

import atexit
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable

import numpy as np

from moekit.engine.pages import PagePool
from moekit.engine.runner import Runner
from moekit.engine.scheduler import Scheduler, Sequence
from moekit.ops.batch import Chunk

THREAD_NAME = "moekit-engine"
_EXITING = threading.Event()


class Request(Sequence, ABC):
    """A sequence with someone waiting for it. Its methods are called on the engine's thread."""

    cancelled = False

    @abstractmethod
    def receive(self, logits: np.ndarray) -> None:
        """Take the next rows of logits. A request that appends a token is run again."""

    @abstractmethod
    def close(self, error: BaseException | None) -> None:
        """Called once, when the request has given up its pages."""


class Engine:
    """Runs on a thread of its own while there is work, where Ctrl-C cannot break into a step.

    Any thread may submit requests, and all that are running share each step.
    """

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.scheduler: Scheduler[Request] = self._new_scheduler()
        self._lock = threading.Lock()
        self._arrivals: list[Request] = []
        self._thread: threading.Thread | None = None

    def submit(self, requests: Iterable[Request]) -> None:
        with self._lock:
            self._arrivals += requests
            if self._thread is None or not self._thread.is_alive():
                self._thread = threading.Thread(target=self._run, name=THREAD_NAME, daemon=True)
                self._thread.start()

    def _new_scheduler(self) -> Scheduler[Request]:
        pool = PagePool(self.runner.pages, self.runner.page_size)
        return Scheduler(pool, self.runner.step_tokens)

    def _run(self) -> None:
        while self._gather():
            try:
                self._step()
            except Exception as error:
                # A failed step leaves pages half written, so the whole cache is forgotten.
                failed, self.scheduler = self._requests(), self._new_scheduler()
                for request in failed:
                    request.close(error)

    def _requests(self) -> list[Request]:
        return [*self.scheduler.running, *self.scheduler.waiting]

    def _gather(self) -> bool:
        """Take in new requests and drop cancelled ones. False ends the thread."""
        with self._lock:
            while self._arrivals:
                self.scheduler.add(self._arrivals.pop(0))
            for request in self._requests():
                if request.cancelled or _EXITING.is_set():
                    self._retire(request)
            if not self._requests():
                self._thread = None
            return self._thread is not None

    def _step(self) -> None:
        step = self.scheduler.schedule()
        chunks = [_chunk(request, count) for request, count in step.work]
        logits = self.runner.run(chunks, step.copies).numpy()
        for (request, count), chunk in zip(step.work, chunks, strict=True):
            self.scheduler.advance(request, count)
            rows, logits = logits[: chunk.wanted], logits[chunk.wanted :]
            try:
                if chunk.wanted:
                    request.receive(rows)
            except Exception as error:
                self._retire(request, error)
                continue
            if request.cached == len(request.tokens):
                self._retire(request)

    def _retire(self, request: Request, error: Exception | None = None) -> None:
        self.scheduler.remove(request)
        request.close(error)


def _chunk(request: Request, count: int) -> Chunk:
    start, stop = request.cached, request.cached + count
    return Chunk(
        request.tokens[start:stop], start, request.pages, max(stop - request.logits_from, 0)
    )


@atexit.register
def _stop_engines() -> None:
    """A thread that is inside torch when the interpreter exits would abort the process."""
    _EXITING.set()
    for thread in threading.enumerate():
        if thread.name == THREAD_NAME:
            thread.join()
