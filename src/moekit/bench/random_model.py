"""A model of true size from a config alone, to time shapes whose weights are not at hand."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from moekit.checkpoint import formats
from moekit.checkpoint.load import assemble
from moekit.checkpoint.tensors import parameter_shapes
from moekit.checkpoint.upload import empty_weights
from moekit.config import ModelConfig
from moekit.engine.engine import Engine
from moekit.engine.placement import Wishes, place
from moekit.engine.sampling import Sampling
from moekit.llm import LLM
from moekit.ops.cpu.buffers import allocate
from moekit.ops.cpu.panels import Panels, packed_size
from moekit.ops.cuda.matrices import Matrices
from moekit.ops.interface import Weight
from moekit.prompts import Prompts
from moekit.weights import Shape

STD = 0.02
PATTERN_BYTES = 2**20
"""Codes are copied from random places in a pattern, which is far quicker than drawing them all."""


def first_layers(config: ModelConfig, layers: int) -> ModelConfig:
    dense = tuple(layer for layer in config.dense_layers if layer < layers)
    return replace(config, layers=layers, dense_layers=dense)


def random_llm(config: ModelConfig, wishes: Wishes) -> LLM:
    placement, random = place(config, wishes), np.random.default_rng(0)
    placement.require_room("This shape")
    with placement.explaining_memory():
        if placement.gpu:
            parameters = empty_weights(config, placement.weights, placement.gpu.device)
            for name, weight in parameters.items():
                randomise(name, weight)
        else:
            parameters = {
                name: _cpu_weight(
                    random, name, shape, formats.bits_of(config, name, shape, placement.weights)
                )
                for name, shape in parameter_shapes(config).items()
            }
        model = assemble(config, parameters)
        engine = Engine.around(model, placement)
    return LLM(engine, Prompts(config, placement.context), Sampling(), model)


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


def _cpu_weight(random: np.random.Generator, name: str, shape: Shape, bits: int) -> Weight:
    if bits > 8:
        tensor = torch.empty(shape, dtype=torch.float32 if bits == 32 else torch.bfloat16)
        randomise(name, tensor)
        return tensor
    panels = Panels(allocate(packed_size(shape, bits), np.uint8), shape, bits)
    scales, codes = panels.parts()
    scales[:] = random.choice([-1, 1], scales.shape[1:]) * _step(name, bits)
    pattern = random.integers(1, 256, PATTERN_BYTES, np.uint8)
    for matrix in codes.reshape(len(codes), -1):
        for part in np.split(matrix, range(PATTERN_BYTES // 2, matrix.size, PATTERN_BYTES // 2)):
            part[:] = pattern[random.integers(PATTERN_BYTES // 2) :][: part.size]
    return panels
