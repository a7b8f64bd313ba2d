"""Replaying recorded kernels on persistent threads, without the GIL."""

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
    """A list of kernels in the form that compiled code reads. It keeps their memory alive."""

    def __init__(self, entries: Sequence[tuple[Any, ...]], threads: int, scratch: int) -> None:
        kernels, stride = jit.load_kernels(), pad_to_panel(len(entries))
        self._entries, self._structs = entries, [pack_struct(entry) for entry in entries]
        names = [type(entry).__name__ for entry in entries]
        table = [
            (kernels[f"{name}_plan"], kernels[f"{name}_work"], struct.ctypes.data)
            for name, struct in zip(names, self._structs, strict=True)
        ]
        self._replay = ReplayState(
            entries=np.array(table, np.int64),
            threads=threads,
            board=aligned_zeros(SYNC_STATE_SIZE, np.int64),
            tasks=aligned_zeros(stride, np.int64),
            finished=aligned_zeros(stride, np.int64),
            claimed=aligned_zeros((threads, stride), np.int64),
            stride=stride,
            scratch=aligned_zeros((threads, scratch), np.float32),
            scratch_stride=scratch,
            give_way=SCHED_YIELD,
        )
        self._struct = pack_struct(self._replay)
        self.address = self._struct.ctypes.data
        self.run_main = ctypes.CFUNCTYPE(INT, INT, INT, INT)(kernels["ReplayState_lead"])
        self.run_worker = ctypes.CFUNCTYPE(INT, INT, INT)(kernels["ReplayState_help"])


class ThreadPool:
    """The calling thread leads. Helpers spin briefly between steps, and otherwise sleep."""

    def __init__(self, entries: Sequence[tuple[Any, ...]], threads: int, scratch: int) -> None:
        self.num_nodes, self._threads = len(entries), threads
        self._new_program = partial(CompiledGraph, entries, threads, scratch)
        self._start()

    def _start(self) -> None:
        self._process, self._program = os.getpid(), self._new_program()
        self._helpers = [PoolWorker(self._program, index) for index in range(1, self._threads)]
        for helper in self._helpers:
            helper.start()
            weakref.finalize(self, helper.shutdown).atexit = False

    def run(self, start: int, stop: int) -> None:
        if self._process != os.getpid():  # a fork leaves the helpers behind, perhaps in mid-visit
            self._start()
        for helper in self._helpers:
            if helper.wakeup.empty():  # one that is about to sleep then looks once more
                helper.wakeup.put(True)
        self._program.run_main(self._program.address, start, stop)


class PoolWorker(threading.Thread):
    def __init__(self, program: CompiledGraph, index: int) -> None:
        super().__init__(name=f"moekit-helper-{index}", daemon=True)
        self.wakeup: SimpleQueue[bool] = SimpleQueue()
        self._program, self._index = program, index

    def run(self) -> None:
        while self.wakeup.get():
            self._program.run_worker(self._program.address, self._index)

    def shutdown(self) -> None:
        """Wait for the thread, which must not be left to free tensors as the interpreter exits."""
        self.wakeup.put(False)
        if self is not threading.current_thread():
            self.join()
