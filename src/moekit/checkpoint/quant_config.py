"""The weight formats that users choose from, and the type that each gives to each parameter."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch

from moekit.config import ModelConfig
from moekit.model.specs import ParamSpec, Role
from moekit.model.transformer import parameter_specs
from moekit.quant import BLOCK_SIZE
from moekit.quant.formats import BLOCK_FORMATS

FLOAT_DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}
WEIGHT_FORMATS = (*FLOAT_DTYPES, "q8", "q4")
GPU_WEIGHT_FORMATS = (*WEIGHT_FORMATS, "fp8")

QuantTypeMap = Mapping[str, str]
"""Maps each parameter's name to a float type or to a key of `BLOCK_FORMATS`."""


class QuantizationInfo(NamedTuple):
    """Describes a checkpoint that is already quantised."""

    name: str  # This is `q8`, `q4`, or a GGUF file type such as `Q4_K_M`.
    quant_types: QuantTypeMap  # Only the parameters that it stores in four bits are listed.


def is_expert_weight(config: ModelConfig, spec: ParamSpec) -> bool:
    """Return whether this is a routed expert. In a dense model, each FFN counts as one."""
    return spec.role is (Role.ROUTED_EXPERT if config.num_moe_layers else Role.DENSE_FFN)


def get_quant_types(
    config: ModelConfig, weight_format: str, stored: QuantTypeMap | None = None
) -> QuantTypeMap:
    """Choose each parameter's type. One that is `stored` in four bits stays as it is.

    `q4` applies only to the expert weights. They are nine tenths of the bytes, while the weights
    that every token uses would cause most of the error.
    """

    def get_type(spec: ParamSpec) -> str:
        if not spec.quantized:
            return "f32"
        if weight_format == "fp8" and spec.role in (Role.EMBEDDING, Role.LM_HEAD, Role.HASH_TABLE):
            return "bf16"
        if weight_format not in BLOCK_FORMATS:
            return weight_format
        default = weight_format if is_expert_weight(config, spec) else "q8"
        return (stored or {}).get(spec.name, default)

    return {name: get_type(spec) for name, spec in parameter_specs(config).items()}


def get_4bit_quant_types(config: ModelConfig, weight_format: str) -> dict[str, str]:
    """Return the entries of `get_quant_types` for the parameters that are in `q4`."""
    quant_types = get_quant_types(config, weight_format)
    return {name: quant_type for name, quant_type in quant_types.items() if quant_type == "q4"}


def get_stored_bytes(spec: ParamSpec, quant_type: str) -> int:
    """Return the bytes that a parameter takes in a checkpoint."""
    if quant_type in FLOAT_DTYPES:
        return spec.numel * FLOAT_DTYPES[quant_type].itemsize
    num_blocks = math.prod(spec.shape[:-1]) * math.ceil(spec.shape[-1] / BLOCK_SIZE)
    return num_blocks * BLOCK_FORMATS[quant_type].block_bytes
