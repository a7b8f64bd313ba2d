"""Quantised weights, packed in the order in which the matmul microkernel reads them.

A matrix is cut into panels of 32 rows, which are 32 output columns of the matmul. One block of a
panel has those rows' scales (and any mins) and eight k-steps. A k-step holds four codes of each row
in turn, and with 4-bit codes, two k-steps share their bytes. A packed matrix holds all its scales
first, and then four planes of codes, to which each block's k-steps go in turn.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from moekit.backends.cpu.buffers import NULL_PTR, aligned_zeros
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
    """Connects one layer's offloaded experts to the `DiskExpertCache` that holds some of them."""

    slots: np.ndarray  # Each expert's slot, which is valid while the expert is in use.
    fetch: Callable[[dict[int, int], np.ndarray], Iterator[list[int]]]  # `DiskExpertCache.fetch`


@dataclass(frozen=True)
class PackedWeight:
    """A packed matrix, or a stack of them. `shape` is its shape before padding."""

    data: np.ndarray  # [matrices or slots, bytes], with any stride
    shape: Shape
    quant_type: str
    offload: OffloadHandle | None = None
    num_parts: int = 1  # The gate and up projections are packed one after the other.

    def __post_init__(self) -> None:
        num_matrices = len(self.data) if self.offload else math.prod(self.shape[:-2])
        matrix_bytes = packed_matrix_bytes(self.shape, self.quant_type, self.num_parts)
        if self.data.shape != (num_matrices, matrix_bytes):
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
        block_format = BLOCK_FORMATS[self.quant_type]
        parts = []
        for part in self.split():
            data = torch.tensor(part.data[matrix])
            levels, scales = unpack_matrix(data, part.shape, self.quant_type)
            blocks = levels.unflatten(1, (-1, BLOCK_SIZE)).float()
            scales = scales.float()
            if block_format.has_min:
                parts.append((blocks + block_format.zero_point) * scales[..., :1] + scales[..., 1:])
            else:
                parts.append(blocks * scales)
        return torch.cat(parts).flatten(1)[:, : self.shape[-1]]

    @property
    def bits(self) -> int:
        return BLOCK_FORMATS[self.quant_type].bits

    def kernel_view(self, matmul: FunctionPtr = 0) -> PackedWeightView:
        """Describe a weight of one part to the kernels, with the microkernel for its type."""
        return PackedWeightView(
            values=self.data,
            stride=self.data.strides[0],
            slots=self.offload.slots if self.offload else NULL_PTR,
            num_panels=_count_panels(self.shape),
            num_blocks=pad_to_panel(self.shape[-1]) // BLOCK_SIZE,
            scale_bytes=block_scale_bytes(self.quant_type),
            plane_bytes=block_plane_bytes(self.quant_type),
            matmul=matmul,
        )

    def scales_and_codes(self) -> tuple[np.ndarray, np.ndarray]:
        """Return views of the scales (with any mins) and the planes of a weight of one part.

        The scales are `[matrices, panels, blocks, 1 or 2, PANEL_SIZE]`.
        """
        codes_start = _count_blocks(self.shape) * block_scale_bytes(self.quant_type)
        scales, codes = np.split(self.data, [codes_start], axis=1)
        num_params = BLOCK_FORMATS[self.quant_type].num_params
        shape = len(self.data), _count_panels(self.shape), -1, num_params, PANEL_SIZE
        return scales.view(np.float16).reshape(shape), codes


