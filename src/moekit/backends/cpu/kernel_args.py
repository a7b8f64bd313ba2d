"""Each kernel's arguments.

The recorder fills these tuples with arrays. A kernel receives the same tuple, in which every
array has become a bare pointer and an absent one a null pointer. Whatever changes between
steps, such as the number of rows, is read from an array.
"""

from typing import Annotated, NamedTuple

import numpy as np

Float32Ptr = Annotated[np.ndarray, "float32"]
Int16Ptr = Annotated[np.ndarray, "int16"]
Int64Ptr = Annotated[np.ndarray, "int64"]
BytePtr = Annotated[np.ndarray, "uint8"]

FunctionPtr = int
"""A compiled function: a tile of the instruction set in use."""


class RowBuffer(NamedTuple):
    """Activations. The columns from `width` up to a whole panel hold zeros."""

    values: Float32Ptr
    live: Int64Ptr
    width: int
    stride: int


class QuantizedRows(NamedTuple):
    """Rows of activations in blocks, and the tile that rounds them."""

    values: BytePtr
    blocks: int
    quantise: FunctionPtr


class PackedWeightView(NamedTuple):
    """A stack of packed matrices, and the tile that multiplies by one panel."""

    values: BytePtr
    stride: int
    slots: Int64Ptr  # each matrix's place; absent: its index
    panels: int
    blocks: int  # in a panel
    factor_bytes: int  # of one block
    plane_bytes: int
    multiply: FunctionPtr


class GroupTable(NamedTuple):
    """Choices sorted by the matrix that they need."""

    total: Int64Ptr
    table: Int64Ptr  # for each group: its matrix, its first place and its number of rows
    sources: Int64Ptr  # the row of the input that each place takes
    places: Int64Ptr  # the place of each (token, choice), or -1


class LoraDelta(NamedTuple):
    """An adapter's share of a product: its `b`, and what its `a` made of each place's input."""

    b: Float32Ptr  # [matrices, rank, padded outputs]
    rank: int  # 0 without an adapter
    projected: Float32Ptr  # [places, rank]


class EmbedArgs(NamedTuple):
    ids: Int64Ptr
    table: PackedWeightView
    scale: float
    out: RowBuffer


class RopeCosSinArgs(NamedTuple):
    positions: Int64Ptr
    frequencies: Float32Ptr
    out: RowBuffer


class SelectArgs(NamedTuple):
    x: Float32Ptr  # whatever they hold, as 32-bit words
    stride: int
    wanted: Int64Ptr
    live: Int64Ptr
    out: Float32Ptr


class AddRmsNormArgs(NamedTuple):
    stream: RowBuffer
    branch: RowBuffer
    branch_scale: float
    weight: Float32Ptr
    eps: float
    total: RowBuffer
    normed: RowBuffer


class QuantizeArgs(NamedTuple):
    x: RowBuffer
    out: QuantizedRows


class LoraShrinkArgs(NamedTuple):
    a: Float32Ptr  # [matrices, rank, padded width]
    rank: int
    x: QuantizedRows
    groups: GroupTable
    out: Float32Ptr


class MatmulArgs(NamedTuple):
    weights: PackedWeightView
    correction: LoraDelta
    x: QuantizedRows
    groups: GroupTable
    bias: Float32Ptr
    scale: float
    out: RowBuffer


class SwiGLUArgs(NamedTuple):
    gate: PackedWeightView
    up: PackedWeightView
    gate_correction: LoraDelta
    up_correction: LoraDelta
    x: QuantizedRows
    groups: GroupTable
    out: QuantizedRows


class RouterLogitsArgs(NamedTuple):
    x: RowBuffer
    weight: Float32Ptr  # [experts, padded width]
    out: RowBuffer


class RoutingRules(NamedTuple):
    """One layer of a `Steering`."""

    values: BytePtr
    stride: int
    picks: Int64Ptr  # absent: no row is steered


class TopKArgs(NamedTuple):
    scores: RowBuffer
    chosen: int
    sigmoid: int
    renormalise: int
    bias: Float32Ptr
    passed_over: int
    rules: RoutingRules
    ids: Int64Ptr
    gates: RowBuffer


class GroupByExpertArgs(NamedTuple):
    live: Int64Ptr
    ids: Int64Ptr  # absent: every row goes to the only matrix
    chosen: int
    slots: Int64Ptr
    experts: int
    matrices: int
    out: GroupTable


class CombineArgs(NamedTuple):
    outputs: RowBuffer
    places: Int64Ptr
    gates: RowBuffer
    chosen: int
    onto: RowBuffer
    out: RowBuffer


class PagedAttentionState(NamedTuple):
    """A step's sequences, and one layer of their cache.

    One head's share of a page holds int16 keys as `[PAGE / PANEL, size / 2, PANEL, 2]`, int16
    values as `[size / PANEL, PAGE / 2, PANEL, 2]`, then a float32 scale for each key and value.
    """

    sequences: Int64Ptr
    bounds: Int64Ptr
    positions: Int64Ptr
    page_bounds: Int64Ptr
    pages: Int64Ptr
    cache: BytePtr
    page_bytes: int
    head_bytes: int
    kv_heads: int
    group: int  # query heads for each key-value head
    head_size: int
    size: int  # the head size, padded
    window: int
    capacity: int  # tokens in the largest step
    queries: Int16Ptr  # [kv_heads, capacity, group, size]
    query_scales: Float32Ptr


class QkNormArgs(NamedTuple):
    qkv: RowBuffer
    first: int
    columns: int
    weight: Float32Ptr
    size: int
    eps: float


class WriteKvCacheArgs(NamedTuple):
    heads: PagedAttentionState
    qkv: RowBuffer
    rotations: RowBuffer
    clip: float
    scale: float


class AttentionWorkspace(NamedTuple):
    """How a step's attention is divided. `Attend` plans it, and `Merge` follows."""

    state: Int64Ptr  # the number of tiles, and whether each covers a single span
    tiles: Int64Ptr
    partials: Float32Ptr


class PagedAttentionArgs(NamedTuple):
    heads: PagedAttentionState
    work: AttentionWorkspace
    pairs: FunctionPtr
    out: RowBuffer


class MergeAttentionArgs(NamedTuple):
    heads: PagedAttentionState
    work: AttentionWorkspace
    out: RowBuffer


class ReplayState(NamedTuple):
    """A recording's kernels, and the state that its threads share."""

    entries: Int64Ptr  # for each: the addresses of its plan, its work and its arguments
    threads: int
    board: Int64Ptr
    tasks: Int64Ptr
    finished: Int64Ptr
    claimed: Int64Ptr  # [threads, stride]
    stride: int
    scratch: Float32Ptr
    scratch_stride: int
    give_way: FunctionPtr
