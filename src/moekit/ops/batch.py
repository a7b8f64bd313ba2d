"""The input of one forward pass."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from moekit.ops.kv_cache import KVCache


class Chunk(NamedTuple):
    """The consecutive tokens of one sequence that a step computes, in prefill or in decode."""

    token_ids: Sequence[int]
    start: int = 0  # This is the position of the first token.
    pages: Sequence[int] = ()  # These are the sequence's KV cache pages, from position 0.
    num_logits: int = 1  # This many of the last tokens need logits.
    routing_rule: np.ndarray | None = None  # This is one of `RoutingOverride.rules`.


class RoutingOverride(NamedTuple):
    """Changes the routing of some tokens in a batch.

    For each layer, a rule holds the top-k to use, followed by a 1 for each disabled expert.
    """

    rules: Tensor  # uint8 [num_rules, num_layers, 1 + num_experts]
    rule_indices: Tensor  # Each token has the index of its rule, or -1 for the model's own routing.
    max_top_k: int  # This is the largest top-k in any rule.
    layer: int = 0

    @classmethod
    def from_chunks(cls, chunks: Sequence[Chunk]) -> "RoutingOverride | None":
        overridden = [i for i, chunk in enumerate(chunks) if chunk.routing_rule is not None]
        if not overridden:
            return None
        rules = np.array([chunks[i].routing_rule for i in overridden])
        by_chunk = np.full(len(chunks), -1)
        by_chunk[overridden] = range(len(overridden))
        by_token = by_chunk.repeat([len(chunk.token_ids) for chunk in chunks])
        return cls(torch.from_numpy(rules), torch.from_numpy(by_token), int(rules[..., 0].max()))


class RoutingLimits(NamedTuple):
    """The largest `RoutingOverride` for which a backend allocates buffers."""

    num_layers: int
    num_experts: int
    max_top_k: int


@dataclass(frozen=True)
class Batch:
    """All of a step's tokens on one axis, with no padding.

    Sequence `s` has the rows from `cu_seqlens[s]` up to `cu_seqlens[s + 1]`. With a KV cache, its
    pages are `page_table[page_indptr[s] : page_indptr[s + 1]]`, and they hold its earlier
    positions. Without one, every sequence must be whole.
    """

    input_ids: Tensor
    positions: Tensor
    cu_seqlens: Tensor
    logits_indices: Tensor | None = None  # These rows need logits. The default is all of them.
    page_table: Tensor | None = None
    page_indptr: Tensor | None = None
    kv_cache: KVCache | None = None
    routing_override: RoutingOverride | None = None

    @classmethod
    def from_input_ids(cls, ids: Tensor) -> "Batch":
        """Build a batch of whole sequences of equal length, from `[..., seq_len]` token ids."""
        seq_len = ids.shape[-1]
        rows = torch.arange(ids.numel() + 1, device=ids.device)
        return cls(ids.flatten(), positions=rows[:-1] % seq_len, cu_seqlens=rows[::seq_len])

    @classmethod
    def from_chunks(cls, chunks: Sequence[Chunk], cache: KVCache | None = None) -> "Batch":
        ends = list(accumulate(len(chunk.token_ids) for chunk in chunks))
        return cls(
            input_ids=_concatenate(chunk.token_ids for chunk in chunks),
            positions=_concatenate(range(c.start, c.start + len(c.token_ids)) for c in chunks),
            cu_seqlens=_concatenate([[0], ends]),
            logits_indices=_concatenate(
                range(end - chunk.num_logits, end) for chunk, end in zip(chunks, ends, strict=True)
            ),
            page_table=_concatenate(chunk.pages for chunk in chunks),
            page_indptr=_concatenate([[0], accumulate(len(chunk.pages) for chunk in chunks)]),
            kv_cache=cache,
            routing_override=RoutingOverride.from_chunks(chunks),
        )


def _concatenate(runs: Iterable[Iterable[int]]) -> Tensor:
    return torch.from_numpy(np.fromiter(chain.from_iterable(runs), np.int64))
