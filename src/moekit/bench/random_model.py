"""A model of true size from a config alone, to time shapes whose weights are not at hand."""

import math
import os
from dataclasses import replace
from pathlib import Path
from tempfile import NamedTemporaryFile

import numpy as np
import torch
from torch import Tensor

from moekit.backends.cpu.buffers import aligned_zeros
from moekit.backends.cpu.packed_file import PackedFile, PackedLayout
from moekit.backends.cpu.weights import PackedWeight, packed_matrix_bytes
from moekit.backends.cuda.weights import CudaWeight, allocate_weights
from moekit.backends.offload.hybrid import offload_experts
from moekit.backends.offload.policy import EvictionPolicy
from moekit.checkpoint.formats import FLOAT_DTYPES, is_routed_expert
from moekit.checkpoint.load import build_model
from moekit.checkpoint.reader import parameter_shapes
from moekit.config import ModelConfig
from moekit.engine.args import EngineArgs
from moekit.engine.engine import Engine
from moekit.engine.inputs import InputProcessor
from moekit.engine.memory import MemoryPlan, plan_memory
from moekit.engine.sampling import SamplingParams
from moekit.llm import LLM
from moekit.ops.interface import Weight
from moekit.quant import QUANT_BITS, Shape
from moekit.utils import console, disk_cache

STD = 0.02
PATTERN_BYTES = 2**20
"""Codes are copied from random places in a pattern, which is far quicker than drawing them all."""


def truncate_layers(config: ModelConfig, layers: int) -> ModelConfig:
    dense = tuple(layer for layer in config.dense_layers if layer < layers)
    return replace(config, num_layers=layers, dense_layers=dense)


def build_random_llm(config: ModelConfig, wishes: EngineArgs) -> LLM:
    placement, residencies = plan_memory(config, wishes), list[EvictionPolicy]()
    placement.check_fits("This shape")
    with placement.explain_oom():
        if placement.offloads_experts and not placement.gpu:
            residencies = [placement.build_eviction_policy()]
            weights = _on_disk(placement, *residencies)
        else:
            weights = _in_memory(placement)
        model = build_model(config, weights)
        if placement.offloads_experts and placement.gpu:
            residencies = offload_experts(model, placement)
        engine = Engine.from_model(model, placement)
    return LLM(
        engine,
        InputProcessor(config, placement.max_model_len),
        SamplingParams(),
        model,
        None,
        residencies,
    )


def _in_memory(placement: MemoryPlan) -> dict[str, Weight]:
    shapes, weights = parameter_shapes(placement.config), dict[str, Weight]()
    if gpu := placement.gpu:
        kinds = {
            n: k
            for n, k in placement.quant_types.items()
            if not (placement.offloads_experts and is_routed_expert(n))
        }
        weights |= allocate_weights(placement.config, kinds, gpu.device)
        for name, weight in weights.items():
            randomize_weight(name, weight)
    for name, kind in placement.quant_types.items():
        if name not in weights:
            weights[name] = _cpu_weight(name, shapes[name], kind)
    return weights


def _on_disk(placement: MemoryPlan, residency: EvictionPolicy) -> dict[str, Weight]:
    """The file has no name by the time that it is used, so it goes with the process."""
    layout = PackedLayout(placement.config, placement.quant_types)
    disk_cache.get_cache_dir().mkdir(parents=True, exist_ok=True)
    with (
        NamedTemporaryFile(dir=disk_cache.get_cache_dir()) as file,
        console.progress_bar(
            f"Writing {console.format_bytes(layout.size)} at random", layout.size
        ) as advance,
    ):
        disk_cache.preallocate(Path(file.name), layout.size)
        for name, (offset, size, stride, shape, kind) in layout.entries.items():
            weight = _cpu_weight(name, shape, kind)
            for index, matrix in enumerate(weight.data if kind in QUANT_BITS else [weight.numpy()]):
                file.seek(offset + index * stride)
                file.write(matrix.data)
                advance(size)
        file.flush()
        os.fsync(file.fileno())
        return PackedFile(Path(file.name), layout).load_offloaded(residency)


def randomize_weight(name: str, weight: Tensor | CudaWeight) -> None:
    if isinstance(weight, Tensor):
        weight.fill_("norm" in name) if weight.ndim == 1 else weight.normal_(0, _std(name))
    elif weight.scales is None:
        randomize_weight(name, weight.values)
    elif weight.bits:
        weight.values.view(torch.int8).random_(-127, 128)
        weight.scales.random_(2).sub_(0.5).mul_(2 * _step(name, weight.bits))
    else:
        for rows in weight.values.split(4096):
            rows.copy_(torch.randn(rows.shape, device=rows.device))
        weight.scales.fill_(_std(name))


def _std(name: str) -> float:
    """A large embedding keeps tokens distinct, so that they spread over the experts."""
    return 50.0 if name == "embedding" else STD


def _step(name: str, bits: int) -> float:
    """The scale that gives uniform codes that deviation."""
    return _std(name) * math.sqrt(12) / (1 << bits)


def _cpu_weight(name: str, shape: Shape, kind: str) -> Weight:
    if kind not in QUANT_BITS:
        tensor = torch.empty(shape, dtype=FLOAT_DTYPES[kind])
        randomize_weight(name, tensor)
        return tensor
    data = aligned_zeros((math.prod(shape[:-2]), packed_matrix_bytes(shape, kind)), np.uint8)
    panels, random = PackedWeight(data, shape, kind), np.random.default_rng([*name.encode()])
    scales, codes = panels.scales_and_codes()
    scales[:] = random.choice([-1, 1], scales.shape[1:]) * _step(name, panels.bits)
    pattern = random.integers(1, 256, PATTERN_BYTES, np.uint8)
    for matrix in codes.reshape(len(codes), -1):
        for part in np.split(matrix, range(PATTERN_BYTES // 2, matrix.size, PATTERN_BYTES // 2)):
            part[:] = pattern[random.integers(PATTERN_BYTES // 2) :][: part.size]
    return panels
