"""Compares every model family and tensor layout with transformers."""

import json
import re
import sys
from dataclasses import replace

import pytest
import torch
import transformers
from checkpoints import (
    FAMILIES,
    SmallModel,
    edit_json,
    edit_tensors,
    random_token_ids,
    relative_error,
)
from dequantised import largest_error, reference_of
from safetensors.torch import load_file, save_file

import moekit
from moekit.checkpoint import families
from moekit.checkpoint.export import split_into_tensors
from moekit.checkpoint.model_config import read_config
from moekit.checkpoint.resolve import resolve_source
from moekit.checkpoint.weight_map import NameMapper
from moekit.cli.model_info import describe_model
from moekit.model.transformer import parameter_specs
from moekit.training.tokenizer_training import train_tokenizer

TOLERANCE = 1e-4


def assert_matches(model, folder=None, length=100):
    ids = random_token_ids(length)
    logits = moekit.load(folder or model.folder, "f32").logits(ids)
    assert relative_error(logits, model.logits(ids)) < TOLERANCE


@pytest.mark.parametrize("family", FAMILIES)
def test_f32_matches_transformers(small, family):
    assert_matches(small(family))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("weights", "bits"), [("bf16", 8), ("q8", 8), ("q4", 4)])
def test_other_formats_match_the_reference_on_dequantized_weights(small, family, weights, bits):
    folder = small(family).folder
    llm = moekit.load(folder, weights)
    reference = reference_of(llm, folder)
    exact = moekit.load_model(folder, "f32").state_dict()
    for name, rounded in reference.state_dict().items():
        assert (rounded - exact[name]).abs().max() <= 2.5 * 2**-bits * exact[name].abs().max()
    assert llm.logits([1]).dtype == torch.float32
    # Rounding only the reference's activations to 8 bits, as the kernels do, gives 0.012.
    limits = {"bf16": 0.01, "int8": 0.025}
    if family == "deepseek_v2":
        # This model amplifies rounding. transformers' own bf16 is off by 0.010 to 0.015 on its
        # dense variant, and int8 activations give 0.026 even if attention is computed exactly.
        limits = {"bf16": 0.015, "int8": 0.035}
    error = largest_error(llm, reference, random_token_ids(100))
    assert error < limits["bf16" if weights == "bf16" else "int8"]


@pytest.mark.parametrize("family", FAMILIES)
def test_parameter_count(small, family):
    model = small(family)
    stored = sum(t.numel() for t in load_file(model.folder / "model.safetensors").values())
    assert describe_model(model.folder)["total_parameters"] == stored


NEW_FAMILY_MODULE = """
from moekit.checkpoint.families import llama
from moekit.checkpoint.families.base import Family

FAMILY = Family(
    model_type="newcomer",
    transformers_class="NewcomerForCausalLM",
    parse_config=llama.parse_config,
    renames={".self_attn.": ".mixer."},
)
"""


@pytest.fixture
def new_family(tmp_path_factory, monkeypatch):
    """Adds one module to the `families` package, and changes nothing else."""
    folder = tmp_path_factory.mktemp("families")
    (folder / "newcomer.py").write_text(NEW_FAMILY_MODULE)
    monkeypatch.setattr(families, "__path__", [*families.__path__, str(folder)])
    families.get_families.cache_clear()
    yield "newcomer"
    families.get_families.cache_clear()
    sys.modules.pop(f"{families.__name__}.newcomer", None)


def test_a_family_in_one_new_module_loads_and_exports(small, new_family, tmp_path):
    model = small("llama")
    folder = model.copy(tmp_path)
    edit_json(folder / "config.json", model_type=new_family)
    edit_tensors(folder, lambda t: {k.replace("self_attn", "mixer"): v for k, v in t.items()})
    assert_matches(model, folder)

    assert moekit.convert(folder, tmp_path / "exported")["family"] == new_family
    exported = load_file(tmp_path / "exported" / "model.safetensors")
    assert exported.keys() == load_file(folder / "model.safetensors").keys()


@pytest.mark.parametrize("family", families.get_families())
def test_every_parameter_is_exported_under_a_name_that_reads_back(small, family):
    if families.get_family(family).is_native:
        # This format may have every optional parameter at once.
        config = replace(
            read_config(resolve_source(small("deepseek").folder)),
            family=family,
            qkv_bias=True,
            out_bias=True,
            qk_norm="head",
            shared_expert_gate=True,
            router_bias=True,
            hash_routing=True,
        )
    else:
        config = read_config(resolve_source(small(family).folder))
    specs = parameter_specs(config).values()
    names, shapes = {}, {}
    for spec in specs:
        tensors = dict(split_into_tensors(config, spec, torch.empty(spec.shape)))
        assert sum(tensor.numel() for tensor in tensors.values()) == spec.numel
        assert not tensors.keys() & shapes.keys()
        names[spec.name] = tensors.keys()
        shapes |= {name: tuple(tensor.shape) for name, tensor in tensors.items()}

    mapper = NameMapper(config, shapes, family)
    for spec in specs:
        found = {span.tensor_name for spans in mapper.find_spans(spec) for span in spans}
        assert found == names[spec.name]


