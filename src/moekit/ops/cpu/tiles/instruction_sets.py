"""What differs between processors: a tile's shape, and its integer dot products.

Operands are vectors of 32-bit lanes, one lane for each output column. The sums are exact, so
every instruction set gives the same result.
"""

from llvmlite import ir

from moekit.ops.cpu.layout import PANEL
from moekit.ops.cpu.tiles.emit import F32, I8, I16, I32, Emitter, Vector, constant

RUN = 2
"""Steps of 8-bit weights whose products are guaranteed to add up within 16 bits.

Four would be quicker on AVX2, but the coarser activations add a tenth to the KL divergence.
"""


class InstructionSet:
    """The portable form: plain IR, which LLVM lowers for any processor."""

    name = "portable"
    features: tuple[str, ...] = ()
    lanes = 4
    rows = 4
    accumulators = 8

    def vectors(self, rows: int) -> int:
        """How many vectors of columns fit in the registers beside each other."""
        vectors = PANEL // self.lanes
        while vectors * rows > self.accumulators:
            vectors //= 2
        return vectors

    def run(self, bits: int) -> int:
        """Steps that are summed before `finish`."""
        return 8

    def starts(self, e: Emitter, block: ir.Value, bits: int) -> list[ir.Value]:
        """A lane's first value in each run of a block of int8, to cancel the zero point."""
        total = e.reduce("add", e.sext(block, Vector(I32, block.type.count)))
        return [e.mul(total, I32(-(2 ** (bits - 1))))]

    def operand(self, e: Emitter, weights: ir.Value, bits: int) -> ir.Value:
        """Unsigned weights, as `dot` wants them."""
        return weights

    def dot(self, e: Emitter, total: ir.Value, weights: ir.Value, values: ir.Value) -> ir.Value:
        """Add four products of an unsigned and a signed byte to each lane."""
        weights, values = e.recast(weights, I16), e.recast(values, I16)
        byte = constant(weights.type, 8)
        low = e.lshr(e.shl(weights, byte), byte), e.ashr(e.shl(values, byte), byte)
        high = e.lshr(weights, byte), e.ashr(values, byte)
        return self.pair_dot(e, self.pair_dot(e, total, *low), *high)

    def finish(self, e: Emitter, total: ir.Value) -> ir.Value:
        """The int32 sum of a run."""
        return total

    def pair_dot(self, e: Emitter, total: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
        """Add two products of int16 to each lane."""
        wide = Vector(I32, 2 * self.lanes)
        products = e.mul(e.sext(a, wide), e.sext(b, wide))
        even, odd = (e.pick(products, range(first, wide.count, 2)) for first in (0, 1))
        return e.add(total, e.add(even, odd))

    def scales(self, e: Emitter, halves: ir.Value) -> ir.Value:
        """Widen finite float16 bits. Without hardware for it, LLVM would call a library."""
        words, floats = Vector(I32, self.lanes), Vector(F32, self.lanes)
        moved = e.shl(e.sext(halves, words), constant(words, 13))
        moved = e.and_(moved, constant(words, 0x8FFFE000))
        return e.fmul(e.bitcast(moved, floats), constant(floats, 2.0**112))


class _WithHalfFloats(InstructionSet):
    def scales(self, e: Emitter, halves: ir.Value) -> ir.Value:
        halves = e.bitcast(halves, Vector(ir.HalfType(), self.lanes))
        return e.fpext(halves, Vector(F32, self.lanes))


class Avx2(_WithHalfFloats):
    """Sums stay in 16 bits for a whole run, which halves the multiplications.

    They may wrap on the way. `activations.py` rounds so that each run's final sum fits.
    """

    name = "avx2"
    features = ("avx2", "fma", "f16c")
    lanes = 8
    rows = 5
    accumulators = 10

    def run(self, bits: int) -> int:
        return RUN if bits == 8 else 8

    def starts(self, e: Emitter, block: ir.Value, bits: int) -> list[ir.Value]:
        zero_points = constant(block.type, 2 ** (bits - 1))
        pairs = e.intrinsic("llvm.x86.avx2.pmadd.ub.sw", Vector(I16, 16), zero_points, block)
        run = self.run(bits)
        sums = e.recast(e.neg(e.sum_lanes(pairs, *(2, 4, 8)[: run.bit_length() - 1])), I32)
        return [e.extract_element(sums, I32(step)) for step in range(0, 8, run)]

    def dot(self, e: Emitter, total: ir.Value, weights: ir.Value, values: ir.Value) -> ir.Value:
        operands = e.recast(weights, I8), e.recast(values, I8)
        pairs = e.intrinsic("llvm.x86.avx2.pmadd.ub.sw", Vector(I16, 16), *operands)
        return self._pin(e, e.recast(e.add(e.recast(total, I16), pairs), I32))

    def finish(self, e: Emitter, total: ir.Value) -> ir.Value:
        ones = constant(Vector(I16, 16), 1)
        return e.intrinsic("llvm.x86.avx2.pmadd.wd", total.type, e.recast(total, I16), ones)

    def pair_dot(self, e: Emitter, total: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
        return self._pin(e, e.add(total, e.intrinsic("llvm.x86.avx2.pmadd.wd", total.type, a, b)))

    @staticmethod
    def _pin(e: Emitter, total: ir.Value) -> ir.Value:
        """Empty assembly. Without it LLVM reorders the sums into a tree, which spills."""
        return e.asm(ir.FunctionType(total.type, [total.type]), "", "=x,0", [total], True)


class AvxVnni(_WithHalfFloats):
    name = "avx-vnni"
    features: tuple[str, ...] = ("avxvnni", "avx2", "fma", "f16c")
    lanes = 8
    rows = 6
    accumulators = 12

    def dot(self, e: Emitter, total: ir.Value, weights: ir.Value, values: ir.Value) -> ir.Value:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * self.lanes}"
        return e.intrinsic(name, total.type, total, e.recast(weights, I8), e.recast(values, I8))

    def pair_dot(self, e: Emitter, total: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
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
    rows = 4
    accumulators = 16

    def starts(self, e: Emitter, block: ir.Value, bits: int) -> list[ir.Value]:
        return [I32(0)] if bits == 8 else super().starts(e, block, bits)

    def operand(self, e: Emitter, weights: ir.Value, bits: int) -> ir.Value:
        return e.xor(weights, constant(weights.type, 0x80808080)) if bits == 8 else weights

    def dot(self, e: Emitter, total: ir.Value, weights: ir.Value, values: ir.Value) -> ir.Value:
        operands = e.recast(weights, I8), e.recast(values, I8)
        return e.intrinsic("llvm.aarch64.neon.sdot.v4i32.v16i8", total.type, total, *operands)

    def pair_dot(self, e: Emitter, total: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
        products = e.mul(e.sext(a, Vector(I32, 8)), e.sext(b, Vector(I32, 8)))
        halves = e.pick(products, range(4)), e.pick(products, range(4, 8))
        return e.add(total, e.intrinsic("llvm.aarch64.neon.addp.v4i32", total.type, *halves))


INSTRUCTION_SETS = {
    form.name: form for form in (Avx512Vnni(), AvxVnni(), Avx2(), ArmDot(), InstructionSet())
}
"""By name, fastest first."""
