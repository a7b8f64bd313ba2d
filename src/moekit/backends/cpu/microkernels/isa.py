"""The instruction sets (ISAs), each with its register tile and its integer dot products.

Operands are vectors of 32-bit lanes, one lane for each output column. The sums are exact, so
every instruction set gives the same result. A "run" is the k-steps that are accumulated before the
sum is widened to int32. It is a whole block, except for 8-bit weights on AVX2.
"""

from llvmlite import ir

from moekit.backends.cpu.layout import K_STEPS_PER_BLOCK, PANEL_SIZE
from moekit.backends.cpu.microkernels.emitter import (
    F32,
    I8,
    I16,
    I32,
    IrEmitter,
    Vector,
    splat_constant,
)

INT16_ACCUM_STEPS = 2
"""With 8-bit weights, the sum of this many k-steps is guaranteed to fit in 16 bits.

Four would be quicker on AVX2, but the coarser activations add a tenth to the KL divergence.
"""


def sum_over_runs(builder: IrEmitter, pair_sums: ir.Value, run_length: int) -> ir.Value:
    """Given two lanes for each k-step of a block, sum the corresponding lanes within each run."""
    distances = (2, 4, 8)[: run_length.bit_length() - 1]
    return builder.sum_lanes(pair_sums, *distances)


