"""Running a step: small ones as CUDA graphs, padded to a bucket, and large ones eagerly."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from moekit.ops.batch import Batch, Chunk, Steering, SteeringLimits
from moekit.ops.cuda.gpu import Gpu
from moekit.ops.cuda.kernels import Kernels
from moekit.ops.interface import Ops

BUCKETS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256)
LONGEST_CHUNK = 32
"""In a graph, whose attention has the tiles for decoding."""


Results = tuple[Tensor, ...]


class Steps:
    """`step` returns the logits and then anything else that has a row for each token.

    One that asks the host in the middle cannot have `graphs`.
    """

    def __init__(
        self,
        step: Callable[[Batch, Ops], Results],
        gpu: Gpu,
        cache: Tensor,
        limits: SteeringLimits,
        graphs: bool = True,
    ) -> None:
        self._step, self._gpu, self._cache, self._may_record = step, gpu, cache, graphs
        self._graphs: dict[tuple[int, int], Callable[[], Results]] = {}
        size = _starts(BUCKETS[-1], BUCKETS[-1])["pages"] + BUCKETS[-1] * len(cache)
        self._inputs = cache.new_empty(size, dtype=torch.int64)
        self._picks = cache.new_full((BUCKETS[-1],), -1, dtype=torch.int64)
        self._rules = cache.new_zeros(
            BUCKETS[-1], limits.layers, 1 + limits.experts, dtype=torch.uint8
        )

    def __call__(self, chunks: Sequence[Chunk], ids: Tensor | None = None) -> Results:
        """With the wanted rows' logits, until the next step. `ids` replace the chunks' own."""
        batch, longest = Batch.of_chunks(chunks), max(len(chunk.ids) for chunk in chunks)
        tokens, wanted = len(batch.ids), sum(chunk.wanted for chunk in chunks)
        replayed = self._may_record and tokens <= BUCKETS[-1] and longest <= LONGEST_CHUNK
        rows = next(bucket for bucket in BUCKETS if bucket >= tokens) if replayed else tokens
        sequences, steering = rows if replayed else len(chunks), batch.steering
        packed = self._gpu.upload(_pack(batch, rows, sequences))
        if ids is not None:
            packed[:tokens] = ids
        if steering:
            steering = Steering(
                self._gpu.upload(steering.rules), self._gpu.upload(steering.picks), steering.most
            )
        batch = _unpack(packed, rows, sequences, self._cache)
        assert batch.wanted is not None
        # In the middle of a prompt no row is wanted, but a kernel needs one.
        wanted_rows = batch.wanted[: max(wanted, 1)]

        if replayed:
            logits, *others = self._replay(rows, packed, steering)
            logits = logits if wanted == tokens else logits.index_select(0, wanted_rows)
        else:
            ops = Kernels(self._gpu, self._cache.dtype, longest)
            logits, *others = self._step(replace(batch, wanted=wanted_rows, steering=steering), ops)
        return logits[:wanted], *(other[:tokens] for other in others)

    def _replay(self, rows: int, packed: Tensor, steering: Steering | None) -> Results:
        self._inputs[: len(packed)] = packed
        if steering:
            self._rules[: len(steering.rules)] = steering.rules
            self._picks[: len(steering.picks)] = steering.picks
        key = rows, steering.most if steering else 0
        if key not in self._graphs:
            self._graphs[key] = self._record(*key)
        return self._graphs[key]()

    def _record(self, rows: int, most: int) -> Callable[[], Results]:
        """All rows get logits: at these sizes, the head's time goes on reading its weights."""
        steering = Steering(self._rules, self._picks, most) if most else None
        batch = replace(
            _unpack(self._inputs, rows, rows, self._cache), wanted=None, steering=steering
        )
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
    return Batch(**fields, pages=packed[starts["pages"] :], cache=cache, steering=None)
