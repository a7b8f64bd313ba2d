"""The loop: choose the work, run it, record the result."""

import atexit
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import NamedTuple

from moekit.engine.pages import PagePool
from moekit.engine.placement import Placement
from moekit.engine.runner import CpuRunner, Job, Launch, Prediction, Runner
from moekit.engine.sampling import Draw
from moekit.engine.scheduler import Scheduler, Sequence, Step
from moekit.model.transformer import Transformer
from moekit.ops import PAGE
from moekit.ops.batch import Chunk

THREAD_NAME = "moekit-engine"
_EXITING = threading.Event()


class Request(Sequence, ABC):
    """A sequence with someone waiting for it. Its methods are called on the engine's thread."""

    cancelled = closed = False
    wants_logits = True  # even if the runner has chosen its token

    def draw(self, skipped: int) -> Draw | None:
        """How to choose the token that comes `skipped` after the next, if that is known yet."""
        return None

    @abstractmethod
    def receive(self, prediction: Prediction) -> None:
        """Take the next wanted rows. A request that appends a token is run again."""

    @abstractmethod
    def close(self, error: BaseException | None) -> None:
        """Called once, when the request has given up its pages."""


class Flight(NamedTuple):
    step: Step[Request]
    jobs: list[Job]
    launch: Launch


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
        self._ahead: Flight | None = None

    @classmethod
    def around(cls, model: Transformer, placement: Placement) -> "Engine":
        if placement.gpu is None:
            return cls(CpuRunner(model, placement))
        from moekit.engine.gpu_runner import GpuRunner  # imports Triton, which a CPU may not have

        return cls(GpuRunner(model, placement))

    def submit(self, requests: Iterable[Request]) -> None:
        with self._lock:
            self._arrivals += requests
            if self._thread is None or not self._thread.is_alive():
                self._thread = threading.Thread(target=self._run, name=THREAD_NAME, daemon=True)
                self._thread.start()

    def _new_scheduler(self) -> Scheduler[Request]:
        placement = self.runner.placement
        return Scheduler(PagePool(placement.pages, PAGE), placement.step_tokens)

    def _run(self) -> None:
        while self._gather():
            try:
                self._step()
            except Exception as error:
                # A failed step leaves pages half written, so the whole cache is forgotten.
                failed, self.scheduler = self._requests(), self._new_scheduler()
                self._ahead = None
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
        flight = self._ahead or self._launch(self.scheduler.schedule())
        # A GPU starts on the next step while the host reads this one's results.
        self._ahead = self._launch_after(flight) if self.runner.samples else None
        for (request, count), prediction in zip(
            flight.step.work, flight.launch.wait(), strict=True
        ):
            if request.closed:
                continue
            self.scheduler.advance(request, count)
            try:
                if prediction:
                    request.receive(prediction)
            except Exception as error:
                self._retire(request, error)
                continue
            if request.cached == len(request.tokens):
                self._retire(request)

    def _launch(self, step: Step[Request]) -> Flight:
        jobs = []
        for request, count in step.work:
            start, stop = request.cached, request.cached + count
            wanted = max(stop - request.logits_from, 0)
            chunk = Chunk(request.tokens[start:stop], start, request.pages, wanted)
            draw = request.draw(0) if wanted and self.runner.samples else None
            jobs.append(Job(chunk, [draw] if draw else [], request.wants_logits))
        return Flight(step, jobs, self.runner.launch(jobs, step.copies))

    def _launch_after(self, flight: Flight) -> Flight | None:
        """Decode again from tokens that only the runner knows so far."""
        requests = self.scheduler.running
        draws = [draw for request in requests if (draw := request.draw(1))]
        step = self.scheduler.schedule_ahead(flight.step) if len(draws) == len(requests) else None
        if step is None:
            return None
        jobs = [
            Job(Chunk([0], len(request.tokens), request.pages), [draw], request.wants_logits)
            for request, draw in zip(requests, draws, strict=True)
        ]
        drawn = [
            request
            for (request, _), job in zip(flight.step.work, flight.jobs, strict=True)
            if job.draws
        ]
        sources = [index for index, request in enumerate(drawn) if not request.closed]
        return Flight(step, jobs, self.runner.launch(jobs, after=(flight.launch, sources)))

    def _retire(self, request: Request, error: Exception | None = None) -> None:
        self.scheduler.remove(request)
        request.closed = True
        request.close(error)


@atexit.register
def _stop_engines() -> None:
    """A thread that is inside torch when the interpreter exits would abort the process."""
    _EXITING.set()
    for thread in threading.enumerate():
        if thread.name == THREAD_NAME:
            thread.join()
