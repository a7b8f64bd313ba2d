"""Just enough on top of llvmlite's builder to write tiles as Python loops."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from llvmlite import ir

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32 = ir.FloatType()
POINTER = ir.PointerType()
Vector = ir.VectorType


def splat_constant(kind: ir.VectorType, value: float) -> ir.Constant:
    return kind([value] * kind.count)


class IrEmitter(ir.IRBuilder):
    """Builds one function. Every address is a pointer and an offset in bytes."""

    def __init__(self, module: ir.Module, name: str, *parameters: ir.Type) -> None:
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), parameters), name)
        function.attributes.add("nounwind")
        super().__init__(function.append_basic_block())
        self.arguments = function.args

    def at(self, base: ir.Value, offset: ir.Value | int, times: ir.Value | int = 1) -> ir.Value:
        offset, times = (I64(n) if isinstance(n, int) else n for n in (offset, times))
        return self.gep(base, [self.mul(offset, times)], source_etype=I8)

    def read(self, kind: ir.Type, base: ir.Value, offset: int = 0) -> ir.Value:
        return self.load(self.at(base, offset), typ=kind, align=1)

    def write(self, value: ir.Value, base: ir.Value, offset: int = 0) -> None:
        self.store(value, self.at(base, offset), align=1)

    def variable(self, initial: ir.Value) -> ir.Value:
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
        """The same bits as lanes of another width."""
        bits = vector.type.count * vector.type.element.width
        return self.bitcast(vector, Vector(element, bits // element.width))

    def multiply_add(self, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
        return self.intrinsic(f"llvm.fmuladd.v{a.type.count}f32", a.type, a, b, c)

    def reduce(self, operation: str, vector: ir.Value) -> ir.Value:
        name = f"llvm.vector.reduce.{operation}.v{vector.type.count}i32"
        return self.intrinsic(name, I32, vector)

    def prefetch(self, base: ir.Value, offset: int) -> None:
        read, keep, data = I32(0), I32(3), I32(1)
        self.intrinsic("llvm.prefetch.p0", ir.VoidType(), self.at(base, offset), read, keep, data)

    def compiler_barrier(self, *pointers: ir.Value) -> None:
        """Tell LLVM that this memory, and any exposed before, may be read or changed here."""
        signature = ir.FunctionType(ir.VoidType(), [pointer.type for pointer in pointers])
        self.asm(signature, "", "r," * len(pointers) + "~{memory}", pointers, True)

    def sum_lanes(self, vector: ir.Value, *distances: int) -> ir.Value:
        """For each distance, add to every lane the one whose index differs by it."""
        add = self.add if isinstance(vector.type.element, ir.IntType) else self.fadd
        for distance in distances:
            vector = add(
                vector, self.shuffle_lanes(vector, [i ^ distance for i in range(vector.type.count)])
            )
        return vector

    @contextmanager
    def loop(self, stop: ir.Value, step: int = 1) -> Iterator[ir.Value]:
        """`for index in range(0, stop, step)`, where `stop` is positive."""
        before, body = self.block, self.append_basic_block()
        self.branch(body)
        self.position_at_end(body)
        index = self.phi(I64)
        index.add_incoming(I64(0), before)
        yield index
        following = self.add(index, I64(step))
        index.add_incoming(following, self.block)
        after = self.append_basic_block()
        self.cbranch(self.icmp_signed("<", following, stop), body, after)
        self.position_at_end(after)

    def loop_row_tiles(
        self, count: ir.Value, most: int, tile: Callable[[ir.Value, int], None]
    ) -> None:
        """Cover `count` rows with `tile(first, rows)`, unrolled for each height up to `most`."""
        with self.loop(count, most) as first:
            height = self.intrinsic("llvm.smin.i64", I64, self.sub(count, first), I64(most))
            for rows in range(1, most + 1):
                with self.if_then(self.icmp_signed("==", height, I64(rows))):
                    tile(first, rows)
