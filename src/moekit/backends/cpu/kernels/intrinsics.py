"""The Numba intrinsics for pointer arithmetic, calls through function pointers, and atomics."""

import operator
import platform
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, type_callable

from moekit.backends.cpu.microkernels.emitter import I64, PREFETCH_FLAGS


def llvm_primitive(result: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(builder, *values)` callable from kernels.

    `result` is its Numba type, or a function of the arguments' types that gives it.
    """

    def define(emit: Callable[..., Any]) -> Any:
        def typer(_: Any, *arguments: Any) -> Any:
            arg_types = tuple(types.unliteral(arg_type) for arg_type in arguments)
            return_type = result if isinstance(result, types.Type) else result(*arg_types)

            def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
                value = emit(builder, *cgutils.unpack_tuple(builder, values[0]))
                if return_type is types.void:
                    return context.get_dummy_value()
                return builder.bitcast(value, context.get_value_type(return_type))

            return return_type(types.StarArgTuple.from_types(arg_types)), generate

        typer.__name__ = emit.__name__
        return intrinsic(typer)

    return define


def call_intrinsic(
    builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value
) -> ir.Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


@type_callable(operator.getitem)
def _type_offset(_: Any) -> Any:
    def typer(pointer: Any, index: Any) -> Any:
        is_offset = isinstance(pointer, types.CPointer) and isinstance(index, types.SliceType)
        return pointer if is_offset else None

    return typer


@lower_builtin(operator.getitem, types.CPointer, types.SliceType)
def _offset(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """Make `pointer[n:]` advance a pointer by `n` elements, as it would slice an array."""
    pointer, index = values
    start = context.make_helper(builder, signature.args[1], index).start
    return builder.gep(pointer, [start])


@llvm_primitive(lambda pointer, dtype: types.CPointer(dtype.instance_type))
def cast_ptr(builder: ir.IRBuilder, pointer: ir.Value, dtype: ir.Value) -> ir.Value:
    return pointer


@llvm_primitive(types.int64)
def ptr_to_int(builder: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
    return builder.ptrtoint(pointer, I64)


@llvm_primitive(types.boolean)
def not_null(builder: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
    return cgutils.is_not_null(builder, pointer)


def _call(
    builder: ir.IRBuilder, result: ir.Type, address: ir.Value, *arguments: ir.Value
) -> ir.Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(builder.inttoptr(address, signature.as_pointer()), arguments)


@llvm_primitive(types.void)
def call_void(builder: ir.IRBuilder, address: ir.Value, *arguments: ir.Value) -> None:
    _call(builder, ir.VoidType(), address, *arguments)


@llvm_primitive(types.int64)
def call_int(builder: ir.IRBuilder, address: ir.Value, *arguments: ir.Value) -> ir.Value:
    """Call the function at `address`, which returns an integer."""
    return _call(builder, I64, address, *arguments)


@llvm_primitive(types.void)
def prefetch(builder: ir.IRBuilder, pointer: ir.Value) -> None:
    address = builder.bitcast(pointer, cgutils.voidptr_t)
    call_intrinsic(builder, "llvm.prefetch.p0", ir.VoidType(), address, *PREFETCH_FLAGS)


@llvm_primitive(types.int64)
def atomic_load(builder: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
    return builder.load_atomic(pointer, "acquire", 8)


@llvm_primitive(types.void)
def atomic_store(builder: ir.IRBuilder, pointer: ir.Value, value: ir.Value) -> None:
    builder.store_atomic(value, pointer, "release", 8)


@llvm_primitive(types.int64)
def atomic_add(builder: ir.IRBuilder, pointer: ir.Value, amount: ir.Value) -> ir.Value:
    """Add atomically, and return the previous value."""
    return builder.atomic_rmw("add", pointer, amount, "acq_rel")


@llvm_primitive(types.void)
def cpu_relax(builder: ir.IRBuilder) -> None:
    """Tell the core that this is a spin loop."""
    hint = {"x86_64": "pause", "aarch64": "isb", "arm64": "isb"}.get(platform.machine(), "")
    builder.asm(ir.FunctionType(ir.VoidType(), []), hint, "", [], True)
