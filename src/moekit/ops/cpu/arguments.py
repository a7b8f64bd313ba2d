"""Each kernel's arguments.

The recorder fills these tuples with arrays. A kernel receives the same tuple, in which every
array has become a bare pointer and an absent one a null pointer. Whatever changes between
steps, such as the number of rows, is read from an array.
"""

from typing import Annotated, NamedTuple

import numpy as np

Floats = Annotated[np.ndarray, "float32"]
Halves = Annotated[np.ndarray, "int16"]
Ints = Annotated[np.ndarray, "int64"]
Bytes = Annotated[np.ndarray, "uint8"]

Address = int
"""A compiled function: a tile of the instruction set in use."""


class Rows(NamedTuple):
    """Activations. The columns from `width` up to a whole panel hold zeros."""

    values: Floats
    live: Ints
    width: int
    stride: int


class Quantised(NamedTuple):
    """Rows of activations in blocks, and the tile that rounds them."""

    values: Bytes
    blocks: int
    quantise: Address


class Matrices(NamedTuple):
    """A stack of packed matrices, and the tile that multiplies by one panel."""

    values: Bytes
    stride: int
    slots: Ints  # each matrix's place; absent: its index
    panels: int
    blocks: int  # in a panel
    factor_bytes: int  # of one block
    plane_bytes: int
    multiply: Address


class Groups(NamedTuple):
    """Choices sorted by the matrix that they need."""

    total: Ints
    table: Ints  # for each group: its matrix, its first place and its number of rows
    sources: Ints  # the row of the input that each place takes
    places: Ints  # the place of each (token, choice), or -1


class Correction(NamedTuple):
    """An adapter's share of a product: its `b`, and what its `a` made of each place's input."""

    b: Floats  # [matrices, rank, padded outputs]
    rank: int  # 0 without an adapter
    projected: Floats  # [places, rank]


class Embed(NamedTuple):
    ids: Ints
    table: Matrices
    scale: float
    out: Rows


class Rotations(NamedTuple):
    positions: Ints
    frequencies: Floats
    out: Rows


class Select(NamedTuple):
    x: Floats  # whatever they hold, as 32-bit words
    stride: int
    wanted: Ints
    live: Ints
    out: Floats


class AddNorm(NamedTuple):
    stream: Rows
    branch: Rows
    branch_scale: float
    weight: Floats
    eps: float
    total: Rows
    normed: Rows


class Quantise(NamedTuple):
    x: Rows
    out: Quantised


class Project(NamedTuple):
    a: Floats  # [matrices, rank, padded width]
    rank: int
    x: Quantised
    groups: Groups
    out: Floats


class Multiply(NamedTuple):
    weights: Matrices
    correction: Correction
    x: Quantised
    groups: Groups
    bias: Floats
    scale: float
    out: Rows


class SwiGLU(NamedTuple):
    gate: Matrices
    up: Matrices
    gate_correction: Correction
    up_correction: Correction
    x: Quantised
    groups: Groups
    out: Quantised


class Score(NamedTuple):
    x: Rows
    weight: Floats  # [experts, padded width]
    out: Rows


class Rules(NamedTuple):
    """One layer of a `Steering`."""

    values: Bytes
    stride: int
    picks: Ints  # absent: no row is steered


class Choose(NamedTuple):
    scores: Rows
    chosen: int
    sigmoid: int
    renormalise: int
    bias: Floats
    passed_over: int
    rules: Rules
    ids: Ints
    gates: Rows


class Group(NamedTuple):
    live: Ints
    ids: Ints  # absent: every row goes to the only matrix
    chosen: int
    slots: Ints
    experts: int
    matrices: int
    out: Groups


class Combine(NamedTuple):
    outputs: Rows
    places: Ints
    gates: Rows
    chosen: int
    onto: Rows
    out: Rows


class Heads(NamedTuple):
    """A step's sequences, and one layer of their cache.

    One head's share of a page holds int16 keys as `[PAGE / PANEL, size / 2, PANEL, 2]`, int16
    values as `[size / PANEL, PAGE / 2, PANEL, 2]`, then a float32 scale for each key and value.
    """

    sequences: Ints
    bounds: Ints
    positions: Ints
    page_bounds: Ints
    pages: Ints
    cache: Bytes
    page_bytes: int
    head_bytes: int
    kv_heads: int
    group: int  # query heads for each key-value head
    head_size: int
    size: int  # the head size, padded
    window: int
    capacity: int  # tokens in the largest step
    queries: Halves  # [kv_heads, capacity, group, size]
    query_scales: Floats


class NormHeads(NamedTuple):
    qkv: Rows
    first: int
    columns: int
    weight: Floats
    size: int
    eps: float


class WriteCache(NamedTuple):
    heads: Heads
    qkv: Rows
    rotations: Rows
    clip: float
    scale: float


class Work(NamedTuple):
    """How a step's attention is divided. `Attend` plans it, and `Merge` follows."""

    state: Ints  # the number of tiles, and whether each covers a single span
    tiles: Ints
    partials: Floats


class Attend(NamedTuple):
    heads: Heads
    work: Work
    pairs: Address
    out: Rows


class Merge(NamedTuple):
    heads: Heads
    work: Work
    out: Rows


class Replay(NamedTuple):
    """A recording's kernels, and the state that its threads share."""

    entries: Ints  # for each: the addresses of its plan, its work and its arguments
    threads: int
    board: Ints
    tasks: Ints
    finished: Ints
    claimed: Ints  # [threads, stride]
    stride: int
    scratch: Floats
    scratch_stride: int
    give_way: Address
