"""Steps on a GPU. A launch only queues work, so the host prepares one while the last is running."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from moekit.backends.base import get_routing_limits
from moekit.backends.cuda.backend import CudaBackend
from moekit.backends.cuda.graphs import CudaGraphRunner
from moekit.engine.memory import MemoryPlan
from moekit.engine.routing import forward_with_routing
from moekit.engine.runners.base import (
    PageCopies,
    RunnerInput,
    RunnerOutput,
    StepHandle,
    slices_from_lengths,
)
from moekit.engine.runners.gpu_sampler import sample_batch
from moekit.model.transformer import Transformer


class GpuRunner:
    samples_on_device, is_lost = True, False

    def __init__(self, model: Transformer, placement: MemoryPlan) -> None:
        self.memory_plan, backend = placement, placement.backend
        assert isinstance(backend, CudaBackend)
        self._gpu, self._cache = backend.gpu, backend.allocate_kv_cache(placement.num_pages)
        self._steps = CudaGraphRunner(
            partial(forward_with_routing, model),
            backend.gpu,
            self._cache,
            backend.dtype,
            get_routing_limits(model.config),
            use_cuda_graphs=backend.captures_graphs,
        )

    def launch(
        self,
        jobs: Sequence[RunnerInput],
        copies: PageCopies = (),
        previous: tuple[StepHandle, list[int]] | None = None,
        return_routing: bool = False,
    ) -> StepHandle:
        with self._gpu.device_guard(), self.memory_plan.explain_oom(), torch.no_grad():
            for source, target in copies:
                self._cache.pages[target] = self._cache.pages[source]
            ids = None
            if previous and (earlier := previous[0].token_ids) is not None:
                ids = self._rows(earlier, previous[1])
            logits, *routes = self._steps([job.chunk for job in jobs], ids)
            return self._predict(
                jobs, logits, self._send(routes) if return_routing and routes else list
            )

    def _send(self, routes: list[Tensor]) -> Callable[[], list[np.ndarray]]:
        halves = routes[: len(routes) // 2], routes[len(routes) // 2 :]
        ids, gates = (self._gpu.download(torch.stack(half)) for half in halves)
        return lambda: [*ids().numpy(), *gates().numpy()]

    def _predict(
        self, jobs: Sequence[RunnerInput], logits: Tensor, routes: Callable[[], list[np.ndarray]]
    ) -> StepHandle:
        """Choose tokens, and send the host only the logits that it needs."""
        wanted = [
            range(len(logits))[rows]
            for rows in slices_from_lengths([job.chunk.num_logits for job in jobs])
        ]
        drawn = [rows[: len(job.sampling_metadata)] for job, rows in zip(jobs, wanted, strict=True)]
        sent = [
            rows if job.needs_logits or not job.sampling_metadata else range(0)
            for job, rows in zip(jobs, wanted, strict=True)
        ]
        sent_logits = self._gpu.download(self._rows(logits, [r for rows in sent for r in rows]))
        draws = [draw for job in jobs for draw in job.sampling_metadata]
        tokens = sample_batch(
            self._gpu, self._rows(logits, [r for rows in drawn for r in rows]), draws
        )
        sent_tokens = self._gpu.download(tokens)

        def wait() -> list[RunnerOutput]:
            chosen: list[int] = sent_tokens().tolist()
            values: np.ndarray = sent_logits().numpy()
            places = zip(
                slices_from_lengths([*map(len, sent)]),
                slices_from_lengths([*map(len, drawn)]),
                strict=True,
            )
            return [RunnerOutput(values[s], chosen[d]) for s, d in places]

        return StepHandle(wait, routes, tokens)

    def _rows(self, values: Tensor, rows: list[int]) -> Tensor:
        if rows == list(range(len(rows))):
            return values[: len(rows)]
        return values.index_select(0, self._gpu.upload(torch.tensor(rows)))
