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

from moekit.backends.cpu.kernels.intrinsics import I32, call_intrinsic, llvm_primitive
from moekit.backends.cpu.kernels.registry import kernel_helper
from moekit.backends.cpu.layout import ROUNDING_MAGIC

LANES = 16
FLOAT_VECTOR, WORDS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(I32, LANES)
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
        super().__init__(manager, kind, FLOAT_VECTOR)


vector = VectorType("vector")


def _constant(value: float, kind: ir.VectorType = FLOAT_VECTOR) -> ir.Constant:
    return kind([value] * LANES)


def emit_splat(b: ir.IRBuilder, value: ir.Value, kind: ir.VectorType = FLOAT_VECTOR) -> ir.Value:
    """A vector as it is, or a scalar in every lane."""
    if value.type == kind:
        return value
    if value.type != kind.element:
        value = b.fptrunc(value, kind.element) if kind == FLOAT_VECTOR else b.trunc(value, I32)
    return b.shuffle_vector(b.insert_element(kind(None), value, I32(0)), kind(None), WORDS(None))


def _define_operator(function: Callable[..., Any], instruction: str) -> None:
    def typer(left: Any, right: Any) -> Any:
        return vector if vector in (left, right) else None

    def lower(context: Any, b: Any, signature: Any, values: Any) -> Any:
        return getattr(b, instruction)(*(emit_splat(b, value) for value in values))

    type_callable(function)(lambda _: typer)
    for kinds in ((VectorType, VectorType), (VectorType, types.Float), (types.Float, VectorType)):
        lower_builtin(function, *kinds)(lower)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define_operator(getattr(operator, _name), _instruction)
    _define_operator(getattr(operator, f"i{_name}"), _instruction)


def vector_ptr(b: ir.IRBuilder, pointer: ir.Value, index: ir.Value, kind: ir.Type) -> ir.Value:
    return b.bitcast(b.gep(pointer, [index]), kind.as_pointer())


