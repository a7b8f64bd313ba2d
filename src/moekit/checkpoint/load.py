"""Building the model around a checkpoint's weights."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from moekit.checkpoint import quant_config
from moekit.checkpoint.config_reader import ConfigReader
from moekit.checkpoint.gguf.source import GgufSource
from moekit.checkpoint.model_config import (
    get_native_quant_type,
    read_config_file,
    read_saved_weights,
)
from moekit.checkpoint.reader import (
    RowSlice,
    WeightMap,
    WeightReader,
    iter_row_slices,
)
from moekit.checkpoint.source import CheckpointSource
from moekit.config import ModelConfig
from moekit.model.transformer import Transformer, parameter_specs
from moekit.ops.interface import Weight
from moekit.utils.files import read_json


def detect_quantization(
    source: CheckpointSource, config: ModelConfig
) -> quant_config.QuantizationInfo | None:
    """Without fetching any weights."""
    if isinstance(source, GgufSource):
        name = source.file_type if source.is_quantized else None
        kinds = WeightMap(
            read_config_file(source), source.read_tensor_infos(), source.name
        ).quant_types
    else:
        name = get_native_quant_type(
            ConfigReader(read_json(source.folder / "config.json"), source.name)
        )
        kinds = {
            n: k
            for n, k in quant_config.get_quant_types(config, name or "f32").items()
            if k == "q4"
        }
    if name is None:
        return None
    saved = read_saved_weights(source, fetch=False)
    return quant_config.QuantizationInfo(
        name, saved.unchanged_quant_types(kinds) if saved else kinds
    )


def read_float_weights(
    read: WeightReader, config: ModelConfig, dtype: torch.dtype, device: torch.device | None = None
) -> dict[str, Tensor]:
    """Read every parameter as a plain tensor. Those that are never quantised stay float32."""
    weights = {}
    for name, spec in parameter_specs(config).items():
        own_dtype = dtype if spec.quantized else torch.float32
        weights[name] = read_into(
            torch.empty(spec.shape, dtype=own_dtype, device=device), name, read
        )
    return weights


def read_into(
    tensor: Tensor, name: str, read: WeightReader, matrix: int = 0, row: int = 0
) -> Tensor:
    """A whole parameter, or the part of one that begins at this matrix and row."""
    for _, own, start, stop in iter_row_slices(name, tuple(tensor.shape)):
        values = read(RowSlice(name, matrix + own, row + start, row + stop))
        (tensor[own] if tensor.ndim == 3 else tensor)[start:stop] = values
    return tensor


def build_model(config: ModelConfig, weights: Mapping[str, Weight]) -> Transformer:
    model = Transformer.on_meta_device(config)
    for name, weight in weights.items():
        path, _, attribute = name.rpartition(".")
        module = model.get_submodule(path)
        delattr(module, attribute)
        setattr(module, attribute, nn.Parameter(weight) if type(weight) is Tensor else weight)
    return model.eval()
