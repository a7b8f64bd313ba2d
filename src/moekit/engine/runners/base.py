"""A model, its cache, and the back end that runs a step over them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from moekit.backends.cpu.graph import CpuGraph, allocate_kv_cache
from moekit.engine.memory import MemoryPlan
from moekit.engine.routing import forward_with_routing, get_routing_limits
from moekit.engine.sampling import SamplingMetadata
from moekit.model.transformer import Transformer
from moekit.ops import PAGE_SIZE
from moekit.ops.batch import Batch, Chunk
from moekit.ops.reference import REFERENCE

PageCopies = Sequence[tuple[int, int]]


class RunnerInput(NamedTuple):
    chunk: Chunk
    sampling_metadata: list[
        SamplingMetadata
    ]  # for a runner that samples: one for each wanted row, or none
    needs_logits: bool


class RunnerOutput(NamedTuple):
    """For one job's wanted rows. The next step may overwrite its arrays."""

    logits: np.ndarray  # no rows if they were not asked for
    token_ids: list[int]  # one for each draw
    expert_ids: np.ndarray = np.empty(0)  # if asked for: [rows, layers with experts, most chosen]
    chunk_routing: tuple[
        np.ndarray, ...
    ] = ()  # with those: the ids and the gates of the whole chunk

    def slice_rows(self, start: int, stop: int) -> "RunnerOutput":
        return RunnerOutput(
            self.logits[start:stop], self.token_ids[start:stop], self.expert_ids[start:stop]
        )


@dataclass
class StepHandle:
    """A step that may still be running."""

    wait: Callable[[], list[RunnerOutput]]
    get_routing: Callable[
        [], list[np.ndarray]
    ]  # if traced: each router's ids, and then their gates
    token_ids: Tensor | None = None  # those of all draws, on the device


class ModelRunner(Protocol):
    memory_plan: MemoryPlan
    samples_on_device: bool  # it chooses tokens itself, so a step can follow without the host

    @property
    def is_lost(self) -> bool:
        """Whether a device that it needs has gone for good."""

    def launch(
        self,
        jobs: Sequence[RunnerInput],
        copies: PageCopies = (),
        previous: tuple[StepHandle, list[int]] | None = None,
        return_routing: bool = False,
    ) -> StepHandle:
        """Copy these pages, then run. `after` replaces the ids with those of earlier draws."""


class CpuRunner:
    """Packed weights run as a recording of CPU kernels, and tensors run eagerly."""

    samples_on_device = is_lost = False

    def __init__(self, model: Transformer, placement: MemoryPlan) -> None:
        self.memory_plan, config, threads = placement, model.config, placement.num_threads
        self._step: Callable[[Batch], Iterator[np.ndarray]]
        if placement.uses_cpu_kernels:
            self._cache = allocate_kv_cache(
                placement.num_pages, config.num_layers, config.num_kv_heads, config.head_dim
            )
            self._step = CpuGraph(
                partial(forward_with_routing, model),
                self._cache,
                placement.max_num_batched_tokens,
                threads,
                get_routing_limits(config),
            )
        else:
            shape = (
                placement.num_pages,
                config.num_layers,
                PAGE_SIZE,
                2 * config.num_kv_heads,
                config.head_dim,
            )
            self._cache = torch.empty(shape, dtype=placement.dtype)
            self._step = torch.no_grad()(lambda batch: _on_threads(model, batch, threads))

    def launch(
        self,
        jobs: Sequence[RunnerInput],
        copies: PageCopies = (),
        previous: tuple[StepHandle, list[int]] | None = None,
        return_routing: bool = False,
    ) -> StepHandle:
        for source, target in copies:
            # In NumPy, because torch would wake its own threads to spin against the kernels'.
            pages = self._cache.view(torch.uint8).numpy()
            pages[target] = pages[source]
        results = self._step(Batch.from_chunks([job.chunk for job in jobs], self._cache))
        logits, routes = next(results), list(results) if return_routing else []
        wanted = slices_from_lengths([job.chunk.num_logits for job in jobs])
        return StepHandle(
            lambda: [RunnerOutput(logits[rows], []) for rows in wanted], lambda: routes
        )


def slices_from_lengths(lengths: Sequence[int]) -> list[slice]:
    """Where runs of these lengths lie when they are put end to end."""
    return [slice(end - n, end) for n, end in zip(lengths, accumulate(lengths), strict=True)]


def _on_threads(model: Transformer, batch: Batch, threads: int) -> Iterator[np.ndarray]:
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        logits, *routes = forward_with_routing(model, batch, REFERENCE)
        return (result.numpy() for result in (logits.float(), *routes))
    finally:
        torch.set_num_threads(before)
