"""What differs between processors: a tile's shape, and its integer dot products.

Operands are vectors of 32-bit lanes, one lane for each output column. The sums are exact, so
every instruction set gives the same result.
"""

from llvmlite import ir

from moekit.backends.cpu.layout import PANEL_SIZE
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
"""Steps of 8-bit weights whose products are guaranteed to add up within 16 bits.

Four would be quicker on AVX2, but the coarser activations add a tenth to the KL divergence.
"""


class InstructionSet:
    """The portable form: plain IR, which LLVM lowers for any processor."""

    name = "portable"
    features: tuple[str, ...] = ()
    lanes = 4
    tile_rows = 4
    num_accumulators = 8

    def num_column_vectors(self, rows: int) -> int:
        """How many vectors of columns fit in the registers beside each other."""
        vectors = PANEL_SIZE // self.lanes
        while vectors * rows > self.num_accumulators:
            vectors //= 2
        return vectors

    def accum_steps(self, bits: int) -> int:
        """Steps that are summed before `finish`."""
        return 8

    def zero_point_terms(self, e: IrEmitter, block: ir.Value, bits: int) -> list[ir.Value]:
        """A lane's first value in each run of a block of int8, to cancel the zero point."""
        total = e.reduce("add", e.sext(block, Vector(I32, block.type.count)))
        return [e.mul(total, I32(-(2 ** (bits - 1))))]

    def prepare_weights(self, e: IrEmitter, weights: ir.Value, bits: int) -> ir.Value:
        """Unsigned weights, as `dot` wants them."""
        return weights

    def dot(self, e: IrEmitter, total: ir.Value, weights: ir.Value, values: ir.Value) -> ir.Value:
        """Add four products of an unsigned and a signed byte to each lane."""
        weights, values = e.bitcast_lanes(weights, I16), e.bitcast_lanes(values, I16)
        byte = splat_constant(weights.type, 8)
        low = e.lshr(e.shl(weights, byte), byte), e.ashr(e.shl(values, byte), byte)
        high = e.lshr(weights, byte), e.ashr(values, byte)
        return self.pair_dot(e, self.pair_dot(e, total, *low), *high)

    def sum_to_int32(self, e: IrEmitter, total: ir.Value) -> ir.Value:
        """The int32 sum of a run."""
        return total

    def pair_dot(self, e: IrEmitter, total: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
        """Add two products of int16 to each lane."""
        wide = Vector(I32, 2 * self.lanes)
        products = e.mul(e.sext(a, wide), e.sext(b, wide))
        even, odd = (e.shuffle_lanes(products, range(first, wide.count, 2)) for first in (0, 1))
        return e.add(total, e.add(even, odd))

    def half_to_float(self, e: IrEmitter, halves: ir.Value) -> ir.Value:
        """Widen finite float16 bits. Without hardware for it, LLVM would call a library."""
        words, floats = Vector(I32, self.lanes), Vector(F32, self.lanes)
        moved = e.shl(e.sext(halves, words), splat_constant(words, 13))
        moved = e.and_(moved, splat_constant(words, 0x8FFFE000))
        return e.fmul(e.bitcast(moved, floats), splat_constant(floats, 2.0**112))


class _WithHalfFloats(InstructionSet):
    def half_to_float(self, e: IrEmitter, halves: ir.Value) -> ir.Value:
        halves = e.bitcast(halves, Vector(ir.HalfType(), self.lanes))
        return e.fpext(halves, Vector(F32, self.lanes))


class Avx2(_WithHalfFloats):
    """Sums stay in 16 bits for a whole run, which halves the multiplications.

    They may wrap on the way. `activations.py` rounds so that each run's final sum fits.
    """

    name = "avx2"
    features = ("avx2", "fma", "f16c")
    lanes = 8
    tile_rows = 5
    num_accumulators = 10

    def accum_steps(self, bits: int) -> int:
        return INT16_ACCUM_STEPS if bits == 8 else 8

    def zero_point_terms(self, e: IrEmitter, block: ir.Value, bits: int) -> list[ir.Value]:
        zero_points = splat_constant(block.type, 2 ** (bits - 1))
        pairs = e.intrinsic("llvm.x86.avx2.pmadd.ub.sw", Vector(I16, 16), zero_points, block)
        run = self.accum_steps(bits)
        sums = e.bitcast_lanes(e.neg(e.sum_lanes(pairs, *(2, 4, 8)[: run.bit_length() - 1])), I32)
        return [e.extract_element(sums, I32(step)) for step in range(0, 8, run)]

    def dot(self, e: IrEmitter, total: ir.Value, weights: ir.Value, values: ir.Value) -> ir.Value:
        operands = e.bitcast_lanes(weights, I8), e.bitcast_lanes(values, I8)
        pairs = e.intrinsic("llvm.x86.avx2.pmadd.ub.sw", Vector(I16, 16), *operands)
        return self._pin(e, e.bitcast_lanes(e.add(e.bitcast_lanes(total, I16), pairs), I32))

    def sum_to_int32(self, e: IrEmitter, total: ir.Value) -> ir.Value:
        ones = splat_constant(Vector(I16, 16), 1)
        return e.intrinsic("llvm.x86.avx2.pmadd.wd", total.type, e.bitcast_lanes(total, I16), ones)

    def pair_dot(self, e: IrEmitter, total: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
        return self._pin(e, e.add(total, e.intrinsic("llvm.x86.avx2.pmadd.wd", total.type, a, b)))

    @staticmethod
    def _pin(e: IrEmitter, total: ir.Value) -> ir.Value:
        """Empty assembly. Without it LLVM reorders the sums into a tree, which spills."""
        return e.asm(ir.FunctionType(total.type, [total.type]), "", "=x,0", [total], True)


class AvxVnni(_WithHalfFloats):
    name = "avx-vnni"
    features: tuple[str, ...] = ("avxvnni", "avx2", "fma", "f16c")
    lanes = 8
    tile_rows = 6
    num_accumulators = 12

    def dot(self, e: IrEmitter, total: ir.Value, weights: ir.Value, values: ir.Value) -> ir.Value:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * self.lanes}"
        return e.intrinsic(
            name, total.type, total, e.bitcast_lanes(weights, I8), e.bitcast_lanes(values, I8)
        )

    def pair_dot(self, e: IrEmitter, total: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
        return e.intrinsic(f"llvm.x86.avx512.vpdpwssd.{32 * self.lanes}", total.type, total, a, b)


class Avx512Vnni(AvxVnni):
    name = "avx512-vnni"
    features = ("avx512vnni", "avx512f", "avx512bw", "avx512vl")
    lanes = 16


class ArmDot(_WithHalfFloats):
    """`sdot` takes two signed operands, so 8-bit weights lose their zero point as they load."""

    name = "arm-dot"
    features = ("dotprod",)
    lanes = 4
    tile_rows = 4
    num_accumulators = 16

    def zero_point_terms(self, e: IrEmitter, block: ir.Value, bits: int) -> list[ir.Value]:
        return [I32(0)] if bits == 8 else super().zero_point_terms(e, block, bits)

    def prepare_weights(self, e: IrEmitter, weights: ir.Value, bits: int) -> ir.Value:
        return e.xor(weights, splat_constant(weights.type, 0x80808080)) if bits == 8 else weights

    def dot(self, e: IrEmitter, total: ir.Value, weights: ir.Value, values: ir.Value) -> ir.Value:
        operands = e.bitcast_lanes(weights, I8), e.bitcast_lanes(values, I8)
        return e.intrinsic("llvm.aarch64.neon.sdot.v4i32.v16i8", total.type, total, *operands)

    def pair_dot(self, e: IrEmitter, total: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
        products = e.mul(e.sext(a, Vector(I32, 8)), e.sext(b, Vector(I32, 8)))
        halves = e.shuffle_lanes(products, range(4)), e.shuffle_lanes(products, range(4, 8))
        return e.add(total, e.intrinsic("llvm.aarch64.neon.addp.v4i32", total.type, *halves))


INSTRUCTION_SETS = {
    form.name: form for form in (Avx512Vnni(), AvxVnni(), Avx2(), ArmDot(), InstructionSet())
}
"""By name, fastest first."""
