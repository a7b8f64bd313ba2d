"""The model runner for the CPU backends."""

from collections.abc import Sequence
from functools import partial

from moekit.backends.base import HostBackend
from moekit.engine.memory import MemoryPlan
from moekit.engine.routing import forward_with_routing, unflatten_routing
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
    """A synchronous runner: a step has finished when `launch` returns, and requests sample."""

    samples_on_device = False
    is_lost = False

    def __init__(self, model: Transformer, memory_plan: MemoryPlan) -> None:
        self.memory_plan = memory_plan
        backend = memory_plan.backend
        assert isinstance(backend, HostBackend)
        self._cache = backend.allocate_kv_cache(memory_plan.num_pages)
        self._forward = backend.build_step(partial(forward_with_routing, model), self._cache)

    def launch(
        self,
        inputs: Sequence[RunnerInput],
        page_copies: PageCopies = (),
        previous: tuple[StepHandle, list[int]] | None = None,
        return_routing: bool = False,
    ) -> StepHandle:
        for source, target in page_copies:
            # This uses NumPy, because torch's threads would compete with those of the kernels.
            pages = self._cache.pages.numpy()
            pages[target] = pages[source]
        chunks = [each.chunk for each in inputs]
        results = self._forward(Batch.from_chunks(chunks, self._cache))
        logits = next(results)
        routing = unflatten_routing(list(results) if return_routing else [])
        logits_rows = slices_from_lengths([chunk.num_logits for chunk in chunks])
        outputs = [RunnerOutput(logits[rows], []) for rows in logits_rows]
        return StepHandle(wait=lambda: outputs, get_routing=lambda: routing)
