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

from moekit.backends.cpu.layout import CACHE_LINE
from moekit.backends.cpu.weights import OffloadHandle, PackedWeight, pack_rows
from moekit.backends.offload.disk import SECTOR_SIZE, DiskExpertCache, LayerExtent, read_range
from moekit.backends.offload.policy import EvictionPolicy, ExpertPrefetcher
from moekit.checkpoint.formats import (
    QuantTypeMap,
    cpu_weight_bytes,
    get_quant_types,
    is_routed_expert,
)
from moekit.checkpoint.reader import Checkpoint, RowSlice, iter_row_slices, parameter_shapes
from moekit.config import ModelConfig
from moekit.ops.interface import Weight
from moekit.quant import QUANT_BITS, Shape
from moekit.utils import console, disk_cache, hardware

PACKED_VERSION = 1
"""Raise this with any change to the packed bytes: the layout, the reading or the rounding."""

MAX_PACKING_THREADS = 16


class PackedEntry(NamedTuple):
    offset: int
    matrix_bytes: int  # of one matrix
    stride: int
    shape: Shape
    quant_type: str

    @property
    def num_bytes(self) -> int:
        return (math.prod(self.shape[:-2]) - 1) * self.stride + self.matrix_bytes

    def to_weight(self, data: np.ndarray) -> Weight:
        """From the bytes that it spans."""
        if self.quant_type not in QUANT_BITS:
            return torch.from_numpy(data.view(np.float32).reshape(self.shape).copy())
        rows = math.prod(self.shape[:-2]), self.matrix_bytes
        return PackedWeight(
            np.ndarray(rows, np.uint8, data, 0, (self.stride, 1)), self.shape, self.quant_type
        )


class PackedLayout:
    def __init__(self, config: ModelConfig, kinds: QuantTypeMap) -> None:
        self.entries: dict[str, PackedEntry] = {}
        self.expert_records: list[LayerExtent] = []  # for each layer with experts
        self.size, shapes = 0, parameter_shapes(config)
        for routed, run in groupby((name for name in shapes if name in kinds), is_routed_expert):
            sizes = {name: cpu_weight_bytes(shapes[name][-2:], kinds[name]) for name in run}
            if routed:
                self.size += -self.size % SECTOR_SIZE
                record = sum(sizes.values()) + -sum(sizes.values()) % SECTOR_SIZE
                self.expert_records.append(LayerExtent(self.size, record))
            for name, size in sizes.items():
                stride = record if routed else size
                self.entries[name] = PackedEntry(self.size, size, stride, shapes[name], kinds[name])
                self.size += size + -size % CACHE_LINE
            if routed:
                self.size = self.expert_records[-1].offset + config.num_local_experts * record


class PackedFile(NamedTuple):
    path: Path
    layout: PackedLayout
    overlay: "PackedFile | None" = None  # an adapter's saved weights, which take the place of some

    def file_for(self, name: str) -> "PackedFile":
        """The file that has this parameter."""
        return self.overlay if self.overlay and name in self.overlay.layout.entries else self

    def load_mmap(self, only: Container[str] | None = None) -> dict[str, Weight]:
        with self.path.open("rb") as file:
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        with suppress(AttributeError, OSError):  # not every system has huge pages
            mapping.madvise(mmap.MADV_HUGEPAGE)
        data = np.frombuffer(mapping, np.uint8)
        return {
            name: place.to_weight(data[place.offset :][: place.num_bytes])
            for name, place in self.layout.entries.items()
            if only is None or name in only
        } | (self.overlay.load_mmap(only) if self.overlay else {})

    def load_offloaded(self, residency: EvictionPolicy) -> dict[str, Weight]:
        """The routed experts are fetched as they are needed. The rest is read, so that it stays."""
        places, records = self.layout.entries, self.layout.expert_records
        overlaid = places | (self.overlay.layout.entries if self.overlay else {})
        weights = {
            name: place.to_weight(
                read_range(self.file_for(name).path, place.offset, place.num_bytes)
            )
            for name, place in overlaid.items()
            if not is_routed_expert(name)
        }
        store = DiskExpertCache(self.path, records, residency, _foresight(weights, residency))
        for index, name in enumerate(filter(is_routed_expert, places)):
            layer, (offset, size, _, shape, kind) = index // 3, places[name]
            data = store.slot_buffer[:, offset - records[layer].offset :][:, :size]
            paging = OffloadHandle(residency.slot_table[layer], partial(store.fetch, layer))
            weights[name] = PackedWeight(data, shape, kind, paging)
        return weights


