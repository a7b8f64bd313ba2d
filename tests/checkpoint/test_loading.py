"""Tests loading: faulty checkpoints, the weight formats, and the disk cache of packed weights."""

import json
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from checkpoints import edit_json, edit_tensors, random_token_ids, relative_error
from gguf import GGMLQuantizationType, quants
from packing import pack, unpack
from safetensors.torch import load_file, save_file

import moekit
from moekit import MoekitError
from moekit.backends.offload.disk import SECTOR_SIZE
from moekit.checkpoint.model_config import read_config
from moekit.checkpoint.reader import Checkpoint
from moekit.checkpoint.resolve import resolve_source
from moekit.cli.model_info import describe_model
from moekit.utils import disk_cache, hardware

MIXTRAL_8X7B = {"dim": 4096, "n_layers": 32, "head_dim": 128, "hidden_dim": 14336, "n_heads": 32}
MIXTRAL_8X7B |= {"n_kv_heads": 8, "norm_eps": 1e-5, "vocab_size": 32000}
MIXTRAL_8X7B |= {"moe": {"num_experts": 8, "num_experts_per_tok": 2}}
EXPERT_TENSOR = "model.layers.1.block_sparse_moe.experts.3.w2.weight"


@pytest.fixture
def folder(small, tmp_path):
    return small().copy(tmp_path)


@pytest.fixture
def empty_cache(tmp_path, monkeypatch, small):
    moekit.load(small().folder)  # This loads the kernels, so they are not compiled again.
    monkeypatch.setenv("MOEKIT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def assert_equals_transformers(folder):
    ids = torch.tensor([random_token_ids(40)])
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder)(ids).logits
    assert relative_error(moekit.load_model(folder)(ids), expected) < 1e-5


def load_error(model, *arguments, **options):
    """Return the one-line error with which loading fails."""
    with pytest.raises(MoekitError) as caught:
        moekit.load(model, *arguments, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("changes", "counts"),
    [
        ({}, (46_702_792_704, 12_879_925_248)),
        (
            {"dim": 6144, "n_layers": 56, "hidden_dim": 16384, "n_heads": 48},
            (140_620_634_112, 39_152_031_744),
        ),
    ],
)
def test_parameters_of_mixtral(changes, counts, tmp_path):
    (tmp_path / "params.json").write_text(json.dumps(MIXTRAL_8X7B | changes))
    info = describe_model(tmp_path)
    assert (info["total_parameters"], info["active_parameters"]) == counts
    assert (info["rope_theta"], info["context"], info["faults"]) == (1e6, 32768, [])


def test_too_large_for_memory(tmp_path, monkeypatch):
    (tmp_path / "params.json").write_text(json.dumps(MIXTRAL_8X7B))
    monkeypatch.setattr(hardware, "available_memory", lambda: 30 * 10**9)
    line = "needs 93.42 GB of memory in bf16, and 30.00 GB is available. Use --weights q8"
    assert line in load_error(tmp_path, "bf16")
    assert "room for" in load_error(tmp_path, "q4", context=32768, memory="4GB")
    assert "even with its experts offloaded" in load_error(tmp_path, memory="1GB")


def test_info_warns_of_mixtrals_early_sliding_window(folder):
    assert "earliest configs" not in str(describe_model(folder)["notes"])
    edit_json(folder / "config.json", sliding_window=4096)
    assert "earliest configs" in describe_model(folder)["notes"][0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "gpt2"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"scoring_func": "sigmoid"}, "scoring_func"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "rope_scaling"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 4}}, "rope_parameters"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"rope_scaling": {"rope_type": None, "type": "yarn"}}, "yarn"),
        ({"rope_scaling": {"factor": 4}}, "factor"),
        ({"rope_scaling": {"type": "linear", "factor": 0}}, "factor"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 1e4}}}, "full_attention"),
        ({"layer_types": ["chunked_attention"]}, "layer_types"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"sliding_window": 8, "layer_types": ["full_attention"] * 2}, "layer_types"),
        ({"is_causal": False}, "is_causal"),
        ({"attention_bias": True}, "attention_bias"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
        ({"transformers_weights": "other.safetensors"}, "transformers_weights"),
        (
            {"rope_parameters": {"rope_theta": 5}, "rope_scaling": {"type": "linear", "factor": 2}},
            "ignores the rope_theta",
        ),
        ({"hidden_size": "96"}, "hidden_size"),
        ({"hidden_size": None}, "hidden_size"),
        ({"num_experts_per_tok": 9}, "9 experts"),
        ({"num_key_value_heads": 3}, "3 key-value heads"),
        ({"num_attention_heads": 0}, "heads is 0"),
        ({"rms_norm_eps": -1}, "norm_eps"),
        ({"intermediate_size": 64}, "config implies [64, 96]"),
        ({"num_hidden_layers": 1}, "no place for"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
    ],
)
def test_config_faults_are_named(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    assert message in load_error(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: {k: v for k, v in t.items() if k != EXPERT_TENSOR}, EXPERT_TENSOR),
        (lambda t: {k: v for k, v in t.items() if k != "lm_head.weight"}, "lm_head"),
        (lambda t: t | {"model.layers.0.self_attn.q_proj.bias": torch.zeros(96)}, "q_proj.bias"),
        (lambda t: t | {EXPERT_TENSOR: t[EXPERT_TENSOR].to(torch.int8)}, "I8"),
    ],
)
def test_tensor_faults_are_named(folder, change, message):
    edit_tensors(folder, change)
    assert message in load_error(folder)
    assert message in describe_model(folder)["faults"][0]


