"""The layout of weights on a GPU, and loading them into it.

Weights are uploaded a piece at a time, so that the host never holds the whole model.
"""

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

STORAGE_DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "fp8": torch.float8_e4m3fn}
"""The types that are stored as floats. Block-quantised codes are packed into int32 words."""

ROW_ALIGNMENT = 128
"""Rows of codes are padded with zeros to a multiple of this, which aligns every load."""

FP8_MAX = 448.0

MAX_UPLOAD_THREADS = 4
"""Each thread holds a piece of a weight on the host, and its unpacked form on the GPU."""

T = TypeVar("T")


@dataclass(frozen=True)
class CudaWeight:
    """A matrix or a stack of matrices on the GPU, stored as one tensor of rows.

    In a `gated` matrix, the rows of the gate and up projections alternate, so that one tile holds
    both and the matmul's epilogue can apply SwiGLU. Its `shape` is that of one projection.
    """

    quant_type: str
    shape: Shape
    values: Tensor  # Rows of floats, or of words of codes as `kernels/dequantize.py` describes.
    scales: Tensor | None = None  # A float16 for each block, or in fp8, a float32 for each row.
    gated: bool = False
    fp32_output: bool = False  # Its outputs are logits, which stay in float32.
    mins: Tensor | None = None  # A float16 for each block, if the format has minimums.

    @classmethod
    def empty(
        cls,
        quant_type: str,
        shape: Shape,
        device: torch.device,
        gated: bool = False,
        fp32_output: bool = False,
    ) -> "CudaWeight":
        total_rows = math.prod(shape[:-1]) * (2 if gated else 1)
        row_stride = shape[-1]
        scales = mins = None
        if block_format := BLOCK_FORMATS.get(quant_type):
            num_blocks = math.ceil(shape[-1] / ROW_ALIGNMENT) * ROW_ALIGNMENT // BLOCK_SIZE
            row_stride = num_blocks * block_format.bits  # A block of 32 codes is `bits` words.
            scales = torch.empty(total_rows, num_blocks, dtype=torch.float16, device=device)
            if block_format.has_min:
                mins = torch.empty_like(scales)
        elif quant_type == "fp8":
            scales = torch.empty(total_rows, 1, dtype=torch.float32, device=device)
        dtype = STORAGE_DTYPES.get(quant_type, torch.int32)
        values = torch.empty(total_rows, row_stride, dtype=dtype, device=device)
        return cls(quant_type, shape, values, scales, gated, fp32_output, mins)

    @classmethod
    def from_tensor(cls, tensor: Tensor) -> "CudaWeight":
        """Wrap a float tensor. It is copied only if it is not contiguous."""
        quant_type = next(name for name, dtype in STORAGE_DTYPES.items() if dtype == tensor.dtype)
        return cls(quant_type, tuple(tensor.shape), tensor.contiguous().flatten(0, -2))

    def __len__(self) -> int:
        return self.num_matrices

    def unfused(self) -> "CudaWeight":
        """Return the same interleaved rows as a plain matrix, to which no SwiGLU is applied."""
        return replace(self, shape=(*self.shape[:-2], self.num_rows, self.shape[-1]), gated=False)

    @property
    def bits(self) -> int:
        """The bits in a code, or 0 if the values are floats."""
        return BLOCK_FORMATS[self.quant_type].bits if self.quant_type in BLOCK_FORMATS else 0

    @property
    def num_matrices(self) -> int:
        return math.prod(self.shape[:-2])

    @property
    def num_parts(self) -> int:
        """The number of projections whose rows are interleaved."""
        return 2 if self.gated else 1

    @property
    def num_rows(self) -> int:
        """The rows that one matrix stores, in all of its parts."""
        return self.shape[-2] * self.num_parts

    @property
    def nbytes(self) -> int:
        return sum(t.nbytes for t in (self.values, self.scales, self.mins) if t is not None)

    def row_slice(self, matrix: int, start: int, stop: int, part: int = 0) -> slice:
        """Return the rows of `values` that hold rows `start:stop` of one part of one matrix."""
        first, step = matrix * self.num_rows, self.num_parts
        return slice(first + start * step + part, first + stop * step, step)

    def write_floats(self, rows: slice, values: Tensor) -> None:
        """Write rows of a float type. In fp8, each row is scaled to fill the type's range."""
        if self.scales is not None:
            scales = values.abs().amax(1, keepdim=True).clamp(min=1e-20) / FP8_MAX
            self.scales[rows] = scales
            values = (values / scales).clamp(-FP8_MAX, FP8_MAX)
        self.values[rows] = values.to(self.values.dtype)

    def write_quantized(self, rows: slice, codes: Tensor, block_params: Tensor) -> None:
        """Write rows of signed int8 `codes`, in whole blocks.

        `block_params` is `[rows, blocks, 1 or 2]`, and holds each block's scale and any minimum.
        """
        assert self.scales is not None
        padding_blocks = self.scales.shape[1] - block_params.shape[1]
        self.scales[rows] = F.pad(block_params[..., 0], (0, padding_blocks))
        if self.mins is not None:
            self.mins[rows] = F.pad(block_params[..., 1], (0, padding_blocks))
        codes = F.pad(codes, (0, padding_blocks * BLOCK_SIZE))
        runs = codes.view(len(codes), -1, 16 // self.bits, 4, 2).permute(0, 1, 3, 4, 2)
        if self.bits == 4:
            runs = (runs[..., 0::2] & 15) | (runs[..., 1::2] << 4)
        self.values[rows] = runs.reshape(len(codes), -1).view(torch.int32)


def allocate_weight(spec: ParamSpec, quant_type: str, device: torch.device) -> CudaWeight | Tensor:
    """Allocate a parameter uninitialised. One that is never quantised is a float32 tensor."""
    if not spec.quantized:
        return torch.empty(spec.shape, dtype=torch.float32, device=device)
    gives_logits = spec.role in (Role.EMBEDDING, Role.LM_HEAD)
    shape = get_part_shape(spec.shape, get_num_parts(spec))
    return CudaWeight.empty(quant_type, shape, device, spec.gated, gives_logits)


def upload_weights(
    checkpoint: Checkpoint,
    config: ModelConfig,
    weight_format: str,
    targets: Mapping[str, CudaWeight | Tensor],
    device: torch.device,
) -> None:
    """Fill the `targets` with a checkpoint's weights."""
    specs = parameter_specs(config)

    def upload_slice(row_slice: RowSlice) -> None:
        target = targets[row_slice.parameter]
        values = checkpoint.read_tensor(row_slice).to(device)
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
    _upload_in_parallel(upload_slice, slices, f"Loading onto {device}")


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
    _upload_in_parallel(upload_matrix, pieces, "Loading quantised weights")


def upload_packed_matrix(data: np.ndarray, target: CudaWeight, matrix: int) -> None:
    """Upload one matrix in the CPU's layout, and rearrange it on the GPU."""
    packed = torch.tensor(data, device=target.values.device)
    for part, part_bytes in enumerate(packed.chunk(target.num_parts)):
        rows = target.row_slice(matrix, 0, target.shape[-2], part)
        target.write_quantized(rows, *unpack_matrix(part_bytes, target.shape, target.quant_type))


def upload_lora_weights(
    lora: LoraWeights, gated: bool, device: torch.device, dtype: torch.dtype
) -> LoraWeights:
    """Upload one parameter's LoRA weights. `gated` says that the parameter is `gate_up`."""
    a, b = (matrix.to(device, dtype) for matrix in lora)
    if gated:  # The gate's and the up projection's rows alternate, as they do in the weight.
        b = b.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
    return LoraWeights(CudaWeight.from_tensor(a), CudaWeight.from_tensor(b))


def _upload_in_parallel(upload: Callable[[T], None], pieces: list[T], description: str) -> None:
    with (
        console.progress_bar(description, len(pieces)) as advance,
        ThreadPoolExecutor(min(hardware.usable_cores(), MAX_UPLOAD_THREADS)) as pool,
    ):
        for _ in pool.map(upload, pieces):
            advance(1)
