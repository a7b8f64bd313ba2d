"""The training kernels' arguments, which reach them as those in `ops/cpu/arguments.py` do."""

from typing import NamedTuple

from moekit.backends.cpu.kernel_args import (
    BytePtr,
    Float32Ptr,
    FunctionPtr,
    Int64Ptr,
    PackedWeightView,
)

TILE_ROWS, TILE_COLUMNS = 8, 32

GROUP_TILE_ROWS = 16
"""Each expert's rows are padded to this: oneDNN generates code for every new number of them."""

NORM_ROWS = 32
"""Rows whose share of a norm's gradient one task adds up."""


class DenseMatrix(NamedTuple):
    """A contiguous matrix of float32 or bf16, with no padding."""

    values: BytePtr
    width: int
    is_bf16: int


class ParallelForState(NamedTuple):
    """A kernel's tasks, for any number of threads to take in turns."""

    work: FunctionPtr
    arguments: Int64Ptr
    tasks: int
    turn: int
    claimed: Int64Ptr  # tasks, and then places in the scratch
    scratch: Float32Ptr
    scratch_stride: int


class DenseSwiGLUArgs(NamedTuple):
    z: DenseMatrix
    gates: Float32Ptr
    hidden: DenseMatrix
    d_hidden: DenseMatrix  # absent, with the rest, in the forward pass
    dz: DenseMatrix
    d_gates: Float32Ptr


class DenseCombineArgs(NamedTuple):
    rows: DenseMatrix
    places: Int64Ptr
    chosen: int
    out: DenseMatrix


class LoraOperands(NamedTuple):
    wide: DenseMatrix
    short: DenseMatrix
    factors: Float32Ptr  # [experts, rank, size]
    rank: int  # the short rows' width, padded to whole tiles
    size: int  # the wide rows', likewise


class GroupedShrinkArgs(NamedTuple):
    operands: LoraOperands
    owners: Int64Ptr


class GroupedExpandArgs(NamedTuple):
    operands: LoraOperands
    owners: Int64Ptr


class GroupedWgradArgs(NamedTuple):
    operands: LoraOperands
    ends: Int64Ptr


class RmsNormForwardArgs(NamedTuple):
    stream: DenseMatrix
    branch: DenseMatrix
    branch_scale: float
    weight: DenseMatrix
    eps: float
    total: DenseMatrix
    normed: DenseMatrix
    inverses: Float32Ptr  # of each row's RMS


class RmsNormBackwardArgs(NamedTuple):
    rows: int
    total: DenseMatrix
    inverses: Float32Ptr
    weight: DenseMatrix
    branch_scale: float
    d_total: DenseMatrix
    d_normed: DenseMatrix
    d_stream: DenseMatrix
    d_branch: DenseMatrix
    d_weight: DenseMatrix  # a row for each task


class RopeArgs(NamedTuple):
    halves: DenseMatrix  # a row for each half of each head
    heads: int
    turned: int
    rotations: DenseMatrix  # a row of cosines and a row of sines for each token
    direction: float
    out: DenseMatrix


class VarlenAttentionArgs(NamedTuple):
    qkv: DenseMatrix  # a row for each head of each token
    bounds: Int64Ptr
    heads: int
    kv_heads: int
    size: int  # of a head, padded
    window: int
    scale: float
    out: DenseMatrix  # in the backward pass, its gradient
    d_qkv: DenseMatrix  # absent in the forward pass


def attention_scratch_floats(longest: int, size: int) -> int:
    """Floats for keys, values, scores and their gradients, and three tiles of queries."""
    return (longest + TILE_COLUMNS) * (4 * size + 2 * TILE_COLUMNS) + 3 * size * TILE_COLUMNS


class CrossEntropyArgs(NamedTuple):
    logits: DenseMatrix  # which their gradient replaces
    targets: Int64Ptr
    weights: Float32Ptr
    scale: float
    losses: Float32Ptr


class DequantizeArgs(NamedTuple):
    weights: PackedWeightView
    matrix: int
    outputs: int
    inputs: int
    out: DenseMatrix  # [inputs, all outputs]
    first: int  # column
