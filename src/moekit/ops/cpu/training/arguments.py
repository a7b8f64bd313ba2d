"""The training kernels' arguments, which reach them as those in `ops/cpu/arguments.py` do."""

from typing import NamedTuple

from moekit.ops.cpu.arguments import Address, Bytes, Floats, Ints, Matrices

TILE_ROWS, TILE_COLUMNS = 8, 32

GROUP_TILE = 16
"""Each expert's rows are padded to this: oneDNN generates code for every new number of them."""

NORM_ROWS = 32
"""Rows whose share of a norm's gradient one task adds up."""


class Table(NamedTuple):
    """A contiguous matrix of float32 or bf16, with no padding."""

    values: Bytes
    width: int
    is_bf16: int


class Shared(NamedTuple):
    """A kernel's tasks, for any number of threads to take in turns."""

    work: Address
    arguments: Ints
    tasks: int
    turn: int
    claimed: Ints  # tasks, and then places in the scratch
    scratch: Floats
    scratch_stride: int


class Activate(NamedTuple):
    z: Table
    gates: Floats
    hidden: Table
    d_hidden: Table  # absent, with the rest, in the forward pass
    dz: Table
    d_gates: Floats


class Sum(NamedTuple):
    rows: Table
    places: Ints
    chosen: int
    out: Table


class Operands(NamedTuple):
    wide: Table
    short: Table
    factors: Floats  # [experts, rank, size]
    rank: int  # the short rows' width, padded to whole tiles
    size: int  # the wide rows', likewise


class Narrow(NamedTuple):
    operands: Operands
    owners: Ints


class Widen(NamedTuple):
    operands: Operands
    owners: Ints


class Outer(NamedTuple):
    operands: Operands
    ends: Ints


class Norm(NamedTuple):
    stream: Table
    branch: Table
    branch_scale: float
    weight: Table
    eps: float
    total: Table
    normed: Table
    inverses: Floats  # of each row's RMS


class NormBack(NamedTuple):
    rows: int
    total: Table
    inverses: Floats
    weight: Table
    branch_scale: float
    d_total: Table
    d_normed: Table
    d_stream: Table
    d_branch: Table
    d_weight: Table  # a row for each task


class Rotate(NamedTuple):
    halves: Table  # a row for each half of each head
    heads: int
    turned: int
    rotations: Table  # a row of cosines and a row of sines for each token
    direction: float
    out: Table


class Attention(NamedTuple):
    qkv: Table  # a row for each head of each token
    bounds: Ints
    heads: int
    kv_heads: int
    size: int  # of a head, padded
    window: int
    scale: float
    out: Table  # in the backward pass, its gradient
    d_qkv: Table  # absent in the forward pass


def attention_scratch(longest: int, size: int) -> int:
    """Floats for keys, values, scores and their gradients, and three tiles of queries."""
    return (longest + TILE_COLUMNS) * (4 * size + 2 * TILE_COLUMNS) + 3 * size * TILE_COLUMNS


class CrossEntropy(NamedTuple):
    logits: Table  # which their gradient replaces
    targets: Ints
    weights: Floats
    scale: float
    losses: Floats


class Expand(NamedTuple):
    weights: Matrices
    matrix: int
    outputs: int
    inputs: int
    out: Table  # [inputs, all outputs]
    first: int  # column
