"""The model runner for a GPU."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from moekit.backends.base import get_routing_limits
from moekit.backends.cuda.backend import CudaBackend
from moekit.backends.cuda.graphs import CudaGraphRunner
from moekit.engine.memory import MemoryPlan
from moekit.engine.routing import StepRouting, forward_with_routing, unflatten_routing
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
    """An asynchronous runner, which samples on the GPU.

    `launch` only queues work, so the host prepares a step while the previous one is running.
    """

    samples_on_device = True
    is_lost = False

    def __init__(self, model: Transformer, memory_plan: MemoryPlan) -> None:
        self.memory_plan = memory_plan
        backend = memory_plan.backend
        assert isinstance(backend, CudaBackend)
        self._gpu = backend.gpu
        self._cache = backend.allocate_kv_cache(memory_plan.num_pages)
        self._forward = CudaGraphRunner(
            partial(forward_with_routing, model),
            backend.gpu,
            self._cache,
            backend.dtype,
            get_routing_limits(model.config),
            use_cuda_graphs=backend.captures_graphs,
        )

    def launch(
        self,
        inputs: Sequence[RunnerInput],
        page_copies: PageCopies = (),
        previous: tuple[StepHandle, list[int]] | None = None,
        return_routing: bool = False,
    ) -> StepHandle:
        with self._gpu.device_guard(), self.memory_plan.explain_oom(), torch.no_grad():
            for source, target in page_copies:
                self._cache.pages[target] = self._cache.pages[source]
            input_ids = None
            if previous:
                previous_step, token_indices = previous
                if previous_step.token_ids is not None:
                    input_ids = self._select_rows(previous_step.token_ids, token_indices)
            logits, *flat_routing = self._forward([each.chunk for each in inputs], input_ids)
            routing = unflatten_routing(flat_routing if return_routing else [])
            return self._sample(inputs, logits, self._download_routing(routing))

    def _download_routing(
        self, routing: StepRouting[Tensor]
    ) -> Callable[[], StepRouting[np.ndarray]]:
        """Start copying the routing to the host, and return a function that waits for it."""
        if not routing.ids:
            return StepRouting
        wait_for_ids = self._gpu.download(torch.stack(list(routing.ids)))
        wait_for_gates = self._gpu.download(torch.stack(list(routing.gates)))
        return lambda: StepRouting(list(wait_for_ids().numpy()), list(wait_for_gates().numpy()))

    def _sample(
        self,
        inputs: Sequence[RunnerInput],
        logits: Tensor,
        get_routing: Callable[[], StepRouting[np.ndarray]],
    ) -> StepHandle:
        """Sample tokens, and download them with only those logits that the host needs."""
        sampled_rows = []
        returned_rows = []
        logits_slices = slices_from_lengths([each.chunk.num_logits for each in inputs])
        for runner_input, logits_slice in zip(inputs, logits_slices, strict=True):
            rows = range(len(logits))[logits_slice]
            sampled_rows.append(rows[: len(runner_input.sampling_metadata)])
            is_returned = runner_input.needs_logits or not runner_input.sampling_metadata
            returned_rows.append(rows if is_returned else range(0))

        # The download is queued first, since sampling applies the penalties in place.
        wait_for_logits = self._gpu.download(self._select_rows(logits, _flatten(returned_rows)))
        metadata = [row for each in inputs for row in each.sampling_metadata]
        sampled_logits = self._select_rows(logits, _flatten(sampled_rows))
        token_ids = sample_batch(self._gpu, sampled_logits, metadata)
        wait_for_tokens = self._gpu.download(token_ids)

        def wait() -> list[RunnerOutput]:
            host_tokens: list[int] = wait_for_tokens().tolist()
            host_logits: np.ndarray = wait_for_logits().numpy()
            returned_slices = slices_from_lengths([len(rows) for rows in returned_rows])
            sampled_slices = slices_from_lengths([len(rows) for rows in sampled_rows])
            return [
                RunnerOutput(host_logits[returned], host_tokens[sampled])
                for returned, sampled in zip(returned_slices, sampled_slices, strict=True)
            ]

        return StepHandle(wait, get_routing, token_ids)

    def _select_rows(self, values: Tensor, rows: list[int]) -> Tensor:
        if rows == list(range(len(rows))):  # A leading slice needs no upload and no kernel.
            return values[: len(rows)]
        return values.index_select(0, self._gpu.upload(torch.tensor(rows)))


def _flatten(ranges: list[range]) -> list[int]:
    return [row for rows in ranges for row in rows]
