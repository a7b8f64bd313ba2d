"""The microkernel for dynamic quantisation of activations to blocks of int8.

AVX2 adds products of bytes in 16 bits. A block's scale is therefore the smallest that keeps
its values within 127 and, against 8-bit weights, also rules out overflow:

- neighbours sum to at most 128, since `255 * 128` is the most that a pair may reach;
- the magnitudes that meet in one lane during a run sum to at most 255 (`128 * 255 < 2**15`).

Every instruction set quantises this way, so that all give the same logits.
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
from moekit.backends.cpu.microkernels.isa import INT16_ACCUM_STEPS, InstructionSet, sum_over_runs
from moekit.quant import BLOCK_SIZE


def emit_quantize(module: ir.Module, isa: InstructionSet, bits: int) -> None:
    """Emit `quantize_for_<bits>bit(source, target, num_blocks)`, for weights of so many bits."""
    builder = IrEmitter(module, f"quantize_for_{bits}bit", POINTER, POINTER, I64)
    source, target, num_blocks = builder.arguments
    floats = Vector(F32, BLOCK_SIZE)
    words = Vector(I32, BLOCK_SIZE)
    with builder.loop(num_blocks) as block:
        values = builder.read(floats, builder.at(source, block, 4 * BLOCK_SIZE))
        out = builder.at(target, block, ACT_BLOCK_BYTES)
        absmax = _emit_effective_absmax(builder, values, bits)
        scale = builder.fadd(builder.fmul(absmax, F32(1 / 127)), F32(2.0**-100))
        inv_scale = builder.splat(builder.fdiv(F32(1), scale), BLOCK_SIZE)
        scaled = builder.fmul(values, inv_scale)
        shifted = builder.fadd(scaled, splat_constant(floats, ROUNDING_MAGIC))
        codes = builder.trunc(builder.bitcast(shifted, words), Vector(I8, BLOCK_SIZE))
        builder.write(codes, out)
        builder.write(scale, out, SCALE_OFFSET)
        for run, term in enumerate(isa.zero_point_terms(builder, codes, bits)):
            builder.write(term, out, ZERO_POINT_OFFSET + 4 * run)
        if bits == 4:
            total = builder.reduce("add", builder.sext(codes, words))
            builder.write(builder.fmul(builder.sitofp(total, F32), scale), out, SUM_OFFSET)
    builder.ret_void()


def _emit_effective_absmax(builder: IrEmitter, values: ir.Value, bits: int) -> ir.Value:
    """Return the magnitude that maps to 127. Candidates compare as integers, so that NaN wins."""
    num_pairs = BLOCK_SIZE // 2
    words = Vector(I32, num_pairs)

    def magnitude(vector: ir.Value) -> ir.Value:
        return builder.intrinsic(f"llvm.fabs.v{num_pairs}f32", vector.type, vector)

    left, right = (builder.shuffle_lanes(values, range(first, BLOCK_SIZE, 2)) for first in (0, 1))
    candidates = [magnitude(left), magnitude(right)]
    if bits == 8:
        lane = sum_over_runs(builder, builder.fadd(*candidates), INT16_ACCUM_STEPS)
        # Rounding adds up to a half to each of the lane's 2 * INT16_ACCUM_STEPS magnitudes.
        ratio = splat_constant(lane.type, 127 / (255 - INT16_ACCUM_STEPS))
        candidates.append(builder.fmul(lane, ratio))
        candidates.append(magnitude(builder.fadd(left, right)))
    largest, *others = (builder.bitcast(each, words) for each in candidates)
    for other in others:
        largest = builder.intrinsic(f"llvm.umax.v{num_pairs}i32", words, largest, other)
    return builder.bitcast(builder.reduce("umax", largest), F32)
