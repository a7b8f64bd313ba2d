"""A stand-in for a GPU: Triton's interpreter, patched to support bf16, fp8 and inline PTX."""

import contextlib
import re
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from moekit.backends.cuda.device import Gpu

NARROW_FLOATS = {
    tl.bfloat16: (torch.bfloat16, np.uint16),
    tl.float8e4nv: (torch.float8_e4m3fn, np.uint8),
}
"""For each narrow float type, torch's type and the integer type that holds its bits."""


class InterpretedGpu(Gpu):
    """A `Gpu` whose tensors are on the CPU."""

    def get_free_memory(self):
        return 4 * 2**30

    def device_guard(self):
        return contextlib.nullcontext()

    def upload(self, values):
        return values.clone()

    def download(self, values):
        copy = values.clone()
        return lambda: copy

    def torch_compile(self, function):
        return function

    def capture_graph(self, step):
        """As with a CUDA graph, every replay has the same arguments and output buffers."""
        results = step()
        return lambda: tuple(old.copy_(new) for old, new in zip(results, step(), strict=True))


def make_gpu(capability):
    return InterpretedGpu(torch.device("cpu"), "a stand-in", capability, num_sms=2)


def _to_float32(handle):
    """The interpreter holds narrow floats as their bits, and would multiply those."""
    if handle.dtype.scalar not in NARROW_FLOATS:
        return handle
    dtype, bits = NARROW_FLOATS[handle.dtype.scalar]
    values = torch.from_numpy(np.array(handle.data).view(bits)).view(dtype)
    return TensorHandle(values.float().numpy(), tl.float32)


def _cast(self, source, target, rounding=None):
    values = _to_float32(source).data
    if target.scalar not in NARROW_FLOATS:
        return TensorHandle(values.astype(interpreter._get_np_dtype(target)), target.scalar)
    dtype, bits = NARROW_FLOATS[target.scalar]
    rounded = torch.from_numpy(np.array(values, np.float32)).to(dtype)
    return TensorHandle(rounded.view(getattr(torch, bits.__name__)).numpy(), target.scalar)


def _dot(self, a, b, acc, *_):
    assert a.dtype.scalar == b.dtype.scalar
    result = _to_float32(a).data @ _to_float32(b).data + acc.data
    return TensorHandle(result, acc.dtype.scalar)


def _binary_op(self, a, b, operation, original=InterpreterBuilder.binary_op):
    result = original(self, _to_float32(a), _to_float32(b), operation)
    return _cast(self, result, a.dtype) if a.dtype.scalar in NARROW_FLOATS else result


def _lop3(a, b, c, table):
    """Each bit of the result is the table's entry for that bit of a, b and c."""
    rows = [i for i in range(8) if table >> i & 1]
    return sum((a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c) for i in rows)


def _fma_bf16x2(*words):
    a, b, c = (
        torch.from_numpy(np.array(x)[..., None].view(np.int16)).view(torch.bfloat16).double()
        for x in words
    )
    return (a * b + c).bfloat16().view(torch.int32).numpy().view(np.uint32)[..., 0]


def _dp4a(a, b, c):
    a, b = (x[..., None].view(np.int8).astype(np.int32) for x in (a, b))
    return (a * b).sum(-1, dtype=np.int32).view(np.uint32) + c


PTX = {"mov.b32": np.copy, "lop3.b32": _lop3, "fma.rn.bf16x2": _fma_bf16x2, "dp4a.s32.s32": _dp4a}


def _inline_asm(self, text, constraints, operands, *_):
    """Interpret the kernels' own PTX text, one instruction at a time."""
    words = (np.ascontiguousarray(operand.data).view(np.uint32) for operand in operands)
    registers = {f"${index}": values for index, values in enumerate(words, 1)}
    for name, target, sources in re.findall(r"(\w+\.[\w.]+) ([$\w]+), ([^;]+);", text):
        values = [
            registers[s] if s in registers else np.uint32(int(s, 0)) for s in sources.split(", ")
        ]
        registers[target] = PTX[name](*values)
    result = TensorHandle(registers["$0"].view(operands[0].data.dtype), operands[0].dtype)
    return SimpleNamespace(get_result=lambda _: result)


def _new_constexpr(cls, value=None):
    """The interpreter's loops count in Python, so a constant may be added to a tensor."""
    return value if isinstance(value, tl.tensor) else object.__new__(cls)


def patch_interpreter():
    InterpreterBuilder.cast_impl = InterpreterBuilder.create_fp_to_fp = _cast
    InterpreterBuilder.create_dot = _dot
    InterpreterBuilder.binary_op = _binary_op
    InterpreterBuilder.create_inline_asm = _inline_asm
    tl.constexpr.__new__ = _new_constexpr
    # The language is patched for a whole launch. Doing it again in each call is most of the time.
    interpreter.InterpretedFunction.__call__ = lambda self, *a, **k: self.rewrite()(*a, **k)
    launch_patch = interpreter._patch_lang
    modules = SimpleNamespace(__globals__={"tl": tl, "core": tl.core})
    interpreter._patch_lang = lambda _: launch_patch(modules)
