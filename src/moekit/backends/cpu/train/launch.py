"""Launches kernels on torch's OpenMP threads, so that two pools never spin against each other."""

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

CHUNKS_PER_THREAD = 8
"""Each thread claims about this many chunks of tasks, so that a slow one holds nobody up."""

NULL_MATRIX = DenseMatrix(values=NULL_PTR, width=0, is_bf16=0)

_gomp_parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
_gomp_parallel.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint


def as_numpy(tensor: Tensor) -> np.ndarray:
    """View a tensor through DLPack. After `Tensor.numpy`, FSDP2 could no longer free its memory."""
    return np.from_dlpack(tensor.detach())


def as_matrix(tensor: Tensor | None, width: int = 0) -> DenseMatrix:
    """View a tensor as rows of `width`, or of its last axis. It is copied if not contiguous."""
    if tensor is None:
        return NULL_MATRIX
    if tensor.dtype not in (torch.float32, torch.bfloat16):
        raise TypeError(f"the kernels take float32 or bfloat16, not {tensor.dtype}")
    return DenseMatrix(
        values=as_numpy(tensor.contiguous().view(-1).detach().view(torch.uint8)),
        width=width or tensor.shape[-1],
        is_bf16=tensor.dtype == torch.bfloat16,
    )


def launch(args: tuple[Any, ...], num_tasks: int, scratch_floats: int = 0) -> None:
    """Run the kernel that takes this type of argument record, and wait for all its tasks."""
    num_threads = torch.get_num_threads()
    scratch = torch.empty(num_threads, pad_to_panel(scratch_floats), dtype=torch.float32)
    state = ParallelForState(
        work=_get_address(f"{type(args).__name__}_work"),
        args=pack_struct(args),
        num_tasks=num_tasks,
        chunk_size=max(num_tasks // (CHUNKS_PER_THREAD * num_threads), 1),
        num_claimed=np.zeros(2, np.int64),
        scratch=scratch.numpy(),
        scratch_stride=scratch.shape[1],
    )
    struct = pack_struct(state)
    _gomp_parallel(_get_address("ParallelForState_openmp"), struct.ctypes.data, num_threads, 0)


@functools.cache
def _get_address(symbol: str) -> int:
    return jit.load_training_kernels()[symbol]
