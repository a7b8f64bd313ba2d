"""Compiles the kernels of some modules into one object file. `jit.py` runs it as a subprocess.

Usage: python -m moekit.backends.cpu.kernels.build OBJECT_FILE MODULE...
"""

import sys
from importlib import import_module
from pathlib import Path
from typing import Any, get_args, get_type_hints

import numpy as np
from llvmlite import binding, ir
from numba import cfunc, from_dtype, types
from numba.extending import intrinsic

from moekit.backends.cpu.kernels.registry import ENTRY_POINTS, NUMBA_OPTIONS, EntryPoint
from moekit.backends.cpu.llvm import compile_module

INT = types.int64
STRUCT = types.CPointer(INT)
SCRATCH = types.CPointer(types.float32)


def get_numba_type(annotation: Any) -> Any:
    """Return the Numba type of an argument record, or of one of its fields."""
    if annotation in (int, float):
        return types.int64 if annotation is int else types.float64
    if get_args(annotation):
        return types.CPointer(from_dtype(np.dtype(get_args(annotation)[1])))
    fields = get_type_hints(annotation, include_extras=True).values()
    return types.BaseTuple.from_types([get_numba_type(field) for field in fields], annotation)


def compile_c_wrapper(entry: EntryPoint) -> Any:
    """Compile a C function that takes the argument record as `pack_struct` lays it out."""
    record_type = get_numba_type(entry.args_type)
    function = entry.function

    @intrinsic
    def unpack(_: Any, pointer: Any) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
            struct = context.get_value_type(record_type)
            return builder.load(builder.bitcast(values[0], struct.as_pointer()))

        return record_type(pointer), generate

    signature, wrapper = {
        "plan": (INT(STRUCT), lambda args: function(unpack(args))),
        "work": (
            types.void(STRUCT, INT, SCRATCH),
            lambda args, task, scratch: function(unpack(args), task, scratch),
        ),
        "main": (
            INT(STRUCT, INT, INT),
            lambda args, start, stop: function(unpack(args), start, stop),
        ),
        "worker": (INT(STRUCT, INT), lambda args, thread: function(unpack(args), thread)),
        "openmp": (INT(STRUCT), lambda args: function(unpack(args))),
    }[entry.role]
    return cfunc(signature, **NUMBA_OPTIONS)(wrapper)


def build(modules: list[str]) -> bytes:
    """Link the entry points of `modules` into object code that exports nothing else."""
    for name in modules:
        import_module(name)
    linked = binding.parse_assembly("")
    for symbol, entry in ENTRY_POINTS.items():
        if entry.function.__module__ not in modules:
            continue
        wrapper = compile_c_wrapper(entry)
        module = binding.parse_assembly(wrapper.inspect_llvm())
        module.get_function(wrapper.native_name).name = symbol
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
