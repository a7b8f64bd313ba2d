"""Running a step: small ones as CUDA graphs, padded to a bucket, and large ones eagerly."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from moekit.backends.cuda.device import Gpu
from moekit.backends.cuda.ops import CudaOps, NotCapturableError
from moekit.ops.batch import Batch, Chunk, RoutingLimits, RoutingOverride
from moekit.ops.interface import Ops
from moekit.ops.kv_cache import KVCache

BUCKETS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256)
MAX_GRAPH_QUERY_LEN = 32
"""In a graph, whose attention has the tiles for decoding."""


Results = tuple[Tensor, ...]


class CudaGraphRunner:
    """`step` returns the logits and then anything else that has a row for each token.

    One that asks the host in the middle cannot have `graphs`.
    """

    def __init__(
        self,
        step: Callable[[Batch, Ops], Results],
        gpu: Gpu,
        cache: KVCache,
        dtype: torch.dtype,
        limits: RoutingLimits,
        use_cuda_graphs: bool = True,
    ) -> None:
        self._step, self._gpu, self._cache, self._may_record = step, gpu, cache, use_cuda_graphs
        self._dtype = dtype
        self._graphs: dict[tuple[int, int], Callable[[], Results]] = {}
        size = _starts(BUCKETS[-1], BUCKETS[-1])["page_table"] + BUCKETS[-1] * cache.num_pages
        self._inputs = cache.pages.new_empty(size, dtype=torch.int64)
        self._picks = cache.pages.new_full((BUCKETS[-1],), -1, dtype=torch.int64)
        self._rules = cache.pages.new_zeros(
            BUCKETS[-1], limits.num_layers, 1 + limits.num_experts, dtype=torch.uint8
        )

    def __call__(self, chunks: Sequence[Chunk], ids: Tensor | None = None) -> Results:
        """With the wanted rows' logits, until the next step. `ids` replace the chunks' own."""
        batch, longest = Batch.from_chunks(chunks), max(len(chunk.token_ids) for chunk in chunks)
        tokens, wanted = len(batch.input_ids), sum(chunk.num_logits for chunk in chunks)
        replayed = self._may_record and tokens <= BUCKETS[-1] and longest <= MAX_GRAPH_QUERY_LEN
        rows = next(bucket for bucket in BUCKETS if bucket >= tokens) if replayed else tokens
        sequences, steering = rows if replayed else len(chunks), batch.routing_override
        packed = self._gpu.upload(_pack(batch, rows, sequences))
        if ids is not None:
            packed[:tokens] = ids
        if steering:
            steering = RoutingOverride(
                self._gpu.upload(steering.rules),
                self._gpu.upload(steering.rule_indices),
                steering.max_top_k,
            )
        batch = _unpack(packed, rows, sequences, self._cache)
        assert batch.logits_indices is not None
        # In the middle of a prompt no row is wanted, but a kernel needs one.
        wanted_rows = batch.logits_indices[: max(wanted, 1)]

        if replayed:
            try:
                logits, *others = self._replay(rows, packed, steering)
            except NotCapturableError:  # The warm-up raises it, before any capture has begun.
                self._may_record = False
                return self(chunks, ids)
            logits = logits if wanted == tokens else logits.index_select(0, wanted_rows)
        else:
            ops = CudaOps(self._gpu, self._dtype, longest)
            logits, *others = self._step(
                replace(batch, logits_indices=wanted_rows, routing_override=steering), ops
            )
        return logits[:wanted], *(other[:tokens] for other in others)

    def _replay(self, rows: int, packed: Tensor, steering: RoutingOverride | None) -> Results:
        self._inputs[: len(packed)] = packed
        if steering:
            self._rules[: len(steering.rules)] = steering.rules
            self._picks[: len(steering.rule_indices)] = steering.rule_indices
        key = rows, steering.max_top_k if steering else 0
        if key not in self._graphs:
            self._graphs[key] = self._record(*key)
        return self._graphs[key]()

    def _record(self, rows: int, most: int) -> Callable[[], Results]:
        """All rows get logits: at these sizes, the head's time goes on reading its weights."""
        steering = RoutingOverride(self._rules, self._picks, most) if most else None
        batch = replace(
            _unpack(self._inputs, rows, rows, self._cache),
            logits_indices=None,
            routing_override=steering,
        )
        ops, step = (
            CudaOps(self._gpu, self._dtype, num_actual_tokens=batch.cu_seqlens[-1:]),
            self._step,
        )
        return self._gpu.capture_graph(lambda: step(batch, ops))


def _lengths(rows: int, sequences: int) -> dict[str, int]:
    return {"input_ids": rows, "positions": rows, "logits_indices": rows} | dict.fromkeys(
        ("cu_seqlens", "page_indptr"), sequences + 1
    )


def _starts(rows: int, sequences: int) -> dict[str, int]:
    """Fields start on 16 bytes, or Triton would compile a kernel for each alignment."""
    starts, end = {}, 0
    for name, length in _lengths(rows, sequences).items():
        starts[name], end = end, end + length + length % 2
    return starts | {"page_table": end}


def _pack(batch: Batch, rows: int, sequences: int) -> Tensor:
    """All indices as one tensor, for one copy. The sequences that pad it are empty."""
    starts = _starts(rows, sequences)
    fields = {name: getattr(batch, name).numpy() for name in starts}
    packed = np.zeros(starts["page_table"] + len(fields["page_table"]), np.int64)
    for name, values in fields.items():
        if name in ("cu_seqlens", "page_indptr"):
            packed[starts[name] :][: sequences + 1] = values[-1]
        packed[starts[name] :][: len(values)] = values
    return torch.from_numpy(packed)


def _unpack(packed: Tensor, rows: int, sequences: int, cache: KVCache) -> Batch:
    starts, lengths = _starts(rows, sequences), _lengths(rows, sequences)
    fields = {name: packed[starts[name] : starts[name] + n] for name, n in lengths.items()}
    return Batch(
        **fields, page_table=packed[starts["page_table"] :], kv_cache=cache, routing_override=None
    )
