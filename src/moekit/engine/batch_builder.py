"""Turns the scheduler's output into a model runner's input, and launches the step.

It sets the compute budget of chunked prefill and adds the draft tokens of speculative decoding.
On a GPU it also does asynchronous scheduling, which launches a step before the last has finished.
"""

import math
import time
from typing import NamedTuple

from moekit.engine.cost_model import DecodeCostModel, PrefillBudget
from moekit.engine.request import Request
from moekit.engine.runners.base import ModelRunner, RunnerInput, StepHandle
from moekit.engine.scheduler import Scheduler, SchedulerOutput
from moekit.engine.speculative import select_drafts
from moekit.ops.batch import Chunk

MAX_DRAFT_TOKENS_PER_STEP = 64
"""This limit is for all requests together."""


class InflightBatch(NamedTuple):
    """A step that has been launched, and whose outputs have not been read."""

    scheduler_output: SchedulerOutput[Request]
    inputs: list[RunnerInput]  # Each chunk holds the scheduled tokens and then any draft tokens.
    handle: StepHandle
    start_time: float


class BatchBuilder:
    """Builds and launches each step's batch, and fits the cost models to measured latency."""

    def __init__(self, runner: ModelRunner) -> None:
        self.always_return_routing = False
        self.limits_step_latency = False
        self._runner = runner
        self._decode_cost = DecodeCostModel(runner.memory_plan)
        self._prefill_budget = PrefillBudget(runner.memory_plan)
        self._last_finish_time = 0.0

    def launch(self, scheduler: Scheduler[Request]) -> InflightBatch | None:
        """Launch the next step, or return `None` if no request is ready for one."""
        start_time = time.perf_counter()
        step = self._schedule(scheduler)
        if not step.scheduled:
            return None
        inputs = []
        drafts = self._select_drafts(step)
        for (request, num_tokens), draft in zip(step.scheduled, drafts, strict=True):
            start = request.num_computed_tokens
            stop = start + num_tokens
            if draft:
                draft = draft[: scheduler.reserve_draft_pages(request, len(draft))]
            token_ids = request.token_ids[start:stop] + draft
            num_logits = max(stop - request.logits_start, 0) + len(draft)
            chunk = Chunk(token_ids, start, request.page_table, num_logits, request.routing_rule)
            inputs.append(self._build_input(request, chunk))
        handle = self._runner.launch(
            inputs, step.page_copies, return_routing=self._needs_routing(step)
        )
        return InflightBatch(step, inputs, handle, start_time)

    def launch_ahead(
        self, inflight: InflightBatch, scheduler: Scheduler[Request]
    ) -> InflightBatch | None:
        """Launch a decode step on the tokens that `inflight` samples, before the host has them.

        Return `None` unless every running request can decode in this way and none has a draft.
        """
        if not self._runner.samples_on_device:
            return None
        start_time = time.perf_counter()
        current = inflight.scheduler_output
        # This has an entry for each token that the current step samples.
        sampled_for = [
            request
            for (request, _), runner_input in zip(current.scheduled, inflight.inputs, strict=True)
            for _ in runner_input.sampling_metadata
        ]
        token_indices = [index for index, request in enumerate(sampled_for) if not request.closed]
        if [sampled_for[index] for index in token_indices] != scheduler.running:
            return None
        inputs = []
        for request in scheduler.running:
            # The runner replaces the placeholder id 0 with the sampled token.
            position = len(request.token_ids)
            chunk = Chunk([0], position, request.page_table, routing_rule=request.routing_rule)
            inputs.append(self._build_input(request, chunk, lookahead=1))
        if not all(each.sampling_metadata for each in inputs) or any(self._select_drafts(current)):
            return None
        if (step := scheduler.schedule_ahead(current)) is None:
            return None
        previous = inflight.handle, token_indices
        handle = self._runner.launch(
            inputs, previous=previous, return_routing=self._needs_routing(step)
        )
        return InflightBatch(step, inputs, handle, start_time)

    def record_latency(self, finished: InflightBatch) -> None:
        """Update the cost models with a step whose outputs have just been read."""
        now = time.perf_counter()
        seconds = now - max(finished.start_time, self._last_finish_time)
        self._last_finish_time = now
        chunks = [each.chunk for each in finished.inputs]
        scheduled = zip(chunks, finished.scheduler_output.scheduled, strict=True)
        if prefills := [chunk for chunk, (_, num_tokens) in scheduled if num_tokens > 1]:
            crossover = self._prefill_budget.attention_crossover
            cost = sum(len(chunk.token_ids) * (1 + chunk.start / crossover) for chunk in prefills)
            self._prefill_budget.observe(cost, seconds)
        elif self._runner.memory_plan.backend.is_batch_invariant:
            # On other backends a draft's length changes the rounding, so timing must not decide it.
            self._decode_cost.observe(sum(len(chunk.token_ids) for chunk in chunks), seconds)

    def _schedule(self, scheduler: Scheduler[Request]) -> SchedulerOutput[Request]:
        for request in (*scheduler.running, *scheduler.waiting):
            request.paused = not request.is_ready()
        max_cost = math.inf
        if any(each.streaming and each.num_uncomputed_tokens == 1 for each in scheduler.running):
            max_cost = self._prefill_budget.max_cost
        elif self.limits_step_latency and not self._runner.memory_plan.offloads_experts:
            # Deep in a long prompt, a full chunk would keep a new request waiting for many
            # seconds. With offloaded experts, though, a small chunk takes as long as a full one.
            max_cost = max(self._prefill_budget.max_cost, scheduler.max_num_batched_tokens)
        return scheduler.schedule(max_cost, self._prefill_budget.attention_crossover)

    def _select_drafts(self, step: SchedulerOutput[Request]) -> list[list[int]]:
        """Return each request's draft. A step with prefill has none, as they would delay it."""
        has_prefill = any(
            num_tokens > 1 or request.num_computed_tokens < len(request.token_ids) - 1
            for request, num_tokens in step.scheduled
            if not request.closed
        )
        if has_prefill:
            return [[] for _ in step.scheduled]
        free_tokens = self._runner.memory_plan.backend.max_num_batched_tokens - len(step.scheduled)
        proposals = [request.propose_draft_tokens() for request, _ in step.scheduled]
        return select_drafts(
            proposals, self._decode_cost, min(free_tokens, MAX_DRAFT_TOKENS_PER_STEP)
        )

    def _build_input(self, request: Request, chunk: Chunk, lookahead: int = 0) -> RunnerInput:
        """Ask the runner to sample each row of logits, or else to return them all to the host."""
        sampling_metadata = []
        if self._runner.samples_on_device:
            for row in range(chunk.num_logits):
                if (metadata := request.get_sampling_metadata(lookahead + row)) is None:
                    return RunnerInput(chunk, [], needs_logits=True)
                sampling_metadata.append(metadata)
        return RunnerInput(chunk, sampling_metadata, request.needs_logits)

    def _needs_routing(self, step: SchedulerOutput[Request]) -> bool:
        return self.always_return_routing or any(
            request.needs_routing for request, _ in step.scheduled
        )
