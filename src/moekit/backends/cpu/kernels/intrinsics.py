"""What kernels need beyond Numba: pointer arithmetic, calls by address, and atomics."""

import operator
import platform
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, type_callable

I32, I64 = ir.IntType(32), ir.IntType(64)


def llvm_primitive(result: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(builder, *values)` callable from kernels.

    `result` is its Numba type, or a function of the arguments' types that gives it.
    """

    def define(emit: Callable[..., Any]) -> Any:
        def typer(_: Any, *arguments: Any) -> Any:
            kinds = tuple(types.unliteral(kind) for kind in arguments)
            returned = result if isinstance(result, types.Type) else result(*kinds)

            def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
                value = emit(builder, *cgutils.unpack_tuple(builder, values[0]))
                if returned is types.void:
                    return context.get_dummy_value()
                return builder.bitcast(value, context.get_value_type(returned))

            return returned(types.StarArgTuple.from_types(kinds)), generate

        typer.__name__ = emit.__name__
        return intrinsic(typer)

    return define


def call_intrinsic(b: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return b.call(cgutils.get_or_insert_function(b.module, signature, name), arguments)


@type_callable(operator.getitem)
def _type_offset(_: Any) -> Any:
    def typer(pointer: Any, index: Any) -> Any:
        is_offset = isinstance(pointer, types.CPointer) and isinstance(index, types.SliceType)
        return pointer if is_offset else None

    return typer


@lower_builtin(operator.getitem, types.CPointer, types.SliceType)
def _offset(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """`pointer[n:]`, as for an array."""
    return builder.gep(
        values[0], [context.make_helper(builder, signature.args[1], values[1]).start]
    )


@llvm_primitive(lambda pointer, dtype: types.CPointer(dtype.instance_type))
def cast_ptr(b: ir.IRBuilder, pointer: ir.Value, dtype: ir.Value) -> ir.Value:
    return pointer


@llvm_primitive(types.int64)
def ptr_to_int(b: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
    return b.ptrtoint(pointer, I64)


@llvm_primitive(types.boolean)
def not_null(b: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
    return cgutils.is_not_null(b, pointer)


def _call(b: ir.IRBuilder, result: ir.Type, address: ir.Value, *arguments: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return b.call(b.inttoptr(address, signature.as_pointer()), arguments)


@llvm_primitive(types.void)
def call_void(b: ir.IRBuilder, address: ir.Value, *arguments: ir.Value) -> None:
    _call(b, ir.VoidType(), address, *arguments)


@llvm_primitive(types.int64)
def call_int(b: ir.IRBuilder, address: ir.Value, *arguments: ir.Value) -> ir.Value:
    """Call a function that returns an integer."""
    return _call(b, I64, address, *arguments)


@llvm_primitive(types.void)
def prefetch(b: ir.IRBuilder, pointer: ir.Value) -> None:
    address = b.bitcast(pointer, cgutils.voidptr_t)
    call_intrinsic(b, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(3), I32(1))


@llvm_primitive(types.int64)
def atomic_load(b: ir.IRBuilder, cell: ir.Value) -> ir.Value:
    return b.load_atomic(cell, "acquire", 8)


@llvm_primitive(types.void)
def atomic_store(b: ir.IRBuilder, cell: ir.Value, value: ir.Value) -> None:
    b.store_atomic(value, cell, "release", 8)


@llvm_primitive(types.int64)
def atomic_add(b: ir.IRBuilder, cell: ir.Value, amount: ir.Value) -> ir.Value:
    """Add, and return the value from before."""
    return b.atomic_rmw("add", cell, amount, "acq_rel")


@llvm_primitive(types.void)
def cpu_relax(b: ir.IRBuilder) -> None:
    """Tell the core that this is a spin loop."""
    hint = {"x86_64": "pause", "aarch64": "isb", "arm64": "isb"}.get(platform.machine(), "")
    b.asm(ir.FunctionType(ir.VoidType(), []), hint, "", [], True)
