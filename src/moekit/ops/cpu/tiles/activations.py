"""Rounding activations to blocks of int8, on the fly.

AVX2 adds products of bytes in 16 bits. A block's scale is therefore the smallest that keeps
its values within 127 and, against 8-bit weights, also rules out overflow:

- neighbours sum to at most 128, since `255 * 128` is the most that a pair may reach;
- the magnitudes that meet in one lane during a run sum to at most 255 (`128 * 255 < 2**15`).

Every instruction set rounds this way, so that all give the same logits.
"""

from llvmlite import ir

from moekit.ops.cpu.layout import ACTIVATION_BYTES, ROUNDER, SCALE_OFFSET, START_OFFSET, SUM_OFFSET
from moekit.ops.cpu.tiles.emit import F32, I8, I32, I64, POINTER, Emitter, Vector, constant
from moekit.ops.cpu.tiles.instruction_sets import RUN, InstructionSet
from moekit.weights import BLOCK


def emit_quantise(module: ir.Module, form: InstructionSet, bits: int) -> None:
    """`quantise(floats, target, blocks)`"""
    e = Emitter(module, f"quantise{bits}", POINTER, POINTER, I64)
    source, target, blocks = e.arguments
    floats, words = Vector(F32, BLOCK), Vector(I32, BLOCK)
    with e.loop(blocks) as block:
        values = e.read(floats, e.at(source, block, 4 * BLOCK))
        out = e.at(target, block, ACTIVATION_BYTES)
        scale = e.fadd(e.fmul(_reach(e, values, bits), F32(1 / 127)), F32(2.0**-100))
        inverse = e.splat(e.fdiv(F32(1), scale), BLOCK)
        shifted = e.fadd(e.fmul(values, inverse), constant(floats, ROUNDER))
        rounded = e.trunc(e.bitcast(shifted, words), Vector(I8, BLOCK))
        e.write(rounded, out)
        e.write(scale, out, SCALE_OFFSET)
        for run, start in enumerate(form.starts(e, rounded, bits)):
            e.write(start, out, START_OFFSET + 4 * run)
        if bits == 4:
            total = e.reduce("add", e.sext(rounded, words))
            e.write(e.fmul(e.sitofp(total, F32), scale), out, SUM_OFFSET)
    e.ret_void()


def _reach(e: Emitter, values: ir.Value, bits: int) -> ir.Value:
    """The magnitude that becomes 127. It is compared as an integer, so that a NaN wins."""
    pairs, words = BLOCK // 2, Vector(I32, BLOCK // 2)

    def magnitude(vector: ir.Value) -> ir.Value:
        return e.intrinsic(f"llvm.fabs.v{pairs}f32", vector.type, vector)

    left, right = (e.pick(values, range(first, BLOCK, 2)) for first in (0, 1))
    bounds = [magnitude(left), magnitude(right)]
    if bits == 8:
        lane = e.sum_lanes(e.fadd(*bounds), *(2, 4, 8)[: RUN.bit_length() - 1])
        # Rounding adds up to a half to each of the lane's 2 * RUN magnitudes.
        bounds.append(e.fmul(lane, constant(lane.type, 127 / (255 - RUN))))
        bounds.append(magnitude(e.fadd(left, right)))
    reach, *others = (e.bitcast(bound, words) for bound in bounds)
    for other in others:
        reach = e.intrinsic(f"llvm.umax.v{pairs}i32", words, reach, other)
    return e.bitcast(e.reduce("umax", reach), F32)