@llvm_primitive(vector)
def splat(b: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return emit_splat(b, value)


@llvm_primitive(vector)
def load(b: ir.IRBuilder, pointer: ir.Value, index: ir.Value) -> ir.Value:
    """Sixteen float32 values, or signed integers as floats."""
    if isinstance(pointer.type.pointee, ir.IntType):
        kind = ir.VectorType(pointer.type.pointee, LANES)
        return b.sitofp(b.load(vector_ptr(b, pointer, index, kind), align=1), FLOAT_VECTOR)
    return b.load(vector_ptr(b, pointer, index, FLOAT_VECTOR), align=4)


@llvm_primitive(types.void)
def store(b: ir.IRBuilder, pointer: ir.Value, index: ir.Value, value: ir.Value) -> None:
    """Write float32, or the nearest int16."""
    value = emit_splat(b, value)
    if pointer.type.pointee == SHORTS.element:
        value = b.trunc(b.bitcast(b.fadd(value, _constant(ROUNDING_MAGIC)), WORDS), SHORTS)
    b.store(value, vector_ptr(b, pointer, index, value.type), align=2)


@llvm_primitive(vector)
def load_partial(b: ir.IRBuilder, pointer: ir.Value, index: ir.Value, count: ir.Value) -> ir.Value:
    """Up to sixteen float32 or bf16 values, and zeros after `count` of them."""
    kind = ir.VectorType(pointer.type.pointee, LANES)
    source, result = vector_ptr(b, pointer, index, kind), cgutils.alloca_once(b, kind)
    with b.if_else(b.icmp_signed(">=", count, count.type(LANES)), likely=True) as (whole, part):
        with whole:
            b.store(b.load(source, align=2), result)
        with part:
            spare = cgutils.alloca_once_value(b, kind(None))
            cgutils.raw_memcpy(b, spare, source, count, 2 if kind == SHORTS else 4)
            b.store(b.load(spare), result)
    if kind == FLOAT_VECTOR:
        return b.load(result)
    return b.bitcast(b.shl(b.zext(b.load(result), WORDS), _constant(16, WORDS)), FLOAT_VECTOR)


@llvm_primitive(types.void)
def store_partial(
    b: ir.IRBuilder, pointer: ir.Value, index: ir.Value, count: ir.Value, value: ir.Value
) -> None:
    """Write up to `count` lanes as float32, or as the nearest bf16 with ties to even."""
    if pointer.type.pointee == SHORTS.element:
        bits, sixteen = b.bitcast(value, WORDS), _constant(16, WORDS)
        half = b.add(b.and_(b.lshr(bits, sixteen), _constant(1, WORDS)), _constant(0x7FFF, WORDS))
        value = b.trunc(b.lshr(b.add(bits, half), sixteen), SHORTS)
    target = vector_ptr(b, pointer, index, value.type)
    with b.if_else(b.icmp_signed(">=", count, count.type(LANES)), likely=True) as (whole, part):
        with whole:
            b.store(value, target, align=2)
        with part:
            spare = cgutils.alloca_once_value(b, value)
            cgutils.raw_memcpy(b, target, spare, count, 2 if value.type == SHORTS else 4)


@llvm_primitive(vector)
def load_float16(b: ir.IRBuilder, pointer: ir.Value, index: ir.Value) -> ir.Value:
    """Finite ones, widened without the hardware that some processors lack."""
    halves = b.sext(b.load(vector_ptr(b, pointer, index, SHORTS), align=2), WORDS)
    moved = b.and_(b.shl(halves, _constant(13, WORDS)), _constant(0x8FFFE000, WORDS))
    return b.fmul(b.bitcast(moved, FLOAT_VECTOR), _constant(2.0**112))


@llvm_primitive(vector)
def extract_bits(b: ir.IRBuilder, pointer: ir.Value, first: ir.Value, bits: ir.Value) -> ir.Value:
    """So many bits of each of sixteen 32-bit words, as a whole number."""
    words = b.load(b.bitcast(pointer, WORDS.as_pointer()), align=4)
    mask = b.sub(b.shl(bits.type(1), bits), bits.type(1))
    field = b.and_(b.lshr(words, emit_splat(b, first, WORDS)), emit_splat(b, mask, WORDS))
    return b.sitofp(field, FLOAT_VECTOR)


@llvm_primitive(vector)
def multiply_add(b: ir.IRBuilder, x: ir.Value, y: ir.Value, z: ir.Value) -> ir.Value:
    return emit_fma(b, emit_splat(b, x), emit_splat(b, y), emit_splat(b, z))


def emit_fma(b: ir.IRBuilder, *operands: ir.Value) -> ir.Value:
    return call_intrinsic(b, f"llvm.fmuladd.v{LANES}f32", FLOAT_VECTOR, *operands)


@llvm_primitive(vector)
def maximum(b: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    return _maximum(b, emit_splat(b, x), emit_splat(b, y))


def _maximum(b: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    return b.select(b.fcmp_ordered(">", x, y), x, y)


@llvm_primitive(vector)
def clamp(b: ir.IRBuilder, x: ir.Value, bound: ir.Value) -> ir.Value:
    """Within `bound` of zero. NaN stays NaN."""
    bound = emit_splat(b, bound)
    return _maximum(b, b.fneg(bound), b.select(b.fcmp_ordered("<", bound, x), bound, x))


@llvm_primitive(types.float32)
def first_lane(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return b.extract_element(x, I32(0))


def _fold(b: ir.IRBuilder, x: ir.Value, join: Callable[..., ir.Value]) -> ir.Value:
    for distance in (8, 4, 2, 1):
        x = join(x, b.shuffle_vector(x, x, WORDS([lane ^ distance for lane in range(LANES)])))
    return b.extract_element(x, I32(0))


@llvm_primitive(types.float32)
def lane_sum(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return _fold(b, x, b.fadd)


@llvm_primitive(types.float32)
def lane_max(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return _fold(b, x, lambda left, right: _maximum(b, left, right))


@llvm_primitive(vector)
def mask_lanes(
    b: ir.IRBuilder, x: ir.Value, start: ir.Value, stop: ir.Value, other: ir.Value
) -> ir.Value:
    """The lanes of `x` from `start` up to `stop`, and `other` in the rest."""
    lanes = WORDS(list(range(LANES)))
    inside = b.and_(
        b.icmp_signed(">=", lanes, emit_splat(b, start, WORDS)),
        b.icmp_signed("<", lanes, emit_splat(b, stop, WORDS)),
    )
    return b.select(inside, x, emit_splat(b, other))


@llvm_primitive(vector)
def exp2(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """`2**x` for `x` up to 127. It is exactly 1 at 0, and exactly 0 below -126."""
    x = _maximum(b, _constant(-127), emit_splat(b, x))
    whole = call_intrinsic(b, f"llvm.floor.v{LANES}f32", FLOAT_VECTOR, x)
    part, total = b.fsub(x, whole), _constant(EXP2_TERMS[0])
    for term in EXP2_TERMS[1:]:
        total = emit_fma(b, total, part, _constant(term))
    exponent = b.bitcast(b.fadd(whole, _constant(ROUNDING_MAGIC + 127)), WORDS)
    return b.fmul(total, b.bitcast(b.shl(exponent, _constant(23, WORDS)), FLOAT_VECTOR))


@kernel_helper
def sigmoid(x: Vector) -> Vector:
    return 1.0 / (1.0 + exp2(maximum(-87.0, x) * -LOG2_E))
