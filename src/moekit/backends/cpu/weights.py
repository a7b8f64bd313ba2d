"""Blocks of weights in the order that the tiles read them.

A matrix is cut into panels of 32 rows. A block of a panel is its rows' factors and eight steps,
each with four codes of every row in turn; in four bits, two steps share their bytes. A matrix
holds all its factors and then its planes, over which every block's steps are dealt.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from moekit.backends.cpu.buffers import NULL_PTR
from moekit.backends.cpu.kernel_args import FunctionPtr, PackedWeightView
from moekit.backends.cpu.layout import (
    NUM_PLANES,
    PANEL_SIZE,
    block_plane_bytes,
    block_scale_bytes,
    pad_to_panel,
)
from moekit.quant import BLOCK_SIZE, Shape
from moekit.quant.formats import BLOCK_FORMATS, QuantizedMatrix


class OffloadHandle(NamedTuple):
    """For a stack that is in memory only in part."""

    slots: np.ndarray  # where each matrix is, for as long as it is in use
    fetch: Callable[[dict[int, int], np.ndarray], Iterator[list[int]]]  # as `ExpertStore`'s


@dataclass(frozen=True)
class PackedWeight:
    """A packed matrix, or a stack of them. `shape` is what it was before padding."""

    data: np.ndarray  # [matrices or slots, bytes], with any stride
    shape: Shape
    quant_type: str
    offload: OffloadHandle | None = None
    num_parts: int = 1  # The gate and up projections are packed one after the other.

    def __post_init__(self) -> None:
        count = len(self.data) if self.offload else math.prod(self.shape[:-2])
        matrix_bytes = packed_matrix_bytes(self.shape, self.quant_type, self.num_parts)
        if self.data.shape != (count, matrix_bytes):
            raise ValueError(f"{self.data.shape} bytes are not {self.shape} in {self.quant_type}")

    def split(self) -> list["PackedWeight"]:
        """Return a view of each part, which is what the kernels read."""
        shape = get_part_shape(self.shape, self.num_parts)
        return [
            PackedWeight(data, shape, self.quant_type, self.offload)
            for data in np.split(self.data, self.num_parts, axis=1)
        ]

    def __getitem__(self, matrix: int) -> Tensor:
        """Dequantise one matrix of the stack to float32."""
        block_format, parts = BLOCK_FORMATS[self.quant_type], []
        for part in self.split():
            data = torch.tensor(part.data[matrix])
            levels, scales = unpack_matrix(data, part.shape, self.quant_type)
            blocks, scales = levels.unflatten(1, (-1, BLOCK_SIZE)).float(), scales.float()
            if block_format.has_min:
                parts.append((blocks + block_format.zero_point) * scales[..., :1] + scales[..., 1:])
            else:
                parts.append(blocks * scales)
        return torch.cat(parts).flatten(1)[:, : self.shape[-1]]

    @property
    def bits(self) -> int:
        return BLOCK_FORMATS[self.quant_type].bits

    def kernel_view(self, multiply: FunctionPtr = 0) -> PackedWeightView:
        outputs, width = map(pad_to_panel, self.shape[-2:])
        slots = self.offload.slots if self.offload else NULL_PTR
        sizes = (
            outputs // PANEL_SIZE,
            width // BLOCK_SIZE,
            block_scale_bytes(self.quant_type),
            block_plane_bytes(self.quant_type),
        )
        return PackedWeightView(self.data, self.data.strides[0], slots, *sizes, multiply)

    def scales_and_codes(self) -> tuple[np.ndarray, np.ndarray]:
        """Views of each matrix's factors, `[panels, blocks, 1 or 2, PANEL]`, and of its planes."""
        factors, codes = np.split(
            self.data, [_blocks(self.shape) * block_scale_bytes(self.quant_type)], 1
        )
        grid = (
            len(self.data),
            pad_to_panel(self.shape[-2]) // PANEL_SIZE,
            -1,
            BLOCK_FORMATS[self.quant_type].num_params,
            PANEL_SIZE,
        )
        return factors.view(np.float16).reshape(grid), codes


def get_part_shape(shape: Shape, num_parts: int) -> Shape:
    return (*shape[:-2], shape[-2] // num_parts, shape[-1])


def packed_matrix_bytes(shape: Shape, quant_type: str, num_parts: int = 1) -> int:
    block_bytes = block_scale_bytes(quant_type) + NUM_PLANES * block_plane_bytes(quant_type)
    return num_parts * _blocks(get_part_shape(shape, num_parts)) * block_bytes


def pack_rows(blocks: QuantizedMatrix, first: int, shape: Shape) -> list[tuple[int, np.ndarray]]:
    """A matrix's rows from a panel's `first` on, as pieces and their offsets in the matrix."""
    kind, codes, factors = blocks
    if missing := -len(codes) % PANEL_SIZE:
        codes, factors = (np.pad(a, [(0, missing), (0, 0), (0, 0)]) for a in (codes, factors))
    steps, count = codes.view(np.uint32), codes.shape[1]
    if BLOCK_FORMATS[kind].bits == 4:
        steps = steps[..., 0::2] | steps[..., 1::2] << np.uint32(4)
    planes = steps.reshape(
        -1, PANEL_SIZE, count, BLOCK_FORMATS[kind].bits // NUM_PLANES, NUM_PLANES
    ).transpose(4, 0, 2, 3, 1)

    before, start = first // PANEL_SIZE * count, _blocks(shape) * block_scale_bytes(kind)
    by_panel = factors.reshape(len(factors) // PANEL_SIZE, PANEL_SIZE, -1).mT
    pieces = [(before * block_scale_bytes(kind), by_panel.copy())]
    for index, plane in enumerate(planes):
        pieces.append(
            (start + (index * _blocks(shape) + before) * block_plane_bytes(kind), plane.copy())
        )
    return pieces


def unpack_matrix(data: Tensor, shape: Shape, kind: str) -> tuple[Tensor, Tensor]:
    """One packed matrix's signed codes and their factors, by rows, on the device of its bytes."""
    rows, panels, bits = shape[-2], pad_to_panel(shape[-2]) // PANEL_SIZE, BLOCK_FORMATS[kind].bits
    split = _blocks(shape) * block_scale_bytes(kind)
    factors = data[:split].view(torch.float16).view(panels, -1, PANEL_SIZE).mT.flatten(0, 1)
    steps = data[split:].view(NUM_PLANES, panels, -1, bits // NUM_PLANES, PANEL_SIZE, 1, 4)
    if bits == 4:
        steps = torch.cat([steps & 15, steps >> 4], -2)
    codes = steps.permute(1, 4, 2, 3, 0, 5, 6).reshape(len(factors), -1)
    levels = (codes - 2 ** (bits - 1)).view(torch.int8)
    return levels[:rows], factors[:rows].unflatten(1, (-1, BLOCK_FORMATS[kind].num_params))


def _blocks(shape: Shape) -> int:
    """In all the panels of one matrix."""
    return pad_to_panel(shape[-2]) // PANEL_SIZE * (pad_to_panel(shape[-1]) // BLOCK_SIZE)
