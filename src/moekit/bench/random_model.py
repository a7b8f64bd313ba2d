"""Full-size models with random weights, for timing an architecture from its config alone."""

import math
import os
from dataclasses import replace
from pathlib import Path
from tempfile import NamedTemporaryFile

import numpy as np
import torch
from torch import Tensor

from moekit.backends.base import Backend
from moekit.backends.cpu.buffers import aligned_zeros
from moekit.backends.cpu.packed_file import PackedFile, PackedLayout, get_num_parts
from moekit.backends.cpu.weights import PackedWeight, packed_matrix_bytes
from moekit.backends.cuda.backend import CudaBackend
from moekit.backends.cuda.weights import CudaWeight, allocate_weight
from moekit.backends.offload.policy import EvictionPolicy
from moekit.checkpoint.load import build_model
from moekit.checkpoint.quant_config import FLOAT_DTYPES
from moekit.config import ModelConfig
from moekit.engine.args import EngineArgs
from moekit.engine.engine import Engine
from moekit.engine.inputs import InputProcessor
from moekit.engine.memory import plan_memory
from moekit.engine.sampling import SamplingParams
from moekit.llm import LLM
from moekit.model.specs import ParamSpec, Role
from moekit.model.transformer import parameter_specs
from moekit.ops.interface import Weight
from moekit.utils import console, disk_cache

WEIGHT_STD = 0.02

EMBEDDING_STD = 50.0
"""Large embeddings keep tokens distinct in every layer, so they are routed to different experts."""

PATTERN_BYTES = 2**20
"""Quantised codes are copied from a random pattern of this size, which is faster than drawing."""


def truncate_layers(config: ModelConfig, num_layers: int) -> ModelConfig:
    """Return the config of the model's first `num_layers` layers."""
    dense_layers = tuple(layer for layer in config.dense_layers if layer < num_layers)
    return replace(config, num_layers=num_layers, dense_layers=dense_layers)


def build_random_llm(config: ModelConfig, args: EngineArgs) -> LLM:
    """Build an `LLM` with random weights. It has no tokenizer, so it takes only token ids."""
    plan = plan_memory(config, args)
    plan.check_fits("This shape")
    policies = plan.build_eviction_policies()
    with plan.explain_oom():
        if plan.offloads_experts and not plan.gpu:
            weights = _create_offloaded_weights(plan.backend, *policies)
        else:
            weights = _create_weights_in_memory(plan.backend)
        model = build_model(config, weights)
        plan.backend.finish_loading(model, policies)
        engine = Engine.from_model(model, plan)
    input_processor = InputProcessor(config, plan.max_model_len)
    return LLM(engine, input_processor, SamplingParams(), model, eviction_policies=policies)


def randomize_weight(weight: Tensor | CudaWeight, spec: ParamSpec) -> None:
    """Fill a weight in place with values of a realistic size."""
    if isinstance(weight, Tensor) and spec.init in ("ones", "zeros"):
        weight.fill_(spec.init == "ones")
    elif isinstance(weight, Tensor):
        weight.normal_(0, _std(spec))
    elif weight.scales is None:
        randomize_weight(weight.values, spec)
    elif weight.bits:
        weight.values.view(torch.int8).random_(-127, 128)
        weight.scales.random_(2).sub_(0.5).mul_(2 * _block_scale(spec, weight.bits))
    else:
        for rows in weight.values.split(4096):
            rows.copy_(torch.randn(rows.shape, device=rows.device))
        weight.scales.fill_(_std(spec))


def _create_weights_in_memory(backend: Backend) -> dict[str, Weight]:
    weights: dict[str, Weight] = {}
    for name, spec in parameter_specs(backend.config).items():
        if isinstance(backend, CudaBackend) and not backend.is_on_host(spec):
            weights[name] = allocate_weight(spec, backend.quant_types[name], backend.device)
            randomize_weight(weights[name], spec)
        else:
            weights[name] = _create_cpu_weight(spec, backend.quant_types[name])
    return weights


def _create_offloaded_weights(backend: Backend, policy: EvictionPolicy) -> dict[str, Weight]:
    """Write a packed file and open it. It is then unlinked, so it disappears with the process."""
    layout = PackedLayout(backend.config, backend.quant_types)
    description = f"Writing {console.format_bytes(layout.size)} of random weights"
    disk_cache.get_cache_dir().mkdir(parents=True, exist_ok=True)
    with (
        NamedTemporaryFile(dir=disk_cache.get_cache_dir()) as file,
        console.progress_bar(description, layout.size) as advance,
    ):
        disk_cache.preallocate(Path(file.name), layout.size)
        for spec in layout.specs:
            entry = layout.entries[spec.name]
            weight = _create_cpu_weight(spec, entry.quant_type)
            matrices = weight.data if spec.quantized else [weight.numpy()]
            for index, matrix in enumerate(matrices):
                file.seek(entry.offset + index * entry.stride)
                file.write(matrix.data)
                advance(entry.matrix_bytes)
        file.flush()
        os.fsync(file.fileno())
        return PackedFile(Path(file.name), layout).load_offloaded(policy)


def _create_cpu_weight(spec: ParamSpec, quant_type: str) -> Weight:
    if quant_type in FLOAT_DTYPES:
        tensor = torch.empty(spec.shape, dtype=FLOAT_DTYPES[quant_type])
        randomize_weight(tensor, spec)
        return tensor
    num_parts = get_num_parts(spec)
    matrix_bytes = packed_matrix_bytes(spec.shape, quant_type, num_parts)
    data = aligned_zeros((math.prod(spec.shape[:-2]), matrix_bytes), np.uint8)
    weight = PackedWeight(data, spec.shape, quant_type, num_parts=num_parts)

    rng = np.random.default_rng([*spec.name.encode()])
    pattern = rng.integers(1, 256, PATTERN_BYTES, np.uint8)
    piece_bytes = PATTERN_BYTES // 2
    for part in weight.split():
        scales, codes = part.scales_and_codes()
        scales[:] = rng.choice([-1, 1], scales.shape[1:]) * _block_scale(spec, weight.bits)
        for matrix in codes:
            for piece in np.split(matrix, range(piece_bytes, matrix.size, piece_bytes)):
                start = rng.integers(piece_bytes)
                piece[:] = pattern[start : start + piece.size]
    return weight


def _std(spec: ParamSpec) -> float:
    return EMBEDDING_STD if spec.role is Role.EMBEDDING else WEIGHT_STD


def _block_scale(spec: ParamSpec, bits: int) -> float:
    """Return the scale at which uniformly random codes have the parameter's standard deviation."""
    return _std(spec) * math.sqrt(12) / (1 << bits)
