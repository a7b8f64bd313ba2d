"""A Numba type of sixteen floats.

Kernels write their sums with it, so each has one fixed order and needs no `fastmath`.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from moekit.ops.cpu.kernels.pointers import I32, call_intrinsic, primitive
from moekit.ops.cpu.kernels.registry import compiled
from moekit.ops.cpu.layout import ROUNDER

LANES = 16
FLOATS, WORDS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(I32, LANES)
SHORTS = ir.VectorType(ir.IntType(16), LANES)
LOG2_E = 1.4426950408889634
LOWEST = -3e38
EXP2_TERMS = (1.8775767e-3, 8.9893397e-3, 5.5826318e-2, 2.4015361e-1, 6.9315308e-1, 1.0)
"""A polynomial for 2**x between 0 and 1, highest power first."""

Vector = Any


class VectorType(types.Type):
    pass


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: VectorType) -> None:
        super().__init__(manager, kind, FLOATS)


vector = VectorType("vector")


def _constant(value: float, kind: ir.VectorType = FLOATS) -> ir.Constant:
    return kind([value] * LANES)


def spread(b: ir.IRBuilder, value: ir.Value, kind: ir.VectorType = FLOATS) -> ir.Value:
    """A vector as it is, or a scalar in every lane."""
    if value.type == kind:
        return value
    if value.type != kind.element:
        value = b.fptrunc(value, kind.element) if kind == FLOATS else b.trunc(value, I32)
    return b.shuffle_vector(b.insert_element(kind(None), value, I32(0)), kind(None), WORDS(None))


def _define_operator(function: Callable[..., Any], instruction: str) -> None:
    def typer(left: Any, right: Any) -> Any:
        return vector if vector in (left, right) else None

    def lower(context: Any, b: Any, signature: Any, values: Any) -> Any:
        return getattr(b, instruction)(*(spread(b, value) for value in values))

    type_callable(function)(lambda _: typer)
    for kinds in ((VectorType, VectorType), (VectorType, types.Float), (types.Float, VectorType)):
        lower_builtin(function, *kinds)(lower)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define_operator(getattr(operator, _name), _instruction)
    _define_operator(getattr(operator, f"i{_name}"), _instruction)


def vector_at(b: ir.IRBuilder, pointer: ir.Value, index: ir.Value, kind: ir.Type) -> ir.Value:
    return b.bitcast(b.gep(pointer, [index]), kind.as_pointer())


@primitive(vector)
def splat(b: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return spread(b, value)


@primitive(vector)
def load(b: ir.IRBuilder, pointer: ir.Value, index: ir.Value) -> ir.Value:
    """Sixteen float32 values, or signed integers as floats."""
    if isinstance(pointer.type.pointee, ir.IntType):
        kind = ir.VectorType(pointer.type.pointee, LANES)
        return b.sitofp(b.load(vector_at(b, pointer, index, kind), align=1), FLOATS)
    return b.load(vector_at(b, pointer, index, FLOATS), align=4)


@primitive(types.void)
def store(b: ir.IRBuilder, pointer: ir.Value, index: ir.Value, value: ir.Value) -> None:
    """Write float32, or the nearest int16."""
    value = spread(b, value)
    if pointer.type.pointee == SHORTS.element:
        value = b.trunc(b.bitcast(b.fadd(value, _constant(ROUNDER)), WORDS), SHORTS)
    b.store(value, vector_at(b, pointer, index, value.type), align=2)


@primitive(vector)
def load_some(b: ir.IRBuilder, pointer: ir.Value, index: ir.Value, count: ir.Value) -> ir.Value:
    """Up to sixteen float32 or bf16 values, and zeros after `count` of them."""
    kind = ir.VectorType(pointer.type.pointee, LANES)
    source, result = vector_at(b, pointer, index, kind), cgutils.alloca_once(b, kind)
    with b.if_else(b.icmp_signed(">=", count, count.type(LANES)), likely=True) as (whole, part):
        with whole:
            b.store(b.load(source, align=2), result)
        with part:
            spare = cgutils.alloca_once_value(b, kind(None))
            cgutils.raw_memcpy(b, spare, source, count, 2 if kind == SHORTS else 4)
            b.store(b.load(spare), result)
    if kind == FLOATS:
        return b.load(result)
    return b.bitcast(b.shl(b.zext(b.load(result), WORDS), _constant(16, WORDS)), FLOATS)


@primitive(types.void)
def store_some(
    b: ir.IRBuilder, pointer: ir.Value, index: ir.Value, count: ir.Value, value: ir.Value
) -> None:
    """Write up to `count` lanes as float32, or as the nearest bf16 with ties to even."""
    if pointer.type.pointee == SHORTS.element:
        bits, sixteen = b.bitcast(value, WORDS), _constant(16, WORDS)
        half = b.add(b.and_(b.lshr(bits, sixteen), _constant(1, WORDS)), _constant(0x7FFF, WORDS))
        value = b.trunc(b.lshr(b.add(bits, half), sixteen), SHORTS)
    target = vector_at(b, pointer, index, value.type)
    with b.if_else(b.icmp_signed(">=", count, count.type(LANES)), likely=True) as (whole, part):
        with whole:
            b.store(value, target, align=2)
        with part:
            spare = cgutils.alloca_once_value(b, value)
            cgutils.raw_memcpy(b, target, spare, count, 2 if value.type == SHORTS else 4)


@primitive(vector)
def load_float16(b: ir.IRBuilder, pointer: ir.Value, index: ir.Value) -> ir.Value:
    """Finite ones, widened without the hardware that some processors lack."""
    halves = b.sext(b.load(vector_at(b, pointer, index, SHORTS), align=2), WORDS)
    moved = b.and_(b.shl(halves, _constant(13, WORDS)), _constant(0x8FFFE000, WORDS))
    return b.fmul(b.bitcast(moved, FLOATS), _constant(2.0**112))


@primitive(vector)
def bit_field(b: ir.IRBuilder, pointer: ir.Value, first: ir.Value, bits: ir.Value) -> ir.Value:
    """So many bits of each of sixteen 32-bit words, as a whole number."""
    words = b.load(b.bitcast(pointer, WORDS.as_pointer()), align=4)
    mask = b.sub(b.shl(bits.type(1), bits), bits.type(1))
    field = b.and_(b.lshr(words, spread(b, first, WORDS)), spread(b, mask, WORDS))
    return b.sitofp(field, FLOATS)


@primitive(vector)
def multiply_add(b: ir.IRBuilder, x: ir.Value, y: ir.Value, z: ir.Value) -> ir.Value:
    return fused(b, spread(b, x), spread(b, y), spread(b, z))


def fused(b: ir.IRBuilder, *operands: ir.Value) -> ir.Value:
    return call_intrinsic(b, f"llvm.fmuladd.v{LANES}f32", FLOATS, *operands)


@primitive(vector)
def maximum(b: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    return _maximum(b, spread(b, x), spread(b, y))


def _maximum(b: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    return b.select(b.fcmp_ordered(">", x, y), x, y)


@primitive(vector)
def clamp(b: ir.IRBuilder, x: ir.Value, bound: ir.Value) -> ir.Value:
    """Within `bound` of zero. NaN stays NaN."""
    bound = spread(b, bound)
    return _maximum(b, b.fneg(bound), b.select(b.fcmp_ordered("<", bound, x), bound, x))


@primitive(types.float32)
def first_lane(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return b.extract_element(x, I32(0))


def _fold(b: ir.IRBuilder, x: ir.Value, join: Callable[..., ir.Value]) -> ir.Value:
    for distance in (8, 4, 2, 1):
        x = join(x, b.shuffle_vector(x, x, WORDS([lane ^ distance for lane in range(LANES)])))
    return b.extract_element(x, I32(0))


@primitive(types.float32)
def lane_sum(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return _fold(b, x, b.fadd)


@primitive(types.float32)
def lane_max(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return _fold(b, x, lambda left, right: _maximum(b, left, right))


@primitive(vector)
def keep(
    b: ir.IRBuilder, x: ir.Value, start: ir.Value, stop: ir.Value, other: ir.Value
) -> ir.Value:
    """The lanes of `x` from `start` up to `stop`, and `other` in the rest."""
    lanes = WORDS(list(range(LANES)))
    inside = b.and_(
        b.icmp_signed(">=", lanes, spread(b, start, WORDS)),
        b.icmp_signed("<", lanes, spread(b, stop, WORDS)),
    )
    return b.select(inside, x, spread(b, other))


@primitive(vector)
def exp2(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """`2**x` for `x` up to 127. It is exactly 1 at 0, and exactly 0 below -126."""
    x = _maximum(b, _constant(-127), spread(b, x))
    whole = call_intrinsic(b, f"llvm.floor.v{LANES}f32", FLOATS, x)
    part, total = b.fsub(x, whole), _constant(EXP2_TERMS[0])
    for term in EXP2_TERMS[1:]:
        total = fused(b, total, part, _constant(term))
    exponent = b.bitcast(b.fadd(whole, _constant(ROUNDER + 127)), WORDS)
    return b.fmul(total, b.bitcast(b.shl(exponent, _constant(23, WORDS)), FLOATS))


@compiled
def sigmoid(x: Vector) -> Vector:
    return 1.0 / (1.0 + exp2(maximum(-87.0, x) * -LOG2_E))
