"""A model of true size from a config alone, to time shapes whose weights are not at hand."""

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

STD = 0.02
PATTERN_BYTES = 2**20
"""Codes are copied from random places in a pattern, which is far quicker than drawing them all."""


def truncate_layers(config: ModelConfig, layers: int) -> ModelConfig:
    dense = tuple(layer for layer in config.dense_layers if layer < layers)
    return replace(config, num_layers=layers, dense_layers=dense)


def build_random_llm(config: ModelConfig, wishes: EngineArgs) -> LLM:
    placement = plan_memory(config, wishes)
    placement.check_fits("This shape")
    residencies = placement.build_eviction_policies()
    with placement.explain_oom():
        if placement.offloads_experts and not placement.gpu:
            weights = _on_disk(placement.backend, *residencies)
        else:
            weights = _in_memory(placement.backend)
        model = build_model(config, weights)
        placement.backend.finish_loading(model, residencies)
        engine = Engine.from_model(model, placement)
    return LLM(
        engine,
        InputProcessor(config, placement.max_model_len),
        SamplingParams(),
        model,
        None,
        residencies,
    )


def _in_memory(backend: Backend) -> dict[str, Weight]:
    weights: dict[str, Weight] = {}
    for name, spec in parameter_specs(backend.config).items():
        if isinstance(backend, CudaBackend) and not backend.is_on_host(spec):
            weights[name] = allocate_weight(spec, backend.quant_types[name], backend.device)
            randomize_weight(weights[name], spec)
        else:
            weights[name] = _cpu_weight(spec, backend.quant_types[name])
    return weights


def _on_disk(backend: Backend, residency: EvictionPolicy) -> dict[str, Weight]:
    """The file has no name by the time that it is used, so it goes with the process."""
    layout = PackedLayout(backend.config, backend.quant_types)
    disk_cache.get_cache_dir().mkdir(parents=True, exist_ok=True)
    with (
        NamedTemporaryFile(dir=disk_cache.get_cache_dir()) as file,
        console.progress_bar(
            f"Writing {console.format_bytes(layout.size)} at random", layout.size
        ) as advance,
    ):
        disk_cache.preallocate(Path(file.name), layout.size)
        for spec in layout.specs:
            entry = layout.entries[spec.name]
            weight = _cpu_weight(spec, entry.quant_type)
            for index, matrix in enumerate(weight.data if spec.quantized else [weight.numpy()]):
                file.seek(entry.offset + index * entry.stride)
                file.write(matrix.data)
                advance(entry.matrix_bytes)
        file.flush()
        os.fsync(file.fileno())
        return PackedFile(Path(file.name), layout).load_offloaded(residency)


def randomize_weight(weight: Tensor | CudaWeight, spec: ParamSpec) -> None:
    if isinstance(weight, Tensor) and weight.ndim == 1:
        weight.fill_(spec.init == "ones")
    elif isinstance(weight, Tensor):
        weight.normal_(0, _std(spec))
    elif weight.scales is None:
        randomize_weight(weight.values, spec)
    elif weight.bits:
        weight.values.view(torch.int8).random_(-127, 128)
        weight.scales.random_(2).sub_(0.5).mul_(2 * _step(spec, weight.bits))
    else:
        for rows in weight.values.split(4096):
            rows.copy_(torch.randn(rows.shape, device=rows.device))
        weight.scales.fill_(_std(spec))


def _std(spec: ParamSpec) -> float:
    """A large embedding keeps tokens distinct, so that they spread over the experts."""
    return 50.0 if spec.role is Role.EMBEDDING else STD


def _step(spec: ParamSpec, bits: int) -> float:
    """The scale that gives uniform codes that deviation."""
    return _std(spec) * math.sqrt(12) / (1 << bits)


def _cpu_weight(spec: ParamSpec, quant_type: str) -> Weight:
    if quant_type in FLOAT_DTYPES:
        tensor = torch.empty(spec.shape, dtype=FLOAT_DTYPES[quant_type])
        randomize_weight(tensor, spec)
        return tensor
    num_parts, rng = get_num_parts(spec), np.random.default_rng([*spec.name.encode()])
    matrix_bytes = packed_matrix_bytes(spec.shape, quant_type, num_parts)
    data = aligned_zeros((math.prod(spec.shape[:-2]), matrix_bytes), np.uint8)
    weight = PackedWeight(data, spec.shape, quant_type, num_parts=num_parts)
    pattern, piece_bytes = rng.integers(1, 256, PATTERN_BYTES, np.uint8), PATTERN_BYTES // 2
    for part in weight.split():
        scales, codes = part.scales_and_codes()
        scales[:] = rng.choice([-1, 1], scales.shape[1:]) * _step(spec, weight.bits)
        for matrix in codes:
            for piece in np.split(matrix, range(piece_bytes, matrix.size, piece_bytes)):
                piece[:] = pattern[rng.integers(piece_bytes) :][: piece.size]
    return weight
