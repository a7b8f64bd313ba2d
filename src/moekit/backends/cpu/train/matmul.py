"""Small float32 matrices in a thread's scratch, and their product in tiles of registers."""

from itertools import product

from llvmlite import ir
from numba import types
from numba.core import cgutils

from moekit.backends.cpu.kernel_args import Float32Ptr
from moekit.backends.cpu.kernels.intrinsics import llvm_primitive
from moekit.backends.cpu.kernels.registry import kernel_helper
from moekit.backends.cpu.kernels.simd import (
    FLOAT_VECTOR,
    LANES,
    emit_fma,
    emit_splat,
    load,
    store,
    vector_ptr,
)
from moekit.backends.cpu.llvm import HOST_TARGET
from moekit.backends.cpu.train.kernel_args import TILE_COLUMNS, TILE_ROWS, DenseMatrix
from moekit.backends.cpu.train.rowwise import load_vector, store_vector

HELD_ROWS, HELD_COLUMNS = (
    (TILE_ROWS, TILE_COLUMNS) if "+avx512f" in HOST_TARGET.features else (4, LANES)
)


@llvm_primitive(types.void)
def accumulate(b: ir.IRBuilder, *arguments: ir.Value) -> None:
    """`out[r, c] += Σ x[r * x_row + k * x_step] * y[k * y_step + c]`, over one tile of `out`."""
    out, out_row, x, x_row, x_step, y, y_step, steps = arguments
    index = steps.type

    for top, left in product(range(0, TILE_ROWS, HELD_ROWS), range(0, TILE_COLUMNS, HELD_COLUMNS)):
        rows, columns = range(top, top + HELD_ROWS), range(left, left + HELD_COLUMNS, LANES)
        cells = {
            (r, c): vector_ptr(b, out, b.add(b.mul(out_row, index(r)), index(c)), FLOAT_VECTOR)
            for r, c in product(rows, columns)
        }
        sums = {
            key: cgutils.alloca_once_value(b, b.load(cell, align=4)) for key, cell in cells.items()
        }
        with cgutils.for_range(b, steps) as loop:
            xs, ys = (b.gep(p, [b.mul(loop.index, step)]) for p, step in ((x, x_step), (y, y_step)))
            vectors = {
                c: b.load(vector_ptr(b, ys, index(c), FLOAT_VECTOR), align=4) for c in columns
            }
            for r in rows:
                scalar = emit_splat(b, b.load(b.gep(xs, [b.mul(x_row, index(r))])))
                for c in columns:
                    b.store(emit_fma(b, scalar, vectors[c], b.load(sums[r, c])), sums[r, c])
        for key, cell in cells.items():
            b.store(b.load(sums[key]), cell, align=4)


@kernel_helper
def fill_zeros(values: Float32Ptr, count: int) -> None:
    for i in range(0, count, LANES):
        store(values, i, 0.0)


@kernel_helper
def load_rows(
    t: DenseMatrix, row: int, every: int, count: int, out: Float32Ptr, rows: int, size: int
) -> None:
    """`count` of a table's rows, as `[rows, size]` with zeros around them."""
    for r in range(count):
        store(out, (r + 1) * size - LANES, 0.0)
        for i in range(0, t.width, LANES):
            store(out, r * size + i, load_vector(t, row + r * every, i))
    fill_zeros(out[count * size :], (rows - count) * size)


@kernel_helper
def store_rows(
    values: Float32Ptr, size: int, t: DenseMatrix, row: int, every: int, count: int
) -> None:
    for r in range(count):
        for i in range(0, t.width, LANES):
            store_vector(t, row + r * every, i, load(values, r * size + i))


@kernel_helper
def matmul_accumulate(
    out: Float32Ptr,
    rows: int,
    columns: int,
    x: Float32Ptr,
    x_row: int,
    x_step: int,
    y: Float32Ptr,
    steps: int,
) -> None:
    """`out` is `[rows, columns]`, and `y` is `[steps, columns]`."""
    for r in range(0, rows, TILE_ROWS):
        for c in range(0, columns, TILE_COLUMNS):
            corner = out[r * columns + c :]
            accumulate(corner, columns, x[r * x_row :], x_row, x_step, y[c:], columns, steps)
