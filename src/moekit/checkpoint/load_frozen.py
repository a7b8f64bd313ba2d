"""A model for the training back ends, whose own weights stay as they are."""

import torch
from torch import Tensor

from moekit.backends.cpu.packed_file import get_packed_file
from moekit.backends.cpu.train.ops import DequantizingStack
from moekit.backends.cuda.weights import allocate_weights, upload_quantized_weights
from moekit.checkpoint import formats
from moekit.checkpoint.load import build_model, read_into
from moekit.checkpoint.reader import (
    Checkpoint,
    RowSlice,
    WeightReader,
    iter_row_slices,
    parameter_shapes,
)
from moekit.config import ModelConfig
from moekit.model.transformer import Transformer
from moekit.ops.autograd.base import TrainingOps
from moekit.ops.interface import Weight
from moekit.quant import Shape


def load_frozen_model(
    checkpoint: Checkpoint, config: ModelConfig, weights: str, ops: TrainingOps
) -> Transformer:
    model, read = build_empty_frozen_model(checkpoint, config, weights, ops, ops.device)
    for name, parameter in model.named_parameters():
        read_into(parameter, name, read)
    return model


def build_empty_frozen_model(
    checkpoint: Checkpoint,
    config: ModelConfig,
    weights: str,
    ops: TrainingOps,
    device: torch.device,
) -> tuple[Transformer, WeightReader]:
    """A model whose tensors are still empty, and what reads them.

    Only the bulk is in the format `weights`. The rest is in the type that `ops` multiplies.
    With `weights="disk"`, an expert is read whenever it is used, so any model fits.
    """
    shapes = parameter_shapes(config)
    bulk = [name for name, shape in shapes.items() if formats.is_expert_weight(config, name, shape)]
    found: dict[str, Weight] = {}
    if weights == "disk":
        found = {
            name: _DiskExpertStack(checkpoint.read_tensor, name, shapes[name]) for name in bulk
        }
    elif weights not in formats.FLOAT_DTYPES:
        found = _blocks(checkpoint, config, weights, ops, bulk)
    for name, shape in shapes.items():
        if name.endswith(".up"):
            found[name] = found[name.removesuffix("up") + "gate"]
        elif name not in found:
            dtype = formats.FLOAT_DTYPES[weights] if name in bulk else ops.dtype
            tensor = torch.empty(
                (shape[0], 2 * shape[1], shape[2]) if name.endswith(".gate") else shape,
                dtype=torch.float32 if formats.is_kept_in_fp32(name, shape) else dtype,
                device=device,
            )
            found[name] = torch.nn.Parameter(tensor, requires_grad=False)

    def read(band: RowSlice) -> Tensor:
        if not band.parameter.endswith(".gate"):
            return checkpoint.read_tensor(band)
        rows, pieces = shapes[band.parameter][1], []
        for first, half in zip((0, rows), _halves(band.parameter), strict=True):
            if (start := max(band.start - first, 0)) < (stop := min(band.stop - first, rows)):
                pieces.append(checkpoint.read_tensor(RowSlice(half, band.matrix, start, stop)))
        return torch.cat(pieces)

    return build_model(config, found), read


def _halves(name: str) -> list[str]:
    """The parameters that are held as one with this."""
    return [name, name.removesuffix("gate") + "up"] if name.endswith(".gate") else [name]


def _blocks(
    checkpoint: Checkpoint, config: ModelConfig, weights: str, ops: TrainingOps, names: list[str]
) -> dict[str, Weight]:
    file = get_packed_file(checkpoint, config, weights)
    if ops.is_synchronous:
        panels = file.load_mmap(names)
        return {
            n: DequantizingStack([panels[part] for part in _halves(n)], ops.dtype) for n in names
        }
    on_gpu = allocate_weights(
        config,
        {name: file.file_for(name).layout.entries[name].quant_type for name in names},
        ops.device,
    )
    upload_quantized_weights(file, on_gpu)
    return dict(on_gpu)


class _DiskExpertStack:
    def __init__(self, read: WeightReader, name: str, shape: Shape) -> None:
        self._read, self._parts, self._each = read, _halves(name), shape[1:]
        self.shape = shape[0], len(self._parts) * shape[1], shape[2]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, expert: int) -> Tensor:
        wanted = (band for part in self._parts for band in iter_row_slices(part, self._each))
        return torch.cat([self._read(band._replace(matrix=expert)) for band in wanted])
