"""Register tiles: the innermost loops, emitted as LLVM IR for one instruction set."""

from llvmlite import binding, ir

from moekit.ops.cpu.tiles.activations import emit_quantise
from moekit.ops.cpu.tiles.instruction_sets import InstructionSet
from moekit.ops.cpu.tiles.products import emit_multiply, emit_pairs
from moekit.weights import BITS


def tile_module(form: InstructionSet) -> binding.ModuleRef:
    module = ir.Module()
    for bits in (4, 8):
        emit_quantise(module, form, bits)
    for kind in BITS:
        emit_multiply(module, form, kind)
    emit_pairs(module, form)
    return binding.parse_assembly(str(module))
