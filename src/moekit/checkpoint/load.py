"""Building the model around a checkpoint's weights."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from moekit.checkpoint import formats
from moekit.checkpoint.families import own_format, saved_weights, stated_config
from moekit.checkpoint.fields import Fields
from moekit.checkpoint.gguf.source import GgufSource
from moekit.checkpoint.packed import packed
from moekit.checkpoint.source import Source
from moekit.checkpoint.tensors import Band, Catalogue, Checkpoint, Reader, bands, parameter_shapes
from moekit.config import ModelConfig
from moekit.files import read_json
from moekit.model.transformer import Transformer
from moekit.ops.interface import Weight


def quantisation(source: Source, config: ModelConfig) -> formats.Quantised | None:
    """Without fetching any weights."""
    if isinstance(source, GgufSource):
        name = source.file_type if source.is_quantised else None
        kinds = Catalogue(stated_config(source), source.tensors(), source.name).kinds
    else:
        name = own_format(Fields(read_json(source.folder / "config.json"), source.name))
        kinds = {n: k for n, k in formats.kinds_of(config, name or "f32").items() if k == "q4"}
    if name is None:
        return None
    saved = saved_weights(source, fetch=False)
    return formats.Quantised(name, saved.unchanged_kinds(kinds) if saved else kinds)


def read_model(
    checkpoint: Checkpoint, config: ModelConfig, weights: str, device: torch.device | None = None
) -> Transformer:
    """As tensors for the reference back end, or packed for the CPU kernels."""
    if weights not in formats.FLOAT_TYPES:
        return assemble(config, packed(checkpoint, config, weights).mapped())
    return read_tensors(checkpoint.tensor, config, formats.FLOAT_TYPES[weights], device)


def read_tensors(
    read: Reader, config: ModelConfig, dtype: torch.dtype, device: torch.device | None
) -> Transformer:
    tensors = {}
    for name, shape in parameter_shapes(config).items():
        own = torch.float32 if formats.is_small(name, shape) else dtype
        tensors[name] = read_into(torch.empty(shape, dtype=own, device=device), name, read)
    return assemble(config, tensors)


def read_into(tensor: Tensor, name: str, read: Reader, matrix: int = 0, row: int = 0) -> Tensor:
    """A whole parameter, or the part of one that begins at this matrix and row."""
    for _, own, start, stop in bands(name, tuple(tensor.shape)):
        values = read(Band(name, matrix + own, row + start, row + stop))
        (tensor[own] if tensor.ndim == 3 else tensor)[start:stop] = values
    return tensor


def assemble(config: ModelConfig, weights: Mapping[str, Weight]) -> Transformer:
    model = Transformer.skeleton(config)
    for name, weight in weights.items():
        path, _, attribute = name.rpartition(".")
        module = model.get_submodule(path)
        delattr(module, attribute)
        setattr(module, attribute, nn.Parameter(weight) if type(weight) is Tensor else weight)
    return model.eval()