def _foresight(weights: dict[str, Weight], residency: EvictionPolicy) -> ExpertPrefetcher | None:
    """For routers that read the stream, and choose among just these experts."""
    layers = [name.removesuffix(".router.weight") for name in weights if ".router.w" in name]
    routers = np.stack([weights[f"{ffn}.router.weight"] for ffn in layers])
    gains = np.stack([weights[f"{ffn}_norm.weight"] for ffn in layers])
    is_usual = routers.shape == (*residency.slot_table.shape, gains.shape[1])
    return ExpertPrefetcher(routers, gains, residency.top_k) if is_usual else None


def get_packed_file(checkpoint: Checkpoint, config: ModelConfig, weights: str) -> PackedFile:
    """An adapter's saved weights get a small file beside the base's, unless they are experts."""
    kinds, base = get_quant_types(config, weights, checkpoint.quant_types), checkpoint.unadapted
    changed = {name: kind for name, kind in kinds.items() if name in checkpoint.changed_parameters}
    if base is None or any(map(is_routed_expert, changed)):
        return _file(checkpoint, PackedLayout(config, kinds), weights)
    overlay = _file(checkpoint, PackedLayout(config, changed), weights)
    return get_packed_file(base, base.config, weights)._replace(overlay=overlay)


def _file(checkpoint: Checkpoint, layout: PackedLayout, weights: str) -> PackedFile:
    path = disk_cache.get_or_create(
        disk_cache.build_entry_name(checkpoint.short_name, weights, checkpoint.paths[0].parent),
        _key(checkpoint, layout),
        make=lambda path: _write(path, checkpoint, layout),
        is_valid=disk_cache.is_verified,
    )
    return PackedFile(path, layout)


def _key(checkpoint: Checkpoint, layout: PackedLayout) -> str:
    """Which bytes of which files go where. As JSON, it does not depend on any class's name."""
    files = disk_cache.fingerprint_files(checkpoint.paths)
    tensors = sorted(checkpoint.tensor_infos.items()), checkpoint.spans, checkpoint.shard_columns
    return disk_cache.hash_key(
        PACKED_VERSION, files, json.dumps([tensors, layout.entries], default=str)
    )


def _write(path: Path, checkpoint: Checkpoint, layout: PackedLayout) -> None:
    def write(band: RowSlice) -> int:
        place = layout.entries[band.parameter]
        if place.quant_type in QUANT_BITS:
            blocks = checkpoint.read_blocks(band, place.quant_type).check_finite(
                checkpoint.name, band.parameter
            )
            pieces = pack_rows(blocks, band.start, place.shape)
        else:
            values = checkpoint.read(band)
            pieces = [(band.start * values[0].nbytes, values)]
        with path.open("r+b") as file:
            for offset, data in pieces:
                file.seek(place.offset + band.matrix * place.stride + offset)
                file.write(data.tobytes())
        return sum(data.nbytes for _, data in pieces)

    disk_cache.preallocate(path, layout.size)
    work = [
        band
        for name, place in layout.entries.items()
        for band in iter_row_slices(name, place.shape)
    ]
    description = f"Packing the weights ({console.format_bytes(layout.size)}), once"
    with (
        console.progress_bar(description, layout.size) as advance,
        ThreadPoolExecutor(min(hardware.usable_cores(), MAX_PACKING_THREADS)) as pool,
    ):
        for written in pool.map(write, work):
            advance(written)
