"""The matmul microkernels: quantised weights by int8 activations, and int16 for attention.

A row's arithmetic is the same in a tile of any height, so the results are batch-invariant.
"""

from itertools import product

from llvmlite import ir

from moekit.backends.cpu.layout import (
    ACT_BLOCK_BYTES,
    CACHE_LINE,
    K_STEP_BYTES,
    K_STEPS_PER_BLOCK,
    NUM_PLANES,
    PANEL_SIZE,
    SCALE_BYTES,
    SCALE_OFFSET,
    SUM_OFFSET,
    ZERO_POINT_OFFSET,
    block_plane_bytes,
    block_scale_bytes,
)
from moekit.backends.cpu.microkernels.emitter import (
    F32,
    I16,
    I32,
    I64,
    POINTER,
    IrEmitter,
    Vector,
    splat_constant,
)
from moekit.backends.cpu.microkernels.isa import InstructionSet
from moekit.quant.formats import BLOCK_FORMATS

PREFETCH_DISTANCE = 256


def emit_matmul(module: ir.Module, isa: InstructionSet, quant_type: str) -> None:
    """Emit `matmul_<quant_type>`, which multiplies rows of int8 activations by one packed panel.

    It sets `out[row * stride :][:PANEL_SIZE] = panel @ x[input_rows[row]]` for `num_rows` rows.
    """
    parameters = POINTER, POINTER, I64, POINTER, POINTER, I64, I64, POINTER, I64
    builder = IrEmitter(module, f"matmul_{quant_type}", *parameters)
    scales, codes, plane_stride, x, input_rows, num_rows, num_blocks, out, stride = (
        builder.arguments
    )
    floats = Vector(F32, isa.lanes)
    halves = Vector(I16, isa.lanes)
    columns = range(0, PANEL_SIZE, isa.lanes)
    scale_bytes = block_scale_bytes(quant_type)
    plane_bytes = block_plane_bytes(quant_type)

    def emit_prefetch(
        first_row: ir.Value, height: int, block_scales: ir.Value, planes: list[ir.Value]
    ) -> None:
        """A short tile waits on memory. A full one has time to fetch a plane of the next panel."""
        distance = PREFETCH_DISTANCE
        if height == isa.tile_rows:
            plane_index = builder.urem(builder.udiv(first_row, I64(height)), I64(NUM_PLANES))
            next_panel = builder.at(planes[0], num_blocks, plane_bytes)
            planes = [builder.at(next_panel, plane_stride, plane_index)]
            block_scales = builder.at(block_scales, num_blocks, scale_bytes)
            distance = 0
        for line in range(0, scale_bytes, CACHE_LINE):
            builder.prefetch(block_scales, distance + line)
        for line, plane in product(range(0, plane_bytes, CACHE_LINE), planes):
            builder.prefetch(plane, distance + line)

    def emit_tile(first_row: ir.Value, height: int) -> None:
        rows = range(height)
        sources = [builder.read(I64, builder.at(input_rows, first_row, 8), 8 * row) for row in rows]
        row_starts = [
            builder.at(x, builder.mul(source, num_blocks), ACT_BLOCK_BYTES) for source in sources
        ]
        outputs = [
            builder.at(out, builder.mul(builder.add(first_row, I64(row)), stride), 4)
            for row in rows
        ]
        for output, line in product(outputs, range(0, 4 * PANEL_SIZE, CACHE_LINE)):
            builder.prefetch(output, line)
        sums = {cell: builder.variable(floats(None)) for cell in product(rows, columns)}
        # Sums that cannot fit in registers are kept in memory, or LLVM would spill the dots.
        sums_in_memory = len(sums) > isa.num_accumulators
        if sums_in_memory:
            for total in sums.values():
                builder.compiler_barrier(total)

        with builder.loop(num_blocks) as block:
            block_scales = builder.at(scales, block, scale_bytes)
            block_codes = builder.at(codes, block, plane_bytes)
            planes = [builder.at(block_codes, plane_stride, plane) for plane in range(NUM_PLANES)]
            x_blocks = [builder.at(start, block, ACT_BLOCK_BYTES) for start in row_starts]
            emit_prefetch(first_row, height, block_scales, planes)
            for group in _get_column_groups(isa, height):
                if sums_in_memory:
                    builder.compiler_barrier()
                dots = _emit_block_dots(builder, isa, quant_type, planes, x_blocks, group)
                for col in group:
                    scale, *mins = (
                        isa.half_to_float(builder, builder.read(halves, block_scales, at + 2 * col))
                        for at in range(0, scale_bytes, SCALE_BYTES)
                    )
                    for row, x_block in enumerate(x_blocks):
                        x_scale = builder.splat(builder.read(F32, x_block, SCALE_OFFSET), isa.lanes)
                        total = builder.multiply_add(
                            builder.sitofp(dots[row, col], floats),
                            builder.fmul(scale, x_scale),
                            builder.load(sums[row, col]),
                        )
                        for minimum in mins:
                            x_sum = builder.splat(builder.read(F32, x_block, SUM_OFFSET), isa.lanes)
                            total = builder.multiply_add(minimum, x_sum, total)
                        builder.store(total, sums[row, col])
        for (row, col), total in sums.items():
            builder.write(builder.load(total), outputs[row], 4 * col)

    builder.loop_row_tiles(num_rows, isa.tile_rows, emit_tile)
    builder.ret_void()


