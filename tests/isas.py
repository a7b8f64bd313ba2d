"""Builds the microkernels of every instruction set that this processor can run or emulate.

An emulated one keeps its tile shape, and only its dot-product instructions become portable IR.
"""

import functools

from moekit.backends.cpu import jit
from moekit.backends.cpu.llvm import JitLibrary, compile_module
from moekit.backends.cpu.microkernels import build_microkernel_module
from moekit.backends.cpu.microkernels.isa import INSTRUCTION_SETS, InstructionSet

NATIVE = [isa.name for isa in jit.supported_isas()]
EMULATED = [f"{name} emulated" for name in ("avx512-vnni", "avx-vnni") if name not in NATIVE]
RUNNABLE = NATIVE + EMULATED


@functools.cache
def get_microkernels(name):
    if name in NATIVE:
        return jit.load_microkernels(INSTRUCTION_SETS[name])

    class Emulated(type(INSTRUCTION_SETS[name.removesuffix(" emulated")])):
        dot = InstructionSet.dot
        pair_dot = InstructionSet.pair_dot
        half_to_float = InstructionSet.half_to_float

    return JitLibrary(compile_module(build_microkernel_module(Emulated())))
