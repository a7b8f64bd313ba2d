"""Runs small steps as CUDA graphs, padded to a fixed set of sizes, and large steps eagerly."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from moekit.backends.base import Forward
from moekit.backends.cuda.device import Gpu
from moekit.backends.cuda.ops import CudaOps, NotCapturableError
from moekit.ops.batch import Batch, Chunk, RoutingLimits, RoutingOverride
from moekit.ops.kv_cache import KVCache

CAPTURE_SIZES = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256)
"""The numbers of tokens for which graphs are captured. A step is padded to the next one."""

MAX_GRAPH_QUERY_LEN = 32
"""The longest chunk in a graph, whose attention kernel has the tile size for decoding."""

StepOutputs = tuple[Tensor, ...]


class CudaGraphRunner:
    """Runs a model's steps, and captures each size of graph when it is first needed.

    If a step turns out to need the host part of the way through, all later steps run eagerly.
    """

    def __init__(
        self,
        forward: Forward,
        gpu: Gpu,
        kv_cache: KVCache,
        dtype: torch.dtype,
        limits: RoutingLimits,
        use_cuda_graphs: bool = True,
    ) -> None:
        self._forward = forward
        self._gpu = gpu
        self._kv_cache = kv_cache
        self._dtype = dtype
        self._use_cuda_graphs = use_cuda_graphs
        self._graphs: dict[tuple[int, int], Callable[[], StepOutputs]] = {}

        # Every graph reads its inputs from these static buffers.
        max_tokens = CAPTURE_SIZES[-1]
        page_table_offset = _field_offsets(max_tokens, max_tokens)["page_table"]
        size = page_table_offset + max_tokens * kv_cache.num_pages
        self._inputs = kv_cache.pages.new_empty(size, dtype=torch.int64)
        self._rule_indices = kv_cache.pages.new_full((max_tokens,), -1, dtype=torch.int64)
        self._rules = kv_cache.pages.new_zeros(
            max_tokens, limits.num_layers, 1 + limits.num_experts, dtype=torch.uint8
        )

    def __call__(self, chunks: Sequence[Chunk], input_ids: Tensor | None = None) -> StepOutputs:
        """Return the logits that the chunks ask for, and then any outputs for every token.

        The next step may overwrite them. `input_ids`, on the GPU, replace the chunks' own.
        """
        batch = Batch.from_chunks(chunks)
        num_tokens = len(batch.input_ids)
        num_logits = sum(chunk.num_logits for chunk in chunks)
        max_query_len = max(len(chunk.token_ids) for chunk in chunks)
        use_graph = (
            self._use_cuda_graphs
            and num_tokens <= CAPTURE_SIZES[-1]
            and max_query_len <= MAX_GRAPH_QUERY_LEN
        )
        if use_graph:
            padded_tokens = num_seqs = next(size for size in CAPTURE_SIZES if size >= num_tokens)
        else:
            padded_tokens, num_seqs = num_tokens, len(chunks)

        packed = self._gpu.upload(_pack_batch(batch, padded_tokens, num_seqs))
        if input_ids is not None:
            packed[:num_tokens] = input_ids
        override = batch.routing_override
        if override:
            rules = self._gpu.upload(override.rules)
            rule_indices = self._gpu.upload(override.rule_indices)
            override = RoutingOverride(rules, rule_indices, override.max_top_k)
        batch = _unpack_batch(packed, padded_tokens, num_seqs, self._kv_cache)
        assert batch.logits_indices is not None
        # A chunk in the middle of a prompt asks for no logits, but a kernel needs at least one row.
        logits_indices = batch.logits_indices[: max(num_logits, 1)]

        if use_graph:
            try:
                logits, *per_token = self._replay(padded_tokens, packed, override)
            except NotCapturableError:  # The warm-up raises it, before any capture has begun.
                self._use_cuda_graphs = False
                return self(chunks, input_ids)
            if num_logits != num_tokens:
                logits = logits.index_select(0, logits_indices)
        else:
            batch = replace(batch, logits_indices=logits_indices, routing_override=override)
            ops = CudaOps(self._gpu, self._dtype, max_query_len)
            logits, *per_token = self._forward(batch, ops)
        return logits[:num_logits], *(output[:num_tokens] for output in per_token)

    def _replay(self, size: int, packed: Tensor, override: RoutingOverride | None) -> StepOutputs:
        self._inputs[: len(packed)] = packed
        if override:
            self._rules[: len(override.rules)] = override.rules
            self._rule_indices[: len(override.rule_indices)] = override.rule_indices
        max_top_k = override.max_top_k if override else 0
        if (size, max_top_k) not in self._graphs:
            self._graphs[size, max_top_k] = self._capture(size, max_top_k)
        return self._graphs[size, max_top_k]()

    def _capture(self, size: int, max_top_k: int) -> Callable[[], StepOutputs]:
        """Capture a step of `size` tokens. If `max_top_k` is 0, it has no routing override."""
        override = None
        if max_top_k:
            override = RoutingOverride(self._rules, self._rule_indices, max_top_k)
        batch = _unpack_batch(self._inputs, size, size, self._kv_cache)
        # Every row gets logits. At these sizes, the LM head's time goes on reading its weights.
        batch = replace(batch, logits_indices=None, routing_override=override)
        ops = CudaOps(self._gpu, self._dtype, num_actual_tokens=batch.cu_seqlens[-1:])
        forward = self._forward  # The closure must not refer to `self`, which keeps the graph.
        return self._gpu.capture_graph(lambda: forward(batch, ops))


def _field_lengths(num_tokens: int, num_seqs: int) -> dict[str, int]:
    """Return the length of each index tensor in a `Batch`, apart from the page table."""
    return {
        "input_ids": num_tokens,
        "positions": num_tokens,
        "logits_indices": num_tokens,
        "cu_seqlens": num_seqs + 1,
        "page_indptr": num_seqs + 1,
    }


def _field_offsets(num_tokens: int, num_seqs: int) -> dict[str, int]:
    """Align each field to 16 bytes, or Triton would compile a kernel for each alignment."""
    offsets = {}
    end = 0
    for name, length in _field_lengths(num_tokens, num_seqs).items():
        offsets[name] = end
        end += length + length % 2
    offsets["page_table"] = end
    return offsets


def _pack_batch(batch: Batch, num_tokens: int, num_seqs: int) -> Tensor:
    """Put all indices into one tensor, so that one copy uploads them. Pad with empty sequences."""
    offsets = _field_offsets(num_tokens, num_seqs)
    fields = {name: getattr(batch, name).numpy() for name in offsets}
    packed = np.zeros(offsets["page_table"] + len(fields["page_table"]), np.int64)
    for name, values in fields.items():
        target = packed[offsets[name] :]
        if name in ("cu_seqlens", "page_indptr"):
            target[: num_seqs + 1] = values[-1]
        target[: len(values)] = values
    return torch.from_numpy(packed)


def _unpack_batch(packed: Tensor, num_tokens: int, num_seqs: int, kv_cache: KVCache) -> Batch:
    """Return a batch whose fields are views of `packed`."""
    offsets = _field_offsets(num_tokens, num_seqs)
    fields = {
        name: packed[offsets[name] : offsets[name] + length]
        for name, length in _field_lengths(num_tokens, num_seqs).items()
    }
    page_table = packed[offsets["page_table"] :]
    return Batch(**fields, page_table=page_table, kv_cache=kv_cache, routing_override=None)