def _emit_block_dots(
    builder: IrEmitter,
    isa: InstructionSet,
    quant_type: str,
    planes: list[ir.Value],
    x_blocks: list[ir.Value],
    columns: range,
) -> dict[tuple[int, int], ir.Value]:
    """Return vectors of int32 dot products over one block, by row and first column."""
    words = Vector(I32, isa.lanes)
    bits = BLOCK_FORMATS[quant_type].bits
    has_min = BLOCK_FORMATS[quant_type].has_min

    def load_weights(k_step: int, col: int) -> ir.Value:
        index, plane = divmod(k_step * bits // 8, NUM_PLANES)
        packed = builder.read(words, planes[plane], K_STEP_BYTES * index + 4 * col)
        if bits == 4:
            shifted = builder.lshr(packed, splat_constant(words, 4 * (k_step % 2)))
            packed = builder.and_(shifted, splat_constant(words, 0x0F0F0F0F))
        return isa.prepare_weights(builder, packed, bits)

    dots = dict.fromkeys(product(range(len(x_blocks)), columns), words(None))
    for run, first_step in enumerate(range(0, K_STEPS_PER_BLOCK, isa.accum_steps(bits))):
        zero_point_terms = [
            builder.splat(builder.read(I32, x_block, ZERO_POINT_OFFSET + 4 * run), isa.lanes)
            for x_block in x_blocks
        ]
        # Codes that count up from a min have no zero point to cancel.
        totals = {
            (row, col): words(None) if has_min else zero_point_terms[row] for row, col in dots
        }
        for k_step in range(first_step, first_step + isa.accum_steps(bits)):
            weights = {col: load_weights(k_step, col) for col in columns}
            for row, x_block in enumerate(x_blocks):
                values = builder.splat(builder.read(I32, x_block, 4 * k_step), isa.lanes)
                for col in columns:
                    totals[row, col] = isa.dot(builder, totals[row, col], weights[col], values)
        dots = {
            cell: builder.add(dots[cell], isa.sum_to_int32(builder, totals[cell])) for cell in dots
        }
    return dots


def emit_int16_matmul(module: ir.Module, isa: InstructionSet) -> None:
    """Emit `matmul_int16`, which multiplies rows by one panel of the KV cache's keys or values.

    It sets `out[row * stride :][:PANEL_SIZE] = panel @ x[row * x_stride :][: 2 * num_k_steps]` in
    int32, or adds to `out` if `accumulate` is not zero. `num_k_steps` must be even. Meanwhile, it
    prefetches as many bytes as the panel has from the `NUM_PLANES` addresses in `prefetch_ptrs`,
    and advances them.
    """
    parameters = POINTER, I64, POINTER, I64, I64, POINTER, I64, I64, POINTER
    builder = IrEmitter(module, "matmul_int16", *parameters)
    panel, num_k_steps, x, x_stride, num_rows, out, stride, accumulate, prefetch_ptrs = (
        builder.arguments
    )
    words = Vector(I32, isa.lanes)
    shorts = Vector(I16, 2 * isa.lanes)
    accumulate = builder.icmp_signed("!=", accumulate, I64(0))
    streams = [builder.read(POINTER, prefetch_ptrs, 8 * stream) for stream in range(NUM_PLANES)]
    stream_step_bytes = K_STEP_BYTES // NUM_PLANES

    def emit_tile(first_row: ir.Value, height: int) -> None:
        indices = [builder.add(first_row, I64(row)) for row in range(height)]
        inputs = [builder.at(x, builder.mul(index, x_stride), 2) for index in indices]
        outputs = [builder.at(out, builder.mul(index, stride), 4) for index in indices]
        groups = _get_column_groups(isa, height)
        for group_index, group in enumerate(groups):
            sums = {cell: builder.variable(words(None)) for cell in product(range(height), group)}
            with builder.if_then(accumulate):
                for (row, col), total in sums.items():
                    builder.store(builder.read(words, outputs[row], 4 * col), total)
            with builder.loop(num_k_steps, 2) as even_step:
                for stream in streams[group_index :: len(groups)]:
                    builder.prefetch(builder.at(stream, even_step, stream_step_bytes), 0)
                for k_step in (even_step, builder.add(even_step, I64(1))):
                    line = builder.at(panel, k_step, K_STEP_BYTES)
                    operands = {col: builder.read(shorts, line, 4 * col) for col in group}
                    for row, x_row in enumerate(inputs):
                        pair = builder.read(I32, builder.at(x_row, k_step, 4))
                        pairs = builder.bitcast_lanes(builder.splat(pair, isa.lanes), I16)
                        for col in group:
                            total = builder.load(sums[row, col])
                            total = isa.pair_dot(builder, total, operands[col], pairs)
                            builder.store(total, sums[row, col])
            for (row, col), total in sums.items():
                builder.write(builder.load(total), outputs[row], 4 * col)

    builder.loop_row_tiles(num_rows, isa.tile_rows, emit_tile)
    for index, stream in enumerate(streams):
        builder.write(builder.at(stream, num_k_steps, stream_step_bytes), prefetch_ptrs, 8 * index)
    builder.ret_void()


def _get_column_groups(isa: InstructionSet, height: int) -> list[range]:
    """Cut a panel's columns into groups of as many vectors as the registers hold at this height."""
    width = isa.lanes * isa.num_column_vectors(height)
    return [range(first, first + width, isa.lanes) for first in range(0, PANEL_SIZE, width)]
