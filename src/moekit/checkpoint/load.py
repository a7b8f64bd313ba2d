"""Building the model around a checkpoint's weights."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from moekit.backends.cpu.packed_file import get_packed_file
from moekit.checkpoint import formats
from moekit.checkpoint.config_reader import ConfigReader
from moekit.checkpoint.families import get_native_quant_type, read_config_file, read_saved_weights
from moekit.checkpoint.gguf.source import GgufSource
from moekit.checkpoint.reader import (
    Checkpoint,
    RowSlice,
    WeightMap,
    WeightReader,
    iter_row_slices,
    parameter_shapes,
)
from moekit.checkpoint.source import CheckpointSource
from moekit.config import ModelConfig
from moekit.model.transformer import Transformer
from moekit.ops.interface import Weight
from moekit.utils.files import read_json


def detect_quantization(
    source: CheckpointSource, config: ModelConfig
) -> formats.QuantizationInfo | None:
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
            n: k for n, k in formats.get_quant_types(config, name or "f32").items() if k == "q4"
        }
    if name is None:
        return None
    saved = read_saved_weights(source, fetch=False)
    return formats.QuantizationInfo(name, saved.unchanged_quant_types(kinds) if saved else kinds)


def load_transformer(
    checkpoint: Checkpoint, config: ModelConfig, weights: str, device: torch.device | None = None
) -> Transformer:
    """As tensors for the reference back end, or packed for the CPU kernels."""
    if weights not in formats.FLOAT_DTYPES:
        return build_model(config, get_packed_file(checkpoint, config, weights).load_mmap())
    return read_tensors(checkpoint.read_tensor, config, formats.FLOAT_DTYPES[weights], device)


def read_tensors(
    read: WeightReader, config: ModelConfig, dtype: torch.dtype, device: torch.device | None
) -> Transformer:
    tensors = {}
    for name, shape in parameter_shapes(config).items():
        own = torch.float32 if formats.is_kept_in_fp32(name, shape) else dtype
        tensors[name] = read_into(torch.empty(shape, dtype=own, device=device), name, read)
    return build_model(config, tensors)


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
