"""The microkernels: the innermost loops, generated as LLVM IR for each instruction set."""

from llvmlite import binding, ir

from moekit.backends.cpu.microkernels.isa import InstructionSet
from moekit.backends.cpu.microkernels.matmul import emit_int16_matmul, emit_matmul
from moekit.backends.cpu.microkernels.quantize import emit_quantize
from moekit.quant.formats import BLOCK_FORMATS


def build_microkernel_module(isa: InstructionSet) -> binding.ModuleRef:
    module = ir.Module()
    for weight_bits in (4, 8):
        emit_quantize(module, isa, weight_bits)
    for quant_type in BLOCK_FORMATS:
        emit_matmul(module, isa, quant_type)
    emit_int16_matmul(module, isa)
    return binding.parse_assembly(str(module))
