"""From the scheduler's integers to a runner's jobs: pacing, drafts, and running ahead."""

import math
import time
from typing import NamedTuple

from moekit.engine.costs import DecodeCost, Pace
from moekit.engine.request import Request
from moekit.engine.runner import Job, Launch, Runner
from moekit.engine.scheduler import Scheduler, Step
from moekit.engine.speculation import choose_drafts
from moekit.ops.batch import Chunk

MOST_DRAFTED = 64
"""In one step, by all requests together."""


class Flight(NamedTuple):
    step: Step[Request]
    jobs: list[Job]  # whose chunks run past the step's counts by their drafts
    launch: Launch
    started: float


class Planner:
    def __init__(self, runner: Runner) -> None:
        self.traces_all = self.expects_arrivals = False
        self._runner, self._landed = runner, 0.0
        self._cost, self._pace = DecodeCost(runner.placement), Pace(runner.placement)

    def launch(self, scheduler: Scheduler[Request]) -> Flight | None:
        """Start the next step, unless no request is ready for one."""
        started = time.perf_counter()
        if not (step := self._schedule(scheduler)).work:
            return None
        jobs = []
        for (request, count), draft in zip(step.work, self._drafts(step), strict=True):
            start, stop = request.cached, request.cached + count
            draft = draft and draft[: scheduler.reserve(request, len(draft))]
            wanted = max(stop - request.logits_from, 0) + len(draft)
            chunk = Chunk(
                request.tokens[start:stop] + draft, start, request.pages, wanted, request.rule
            )
            jobs.append(self._job(request, chunk))
        launch = self._runner.launch(jobs, step.copies, trace=self._traces(step))
        return Flight(step, jobs, launch, started)

    def launch_after(self, flight: Flight, scheduler: Scheduler[Request]) -> Flight | None:
        """Decode again from tokens that only the runner knows so far, unless a draft is better."""
        if not self._runner.samples:
            return None
        work, started = zip(flight.step.work, flight.jobs, strict=True), time.perf_counter()
        drawn = [request for (request, _), job in work for _ in job.draws]
        sources = [index for index, request in enumerate(drawn) if not request.closed]
        if [drawn[i] for i in sources] != scheduler.running:
            return None
        jobs = [
            self._job(r, Chunk([0], len(r.tokens), r.pages, rule=r.rule), skipped=1)
            for r in scheduler.running
        ]
        if not all(job.draws for job in jobs) or any(self._drafts(flight.step)):
            return None
        if (step := scheduler.schedule_ahead(flight.step)) is None:
            return None
        launch = self._runner.launch(jobs, after=(flight.launch, sources), trace=self._traces(step))
        return Flight(step, jobs, launch, started)

    def time(self, flight: Flight) -> None:
        """Learn from a flight whose results have just been taken."""
        now, chunks = time.perf_counter(), [job.chunk for job in flight.jobs]
        seconds, self._landed = now - max(flight.started, self._landed), now
        if prompts := [
            c for c, (_, count) in zip(chunks, flight.step.work, strict=True) if count > 1
        ]:
            work = sum(len(c.ids) * (1 + c.start / self._pace.doubling) for c in prompts)
            self._pace.observe(work, seconds)
        elif self._runner.placement.uses_cpu_kernels:
            # Elsewhere a draft's length changes the rounding, so the clock must not decide it.
            self._cost.observe(sum(len(chunk.ids) for chunk in chunks), seconds)

    def _schedule(self, scheduler: Scheduler[Request]) -> Step[Request]:
        for request in (*scheduler.running, *scheduler.waiting):
            request.paused = not request.is_ready()
        work = math.inf
        if any(r.streaming and r.uncomputed == 1 for r in scheduler.running):
            work = self._pace.work
        elif self.expects_arrivals and not self._runner.placement.is_paged:
            # Deep in a long prompt, a full chunk would keep a new request waiting for many
            # seconds. With offloaded experts, though, a small chunk takes as long as a full one.
            work = max(self._pace.work, scheduler.step_tokens)
        return scheduler.schedule(work, self._pace.doubling)

    def _drafts(self, step: Step[Request]) -> list[list[int]]:
        """None beside a prompt's chunk, which would wait for them."""
        if any(count > 1 or r.cached < len(r.tokens) - 1 for r, count in step.work if not r.closed):
            return [[] for _ in step.work]
        room = min(self._runner.placement.step_tokens - len(step.work), MOST_DRAFTED)
        return choose_drafts([request.guesses() for request, _ in step.work], self._cost, room)

    def _job(self, request: Request, chunk: Chunk, skipped: int = 0) -> Job:
        draws = []
        for row in range(chunk.wanted if self._runner.samples else 0):
            if (draw := request.draw(skipped + row)) is None:
                return Job(chunk, [], wants_logits=True)
            draws.append(draw)
        return Job(chunk, draws, request.wants_logits)

    def _traces(self, step: Step[Request]) -> bool:
        return self.traces_all or any(request.wants_experts for request, _ in step.work)
