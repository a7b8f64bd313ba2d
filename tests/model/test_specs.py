"""The model's declarations agree with its parameters, and with what the backends allocate."""

import pytest
import torch
from checkpoints import FAMILIES

import moekit
from moekit.checkpoint.model_config import read_config
from moekit.checkpoint.resolve import resolve_source
from moekit.config import ModelConfig
from moekit.model.transformer import cache_specs, count_parameters, parameter_specs


@pytest.fixture(params=FAMILIES)
def model(request, small):
    return small(request.param)


def test_specs_describe_the_loaded_parameters(model):
    module = moekit.load_model(model.folder)
    specs = parameter_specs(module.config)
    assert {name: spec.shape for name, spec in specs.items()} == {
        name: parameter.shape for name, parameter in module.named_parameters()
    }
    for spec in specs.values():
        rows = [row for part in spec.parts for row in part.rows]
        assert rows == list(range(spec.shape[spec.row_axis]))
        if spec.lora_path:
            owner = module.get_submodule(spec.name.rpartition(".")[0])
            assert getattr(owner, spec.lora_attribute) is None
    assert count_parameters(module.config)[0] == sum(p.numel() for p in module.parameters())


def test_cache_specs_match_what_transformers_caches(model):
    config = read_config(resolve_source(model.folder))
    cache = model.oracle(torch.tensor([[5]]), use_cache=True).past_key_values
    assert [spec.elements_per_token for spec in cache_specs(config)] == [
        layer.keys.numel() + layer.values.numel() for layer in cache.layers
    ]


def test_a_config_survives_serialization(model):
    config = read_config(resolve_source(model.folder))
    assert ModelConfig.from_dict(config.to_dict()) == config


def test_a_hashed_layer_sends_each_token_to_the_expert_it_is_given():
    layer, experts = moekit.MoE(8, 4, experts=5, chosen=1, hashed=True), torch.tensor([3, 0, 4])
    assert layer.router(torch.eye(5)[experts]).ids.flatten().tolist() == experts.tolist()
