"""Sparse upcycling, which turns each FFN of a dense model into several identical experts."""

from dataclasses import replace

import torch
from torch import Tensor

from moekit.checkpoint.families import mixtral
from moekit.checkpoint.reader import RowSlice, WeightReader
from moekit.config import ModelConfig
from moekit.errors import MoekitError
from moekit.model.specs import INIT_STD, Role
from moekit.model.transformer import parameter_specs


def upcycle_config(dense_config: ModelConfig, num_experts: int, top_k: int) -> ModelConfig:
    """Return a Mixtral's config. Its gates sum to one, so equal experts give the dense output."""
    if dense_config.num_moe_layers:
        raise MoekitError("This model has experts already. Upcycle a dense one.")
    if not 1 <= top_k <= num_experts:
        raise MoekitError(f"Cannot choose {top_k} of {num_experts} experts. Raise --upcycle.")
    return replace(
        dense_config,
        family=mixtral.FAMILY.model_type,
        dense_layers=(),
        intermediate_size=0,
        num_experts=num_experts,
        top_k=top_k,
        moe_intermediate_size=dense_config.intermediate_size,
    )


def build_upcycled_reader(
    read: WeightReader, dense_config: ModelConfig, config: ModelConfig, seed: int
) -> WeightReader:
    """Return a reader in which each expert is its layer's dense FFN, and each router is random."""
    shape = config.num_layers, config.num_experts, config.hidden_size
    routers = torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * INIT_STD
    specs = parameter_specs(config)
    dense_names = {
        (spec.layer, spec.gated): name
        for name, spec in parameter_specs(dense_config).items()
        if spec.role is Role.DENSE_FFN
    }

    def read_upcycled(row_slice: RowSlice) -> Tensor:
        spec = specs[row_slice.parameter]
        if spec.role is Role.ROUTER:
            return routers[spec.layer, row_slice.start : row_slice.stop]
        if spec.is_routed_expert:
            return read(row_slice._replace(parameter=dense_names[spec.layer, spec.gated], matrix=0))
        return read(row_slice)

    return read_upcycled