@pytest.mark.parametrize("differing_rows", [0, 1, 211])
def test_a_tied_config_with_a_stored_head(folder, monkeypatch, differing_rows):
    def store_head(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors["lm_head.weight"][211 - differing_rows :] += 0.1

    monkeypatch.setattr("moekit.checkpoint.reader.MAX_SLICE_ELEMENTS", 1)
    edit_json(folder / "config.json", tie_word_embeddings=True)
    edit_tensors(folder, store_head)
    assert_equals_transformers(folder)
    monkeypatch.delattr(Checkpoint, "read")  # A warm start does not compare them again.
    assert read_config(resolve_source(folder)).tie_word_embeddings == (differing_rows == 0)


def test_a_stored_head_is_compared_even_without_a_cache(folder, monkeypatch):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    monkeypatch.setenv("MOEKIT_CACHE", str(folder / "config.json" / "unwritable"))
    assert_equals_transformers(folder)


def test_null_is_not_always_the_same_as_absent(small, tmp_path):
    granite, mistral = (small(name).copy(tmp_path / name) for name in ("granitemoe", "mistral"))
    edit_json(granite / "config.json", attention_multiplier=None)
    assert_equals_transformers(granite)
    for removed in ([], ["sliding_window"]):
        edit_json(mistral / "config.json", *removed, sliding_window=None)
        theirs = transformers.AutoConfig.from_pretrained(mistral).sliding_window
        assert read_config(resolve_source(mistral)).sliding_windows == (theirs,)


def test_a_tied_pair_stored_as_the_head(folder):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    edit_tensors(folder, lambda t: {k: v for k, v in t.items() if "embed" not in k})
    assert_equals_transformers(folder)


LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}
LLAMA3_ROPE |= {"original_max_position_embeddings": 1024, "rope_theta": 1e4}


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_scaling": {"type": "linear", "factor": 4.0}},
        {"rope_parameters": LLAMA3_ROPE, "original_max_position_embeddings": 32},
        {
            "rope_parameters": LLAMA3_ROPE,
            "rope_scaling": {"rope_type": "default"},
            "rope_theta": 1e4,
        },
        {"sliding_window": 8, "layer_types": ["sliding_attention"] * 2},
    ],
)
def test_fields_that_overlap_are_read_as_in_transformers(folder, changes):
    edit_json(folder / "config.json", **changes)
    assert_equals_transformers(folder)


def test_a_tensor_in_two_shards(small, tmp_path):
    small().oracle.save_pretrained(tmp_path, max_shard_size="300KB")
    first, second, *_ = sorted(tmp_path.glob("model-*"))
    save_file(load_file(first, backend="pread") | load_file(second, backend="pread"), second)
    assert "in two shards" in load_error(tmp_path)


def test_missing_and_cut_off_shards(small, tmp_path):
    small().oracle.save_pretrained(tmp_path, max_shard_size="300KB")
    shard = sorted(tmp_path.glob("model-*"))[1]
    for size in (shard.stat().st_size - 1, 20, 0):
        os.truncate(shard, size)
        assert f"{shard.name} is cut off" in load_error(tmp_path)
    shard.unlink()
    assert f"lacks the shard {shard.name}" in load_error(tmp_path)


def test_invalid_paths_files_and_options_are_refused(folder, tmp_path):
    assert "no file or folder" in load_error(tmp_path / "absent")
    assert "not a GGUF file" in load_error(folder / "config.json")
    assert "no config.json" in load_error(tmp_path)
    assert "q5" in load_error(folder, "q5")
    assert "threads" in load_error(folder, threads=0)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "safetensors" in load_error(folder)
    (folder / "config.json").write_text("{")
    assert "not JSON" in load_error(folder)


def test_config_with_a_byte_order_mark(folder):
    expected = describe_model(folder)["total_parameters"]
    path = folder / "config.json"
    path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    assert describe_model(folder)["total_parameters"] == expected


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e30])
def test_damaged_values_leave_nothing_in_the_cache(folder, empty_cache, value):
    edit_tensors(folder, lambda t: t[EXPERT_TENSOR][5, 5:6].fill_(value) is None)
    assert "layers.1.ffn.experts.down" in load_error(folder)
    assert not disk_cache.list_entries()


