"""Choices sorted by expert, with each expert's rows padded to whole tiles."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor


@dataclass(frozen=True)
class PaddedExpertGroups:
    """A row of padding repeats the first token with a gate of zero, so it adds to no gradient."""

    tile_rows: int
    expert_ends: Tensor  # of each expert's rows
    choice_rows: Tensor  # [tokens, chosen]: each choice's row, or -1
    sorted_token_indices: Tensor  # each row's token

    @classmethod
    def from_expert_ids(
        cls, ids: Tensor, experts: int, tile: int, exact: bool
    ) -> "PaddedExpertGroups":
        """Unless `exact`, there are rows enough for any routing, and nothing waits for a GPU."""
        # Skipped choices go last. Narrow keys sort in fewer passes.
        keys, order = (ids.flatten() % (experts + 1)).short().sort(stable=True)
        firsts = torch.searchsorted(keys, torch.arange(experts + 1, device=ids.device).short())
        counts = firsts.diff()
        unit = _coarser(tile, counts) if exact else tile
        sizes = (counts + unit - 1) // unit * unit
        ends, most = sizes.cumsum(0), (len(keys) // tile + experts) * tile
        shifts = torch.cat([ends - sizes - firsts[:-1], firsts.new_full((1,), -len(keys) - 1)])
        rows = (torch.arange(len(keys), device=ids.device) + shifts[keys.long()]).clamp(min=-1)
        sources = rows.new_zeros((int(ends[-1]) if exact else most) + 1)
        sources[rows] = order // ids.shape[1]
        places = torch.empty_like(rows).scatter_(0, order, rows).view_as(ids)
        return cls(tile, ends, places, sources[:-1])

    @cached_property
    def rows_per_expert(self) -> list[int]:
        return self.expert_ends.diff(prepend=self.expert_ends.new_zeros(1)).tolist()

    @cached_property
    def tile_expert_ids(self) -> Tensor:
        """Each tile's expert."""
        starts = torch.arange(
            0, len(self.sorted_token_indices), self.tile_rows, device=self.expert_ends.device
        )
        return torch.searchsorted(self.expert_ends, starts, right=True, out_int32=True)

    def permute(self, x: Tensor) -> Tensor:
        return x.index_select(0, self.sorted_token_indices)

    def permute_gates(self, by_choice: Tensor) -> Tensor:
        values = by_choice.new_zeros(len(self.sorted_token_indices) + 1)
        values[self.choice_rows] = by_choice
        return values[:-1]

    def unpermute_gates(self, by_row: Tensor) -> Tensor:
        return torch.cat([by_row, by_row.new_zeros(1)])[self.choice_rows]


def _coarser(tile: int, counts: Tensor) -> Tensor:
    """Sixteen sizes to an octave. With more, oneDNN's cache of code would keep turning over."""
    octaves = torch.frexp((counts // (32 * tile)).float()).exponent
    return tile << octaves.long()
