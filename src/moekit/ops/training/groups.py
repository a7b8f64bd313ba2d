"""Choices sorted by expert, with each expert's rows padded to whole tiles."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor


@dataclass(frozen=True)
class Groups:
    """A row of padding repeats the first token with a gate of zero, so it adds to no gradient."""

    tile: int
    ends: Tensor  # of each expert's rows
    places: Tensor  # [tokens, chosen]: each choice's row, or -1
    sources: Tensor  # each row's token

    @classmethod
    def of(cls, ids: Tensor, experts: int, tile: int, exact: bool) -> "Groups":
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
    def sizes(self) -> list[int]:
        return self.ends.diff(prepend=self.ends.new_zeros(1)).tolist()

    @cached_property
    def owners(self) -> Tensor:
        """Each tile's expert."""
        starts = torch.arange(0, len(self.sources), self.tile, device=self.ends.device)
        return torch.searchsorted(self.ends, starts, right=True, out_int32=True)

    def spread(self, x: Tensor) -> Tensor:
        return x.index_select(0, self.sources)

    def by_row(self, by_choice: Tensor) -> Tensor:
        values = by_choice.new_zeros(len(self.sources) + 1)
        values[self.places] = by_choice
        return values[:-1]

    def by_choice(self, by_row: Tensor) -> Tensor:
        return torch.cat([by_row, by_row.new_zeros(1)])[self.places]


def _coarser(tile: int, counts: Tensor) -> Tensor:
    """Sixteen sizes to an octave. With more, oneDNN's cache of code would keep turning over."""
    octaves = torch.frexp((counts // (32 * tile)).float()).exponent
    return tile << octaves.long()
