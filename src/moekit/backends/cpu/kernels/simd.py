"""A SIMD vector of sixteen floats as a Numba type, and its operations.

Kernels write their reductions with it, so each has one fixed order and needs no `fastmath`.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from moekit.backends.cpu.kernels.intrinsics import call_intrinsic, llvm_primitive
from moekit.backends.cpu.kernels.registry import kernel_helper
from moekit.backends.cpu.layout import ROUNDING_MAGIC
from moekit.backends.cpu.microkernels.emitter import I32

LANES = 16
FLOAT_VECTOR = ir.VectorType(ir.FloatType(), LANES)
WORDS = ir.VectorType(I32, LANES)
SHORTS = ir.VectorType(ir.IntType(16), LANES)
LOG2_E = 1.4426950408889634
LOWEST = -3e38
EXP2_TERMS = (1.8775767e-3, 8.9893397e-3, 5.5826318e-2, 2.4015361e-1, 6.9315308e-1, 1.0)
"""This polynomial approximates 2**x between 0 and 1. The highest power comes first."""

Vector = Any


class VectorType(types.Type):
    """The Numba type of a vector, which supports `+`, `-`, `*` and `/` with floats too."""


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: VectorType) -> None:
        super().__init__(manager, numba_type, FLOAT_VECTOR)


vector = VectorType("vector")


def _constant(value: float, llvm_type: ir.VectorType = FLOAT_VECTOR) -> ir.Constant:
    return llvm_type([value] * LANES)


def emit_splat(
    builder: ir.IRBuilder, value: ir.Value, llvm_type: ir.VectorType = FLOAT_VECTOR
) -> ir.Value:
    """Broadcast a scalar to every lane, or return a vector unchanged."""
    if value.type == llvm_type:
        return value
    if value.type != llvm_type.element:
        value = (
            builder.fptrunc(value, llvm_type.element)
            if llvm_type == FLOAT_VECTOR
            else builder.trunc(value, I32)
        )
    first = builder.insert_element(llvm_type(None), value, I32(0))
    return builder.shuffle_vector(first, llvm_type(None), WORDS(None))


def _define_operator(function: Callable[..., Any], instruction: str) -> None:
    def typer(left: Any, right: Any) -> Any:
        return vector if vector in (left, right) else None

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return getattr(builder, instruction)(*(emit_splat(builder, value) for value in values))

    type_callable(function)(lambda _: typer)
    for operand_types in (
        (VectorType, VectorType),
        (VectorType, types.Float),
        (types.Float, VectorType),
    ):
        lower_builtin(function, *operand_types)(lower)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define_operator(getattr(operator, _name), _instruction)
    _define_operator(getattr(operator, f"i{_name}"), _instruction)


def vector_ptr(
    builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value, llvm_type: ir.Type
) -> ir.Value:
    return builder.bitcast(builder.gep(pointer, [index]), llvm_type.as_pointer())


@llvm_primitive(vector)
def splat(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return emit_splat(builder, value)


@llvm_primitive(vector)
def load(builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value) -> ir.Value:
    """Load sixteen float32 values, or convert sixteen signed integers to floats."""
    if isinstance(pointer.type.pointee, ir.IntType):
        llvm_type = ir.VectorType(pointer.type.pointee, LANES)
        integers = builder.load(vector_ptr(builder, pointer, index, llvm_type), align=1)
        return builder.sitofp(integers, FLOAT_VECTOR)
    return builder.load(vector_ptr(builder, pointer, index, FLOAT_VECTOR), align=4)


@llvm_primitive(types.void)
def store(builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value, value: ir.Value) -> None:
    """Store sixteen float32 values, or round them to nearest if the pointer is to int16."""
    value = emit_splat(builder, value)
    if pointer.type.pointee == SHORTS.element:
        shifted = builder.fadd(value, _constant(ROUNDING_MAGIC))
        value = builder.trunc(builder.bitcast(shifted, WORDS), SHORTS)
    builder.store(value, vector_ptr(builder, pointer, index, value.type), align=2)


@llvm_primitive(vector)
def load_partial(
    builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value, count: ir.Value
) -> ir.Value:
    """Load up to `count` float32 or bf16 values, and fill any other lanes with zeros."""
    llvm_type = ir.VectorType(pointer.type.pointee, LANES)
    source = vector_ptr(builder, pointer, index, llvm_type)
    result = cgutils.alloca_once(builder, llvm_type)
    is_whole = builder.icmp_signed(">=", count, count.type(LANES))
    with builder.if_else(is_whole, likely=True) as (whole, part):
        with whole:
            builder.store(builder.load(source, align=2), result)
        with part:
            staging = cgutils.alloca_once_value(builder, llvm_type(None))
            cgutils.raw_memcpy(builder, staging, source, count, 2 if llvm_type == SHORTS else 4)
            builder.store(builder.load(staging), result)
    if llvm_type == FLOAT_VECTOR:
        return builder.load(result)
    words = builder.zext(builder.load(result), WORDS)
    return builder.bitcast(builder.shl(words, _constant(16, WORDS)), FLOAT_VECTOR)


@llvm_primitive(types.void)
def store_partial(
    builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value, count: ir.Value, value: ir.Value
) -> None:
    """Store up to `count` lanes as float32, or as the nearest bf16 with ties to even."""
    if pointer.type.pointee == SHORTS.element:
        bits = builder.bitcast(value, WORDS)
        sixteen = _constant(16, WORDS)
        is_odd = builder.and_(builder.lshr(bits, sixteen), _constant(1, WORDS))
        half = builder.add(is_odd, _constant(0x7FFF, WORDS))
        value = builder.trunc(builder.lshr(builder.add(bits, half), sixteen), SHORTS)
    target = vector_ptr(builder, pointer, index, value.type)
    is_whole = builder.icmp_signed(">=", count, count.type(LANES))
    with builder.if_else(is_whole, likely=True) as (whole, part):
        with whole:
            builder.store(value, target, align=2)
        with part:
            staging = cgutils.alloca_once_value(builder, value)
            cgutils.raw_memcpy(builder, target, staging, count, 2 if value.type == SHORTS else 4)


@llvm_primitive(vector)
def load_float16(builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value) -> ir.Value:
    """Load sixteen finite float16 values, without the instructions that some processors lack."""
    halves = builder.sext(builder.load(vector_ptr(builder, pointer, index, SHORTS), align=2), WORDS)
    moved = builder.and_(builder.shl(halves, _constant(13, WORDS)), _constant(0x8FFFE000, WORDS))
    return builder.fmul(builder.bitcast(moved, FLOAT_VECTOR), _constant(2.0**112))


@llvm_primitive(vector)
def extract_bits(
    builder: ir.IRBuilder, pointer: ir.Value, first: ir.Value, bits: ir.Value
) -> ir.Value:
    """Load sixteen 32-bit words, and convert their `bits` bits from bit `first` to floats."""
    words = builder.load(builder.bitcast(pointer, WORDS.as_pointer()), align=4)
    mask = builder.sub(builder.shl(bits.type(1), bits), bits.type(1))
    shifted = builder.lshr(words, emit_splat(builder, first, WORDS))
    field = builder.and_(shifted, emit_splat(builder, mask, WORDS))
    return builder.sitofp(field, FLOAT_VECTOR)


@llvm_primitive(vector)
def multiply_add(builder: ir.IRBuilder, x: ir.Value, y: ir.Value, z: ir.Value) -> ir.Value:
    return emit_fma(builder, emit_splat(builder, x), emit_splat(builder, y), emit_splat(builder, z))


def emit_fma(builder: ir.IRBuilder, *operands: ir.Value) -> ir.Value:
    return call_intrinsic(builder, f"llvm.fmuladd.v{LANES}f32", FLOAT_VECTOR, *operands)


@llvm_primitive(vector)
def maximum(builder: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    return _maximum(builder, emit_splat(builder, x), emit_splat(builder, y))


def _maximum(builder: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered(">", x, y), x, y)


@llvm_primitive(vector)
def clamp(builder: ir.IRBuilder, x: ir.Value, bound: ir.Value) -> ir.Value:
    """Clamp each lane to within `bound` of zero. NaN stays NaN."""
    bound = emit_splat(builder, bound)
    capped = builder.select(builder.fcmp_ordered("<", bound, x), bound, x)
    return _maximum(builder, builder.fneg(bound), capped)


@llvm_primitive(types.float32)
def first_lane(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return builder.extract_element(x, I32(0))


def _reduce(builder: ir.IRBuilder, x: ir.Value, join: Callable[..., ir.Value]) -> ir.Value:
    for distance in (8, 4, 2, 1):
        partners = WORDS([lane ^ distance for lane in range(LANES)])
        x = join(x, builder.shuffle_vector(x, x, partners))
    return builder.extract_element(x, I32(0))


@llvm_primitive(types.float32)
def lane_sum(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return _reduce(builder, x, builder.fadd)


@llvm_primitive(types.float32)
def lane_max(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return _reduce(builder, x, lambda left, right: _maximum(builder, left, right))


@llvm_primitive(vector)
def mask_lanes(
    builder: ir.IRBuilder, x: ir.Value, start: ir.Value, stop: ir.Value, other: ir.Value
) -> ir.Value:
    """Keep the lanes of `x` from `start` up to `stop`, and set the rest to `other`."""
    lanes = WORDS(list(range(LANES)))
    inside = builder.and_(
        builder.icmp_signed(">=", lanes, emit_splat(builder, start, WORDS)),
        builder.icmp_signed("<", lanes, emit_splat(builder, stop, WORDS)),
    )
    return builder.select(inside, x, emit_splat(builder, other))


@llvm_primitive(vector)
def exp2(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """Return `2**x` for `x` up to 127. It is exactly 1 at 0, and exactly 0 below -126."""
    x = _maximum(builder, _constant(-127), emit_splat(builder, x))
    whole = call_intrinsic(builder, f"llvm.floor.v{LANES}f32", FLOAT_VECTOR, x)
    fraction = builder.fsub(x, whole)
    total = _constant(EXP2_TERMS[0])
    for term in EXP2_TERMS[1:]:
        total = emit_fma(builder, total, fraction, _constant(term))
    exponent = builder.bitcast(builder.fadd(whole, _constant(ROUNDING_MAGIC + 127)), WORDS)
    power = builder.bitcast(builder.shl(exponent, _constant(23, WORDS)), FLOAT_VECTOR)
    return builder.fmul(total, power)


@kernel_helper
def sigmoid(x: Vector) -> Vector:
    return 1.0 / (1.0 + exp2(maximum(-87.0, x) * -LOG2_E))
