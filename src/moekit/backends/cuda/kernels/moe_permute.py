"""Dropless token permutation for MoE layers, with no synchronisation with the host.

A choice is one of a token's top-k experts. The choices are sorted by expert, and each expert's rows
are padded to whole tiles. With tiles of four rows, tokens a, b and c that choose experts (0, 2),
(2, 3) and (2, 0) are laid out as

    a c . .   a b c .   b . . .        tile_experts = 0, 2, 3
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

SORT_CHUNK_SIZE = 4096
"""The number of choices that one program scans at a time."""

UNPERMUTE_BLOCK_D = 1024


class ExpertSelection(NamedTuple):
    """Each token's top-k experts, and where their weights are."""

    ids: Tensor  # [num_tokens, top_k]
    expert_map: Tensor | None  # Each expert's slot in the stack of weights. The default is its id.
    num_experts: int


class PermutedLayout(NamedTuple):
    """Where the choices lie after they are sorted by expert."""

    row_indices: Tensor  # Each choice's row.
    tile_experts: Tensor  # The slot of each tile's expert.
    num_tiles: Tensor  # The number of tiles that are in use.


def permute_tokens(
    x: Tensor, selection: ExpertSelection, num_slots: int, block_m: int
) -> tuple[Tensor, PermutedLayout]:
    """Copy each token to one row for each of its choices. Rows of padding are uninitialised."""
    ids, expert_map, num_experts = selection
    num_tokens, hidden_size = x.shape
    num_choices = ids.numel()
    max_tiles = min((num_choices + num_slots * (block_m - 1)) // block_m, num_choices)

    def new_indices(size: int) -> Tensor:
        return x.new_empty(size, dtype=torch.int32)

    offsets = new_indices(num_choices)
    counts = new_indices(num_slots)
    layout = PermutedLayout(new_indices(num_choices), new_indices(max_tiles), new_indices(1))
    out = x.new_empty(max_tiles * block_m, hidden_size)
    _count_choices_kernel[(num_slots,)](
        ids, expert_map, offsets, counts, num_choices,
        NUM_EXPERTS=num_experts, NUM_SLOTS=num_slots, CHUNK_SIZE=SORT_CHUNK_SIZE, num_warps=16,
    )  # fmt: skip
    _permute_kernel[(num_tokens,)](
        x, ids, expert_map, offsets, counts, out, *layout,
        NUM_EXPERTS=num_experts, NUM_SLOTS=num_slots, TOP_K=ids.shape[1], HIDDEN_SIZE=hidden_size,
        BLOCK_M=block_m, BLOCK_SLOTS=triton.next_power_of_2(num_slots),
        BLOCK_D=triton.next_power_of_2(hidden_size),
    )  # fmt: skip
    return out, layout


def unpermute_tokens(
    y: Tensor,
    selection: ExpertSelection,
    num_slots: int,
    layout: PermutedLayout | None,
    gates: Tensor,
    add_to: Tensor | None,
) -> Tensor:
    """Return `add_to` plus each token's gated rows of `y`, summed in top-k order.

    Without a `layout`, `y` has one row for each choice, in the order of `selection.ids`.
    """
    num_tokens, top_k = gates.shape
    hidden_size = y.shape[1]
    out = y.new_empty(num_tokens, hidden_size)
    _unpermute_kernel[num_tokens, triton.cdiv(hidden_size, UNPERMUTE_BLOCK_D)](
        y, selection.ids, selection.expert_map, layout and layout.row_indices, gates, add_to, out,
        NUM_EXPERTS=selection.num_experts, NUM_SLOTS=num_slots, TOP_K=top_k,
        HIDDEN_SIZE=hidden_size, BLOCK_D=UNPERMUTE_BLOCK_D,
    )  # fmt: skip
    return out


@triton.jit
def lookup_slot(
    ids: tl.tensor, expert_map_ptr: tl.tensor, NUM_EXPERTS: tl.constexpr, NUM_SLOTS: tl.constexpr
) -> tl.tensor:
    """Return each expert's slot, or -1. Ids are checked, as a host callback may write any value."""
    is_valid = (ids >= 0) & (ids < NUM_EXPERTS)
    slots = ids if expert_map_ptr is None else tl.load(expert_map_ptr + ids, is_valid, -1)
    return tl.where(is_valid & (slots >= 0) & (slots < NUM_SLOTS), slots, -1).to(tl.int64)


@triton.jit(do_not_specialize=["num_choices"])
def _count_choices_kernel(
    ids_ptr: tl.tensor, expert_map_ptr: tl.tensor, offsets_ptr: tl.tensor, counts_ptr: tl.tensor,
    num_choices: tl.tensor,
    NUM_EXPERTS: tl.constexpr, NUM_SLOTS: tl.constexpr, CHUNK_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """Each program numbers one slot's choices. It uses no atomics, so the order is fixed."""
    count = 0
    for start in range(0, num_choices, CHUNK_SIZE):
        choices = start + tl.arange(0, CHUNK_SIZE)
        ids = tl.load(ids_ptr + choices, choices < num_choices, -1)
        mask = lookup_slot(ids, expert_map_ptr, NUM_EXPERTS, NUM_SLOTS) == tl.program_id(0)
        tl.store(offsets_ptr + choices, count + tl.cumsum(mask.to(tl.int32), 0) - 1, mask)
        count += tl.sum(mask.to(tl.int32))
    tl.store(counts_ptr + tl.program_id(0), count)


@triton.jit
def _permute_kernel(
    x_ptr: tl.tensor, ids_ptr: tl.tensor, expert_map_ptr: tl.tensor, offsets_ptr: tl.tensor,
    counts_ptr: tl.tensor, out_ptr: tl.tensor, row_indices_ptr: tl.tensor,
    tile_experts_ptr: tl.tensor, num_tiles_ptr: tl.tensor,
    NUM_EXPERTS: tl.constexpr, NUM_SLOTS: tl.constexpr, TOP_K: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_SLOTS: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    offs_d = tl.arange(0, BLOCK_D)
    slots = tl.arange(0, BLOCK_SLOTS)
    tiles_per_slot = tl.cdiv(tl.load(counts_ptr + slots, slots < NUM_SLOTS, 0), BLOCK_M)
    tl.store(num_tiles_ptr, tl.sum(tiles_per_slot), token == 0)
    x = tl.load(x_ptr + token * HIDDEN_SIZE + offs_d, offs_d < HIDDEN_SIZE)
    for k in tl.static_range(TOP_K):
        choice = token * TOP_K + k
        slot = lookup_slot(tl.load(ids_ptr + choice), expert_map_ptr, NUM_EXPERTS, NUM_SLOTS)
        is_routed = slot >= 0
        first_tile = tl.sum(tl.where(slots < slot, tiles_per_slot, 0))
        row = first_tile * BLOCK_M + tl.load(offsets_ptr + choice)
        tl.store(row_indices_ptr + choice, row, is_routed)
        tl.store(tile_experts_ptr + row // BLOCK_M, slot, is_routed & (row % BLOCK_M == 0))
        out_ptrs = out_ptr + row.to(tl.int64) * HIDDEN_SIZE + offs_d
        tl.store(out_ptrs, x, is_routed & (offs_d < HIDDEN_SIZE))


@triton.jit
def _unpermute_kernel(
    y_ptr: tl.tensor, ids_ptr: tl.tensor, expert_map_ptr: tl.tensor, row_indices_ptr: tl.tensor,
    gates_ptr: tl.tensor, add_to_ptr: tl.tensor, out_ptr: tl.tensor,
    NUM_EXPERTS: tl.constexpr, NUM_SLOTS: tl.constexpr, TOP_K: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    offs_d = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)
    acc = tl.zeros((BLOCK_D,), tl.float32)
    mask = offs_d < HIDDEN_SIZE
    if add_to_ptr is not None:
        acc += tl.load(add_to_ptr + token * HIDDEN_SIZE + offs_d, mask, 0.0).to(tl.float32)
    for k in tl.static_range(TOP_K):
        choice = token * TOP_K + k
        slot = lookup_slot(tl.load(ids_ptr + choice), expert_map_ptr, NUM_EXPERTS, NUM_SLOTS)
        is_routed = slot >= 0
        row = choice if row_indices_ptr is None else tl.load(row_indices_ptr + choice).to(tl.int64)
        y = tl.load(y_ptr + row * HIDDEN_SIZE + offs_d, is_routed & mask, 0.0).to(tl.float32)
        acc += tl.load(gates_ptr + choice, is_routed, 0.0) * y
    tl.store(out_ptr + token * HIDDEN_SIZE + offs_d, acc, mask)
