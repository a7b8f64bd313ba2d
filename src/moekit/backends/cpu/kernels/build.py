"""A program that compiles the kernels of the modules named to it into an object file, on stdout."""

import sys
from importlib import import_module
from pathlib import Path
from typing import Any, get_args, get_type_hints

import numpy as np
from llvmlite import binding, ir
from numba import cfunc, from_dtype, types
from numba.extending import intrinsic

from moekit.backends.cpu.kernels.registry import ENTRY_POINTS, NUMBA_OPTIONS
from moekit.backends.cpu.llvm import compile_module

INT = types.int64
SLOTS, SCRATCH = types.CPointer(INT), types.CPointer(types.float32)


def numba_type(annotation: Any) -> Any:
    if annotation in (int, float):
        return types.int64 if annotation is int else types.float64
    if get_args(annotation):
        return types.CPointer(from_dtype(np.dtype(get_args(annotation)[1])))
    fields = get_type_hints(annotation, include_extras=True).values()
    return types.BaseTuple.from_types([numba_type(field) for field in fields], annotation)


def exported(role: str, arguments: type, function: Any) -> Any:
    """Wrap a function for C. Its tuple arrives as a struct with eight bytes for each field."""
    kind = numba_type(arguments)

    @intrinsic
    def unpack(_: Any, slots: Any) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
            struct = context.get_value_type(kind)
            return builder.load(builder.bitcast(values[0], struct.as_pointer()))

        return kind(slots), generate

    signature, wrapper = {
        "plan": (INT(SLOTS), lambda a: function(unpack(a))),
        "work": (types.void(SLOTS, INT, SCRATCH), lambda a, b, c: function(unpack(a), b, c)),
        "lead": (INT(SLOTS, INT, INT), lambda a, b, c: function(unpack(a), b, c)),
        "share": (INT(SLOTS), lambda a: function(unpack(a))),
        "help": (INT(SLOTS, INT), lambda a, b: function(unpack(a), b)),
    }[role]
    return cfunc(signature, **NUMBA_OPTIONS)(wrapper)


def build(modules: list[str]) -> bytes:
    for name in modules:
        import_module(name)
    linked = binding.parse_assembly("")
    for symbol, (arguments, function) in ENTRY_POINTS.items():
        if function.__module__ not in modules:
            continue
        wrapped = exported(symbol.split("_")[1], arguments, function)
        module = binding.parse_assembly(wrapped.inspect_llvm())
        module.get_function(wrapped.native_name).name = symbol
        for value in (*module.functions, *module.global_variables):
            if not value.is_declaration and value.name != symbol:
                value.linkage = "internal"
        linked.link_in(module)
    code = compile_module(linked)
    if any(function.name.startswith(("numba_", "Py")) for function in linked.functions):
        raise RuntimeError("a kernel can raise an exception, which nothing would catch")
    return code


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(build(sys.argv[2:]))
