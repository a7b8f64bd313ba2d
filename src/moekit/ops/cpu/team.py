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

from moekit.ops.cpu import libraries
from moekit.ops.cpu.arguments import Replay
from moekit.ops.cpu.buffers import allocate, as_struct
from moekit.ops.cpu.layout import BOARD_SIZE, padded

SCHED_YIELD = ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value or 0
INT = ctypes.c_int64


class Program:
    """A list of kernels in the form that compiled code reads. It keeps their memory alive."""

    def __init__(self, entries: Sequence[tuple[Any, ...]], threads: int, scratch: int) -> None:
        kernels, stride = libraries.kernels(), padded(len(entries))
        self._entries, self._structs = entries, [as_struct(entry) for entry in entries]
        names = [type(entry).__name__ for entry in entries]
        table = [
            (kernels[f"{name}_plan"], kernels[f"{name}_work"], struct.ctypes.data)
            for name, struct in zip(names, self._structs, strict=True)
        ]
        self._replay = Replay(
            entries=np.array(table, np.int64),
            threads=threads,
            board=allocate(BOARD_SIZE, np.int64),
            tasks=allocate(stride, np.int64),
            finished=allocate(stride, np.int64),
            claimed=allocate((threads, stride), np.int64),
            stride=stride,
            scratch=allocate((threads, scratch), np.float32),
            scratch_stride=scratch,
            give_way=SCHED_YIELD,
        )
        self._struct = as_struct(self._replay)
        self.address = self._struct.ctypes.data
        self.lead = ctypes.CFUNCTYPE(INT, INT, INT, INT)(kernels["Replay_lead"])
        self.help_out = ctypes.CFUNCTYPE(INT, INT, INT)(kernels["Replay_help"])


class Team:
    """The calling thread leads. Helpers spin briefly between steps, and otherwise sleep."""

    def __init__(self, entries: Sequence[tuple[Any, ...]], threads: int, scratch: int) -> None:
        self.length, self._threads = len(entries), threads
        self._new_program = partial(Program, entries, threads, scratch)
        self._start()

    def _start(self) -> None:
        self._process, self._program = os.getpid(), self._new_program()
        self._helpers = [Helper(self._program, index) for index in range(1, self._threads)]
        for helper in self._helpers:
            helper.start()
            weakref.finalize(self, helper.dismiss).atexit = False

    def run(self, start: int, stop: int) -> None:
        if self._process != os.getpid():  # a fork leaves the helpers behind, perhaps in mid-visit
            self._start()
        for helper in self._helpers:
            if helper.bell.empty():  # one that is about to sleep then looks once more
                helper.bell.put(True)
        self._program.lead(self._program.address, start, stop)


class Helper(threading.Thread):
    def __init__(self, program: Program, index: int) -> None:
        super().__init__(name=f"moekit-helper-{index}", daemon=True)
        self.bell: SimpleQueue[bool] = SimpleQueue()
        self._program, self._index = program, index

    def run(self) -> None:
        while self.bell.get():
            self._program.help_out(self._program.address, self._index)

    def dismiss(self) -> None:
        """Wait for the thread, which must not be left to free tensors as the interpreter exits."""
        self.bell.put(False)
        if self is not threading.current_thread():
            self.join()
