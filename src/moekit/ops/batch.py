"""What one forward pass is given."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from moekit.ops.kv_cache import KVCache


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence."""

    token_ids: Sequence[int]
    start: int = 0  # the first token's position
    pages: Sequence[int] = ()  # the sequence's cache pages, from position 0
    num_logits: int = 1  # how many of the last tokens want logits
    routing_rule: np.ndarray | None = None  # for `Steering`; by default, the model's own routing


class RoutingOverride(NamedTuple):
    """Rules that change some rows' routing. For each layer, a rule holds the number of experts to
    choose, and then a 1 for each expert that may not be."""

    rules: Tensor  # uint8 [rules, layers, 1 + experts]
    rule_indices: Tensor  # each token's rule, or -1
    max_top_k: int  # chosen under any rule
    layer: int = 0

    @classmethod
    def from_chunks(cls, chunks: Sequence[Chunk]) -> "RoutingOverride | None":
        steered = [index for index, chunk in enumerate(chunks) if chunk.routing_rule is not None]
        if not steered:
            return None
        rules, picks = (
            np.array([chunks[index].routing_rule for index in steered]),
            np.full(len(chunks), -1),
        )
        picks[steered] = range(len(steered))
        picks = picks.repeat([len(chunk.token_ids) for chunk in chunks])
        return cls(torch.from_numpy(rules), torch.from_numpy(picks), int(rules[..., 0].max()))


class RoutingLimits(NamedTuple):
    """What a back end sizes its buffers for."""

    num_layers: int
    num_experts: int
    max_top_k: int


@dataclass(frozen=True)
class Batch:
    """All tokens of a step on one axis. Sequence `s` is rows `bounds[s]` up to `bounds[s + 1]`.

    With a cache, its pages are `pages[page_bounds[s] : page_bounds[s + 1]]`, and they hold its
    earlier positions. Without one, every sequence is whole.
    """

    input_ids: Tensor
    positions: Tensor
    cu_seqlens: Tensor
    logits_indices: Tensor | None = None  # the rows that want logits; by default, all
    page_table: Tensor | None = None
    page_indptr: Tensor | None = None
    kv_cache: KVCache | None = None
    routing_override: RoutingOverride | None = None

    @classmethod
    def from_input_ids(cls, ids: Tensor) -> "Batch":
        """Whole sequences of equal length, as `[..., tokens]`."""
        length, rows = ids.shape[-1], torch.arange(ids.numel() + 1, device=ids.device)
        return cls(ids.flatten(), rows[:-1] % length, rows[::length])

    @classmethod
    def from_chunks(cls, chunks: Sequence[Chunk], cache: KVCache | None = None) -> "Batch":
        bounds = [0, *accumulate(len(chunk.token_ids) for chunk in chunks)]
        fields = (
            chain(*(chunk.token_ids for chunk in chunks)),
            chain(*(range(chunk.start, chunk.start + len(chunk.token_ids)) for chunk in chunks)),
            bounds,
            chain(
                *(range(end - c.num_logits, end) for c, end in zip(chunks, bounds[1:], strict=True))
            ),
            chain(*(chunk.pages for chunk in chunks)),
            [0, *accumulate(len(chunk.pages) for chunk in chunks)],
        )
        ids, positions, ends, wanted, pages, page_bounds = (
            torch.from_numpy(np.fromiter(field, np.int64)) for field in fields
        )
        return cls(
            ids,
            positions,
            ends,
            wanted,
            pages,
            page_bounds,
            cache,
            RoutingOverride.from_chunks(chunks),
        )
