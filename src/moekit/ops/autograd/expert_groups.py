"""The token permutation for grouped matmuls: rows are sorted by expert and padded to whole tiles.

A "choice" is one of a token's top-k experts. Each choice that is not skipped gets one row.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor


@dataclass(frozen=True)
class PaddedExpertGroups:
    """The mapping between tokens and rows that are grouped by expert.

    A padding row repeats the first token with a gate of zero, so it adds to no gradient.
    """

    tile_rows: int
    expert_ends: Tensor  # [num_experts]: the end of each expert's rows, including its padding
    choice_rows: Tensor  # [num_tokens, top_k]: each choice's row, or -1 if it is skipped
    sorted_token_indices: Tensor  # [num_rows]: each row's token

    @classmethod
    def from_expert_ids(
        cls, ids: Tensor, num_experts: int, tile_rows: int, exact: bool
    ) -> "PaddedExpertGroups":
        """Group the choices in `ids`. An id of -1 or of `num_experts` is skipped.

        With `exact`, there are only as many rows as are needed. Otherwise there are enough for
        any routing, so that the CPU never has to wait for a GPU's result.
        """
        top_k = ids.shape[1]
        num_choices = ids.numel()
        # Skipped choices go last. Keys of 16 bits sort in fewer passes.
        sorted_ids, order = (ids.flatten() % (num_experts + 1)).short().sort(stable=True)
        all_ids = torch.arange(num_experts + 1, device=ids.device).short()
        unpadded_starts = torch.searchsorted(sorted_ids, all_ids)
        counts = unpadded_starts.diff()
        multiple = _get_padding_multiples(tile_rows, counts) if exact else tile_rows
        padded_counts = (counts + multiple - 1) // multiple * multiple
        expert_ends = padded_counts.cumsum(0)

        # Each choice moves down by the padding before its expert. Skipped ones move to row -1.
        padding_before = expert_ends - padded_counts - unpadded_starts[:-1]
        shifts = torch.cat([padding_before, unpadded_starts.new_full((1,), -num_choices - 1)])
        rows = torch.arange(num_choices, device=ids.device) + shifts[sorted_ids.long()]
        rows = rows.clamp(min=-1)

        max_rows = (num_choices // tile_rows + num_experts) * tile_rows
        num_rows = int(expert_ends[-1]) if exact else max_rows
        token_indices = rows.new_zeros(num_rows + 1)  # Row -1 is an extra one, which is discarded.
        token_indices[rows] = order // top_k
        choice_rows = torch.empty_like(rows).scatter_(0, order, rows).view_as(ids)
        return cls(tile_rows, expert_ends, choice_rows, token_indices[:-1])

    @cached_property
    def rows_per_expert(self) -> list[int]:
        return self.expert_ends.diff(prepend=self.expert_ends.new_zeros(1)).tolist()

    @cached_property
    def tile_expert_ids(self) -> Tensor:
        """The expert of each tile of `tile_rows` rows."""
        num_rows = len(self.sorted_token_indices)
        tile_starts = torch.arange(0, num_rows, self.tile_rows, device=self.expert_ends.device)
        return torch.searchsorted(self.expert_ends, tile_starts, right=True, out_int32=True)

    def permute(self, x: Tensor) -> Tensor:
        """Gather `[num_tokens, ...]` into `[num_rows, ...]`."""
        return x.index_select(0, self.sorted_token_indices)

    def permute_gates(self, gates: Tensor) -> Tensor:
        """Scatter `[num_tokens, top_k]` into `[num_rows]`, with zeros for the padding."""
        row_gates = gates.new_zeros(len(self.sorted_token_indices) + 1)
        row_gates[self.choice_rows] = gates
        return row_gates[:-1]

    def unpermute_gates(self, row_gates: Tensor) -> Tensor:
        """Gather `[num_rows]` into `[num_tokens, top_k]`, with zeros for skipped choices."""
        return torch.cat([row_gates, row_gates.new_zeros(1)])[self.choice_rows]


def _get_padding_multiples(tile_rows: int, counts: Tensor) -> Tensor:
    """Pad larger groups more coarsely, so that there are sixteen sizes between powers of two.

    With more distinct shapes, oneDNN's cache of compiled kernels would keep evicting them.
    """
    exponents = torch.frexp((counts // (32 * tile_rows)).float()).exponent
    return tile_rows << exponents.long()
