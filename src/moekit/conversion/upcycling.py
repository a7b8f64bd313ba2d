"""A dense model as a mixture of copies of its networks."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moekit.checkpoint.tensors import Band, Reader
from moekit.config import ModelConfig
from moekit.errors import MoekitError
from moekit.model.layers import INIT_STD


def upcycled(config: ModelConfig, experts: int, chosen: int) -> ModelConfig:
    """Gates that sum to one over equal experts give the dense network's output."""
    if config.sparse_layers:
        raise MoekitError("This model has experts already. Upcycle a dense one.")
    if not 1 <= chosen <= experts:
        raise MoekitError(f"Cannot choose {chosen} of {experts} experts. Raise --upcycle.")
    sizes: dict[str, Any] = {
        "experts": experts,
        "chosen": chosen,
        "expert_width": config.dense_width,
    }
    return replace(config, family="mixtral", dense_layers=(), dense_width=0, **sizes)


def as_experts(read: Reader, config: ModelConfig, seed: int) -> Reader:
    shape, generator = (config.layers, config.experts, config.width), torch.Generator()
    routers = torch.randn(shape, generator=generator.manual_seed(seed)) * INIT_STD

    def copied(band: Band) -> Tensor:
        if "router" in band.parameter:
            return routers[int(band.parameter.split(".")[1]), band.start : band.stop]
        return read(band._replace(parameter=band.parameter.replace(".experts", ""), matrix=0))

    return copied
