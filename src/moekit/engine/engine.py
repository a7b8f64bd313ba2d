"""The loop: choose the work, run it, record the result."""

import atexit
import functools
import os
import threading
import time
import weakref
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch

from moekit.engine import threads
from moekit.engine.hooks import refuse_hooks
from moekit.engine.pages import PagePool
from moekit.engine.placement import Placement
from moekit.engine.planner import Flight, Planner
from moekit.engine.request import Request
from moekit.engine.runner import CpuRunner, Job, Prediction, Runner, spans
from moekit.engine.scheduler import Scheduler
from moekit.engine.steering import Load
from moekit.errors import MoekitError
from moekit.model.transformer import Transformer
from moekit.ops import PAGE

FORK_WAIT_SECONDS = 10
FORKED = (
    "The model cannot run in a process that was forked while it was answering, or if it uses a "
    "GPU, several ranks or experts from disk. Start processes with 'spawn', and load it in each."
)
_EXITING = threading.Event()
_ENGINES: "weakref.WeakSet[Engine]" = weakref.WeakSet()


@dataclass
class Tally:
    steps: int = 0
    drafted: int = 0
    accepted: int = 0


class Engine:
    """Runs on a thread of its own while there is work, where Ctrl-C cannot break into a step.

    Any thread may submit requests, and all that are running share each step.
    """

    def __init__(self, runner: Runner) -> None:
        self.runner, self.tally = runner, Tally()
        self.scheduler: Scheduler[Request] = self._new_scheduler()
        self.failure: str | None = None  # the kind of the last step's error, if it had one
        self._planner, self._lock = Planner(runner), threading.Lock()
        self._arrivals: list[Request] = []
        self._loop_ended: threading.Event | None = None  # None while the engine is idle
        self._ahead: Flight | None = None
        self._load: Load | None = None
        self._is_lost_to_fork = False
        _ENGINES.add(self)
        _watch_forks()

    @classmethod
    def around(cls, model: Transformer, placement: Placement) -> "Engine":
        return cls(runner_for(model, placement))

    def submit(self, requests: Iterable[Request]) -> None:
        if self._is_lost_to_fork:
            raise MoekitError(FORKED)
        with self._lock:
            self._arrivals += requests
            if self._loop_ended is None or self._loop_ended.is_set():
                self._loop_ended = threads.start(self._run)

    def count_load(self) -> Load:
        """From now on, count the tokens that each expert takes."""
        self._load = self._load or Load(self.runner.placement.config)
        self._planner.traces_all = True
        return self._load

    def expect_arrivals(self) -> None:
        """From now on, keep steps short enough that a request which arrives can start soon."""
        self._planner.expects_arrivals = True

    def before_fork(self) -> None:
        """The loop outlives its last answer by a moment, which must not count as being busy."""
        ended, requests = self._loop_ended, [*self._arrivals, *self._requests()]
        if ended and all(request.cancelled for request in requests):
            ended.wait(FORK_WAIT_SECONDS)

    def after_fork(self) -> None:
        """In the child, which has no other threads. Only an idle engine's own memory is whole."""
        is_in_memory = isinstance(self.runner, CpuRunner) and not self.runner.placement.is_paged
        self._is_lost_to_fork |= self._loop_ended is not None or not is_in_memory
        self._lock = threading.Lock()
        for request in (*self._arrivals, *self._requests()):
            request.close(MoekitError(FORKED))

    def _new_scheduler(self) -> Scheduler[Request]:
        placement = self.runner.placement
        return Scheduler(PagePool(placement.pages, PAGE), placement.step_tokens)

    def _run(self) -> None:
        while True:
            try:
                if not self._gather():
                    return
                self._step()
                self.failure = None
            except BaseException as error:  # which is all that a panic in a Rust library is
                # A failed step leaves pages half written, so the whole cache is forgotten.
                failed, self.scheduler = self._requests(), self._new_scheduler()
                self._ahead, self.failure = None, type(error).__name__
                for request in failed:
                    request.close(error)

    def _requests(self) -> list[Request]:
        return [*self.scheduler.running, *self.scheduler.waiting]

    def _gather(self) -> bool:
        """Take in new requests and drop cancelled ones. False ends the loop."""
        # The lock is left free meanwhile, since a server's event loop takes it to submit.
        for request in (arrivals := self._arrivals.copy()):
            try:
                self.scheduler.add(request)
            except Exception as error:
                self._retire(request, error)
        for request in self._requests():
            if request.cancelled or _EXITING.is_set():
                self._retire(request)
        with self._lock:
            del self._arrivals[: len(arrivals)]
            if not (self._arrivals or self._requests()):
                self._loop_ended = self._ahead = None
            return self._loop_ended is not None

    def _step(self) -> None:
        flight = self._ahead or self._planner.launch(self.scheduler)
        if flight is None:
            time.sleep(0.001)
            return
        # A GPU starts on the next step while the host reads this one's results.
        self._ahead = self._planner.launch_after(flight, self.scheduler)
        predictions, routes = flight.launch.wait(), flight.launch.routes()
        self.tally.steps += 1
        if self._load:
            self._load.add(routes[: len(routes) // 2])
        if any(request.wants_experts for request, _ in flight.step.work):
            predictions = _with_experts(predictions, flight.jobs, routes)
        for (request, count), job, prediction in zip(
            flight.step.work, flight.jobs, predictions, strict=True
        ):
            if not request.closed:
                self._deliver(request, count, job, prediction)
        self._planner.time(flight)

    def _deliver(self, request: Request, count: int, job: Job, prediction: Prediction) -> None:
        """A draft's rows are handed over one by one, for as long as it agrees with the request."""
        draft = job.chunk.ids[count:]
        certain = job.chunk.wanted - len(draft)
        self.tally.drafted += len(draft)
        self.scheduler.advance(request, count)
        try:
            request.observe(prediction)
            if certain:
                request.receive(prediction.rows(0, certain))
            for row, token in enumerate(draft, certain):
                if request.tokens[request.cached :] != [token] or not request.is_ready():
                    break
                self.tally.accepted += 1
                self.scheduler.advance(request, 1)
                request.receive(prediction.rows(row, row + 1))
        except BaseException as error:
            self._retire(request, error)
            return
        if request.cached == len(request.tokens):
            self._retire(request)

    def _retire(self, request: Request, error: BaseException | None = None) -> None:
        self.scheduler.remove(request)
        request.closed = True
        request.close(error)


def runner_for(model: Transformer, placement: Placement) -> Runner:
    if placement.uses_cpu_kernels or (placement.gpu and not placement.is_paged):
        refuse_hooks(model)
    if placement.gpu is None:
        return CpuRunner(model, placement)
    from moekit.engine.gpu_runner import GpuRunner  # imports Triton, which a CPU may not have

    return GpuRunner(model, placement)


def _with_experts(
    predictions: list[Prediction], jobs: list[Job], routes: list[np.ndarray]
) -> list[Prediction]:
    layers, tokens = len(routes) // 2, spans([len(job.chunk.ids) for job in jobs])
    ids, gates = np.stack(routes[:layers], 1), np.stack(routes[layers:], 1)
    return [
        p._replace(
            experts=ids[own.stop - job.chunk.wanted : own.stop], trace=(ids[own], gates[own])
        )
        for p, job, own in zip(predictions, jobs, tokens, strict=True)
    ]


@atexit.register
def _stop_engines() -> None:
    """A thread that is inside torch when the interpreter exits would abort the process."""
    _EXITING.set()
    threads.wait_for_all()


@functools.cache
def _watch_forks() -> None:
    def before() -> None:
        for engine in list(_ENGINES):
            engine.before_fork()

    def in_child() -> None:
        torch.set_num_threads(1)  # as DataLoader does: OpenMP would wait for its lost threads
        for engine in list(_ENGINES):
            engine.after_fork()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=before, after_in_child=in_child)
