"""Reading a checkpoint's parameters a band of rows at a time, so that none is in memory whole."""

import hashlib
import math
import zlib
from collections.abc import Callable, Container, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np
import torch

from moekit.checkpoint.source import CheckpointSource
from moekit.checkpoint.tensor_info import TensorInfo
from moekit.checkpoint.v1_names import get_v1_parameters
from moekit.checkpoint.weight_map import NameMapper, TensorSpan
from moekit.config import ModelConfig
from moekit.model.specs import Role
from moekit.model.transformer import parameter_specs
from moekit.quant import BLOCK_SIZE, Shape
from moekit.quant.formats import BLOCK_FORMATS, GGML_TO_QUANT_TYPE, QuantizedMatrix
from moekit.utils import console, disk_cache, hardware

MAX_SLICE_ELEMENTS = 2**20


class RowSlice(NamedTuple):
    """Rows of one matrix of a parameter. All but a matrix's last band are whole blocks of rows."""

    parameter: str
    matrix: int
    start: int
    stop: int


WeightReader = Callable[[RowSlice], torch.Tensor]


class WeightMap:
    """Where each parameter lies among some stored tensors, all of which must have a use."""

    def __init__(self, config: ModelConfig, stored: Mapping[str, TensorInfo], model: str) -> None:
        finder = NameMapper(config, {name: each.shape for name, each in stored.items()}, model)
        self.tensor_infos = stored
        self.specs = parameter_specs(config)
        self.spans = {name: finder.find_spans(spec) for name, spec in self.specs.items()}
        finder.check_all_used()

    def get_stored_dtypes(self, parameter: str) -> set[str]:
        return {
            self.tensor_infos[p.tensor_name].dtype for parts in self.spans[parameter] for p in parts
        }

    @cached_property
    def quant_types(self) -> dict[str, str]:
        """Of those that can stay in four bits: they are multiplied, and of one kind throughout."""
        quant_types = {}
        for name, spec in self.specs.items():
            stored = {GGML_TO_QUANT_TYPE.get(each, "q8") for each in self.get_stored_dtypes(name)}
            quant_type, *others = stored
            if (
                spec.role is not Role.EMBEDDING
                and BLOCK_FORMATS[quant_type].bits == 4
                and not others
            ):
                quant_types[name] = quant_type
        return quant_types


