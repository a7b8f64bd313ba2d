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

from moekit.ops.cpu.arguments import Address, Matrices
from moekit.ops.cpu.buffers import ABSENT
from moekit.ops.cpu.layout import PANEL, PLANES, factor_bytes, padded, plane_bytes
from moekit.weights import BITS, BLOCK, Shape
from moekit.weights.blocks import Blocks, factors_in


class Paging(NamedTuple):
    """For a stack that is in memory only in part."""

    slots: np.ndarray  # where each matrix is, for as long as it is in use
    fetch: Callable[[dict[int, int], np.ndarray], Iterator[list[int]]]  # as `ExpertStore`'s


@dataclass(frozen=True)
class Panels:
    """A packed matrix, or a stack of them. `shape` is what it was before padding."""

    data: np.ndarray  # [matrices or slots, bytes], with any stride
    shape: Shape
    kind: str
    paging: Paging | None = None

    def __post_init__(self) -> None:
        count = len(self.data) if self.paging else math.prod(self.shape[:-2])
        if self.data.shape != (count, matrix_bytes(self.shape, self.kind)):
            raise ValueError(f"{self.data.shape} bytes are not {self.shape} in {self.kind}")

    @property
    def bits(self) -> int:
        return BITS[self.kind]

    def for_kernels(self, multiply: Address = 0) -> Matrices:
        outputs, width = map(padded, self.shape[-2:])
        slots = self.paging.slots if self.paging else ABSENT
        sizes = outputs // PANEL, width // BLOCK, factor_bytes(self.kind), plane_bytes(self.kind)
        return Matrices(self.data, self.data.strides[0], slots, *sizes, multiply)

    def parts(self) -> tuple[np.ndarray, np.ndarray]:
        """Views of each matrix's factors, `[panels, blocks, 1 or 2, PANEL]`, and of its planes."""
        factors, codes = np.split(self.data, [_blocks(self.shape) * factor_bytes(self.kind)], 1)
        grid = len(self.data), padded(self.shape[-2]) // PANEL, -1, factors_in(self.kind), PANEL
        return factors.view(np.float16).reshape(grid), codes


def matrix_bytes(shape: Shape, kind: str) -> int:
    return _blocks(shape) * (factor_bytes(kind) + PLANES * plane_bytes(kind))


def pack_rows(blocks: Blocks, first: int, shape: Shape) -> list[tuple[int, np.ndarray]]:
    """A matrix's rows from a panel's `first` on, as pieces and their offsets in the matrix."""
    kind, codes, factors = blocks
    if missing := -len(codes) % PANEL:
        codes, factors = (np.pad(a, [(0, missing), (0, 0), (0, 0)]) for a in (codes, factors))
    steps, count = codes.view(np.uint32), codes.shape[1]
    if BITS[kind] == 4:
        steps = steps[..., 0::2] | steps[..., 1::2] << np.uint32(4)
    planes = steps.reshape(-1, PANEL, count, BITS[kind] // PLANES, PLANES).transpose(4, 0, 2, 3, 1)

    before, start = first // PANEL * count, _blocks(shape) * factor_bytes(kind)
    by_panel = factors.reshape(len(factors) // PANEL, PANEL, -1).mT
    pieces = [(before * factor_bytes(kind), by_panel.copy())]
    for index, plane in enumerate(planes):
        pieces.append((start + (index * _blocks(shape) + before) * plane_bytes(kind), plane.copy()))
    return pieces


def unpack_matrix(data: Tensor, shape: Shape, kind: str) -> tuple[Tensor, Tensor]:
    """One packed matrix's signed codes and their factors, by rows, on the device of its bytes."""
    rows, panels, bits = shape[-2], padded(shape[-2]) // PANEL, BITS[kind]
    split = _blocks(shape) * factor_bytes(kind)
    factors = data[:split].view(torch.float16).view(panels, -1, PANEL).mT.flatten(0, 1)
    steps = data[split:].view(PLANES, panels, -1, bits // PLANES, PANEL, 1, 4)
    if bits == 4:
        steps = torch.cat([steps & 15, steps >> 4], -2)
    codes = steps.permute(1, 4, 2, 3, 0, 5, 6).reshape(len(factors), -1)
    levels = (codes - 2 ** (bits - 1)).view(torch.int8)
    return levels[:rows], factors[:rows].unflatten(1, (-1, factors_in(kind)))


def _blocks(shape: Shape) -> int:
    """In all the panels of one matrix."""
    return padded(shape[-2]) // PANEL * (padded(shape[-1]) // BLOCK)
