"""A register-tiled float32 matmul on small matrices in a thread's scratch memory."""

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

# Without AVX-512, a whole tile does not fit in the registers and is computed in pieces.
REGISTER_ROWS, REGISTER_COLUMNS = (
    (TILE_ROWS, TILE_COLUMNS) if "+avx512f" in HOST_TARGET.features else (4, LANES)
)


@llvm_primitive(types.void)
def accumulate_tile(builder: ir.IRBuilder, *arguments: ir.Value) -> None:
    """Add `Σ x[row * x_stride + k * x_k_stride] * y[k * y_stride + col]` to one tile of `out`."""
    out, out_stride, x, x_stride, x_k_stride, y, y_stride, k_size = arguments
    index = k_size.type

    def out_ptr(row: int, col: int) -> ir.Value:
        offset = builder.add(builder.mul(out_stride, index(row)), index(col))
        return vector_ptr(builder, out, offset, FLOAT_VECTOR)

    tops = range(0, TILE_ROWS, REGISTER_ROWS)
    lefts = range(0, TILE_COLUMNS, REGISTER_COLUMNS)
    for top, left in product(tops, lefts):
        rows = range(top, top + REGISTER_ROWS)
        columns = range(left, left + REGISTER_COLUMNS, LANES)
        pointers = {cell: out_ptr(*cell) for cell in product(rows, columns)}
        sums = {
            cell: cgutils.alloca_once_value(builder, builder.load(pointer, align=4))
            for cell, pointer in pointers.items()
        }
        with cgutils.for_range(builder, k_size) as loop:
            x_k = builder.gep(x, [builder.mul(loop.index, x_k_stride)])
            y_k = builder.gep(y, [builder.mul(loop.index, y_stride)])
            y_vectors = {
                col: builder.load(vector_ptr(builder, y_k, index(col), FLOAT_VECTOR), align=4)
                for col in columns
            }
            for row in rows:
                x_value = builder.load(builder.gep(x_k, [builder.mul(x_stride, index(row))]))
                x_vector = emit_splat(builder, x_value)
                for col in columns:
                    total = builder.load(sums[row, col])
                    total = emit_fma(builder, x_vector, y_vectors[col], total)
                    builder.store(total, sums[row, col])
        for cell, pointer in pointers.items():
            builder.store(builder.load(sums[cell]), pointer, align=4)


@kernel_helper
def fill_zeros(values: Float32Ptr, count: int) -> None:
    for i in range(0, count, LANES):
        store(values, i, 0.0)


@kernel_helper
def load_rows(
    matrix: DenseMatrix,
    first_row: int,
    row_step: int,
    num_rows: int,
    out: Float32Ptr,
    out_rows: int,
    out_width: int,
) -> None:
    """Copy rows that are `row_step` apart into `out`, zero-padded to `[out_rows, out_width]`."""
    for row in range(num_rows):
        store(out, (row + 1) * out_width - LANES, 0.0)
        for i in range(0, matrix.width, LANES):
            store(out, row * out_width + i, load_vector(matrix, first_row + row * row_step, i))
    fill_zeros(out[num_rows * out_width :], (out_rows - num_rows) * out_width)


@kernel_helper
def store_rows(
    values: Float32Ptr,
    stride: int,
    matrix: DenseMatrix,
    first_row: int,
    row_step: int,
    num_rows: int,
) -> None:
    """Copy rows of `values` to rows of `matrix` that are `row_step` apart."""
    for row in range(num_rows):
        for i in range(0, matrix.width, LANES):
            store_vector(matrix, first_row + row * row_step, i, load(values, row * stride + i))


@kernel_helper
def matmul_accumulate(
    out: Float32Ptr,
    num_rows: int,
    num_columns: int,
    x: Float32Ptr,
    x_stride: int,
    x_k_stride: int,
    y: Float32Ptr,
    k_size: int,
) -> None:
    """Compute `out += x @ y`. Only `x` has strides, and `out` must consist of whole tiles."""
    for row in range(0, num_rows, TILE_ROWS):
        for col in range(0, num_columns, TILE_COLUMNS):
            tile = out[row * num_columns + col :]
            x_rows = x[row * x_stride :]
            accumulate_tile(
                tile, num_columns, x_rows, x_stride, x_k_stride, y[col:], num_columns, k_size
            )
