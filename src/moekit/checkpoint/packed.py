"""Weights packed for the CPU kernels: written once to the disk cache, then mapped or paged.

The file is the parameters in the model's order. A routed expert's three matrices lie together in
whole sectors, so that one direct read fetches it. The layout follows from the config and is part
of the file's key, so there is no header.
"""

import json
import math
import mmap
from collections.abc import Container
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from moekit import console, disk_cache, hardware
from moekit.checkpoint.formats import Kinds, bytes_of, is_routed, kinds_of
from moekit.checkpoint.tensors import Band, Checkpoint, bands, parameter_shapes
from moekit.config import ModelConfig
from moekit.ops.cpu.layout import CACHE_LINE
from moekit.ops.cpu.panels import Paging, Panels, pack_rows
from moekit.ops.interface import Weight
from moekit.weights import BITS, Shape
from moekit.weights.foresight import Foresight
from moekit.weights.reading import SECTOR, read_range
from moekit.weights.residency import Residency
from moekit.weights.store import ExpertStore, Records

PACKED_VERSION = 1
"""Raise this with any change to the packed bytes: the layout, the reading or the rounding."""

MOST_THREADS = 16


class Place(NamedTuple):
    offset: int
    size: int  # of one matrix
    stride: int
    shape: Shape
    kind: str

    @property
    def span(self) -> int:
        return (math.prod(self.shape[:-2]) - 1) * self.stride + self.size

    def weight(self, data: np.ndarray) -> Weight:
        """From the bytes that it spans."""
        if self.kind not in BITS:
            return torch.from_numpy(data.view(np.float32).reshape(self.shape).copy())
        rows = math.prod(self.shape[:-2]), self.size
        return Panels(np.ndarray(rows, np.uint8, data, 0, (self.stride, 1)), self.shape, self.kind)


class Layout:
    def __init__(self, config: ModelConfig, kinds: Kinds) -> None:
        self.places: dict[str, Place] = {}
        self.records: list[Records] = []  # for each layer with experts
        self.size, shapes = 0, parameter_shapes(config)
        for routed, run in groupby((name for name in shapes if name in kinds), is_routed):
            sizes = {name: bytes_of(shapes[name][-2:], kinds[name]) for name in run}
            if routed:
                self.size += -self.size % SECTOR
                record = sum(sizes.values()) + -sum(sizes.values()) % SECTOR
                self.records.append(Records(self.size, record))
            for name, size in sizes.items():
                stride = record if routed else size
                self.places[name] = Place(self.size, size, stride, shapes[name], kinds[name])
                self.size += size + -size % CACHE_LINE
            if routed:
                self.size = self.records[-1].offset + config.held_experts * record


class Packed(NamedTuple):
    path: Path
    layout: Layout
    overlay: "Packed | None" = None  # an adapter's saved weights, which take the place of some

    def holding(self, name: str) -> "Packed":
        """The file that has this parameter."""
        return self.overlay if self.overlay and name in self.overlay.layout.places else self

    def mapped(self, only: Container[str] | None = None) -> dict[str, Weight]:
        with self.path.open("rb") as file:
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        with suppress(AttributeError, OSError):  # not every system has huge pages
            mapping.madvise(mmap.MADV_HUGEPAGE)
        data = np.frombuffer(mapping, np.uint8)
        return {
            name: place.weight(data[place.offset :][: place.span])
            for name, place in self.layout.places.items()
            if only is None or name in only
        } | (self.overlay.mapped(only) if self.overlay else {})

    def paged(self, residency: Residency) -> dict[str, Weight]:
        """The routed experts are fetched as they are needed. The rest is read, so that it stays."""
        places, records = self.layout.places, self.layout.records
        overlaid = places | (self.overlay.layout.places if self.overlay else {})
        weights = {
            name: place.weight(read_range(self.holding(name).path, place.offset, place.span))
            for name, place in overlaid.items()
            if not is_routed(name)
        }
        store = ExpertStore(self.path, records, residency, _foresight(weights, residency))
        for index, name in enumerate(filter(is_routed, places)):
            layer, (offset, size, _, shape, kind) = index // 3, places[name]
            data = store.pool[:, offset - records[layer].offset :][:, :size]
            paging = Paging(residency.slots[layer], partial(store.fetch, layer))
            weights[name] = Panels(data, shape, kind, paging)
        return weights


def _foresight(weights: dict[str, Weight], residency: Residency) -> Foresight | None:
    """For routers that read the stream, and choose among just these experts."""
    layers = [name.removesuffix(".router.weight") for name in weights if ".router.w" in name]
    routers = np.stack([weights[f"{ffn}.router.weight"] for ffn in layers])
    gains = np.stack([weights[f"{ffn}_norm.weight"] for ffn in layers])
    is_usual = routers.shape == (*residency.slots.shape, gains.shape[1])
    return Foresight(routers, gains, residency.chosen) if is_usual else None


def packed(checkpoint: Checkpoint, config: ModelConfig, weights: str) -> Packed:
    """An adapter's saved weights get a small file beside the base's, unless they are experts."""
    kinds, base = kinds_of(config, weights, checkpoint.kinds), checkpoint.unadapted
    changed = {name: kind for name, kind in kinds.items() if name in checkpoint.changed}
    if base is None or any(map(is_routed, changed)):
        return _file(checkpoint, Layout(config, kinds), weights)
    overlay = _file(checkpoint, Layout(config, changed), weights)
    return packed(base, base.config, weights)._replace(overlay=overlay)


def _file(checkpoint: Checkpoint, layout: Layout, weights: str) -> Packed:
    path = disk_cache.obtain(
        disk_cache.label(checkpoint.label, weights, checkpoint.paths[0].parent),
        _key(checkpoint, layout),
        make=lambda path: _write(path, checkpoint, layout),
        intact=disk_cache.is_verified,
    )
    return Packed(path, layout)


def _key(checkpoint: Checkpoint, layout: Layout) -> str:
    """Which bytes of which files go where. As JSON, it does not depend on any class's name."""
    files = disk_cache.stamps(checkpoint.paths)
    tensors = sorted(checkpoint.stored.items()), checkpoint.parts, checkpoint.columns
    return disk_cache.digest(
        PACKED_VERSION, files, json.dumps([tensors, layout.places], default=str)
    )


def _write(path: Path, checkpoint: Checkpoint, layout: Layout) -> None:
    def write(band: Band) -> int:
        place = layout.places[band.parameter]
        if place.kind in BITS:
            blocks = checkpoint.blocks(band, place.kind).checked(checkpoint.name, band.parameter)
            pieces = pack_rows(blocks, band.start, place.shape)
        else:
            values = checkpoint.read(band)
            pieces = [(band.start * values[0].nbytes, values)]
        with path.open("r+b") as file:
            for offset, data in pieces:
                file.seek(place.offset + band.matrix * place.stride + offset)
                file.write(data.tobytes())
        return sum(data.nbytes for _, data in pieces)

    disk_cache.reserve(path, layout.size)
    work = [band for name, place in layout.places.items() for band in bands(name, place.shape)]
    description = f"Packing the weights ({console.size(layout.size)}), once"
    with (
        console.progress(description, layout.size) as advance,
        ThreadPoolExecutor(min(hardware.usable_cores(), MOST_THREADS)) as pool,
    ):
        for written in pool.map(write, work):
            advance(written)