class InstructionSet:
    """The portable base, which emits plain IR that LLVM lowers for any processor."""

    name = "portable"
    features: tuple[str, ...] = ()
    lanes = 4
    tile_rows = 4
    num_accumulators = 8

    def num_column_vectors(self, height: int) -> int:
        """Return how many vectors of columns fit in the accumulators, in a tile of this height."""
        vectors = PANEL_SIZE // self.lanes
        while vectors * height > self.num_accumulators:
            vectors //= 2
        return vectors

    def accum_steps(self, bits: int) -> int:
        """Return the number of k-steps in a run, for weights of so many bits."""
        return K_STEPS_PER_BLOCK

    def zero_point_terms(self, builder: IrEmitter, block: ir.Value, bits: int) -> list[ir.Value]:
        """Return each run's initial sum for a block of int8, which cancels the zero point."""
        total = builder.reduce("add", builder.sext(block, Vector(I32, block.type.count)))
        return [builder.mul(total, I32(-(2 ** (bits - 1))))]

    def prepare_weights(self, builder: IrEmitter, weights: ir.Value, bits: int) -> ir.Value:
        """Convert the stored unsigned codes to the operand that `dot` takes."""
        return weights

    def dot(
        self, builder: IrEmitter, total: ir.Value, weights: ir.Value, values: ir.Value
    ) -> ir.Value:
        """Add four products of an unsigned and a signed byte to each lane."""
        weights = builder.bitcast_lanes(weights, I16)
        values = builder.bitcast_lanes(values, I16)
        byte = splat_constant(weights.type, 8)
        low_weights = builder.lshr(builder.shl(weights, byte), byte)
        low_values = builder.ashr(builder.shl(values, byte), byte)
        high_weights = builder.lshr(weights, byte)
        high_values = builder.ashr(values, byte)
        total = self.pair_dot(builder, total, low_weights, low_values)
        return self.pair_dot(builder, total, high_weights, high_values)

    def sum_to_int32(self, builder: IrEmitter, total: ir.Value) -> ir.Value:
        """Widen a run's accumulator to int32."""
        return total

    def pair_dot(self, builder: IrEmitter, total: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
        """Add two products of int16 to each lane."""
        wide = Vector(I32, 2 * self.lanes)
        products = builder.mul(builder.sext(a, wide), builder.sext(b, wide))
        even, odd = (
            builder.shuffle_lanes(products, range(first, wide.count, 2)) for first in (0, 1)
        )
        return builder.add(total, builder.add(even, odd))

    def half_to_float(self, builder: IrEmitter, halves: ir.Value) -> ir.Value:
        """Widen finite float16 bits. Without hardware for it, LLVM would call a library."""
        words = Vector(I32, self.lanes)
        floats = Vector(F32, self.lanes)
        moved = builder.shl(builder.sext(halves, words), splat_constant(words, 13))
        moved = builder.and_(moved, splat_constant(words, 0x8FFFE000))
        return builder.fmul(builder.bitcast(moved, floats), splat_constant(floats, 2.0**112))


class _WithHalfFloats(InstructionSet):
    """The base of the instruction sets that convert float16 in hardware."""

    def half_to_float(self, builder: IrEmitter, halves: ir.Value) -> ir.Value:
        halves = builder.bitcast(halves, Vector(ir.HalfType(), self.lanes))
        return builder.fpext(halves, Vector(F32, self.lanes))


class Avx2(_WithHalfFloats):
    """AVX2 keeps its sums in 16 bits for a whole run, which halves the multiplications.

    They may wrap on the way. `quantize.py` scales activations so that each run's final sum fits.
    """

    name = "avx2"
    features = ("avx2", "fma", "f16c")
    lanes = 8
    tile_rows = 5
    num_accumulators = 10

    def accum_steps(self, bits: int) -> int:
        return INT16_ACCUM_STEPS if bits == 8 else K_STEPS_PER_BLOCK

    def zero_point_terms(self, builder: IrEmitter, block: ir.Value, bits: int) -> list[ir.Value]:
        zero_points = splat_constant(block.type, 2 ** (bits - 1))
        pairs = builder.intrinsic("llvm.x86.avx2.pmadd.ub.sw", Vector(I16, 16), zero_points, block)
        run_length = self.accum_steps(bits)
        sums = builder.bitcast_lanes(builder.neg(sum_over_runs(builder, pairs, run_length)), I32)
        first_steps = range(0, K_STEPS_PER_BLOCK, run_length)
        return [builder.extract_element(sums, I32(k_step)) for k_step in first_steps]

    def dot(
        self, builder: IrEmitter, total: ir.Value, weights: ir.Value, values: ir.Value
    ) -> ir.Value:
        operands = builder.bitcast_lanes(weights, I8), builder.bitcast_lanes(values, I8)
        pairs = builder.intrinsic("llvm.x86.avx2.pmadd.ub.sw", Vector(I16, 16), *operands)
        sums = builder.add(builder.bitcast_lanes(total, I16), pairs)
        return self._pin(builder, builder.bitcast_lanes(sums, I32))

    def sum_to_int32(self, builder: IrEmitter, total: ir.Value) -> ir.Value:
        ones = splat_constant(Vector(I16, 16), 1)
        sums = builder.bitcast_lanes(total, I16)
        return builder.intrinsic("llvm.x86.avx2.pmadd.wd", total.type, sums, ones)

    def pair_dot(self, builder: IrEmitter, total: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
        pairs = builder.intrinsic("llvm.x86.avx2.pmadd.wd", total.type, a, b)
        return self._pin(builder, builder.add(total, pairs))

    @staticmethod
    def _pin(builder: IrEmitter, total: ir.Value) -> ir.Value:
        """Emit empty assembly, without which LLVM reorders the sums into a tree that spills."""
        return builder.asm(ir.FunctionType(total.type, [total.type]), "", "=x,0", [total], True)


class AvxVnni(_WithHalfFloats):
    """VNNI's `vpdpbusd` and `vpdpwssd` accumulate straight into int32."""

    name = "avx-vnni"
    features: tuple[str, ...] = ("avxvnni", "avx2", "fma", "f16c")
    lanes = 8
    tile_rows = 6
    num_accumulators = 12

    def dot(
        self, builder: IrEmitter, total: ir.Value, weights: ir.Value, values: ir.Value
    ) -> ir.Value:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * self.lanes}"
        operands = builder.bitcast_lanes(weights, I8), builder.bitcast_lanes(values, I8)
        return builder.intrinsic(name, total.type, total, *operands)

    def pair_dot(self, builder: IrEmitter, total: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
        name = f"llvm.x86.avx512.vpdpwssd.{32 * self.lanes}"
        return builder.intrinsic(name, total.type, total, a, b)


class Avx512Vnni(AvxVnni):
    """AVX-512 has the same VNNI instructions on 512-bit registers."""

    name = "avx512-vnni"
    features = ("avx512vnni", "avx512f", "avx512bw", "avx512vl")
    lanes = 16


class ArmDot(_WithHalfFloats):
    """Arm's `sdot` takes signed operands, so 8-bit weights lose their zero point as they load."""

    name = "arm-dot"
    features = ("dotprod",)
    lanes = 4
    tile_rows = 4
    num_accumulators = 16

    def zero_point_terms(self, builder: IrEmitter, block: ir.Value, bits: int) -> list[ir.Value]:
        return [I32(0)] if bits == 8 else super().zero_point_terms(builder, block, bits)

    def prepare_weights(self, builder: IrEmitter, weights: ir.Value, bits: int) -> ir.Value:
        if bits != 8:
            return weights
        return builder.xor(weights, splat_constant(weights.type, 0x80808080))

    def dot(
        self, builder: IrEmitter, total: ir.Value, weights: ir.Value, values: ir.Value
    ) -> ir.Value:
        operands = builder.bitcast_lanes(weights, I8), builder.bitcast_lanes(values, I8)
        return builder.intrinsic("llvm.aarch64.neon.sdot.v4i32.v16i8", total.type, total, *operands)

    def pair_dot(self, builder: IrEmitter, total: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
        products = builder.mul(builder.sext(a, Vector(I32, 8)), builder.sext(b, Vector(I32, 8)))
        halves = (
            builder.shuffle_lanes(products, range(4)),
            builder.shuffle_lanes(products, range(4, 8)),
        )
        pairs = builder.intrinsic("llvm.aarch64.neon.addp.v4i32", total.type, *halves)
        return builder.add(total, pairs)


INSTRUCTION_SETS = {
    isa.name: isa for isa in (Avx512Vnni(), AvxVnni(), Avx2(), ArmDot(), InstructionSet())
}
"""This maps each name to its instruction set, fastest first."""
