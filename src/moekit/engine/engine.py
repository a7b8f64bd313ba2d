"""The engine loop of continuous batching: schedule a step, run it, and deliver its outputs."""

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
from moekit.engine.routing import ExpertLoadCounter, StepRouting
from moekit.engine.runners.base import (
    ChunkRouting,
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
FORK_ERROR = (
    "The model cannot run in a process that was forked while it was generating, or if it uses a "
    "GPU, several ranks or experts from disk. Start processes with 'spawn', and load it in each."
)
_EXITING = threading.Event()
_ENGINES: "weakref.WeakSet[Engine]" = weakref.WeakSet()


@dataclass
class EngineStats:
    """Counts of the engine's steps, and of the draft tokens that it has tried and accepted."""

    num_steps: int = 0
    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0


class Engine:
    """Runs requests by continuous batching: they join and leave the batch between steps.

    Any thread may submit requests. While there are any, the loop runs on a background thread,
    where Ctrl-C cannot interrupt a step.
    """

    def __init__(self, runner: ModelRunner) -> None:
        self.runner = runner
        self.stats = EngineStats()
        self.scheduler: Scheduler[Request] = self._build_scheduler()
        self.last_error_type: str | None = None  # This is set until a step succeeds again.
        self._batch_builder = BatchBuilder(runner)
        self._lock = threading.Lock()
        self._new_requests: list[Request] = []
        self._loop_ended: threading.Event | None = None  # This is `None` while the engine is idle.
        self._next_batch: InflightBatch | None = None
        self._expert_load: ExpertLoadCounter | None = None
        self._is_broken_by_fork = False
        _ENGINES.add(self)
        _register_fork_handlers()

    @classmethod
    def from_model(cls, model: Transformer, memory_plan: MemoryPlan) -> "Engine":
        return cls(build_runner(model, memory_plan))

    def submit(self, requests: Iterable[Request]) -> None:
        """Queue requests without waiting for them, and start the loop if it is idle."""
        if self._is_broken_by_fork:
            raise MoekitError(FORK_ERROR)
        with self._lock:
            self._new_requests += requests
            if self._loop_ended is None or self._loop_ended.is_set():
                self._loop_ended = threads.start(self._run_loop)

    def track_expert_load(self) -> ExpertLoadCounter:
        """Start counting the tokens that are routed to each expert."""
        self._expert_load = self._expert_load or ExpertLoadCounter(self.runner.memory_plan.config)
        self._batch_builder.always_return_routing = True
        return self._expert_load

    def limit_step_latency(self) -> None:
        """Keep all later steps short enough that a newly arrived request can start soon."""
        self._batch_builder.limits_step_latency = True

    def before_fork(self) -> None:
        """Wait for a loop that is about to end, as it outlives its last request by a moment."""
        loop_ended = self._loop_ended
        requests = [*self._new_requests, *self._scheduled_requests()]
        if loop_ended and all(request.cancelled for request in requests):
            loop_ended.wait(FORK_WAIT_SECONDS)

    def after_fork(self) -> None:
        """Reset the engine in a forked child, which has none of its parent's other threads.

        The engine stays usable only if it was idle and all of its weights are in CPU memory.
        """
        is_in_cpu_memory = (
            isinstance(self.runner, CpuRunner) and not self.runner.memory_plan.offloads_experts
        )
        self._is_broken_by_fork |= self._loop_ended is not None or not is_in_cpu_memory
        self._lock = threading.Lock()
        for request in (*self._new_requests, *self._scheduled_requests()):
            request.close(MoekitError(FORK_ERROR))

    def _build_scheduler(self) -> Scheduler[Request]:
        plan = self.runner.memory_plan
        prefix_cache = PrefixCache(plan.num_pages, PAGE_SIZE)
        return Scheduler(prefix_cache, plan.backend.max_num_batched_tokens)

    def _scheduled_requests(self) -> list[Request]:
        return [*self.scheduler.running, *self.scheduler.waiting]

    def _run_loop(self) -> None:
        while True:
            try:
                if not self._update_requests():
                    return
                self._step()
                self.last_error_type = None
            except BaseException as error:  # A panic in a Rust library is not an `Exception`.
                # A failed step leaves pages half written, so the whole prefix cache is dropped.
                failed = self._scheduled_requests()
                self.scheduler = self._build_scheduler()
                self._next_batch = None
                self.last_error_type = type(error).__name__
                for request in failed:
                    request.close(error)

    def _update_requests(self) -> bool:
        """Add new requests, drop cancelled ones, and return whether any are left."""
        # The lock is not held meanwhile, since a server's event loop takes it to submit.
        new_requests = self._new_requests.copy()
        for request in new_requests:
            try:
                self.scheduler.add(request)
            except Exception as error:
                self._finish(request, error)
        for request in self._scheduled_requests():
            if request.cancelled or _EXITING.is_set():
                self._finish(request)
        with self._lock:
            del self._new_requests[: len(new_requests)]
            if not (self._new_requests or self._scheduled_requests()):
                self._loop_ended = None
                self._next_batch = None
            return self._loop_ended is not None

    def _step(self) -> None:
        batch = self._next_batch or self._batch_builder.launch(self.scheduler)
        if batch is None:
            time.sleep(0.001)
            return
        # A GPU starts on the next step while the host reads this one's outputs.
        self._next_batch = self._batch_builder.launch_ahead(batch, self.scheduler)
        outputs = batch.handle.wait()
        routing = batch.handle.get_routing()
        self.stats.num_steps += 1
        if self._expert_load:
            self._expert_load.add(routing.ids)
        scheduled = batch.scheduler_output.scheduled
        if any(request.needs_routing for request, _ in scheduled):
            outputs = _attach_routing(outputs, batch.inputs, routing)
        for (request, num_tokens), runner_input, output in zip(
            scheduled, batch.inputs, outputs, strict=True
        ):
            if not request.closed:
                self._deliver(request, num_tokens, runner_input, output)
        self._batch_builder.record_latency(batch)

    def _deliver(
        self, request: Request, num_tokens: int, runner_input: RunnerInput, output: RunnerOutput
    ) -> None:
        """Give a request its output, and verify its draft tokens for speculative decoding.

        A draft token is accepted if the request has just sampled that very token. The row of logits
        that follows it is then valid, and is delivered too.
        """
        draft = runner_input.chunk.token_ids[num_tokens:]
        first_draft_row = runner_input.chunk.num_logits - len(draft)
        self.stats.num_draft_tokens += len(draft)
        self.scheduler.advance(request, num_tokens)
        try:
            request.on_chunk(output)
            if first_draft_row:
                request.on_output(output.slice_rows(0, first_draft_row))
            for row, draft_token in enumerate(draft, first_draft_row):
                sampled = request.token_ids[request.num_computed_tokens :]
                if sampled != [draft_token] or not request.is_ready():
                    break
                self.stats.num_accepted_tokens += 1
                self.scheduler.advance(request, 1)
                request.on_output(output.slice_rows(row, row + 1))
        except BaseException as error:
            self._finish(request, error)
            return
        if request.num_computed_tokens == len(request.token_ids):
            self._finish(request)

    def _finish(self, request: Request, error: BaseException | None = None) -> None:
        self.scheduler.remove(request)
        request.closed = True
        request.close(error)


def _attach_routing(
    outputs: list[RunnerOutput], inputs: list[RunnerInput], routing: StepRouting[np.ndarray]
) -> list[RunnerOutput]:
    """Return the outputs, each with the routing of its own chunk's tokens."""
    ids = np.stack(routing.ids, axis=1)
    gates = np.stack(routing.gates, axis=1)
    chunk_rows = slices_from_lengths([len(each.chunk.token_ids) for each in inputs])
    return [
        output._replace(
            expert_ids=ids[rows.stop - runner_input.chunk.num_logits : rows.stop],
            chunk_routing=ChunkRouting(ids[rows], gates[rows]),
        )
        for output, runner_input, rows in zip(outputs, inputs, chunk_rows, strict=True)
    ]


def build_runner(model: Transformer, memory_plan: MemoryPlan) -> ModelRunner:
    """Return the model runner for the plan's device, with its KV cache allocated."""
    if memory_plan.backend.captures_graphs:
        forbid_forward_hooks(model)
    if memory_plan.gpu is None:
        return CpuRunner(model, memory_plan)
    from moekit.engine.runners.gpu import GpuRunner  # It imports Triton, which may be missing.

    return GpuRunner(model, memory_plan)


def forbid_forward_hooks(model: nn.Module) -> None:
    """Make registering a forward hook an error, since a replayed graph would never call it."""
    for module in model.modules():
        vars(module).update(
            register_forward_hook=_refuse_hook, register_forward_pre_hook=_refuse_hook
        )


def _refuse_hook(*_: object, **__: object) -> NoReturn:
    raise MoekitError(
        "This model runs as a captured graph, so a hook would never fire. Hook the module that "
        "moekit.load_model gives, or use return_experts=True to see the routing."
    )


@atexit.register
def _stop_engines() -> None:
    """Stop every loop, since a thread that is inside torch at exit would abort the process."""
    _EXITING.set()
    threads.wait_for_all()


@functools.cache
def _register_fork_handlers() -> None:
    def before() -> None:
        for engine in list(_ENGINES):
            engine.before_fork()

    def after_in_child() -> None:
        torch.set_num_threads(1)  # As in DataLoader, or OpenMP would wait for its lost threads.
        for engine in list(_ENGINES):
            engine.after_fork()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=before, after_in_child=after_in_child)