def get_part_shape(shape: Shape, num_parts: int) -> Shape:
    return (*shape[:-2], shape[-2] // num_parts, shape[-1])


def packed_matrix_bytes(shape: Shape, quant_type: str, num_parts: int = 1) -> int:
    """Return the size of one matrix of a stack, with its padding."""
    block_bytes = block_scale_bytes(quant_type) + NUM_PLANES * block_plane_bytes(quant_type)
    return num_parts * _count_blocks(get_part_shape(shape, num_parts)) * block_bytes


def pack_rows(rows: QuantizedMatrix, first_row: int, shape: Shape) -> list[tuple[int, np.ndarray]]:
    """Pack some rows of a matrix of `shape`, and return each piece after its byte offset.

    `first_row` must be the first of a panel.
    """
    quant_type, codes, scales = rows
    bits = BLOCK_FORMATS[quant_type].bits
    if num_missing := -len(codes) % PANEL_SIZE:
        padding = [(0, num_missing), (0, 0), (0, 0)]
        codes = np.pad(codes, padding)
        scales = np.pad(scales, padding)
    blocks_per_row = codes.shape[1]
    k_steps = codes.view(np.uint32)
    if bits == 4:
        k_steps = k_steps[..., 0::2] | k_steps[..., 1::2] << np.uint32(4)
    k_steps = k_steps.reshape(-1, PANEL_SIZE, blocks_per_row, bits // NUM_PLANES, NUM_PLANES)
    planes = k_steps.transpose(4, 0, 2, 3, 1)  # [planes, panels, blocks, k-steps, rows]
    panel_scales = scales.reshape(len(scales) // PANEL_SIZE, PANEL_SIZE, -1).mT

    first_block = first_row // PANEL_SIZE * blocks_per_row
    num_blocks = _count_blocks(shape)
    codes_start = num_blocks * block_scale_bytes(quant_type)
    pieces = [(first_block * block_scale_bytes(quant_type), panel_scales.copy())]
    for index, plane in enumerate(planes):
        offset = codes_start + (index * num_blocks + first_block) * block_plane_bytes(quant_type)
        pieces.append((offset, plane.copy()))
    return pieces


def pack_stack(stack: np.ndarray) -> PackedWeight:
    """Round a small float32 stack to `q8` and pack it. Unlike `quant.rtn`, this needs no Numba."""
    padded = np.pad(stack, [(0, 0), (0, 0), (0, -stack.shape[-1] % BLOCK_SIZE)])
    blocks = padded.reshape(*stack.shape[:2], -1, BLOCK_SIZE)
    scales = (np.abs(blocks).max(-1, keepdims=True) / 127).astype(np.float16)
    levels = np.rint(blocks / np.maximum(scales.astype(np.float32), 1e-30)).clip(-127, 127)
    codes = (levels + BLOCK_FORMATS["q8"].zero_point).astype(np.uint8, order="C")
    data = aligned_zeros((len(stack), packed_matrix_bytes(stack.shape, "q8")), np.uint8)
    for index, packed in enumerate(data):
        matrix = QuantizedMatrix("q8", codes[index], scales[index])
        for offset, piece in pack_rows(matrix, 0, stack.shape):
            packed[offset : offset + piece.nbytes] = piece.view(np.uint8).ravel()
    return PackedWeight(data, stack.shape, "q8")


def unpack_matrix(data: Tensor, shape: Shape, quant_type: str) -> tuple[Tensor, Tensor]:
    """Return one packed matrix's signed codes and its scales in row order, on `data`'s device."""
    block_format = BLOCK_FORMATS[quant_type]
    num_rows = shape[-2]
    num_panels = _count_panels(shape)
    codes_start = _count_blocks(shape) * block_scale_bytes(quant_type)
    scales = data[:codes_start].view(torch.float16).view(num_panels, -1, PANEL_SIZE)
    scales = scales.mT.flatten(0, 1)
    steps_per_plane = block_format.bits // NUM_PLANES
    k_steps = data[codes_start:].view(NUM_PLANES, num_panels, -1, steps_per_plane, PANEL_SIZE, 1, 4)
    if block_format.bits == 4:
        k_steps = torch.cat([k_steps & 15, k_steps >> 4], -2)
    codes = k_steps.permute(1, 4, 2, 3, 0, 5, 6).reshape(len(scales), -1)
    levels = (codes - block_format.zero_point).view(torch.int8)
    return levels[:num_rows], scales[:num_rows].unflatten(1, (-1, block_format.num_params))


def _count_panels(shape: Shape) -> int:
    return pad_to_panel(shape[-2]) // PANEL_SIZE


def _count_blocks(shape: Shape) -> int:
    """Return the number of blocks in all the panels of one matrix."""
    return _count_panels(shape) * (pad_to_panel(shape[-1]) // BLOCK_SIZE)
