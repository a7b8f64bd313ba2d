"""Building the model around a checkpoint's weights."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from moekit.checkpoint import formats
from moekit.checkpoint.packed import packed_weights
from moekit.checkpoint.tensors import Checkpoint, bands, parameter_shapes
from moekit.config import ModelConfig
from moekit.model.transformer import Transformer
from moekit.ops.interface import Weight


def read_model(
    checkpoint: Checkpoint, config: ModelConfig, weights: str, device: torch.device | None = None
) -> Transformer:
    """As tensors for the reference back end, or packed for the CPU kernels."""
    if weights not in formats.FLOAT_TYPES:
        return assemble(config, packed_weights(checkpoint, config, weights))
    tensors = {}
    for name, shape in parameter_shapes(config).items():
        dtype = torch.float32 if formats.is_small(name, shape) else formats.FLOAT_TYPES[weights]
        tensor = torch.empty(shape, dtype=dtype, device=device)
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
