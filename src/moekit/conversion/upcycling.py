"""A dense model as a mixture of copies of its networks."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moekit.checkpoint.reader import RowSlice, WeightReader
from moekit.config import ModelConfig
from moekit.errors import MoekitError
from moekit.model.layers import INIT_STD


def upcycle_config(config: ModelConfig, experts: int, chosen: int) -> ModelConfig:
    """Gates that sum to one over equal experts give the dense network's output."""
    if config.num_moe_layers:
        raise MoekitError("This model has experts already. Upcycle a dense one.")
    if not 1 <= chosen <= experts:
        raise MoekitError(f"Cannot choose {chosen} of {experts} experts. Raise --upcycle.")
    sizes: dict[str, Any] = {
        "num_experts": experts,
        "top_k": chosen,
        "moe_intermediate_size": config.intermediate_size,
    }
    return replace(config, family="mixtral", dense_layers=(), intermediate_size=0, **sizes)


def build_upcycled_reader(read: WeightReader, config: ModelConfig, seed: int) -> WeightReader:
    shape, generator = (
        (config.num_layers, config.num_experts, config.hidden_size),
        torch.Generator(),
    )
    routers = torch.randn(shape, generator=generator.manual_seed(seed)) * INIT_STD

    def copied(band: RowSlice) -> Tensor:
        if "router" in band.parameter:
            return routers[int(band.parameter.split(".")[1]), band.start : band.stop]
        return read(band._replace(parameter=band.parameter.replace(".experts", ""), matrix=0))

    return copied