@pytest.mark.parametrize("family", ["mixtral", "granitemoe", "olmoe", "qwen2_moe", "qwen3_moe"])
def test_stacked_names_in_shards(small, family, tmp_path):
    model = small(family)
    model.oracle.save_pretrained(tmp_path, save_original_format=False, max_shard_size="300KB")
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(index.values())) > 2
    assert any(name.endswith("gate_up_proj") for name in index)
    assert_matches(model, tmp_path)
    stacked, original = (
        moekit.load(f, "q4").logits(random_token_ids(20)) for f in (tmp_path, model.folder)
    )
    assert torch.equal(stacked, original)


def test_stored_values_are_loaded_exactly(small):
    model = small("mixtral")
    layer = moekit.load_model(model.folder).layers[1]
    stored = load_file(model.folder / "model.safetensors")
    gate, up = layer.ffn.experts.gate_up.chunk(2, 1)
    loaded = {"gate": gate, "up": up, "down": layer.ffn.experts.down}
    for projection, name in (("gate", "w1"), ("down", "w2"), ("up", "w3")):
        experts = [
            stored[f"model.layers.1.block_sparse_moe.experts.{e}.{name}.weight"] for e in range(8)
        ]
        assert torch.equal(loaded[projection], torch.stack(experts))
    qkv = [stored[f"model.layers.1.self_attn.{name}_proj.weight"] for name in "qkv"]
    assert torch.equal(layer.attention.qkv.weight, torch.cat(qkv))


@pytest.mark.parametrize("family", ["mixtral", "mistral"])
def test_mistral_layout(small, family, tmp_path, monkeypatch):
    # The smallest row slices cut through the heads.
    monkeypatch.setattr("moekit.checkpoint.reader.MAX_SLICE_ELEMENTS", 1)
    model = small(family)
    renames = {
        r"^model\.": "",
        "embed_tokens": "tok_embeddings",
        "lm_head": "output",
        "input_layernorm": "attention_norm",
        "post_attention_layernorm": "ffn_norm",
        r"self_attn\.(.)_proj": r"attention.w\1",
        "block_sparse_moe|mlp": "feed_forward",
        "gate_proj": "w1",
        "down_proj": "w2",
        "up_proj": "w3",
    }
    tensors = {}
    for name, weight in load_file(model.folder / "model.safetensors").items():
        if "q_proj" in name or "k_proj" in name:
            heads, halves = torch.empty_like(weight).view(-1, 24, 96), weight.view(-1, 24, 96)
            heads[:, 0::2], heads[:, 1::2] = halves[:, :12], halves[:, 12:]
            weight = heads.flatten(0, 1)
        for pattern, replacement in renames.items():
            name = re.sub(pattern, replacement, name)
        tensors[name] = weight
    save_file(tensors, tmp_path / "consolidated.safetensors")
    params = {"dim": 96, "n_layers": 2, "head_dim": 24, "hidden_dim": 80, "n_heads": 4}
    params |= {"n_kv_heads": 2, "norm_eps": model.oracle.config.rms_norm_eps, "vocab_size": 211}
    if family == "mixtral":
        params["moe"] = {"num_experts": 8, "num_experts_per_tok": 2}
    else:
        params |= {"rope_theta": 1e4, "sliding_window": [16, 16]}
    (tmp_path / "params.json").write_text(json.dumps(params))
    assert_matches(model, tmp_path)

    train_tokenizer([["a b"]], 258, tmp_path)
    moekit.convert(tmp_path, tmp_path / "converted")
    assert "[INST]" in (tmp_path / "converted" / "chat_template.jinja").read_text()


@pytest.mark.parametrize("length", [15, 16, 17, 600])
def test_sliding_window(small, length):
    assert_matches(small("mixtral", sliding_window=16), length=length)


@pytest.mark.parametrize("family", ["mixtral", "mistral"])
def test_null_or_absent_window_is_read_as_in_transformers(small, family, tmp_path):
    """Null is full attention. So is absent for Mixtral, but Mistral's default is 4,096."""
    # Among so many tokens a router's scores tie within rounding, so every expert is selected.
    shape = {"max_position_embeddings": 8192, "num_experts_per_tok": 8}
    folder = small(family, sliding_window=None, **shape).copy(tmp_path)
    assert describe_model(folder)["windows"] == (None,)
    edit_json(folder / "config.json", "sliding_window")
    window = transformers.AutoConfig.from_pretrained(folder).sliding_window
    assert window == (4096 if family == "mistral" else None)
    assert_matches(small(family, sliding_window=window, **shape), folder, length=4200)


