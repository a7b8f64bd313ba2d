"""A dense model as a mixture of copies of its networks."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moekit.checkpoint.reader import RowSlice, WeightReader
from moekit.config import ModelConfig
from moekit.errors import MoekitError
from moekit.model.specs import INIT_STD, Role
from moekit.model.transformer import parameter_specs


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


def build_upcycled_reader(
    read: WeightReader, dense: ModelConfig, config: ModelConfig, seed: int
) -> WeightReader:
    shape, generator = (
        (config.num_layers, config.num_experts, config.hidden_size),
        torch.Generator(),
    )
    routers = torch.randn(shape, generator=generator.manual_seed(seed)) * INIT_STD

    specs = parameter_specs(config)
    dense_ffns = {
        (spec.layer, spec.gated): name
        for name, spec in parameter_specs(dense).items()
        if spec.role is Role.DENSE_FFN
    }

    def copied(band: RowSlice) -> Tensor:
        spec = specs[band.parameter]
        if spec.role is Role.ROUTER:
            return routers[spec.layer, band.start : band.stop]
        if spec.is_routed_expert:
            return read(band._replace(parameter=dense_ffns[spec.layer, spec.gated], matrix=0))
        return read(band)

    return copied
