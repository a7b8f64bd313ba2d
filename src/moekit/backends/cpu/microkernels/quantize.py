"""Rounding activations to blocks of int8, on the fly.

AVX2 adds products of bytes in 16 bits. A block's scale is therefore the smallest that keeps
its values within 127 and, against 8-bit weights, also rules out overflow:

- neighbours sum to at most 128, since `255 * 128` is the most that a pair may reach;
- the magnitudes that meet in one lane during a run sum to at most 255 (`128 * 255 < 2**15`).

Every instruction set rounds this way, so that all give the same logits.
"""

from llvmlite import ir

from moekit.backends.cpu.layout import (
    ACT_BLOCK_BYTES,
    ROUNDING_MAGIC,
    SCALE_OFFSET,
    SUM_OFFSET,
    ZERO_POINT_OFFSET,
)
from moekit.backends.cpu.microkernels.emitter import (
    F32,
    I8,
    I32,
    I64,
    POINTER,
    IrEmitter,
    Vector,
    splat_constant,
)
from moekit.backends.cpu.microkernels.isa import INT16_ACCUM_STEPS, InstructionSet
from moekit.quant import BLOCK_SIZE


def emit_quantize(module: ir.Module, form: InstructionSet, bits: int) -> None:
    """`quantise(floats, target, blocks)`"""
    e = IrEmitter(module, f"quantise{bits}", POINTER, POINTER, I64)
    source, target, blocks = e.arguments
    floats, words = Vector(F32, BLOCK_SIZE), Vector(I32, BLOCK_SIZE)
    with e.loop(blocks) as block:
        values = e.read(floats, e.at(source, block, 4 * BLOCK_SIZE))
        out = e.at(target, block, ACT_BLOCK_BYTES)
        scale = e.fadd(e.fmul(_reach(e, values, bits), F32(1 / 127)), F32(2.0**-100))
        inverse = e.splat(e.fdiv(F32(1), scale), BLOCK_SIZE)
        shifted = e.fadd(e.fmul(values, inverse), splat_constant(floats, ROUNDING_MAGIC))
        rounded = e.trunc(e.bitcast(shifted, words), Vector(I8, BLOCK_SIZE))
        e.write(rounded, out)
        e.write(scale, out, SCALE_OFFSET)
        for run, start in enumerate(form.zero_point_terms(e, rounded, bits)):
            e.write(start, out, ZERO_POINT_OFFSET + 4 * run)
        if bits == 4:
            total = e.reduce("add", e.sext(rounded, words))
            e.write(e.fmul(e.sitofp(total, F32), scale), out, SUM_OFFSET)
    e.ret_void()


def _reach(e: IrEmitter, values: ir.Value, bits: int) -> ir.Value:
    """The magnitude that becomes 127. It is compared as an integer, so that a NaN wins."""
    pairs, words = BLOCK_SIZE // 2, Vector(I32, BLOCK_SIZE // 2)

    def magnitude(vector: ir.Value) -> ir.Value:
        return e.intrinsic(f"llvm.fabs.v{pairs}f32", vector.type, vector)

    left, right = (e.shuffle_lanes(values, range(first, BLOCK_SIZE, 2)) for first in (0, 1))
    bounds = [magnitude(left), magnitude(right)]
    if bits == 8:
        lane = e.sum_lanes(e.fadd(*bounds), *(2, 4, 8)[: INT16_ACCUM_STEPS.bit_length() - 1])
        # Rounding adds up to a half to each of the lane's 2 * RUN magnitudes.
        bounds.append(e.fmul(lane, splat_constant(lane.type, 127 / (255 - INT16_ACCUM_STEPS))))
        bounds.append(magnitude(e.fadd(left, right)))
    reach, *others = (e.bitcast(bound, words) for bound in bounds)
    for other in others:
        reach = e.intrinsic(f"llvm.umax.v{pairs}i32", words, reach, other)
    return e.bitcast(e.reduce("umax", reach), F32)
