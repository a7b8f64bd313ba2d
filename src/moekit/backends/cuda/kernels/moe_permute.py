"""Tokens to their experts and back, with no token dropped and no word from the host.

The choices are sorted by expert, and each expert's rows are padded to whole tiles. With tiles of
four rows, tokens a to c choosing experts (0, 2), (2, 3) and (2, 0) lie as

    a c . .   a b c .   b . . .        owners 0, 2, 3
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

SORT_CHUNK_SIZE = 4096
"""Choices that one program looks through at a time."""

COLUMNS = 1024


class ExpertSelection(NamedTuple):
    ids: Tensor  # [tokens, chosen]
    slots: Tensor | None  # each expert's matrix
    num_experts: int


class PermutedLayout(NamedTuple):
    row_indices: Tensor  # each choice's row
    tile_experts: Tensor  # each tile's matrix
    num_tiles: Tensor  # how many are in use


def permute_tokens(
    x: Tensor, choices: ExpertSelection, matrices: int, tile_rows: int
) -> tuple[Tensor, PermutedLayout]:
    """A copy of each token for each of its choices. Rows of padding hold anything."""
    count, chosen = choices.ids.numel(), choices.ids.shape[1]
    tiles = min((count + matrices * (tile_rows - 1)) // tile_rows, count)
    ranks, counts, *rest = (
        x.new_empty(size, dtype=torch.int32) for size in (count, matrices, count, tiles, 1)
    )
    groups, rows = PermutedLayout(*rest), x.new_empty(tiles * tile_rows, x.shape[1])
    _rank[(matrices,)](
        choices.ids, choices.slots, ranks, counts, count, choices.num_experts, matrices, SORT_CHUNK_SIZE,
        num_warps=16,
    )  # fmt: skip
    _spread[(len(x),)](
        x, choices.ids, choices.slots, ranks, counts, rows, *groups,
        EXPERTS=choices.num_experts, MATRICES=matrices, CHOSEN=chosen, WIDTH=x.shape[1], TILE=tile_rows,
        ALL_MATRICES=triton.next_power_of_2(matrices), SPAN=triton.next_power_of_2(x.shape[1]),
    )  # fmt: skip
    return rows, groups


def unpermute_tokens(
    y: Tensor,
    choices: ExpertSelection,
    matrices: int,
    groups: PermutedLayout | None,
    gates: Tensor,
    onto: Tensor | None,
) -> Tensor:
    """Add each token's gated rows in the order of choice, which is `y`'s if it has no groups."""
    (tokens, chosen), width = gates.shape, y.shape[1]
    out = y.new_empty(tokens, width)
    _combine[tokens, triton.cdiv(width, COLUMNS)](
        y, choices.ids, choices.slots, groups and groups.row_indices, gates, onto, out,
        choices.num_experts, matrices, chosen, width, COLUMNS,
    )  # fmt: skip
    return out


@triton.jit
def lookup_slot(
    ids: tl.tensor, slots: tl.tensor, EXPERTS: tl.constexpr, MATRICES: tl.constexpr
) -> tl.tensor:
    """The matrix that a choice needs, or -1. A host call may have written any id."""
    known = (ids >= 0) & (ids < EXPERTS)
    if slots is not None:
        ids = tl.load(slots + ids, known, -1)
    return tl.where(known & (ids >= 0) & (ids < MATRICES), ids, -1).to(tl.int64)


@triton.jit(do_not_specialize=["count"])
def _rank(
    ids: tl.tensor, slots: tl.tensor, ranks: tl.tensor, counts: tl.tensor, count: tl.tensor,
    EXPERTS: tl.constexpr, MATRICES: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    """Each program numbers one matrix's choices. There are no atomics, so the order is fixed."""
    total = 0
    for start in range(0, count, SPAN):
        choices = start + tl.arange(0, SPAN)
        chosen = tl.load(ids + choices, choices < count, -1)
        mine = lookup_slot(chosen, slots, EXPERTS, MATRICES) == tl.program_id(0)
        tl.store(ranks + choices, total + tl.cumsum(mine.to(tl.int32), 0) - 1, mine)
        total += tl.sum(mine.to(tl.int32))
    tl.store(counts + tl.program_id(0), total)


@triton.jit
def _spread(
    x: tl.tensor, ids: tl.tensor, slots: tl.tensor, ranks: tl.tensor, counts: tl.tensor,
    out: tl.tensor, places: tl.tensor, owners: tl.tensor, live_tiles: tl.tensor,
    EXPERTS: tl.constexpr, MATRICES: tl.constexpr, CHOSEN: tl.constexpr, WIDTH: tl.constexpr,
    TILE: tl.constexpr, ALL_MATRICES: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, SPAN)
    matrices = tl.arange(0, ALL_MATRICES)
    tiles = tl.cdiv(tl.load(counts + matrices, matrices < MATRICES, 0), TILE)
    tl.store(live_tiles, tl.sum(tiles), token == 0)
    values = tl.load(x + token * WIDTH + columns, columns < WIDTH)
    for index in tl.static_range(CHOSEN):
        choice = token * CHOSEN + index
        slot = lookup_slot(tl.load(ids + choice), slots, EXPERTS, MATRICES)
        taken = slot >= 0
        place = tl.sum(tl.where(matrices < slot, tiles, 0)) * TILE + tl.load(ranks + choice)
        tl.store(places + choice, place, taken)
        tl.store(owners + place // TILE, slot, taken & (place % TILE == 0))
        tl.store(out + place.to(tl.int64) * WIDTH + columns, values, taken & (columns < WIDTH))


@triton.jit
def _combine(
    y: tl.tensor, ids: tl.tensor, slots: tl.tensor, places: tl.tensor, gates: tl.tensor,
    onto: tl.tensor, out: tl.tensor, EXPERTS: tl.constexpr, MATRICES: tl.constexpr,
    CHOSEN: tl.constexpr, WIDTH: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    total, inside = tl.zeros((SPAN,), tl.float32), columns < WIDTH
    if onto is not None:
        total += tl.load(onto + token * WIDTH + columns, inside, 0.0).to(tl.float32)
    for index in tl.static_range(CHOSEN):
        choice = token * CHOSEN + index
        taken = lookup_slot(tl.load(ids + choice), slots, EXPERTS, MATRICES) >= 0
        row = choice if places is None else tl.load(places + choice).to(tl.int64)
        output = tl.load(y + row * WIDTH + columns, taken & inside, 0.0).to(tl.float32)
        total += tl.load(gates + choice, taken, 0.0) * output
    tl.store(out + token * WIDTH + columns, total, inside)
