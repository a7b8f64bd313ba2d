"""A step that is recorded once and replayed for every batch."""

import threading
from collections.abc import Callable, Iterator

import numpy as np
from torch import Tensor

from moekit.backends.cpu import jit
from moekit.backends.cpu.buffers import SymbolicTensor, view_live_rows
from moekit.backends.cpu.inputs import GraphInputs
from moekit.backends.cpu.ops import CpuOps
from moekit.backends.cpu.threadpool import ThreadPool
from moekit.ops.batch import Batch, RoutingLimits
from moekit.ops.interface import Ops
from moekit.ops.kv_cache import KVCache


class CpuGraph:
    """Runs `step` once to list its kernels. They read the live row count, so nothing is padded."""

    def __init__(
        self,
        step: Callable[[Batch, Ops], tuple[Tensor, ...]],
        cache: KVCache,
        capacity: int,
        threads: int,
        limits: RoutingLimits | None = None,
    ) -> None:
        self._inputs = GraphInputs(capacity, cache, limits)
        recorder = CpuOps(self._inputs, jit.load_microkernels(jit.select_isa()))
        self._results, self._lock = [], threading.Lock()
        for result in step(self._inputs.batch, recorder):
            if not isinstance(result, SymbolicTensor):
                raise TypeError("the step's result was computed outside the recording")
            self._results.append(result.rows)

        self._team = ThreadPool(recorder.nodes, threads, recorder.scratch_floats)
        self._pauses = recorder.graph_breaks

    def __call__(self, batch: Batch) -> Iterator[np.ndarray]:
        """The step's results, which are valid until the next replay."""
        with self._lock:
            self._inputs.load_batch(batch)
            start = 0
            for pause in self._pauses:
                self._team.run(start, pause.start)
                for _ in pause.callback():
                    self._team.run(pause.start, pause.stop)
                start = pause.stop
            self._team.run(start, self._team.num_nodes)
            return map(view_live_rows, self._results)