def iter_row_slices(name: str, shape: Shape, num_parts: int = 1) -> Iterator[RowSlice]:
    """Cut a parameter into slices, none of which crosses from one equal part to the next."""
    if len(shape) > 1:
        num_rows = shape[-2]
        height = max(MAX_SLICE_ELEMENTS // shape[-1] // BLOCK_SIZE, 1) * BLOCK_SIZE
    else:
        num_rows, height = shape[0], MAX_SLICE_ELEMENTS
    part_rows = num_rows // num_parts
    for matrix, part in product(range(math.prod(shape[:-2])), range(num_parts)):
        end = (part + 1) * part_rows
        for start in range(end - part_rows, end, height):
            yield RowSlice(name, matrix, start, min(start + height, end))


class Checkpoint(WeightMap):
    """Fetches the weights, and checks every file and tensor before any value is read."""

    unadapted: "Checkpoint | None" = None  # if an adapter's saved weights take the place of some
    changed_parameters: Container[str] = ()  # the parameters that differ from `unadapted`'s

    def __init__(self, source: CheckpointSource, config: ModelConfig) -> None:
        source.download(source.weight_files(), announce=True)
        super().__init__(config, source.read_tensor_infos(), source.name)
        self.name, self.short_name, self.config = source.name, source.short_name, config
        self.paths = sorted({stored.path for stored in self.tensor_infos.values()})
        self.shard_columns: dict[str, range] = {}  # where a rank takes only some
        self.is_bf16 = self.get_stored_dtypes("embedding") == {"BF16"}

    @property
    def base(self) -> "Checkpoint":
        """The checkpoint without an adapter's saved weights."""
        return self.unadapted or self

    def head_equals_embedding(self) -> bool:
        """Whether every row of the head equals the embedding's."""

        def compare() -> str:
            shape = self.tensor_infos[self.spans["head"][0][0].tensor_name].shape
            pairs = zip(
                iter_row_slices("head", shape), iter_row_slices("embedding", shape), strict=True
            )
            return str(all(np.array_equal(self.read(h), self.read(e)) for h, e in pairs))

        return self._remembered("tying", compare) == "True"

    def read(self, band: RowSlice) -> np.ndarray:
        """The band's values, in float32."""
        pieces = [stored.to_float32(rows) for stored, rows in self._iter_raw_rows(band)]
        values = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
        kept = self.shard_columns.get(band.parameter)
        return values[:, kept.start : kept.stop] if kept else values

    def read_tensor(self, band: RowSlice) -> torch.Tensor:
        return torch.from_numpy(self.read(band))

    def read_blocks(self, band: RowSlice, kind: str) -> QuantizedMatrix:
        kept = self.shard_columns.get(band.parameter)
        if (
            kept
            and (kept.start % BLOCK_SIZE or kept.stop % BLOCK_SIZE)
            and BLOCK_FORMATS[kind].levels
        ):
            from moekit.quant.rtn import quantize

            return quantize(self.read(band), kind)
        whole = QuantizedMatrix.concatenate(
            [stored.to_blocks(rows, kind) for stored, rows in self._iter_raw_rows(band)]
        )
        return whole.slice_columns(kept, self.name) if kept else whole

    @cached_property
    def fingerprint(self) -> str:
        """A hash of each parameter's first row. Adapters and runs store it: never change it.

        It is only a sample, and is all that those from before `checksum` can be checked against.
        """
        first_rows = (
            self.read(RowSlice(name, 0, rows.start, rows.start + 1)).astype("<f4").tobytes()
            for name, rows in self._hashed_rows
        )
        return hashlib.sha256(b"".join(sorted(first_rows))).hexdigest()[:20]

    @cached_property
    def _hashed_rows(self) -> list[tuple[str, range]]:
        return [
            (name, rows)
            for name, spec in self.specs.items()
            for rows in get_v1_parameters(spec).values()
        ]

    @cached_property
    def checksum(self) -> str:
        """A hash of all the weights, in any layout. Adapters and runs store it: never change it."""

        def of_parameter(hashed: tuple[str, range]) -> bytes:
            (name, rows), crc = hashed, 0  # CRC-32 is several times faster than SHA-256.
            shape = self.specs[name].shape
            for _, matrix, start, stop in iter_row_slices(
                name, (*shape[:-2], len(rows), shape[-1])
            ):
                row_slice = RowSlice(name, matrix, rows.start + start, rows.start + stop)
                for _, data in self._iter_raw_rows(row_slice):
                    crc = zlib.crc32(np.ascontiguousarray(data).data, crc)
            return crc.to_bytes(4)

        def of_all() -> str:
            digests = []
            with (
                console.progress_bar(
                    "Hashing the weights, once", len(self._hashed_rows)
                ) as advance,
                ThreadPoolExecutor(hardware.usable_cores()) as pool,
            ):
                for digest in pool.map(of_parameter, self._hashed_rows):
                    digests.append(digest)
                    advance(1)
            return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:20]

        return self._remembered("checksum", of_all)

    def _remembered(self, what: str, compute: Callable[[], str]) -> str:
        """The disk cache keeps what takes a pass over the weights, so a warm start makes none."""
        try:
            return disk_cache.get_or_create(
                disk_cache.build_entry_name(self.short_name, what, self.paths[0].parent),
                disk_cache.hash_key(disk_cache.fingerprint_files(self.paths), [*self.spans]),
                make=lambda path: path.write_text(compute()),
            ).read_text()
        except disk_cache.CacheWriteError:  # a model in floats needs no cache otherwise
            return compute()

    def _iter_raw_rows(self, band: RowSlice) -> Iterator[tuple[TensorInfo, np.ndarray]]:
        first = 0
        for part in self.spans[band.parameter][band.matrix]:
            start, stop = max(band.start - first, 0), min(band.stop - first, part.num_rows)
            if start < stop:
                yield self.tensor_infos[part.tensor_name], self._rows(part, start, stop)
            first += part.num_rows

    def _rows(self, part: TensorSpan, start: int, stop: int) -> np.ndarray:
        stored = self.tensor_infos[part.tensor_name]
        if not (size := part.interleaved_head_dim):
            return stored.read_rows(part.first_row + start, stop - start)
        first, last = start // size * size, -(-stop // size) * size
        pairs = stored.read_rows(part.first_row + first, last - first).reshape(
            (last - first) // size, size // 2, 2, -1
        )
        return pairs.swapaxes(1, 2).reshape(last - first, -1)[start - first : stop - first]
