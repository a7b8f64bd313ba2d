"""Weights as the GPU kernels read them."""

import math
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from moekit.backends.cpu.packed_file import PackedFile, get_num_parts, get_packed_file
from moekit.backends.cpu.weights import get_part_shape, unpack_matrix
from moekit.checkpoint.reader import Checkpoint, RowSlice, iter_row_slices
from moekit.config import ModelConfig
from moekit.model.specs import ParamSpec, Role
from moekit.model.transformer import parameter_specs
from moekit.ops.interface import LoraWeights
from moekit.quant import BLOCK_SIZE, Shape
from moekit.quant.formats import BLOCK_FORMATS
from moekit.utils import console, hardware

FLOAT_DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "fp8": torch.float8_e4m3fn}

ROW_ALIGNMENT = 128
"""Rows of codes are padded with zeros to this, which aligns every load of codes and scales."""

FP8_MAX = 448.0


@dataclass(frozen=True)
class CudaWeight:
    """A matrix or a stack of them, as one tensor of rows.

    A `swiglu` matrix has a gate's row and then an up projection's for each of its outputs, so that
    one tile holds both.
    """

    quant_type: str
    shape: Shape
    values: Tensor  # [all rows, width], or words of codes as `codes.py` describes
    scales: Tensor | None = None  # float16 for each block; in fp8, float32 for each row
    swiglu: bool = False
    fp32_output: bool = False  # its products are logits, which stay float32
    mins: Tensor | None = None  # in `q4_1`, like the scales

    @classmethod
    def empty(
        cls, quant_type: str, shape: Shape, device: torch.device, swiglu: bool, fp32_output: bool
    ) -> "CudaWeight":
        rows, width, scales = math.prod(shape[:-1]) * (1 + swiglu), shape[-1], None
        if quant_type in BLOCK_FORMATS:
            blocks = (width + -width % ROW_ALIGNMENT) // BLOCK_SIZE
            scales = torch.empty(rows, blocks, dtype=torch.float16, device=device)
            width = blocks * BLOCK_FORMATS[quant_type].bits
        elif quant_type == "fp8":
            scales = torch.empty(rows, 1, dtype=torch.float32, device=device)
        values = torch.empty(
            rows, width, dtype=FLOAT_DTYPES.get(quant_type, torch.int32), device=device
        )
        minima = (
            scales.clone()
            if scales is not None
            and quant_type in BLOCK_FORMATS
            and BLOCK_FORMATS[quant_type].has_min
            else None
        )
        return cls(quant_type, shape, values, scales, swiglu, fp32_output, minima)

    @classmethod
    def from_tensor(cls, stack: Tensor) -> "CudaWeight":
        """A tensor as it is."""
        kind = next(name for name, dtype in FLOAT_DTYPES.items() if dtype == stack.dtype)
        return cls(kind, tuple(stack.shape), stack.contiguous().flatten(0, -2))

    def __len__(self) -> int:
        return self.num_matrices

    def unfused(self) -> "CudaWeight":
        """The same rows, as a plain matrix."""
        return replace(self, shape=(*self.shape[:-2], self.rows, self.shape[-1]), swiglu=False)

    @property
    def bits(self) -> int:
        """Of a code, or 0 if the values are floats."""
        return BLOCK_FORMATS[self.quant_type].bits if self.quant_type in BLOCK_FORMATS else 0

    @property
    def num_matrices(self) -> int:
        return math.prod(self.shape[:-2])

    @property
    def rows(self) -> int:
        """In one matrix."""
        return self.shape[-2] * (1 + self.swiglu)

    @property
    def nbytes(self) -> int:
        return sum(t.nbytes for t in (self.values, self.scales, self.mins) if t is not None)

    def write_floats(self, rows: slice, values: Tensor) -> None:
        if self.scales is not None:
            self.scales[rows] = scales = values.abs().amax(1, True).clamp(min=1e-20) / FP8_MAX
            values = (values / scales).clamp(-FP8_MAX, FP8_MAX)
        self.values[rows] = values.to(self.values.dtype)

    def write_quantized(self, rows: slice, levels: Tensor, factors: Tensor) -> None:
        """Take int8 `levels` of whole blocks, and each block's scale and any minimum."""
        assert self.scales is not None
        missing = self.scales.shape[1] - factors.shape[1]
        self.scales[rows] = F.pad(factors[..., 0], (0, missing))
        if self.mins is not None:
            self.mins[rows] = F.pad(factors[..., 1], (0, missing))
        levels = F.pad(levels, (0, missing * BLOCK_SIZE))
        runs = levels.view(len(levels), -1, 16 // self.bits, 4, 2).permute(0, 1, 3, 4, 2)
        if self.bits == 4:
            runs = runs[..., 0::2] & 15 | runs[..., 1::2] << 4
        self.values[rows] = runs.reshape(len(levels), -1).view(torch.int32)

    def row_slice(self, matrix: int, start: int, stop: int, part: int = 0) -> slice:
        """Where these outputs of one matrix lie among all the rows."""
        step, first = 1 + self.swiglu, matrix * self.rows
        return slice(first + start * step + part, first + stop * step, step)


# Weights onto a GPU, a piece at a time, so that the host never holds the model.

CudaStateDict = Mapping[str, CudaWeight | Tensor]
Piece = TypeVar("Piece")

MOST_THREADS = 4
"""Each holds a piece on the host, and its expansion on the GPU."""


def allocate_weight(spec: ParamSpec, quant_type: str, device: torch.device) -> CudaWeight | Tensor:
    if not spec.quantized:
        return torch.empty(spec.shape, dtype=torch.float32, device=device)
    gives_logits = spec.role in (Role.EMBEDDING, Role.LM_HEAD)
    shape = get_part_shape(spec.shape, get_num_parts(spec))
    return CudaWeight.empty(quant_type, shape, device, spec.gated, gives_logits)


def upload_weights(
    checkpoint: Checkpoint,
    config: ModelConfig,
    weight_format: str,
    targets: CudaStateDict,
    device: torch.device,
) -> None:
    """Fill the `targets` a slice at a time, so that the host never holds the whole model."""
    specs = parameter_specs(config)

    def upload_slice(row_slice: RowSlice) -> None:
        target, values = targets[row_slice.parameter], checkpoint.read_tensor(row_slice).to(device)
        if isinstance(target, Tensor):
            target[row_slice.start : row_slice.stop] = values
        else:
            part, start = divmod(row_slice.start, target.shape[-2])
            rows = target.row_slice(row_slice.matrix, start, start + len(values), part)
            target.write_floats(rows, values)

    quantized = {name: w for name, w in targets.items() if isinstance(w, CudaWeight) and w.bits}
    if quantized:
        upload_quantized_weights(get_packed_file(checkpoint, config, weight_format), quantized)
    slices = [
        row_slice
        for name, spec in specs.items()
        if name in targets and name not in quantized
        for row_slice in iter_row_slices(name, spec.shape, get_num_parts(spec))
    ]
    _each(upload_slice, slices, f"Loading onto {device}")


def upload_quantized_weights(file: PackedFile, targets: Mapping[str, CudaWeight]) -> None:
    """Upload from the CPU's packed file, so that both devices have the same rounded values."""

    def upload_matrix(piece: tuple[str, int]) -> None:
        name, matrix = piece
        own_file = file.file_for(name)
        entry = own_file.layout.entries[name]
        # Mapped pages would count against the process's memory, so the bytes are read.
        offset = entry.offset + matrix * entry.stride
        data = np.fromfile(own_file.path, np.uint8, entry.matrix_bytes, offset=offset)
        upload_packed_matrix(data, targets[name], matrix)

    pieces = [(name, m) for name, weight in targets.items() for m in range(weight.num_matrices)]
    _each(upload_matrix, pieces, "Loading the blocks")


def upload_packed_matrix(data: np.ndarray, target: CudaWeight, matrix: int) -> None:
    """Upload one matrix in the CPU's layout, and rearrange it on the GPU."""
    packed = torch.tensor(data, device=target.values.device)
    for part, part_bytes in enumerate(packed.chunk(2 if target.swiglu else 1)):
        rows = target.row_slice(matrix, 0, target.shape[-2], part)
        target.write_quantized(rows, *unpack_matrix(part_bytes, target.shape, target.quant_type))


def upload_lora_weights(
    lora: LoraWeights, gated: bool, device: torch.device, dtype: torch.dtype
) -> LoraWeights:
    a, b = (matrix.to(device, dtype) for matrix in lora)
    if gated:  # The gate's and the up projection's rows alternate, as they do in the weight.
        b = b.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
    return LoraWeights(CudaWeight.from_tensor(a), CudaWeight.from_tensor(b))


def _each(upload: Callable[[Piece], None], pieces: list[Piece], description: str) -> None:
    with (
        console.progress_bar(description, len(pieces)) as advance,
        ThreadPoolExecutor(min(hardware.usable_cores(), MOST_THREADS)) as pool,
    ):
        for _ in pool.map(upload, pieces):
            advance(1)