@pytest.mark.parametrize("bits", [4, 8])
def test_rtn_has_less_error_than_the_gguf_packages_quantizer(bits):
    values = np.random.default_rng(0).standard_t(8, (70, 256)).astype(np.float32) / 50
    values[0] = 0
    ggml_type = GGMLQuantizationType[f"Q{bits}_0"]
    ours = unpack(pack(values, f"q{bits}"))
    theirs = quants.dequantize(quants.quantize(values, ggml_type), ggml_type)
    assert not ours[0].any()
    assert np.square(ours - values).mean() < 0.95 * np.square(theirs - values).mean()


@pytest.mark.parametrize("num_experts", [4, 8, 60])
@pytest.mark.parametrize(("weights", "bits"), [("q8", 8), ("q4", 4)])
def test_which_parameters_are_quantized(small, empty_cache, num_experts, weights, bits):
    source = resolve_source(small(num_local_experts=num_experts).folder)
    config = read_config(source)
    stored = load_file(source.folder / "model.safetensors")
    layer = moekit.load(source.folder, weights).model.layers[1]
    assert torch.equal(
        layer.ffn.router.weight, stored["model.layers.1.block_sparse_moe.gate.weight"]
    )
    assert (layer.ffn.experts.down.bits, layer.attention.qkv.weight.bits) == (bits, 8)
    for expert, values in enumerate(unpack(layer.ffn.experts.down)):
        exact = stored[EXPERT_TENSOR.replace(".3.", f".{expert}.")].numpy()
        assert np.std(values - exact) < 1.6 * 2**-bits * np.std(exact)
    (packed,) = disk_cache.list_entries()
    padding = packed.stat().st_size - describe_model(source.folder)["weight_bytes"][weights]
    assert 0 <= padding < config.num_layers * (num_experts + 1) * SECTOR_SIZE


def test_changed_weights_are_packed_again(folder, empty_cache):
    path = folder / "model.safetensors"
    ids = random_token_ids(9)
    before = moekit.load(folder).logits(ids)
    stat = path.stat()
    edit_tensors(folder, lambda t: t | {"lm_head.weight": t["lm_head.weight"] * 2})
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert torch.equal(moekit.load(folder).logits(ids), 2 * before)
    (packed,) = disk_cache.list_entries()
    replacement = packed.read_bytes()[:100]
    packed.unlink()
    packed.write_bytes(replacement)
    assert torch.equal(moekit.load(folder).logits(ids), 2 * before)


def test_a_killed_writer_leaves_nothing_that_is_used(empty_cache):
    program = """
import os
from moekit.utils import disk_cache
disk_cache.get_or_create(
    "a", "0" * 20, lambda p: (p.write_text("ha"), os.kill(os.getpid(), 9)), bool
)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.SIGKILL
    path = disk_cache.get_or_create(
        "a", "0" * 20, lambda path: path.write_text("half and half"), bool
    )
    assert path.read_text() == "half and half"
    assert disk_cache.list_entries() == [path]


def test_clearing_the_cache_spares_other_files_and_a_loaded_model(folder, empty_cache):
    llm = moekit.load(folder)
    expected = llm.logits([1, 2])
    notes = empty_cache / "notes.moekit"
    notes.write_text("mine")
    disk_cache.clear()
    assert (disk_cache.list_entries(), notes.read_text()) == ([], "mine")
    assert torch.equal(llm.logits([1, 2]), expected)


def test_unwritable_cache(folder, empty_cache):
    empty_cache.write_text("a file where the folder should be")
    assert "MOEKIT_CACHE" in load_error(folder)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/a/b",
            {"a/cpu.max": "50000 100000", "a/b/cpu.max": "max 100000", "a/b/memory.max": "1000"},
        ),
        (
            "2:cpu,cpuacct:/host/path\n1:memory:/",
            {
                "cpu/cpu.cfs_quota_us": "100000",
                "cpu/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "1000",
            },
        ),
    ],
)
def test_cgroups_limit_cores_and_memory(membership, files, tmp_path, monkeypatch):
    for name, text in (files | {"self": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(hardware, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(hardware, "PROC_SELF_CGROUP", tmp_path / "self")
    monkeypatch.setattr(
        "psutil.Process.memory_info", lambda _: SimpleNamespace(rss=400, shared=100)
    )
    assert (hardware.usable_cores(), hardware.available_memory()) == (1, 700)


def test_a_folder_is_packed_once_however_it_is_spelled(folder, empty_cache, monkeypatch):
    moekit.load(folder)
    before = disk_cache.list_entries()
    monkeypatch.chdir(folder)
    edit_json(folder / "config.json", sliding_window=64)
    moekit.load(".")
    assert disk_cache.list_entries() == before


@pytest.mark.parametrize(
    ("file", "text"), [("tokenizer.model", "?"), ("generation_config.json", '{"top_p": 7}')]
)
def test_info_finds_faults_beside_the_weights(folder, file, text):
    (folder / file).write_text(text)
    assert describe_model(folder)["faults"] == [load_error(folder)]
    assert file in load_error(folder)


def test_q4_shrinks_a_dense_model(small):
    sizes = describe_model(small("llama").folder)["weight_bytes"]
    assert sizes["q4"] < 0.85 * sizes["q8"]
