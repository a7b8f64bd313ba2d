"""The loop: choose the work, run it, record the result."""

import atexit
import functools
import os
import threading
import time
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NoReturn

import numpy as np
import torch
from torch import nn

from moekit.engine import threads
from moekit.engine.batch_builder import BatchBuilder, InflightBatch
from moekit.engine.kv_cache import PrefixCache
from moekit.engine.memory import MemoryPlan
from moekit.engine.request import Request
from moekit.engine.routing import ExpertLoadCounter
from moekit.engine.runners.base import (
    ModelRunner,
    RunnerInput,
    RunnerOutput,
    slices_from_lengths,
)
from moekit.engine.runners.cpu import CpuRunner
from moekit.engine.scheduler import Scheduler
from moekit.errors import MoekitError
from moekit.model.transformer import Transformer
from moekit.ops import PAGE_SIZE

FORK_WAIT_SECONDS = 10
FORKED = (
    "The model cannot run in a process that was forked while it was answering, or if it uses a "
    "GPU, several ranks or experts from disk. Start processes with 'spawn', and load it in each."
)
_EXITING = threading.Event()
_ENGINES: "weakref.WeakSet[Engine]" = weakref.WeakSet()


@dataclass
class EngineStats:
    num_steps: int = 0
    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0


class Engine:
    """Runs on a thread of its own while there is work, where Ctrl-C cannot break into a step.

    Any thread may submit requests, and all that are running share each step.
    """

    def __init__(self, runner: ModelRunner) -> None:
        self.runner, self.stats = runner, EngineStats()
        self.scheduler: Scheduler[Request] = self._new_scheduler()
        self.last_error_type: str | None = None  # the kind of the last step's error, if it had one
        self._planner, self._lock = BatchBuilder(runner), threading.Lock()
        self._arrivals: list[Request] = []
        self._loop_ended: threading.Event | None = None  # None while the engine is idle
        self._ahead: InflightBatch | None = None
        self._load: ExpertLoadCounter | None = None
        self._is_lost_to_fork = False
        _ENGINES.add(self)
        _watch_forks()

    @classmethod
    def from_model(cls, model: Transformer, placement: MemoryPlan) -> "Engine":
        return cls(build_runner(model, placement))

    def submit(self, requests: Iterable[Request]) -> None:
        if self._is_lost_to_fork:
            raise MoekitError(FORKED)
        with self._lock:
            self._arrivals += requests
            if self._loop_ended is None or self._loop_ended.is_set():
                self._loop_ended = threads.start(self._run)

    def track_expert_load(self) -> ExpertLoadCounter:
        """From now on, count the tokens that each expert takes."""
        self._load = self._load or ExpertLoadCounter(self.runner.memory_plan.config)
        self._planner.always_return_routing = True
        return self._load

    def limit_step_latency(self) -> None:
        """From now on, keep steps short enough that a request which arrives can start soon."""
        self._planner.limits_step_latency = True

    def before_fork(self) -> None:
        """The loop outlives its last answer by a moment, which must not count as being busy."""
        ended, requests = self._loop_ended, [*self._arrivals, *self._requests()]
        if ended and all(request.cancelled for request in requests):
            ended.wait(FORK_WAIT_SECONDS)

    def after_fork(self) -> None:
        """In the child, which has no other threads. Only an idle engine's own memory is whole."""
        is_in_memory = (
            isinstance(self.runner, CpuRunner) and not self.runner.memory_plan.offloads_experts
        )
        self._is_lost_to_fork |= self._loop_ended is not None or not is_in_memory
        self._lock = threading.Lock()
        for request in (*self._arrivals, *self._requests()):
            request.close(MoekitError(FORKED))

    def _new_scheduler(self) -> Scheduler[Request]:
        placement = self.runner.memory_plan
        return Scheduler(
            PrefixCache(placement.num_pages, PAGE_SIZE), placement.backend.max_num_batched_tokens
        )

    def _run(self) -> None:
        while True:
            try:
                if not self._gather():
                    return
                self._step()
                self.last_error_type = None
            except BaseException as error:  # which is all that a panic in a Rust library is
                # A failed step leaves pages half written, so the whole cache is forgotten.
                failed, self.scheduler = self._requests(), self._new_scheduler()
                self._ahead, self.last_error_type = None, type(error).__name__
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
        self._ahead = self._planner.launch_ahead(flight, self.scheduler)
        predictions, routes = flight.handle.wait(), flight.handle.get_routing()
        self.stats.num_steps += 1
        if self._load:
            self._load.add(routes[: len(routes) // 2])
        if any(request.needs_routing for request, _ in flight.scheduler_output.scheduled):
            predictions = _with_experts(predictions, flight.inputs, routes)
        for (request, count), job, prediction in zip(
            flight.scheduler_output.scheduled, flight.inputs, predictions, strict=True
        ):
            if not request.closed:
                self._deliver(request, count, job, prediction)
        self._planner.record_latency(flight)

    def _deliver(
        self, request: Request, count: int, job: RunnerInput, prediction: RunnerOutput
    ) -> None:
        """A draft's rows are handed over one by one, for as long as it agrees with the request."""
        draft = job.chunk.token_ids[count:]
        certain = job.chunk.num_logits - len(draft)
        self.stats.num_draft_tokens += len(draft)
        self.scheduler.advance(request, count)
        try:
            request.on_chunk(prediction)
            if certain:
                request.on_output(prediction.slice_rows(0, certain))
            for row, token in enumerate(draft, certain):
                if (
                    request.token_ids[request.num_computed_tokens :] != [token]
                    or not request.is_ready()
                ):
                    break
                self.stats.num_accepted_tokens += 1
                self.scheduler.advance(request, 1)
                request.on_output(prediction.slice_rows(row, row + 1))
        except BaseException as error:
            self._retire(request, error)
            return
        if request.num_computed_tokens == len(request.token_ids):
            self._retire(request)

    def _retire(self, request: Request, error: BaseException | None = None) -> None:
        self.scheduler.remove(request)
        request.closed = True
        request.close(error)


def build_runner(model: Transformer, placement: MemoryPlan) -> ModelRunner:
    if placement.backend.captures_graphs:
        forbid_forward_hooks(model)
    if placement.gpu is None:
        return CpuRunner(model, placement)
    from moekit.engine.runners.gpu import GpuRunner  # imports Triton, which a CPU may not have

    return GpuRunner(model, placement)


def _with_experts(
    predictions: list[RunnerOutput], jobs: list[RunnerInput], routes: list[np.ndarray]
) -> list[RunnerOutput]:
    layers, tokens = (
        len(routes) // 2,
        slices_from_lengths([len(job.chunk.token_ids) for job in jobs]),
    )
    ids, gates = np.stack(routes[:layers], 1), np.stack(routes[layers:], 1)
    return [
        p._replace(
            expert_ids=ids[own.stop - job.chunk.num_logits : own.stop],
            chunk_routing=(ids[own], gates[own]),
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


# Forward hooks on a model whose steps are replayed without running its Python.


def forbid_forward_hooks(model: nn.Module) -> None:
    """CPU kernels and CUDA graphs are recorded once, so a hook added later would never fire."""
    for module in model.modules():
        vars(module).update(register_forward_hook=_refuse, register_forward_pre_hook=_refuse)


def _refuse(*_: object, **__: object) -> NoReturn:
    raise MoekitError(
        "This model runs as recorded kernels, so a hook would never fire. Hook the module that "
        "moekit.load_model gives, or use return_experts=True to see the routing."
    )
