"""Weights packed for the CPU kernels: written once to the disk cache, then mapped.

The file is the parameters in the model's order, each starting on a cache line. Its layout
follows from the config and is part of its key, so it needs no header.
"""

import mmap
import os
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from moekit import console, disk_cache, hardware
from moekit.checkpoint.formats import bits_of, bytes_of
from moekit.checkpoint.tensors import Band, Checkpoint, bands, parameter_shapes
from moekit.config import ModelConfig
from moekit.errors import MoekitError
from moekit.ops.cpu.layout import CACHE_LINE
from moekit.ops.cpu.panels import Panels, pack_rows
from moekit.ops.interface import Weight
from moekit.weights import Shape

PACKING_CODE = ("weights/*.py", "checkpoint/*.py", "ops/cpu/panels.py", "ops/cpu/layout.py")
MOST_THREADS = 16


class Place(NamedTuple):
    offset: int
    size: int
    shape: Shape
    bits: int


class Layout:
    def __init__(self, config: ModelConfig, weights: str) -> None:
        self.places: dict[str, Place] = {}
        self.size = 0
        for name, shape in parameter_shapes(config).items():
            size = bytes_of(config, name, shape, weights)
            self.places[name] = Place(self.size, size, shape, bits_of(config, name, shape, weights))
            self.size += size + -size % CACHE_LINE

    def weights_in(self, data: np.ndarray) -> dict[str, Weight]:
        weights: dict[str, Weight] = {}
        for name, (offset, size, shape, bits) in self.places.items():
            part = data[offset : offset + size]
            if bits == 32:
                weights[name] = torch.from_numpy(part.view(np.float32).reshape(shape).copy())
            else:
                weights[name] = Panels(part, shape, bits)
        return weights


def packed_weights(checkpoint: Checkpoint, config: ModelConfig, weights: str) -> dict[str, Weight]:
    path, layout = packed_file(checkpoint, config, weights)
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    with suppress(AttributeError, OSError):  # not every system has huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return layout.weights_in(np.frombuffer(mapping, np.uint8))


def packed_file(checkpoint: Checkpoint, config: ModelConfig, weights: str) -> tuple[Path, Layout]:
    layout = Layout(config, weights)
    stats = [(path.name, path.stat()) for path in checkpoint.paths]
    files = [(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino) for name, s in stats]
    code = disk_cache.source_code(*PACKING_CODE)
    key = disk_cache.digest(files, layout.places, config.head_size, code)
    label = re.sub(r"[^\w.-]+", "_", checkpoint.label)[:80]
    name = f"{label}-{weights}-{disk_cache.digest(checkpoint.paths[0].parent)[:6]}"
    path = disk_cache.obtain(
        name,
        key,
        make=lambda path: _write(path, checkpoint, layout, weights),
        intact=lambda path: path.stat().st_size == layout.size,
    )
    return path, layout


def _write(path: Path, checkpoint: Checkpoint, layout: Layout, weights: str) -> None:
    def write(band: Band) -> int:
        place, values = layout.places[band.parameter], checkpoint.read(band)
        try:
            if place.bits == 32:
                pieces = [(band.start * values[0].nbytes, values)]
            else:
                pieces = pack_rows(values, band.matrix, band.start, place.shape, place.bits)
        except OverflowError:
            raise MoekitError(
                f"{checkpoint.name}: {band.parameter} holds NaN or huge values. "
                "The checkpoint is damaged; use another copy."
            ) from None
        with path.open("r+b") as file:
            for offset, data in pieces:
                file.seek(place.offset + offset)
                file.write(data.data)
        return sum(data.nbytes for _, data in pieces)

    path.touch()
    os.truncate(path, layout.size)
    work = [band for name, place in layout.places.items() for band in bands(name, place.shape)]
    description = f"Packing the weights as {weights} ({console.size(layout.size)}), once"
    with (
        console.progress(description, layout.size) as advance,
        ThreadPoolExecutor(min(hardware.usable_cores(), MOST_THREADS)) as pool,
    ):
        for written in pool.map(write, work):
            advance(written)
