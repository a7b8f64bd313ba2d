"""Running a kernel on torch's own threads, so that two pools never spin against each other."""

import ctypes
import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moekit.ops.cpu import libraries
from moekit.ops.cpu.buffers import ABSENT, as_struct
from moekit.ops.cpu.layout import padded
from moekit.ops.cpu.training.arguments import Shared, Table

TURNS = 8
"""That each thread gets on average, so that a slow one holds nobody up."""

_parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
_parallel.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint


def array(tensor: Tensor) -> np.ndarray:
    """The same memory. After `Tensor.numpy`, FSDP2 could no longer free it."""
    return np.from_dlpack(tensor.detach())


def table(tensor: Tensor | None, width: int = 0) -> Table:
    """The tensor's memory, unless it has gaps, as rows of its last axis or of `width`."""
    if tensor is None:
        return Table(ABSENT, 0, 0)
    if tensor.dtype not in (torch.float32, torch.bfloat16):
        raise TypeError(f"the kernels take float32 or bfloat16, not {tensor.dtype}")
    values = array(tensor.contiguous().view(-1).detach().view(torch.uint8))
    return Table(values, width or tensor.shape[-1], tensor.dtype == torch.bfloat16)


def launch(arguments: tuple[Any, ...], tasks: int, scratch_floats: int = 0) -> None:
    threads, work = torch.get_num_threads(), _address(f"{type(arguments).__name__}_work")
    turn = max(tasks // (TURNS * threads), 1)
    scratch = torch.empty(threads, padded(scratch_floats), dtype=torch.float32)
    shared = Shared(
        work,
        as_struct(arguments),
        tasks,
        turn,
        np.zeros(2, np.int64),
        scratch.numpy(),
        scratch.shape[1],
    )
    struct = as_struct(shared)
    _parallel(_address("Shared_share"), struct.ctypes.data, threads, 0)


@functools.cache
def _address(symbol: str) -> int:
    return libraries.training_kernels()[symbol]
