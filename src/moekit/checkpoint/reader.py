"""Reads a checkpoint's parameters in slices of rows, so that none has to be in memory whole."""

import hashlib
import math
import zlib
from collections.abc import Callable, Container, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np
import torch

from moekit.checkpoint.source import CheckpointSource
from moekit.checkpoint.tensor_info import TensorInfo
from moekit.checkpoint.v1_names import get_v1_parameters
from moekit.checkpoint.weight_map import TensorSpan, WeightMap
from moekit.config import ModelConfig
from moekit.quant import BLOCK_SIZE, Shape
from moekit.quant.formats import BLOCK_FORMATS, QuantizedMatrix
from moekit.utils import console, disk_cache, hardware

MAX_SLICE_ELEMENTS = 2**20


class RowSlice(NamedTuple):
    """Consecutive rows of one matrix of a parameter. A vector's rows are its elements."""

    parameter: str
    matrix: int  # The index in a stack of experts, and otherwise 0.
    start: int
    stop: int


WeightReader = Callable[[RowSlice], torch.Tensor]
"""Gives a slice of rows in float32. Merging, pruning and upcycling each wrap one in another."""


def iter_row_slices(name: str, shape: Shape, num_parts: int = 1) -> Iterator[RowSlice]:
    """Cut a parameter into slices, none of which crosses from one equal part to the next.

    In a matrix, every slice but a part's last has a multiple of `BLOCK_SIZE` rows.
    """
    if len(shape) > 1:
        num_rows = shape[-2]
        slice_rows = max(MAX_SLICE_ELEMENTS // shape[-1] // BLOCK_SIZE, 1) * BLOCK_SIZE
    else:
        num_rows = shape[0]
        slice_rows = MAX_SLICE_ELEMENTS
    part_rows = num_rows // num_parts
    for matrix, part in product(range(math.prod(shape[:-2])), range(num_parts)):
        end = (part + 1) * part_rows
        for start in range(end - part_rows, end, slice_rows):
            yield RowSlice(name, matrix, start, min(start + slice_rows, end))


class Checkpoint(WeightMap):
    """Reads a model's weights from safetensors or GGUF files.

    Creating one downloads the files, and checks each file and tensor before any value is read.
    """

    unadapted: "Checkpoint | None" = None
    """The base model's checkpoint, if an adapter's saved weights replace some of its own."""

    changed_parameters: Container[str] = ()
    """The parameters that differ from those of `unadapted`."""

    def __init__(self, source: CheckpointSource, config: ModelConfig) -> None:
        source.download(source.get_weight_files(), announce=True)
        super().__init__(config, source.read_tensor_infos(), source.name)
        self.name = source.name
        self.short_name = source.short_name
        self.config = config
        self.paths = sorted({info.path for info in self.tensor_infos.values()})
        self.shard_columns: dict[str, range] = {}  # This rank's columns of row-parallel weights.
        self.is_bf16 = self.get_stored_dtypes("embedding") == {"BF16"}

    @property
    def base(self) -> "Checkpoint":
        """The checkpoint without an adapter's saved weights."""
        return self.unadapted or self

    def read(self, row_slice: RowSlice) -> np.ndarray:
        """Return a slice's values in float32."""
        pieces = [info.to_float32(rows) for info, rows in self._iter_raw_rows(row_slice)]
        values = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
        columns = self.shard_columns.get(row_slice.parameter)
        return values[:, columns.start : columns.stop] if columns else values

    def read_tensor(self, row_slice: RowSlice) -> torch.Tensor:
        return torch.from_numpy(self.read(row_slice))

    def read_blocks(self, row_slice: RowSlice, quant_type: str) -> QuantizedMatrix:
        """Return a slice in `quant_type`. Blocks that are stored in it are not quantised again."""
        columns = self.shard_columns.get(row_slice.parameter)
        cuts_blocks = columns and (columns.start % BLOCK_SIZE or columns.stop % BLOCK_SIZE)
        if cuts_blocks and BLOCK_FORMATS[quant_type].levels:
            from moekit.quant.rtn import quantize  # This imports Numba, which a warm start avoids.

            return quantize(self.read(row_slice), quant_type)
        blocks = QuantizedMatrix.concatenate(
            [info.to_blocks(rows, quant_type) for info, rows in self._iter_raw_rows(row_slice)]
        )
        return blocks.slice_columns(columns, self.name) if columns else blocks

    def head_equals_embedding(self) -> bool:
        """Return whether every row of the stored LM head equals the embedding's."""

        def compare() -> str:
            shape = self.specs["head"].shape
            return str(
                all(
                    np.array_equal(self.read(rows), self.read(rows._replace(parameter="embedding")))
                    for rows in iter_row_slices("head", shape)
                )
            )

        return self._cached_on_disk("tying", compare) == "True"

    @cached_property
    def fingerprint(self) -> str:
        """A hash of each parameter's first row. Adapters and runs store it, so never change it.

        It is only a sample, but older adapters and runs have no `checksum` to check against.
        """
        first_rows = (
            self.read(RowSlice(name, 0, rows.start, rows.start + 1)).astype("<f4").tobytes()
            for name, rows in self._hashed_rows
        )
        return hashlib.sha256(b"".join(sorted(first_rows))).hexdigest()[:20]

    @cached_property
    def checksum(self) -> str:
        """A hash of all the weights, which is the same in every layout.

        Adapters and runs store it, so never change it.
        """
        return self._cached_on_disk("checksum", self._compute_checksum)

    @cached_property
    def _hashed_rows(self) -> list[tuple[str, range]]:
        """The ranges of rows that are hashed separately, each with its parameter's name."""
        return [
            (name, rows)
            for name, spec in self.specs.items()
            for rows in get_v1_parameters(spec).values()
        ]

    def _compute_checksum(self) -> str:
        crcs = []
        with (
            console.progress_bar("Hashing the weights, once", len(self._hashed_rows)) as advance,
            ThreadPoolExecutor(hardware.usable_cores()) as pool,
        ):
            for crc in pool.map(lambda each: self._compute_crc(*each), self._hashed_rows):
                crcs.append(crc)
                advance(1)
        return hashlib.sha256(b"".join(sorted(crcs))).hexdigest()[:20]

    def _compute_crc(self, name: str, rows: range) -> bytes:
        """CRC-32 is several times faster than SHA-256, and is enough to notice a change."""
        shape = self.specs[name].shape
        crc = 0
        for _, matrix, start, stop in iter_row_slices(name, (*shape[:-2], len(rows), shape[-1])):
            row_slice = RowSlice(name, matrix, rows.start + start, rows.start + stop)
            for _, data in self._iter_raw_rows(row_slice):
                crc = zlib.crc32(np.ascontiguousarray(data).data, crc)
        return crc.to_bytes(4)

    def _cached_on_disk(self, label: str, compute: Callable[[], str]) -> str:
        """Cache a result that takes a pass over the weights, so that a warm start makes none."""
        try:
            return disk_cache.get_or_create(
                disk_cache.build_entry_name(self.short_name, label, self.paths[0].parent),
                disk_cache.hash_key(disk_cache.fingerprint_files(self.paths), [*self.spans]),
                make=lambda path: path.write_text(compute()),
            ).read_text()
        except disk_cache.CacheWriteError:  # A model in a float format otherwise needs no cache.
            return compute()

    def _iter_raw_rows(self, row_slice: RowSlice) -> Iterator[tuple[TensorInfo, np.ndarray]]:
        """Yield each stored tensor that a slice overlaps, with the bytes of its rows there."""
        offset = 0
        for span in self.spans[row_slice.parameter][row_slice.matrix]:
            start = max(row_slice.start - offset, 0)
            stop = min(row_slice.stop - offset, span.num_rows)
            if start < stop:
                yield self.tensor_infos[span.tensor_name], self._read_span(span, start, stop)
            offset += span.num_rows

    def _read_span(self, span: TensorSpan, start: int, stop: int) -> np.ndarray:
        info = self.tensor_infos[span.tensor_name]
        head_dim = span.interleaved_head_dim
        if not head_dim:
            return info.read_rows(span.first_row + start, stop - start)
        # RoPE here pairs the two halves of a head, so whole heads are read and de-interleaved.
        first_row = start // head_dim * head_dim
        num_heads = math.ceil((stop - first_row) / head_dim)
        rows = info.read_rows(span.first_row + first_row, num_heads * head_dim)
        halves = rows.reshape(num_heads, head_dim // 2, 2, -1).swapaxes(1, 2)
        return halves.reshape(rows.shape)[start - first_row : stop - first_row]
