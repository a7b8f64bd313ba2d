"""Loads a model whose own weights are frozen, for LoRA tuning on a training backend."""

import torch
from torch import Tensor, nn

from moekit.backends.cpu.packed_file import get_packed_file
from moekit.backends.cpu.train.ops import DequantizingStack
from moekit.backends.cuda.weights import allocate_weight, upload_quantized_weights
from moekit.checkpoint.load import build_model, read_into
from moekit.checkpoint.quant_config import FLOAT_DTYPES, is_expert_weight
from moekit.checkpoint.reader import Checkpoint, WeightReader
from moekit.config import ModelConfig
from moekit.model.specs import ParamSpec
from moekit.model.transformer import Transformer, parameter_specs
from moekit.ops.autograd.base import TrainingOps
from moekit.ops.interface import Weight


def load_frozen_model(
    checkpoint: Checkpoint, config: ModelConfig, weight_format: str, ops: TrainingOps
) -> Transformer:
    model = build_empty_frozen_model(checkpoint, config, weight_format, ops, ops.device)
    for name, parameter in model.named_parameters():
        read_into(parameter, name, checkpoint.read_tensor)
    return model


def build_empty_frozen_model(
    checkpoint: Checkpoint,
    config: ModelConfig,
    weight_format: str,
    ops: TrainingOps,
    device: torch.device,
) -> Transformer:
    """Build the model with its plain tensors still empty, so that FSDP can shard them first.

    Only the expert weights are in `weight_format`, and the rest are in the type that `ops`
    multiplies. In the format `disk`, an expert is read each time it is used, so any model fits.
    """
    specs = parameter_specs(config).values()
    experts = [spec for spec in specs if is_expert_weight(config, spec)]
    weights: dict[str, Weight] = {}
    if weight_format == "disk":
        weights = {spec.name: _DiskExpertStack(checkpoint.read_tensor, spec) for spec in experts}
    elif weight_format not in FLOAT_DTYPES:
        weights = _load_quantized(checkpoint, config, weight_format, ops, experts)
    for spec in specs:
        if spec.name in weights:
            continue
        dtype = FLOAT_DTYPES[weight_format] if is_expert_weight(config, spec) else ops.dtype
        dtype = dtype if spec.quantized else torch.float32
        empty = torch.empty(spec.shape, dtype=dtype, device=device)
        weights[spec.name] = nn.Parameter(empty, requires_grad=False)
    return build_model(config, weights)


def _load_quantized(
    checkpoint: Checkpoint,
    config: ModelConfig,
    weight_format: str,
    ops: TrainingOps,
    specs: list[ParamSpec],
) -> dict[str, Weight]:
    file = get_packed_file(checkpoint, config, weight_format)
    if ops.is_synchronous:
        packed = file.load_mmap([spec.name for spec in specs])
        return {name: DequantizingStack(weight, ops.dtype) for name, weight in packed.items()}
    on_gpu: dict[str, Weight] = {}
    for spec in specs:
        quant_type = file.file_for(spec.name).layout.entries[spec.name].quant_type
        on_gpu[spec.name] = allocate_weight(spec, quant_type, ops.device)
    upload_quantized_weights(file, on_gpu)
    return on_gpu


class _DiskExpertStack:
    """A stack that reads an expert's matrix from the checkpoint each time that it is indexed."""

    def __init__(self, read: WeightReader, spec: ParamSpec) -> None:
        self._read, self._name, self.shape = read, spec.name, spec.shape

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, expert: int) -> Tensor:
        return read_into(torch.empty(self.shape[1:]), self._name, self._read, matrix=expert)
