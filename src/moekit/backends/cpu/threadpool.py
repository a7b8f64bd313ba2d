"""The thread pool that replays a graph without the GIL. `kernels/replay.py` is its scheduler."""

import ctypes
import os
import threading
import weakref
from collections.abc import Sequence
from functools import partial
from queue import SimpleQueue
from typing import Any

import numpy as np

from moekit.backends.cpu import jit
from moekit.backends.cpu.buffers import aligned_zeros, pack_struct
from moekit.backends.cpu.kernel_args import ReplayState
from moekit.backends.cpu.layout import SYNC_STATE_SIZE, pad_to_panel

SCHED_YIELD = ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value or 0
INT = ctypes.c_int64


class CompiledGraph:
    """A graph's nodes as the C structs that compiled code reads. It keeps their arrays alive."""

    def __init__(
        self, nodes: Sequence[tuple[Any, ...]], num_threads: int, scratch_floats: int
    ) -> None:
        kernels = jit.load_kernels()
        self._nodes = nodes
        self._node_structs = [pack_struct(node) for node in nodes]
        names = [type(node).__name__ for node in nodes]
        addresses = [
            (kernels[f"{name}_plan"], kernels[f"{name}_work"], struct.ctypes.data)
            for name, struct in zip(names, self._node_structs, strict=True)
        ]
        stride = pad_to_panel(len(nodes))
        self._state = ReplayState(
            nodes=np.array(addresses, np.int64),
            num_threads=num_threads,
            sync_state=aligned_zeros(SYNC_STATE_SIZE, np.int64),
            num_tasks=aligned_zeros(stride, np.int64),
            num_finished=aligned_zeros(stride, np.int64),
            num_claimed=aligned_zeros((num_threads, stride), np.int64),
            claimed_stride=stride,
            scratch=aligned_zeros((num_threads, scratch_floats), np.float32),
            scratch_stride=scratch_floats,
            sched_yield=SCHED_YIELD,
        )
        self._state_struct = pack_struct(self._state)
        self.address = self._state_struct.ctypes.data
        self.run_main = ctypes.CFUNCTYPE(INT, INT, INT, INT)(kernels["ReplayState_main"])
        self.run_worker = ctypes.CFUNCTYPE(INT, INT, INT)(kernels["ReplayState_worker"])


class ThreadPool:
    """Runs nodes on the calling thread and on workers, which spin briefly and then sleep."""

    def __init__(
        self, nodes: Sequence[tuple[Any, ...]], num_threads: int, scratch_floats: int
    ) -> None:
        self.num_nodes = len(nodes)
        self._num_threads = num_threads
        self._build_graph = partial(CompiledGraph, nodes, num_threads, scratch_floats)
        self._start()

    def _start(self) -> None:
        self._pid = os.getpid()
        self._graph = self._build_graph()
        self._workers = [PoolWorker(self._graph, index) for index in range(1, self._num_threads)]
        for worker in self._workers:
            worker.start()
            weakref.finalize(self, worker.shutdown).atexit = False

    def run(self, start: int, stop: int) -> None:
        """Run the nodes from `start` up to `stop`, and return when they are all done."""
        if self._pid != os.getpid():  # A fork loses the workers, and may copy their state mid-step.
            self._start()
        for worker in self._workers:
            if worker.wakeup.empty():  # A worker that is about to sleep then looks once more.
                worker.wakeup.put(True)
        self._graph.run_main(self._graph.address, start, stop)


class PoolWorker(threading.Thread):
    """A thread that helps with replays each time it is woken, until it has been idle a while."""

    def __init__(self, graph: CompiledGraph, index: int) -> None:
        super().__init__(name=f"moekit-worker-{index}", daemon=True)
        self.wakeup: SimpleQueue[bool] = SimpleQueue()
        self._graph = graph
        self._index = index

    def run(self) -> None:
        while self.wakeup.get():
            self._graph.run_worker(self._graph.address, self._index)

    def shutdown(self) -> None:
        """Stop and join the thread, so that it cannot free tensors while the interpreter exits."""
        self.wakeup.put(False)
        if self is not threading.current_thread():
            self.join()
