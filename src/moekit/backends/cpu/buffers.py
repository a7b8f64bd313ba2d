"""The memory that a recording's kernels work in."""

import functools
import math
import struct
import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, get_args, get_type_hints

import numpy as np
import torch
from numpy.typing import DTypeLike

from moekit.backends.cpu.kernel_args import RowBuffer
from moekit.backends.cpu.layout import CACHE_LINE, pad_to_panel

NULL_PTR = np.empty(0)
"""Stands for a null pointer among a kernel's arguments."""
NULL_ROWS = RowBuffer(NULL_PTR, NULL_PTR, 0, 0)


def aligned_zeros(shape: int | tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Zeros that start on a cache line, and take memory only as they are written."""
    size = math.prod(np.atleast_1d(shape).tolist()) * np.dtype(dtype).itemsize
    raw = np.zeros(size + CACHE_LINE, np.uint8)
    return raw[-raw.ctypes.data % CACHE_LINE :][:size].view(dtype).reshape(shape)


class SymbolicTensor(torch.Tensor):
    """What an operation returns during recording. It has a shape, and values only in a replay."""

    rows: RowBuffer

    @classmethod
    def from_rows(cls, rows: RowBuffer, shape: tuple[int, ...]) -> "SymbolicTensor":
        tensor = torch.empty(shape, device="meta").as_subclass(cls)
        tensor.rows = rows
        return tensor

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if getattr(func, "__self__", None) in (torch.Tensor.shape, torch.Tensor.ndim):
            return super().__torch_function__(func, types, args, kwargs)
        raise RuntimeError(
            f"torch's {func.__name__} was called while a step was recorded, and would not be "
            "replayed. Use one of the operations, or wrap it in ops.on_host."
        )


class BufferPool:
    """Entries run one after another, so a buffer serves again once its tensor has died."""

    def __init__(self, capacity: int) -> None:
        self.max_num_tokens = capacity
        self._free: defaultdict[tuple[int, DTypeLike], list[np.ndarray]] = defaultdict(list)
        self._workspaces: dict[tuple[str, Any], np.ndarray] = {}

    def new_tensor(
        self, live: np.ndarray, width: int, dtype: DTypeLike = np.float32
    ) -> SymbolicTensor:
        stride = row_stride(width) if dtype is np.float32 else width
        free = self._free[stride, dtype]
        values = free.pop() if free else aligned_zeros((self.max_num_tokens, stride), dtype)
        tensor = SymbolicTensor.from_rows(
            RowBuffer(values, live, width, stride), (self.max_num_tokens, width)
        )
        weakref.finalize(tensor, free.append, values)
        return tensor

    def workspace(self, name: str, shape: int | tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        """Memory that one operation needs only while it runs."""
        if (name, shape) not in self._workspaces:
            self._workspaces[name, shape] = aligned_zeros(shape, dtype)
        return self._workspaces[name, shape]


def view_live_rows(rows: RowBuffer) -> np.ndarray:
    """What a replay has left in a buffer, without a copy."""
    return rows.values[: rows.live[0], : rows.width]


def row_stride(width: int) -> int:
    """An odd number of cache lines, so that a column does not crowd into a few cache sets."""
    return pad_to_panel(width) + CACHE_LINE // 4


def pack_struct(arguments: tuple[Any, ...]) -> np.ndarray:
    """A kernel's arguments as it reads them. The caller keeps their arrays alive."""
    return np.frombuffer(b"".join(_fields(arguments)), np.int64)


def _fields(arguments: tuple[Any, ...]) -> Iterator[bytes]:
    for value, kind in zip(arguments, _kinds(type(arguments)), strict=True):
        if isinstance(kind, np.dtype):
            if value is not NULL_PTR and value.dtype != kind:
                raise TypeError(f"{type(arguments).__name__} needs {kind}, not {value.dtype}")
            yield struct.pack("P", 0 if value is NULL_PTR else value.ctypes.data)
        elif kind in (int, float):
            yield struct.pack("q" if kind is int else "d", value)
        else:
            yield from _fields(value)


@functools.cache
def _kinds(arguments: type) -> list[Any]:
    hints = get_type_hints(arguments, include_extras=True).values()
    return [np.dtype(get_args(hint)[1]) if get_args(hint) else hint for hint in hints]
