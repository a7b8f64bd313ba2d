"""A model, its cache, and the back end that runs a step over them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from moekit.engine.placement import Placement
from moekit.engine.sampling import Draw
from moekit.engine.steering import steering_limits, traced
from moekit.model.transformer import Transformer
from moekit.ops import PAGE
from moekit.ops.batch import Batch, Chunk
from moekit.ops.cpu.recording import Recording, empty_cache
from moekit.ops.reference import REFERENCE

Copies = Sequence[tuple[int, int]]


class Job(NamedTuple):
    chunk: Chunk
    draws: list[Draw]  # for a runner that samples: one for each wanted row, or none
    wants_logits: bool


class Prediction(NamedTuple):
    """For one job's wanted rows. The next step may overwrite its arrays."""

    logits: np.ndarray  # no rows if they were not asked for
    tokens: list[int]  # one for each draw
    experts: np.ndarray = np.empty(0)  # if asked for: [rows, layers with experts, most chosen]
    trace: tuple[np.ndarray, ...] = ()  # with those: the ids and the gates of the whole chunk

    def rows(self, start: int, stop: int) -> "Prediction":
        return Prediction(
            self.logits[start:stop], self.tokens[start:stop], self.experts[start:stop]
        )


@dataclass
class Launch:
    """A step that may still be running."""

    wait: Callable[[], list[Prediction]]
    routes: Callable[[], list[np.ndarray]]  # if traced: each router's ids, and then their gates
    tokens: Tensor | None = None  # those of all draws, on the device


class Runner(Protocol):
    placement: Placement
    samples: bool  # it chooses tokens itself, so a step can follow without the host

    @property
    def is_lost(self) -> bool:
        """Whether a device that it needs has gone for good."""

    def launch(
        self,
        jobs: Sequence[Job],
        copies: Copies = (),
        after: tuple[Launch, list[int]] | None = None,
        trace: bool = False,
    ) -> Launch:
        """Copy these pages, then run. `after` replaces the ids with those of earlier draws."""


class CpuRunner:
    """Packed weights run as a recording of CPU kernels, and tensors run eagerly."""

    samples = is_lost = False

    def __init__(self, model: Transformer, placement: Placement) -> None:
        self.placement, config, threads = placement, model.config, placement.threads
        self._step: Callable[[Batch], Iterator[np.ndarray]]
        if placement.uses_cpu_kernels:
            self._cache = empty_cache(
                placement.pages, config.layers, config.kv_heads, config.head_size
            )
            self._step = Recording(
                partial(traced, model),
                self._cache,
                placement.step_tokens,
                threads,
                steering_limits(config),
            )
        else:
            shape = (placement.pages, config.layers, PAGE, 2 * config.kv_heads, config.head_size)
            self._cache = torch.empty(shape, dtype=placement.dtype)
            self._step = torch.no_grad()(lambda batch: _on_threads(model, batch, threads))

    def launch(
        self,
        jobs: Sequence[Job],
        copies: Copies = (),
        after: tuple[Launch, list[int]] | None = None,
        trace: bool = False,
    ) -> Launch:
        for source, target in copies:
            # In NumPy, because torch would wake its own threads to spin against the kernels'.
            pages = self._cache.view(torch.uint8).numpy()
            pages[target] = pages[source]
        results = self._step(Batch.of_chunks([job.chunk for job in jobs], self._cache))
        logits, routes = next(results), list(results) if trace else []
        wanted = spans([job.chunk.wanted for job in jobs])
        return Launch(lambda: [Prediction(logits[rows], []) for rows in wanted], lambda: routes)


def spans(lengths: Sequence[int]) -> list[slice]:
    """Where runs of these lengths lie when they are put end to end."""
    return [slice(end - n, end) for n, end in zip(lengths, accumulate(lengths), strict=True)]


def _on_threads(model: Transformer, batch: Batch, threads: int) -> Iterator[np.ndarray]:
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        logits, *routes = traced(model, batch, REFERENCE)
        return (result.numpy() for result in (logits.float(), *routes))
    finally:
        torch.set_num_threads(before)
