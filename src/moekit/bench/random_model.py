"""A model of true size from a config alone, to time shapes whose weights are not at hand."""

import math
import os
from dataclasses import replace
from pathlib import Path
from tempfile import NamedTemporaryFile

import numpy as np
import torch
from torch import Tensor

from moekit import console, disk_cache
from moekit.checkpoint.formats import FLOAT_TYPES, is_routed
from moekit.checkpoint.load import assemble
from moekit.checkpoint.packed import Layout, Packed
from moekit.checkpoint.tensors import parameter_shapes
from moekit.checkpoint.to_gpu import empty_weights
from moekit.config import ModelConfig
from moekit.engine.engine import Engine
from moekit.engine.offloading import offload
from moekit.engine.placement import Placement, place
from moekit.engine.sampling import Sampling
from moekit.engine.wishes import Wishes
from moekit.llm import LLM
from moekit.ops.cpu.buffers import allocate
from moekit.ops.cpu.panels import Panels, matrix_bytes
from moekit.ops.cuda.matrices import Matrices
from moekit.ops.interface import Weight
from moekit.prompts import Prompts
from moekit.weights import BITS, Shape
from moekit.weights.residency import Residency

STD = 0.02
PATTERN_BYTES = 2**20
"""Codes are copied from random places in a pattern, which is far quicker than drawing them all."""


def first_layers(config: ModelConfig, layers: int) -> ModelConfig:
    dense = tuple(layer for layer in config.dense_layers if layer < layers)
    return replace(config, layers=layers, dense_layers=dense)


def random_llm(config: ModelConfig, wishes: Wishes) -> LLM:
    placement, residencies = place(config, wishes), list[Residency]()
    placement.require_room("This shape")
    with placement.explaining_memory():
        if placement.is_paged and not placement.gpu:
            residencies = [placement.residency()]
            weights = _on_disk(placement, *residencies)
        else:
            weights = _in_memory(placement)
        model = assemble(config, weights)
        if placement.is_paged and placement.gpu:
            residencies = offload(model, placement)
        engine = Engine.around(model, placement)
    return LLM(engine, Prompts(config, placement.context), Sampling(), model, None, residencies)


def _in_memory(placement: Placement) -> dict[str, Weight]:
    shapes, weights = parameter_shapes(placement.config), dict[str, Weight]()
    if gpu := placement.gpu:
        kinds = {
            n: k for n, k in placement.kinds.items() if not (placement.is_paged and is_routed(n))
        }
        weights |= empty_weights(placement.config, kinds, gpu.device)
        for name, weight in weights.items():
            randomise(name, weight)
    for name, kind in placement.kinds.items():
        if name not in weights:
            weights[name] = _cpu_weight(name, shapes[name], kind)
    return weights


def _on_disk(placement: Placement, residency: Residency) -> dict[str, Weight]:
    """The file has no name by the time that it is used, so it goes with the process."""
    layout = Layout(placement.config, placement.kinds)
    disk_cache.folder().mkdir(parents=True, exist_ok=True)
    with (
        NamedTemporaryFile(dir=disk_cache.folder()) as file,
        console.progress(f"Writing {console.size(layout.size)} at random", layout.size) as advance,
    ):
        disk_cache.reserve(Path(file.name), layout.size)
        for name, (offset, size, stride, shape, kind) in layout.places.items():
            weight = _cpu_weight(name, shape, kind)
            for index, matrix in enumerate(weight.data if kind in BITS else [weight.numpy()]):
                file.seek(offset + index * stride)
                file.write(matrix.data)
                advance(size)
        file.flush()
        os.fsync(file.fileno())
        return Packed(Path(file.name), layout).paged(residency)


def randomise(name: str, weight: Tensor | Matrices) -> None:
    if isinstance(weight, Tensor):
        weight.fill_("norm" in name) if weight.ndim == 1 else weight.normal_(0, _std(name))
    elif weight.scales is None:
        randomise(name, weight.values)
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
    if kind not in BITS:
        tensor = torch.empty(shape, dtype=FLOAT_TYPES[kind])
        randomise(name, tensor)
        return tensor
    data = allocate((math.prod(shape[:-2]), matrix_bytes(shape, kind)), np.uint8)
    panels, random = Panels(data, shape, kind), np.random.default_rng([*name.encode()])
    scales, codes = panels.parts()
    scales[:] = random.choice([-1, 1], scales.shape[1:]) * _step(name, panels.bits)
    pattern = random.integers(1, 256, PATTERN_BYTES, np.uint8)
    for matrix in codes.reshape(len(codes), -1):
        for part in np.split(matrix, range(PATTERN_BYTES // 2, matrix.size, PATTERN_BYTES // 2)):
            part[:] = pattern[random.integers(PATTERN_BYTES // 2) :][: part.size]
    return panels
