"""From the scheduler's integers to a runner's jobs: pacing, drafts, and running ahead."""

import math
import time
from typing import NamedTuple

from moekit.engine.cost_model import DecodeCostModel, PrefillBudget
from moekit.engine.request import Request
from moekit.engine.runners.base import ModelRunner, RunnerInput, StepHandle
from moekit.engine.scheduler import Scheduler, SchedulerOutput
from moekit.engine.speculative import select_drafts
from moekit.ops.batch import Chunk

MOST_DRAFTED = 64
"""In one step, by all requests together."""


class InflightBatch(NamedTuple):
    scheduler_output: SchedulerOutput[Request]
    inputs: list[RunnerInput]  # whose chunks run past the step's counts by their drafts
    handle: StepHandle
    start_time: float


class BatchBuilder:
    def __init__(self, runner: ModelRunner) -> None:
        self.always_return_routing = self.limits_step_latency = False
        self._runner, self._landed = runner, 0.0
        self._cost, self._pace = (
            DecodeCostModel(runner.memory_plan),
            PrefillBudget(runner.memory_plan),
        )

    def launch(self, scheduler: Scheduler[Request]) -> InflightBatch | None:
        """Start the next step, unless no request is ready for one."""
        started = time.perf_counter()
        if not (step := self._schedule(scheduler)).scheduled:
            return None
        jobs = []
        for (request, count), draft in zip(step.scheduled, self._drafts(step), strict=True):
            start, stop = request.num_computed_tokens, request.num_computed_tokens + count
            draft = draft and draft[: scheduler.reserve_draft_pages(request, len(draft))]
            wanted = max(stop - request.logits_start, 0) + len(draft)
            chunk = Chunk(
                request.token_ids[start:stop] + draft,
                start,
                request.page_table,
                wanted,
                request.routing_rule,
            )
            jobs.append(self._job(request, chunk))
        launch = self._runner.launch(jobs, step.page_copies, return_routing=self._traces(step))
        return InflightBatch(step, jobs, launch, started)

    def launch_ahead(
        self, flight: InflightBatch, scheduler: Scheduler[Request]
    ) -> InflightBatch | None:
        """Decode again from tokens that only the runner knows so far, unless a draft is better."""
        if not self._runner.samples_on_device:
            return None
        work, started = (
            zip(flight.scheduler_output.scheduled, flight.inputs, strict=True),
            time.perf_counter(),
        )
        drawn = [request for (request, _), job in work for _ in job.sampling_metadata]
        sources = [index for index, request in enumerate(drawn) if not request.closed]
        if [drawn[i] for i in sources] != scheduler.running:
            return None
        jobs = [
            self._job(
                r,
                Chunk([0], len(r.token_ids), r.page_table, routing_rule=r.routing_rule),
                skipped=1,
            )
            for r in scheduler.running
        ]
        if not all(job.sampling_metadata for job in jobs) or any(
            self._drafts(flight.scheduler_output)
        ):
            return None
        if (step := scheduler.schedule_ahead(flight.scheduler_output)) is None:
            return None
        launch = self._runner.launch(
            jobs, previous=(flight.handle, sources), return_routing=self._traces(step)
        )
        return InflightBatch(step, jobs, launch, started)

    def record_latency(self, flight: InflightBatch) -> None:
        """Learn from a flight whose results have just been taken."""
        now, chunks = time.perf_counter(), [job.chunk for job in flight.inputs]
        seconds, self._landed = now - max(flight.start_time, self._landed), now
        if prompts := [
            c
            for c, (_, count) in zip(chunks, flight.scheduler_output.scheduled, strict=True)
            if count > 1
        ]:
            work = sum(
                len(c.token_ids) * (1 + c.start / self._pace.attention_crossover) for c in prompts
            )
            self._pace.observe(work, seconds)
        elif self._runner.memory_plan.backend.is_batch_invariant:
            # Elsewhere a draft's length changes the rounding, so the clock must not decide it.
            self._cost.observe(sum(len(chunk.token_ids) for chunk in chunks), seconds)

    def _schedule(self, scheduler: Scheduler[Request]) -> SchedulerOutput[Request]:
        for request in (*scheduler.running, *scheduler.waiting):
            request.paused = not request.is_ready()
        work = math.inf
        if any(r.streaming and r.num_uncomputed_tokens == 1 for r in scheduler.running):
            work = self._pace.max_cost
        elif self.limits_step_latency and not self._runner.memory_plan.offloads_experts:
            # Deep in a long prompt, a full chunk would keep a new request waiting for many
            # seconds. With offloaded experts, though, a small chunk takes as long as a full one.
            work = max(self._pace.max_cost, scheduler.max_num_batched_tokens)
        return scheduler.schedule(work, self._pace.attention_crossover)

    def _drafts(self, step: SchedulerOutput[Request]) -> list[list[int]]:
        """None beside a prompt's chunk, which would wait for them."""
        if any(
            count > 1 or r.num_computed_tokens < len(r.token_ids) - 1
            for r, count in step.scheduled
            if not r.closed
        ):
            return [[] for _ in step.scheduled]
        room = min(
            self._runner.memory_plan.backend.max_num_batched_tokens - len(step.scheduled),
            MOST_DRAFTED,
        )
        return select_drafts(
            [request.propose_draft_tokens() for request, _ in step.scheduled], self._cost, room
        )

    def _job(self, request: Request, chunk: Chunk, skipped: int = 0) -> RunnerInput:
        draws = []
        for row in range(chunk.num_logits if self._runner.samples_on_device else 0):
            if (draw := request.get_sampling_metadata(skipped + row)) is None:
                return RunnerInput(chunk, [], needs_logits=True)
            draws.append(draw)
        return RunnerInput(chunk, draws, request.needs_logits)

    def _traces(self, step: SchedulerOutput[Request]) -> bool:
        return self.always_return_routing or any(
            request.needs_routing for request, _ in step.scheduled
        )
