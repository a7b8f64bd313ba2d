"""Small float32 matrices in a thread's scratch, and their product in tiles of registers."""

from itertools import product

from llvmlite import ir
from numba import types
from numba.core import cgutils

from moekit.ops.cpu.arguments import Floats
from moekit.ops.cpu.compiler import HOST
from moekit.ops.cpu.kernels.pointers import primitive
from moekit.ops.cpu.kernels.registry import compiled
from moekit.ops.cpu.kernels.vectors import FLOATS, LANES, fused, load, spread, store, vector_at
from moekit.ops.cpu.training.arguments import TILE_COLUMNS, TILE_ROWS, Table
from moekit.ops.cpu.training.rows import read, write

HELD_ROWS, HELD_COLUMNS = (TILE_ROWS, TILE_COLUMNS) if "+avx512f" in HOST.features else (4, LANES)


@primitive(types.void)
def accumulate(b: ir.IRBuilder, *arguments: ir.Value) -> None:
    """`out[r, c] += Σ x[r * x_row + k * x_step] * y[k * y_step + c]`, over one tile of `out`."""
    out, out_row, x, x_row, x_step, y, y_step, steps = arguments
    index = steps.type

    for top, left in product(range(0, TILE_ROWS, HELD_ROWS), range(0, TILE_COLUMNS, HELD_COLUMNS)):
        rows, columns = range(top, top + HELD_ROWS), range(left, left + HELD_COLUMNS, LANES)
        cells = {
            (r, c): vector_at(b, out, b.add(b.mul(out_row, index(r)), index(c)), FLOATS)
            for r, c in product(rows, columns)
        }
        sums = {
            key: cgutils.alloca_once_value(b, b.load(cell, align=4)) for key, cell in cells.items()
        }
        with cgutils.for_range(b, steps) as loop:
            xs, ys = (b.gep(p, [b.mul(loop.index, step)]) for p, step in ((x, x_step), (y, y_step)))
            vectors = {c: b.load(vector_at(b, ys, index(c), FLOATS), align=4) for c in columns}
            for r in rows:
                scalar = spread(b, b.load(b.gep(xs, [b.mul(x_row, index(r))])))
                for c in columns:
                    b.store(fused(b, scalar, vectors[c], b.load(sums[r, c])), sums[r, c])
        for key, cell in cells.items():
            b.store(b.load(sums[key]), cell, align=4)


@compiled
def clear(values: Floats, count: int) -> None:
    for i in range(0, count, LANES):
        store(values, i, 0.0)


@compiled
def fetch(t: Table, row: int, every: int, count: int, out: Floats, rows: int, size: int) -> None:
    """`count` of a table's rows, as `[rows, size]` with zeros around them."""
    for r in range(count):
        store(out, (r + 1) * size - LANES, 0.0)
        for i in range(0, t.width, LANES):
            store(out, r * size + i, read(t, row + r * every, i))
    clear(out[count * size :], (rows - count) * size)


@compiled
def put(values: Floats, size: int, t: Table, row: int, every: int, count: int) -> None:
    for r in range(count):
        for i in range(0, t.width, LANES):
            write(t, row + r * every, i, load(values, r * size + i))


@compiled
def add_product(
    out: Floats, rows: int, columns: int, x: Floats, x_row: int, x_step: int, y: Floats, steps: int
) -> None:
    """`out` is `[rows, columns]`, and `y` is `[steps, columns]`."""
    for r in range(0, rows, TILE_ROWS):
        for c in range(0, columns, TILE_COLUMNS):
            corner = out[r * columns + c :]
            accumulate(corner, columns, x[r * x_row :], x_row, x_step, y[c:], columns, steps)
