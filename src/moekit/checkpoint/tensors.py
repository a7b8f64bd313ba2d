"""Reading a checkpoint's parameters a band of rows at a time, so that none is in memory whole."""

import hashlib
import math
import zlib
from collections.abc import Callable, Container, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
import torch

from moekit import console, disk_cache, hardware
from moekit.checkpoint.names import Finder, Part, fused_with
from moekit.checkpoint.source import Source
from moekit.checkpoint.stored import Stored
from moekit.config import ModelConfig
from moekit.model.transformer import Transformer
from moekit.weights import BITS, BLOCK, Shape
from moekit.weights.blocks import KINDS, Blocks

BAND_VALUES = 2**20


class Band(NamedTuple):
    """Rows of one matrix of a parameter. All but a matrix's last band are whole blocks of rows."""

    parameter: str
    matrix: int
    start: int
    stop: int


Reader = Callable[[Band], torch.Tensor]


class Catalogue:
    """Where each parameter lies among some stored tensors, all of which must have a use."""

    def __init__(self, config: ModelConfig, stored: Mapping[str, Stored], model: str) -> None:
        finder = Finder(config, {name: each.shape for name, each in stored.items()}, model)
        self.stored = stored
        self.parts = {name: finder.parts(name, s) for name, s in parameter_shapes(config).items()}
        finder.finish()

    def types(self, parameter: str) -> set[str]:
        return {self.stored[p.tensor].dtype for parts in self.parts[parameter] for p in parts}

    @cached_property
    def kinds(self) -> dict[str, str]:
        """Of those that can stay in four bits: they are multiplied, and of one kind throughout."""
        kinds = {}
        for name in self.parts.keys() - {"embedding"}:
            types = {dtype for each in fused_with(name) for dtype in self.types(each)}
            kind, *others = {KINDS.get(dtype, "q8") for dtype in types}
            if BITS[kind] == 4 and not others:
                kinds[name] = kind
        return kinds


@cache
def parameter_shapes(config: ModelConfig) -> Mapping[str, Shape]:
    return {
        name: (config.held_experts, *p.shape[1:]) if ".experts." in name else tuple(p.shape)
        for name, p in Transformer.skeleton(config).named_parameters()
    }


def bands(name: str, shape: Shape) -> Iterator[Band]:
    rows = shape[-2] if len(shape) > 1 else shape[0]
    height = max(BAND_VALUES // shape[-1] // BLOCK, 1) * BLOCK if len(shape) > 1 else BAND_VALUES
    for matrix in range(math.prod(shape[:-2])):
        for start in range(0, rows, height):
            yield Band(name, matrix, start, min(start + height, rows))


class Checkpoint(Catalogue):
    """Fetches the weights, and checks every file and tensor before any value is read."""

    unadapted: "Checkpoint | None" = None  # if an adapter's saved weights take the place of some
    changed: Container[str] = ()  # the parameters that differ from `unadapted`'s

    def __init__(self, source: Source, config: ModelConfig) -> None:
        source.fetch(source.weight_files(), announce=True)
        super().__init__(config, source.tensors(), source.name)
        self.name, self.label, self.config = source.name, source.label, config
        self.paths = sorted({stored.path for stored in self.stored.values()})
        self.columns: dict[str, range] = {}  # where a rank takes only some
        self.is_bf16 = self.types("embedding") == {"BF16"}

    @property
    def base(self) -> "Checkpoint":
        """The checkpoint without an adapter's saved weights."""
        return self.unadapted or self

    def repeats_embedding(self) -> bool:
        """Whether every row of the head equals the embedding's."""

        def compare() -> str:
            shape = self.stored[self.parts["head"][0][0].tensor].shape
            pairs = zip(bands("head", shape), bands("embedding", shape), strict=True)
            return str(all(np.array_equal(self.read(h), self.read(e)) for h, e in pairs))

        return self._remembered("tying", compare) == "True"

    def read(self, band: Band) -> np.ndarray:
        """The band's values, in float32."""
        pieces = [stored.floats(rows) for stored, rows in self._pieces(band)]
        values = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
        kept = self.columns.get(band.parameter)
        return values[:, kept.start : kept.stop] if kept else values

    def tensor(self, band: Band) -> torch.Tensor:
        return torch.from_numpy(self.read(band))

    def blocks(self, band: Band, kind: str) -> Blocks:
        kept = self.columns.get(band.parameter)
        if kept and (kept.start % BLOCK or kept.stop % BLOCK) and kind != "q4m":
            from moekit.weights.quantise import quantise

            return quantise(self.read(band), kind)
        whole = Blocks.joined([stored.blocks(rows, kind) for stored, rows in self._pieces(band)])
        return whole.narrowed(kept, self.name) if kept else whole

    @cached_property
    def fingerprint(self) -> str:
        """A hash of each parameter's first row. Adapters and runs store it: never change it.

        It is only a sample, and is all that those from before `checksum` can be checked against.
        """
        rows = sorted(self.read(Band(name, 0, 0, 1)).astype("<f4").tobytes() for name in self.parts)
        return hashlib.sha256(b"".join(rows)).hexdigest()[:20]

    @cached_property
    def checksum(self) -> str:
        """A hash of all the weights, in any layout. Adapters and runs store it: never change it."""

        def of_parameter(name: str) -> bytes:
            crc = 0  # several times faster than SHA-256, and enough to notice a change
            for matrix, parts in enumerate(self.parts[name]):
                shape = sum(part.rows for part in parts), self.stored[parts[0].tensor].shape[-1]
                for band in bands(name, shape):
                    for _, rows in self._pieces(band._replace(matrix=matrix)):
                        crc = zlib.crc32(np.ascontiguousarray(rows).data, crc)
            return crc.to_bytes(4)

        def of_all() -> str:
            digests = []
            with (
                console.progress("Hashing the weights, once", len(self.parts)) as advance,
                ThreadPoolExecutor(hardware.usable_cores()) as pool,
            ):
                for digest in pool.map(of_parameter, self.parts):
                    digests.append(digest)
                    advance(1)
            return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:20]

        return self._remembered("checksum", of_all)

    def _remembered(self, what: str, compute: Callable[[], str]) -> str:
        """The disk cache keeps what takes a pass over the weights, so a warm start makes none."""
        try:
            return disk_cache.obtain(
                disk_cache.label(self.label, what, self.paths[0].parent),
                disk_cache.digest(disk_cache.stamps(self.paths), [*self.parts]),
                make=lambda path: path.write_text(compute()),
            ).read_text()
        except disk_cache.Unwritable:  # a model in floats needs no cache otherwise
            return compute()

    def _pieces(self, band: Band) -> Iterator[tuple[Stored, np.ndarray]]:
        first = 0
        for part in self.parts[band.parameter][band.matrix]:
            start, stop = max(band.start - first, 0), min(band.stop - first, part.rows)
            if start < stop:
                yield self.stored[part.tensor], self._rows(part, start, stop)
            first += part.rows

    def _rows(self, part: Part, start: int, stop: int) -> np.ndarray:
        stored = self.stored[part.tensor]
        if not (size := part.interleaved_head):
            return stored.rows(part.first + start, stop - start)
        first, last = start // size * size, -(-stop // size) * size
        pairs = stored.rows(part.first + first, last - first).reshape(
            (last - first) // size, size // 2, 2, -1
        )
        return pairs.swapaxes(1, 2).reshape(last - first, -1)[start - first : stop - first]
