"""The file of packed weights in the disk cache, which is written once and then memory-mapped.

The file holds the parameters in the model's order. A routed expert's matrices lie together in
whole disk sectors, so that expert offload can fetch it with one direct read. The layout follows
from the config and is part of the file's cache key, so there is no header.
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
from moekit.backends.cpu.weights import (
    OffloadHandle,
    PackedWeight,
    get_part_shape,
    pack_rows,
    packed_matrix_bytes,
)
from moekit.backends.offload.disk import SECTOR_SIZE, DiskExpertCache, LayerExtent, read_range
from moekit.backends.offload.policy import EvictionPolicy, ExpertPrefetcher
from moekit.checkpoint.quant_config import QuantTypeMap, get_quant_types, get_stored_bytes
from moekit.checkpoint.reader import Checkpoint, RowSlice, iter_row_slices
from moekit.config import ModelConfig
from moekit.model.specs import ParamSpec, Role
from moekit.model.transformer import parameter_specs
from moekit.ops.interface import Weight
from moekit.quant import Shape
from moekit.quant.formats import BLOCK_FORMATS
from moekit.utils import console, disk_cache, hardware

PACKED_VERSION = 1
"""Raise this with any change to the packed bytes: the layout, the reading or the rounding."""

MAX_PACKING_THREADS = 16


class PackedEntry(NamedTuple):
    """The position and format of one parameter in the file."""

    offset: int
    matrix_bytes: int
    stride: int  # This many bytes separate the starts of two matrices in a stack.
    shape: Shape
    quant_type: str
    num_parts: int

    @property
    def num_bytes(self) -> int:
        return (math.prod(self.shape[:-2]) - 1) * self.stride + self.matrix_bytes

    def to_weight(self, data: np.ndarray) -> Weight:
        """Build the weight from the `num_bytes` bytes at `offset` in the file."""
        if self.quant_type not in BLOCK_FORMATS:
            return torch.from_numpy(data.view(np.float32).reshape(self.shape).copy())
        shape = math.prod(self.shape[:-2]), self.matrix_bytes
        matrices = np.ndarray(shape, np.uint8, buffer=data, strides=(self.stride, 1))
        return PackedWeight(matrices, self.shape, self.quant_type, num_parts=self.num_parts)


def get_num_parts(spec: ParamSpec) -> int:
    """The SwiGLU kernel reads the gate and up projections as two matrices. QKV is one."""
    return 2 if spec.gated else 1


def get_packed_bytes(spec: ParamSpec, quant_type: str) -> int:
    """Return the size of a whole parameter in the CPU's layout."""
    if quant_type not in BLOCK_FORMATS:
        return get_stored_bytes(spec, quant_type)
    matrix_bytes = packed_matrix_bytes(spec.shape, quant_type, get_num_parts(spec))
    return math.prod(spec.shape[:-2]) * matrix_bytes


class PackedLayout:
    """Computes where each of the parameters in `quant_types` lies in the file."""

    def __init__(self, config: ModelConfig, quant_types: QuantTypeMap) -> None:
        self.specs = [spec for spec in parameter_specs(config).values() if spec.name in quant_types]
        self.entries: dict[str, PackedEntry] = {}
        self.expert_records: list[LayerExtent] = []  # There is one for each MoE layer.
        self.size = 0
        for is_routed, specs in groupby(self.specs, lambda spec: spec.is_routed_expert):
            matrix_bytes = {
                spec: get_packed_bytes(spec, quant_types[spec.name]) // math.prod(spec.shape[:-2])
                for spec in specs
            }
            if is_routed:
                self.size += -self.size % SECTOR_SIZE
                expert_bytes = sum(matrix_bytes.values())
                expert_bytes += -expert_bytes % SECTOR_SIZE
                self.expert_records.append(LayerExtent(self.size, expert_bytes))
            for spec, size in matrix_bytes.items():
                self.entries[spec.name] = PackedEntry(
                    offset=self.size,
                    matrix_bytes=size,
                    stride=expert_bytes if is_routed else size,
                    shape=spec.shape,
                    quant_type=quant_types[spec.name],
                    num_parts=get_num_parts(spec),
                )
                self.size += size + -size % CACHE_LINE
            if is_routed:
                self.size = (
                    self.expert_records[-1].offset + config.num_experts_on_rank * expert_bytes
                )


class PackedFile(NamedTuple):
    """A file of packed weights, and any second file with the ones that an adapter replaces."""

    path: Path
    layout: PackedLayout
    overlay: "PackedFile | None" = None

    def file_for(self, name: str) -> "PackedFile":
        """Return the file that holds this parameter."""
        return self.overlay if self.overlay and name in self.overlay.layout.entries else self

    def load_mmap(self, only: Container[str] | None = None) -> dict[str, Weight]:
        """Memory-map the file and return its weights, or `only` those with these names."""
        with self.path.open("rb") as file:
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        with suppress(AttributeError, OSError):  # Not every system has huge pages.
            mapping.madvise(mmap.MADV_HUGEPAGE)
        data = np.frombuffer(mapping, np.uint8)
        weights = {
            name: entry.to_weight(data[entry.offset : entry.offset + entry.num_bytes])
            for name, entry in self.layout.entries.items()
            if only is None or name in only
        }
        if self.overlay:
            weights |= self.overlay.load_mmap(only)
        return weights

    def load_offloaded(self, policy: EvictionPolicy) -> dict[str, Weight]:
        """Leave the routed experts on disk. Read the rest, so that the OS cannot evict it."""
        specs = self.layout.specs + (self.overlay.layout.specs if self.overlay else [])
        weights = {}
        for name in {spec.name for spec in specs if not spec.is_routed_expert}:
            file = self.file_for(name)
            entry = file.layout.entries[name]
            weights[name] = entry.to_weight(read_range(file.path, entry.offset, entry.num_bytes))

        extents = self.layout.expert_records
        prefetcher = _build_prefetcher(self.layout.specs, weights, policy)
        cache = DiskExpertCache(self.path, extents, policy, prefetcher)
        routed = (spec for spec in self.layout.specs if spec.is_routed_expert)
        for index, (_, layer_specs) in enumerate(groupby(routed, lambda spec: spec.layer)):
            handle = OffloadHandle(policy.slot_table[index], partial(cache.fetch, index))
            for spec in layer_specs:
                entry = self.layout.entries[spec.name]
                start = entry.offset - extents[index].offset
                data = cache.slot_buffer[:, start : start + entry.matrix_bytes]
                weights[spec.name] = PackedWeight(
                    data, entry.shape, entry.quant_type, handle, entry.num_parts
                )
        return weights


