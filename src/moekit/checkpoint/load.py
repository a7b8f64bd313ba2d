"""Reads a checkpoint's weights into tensors, and builds the model around them."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from moekit.checkpoint.config_reader import ConfigReader
from moekit.checkpoint.gguf.source import GgufSource
from moekit.checkpoint.model_config import (
    get_native_quant_type,
    read_config_file,
    read_saved_weights,
)
from moekit.checkpoint.quant_config import QuantizationInfo, get_4bit_quant_types
from moekit.checkpoint.reader import RowSlice, WeightReader, iter_row_slices
from moekit.checkpoint.source import CheckpointSource
from moekit.checkpoint.weight_map import WeightMap
from moekit.config import ModelConfig
from moekit.model.transformer import Transformer, parameter_specs
from moekit.ops.interface import Weight
from moekit.utils.files import read_json


def detect_quantization(source: CheckpointSource, config: ModelConfig) -> QuantizationInfo | None:
    """Return how a checkpoint is quantised, if it is, without downloading its weights."""
    if isinstance(source, GgufSource):
        name = source.file_type if source.is_quantized else None
        weight_map = WeightMap(read_config_file(source), source.read_tensor_infos(), source.name)
        quant_types = weight_map.quant_types
    else:
        reader = ConfigReader(read_json(source.folder / "config.json"), source.name)
        name = get_native_quant_type(reader)
        quant_types = get_4bit_quant_types(config, name or "f32")
    if name is None:
        return None
    if saved := read_saved_weights(source, download=False):
        quant_types = saved.unchanged_quant_types(quant_types)
    return QuantizationInfo(name, quant_types)


def read_float_weights(
    read: WeightReader, config: ModelConfig, dtype: torch.dtype, device: torch.device | None = None
) -> dict[str, Tensor]:
    """Read every parameter as a plain tensor. Those that are never quantised stay float32."""
    weights = {}
    for name, spec in parameter_specs(config).items():
        own_dtype = dtype if spec.quantized else torch.float32
        tensor = torch.empty(spec.shape, dtype=own_dtype, device=device)
        weights[name] = read_into(tensor, name, read)
    return weights


def read_into(
    tensor: Tensor, name: str, read: WeightReader, matrix: int = 0, row: int = 0
) -> Tensor:
    """Fill `tensor` with the parameter `name`, from this `matrix` of its stack and this `row`."""
    for _, index, start, stop in iter_row_slices(name, tuple(tensor.shape)):
        target = tensor[index] if tensor.ndim == 3 else tensor
        target[start:stop] = read(RowSlice(name, matrix + index, row + start, row + stop))
    return tensor


def build_model(config: ModelConfig, weights: Mapping[str, Weight]) -> Transformer:
    """Build a model that holds these weights. Any other parameter stays on the meta device."""
    model = Transformer.on_meta_device(config)
    for name, weight in weights.items():
        path, _, attribute = name.rpartition(".")
        module = model.get_submodule(path)
        delattr(module, attribute)
        setattr(module, attribute, nn.Parameter(weight) if type(weight) is Tensor else weight)
    return model.eval()
