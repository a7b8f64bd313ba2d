"""Running a step: small ones as CUDA graphs, padded to a bucket, and large ones eagerly."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from moekit.ops.batch import Batch, Chunk
from moekit.ops.cuda.gpu import Gpu
from moekit.ops.cuda.kernels import Kernels
from moekit.ops.interface import Ops

BUCKETS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256)
LONGEST_CHUNK = 32
"""In a graph, whose attention has the tiles for decoding."""


class Steps:
    def __init__(self, step: Callable[[Batch, Ops], Tensor], gpu: Gpu, cache: Tensor) -> None:
        self._step, self._gpu, self._cache = step, gpu, cache
        self._graphs: dict[int, Callable[[], Tensor]] = {}
        size = _starts(BUCKETS[-1], BUCKETS[-1])["pages"] + BUCKETS[-1] * len(cache)
        self._inputs = cache.new_empty(size, dtype=torch.int64)

    def __call__(self, chunks: Sequence[Chunk], ids: Tensor | None = None) -> Tensor:
        """The wanted rows' logits, which the next step may overwrite. `ids` replace the chunks'."""
        batch, longest = Batch.of_chunks(chunks), max(len(chunk.ids) for chunk in chunks)
        tokens, wanted = len(batch.ids), sum(chunk.wanted for chunk in chunks)
        replayed = tokens <= BUCKETS[-1] and longest <= LONGEST_CHUNK
        rows = next(bucket for bucket in BUCKETS if bucket >= tokens) if replayed else tokens
        sequences = rows if replayed else len(chunks)
        packed = self._gpu.upload(_pack(batch, rows, sequences))
        if ids is not None:
            packed[:tokens] = ids
        batch = _unpack(packed, rows, sequences, self._cache)
        assert batch.wanted is not None
        wanted_rows = batch.wanted[
            : max(wanted, 1)
        ]  # mid-prompt there are none, and kernels need one

        if not replayed:
            ops = Kernels(self._gpu, self._cache.dtype, longest)
            return self._step(replace(batch, wanted=wanted_rows), ops)[:wanted]
        self._inputs[: len(packed)] = packed
        if rows not in self._graphs:
            self._graphs[rows] = self._record(rows)
        logits = self._graphs[rows]()
        return (logits if wanted == tokens else logits.index_select(0, wanted_rows))[:wanted]

    def _record(self, rows: int) -> Callable[[], Tensor]:
        """All rows get logits: at these sizes, the head's time goes on reading its weights."""
        batch = replace(_unpack(self._inputs, rows, rows, self._cache), wanted=None)
        ops, step = Kernels(self._gpu, self._cache.dtype, live=batch.bounds[-1:]), self._step
        return self._gpu.record(lambda: step(batch, ops))


def _lengths(rows: int, sequences: int) -> dict[str, int]:
    return {"ids": rows, "positions": rows, "wanted": rows} | dict.fromkeys(
        ("bounds", "page_bounds"), sequences + 1
    )


def _starts(rows: int, sequences: int) -> dict[str, int]:
    """Fields start on 16 bytes, or Triton would compile a kernel for each alignment."""
    starts, end = {}, 0
    for name, length in _lengths(rows, sequences).items():
        starts[name], end = end, end + length + length % 2
    return starts | {"pages": end}


def _pack(batch: Batch, rows: int, sequences: int) -> Tensor:
    """All indices as one tensor, for one copy. The sequences that pad it are empty."""
    starts = _starts(rows, sequences)
    fields = {name: getattr(batch, name).numpy() for name in starts}
    packed = np.zeros(starts["pages"] + len(fields["pages"]), np.int64)
    for name, values in fields.items():
        if name.endswith("bounds"):
            packed[starts[name] :][: sequences + 1] = values[-1]
        packed[starts[name] :][: len(values)] = values
    return torch.from_numpy(packed)


def _unpack(packed: Tensor, rows: int, sequences: int, cache: Tensor) -> Batch:
    starts, lengths = _starts(rows, sequences), _lengths(rows, sequences)
    fields = {name: packed[starts[name] : starts[name] + n] for name, n in lengths.items()}
    return Batch(**fields, pages=packed[starts["pages"] :], cache=cache)
