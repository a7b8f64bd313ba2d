"""Weights as the GPU kernels read them."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from moekit.backends.cpu.packed_file import PackedFile, get_packed_file
from moekit.backends.cpu.weights import unpack_matrix
from moekit.checkpoint import formats
from moekit.checkpoint.reader import Checkpoint, RowSlice, iter_row_slices, parameter_shapes
from moekit.config import ModelConfig
from moekit.ops.interface import LoraWeights
from moekit.quant import BLOCK_SIZE, QUANT_BITS, Shape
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
    mins: Tensor | None = None  # in `q4m`, like the scales

    @classmethod
    def empty(
        cls, quant_type: str, shape: Shape, device: torch.device, swiglu: bool, fp32_output: bool
    ) -> "CudaWeight":
        rows, width, scales = math.prod(shape[:-1]) * (1 + swiglu), shape[-1], None
        if quant_type in QUANT_BITS:
            blocks = (width + -width % ROW_ALIGNMENT) // BLOCK_SIZE
            scales = torch.empty(rows, blocks, dtype=torch.float16, device=device)
            width = blocks * QUANT_BITS[quant_type]
        elif quant_type == "fp8":
            scales = torch.empty(rows, 1, dtype=torch.float32, device=device)
        values = torch.empty(
            rows, width, dtype=FLOAT_DTYPES.get(quant_type, torch.int32), device=device
        )
        minima = scales.clone() if scales is not None and quant_type == "q4m" else None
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
        return QUANT_BITS.get(self.quant_type, 0)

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

    def row_slice(self, matrix: int, start: int, stop: int, is_up: bool = False) -> slice:
        """Where these outputs of one matrix lie among all the rows."""
        step, first = 1 + self.swiglu, matrix * self.rows
        return slice(first + start * step + is_up, first + stop * step, step)


# Weights onto a GPU, a piece at a time, so that the host never holds the model.

CudaStateDict = dict[str, CudaWeight | Tensor]
Piece = TypeVar("Piece")

MOST_THREADS = 4
"""Each holds a piece on the host, and its expansion on the GPU."""


def allocate_weights(
    config: ModelConfig, kinds: formats.QuantTypeMap, device: torch.device
) -> CudaStateDict:
    """Those that `kinds` has. A network's `gate` and `up` are one object, with rows interleaved."""
    result: CudaStateDict = {}
    for name, kind in kinds.items():
        shape, is_head = parameter_shapes(config)[name], name in ("embedding", "head")
        if formats.is_kept_in_fp32(name, shape):
            result[name] = torch.empty(shape, dtype=torch.float32, device=device)
        elif name.endswith(".up"):
            result[name] = result[name.removesuffix("up") + "gate"]
        else:
            result[name] = CudaWeight.empty(kind, shape, device, name.endswith(".gate"), is_head)
    return result


def get_gpu_parameter_bytes(config: ModelConfig, kinds: formats.QuantTypeMap) -> dict[str, int]:
    """Each parameter's bytes."""
    shapes = allocate_weights(config, kinds, torch.device("meta"))
    return {name: w.nbytes // (1 + name.endswith((".gate", ".up"))) for name, w in shapes.items()}


def upload_weights(
    checkpoint: Checkpoint,
    config: ModelConfig,
    weights: str,
    device: torch.device,
    include_experts: bool,
) -> CudaStateDict:
    """With or without the routed experts."""
    kinds = formats.get_quant_types(config, weights, checkpoint.quant_types).items()
    targets = allocate_weights(
        config,
        {
            name: kind
            for name, kind in kinds
            if include_experts or not formats.is_routed_expert(name)
        },
        device,
    )
    in_blocks = [n for n, w in targets.items() if isinstance(w, CudaWeight) and w.bits]

    def upload_band(band: RowSlice) -> None:
        target, values = targets[band.parameter], checkpoint.read_tensor(band).to(device)
        if isinstance(target, Tensor):
            target[band.start : band.stop] = values
        else:
            is_up = band.parameter.endswith(".up")
            target.write_floats(target.row_slice(band.matrix, band.start, band.stop, is_up), values)

    floats = [
        b
        for n, w in targets.items()
        if n not in in_blocks
        for b in iter_row_slices(n, tuple(w.shape))
    ]
    if in_blocks:
        upload_quantized_weights(
            get_packed_file(checkpoint, config, weights), {n: targets[n] for n in in_blocks}
        )
    _each(upload_band, floats, f"Loading onto {device}")
    return targets


def upload_quantized_weights(file: PackedFile, targets: CudaStateDict) -> None:
    """From the CPU's packed file, so both have the same values and they are rounded once."""

    def upload_matrix(piece: tuple[str, int]) -> None:
        name, matrix = piece
        target, (path, layout, _) = targets[name], file.file_for(name)
        offset, size, stride, *_ = layout.entries[name]
        assert isinstance(target, CudaWeight)
        # Read, rather than map: mapped pages would count against the process's memory.
        data = np.fromfile(path, np.uint8, size, offset=offset + matrix * stride)
        upload_packed_matrix(data, target, matrix, name.endswith(".up"))

    pieces = [(name, m) for name, w in targets.items() for m in range(math.prod(w.shape[:-2]))]
    _each(upload_matrix, pieces, "Loading the blocks")


def upload_packed_matrix(data: np.ndarray, target: CudaWeight, matrix: int, is_up: bool) -> None:
    """One matrix as the CPU has it, which the GPU rearranges for itself."""
    panels = torch.tensor(data, device=target.values.device)
    rows = target.row_slice(matrix, 0, target.shape[-2], is_up)
    target.write_quantized(rows, *unpack_matrix(panels, target.shape, target.quant_type))


def upload_lora_weights(
    target_module: str, factors: LoraWeights, device: torch.device, dtype: torch.dtype
) -> LoraWeights:
    a, b = (factor.to(device) for factor in factors)
    if "router" in target_module:
        return LoraWeights(a, b)
    if "gate_up" in target_module:  # interleaved, like the weights
        b = b.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
    return LoraWeights(CudaWeight.from_tensor(a.to(dtype)), CudaWeight.from_tensor(b.to(dtype)))


def _each(upload: Callable[[Piece], None], pieces: list[Piece], description: str) -> None:
    with (
        console.progress_bar(description, len(pieces)) as advance,
        ThreadPoolExecutor(min(hardware.usable_cores(), MOST_THREADS)) as pool,
    ):
        for _ in pool.map(upload, pieces):
            advance(1)
