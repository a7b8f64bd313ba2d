"""A model for the training back ends, whose own weights stay as they are."""

import torch
from torch import Tensor

from moekit.checkpoint import formats
from moekit.checkpoint.load import assemble, read_into
from moekit.checkpoint.packed import packed
from moekit.checkpoint.tensors import Band, Checkpoint, Reader, bands, parameter_shapes
from moekit.checkpoint.to_gpu import empty_weights, upload_blocks
from moekit.config import ModelConfig
from moekit.model.transformer import Transformer
from moekit.ops.cpu.training.operations import Expanding
from moekit.ops.interface import Weight
from moekit.ops.training.operations import Training
from moekit.weights import Shape


def frozen_model(
    checkpoint: Checkpoint, config: ModelConfig, weights: str, ops: Training
) -> Transformer:
    model, read = frozen_shell(checkpoint, config, weights, ops, ops.device)
    for name, parameter in model.named_parameters():
        read_into(parameter, name, read)
    return model


def frozen_shell(
    checkpoint: Checkpoint, config: ModelConfig, weights: str, ops: Training, device: torch.device
) -> tuple[Transformer, Reader]:
    """A model whose tensors are still empty, and what reads them.

    Only the bulk is in the format `weights`. The rest is in the type that `ops` multiplies.
    With `weights="disk"`, an expert is read whenever it is used, so any model fits.
    """
    shapes = parameter_shapes(config)
    bulk = [name for name, shape in shapes.items() if formats.is_bulk(config, name, shape)]
    found: dict[str, Weight] = {}
    if weights == "disk":
        found = {name: _OnDisk(checkpoint.tensor, name, shapes[name]) for name in bulk}
    elif weights not in formats.FLOAT_TYPES:
        found = _blocks(checkpoint, config, weights, ops, bulk)
    for name, shape in shapes.items():
        if name.endswith(".up"):
            found[name] = found[name.removesuffix("up") + "gate"]
        elif name not in found:
            dtype = formats.FLOAT_TYPES[weights] if name in bulk else ops.dtype
            tensor = torch.empty(
                (shape[0], 2 * shape[1], shape[2]) if name.endswith(".gate") else shape,
                dtype=torch.float32 if formats.is_small(name, shape) else dtype,
                device=device,
            )
            found[name] = torch.nn.Parameter(tensor, requires_grad=False)

    def read(band: Band) -> Tensor:
        if not band.parameter.endswith(".gate"):
            return checkpoint.tensor(band)
        rows, pieces = shapes[band.parameter][1], []
        for first, half in zip((0, rows), _halves(band.parameter), strict=True):
            if (start := max(band.start - first, 0)) < (stop := min(band.stop - first, rows)):
                pieces.append(checkpoint.tensor(Band(half, band.matrix, start, stop)))
        return torch.cat(pieces)

    return assemble(config, found), read


def _halves(name: str) -> list[str]:
    """The parameters that are held as one with this."""
    return [name, name.removesuffix("gate") + "up"] if name.endswith(".gate") else [name]


def _blocks(
    checkpoint: Checkpoint, config: ModelConfig, weights: str, ops: Training, names: list[str]
) -> dict[str, Weight]:
    file = packed(checkpoint, config, weights)
    if ops.is_synchronous:
        panels = file.mapped(names)
        return {n: Expanding([panels[part] for part in _halves(n)], ops.dtype) for n in names}
    on_gpu = empty_weights(
        config, {name: file.holding(name).layout.places[name].kind for name in names}, ops.device
    )
    upload_blocks(file, on_gpu)
    return dict(on_gpu)


class _OnDisk:
    def __init__(self, read: Reader, name: str, shape: Shape) -> None:
        self._read, self._parts, self._each = read, _halves(name), shape[1:]
        self.shape = shape[0], len(self._parts) * shape[1], shape[2]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, expert: int) -> Tensor:
        wanted = (band for part in self._parts for band in bands(part, self._each))
        return torch.cat([self._read(band._replace(matrix=expert)) for band in wanted])
