"""Graph capture and replay on the CPU, which keep Python out of a step as CUDA graphs do."""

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
    """Runs `forward` once to capture its kernels, and replays them for each batch.

    The kernels read the number of rows at run time, so one graph serves any batch without padding.
    """

    def __init__(
        self,
        forward: Callable[[Batch, Ops], tuple[Tensor, ...]],
        kv_cache: KVCache,
        max_num_tokens: int,
        num_threads: int,
        routing_limits: RoutingLimits | None = None,
    ) -> None:
        self._inputs = GraphInputs(max_num_tokens, kv_cache, routing_limits)
        ops = CpuOps(self._inputs, jit.load_microkernels(jit.select_isa()))
        self._outputs = []
        for output in forward(self._inputs.batch, ops):
            if not isinstance(output, SymbolicTensor):
                raise TypeError("the step's result was computed outside graph capture")
            self._outputs.append(output.rows)

        self._pool = ThreadPool(ops.nodes, num_threads, ops.scratch_floats)
        self._graph_breaks = ops.graph_breaks
        self._lock = threading.Lock()

    def __call__(self, batch: Batch) -> Iterator[np.ndarray]:
        """Replay the graph and return its outputs, which are valid until the next replay."""
        with self._lock:
            self._inputs.load_batch(batch)
            start = 0
            for graph_break in self._graph_breaks:
                self._pool.run(start, graph_break.start)
                for _ in graph_break.callback():
                    self._pool.run(graph_break.start, graph_break.stop)
                start = graph_break.stop
            self._pool.run(start, self._pool.num_nodes)
            return map(view_live_rows, self._outputs)
