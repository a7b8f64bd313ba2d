"""Weights as the GPU kernels read them."""

import math
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from moekit.weights import BITS, BLOCK, Shape

FLOATS = {"f32": torch.float32, "bf16": torch.bfloat16, "fp8": torch.float8_e4m3fn}

ROW_MULTIPLE = 128
"""Rows of codes are padded with zeros to this, which aligns every load of codes and scales."""

FP8_MAX = 448.0


@dataclass(frozen=True)
class Matrices:
    """A matrix or a stack of them, as one tensor of rows.

    A `swiglu` matrix has a gate's row and then an up projection's for each of its outputs, so that
    one tile holds both.
    """

    kind: str
    shape: Shape
    values: Tensor  # [all rows, width], or words of codes as `codes.py` describes
    scales: Tensor | None = None  # float16 for each block; in fp8, float32 for each row
    swiglu: bool = False
    precise: bool = False  # its products are logits, which stay float32
    minima: Tensor | None = None  # in `q4m`, like the scales

    @classmethod
    def empty(
        cls, kind: str, shape: Shape, device: torch.device, swiglu: bool, precise: bool
    ) -> "Matrices":
        rows, width, scales = math.prod(shape[:-1]) * (1 + swiglu), shape[-1], None
        if kind in BITS:
            blocks = (width + -width % ROW_MULTIPLE) // BLOCK
            scales = torch.empty(rows, blocks, dtype=torch.float16, device=device)
            width = blocks * BITS[kind]
        elif kind == "fp8":
            scales = torch.empty(rows, 1, dtype=torch.float32, device=device)
        values = torch.empty(rows, width, dtype=FLOATS.get(kind, torch.int32), device=device)
        minima = scales.clone() if scales is not None and kind == "q4m" else None
        return cls(kind, shape, values, scales, swiglu, precise, minima)

    @classmethod
    def of(cls, stack: Tensor) -> "Matrices":
        """A tensor as it is."""
        kind = next(name for name, dtype in FLOATS.items() if dtype == stack.dtype)
        return cls(kind, tuple(stack.shape), stack.contiguous().flatten(0, -2))

    def __len__(self) -> int:
        return self.count

    def unfused(self) -> "Matrices":
        """The same rows, as a plain matrix."""
        return replace(self, shape=(*self.shape[:-2], self.rows, self.shape[-1]), swiglu=False)

    @property
    def bits(self) -> int:
        """Of a code, or 0 if the values are floats."""
        return BITS.get(self.kind, 0)

    @property
    def count(self) -> int:
        return math.prod(self.shape[:-2])

    @property
    def rows(self) -> int:
        """In one matrix."""
        return self.shape[-2] * (1 + self.swiglu)

    @property
    def nbytes(self) -> int:
        return sum(t.nbytes for t in (self.values, self.scales, self.minima) if t is not None)

    def write_floats(self, rows: slice, values: Tensor) -> None:
        if self.scales is not None:
            self.scales[rows] = scales = values.abs().amax(1, True).clamp(min=1e-20) / FP8_MAX
            values = (values / scales).clamp(-FP8_MAX, FP8_MAX)
        self.values[rows] = values.to(self.values.dtype)

    def write_blocks(self, rows: slice, levels: Tensor, factors: Tensor) -> None:
        """Take int8 `levels` of whole blocks, and each block's scale and any minimum."""
        assert self.scales is not None
        missing = self.scales.shape[1] - factors.shape[1]
        self.scales[rows] = F.pad(factors[..., 0], (0, missing))
        if self.minima is not None:
            self.minima[rows] = F.pad(factors[..., 1], (0, missing))
        levels = F.pad(levels, (0, missing * BLOCK))
        runs = levels.view(len(levels), -1, 16 // self.bits, 4, 2).permute(0, 1, 3, 4, 2)
        if self.bits == 4:
            runs = runs[..., 0::2] & 15 | runs[..., 1::2] << 4
        self.values[rows] = runs.reshape(len(levels), -1).view(torch.int32)

    def span(self, matrix: int, start: int, stop: int, is_up: bool = False) -> slice:
        """Where these outputs of one matrix lie among all the rows."""
        step, first = 1 + self.swiglu, matrix * self.rows
        return slice(first + start * step + is_up, first + stop * step, step)
