"""The model runner for the CPU backends, whose steps have finished when `launch` returns."""

from collections.abc import Sequence
from functools import partial

from moekit.backends.base import HostBackend
from moekit.engine.memory import MemoryPlan
from moekit.engine.routing import forward_with_routing
from moekit.engine.runners.base import (
    PageCopies,
    RunnerInput,
    RunnerOutput,
    StepHandle,
    slices_from_lengths,
)
from moekit.model.transformer import Transformer
from moekit.ops.batch import Batch


class CpuRunner:
    samples_on_device = is_lost = False

    def __init__(self, model: Transformer, memory_plan: MemoryPlan) -> None:
        self.memory_plan, backend = memory_plan, memory_plan.backend
        assert isinstance(backend, HostBackend)
        self._cache = backend.allocate_kv_cache(memory_plan.num_pages)
        self._step = backend.build_step(partial(forward_with_routing, model), self._cache)

    def launch(
        self,
        jobs: Sequence[RunnerInput],
        copies: PageCopies = (),
        previous: tuple[StepHandle, list[int]] | None = None,
        return_routing: bool = False,
    ) -> StepHandle:
        for source, target in copies:
            # In NumPy, because torch would wake its own threads to spin against the kernels'.
            pages = self._cache.pages.numpy()
            pages[target] = pages[source]
        results = self._step(Batch.from_chunks([job.chunk for job in jobs], self._cache))
        logits, routes = next(results), list(results) if return_routing else []
        wanted = slices_from_lengths([job.chunk.num_logits for job in jobs])
        return StepHandle(
            lambda: [RunnerOutput(logits[rows], []) for rows in wanted], lambda: routes
        )
