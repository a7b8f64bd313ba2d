"""Every instruction set, in a form that this processor can run.

Where it lacks one, the tile keeps its shape and only the dot instructions become portable IR.
"""

import functools

from moekit.ops.cpu import libraries
from moekit.ops.cpu.compiler import Library, object_code
from moekit.ops.cpu.tiles import tile_module
from moekit.ops.cpu.tiles.instruction_sets import INSTRUCTION_SETS, InstructionSet

NATIVE = [form.name for form in libraries.supported_forms()]
RUNNABLE = NATIVE + [
    f"{name} emulated" for name in ("avx512-vnni", "avx-vnni") if name not in NATIVE
]


@functools.cache
def tiles_of(name):
    if name in NATIVE:
        return libraries.tiles(INSTRUCTION_SETS[name])

    class Emulated(type(INSTRUCTION_SETS[name.split()[0]])):
        dot, pair_dot, scales = InstructionSet.dot, InstructionSet.pair_dot, InstructionSet.scales

    return Library(object_code(tile_module(Emulated())))
