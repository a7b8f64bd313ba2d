"""The activation buffers of a CPU graph, and the packing of kernels' arguments into C structs."""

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
"""This stands for a null pointer among a kernel's arguments."""
NULL_ROWS = RowBuffer(values=NULL_PTR, num_rows=NULL_PTR, width=0, stride=0)


def aligned_zeros(shape: int | tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Return zeros that start on a cache line, and take memory only as they are written."""
    num_bytes = math.prod(np.atleast_1d(shape).tolist()) * np.dtype(dtype).itemsize
    raw = np.zeros(num_bytes + CACHE_LINE, np.uint8)
    start = -raw.ctypes.data % CACHE_LINE
    return raw[start : start + num_bytes].view(dtype).reshape(shape)


class SymbolicTensor(torch.Tensor):
    """An operation's result during graph capture. Its values exist only in a replay, in `rows`."""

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
            f"torch's {func.__name__} was called during graph capture, and would not be "
            "replayed. Use one of the operations, or wrap it in ops.host_callback."
        )


class BufferPool:
    """Allocates a graph's buffers. Nodes run in order, so a dead tensor's buffer is reused."""

    def __init__(self, max_num_tokens: int) -> None:
        self.max_num_tokens = max_num_tokens
        self._free: defaultdict[tuple[int, DTypeLike], list[np.ndarray]] = defaultdict(list)
        self._workspaces: dict[tuple[str, Any], np.ndarray] = {}

    def new_tensor(
        self, num_rows: np.ndarray, width: int, dtype: DTypeLike = np.float32
    ) -> SymbolicTensor:
        """Return a tensor whose number of rows is read from `num_rows[0]` in each replay."""
        stride = row_stride(width) if dtype is np.float32 else width
        free = self._free[stride, dtype]
        values = free.pop() if free else aligned_zeros((self.max_num_tokens, stride), dtype)
        rows = RowBuffer(values=values, num_rows=num_rows, width=width, stride=stride)
        tensor = SymbolicTensor.from_rows(rows, (self.max_num_tokens, width))
        weakref.finalize(tensor, free.append, values)
        return tensor

    def workspace(self, name: str, shape: int | tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        """Return memory that an operation needs only while it runs, and that all layers share."""
        if (name, shape) not in self._workspaces:
            self._workspaces[name, shape] = aligned_zeros(shape, dtype)
        return self._workspaces[name, shape]


def view_live_rows(rows: RowBuffer) -> np.ndarray:
    """Return a view of the current step's rows in a buffer, without their padding."""
    return rows.values[: rows.num_rows[0], : rows.width]


def row_stride(width: int) -> int:
    """Pad a row to an odd number of cache lines, so that a column spreads over the cache's sets."""
    return pad_to_panel(width) + CACHE_LINE // 4


def pack_struct(args: tuple[Any, ...]) -> np.ndarray:
    """Flatten an argument record to eight bytes a field. The caller must keep its arrays alive."""
    return np.frombuffer(b"".join(_pack_fields(args)), np.int64)


def _pack_fields(args: tuple[Any, ...]) -> Iterator[bytes]:
    for value, field_type in zip(args, _get_field_types(type(args)), strict=True):
        if isinstance(field_type, np.dtype):
            if value is not NULL_PTR and value.dtype != field_type:
                raise TypeError(f"{type(args).__name__} needs {field_type}, not {value.dtype}")
            yield struct.pack("P", 0 if value is NULL_PTR else value.ctypes.data)
        elif field_type in (int, float):
            yield struct.pack("q" if field_type is int else "d", value)
        else:
            yield from _pack_fields(value)


@functools.cache
def _get_field_types(args_type: type) -> list[Any]:
    """Return each field's type, or for a pointer, the dtype that it points to."""
    hints = get_type_hints(args_type, include_extras=True).values()
    return [np.dtype(get_args(hint)[1]) if get_args(hint) else hint for hint in hints]
