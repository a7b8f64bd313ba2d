"""A step that is recorded once and replayed for every batch."""

import threading
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from moekit.ops.batch import Batch, SteeringLimits
from moekit.ops.cpu import libraries
from moekit.ops.cpu.buffers import Deferred, allocate, live_rows
from moekit.ops.cpu.inputs import Inputs
from moekit.ops.cpu.layout import head_bytes
from moekit.ops.cpu.recorder import Recorder
from moekit.ops.cpu.team import Team
from moekit.ops.interface import Ops


def empty_cache(pages: int, layers: int, kv_heads: int, head_size: int) -> Tensor:
    """A page is contiguous across layers, so memory is taken one page at a time."""
    return torch.from_numpy(allocate((pages, layers, kv_heads, head_bytes(head_size)), np.uint8))


class Recording:
    """Runs `step` once to list its kernels. They read the live row count, so nothing is padded."""

    def __init__(
        self,
        step: Callable[[Batch, Ops], tuple[Tensor, ...]],
        cache: Tensor,
        capacity: int,
        threads: int,
        limits: SteeringLimits | None = None,
    ) -> None:
        self._inputs = Inputs(capacity, cache, limits)
        recorder = Recorder(self._inputs, libraries.tiles(libraries.chosen_form()))
        self._results, self._lock = [], threading.Lock()
        for result in step(self._inputs.batch, recorder):
            if not isinstance(result, Deferred):
                raise TypeError("the step's result was computed outside the recording")
            self._results.append(result.rows)

        self._team = Team(recorder.entries, threads, recorder.scratch_floats)
        self._pauses = recorder.pauses

    def __call__(self, batch: Batch) -> Iterator[np.ndarray]:
        """The step's results, which are valid until the next replay."""
        with self._lock:
            self._inputs.load(batch)
            start = 0
            for pause in self._pauses:
                self._team.run(start, pause.start)
                for _ in pause.rounds():
                    self._team.run(pause.start, pause.stop)
                start = pause.stop
            self._team.run(start, self._team.length)
            return map(live_rows, self._results)
