"""The two matrix products: blocks of weights by activations, and attention's int16 pairs.

A row's arithmetic is the same in a tile of any height.
"""

from itertools import product

from llvmlite import ir

from moekit.backends.cpu.layout import (
    ACT_BLOCK_BYTES,
    CACHE_LINE,
    K_STEP_BYTES,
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
STEPS = 8


def emit_matmul(module: ir.Module, form: InstructionSet, kind: str) -> None:
    """`multiply(scales, codes, plane_stride, x, order, count, blocks, out, stride)`

    Sets `out[r * stride:][:PANEL] = panel @ x[order[r]]` for each `r` below `count`.
    """
    parameters = POINTER, POINTER, I64, POINTER, POINTER, I64, I64, POINTER, I64
    e = IrEmitter(module, f"multiply_{kind}", *parameters)
    scales, codes, plane_stride, x, order, count, blocks, out, stride = e.arguments
    floats, columns = Vector(F32, form.lanes), range(0, PANEL_SIZE, form.lanes)

    def prefetch(
        first: ir.Value, rows: int, block_scales: ir.Value, planes: list[ir.Value]
    ) -> None:
        """A short tile waits on memory. A tall one has time to fetch a plane of the next panel."""
        distance = PREFETCH_DISTANCE
        if rows == form.tile_rows:
            turn = e.urem(e.udiv(first, I64(rows)), I64(NUM_PLANES))
            planes = [e.at(e.at(planes[0], blocks, block_plane_bytes(kind)), plane_stride, turn)]
            block_scales, distance = e.at(block_scales, blocks, block_scale_bytes(kind)), 0
        for line in range(0, block_scale_bytes(kind), CACHE_LINE):
            e.prefetch(block_scales, distance + line)
        for line, plane in product(range(0, block_plane_bytes(kind), CACHE_LINE), planes):
            e.prefetch(plane, distance + line)

    def tile(first: ir.Value, rows: int) -> None:
        sources = [e.read(I64, e.at(order, first, 8), 8 * r) for r in range(rows)]
        starts = [e.at(x, e.mul(source, blocks), ACT_BLOCK_BYTES) for source in sources]
        outputs = [e.at(out, e.mul(e.add(first, I64(r)), stride), 4) for r in range(rows)]
        for output, line in product(outputs, range(0, 4 * PANEL_SIZE, CACHE_LINE)):
            e.prefetch(output, line)
        sums = {cell: e.variable(floats(None)) for cell in product(range(rows), columns)}
        # Where the sums cannot stay in registers, LLVM would spill the dot products instead.
        crowded = len(sums) > form.num_accumulators
        for total in sums.values() if crowded else ():
            e.compiler_barrier(total)
        with e.loop(blocks) as block:
            block_scales = e.at(scales, block, block_scale_bytes(kind))
            block_codes = e.at(codes, block, block_plane_bytes(kind))
            planes = [e.at(block_codes, plane_stride, plane) for plane in range(NUM_PLANES)]
            inputs = [e.at(start, block, ACT_BLOCK_BYTES) for start in starts]
            prefetch(first, rows, block_scales, planes)
            for group in _column_groups(form, rows):
                if crowded:
                    e.compiler_barrier()
                dots = _block_dots(e, form, kind, planes, inputs, group)
                for c in group:
                    scale, *minima = (
                        form.half_to_float(
                            e, e.read(Vector(I16, form.lanes), block_scales, at + 2 * c)
                        )
                        for at in range(0, block_scale_bytes(kind), SCALE_BYTES)
                    )
                    for r, row in enumerate(inputs):
                        row_scale = e.splat(e.read(F32, row, SCALE_OFFSET), form.lanes)
                        terms = e.sitofp(dots[r, c], floats), e.fmul(scale, row_scale)
                        total = e.multiply_add(*terms, e.load(sums[r, c]))
                        for minimum in minima:
                            row_sum = e.splat(e.read(F32, row, SUM_OFFSET), form.lanes)
                            total = e.multiply_add(minimum, row_sum, total)
                        e.store(total, sums[r, c])
        for (r, c), total in sums.items():
            e.write(e.load(total), outputs[r], 4 * c)

    e.loop_row_tiles(count, form.tile_rows, tile)
    e.ret_void()


def _block_dots(
    e: IrEmitter,
    form: InstructionSet,
    kind: str,
    planes: list[ir.Value],
    inputs: list[ir.Value],
    columns: range,
) -> dict[tuple[int, int], ir.Value]:
    """The int32 dot products over one block, by row and first column of a vector."""
    words, bits = Vector(I32, form.lanes), BLOCK_FORMATS[kind].bits

    def load(step: int, column: int) -> ir.Value:
        turn, plane = divmod(step * bits // 8, NUM_PLANES)
        packed = e.read(words, planes[plane], K_STEP_BYTES * turn + 4 * column)
        if bits == 4:
            shifted = e.lshr(packed, splat_constant(words, 4 * (step % 2)))
            packed = e.and_(shifted, splat_constant(words, 0x0F0F0F0F))
        return form.prepare_weights(e, packed, bits)

    dots = dict.fromkeys(product(range(len(inputs)), columns), words(None))
    for run, first in enumerate(range(0, STEPS, form.accum_steps(bits))):
        starts = [
            e.splat(e.read(I32, row, ZERO_POINT_OFFSET + 4 * run), form.lanes) for row in inputs
        ]
        # Codes that count up from a minimum have no zero point to cancel.
        totals = {
            (r, c): words(None) if BLOCK_FORMATS[kind].has_min else starts[r] for r, c in dots
        }
        for step in range(first, first + form.accum_steps(bits)):
            operands = {c: load(step, c) for c in columns}
            for r, row in enumerate(inputs):
                four = e.splat(e.read(I32, row, 4 * step), form.lanes)
                for c in columns:
                    totals[r, c] = form.dot(e, totals[r, c], operands[c], four)
        dots = {cell: e.add(dots[cell], form.sum_to_int32(e, totals[cell])) for cell in dots}
    return dots


def emit_int16_matmul(module: ir.Module, form: InstructionSet) -> None:
    """`pairs(panel, steps, x, x_stride, count, out, stride, keep, ahead)`

    Sets `out[r * stride:][:PANEL] = panel @ x[r * x_stride:][:2 * steps]` in integers, on top of
    what `out` holds if `keep` is not zero. `steps` is even. Meanwhile it prefetches as many bytes
    as the panel has, from the `PLANES` addresses in `ahead`, and moves those on.
    """
    e = IrEmitter(module, "pairs", POINTER, I64, POINTER, I64, I64, POINTER, I64, I64, POINTER)
    panel, steps, x, x_stride, count, out, stride, keep, ahead = e.arguments
    words, shorts = Vector(I32, form.lanes), Vector(I16, 2 * form.lanes)
    keep = e.icmp_signed("!=", keep, I64(0))
    streams = [e.read(POINTER, ahead, 8 * stream) for stream in range(NUM_PLANES)]

    def tile(first: ir.Value, rows: int) -> None:
        places = [e.add(first, I64(r)) for r in range(rows)]
        inputs = [e.at(x, e.mul(place, x_stride), 2) for place in places]
        outputs = [e.at(out, e.mul(place, stride), 4) for place in places]
        groups = _column_groups(form, rows)
        for index, group in enumerate(groups):
            sums = {cell: e.variable(words(None)) for cell in product(range(rows), group)}
            with e.if_then(keep):
                for (r, c), total in sums.items():
                    e.store(e.read(words, outputs[r], 4 * c), total)
            with e.loop(steps, 2) as even:
                for stream in streams[index :: len(groups)]:
                    e.prefetch(e.at(stream, even, K_STEP_BYTES // NUM_PLANES), 0)
                for step in (even, e.add(even, I64(1))):
                    line = e.at(panel, step, K_STEP_BYTES)
                    operands = {c: e.read(shorts, line, 4 * c) for c in group}
                    for r, row in enumerate(inputs):
                        two = e.bitcast_lanes(
                            e.splat(e.read(I32, e.at(row, step, 4)), form.lanes), I16
                        )
                        for c in group:
                            total = form.pair_dot(e, e.load(sums[r, c]), operands[c], two)
                            e.store(total, sums[r, c])
            for (r, c), total in sums.items():
                e.write(e.load(total), outputs[r], 4 * c)

    e.loop_row_tiles(count, form.tile_rows, tile)
    for index, stream in enumerate(streams):
        e.write(e.at(stream, steps, K_STEP_BYTES // NUM_PLANES), ahead, 8 * index)
    e.ret_void()


def _column_groups(form: InstructionSet, rows: int) -> list[range]:
    """A panel's columns, cut into as many vectors as the registers hold at this height."""
    width = form.lanes * form.num_column_vectors(rows)
    return [range(first, first + width, form.lanes) for first in range(0, PANEL_SIZE, width)]
