"""Register tiles: the innermost loops, emitted as LLVM IR for one instruction set."""

from llvmlite import binding, ir

from moekit.backends.cpu.microkernels.isa import InstructionSet
from moekit.backends.cpu.microkernels.matmul import emit_int16_matmul, emit_matmul
from moekit.backends.cpu.microkernels.quantize import emit_quantize
from moekit.quant.formats import BLOCK_FORMATS


def build_microkernel_module(form: InstructionSet) -> binding.ModuleRef:
    module = ir.Module()
    for bits in (4, 8):
        emit_quantize(module, form, bits)
    for kind in BLOCK_FORMATS:
        emit_matmul(module, form, kind)
    emit_int16_matmul(module, form)
    return binding.parse_assembly(str(module))