@pytest.mark.parametrize(
    "fields", [{}, {"rope_theta": 1e6}, {"rope_theta": 5.0, "rope_parameters": {"rope_theta": 1e6}}]
)
def test_rope_theta_of_mixtral(small, fields, tmp_path):
    model = small("mixtral")
    folder = model.copy(tmp_path)
    edit_json(folder / "config.json", "rope_parameters")
    edit_json(folder / "config.json", **fields)
    assert_matches(model, folder, length=2000)


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "linear", "factor": 4.0},
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
        | {"original_max_position_embeddings": 256},
    ],
)
def test_rope_scaling(scaling, legacy, tmp_path):
    model = SmallModel(tmp_path, "llama", rope_parameters=scaling | {"rope_theta": 5e4})
    if legacy:
        edit_json(tmp_path / "config.json", "rope_parameters", rope_scaling=scaling, rope_theta=5e4)
    assert_matches(model, length=1000)


@pytest.mark.slow
def test_whole_32k_context(small):
    model = small("mixtral", max_position_embeddings=32768, num_hidden_layers=1)
    ids = random_token_ids(32768)
    expected = model.logits(ids)
    assert relative_error(moekit.load(model.folder, "f32").logits(ids), expected) < TOLERANCE
    late = (moekit.load(model.folder, "q8").logits(ids) - expected)[-512:].abs().mean(-1).median()
    assert late < 0.005 * (expected.max() - expected.min())


@pytest.mark.parametrize("family", ["deepseek", "olmoe", "qwen2_moe", "qwen3_moe"])
@pytest.mark.parametrize("norm_topk_prob", [True, False, None])
def test_norm_topk_prob(small, family, norm_topk_prob, tmp_path):
    model = small(family, norm_topk_prob=bool(norm_topk_prob))
    folder = model.copy(tmp_path)
    if norm_topk_prob is None:
        edit_json(folder / "config.json", "norm_topk_prob")
    assert_matches(model, folder)


@pytest.mark.parametrize("dense", [0, 1, 3])
def test_leading_dense_layers(small, dense):
    assert_matches(small("deepseek", num_hidden_layers=4, mlp_only_layers=tuple(range(dense))))


def test_alternating_dense_layers(small):
    assert_matches(
        small("qwen3_moe", num_hidden_layers=4, decoder_sparse_step=2, mlp_only_layers=(3,))
    )


@pytest.mark.parametrize("weights", ["f32", "bf16", "q8", "q4"])
def test_float16_checkpoint_with_large_activations(small, weights, tmp_path):
    folder = small("mixtral").copy(tmp_path)
    large = re.compile("layernorm|v_proj|k_proj|w2")
    edit_tensors(
        folder, lambda t: {n: (w * (3000 if large.search(n) else 1)).half() for n, w in t.items()}
    )
    logits = moekit.load(folder, weights).logits(random_token_ids(70))
    assert logits.isfinite().all()
    assert logits.std() > 0.5


def test_plain_module_has_the_oracles_gradients(small):
    model = small("qwen2_moe")
    ids = torch.tensor([random_token_ids(20), random_token_ids(20, seed=1)])
    ours = moekit.load_model(model.folder)
    routings = []
    ours.layers[0].ffn.router.register_forward_hook(lambda _, args, output: routings.append(output))
    ours(ids).square().mean().backward()
    theirs = model.oracle.model.layers[0].mlp
    loss = model.oracle(ids).logits.square().mean()
    router, down = torch.autograd.grad(loss, [theirs.gate.weight, theirs.experts.down_proj])
    assert relative_error(ours.layers[0].ffn.router.weight.grad, router) < TOLERANCE
    assert relative_error(ours.layers[0].ffn.experts.down.grad, down) < TOLERANCE
    assert routings[0].ids.shape == (40, 3)


def test_a_standalone_moe_layer_follows_the_formula():
    torch.manual_seed(0)
    layer = moekit.MoE(16, 24, experts=5, chosen=2)
    x = torch.randn(2, 3, 16)
    gate, up = layer.experts.gate_up.chunk(2, 1)
    down = layer.experts.down
    for row, y in zip(x.flatten(0, 1), layer(x).flatten(0, 1), strict=True):
        logits, ids = (layer.router.weight @ row).topk(2)
        outputs = [down[i] @ (torch.nn.functional.silu(gate[i] @ row) * (up[i] @ row)) for i in ids]
        assert relative_error(y, logits.softmax(0) @ torch.stack(outputs)) < 1e-5
