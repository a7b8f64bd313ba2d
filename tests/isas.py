"""Every instruction set, in a form that this processor can run.

Where it lacks one, the tile keeps its shape and only the dot instructions become portable IR.
"""

import functools

from moekit.backends.cpu import jit
from moekit.backends.cpu.llvm import JitLibrary, compile_module
from moekit.backends.cpu.microkernels import build_microkernel_module
from moekit.backends.cpu.microkernels.isa import INSTRUCTION_SETS, InstructionSet

NATIVE = [form.name for form in jit.supported_isas()]
RUNNABLE = NATIVE + [
    f"{name} emulated" for name in ("avx512-vnni", "avx-vnni") if name not in NATIVE
]


@functools.cache
def tiles_of(name):
    if name in NATIVE:
        return jit.load_microkernels(INSTRUCTION_SETS[name])

    class Emulated(type(INSTRUCTION_SETS[name.split()[0]])):
        dot, pair_dot, half_to_float = (
            InstructionSet.dot,
            InstructionSet.pair_dot,
            InstructionSet.half_to_float,
        )

    return JitLibrary(compile_module(build_microkernel_module(Emulated())))
