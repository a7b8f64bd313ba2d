"""Reading a checkpoint's parameters a band of rows at a time, so that none is in memory whole."""

import hashlib
import json
import math
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from moekit.checkpoint.names import NAMES, Finder, Part
from moekit.checkpoint.source import Source
from moekit.config import ModelConfig
from moekit.errors import MoekitError
from moekit.model.transformer import Transformer
from moekit.weights import BLOCK, Shape

DTYPES = {"BF16": np.uint16, "F16": np.float16, "F32": np.float32, "F64": np.float64}
BAND_VALUES = 2**20


class Stored(NamedTuple):
    path: Path
    offset: int
    dtype: str
    shape: Shape


class Band(NamedTuple):
    """Rows of one matrix of a parameter. All but a matrix's last band are whole blocks of rows."""

    parameter: str
    matrix: int
    start: int
    stop: int


Reader = Callable[[Band], torch.Tensor]


def match(
    config: ModelConfig, stored: Mapping[str, Shape], model: str
) -> dict[str, list[list[Part]]]:
    finder = Finder(config, stored, model)
    parts = {name: finder.parts(name, shape) for name, shape in parameter_shapes(config).items()}
    finder.finish()
    return parts


def parameter_shapes(config: ModelConfig) -> dict[str, Shape]:
    return {name: tuple(p.shape) for name, p in Transformer.skeleton(config).named_parameters()}


def bands(name: str, shape: Shape) -> Iterator[Band]:
    rows = shape[-2] if len(shape) > 1 else shape[0]
    height = max(BAND_VALUES // shape[-1] // BLOCK, 1) * BLOCK if len(shape) > 1 else rows
    for matrix in range(math.prod(shape[:-2])):
        for start in range(0, rows, height):
            yield Band(name, matrix, start, min(start + height, rows))


class Checkpoint:
    """Fetches the weights, and checks every file and tensor before any value is read."""

    def __init__(self, source: Source, config: ModelConfig) -> None:
        files = source.weight_files()
        source.fetch(files, announce=True)
        self.name, self.label = source.name, source.label
        self.paths = [source.folder / file for file in files]
        self._stored = {name: entry for path in self.paths for name, entry in _header(path).items()}
        shapes = {name: stored.shape for name, stored in self._stored.items()}
        self._parts = match(config, shapes, source.name)
        self.is_bf16 = self._stored[self._parts["embedding"][0][0].tensor].dtype == "BF16"
        if config.tied:
            self._check_tie(config)

    def _check_tie(self, config: ModelConfig) -> None:
        """A checkpoint may repeat its embedding as a head. A tuned head must not go unused."""
        first = next(bands("embedding", (config.vocab_size, config.width)))
        for head in self._stored.keys() & set(NAMES["head"]):
            if not np.array_equal(_read_rows(self._stored[head], 0, first.stop), self.read(first)):
                raise MoekitError(
                    f"{self.name} ties its head to its embedding, but stores a different {head}. "
                    "Set tie_word_embeddings to false in its config."
                )

    def read(self, band: Band) -> np.ndarray:
        """The band's values, in float32."""
        pieces, first = [], 0
        for part in self._parts[band.parameter][band.matrix]:
            start, stop = max(band.start - first, 0), min(band.stop - first, part.rows)
            if start < stop:
                pieces.append(self._read_part(part, start, stop))
            first += part.rows
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def tensor(self, band: Band) -> torch.Tensor:
        return torch.from_numpy(self.read(band))

    @cached_property
    def fingerprint(self) -> str:
        """Of each parameter's first row, in any layout. Adapters store it: never change it."""
        rows = sorted(
            self.read(Band(name, 0, 0, 1)).astype("<f4").tobytes() for name in self._parts
        )
        return hashlib.sha256(b"".join(rows)).hexdigest()[:20]

    def _read_part(self, part: Part, start: int, stop: int) -> np.ndarray:
        stored = self._stored[part.tensor]
        if not (size := part.interleaved_head):
            return _read_rows(stored, part.first + start, stop - start)
        first, last = start // size * size, -(-stop // size) * size
        pairs = _read_rows(stored, first, last - first).reshape(-1, size // 2, 2, stored.shape[-1])
        return pairs.swapaxes(1, 2).reshape(last - first, -1)[start - first : stop - first]


def _read_rows(stored: Stored, first: int, rows: int) -> np.ndarray:
    """Read, rather than map: mapped pages would count against the process's memory."""
    dtype, row = np.dtype(DTYPES[stored.dtype]), stored.shape[1:][-1:]
    offset = stored.offset + first * math.prod(row) * dtype.itemsize
    values = np.fromfile(stored.path, dtype, rows * math.prod(row), offset=offset)
    if stored.dtype == "BF16":
        values = np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
    return values.astype(np.float32, copy=False).reshape(rows, *row)


def _header(path: Path) -> dict[str, Stored]:
    try:
        with safe_open(path, "numpy") as checked, path.open("rb") as file:
            names, length = checked.keys(), int.from_bytes(file.read(8), "little")
            entries = json.loads(file.read(length))
    except (SafetensorError, OSError) as error:
        raise MoekitError(
            f"{path} is cut off, damaged or unreadable ({error}). Download or copy it again."
        ) from error
    header = {}
    for name in names:
        dtype, shape, offsets = (entries[name][key] for key in ("dtype", "shape", "data_offsets"))
        if dtype not in DTYPES:
            raise MoekitError(f"{path} holds {name} as {dtype}. Use an unquantised checkpoint.")
        header[name] = Stored(path, 8 + length + offsets[0], dtype, tuple(shape))
    return header
