"""Running a kernel on torch's own threads, so that two pools never spin against each other."""

import ctypes
import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moekit.backends.cpu import jit
from moekit.backends.cpu.buffers import NULL_PTR, pack_struct
from moekit.backends.cpu.layout import pad_to_panel
from moekit.backends.cpu.train.kernel_args import DenseMatrix, ParallelForState

TURNS = 8
"""That each thread gets on average, so that a slow one holds nobody up."""

_parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
_parallel.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint


def as_numpy(tensor: Tensor) -> np.ndarray:
    """The same memory. After `Tensor.numpy`, FSDP2 could no longer free it."""
    return np.from_dlpack(tensor.detach())


def as_matrix(tensor: Tensor | None, width: int = 0) -> DenseMatrix:
    """The tensor's memory, unless it has gaps, as rows of its last axis or of `width`."""
    if tensor is None:
        return DenseMatrix(NULL_PTR, 0, 0)
    if tensor.dtype not in (torch.float32, torch.bfloat16):
        raise TypeError(f"the kernels take float32 or bfloat16, not {tensor.dtype}")
    values = as_numpy(tensor.contiguous().view(-1).detach().view(torch.uint8))
    return DenseMatrix(values, width or tensor.shape[-1], tensor.dtype == torch.bfloat16)


def launch(arguments: tuple[Any, ...], tasks: int, scratch_floats: int = 0) -> None:
    threads, work = torch.get_num_threads(), _address(f"{type(arguments).__name__}_work")
    turn = max(tasks // (TURNS * threads), 1)
    scratch = torch.empty(threads, pad_to_panel(scratch_floats), dtype=torch.float32)
    shared = ParallelForState(
        work,
        pack_struct(arguments),
        tasks,
        turn,
        np.zeros(2, np.int64),
        scratch.numpy(),
        scratch.shape[1],
    )
    struct = pack_struct(shared)
    _parallel(_address("ParallelForState_share"), struct.ctypes.data, threads, 0)


@functools.cache
def _address(symbol: str) -> int:
    return jit.load_training_kernels()[symbol]
