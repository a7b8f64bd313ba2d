"""Extends llvmlite's IR builder, so that a microkernel can be written as Python loops."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from llvmlite import ir

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32 = ir.FloatType()
POINTER = ir.PointerType()
Vector = ir.VectorType

PREFETCH_FLAGS = I32(0), I32(3), I32(1)
"""These ask `llvm.prefetch` for a read, with the highest locality, into the data cache."""


def splat_constant(vector_type: ir.VectorType, value: float) -> ir.Constant:
    return vector_type([value] * vector_type.count)


class IrEmitter(ir.IRBuilder):
    """Builds one function. Every address is a pointer and an offset in bytes."""

    def __init__(self, module: ir.Module, name: str, *parameters: ir.Type) -> None:
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), parameters), name)
        function.attributes.add("nounwind")
        super().__init__(function.append_basic_block())
        self.arguments = function.args

    def at(self, base: ir.Value, offset: ir.Value | int, times: ir.Value | int = 1) -> ir.Value:
        """Return the address that is `offset * times` bytes after `base`."""
        offset, times = (I64(n) if isinstance(n, int) else n for n in (offset, times))
        return self.gep(base, [self.mul(offset, times)], source_etype=I8)

    def read(self, value_type: ir.Type, base: ir.Value, offset: int = 0) -> ir.Value:
        return self.load(self.at(base, offset), typ=value_type, align=1)

    def write(self, value: ir.Value, base: ir.Value, offset: int = 0) -> None:
        self.store(value, self.at(base, offset), align=1)

    def variable(self, initial: ir.Value) -> ir.Value:
        """Return a mutable stack slot, which LLVM promotes to a register if it can."""
        with self.goto_entry_block():
            self.position_at_start(self.block)
            cell = self.alloca(initial.type)
        self.store(initial, cell)
        return cell

    def intrinsic(self, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.call(self.module.declare_intrinsic(name, fnty=signature), arguments)

    def shuffle_lanes(self, vector: ir.Value, lanes: Sequence[int]) -> ir.Value:
        return self.shuffle_vector(vector, vector, Vector(I32, len(lanes))(list(lanes)))

    def splat(self, value: ir.Value, lanes: int) -> ir.Value:
        single = self.insert_element(Vector(value.type, 1)(ir.Undefined), value, I32(0))
        return self.shuffle_lanes(single, [0] * lanes)

    def bitcast_lanes(self, vector: ir.Value, element: ir.IntType) -> ir.Value:
        """Reinterpret a vector's bits as lanes of another integer type."""
        bits = vector.type.count * vector.type.element.width
        return self.bitcast(vector, Vector(element, bits // element.width))

    def multiply_add(self, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
        return self.intrinsic(f"llvm.fmuladd.v{a.type.count}f32", a.type, a, b, c)

    def reduce(self, operation: str, vector: ir.Value) -> ir.Value:
        name = f"llvm.vector.reduce.{operation}.v{vector.type.count}i32"
        return self.intrinsic(name, I32, vector)

    def prefetch(self, base: ir.Value, offset: int) -> None:
        address = self.at(base, offset)
        self.intrinsic("llvm.prefetch.p0", ir.VoidType(), address, *PREFETCH_FLAGS)

    def compiler_barrier(self, *pointers: ir.Value) -> None:
        """Tell LLVM that this memory, and any passed before, may be read or changed here."""
        signature = ir.FunctionType(ir.VoidType(), [pointer.type for pointer in pointers])
        self.asm(signature, "", "r," * len(pointers) + "~{memory}", pointers, True)

    def sum_lanes(self, vector: ir.Value, *distances: int) -> ir.Value:
        """For each distance, add to every lane the one whose index is its own XOR that distance."""
        add = self.add if isinstance(vector.type.element, ir.IntType) else self.fadd
        for distance in distances:
            partners = [lane ^ distance for lane in range(vector.type.count)]
            vector = add(vector, self.shuffle_lanes(vector, partners))
        return vector

    @contextmanager
    def loop(self, stop: ir.Value, step: int = 1) -> Iterator[ir.Value]:
        """Emit `for index in range(0, stop, step)`. `stop` must be positive."""
        before = self.block
        body = self.append_basic_block()
        self.branch(body)
        self.position_at_end(body)
        index = self.phi(I64)
        index.add_incoming(I64(0), before)
        yield index
        next_index = self.add(index, I64(step))
        index.add_incoming(next_index, self.block)
        after = self.append_basic_block()
        self.cbranch(self.icmp_signed("<", next_index, stop), body, after)
        self.position_at_end(after)

    def loop_row_tiles(
        self, num_rows: ir.Value, max_height: int, emit_tile: Callable[[ir.Value, int], None]
    ) -> None:
        """Cover the rows with `emit_tile(first_row, height)`, specialised for each height."""
        with self.loop(num_rows, max_height) as first_row:
            rows_left = self.sub(num_rows, first_row)
            tile_rows = self.intrinsic("llvm.smin.i64", I64, rows_left, I64(max_height))
            for height in range(1, max_height + 1):
                with self.if_then(self.icmp_signed("==", tile_rows, I64(height))):
                    emit_tile(first_row, height)