def _build_prefetcher(
    specs: list[ParamSpec], weights: dict[str, Weight], policy: EvictionPolicy
) -> ExpertPrefetcher | None:
    """Return a prefetcher if the routers read the residual stream and score just these experts."""
    routers = {spec.layer: weights[spec.name] for spec in specs if spec.role is Role.ROUTER}
    norms = {spec.layer: weights[spec.name] for spec in specs if spec.role is Role.FFN_NORM}
    router_weights = np.stack(list(routers.values()))
    norm_weights = np.stack([norms[layer] for layer in routers])
    if router_weights.shape != (*policy.slot_table.shape, norm_weights.shape[1]):
        return None
    return ExpertPrefetcher(router_weights, norm_weights, policy.top_k)


def get_packed_file(checkpoint: Checkpoint, config: ModelConfig, weight_format: str) -> PackedFile:
    """Return a checkpoint's packed file, and write it first if it is not in the disk cache.

    Weights that an adapter replaces go in a small overlay, unless any are routed experts.
    """
    quant_types = get_quant_types(config, weight_format, checkpoint.quant_types)
    base = checkpoint.unadapted
    changed = {
        name: quant_type
        for name, quant_type in quant_types.items()
        if name in checkpoint.changed_parameters
    }
    if base is None or any(checkpoint.specs[name].is_routed_expert for name in changed):
        return _get_or_write(checkpoint, PackedLayout(config, quant_types), weight_format)
    overlay = _get_or_write(checkpoint, PackedLayout(config, changed), weight_format)
    return get_packed_file(base, base.config, weight_format)._replace(overlay=overlay)


def _get_or_write(checkpoint: Checkpoint, layout: PackedLayout, weight_format: str) -> PackedFile:
    folder = checkpoint.paths[0].parent
    path = disk_cache.get_or_create(
        disk_cache.build_entry_name(checkpoint.short_name, weight_format, folder),
        _get_cache_key(checkpoint, layout),
        make=lambda path: _write(path, checkpoint, layout),
        is_valid=disk_cache.is_verified,
    )
    return PackedFile(path, layout)


def _get_cache_key(checkpoint: Checkpoint, layout: PackedLayout) -> str:
    """Hash which bytes of which files go where. JSON keeps class names out of the key."""
    files = disk_cache.fingerprint_files(checkpoint.paths)
    tensors = sorted(checkpoint.tensor_infos.items()), checkpoint.spans, checkpoint.shard_columns
    return disk_cache.hash_key(
        PACKED_VERSION, files, json.dumps([tensors, layout.entries], default=str)
    )


def _write(path: Path, checkpoint: Checkpoint, layout: PackedLayout) -> None:
    def write_slice(row_slice: RowSlice) -> int:
        entry = layout.entries[row_slice.parameter]
        pieces = _pack_slice(checkpoint, row_slice, entry)
        with path.open("r+b") as file:
            for offset, data in pieces:
                file.seek(entry.offset + row_slice.matrix * entry.stride + offset)
                file.write(data.tobytes())
        return sum(data.nbytes for _, data in pieces)

    disk_cache.preallocate(path, layout.size)
    row_slices = [
        row_slice
        for name, entry in layout.entries.items()
        for row_slice in iter_row_slices(name, entry.shape, entry.num_parts)
    ]
    description = f"Packing the weights ({console.format_bytes(layout.size)}), once"
    with (
        console.progress_bar(description, layout.size) as advance,
        ThreadPoolExecutor(min(hardware.usable_cores(), MAX_PACKING_THREADS)) as pool,
    ):
        for num_bytes in pool.map(write_slice, row_slices):
            advance(num_bytes)


def _pack_slice(
    checkpoint: Checkpoint, row_slice: RowSlice, entry: PackedEntry
) -> list[tuple[int, np.ndarray]]:
    """Read and pack some rows, and return each piece after its byte offset in their matrix."""
    if entry.quant_type not in BLOCK_FORMATS:
        values = checkpoint.read(row_slice)
        return [(row_slice.start * values[0].nbytes, values)]
    rows = checkpoint.read_blocks(row_slice, entry.quant_type)
    rows.check_finite(checkpoint.name, row_slice.parameter)
    part_shape = get_part_shape(entry.shape, entry.num_parts)
    part, first_row = divmod(row_slice.start, part_shape[-2])
    part_start = part * entry.matrix_bytes // entry.num_parts
    return [(part_start + offset, data) for offset, data in pack_rows(rows, first_row, part_shape)]
