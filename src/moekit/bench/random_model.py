"""A model of true size from a config alone, to time shapes whose weights are not at hand."""

from dataclasses import replace

import numpy as np
import torch

from moekit.checkpoint import formats
from moekit.checkpoint.load import assemble
from moekit.checkpoint.tensors import parameter_shapes
from moekit.config import ModelConfig
from moekit.engine.engine import Engine
from moekit.engine.runner import Runner, plan_cache
from moekit.engine.sampling import Sampling
from moekit.llm import LLM, STEP_TOKENS
from moekit.ops.cpu.buffers import allocate
from moekit.ops.cpu.panels import Panels, packed_size
from moekit.ops.interface import Weight
from moekit.prompts import Prompts
from moekit.weights import Shape

STD = 0.02
PATTERN_BYTES = 2**20
"""Codes are copied from random places in a pattern, which is far quicker than drawing them all."""


def first_layers(config: ModelConfig, layers: int) -> ModelConfig:
    dense = tuple(layer for layer in config.dense_layers if layer < layers)
    return replace(config, layers=layers, dense_layers=dense)


def random_llm(config: ModelConfig, weights: str, threads: int, context: int | None = None) -> LLM:
    spare = formats.require_memory(config, weights, "This shape")
    context, pages = plan_cache(config, formats.FLOAT_TYPES.get(weights), context, spare)
    random = np.random.default_rng(0)
    parameters = {
        name: _random_weight(random, name, shape, formats.bits_of(config, name, shape, weights))
        for name, shape in parameter_shapes(config).items()
    }
    runner = Runner(assemble(config, parameters), pages, STEP_TOKENS, threads)
    return LLM(Engine(runner), Prompts(config, context), Sampling(), eos_ids=())


def _random_weight(random: np.random.Generator, name: str, shape: Shape, bits: int) -> Weight:
    if len(shape) == 1:
        return torch.ones(shape) if "norm" in name else torch.zeros(shape)
    # A large embedding keeps tokens distinct, so that they spread over the experts.
    std = 50.0 if name == "embedding" else STD
    if bits > 8:
        return torch.empty(shape, dtype=torch.float32 if bits == 32 else torch.bfloat16).normal_(
            0, std
        )
    panels = Panels(allocate(packed_size(shape, bits), np.uint8), shape, bits)
    scales, codes = panels.parts()
    scales[:] = random.choice([-1, 1], scales.shape[1:]) * std * 12**0.5 / 2**bits
    pattern = random.integers(1, 256, PATTERN_BYTES, np.uint8)
    for matrix in codes.reshape(len(codes), -1):
        for part in np.split(matrix, range(PATTERN_BYTES // 2, matrix.size, PATTERN_BYTES // 2)):
            part[:] = pattern[random.integers(PATTERN_BYTES // 2) :][: part.size]
    return panels
