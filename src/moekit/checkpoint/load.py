"""Building the model around a checkpoint's weights."""

import os
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from moekit import DEFAULT_MODEL
from moekit.checkpoint import formats
from moekit.checkpoint.families import read_config
from moekit.checkpoint.packed import packed_weights
from moekit.checkpoint.source import locate
from moekit.checkpoint.tensors import Checkpoint, bands, parameter_shapes
from moekit.config import ModelConfig
from moekit.errors import MoekitError
from moekit.model.transformer import Transformer
from moekit.ops.interface import Weight


def load_model(
    model: str | os.PathLike[str] = DEFAULT_MODEL, weights: str = "auto", device: str = "auto"
) -> Transformer:
    """The plain `nn.Module`, to hook or differentiate. `weights` is `f32` (`auto`) or `bf16`."""
    weights = formats.resolve("f32" if weights == "auto" else weights, device)
    if weights not in formats.FLOAT_TYPES:
        raise MoekitError(f"load_model gives f32 or bf16 weights. For {weights}, use moekit.load.")
    source = locate(model)
    config = read_config(source)
    formats.require_memory(config, weights, source.name)
    return read_model(Checkpoint(source, config), config, weights)


def read_model(checkpoint: Checkpoint, config: ModelConfig, weights: str) -> Transformer:
    if weights not in formats.FLOAT_TYPES:
        return assemble(config, packed_weights(checkpoint, config, weights))
    tensors = {}
    for name, shape in parameter_shapes(config).items():
        is_small = formats.bits_of(config, name, shape, weights) == 32
        tensor = torch.empty(
            shape, dtype=torch.float32 if is_small else formats.FLOAT_TYPES[weights]
        )
        for band in bands(name, shape):
            matrix = tensor[band.matrix] if tensor.ndim == 3 else tensor
            matrix[band.start : band.stop] = torch.from_numpy(checkpoint.read(band))
        tensors[name] = tensor
    return assemble(config, tensors)


def assemble(config: ModelConfig, weights: Mapping[str, Weight]) -> Transformer:
    model = Transformer.skeleton(config)
    for name, weight in weights.items():
        path, _, attribute = name.rpartition(".")
        module = model.get_submodule(path)
        delattr(module, attribute)
        setattr(module, attribute, nn.Parameter(weight) if isinstance(weight, Tensor) else weight)
    return model.eval()
