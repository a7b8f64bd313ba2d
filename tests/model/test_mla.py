"""DeepSeek-V2-Lite's latent attention and YaRN. Tests that run for every family cover the rest."""

import json

import pytest
import torch
import transformers
from checkpoints import FAMILIES, SmallModel, random_token_ids, relative_error

import moekit
from moekit.backends.cpu.backend import CpuBackend
from moekit.backends.cpu.ops import CpuOps
from moekit.checkpoint.families import native
from moekit.checkpoint.lora import LoraAdapter, make_trainable_lora
from moekit.checkpoint.model_config import parse_hf_config
from moekit.checkpoint.peft import write_adapter
from moekit.checkpoint.resolve import resolve_source
from moekit.engine.args import EngineArgs
from moekit.engine.memory import MemoryPlan
from moekit.model.transformer import count_parameters
from moekit.ops import PAGE_SIZE

DENSE = {"first_k_dense_replace": 2}
"""Without routers, rounding cannot change a token's experts, so the errors stay small."""

YARN = FAMILIES["deepseek_v2"]["rope_scaling"]
IDS = random_token_ids(300)

V2_LITE = {
    "model_type": "deepseek_v2", "vocab_size": 102400, "hidden_size": 2048,
    "intermediate_size": 10944, "moe_intermediate_size": 1408, "num_hidden_layers": 27,
    "num_attention_heads": 16, "num_key_value_heads": 16, "n_shared_experts": 2,
    "n_routed_experts": 64, "num_experts_per_tok": 6, "first_k_dense_replace": 1,
    "kv_lora_rank": 512, "q_lora_rank": None, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
    "v_head_dim": 128, "max_position_embeddings": 163840,
}  # fmt: skip


@pytest.mark.parametrize(
    "rope_scaling",
    [
        None,
        YARN | {"factor": 40.0, "beta_fast": 32.0, "mscale": 0.707},
        {"type": "yarn", "factor": 32.0, "original_max_position_embeddings": 64},
        YARN | {"attention_factor": 0.8, "beta_slow": 2.0},
        YARN | {"truncate": None},
        YARN | {"truncate": True, "mscale_all_dim": 0.0},
    ],
    ids=["none", "as published", "no mscale", "explicit factor", "untruncated", "zero mscale"],
)
def test_yarn_matches_transformers(tmp_path, rope_scaling):
    model = SmallModel(tmp_path, "deepseek_v2", **DENSE, rope_scaling=rope_scaling)
    expected = model.logits(IDS)
    assert relative_error(moekit.load_model(tmp_path)(torch.tensor(IDS)), expected) < 1e-5
    assert relative_error(moekit.load(tmp_path, "f32", step_tokens=70).logits(IDS), expected) < 1e-5


@pytest.mark.parametrize(
    "sizes",
    [
        {},
        {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
        {"kv_lora_rank": 6, "qk_nope_head_dim": 4, "qk_rope_head_dim": 2, "v_head_dim": 33},
    ],
    ids=["ragged", "published", "tiny"],
)
def test_cpu_kernels_match_the_fallback(small, monkeypatch, sizes):
    model = small("deepseek_v2", **DENSE | sizes)
    with_kernels = moekit.load(model.folder, "q8", step_tokens=70).logits(IDS)
    monkeypatch.delattr(CpuOps, "latent_attention")
    monkeypatch.delattr(CpuBackend, "get_page_layout")
    fallback = moekit.load(model.folder, "q8", step_tokens=70).logits(IDS)
    expected = model.logits(IDS)
    assert (fallback - expected).std() < 0.08 * expected.std()
    assert (with_kernels - expected).std() < 1.3 * (fallback - expected).std()


def test_cpu_kernels_apply_lora_to_kv_b(small, tmp_path):
    folder, generator = small("deepseek_v2", **DENSE).folder, torch.Generator().manual_seed(0)
    config = moekit.load_model(folder).config
    weights = {
        target: make_trainable_lora(a, torch.randn(b.shape, generator=generator) * 0.2)
        for target, (a, b) in LoraAdapter({}, 1.0)
        .with_all_targets(config, 3, generator)
        .lora_weights.items()
        if target.name.endswith("kv_b_proj")
    }
    write_adapter(tmp_path, LoraAdapter(weights, 1.0), config, resolve_source(folder), "")
    expected = moekit.load(folder, "f32", adapter=tmp_path).logits(IDS)
    change = (expected - moekit.load(folder, "f32").logits(IDS)).std()
    assert (moekit.load(folder, "q8", adapter=tmp_path).logits(IDS) - expected).std() < 0.1 * change


def test_the_published_shape_caches_only_the_latent():
    config = parse_hf_config(V2_LITE)
    assert count_parameters(config)[0] == 15_706_484_224
    plan = MemoryPlan(config, EngineArgs(), "bf16", None, 2**40)
    assert plan.backend.page_bytes == 27 * PAGE_SIZE * (512 + 64) * 2


def test_the_native_config_keeps_latent_attention(small, tmp_path):
    model = small("deepseek_v2")
    folder = model.copy(tmp_path)
    config = parse_hf_config(json.loads((folder / "config.json").read_text()))
    (folder / "config.json").write_text(json.dumps(native.export_config(config)))
    assert (
        relative_error(moekit.load(folder, "f32").logits(IDS[:20]), model.logits(IDS[:20])) < 1e-5
    )


@pytest.mark.parametrize(
    "change",
    [
        {"q_lora_rank": 1536},
        {"topk_method": "group_limited_greedy"},
        {"routed_scaling_factor": 16.0},
        {"norm_topk_prob": True},
        {"num_key_value_heads": 2},
        {"rope_scaling": YARN | {"short_factor": [1.0]}},
        {"original_max_position_embeddings": 0, "rope_scaling": YARN},
    ],
    ids=lambda change: next(iter(change)),
)
def test_what_is_not_implemented_is_refused_by_name(change):
    with pytest.raises(moekit.MoekitError, match=f"{next(iter(change))}.*not implemented"):
        parse_hf_config(V2_LITE | change)


def test_bf16_is_as_accurate_as_in_transformers(small):
    model = small("deepseek_v2", **DENSE)
    expected = model.logits(IDS)
    peer = transformers.AutoModelForCausalLM.from_pretrained(model.folder, dtype=torch.bfloat16)
    peer_error = (peer(torch.tensor([IDS])).logits[0].detach() - expected).std()
    assert (moekit.load(model.folder, "bf16").logits(IDS) - expected).std() < peer_error


def test_absent_fields_have_the_defaults_of_transformers():
    def without(field):
        return {name: value for name, value in V2_LITE.items() if name != field}

    defaults = transformers.DeepseekV2Config()
    config = parse_hf_config(without("n_shared_experts"))
    assert config.shared_intermediate_size == defaults.n_shared_experts * 1408
    with pytest.raises(moekit.MoekitError, match=f"q_lora_rank of {defaults.q_lora_rank}"):
        parse_hf_config(without("q_lora_rank"))


def test_yarn_refuses_a_base_of_one():
    with pytest.raises(moekit.MoekitError, match="rope_theta above 1"):
        parse_hf_config(V2_LITE | {"rope_scaling": YARN, "rope_theta": 1})


def test_gguf_is_refused_by_name(small, tmp_path):
    with pytest.raises(moekit.MoekitError, match="deepseek_v2 model as GGUF"):
        moekit.convert(small("deepseek_v2").folder, tmp_path / "model.gguf")
