"""Reads GGUF files that the `gguf` package wrote, and exports files that it reads."""

import errno
import json
import shutil
from pathlib import Path

import gguf
import gguf_files
import numpy as np
import pytest
import torch
from checkpoints import FAMILIES, SmallModel, edit_json, random_token_ids, relative_error
from commands import refuse, succeed
from dequantised import largest_error, reference_of
from packing import unpack

import moekit
from moekit import MoekitError
from moekit.checkpoint.families import native
from moekit.checkpoint.gguf import vocab
from moekit.checkpoint.model_config import read_config
from moekit.checkpoint.resolve import resolve_source
from moekit.cli.model_info import describe_model
from moekit.text.tokenizer import Tokenizer, load_eos_ids
from moekit.training.tokenizer_training import train_tokenizer

INPUT_IDS = random_token_ids(70)
WIDE_CONFIG = {"hidden_size": 256, "intermediate_size": 256, "num_local_experts": 4}
TEXT = Path(__file__).read_text() + "  It's 12,345 naïve 日本語 🙂\t\r\n\n <s> x"
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "original_max_position_embeddings": 8192,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}


def logits(model, weights="f32"):
    return moekit.load(model, weights).logits(INPUT_IDS)


@pytest.mark.parametrize(
    "family", [family for family in FAMILIES if family not in ("mistral", "deepseek_v2")]
)
def test_every_family_matches_transformers(small, tmp_path, family):
    gguf_files.write(small(family), tmp_path / "model.gguf")
    assert relative_error(logits(tmp_path / "model.gguf"), small(family).logits(INPUT_IDS)) < 1e-5


def test_per_expert_tensors_in_a_split_file(small, tmp_path):
    gguf_files.write(small(), tmp_path / "old.gguf", legacy=True, split_max_tensors=30)
    first, second, last = sorted(tmp_path.iterdir())
    for name in (first, second, tmp_path):
        assert relative_error(logits(name), small().logits(INPUT_IDS)) < 1e-5
    last.unlink()
    with pytest.raises(MoekitError, match=f"lacks its part {last.name}"):
        logits(first)
    with pytest.raises(MoekitError, match=r"should be 3 file\(s\)"):
        logits(first.rename(tmp_path / "renamed.gguf"))


@pytest.mark.parametrize(
    ("stored", "quant_type", "tolerance"),
    [
        ("Q8_0", "q8", 0),
        ("Q4_0", "q4", 0),
        ("Q4_1", "q4_1", 0),
        ("Q4_K", "q4_1", 1e-3),
        ("Q5_0", "q8", 5e-3),
        ("Q6_K", "q8", 5e-3),
        ("BF16", "q8", 5e-3),
    ],
)
def test_blocks_keep_their_values(small, tmp_path, stored, quant_type, tolerance):
    path = tmp_path / "model.gguf"
    values = gguf_files.write(small(**WIDE_CONFIG), path, {"": stored})
    llm = moekit.load(path)
    layer = llm.model.layers[1]
    gate_up = [values[f"blk.1.ffn_{part}_exps.weight"] for part in ("gate", "up")]
    for packed, expected in (
        (layer.ffn.experts.gate_up, np.concatenate(gate_up, 1)),
        (layer.attention.out.weight, values["blk.1.attn_output.weight"]),
    ):
        assert packed.quant_type == quant_type
        assert np.abs(unpack(packed) - expected).max() <= tolerance * np.abs(expected).max()
    reference = reference_of(llm, path)
    decoded = moekit.load_model(path, "f32").state_dict()
    for name, loaded in reference.state_dict().items():
        # The embedding is always quantised to 8 bits.
        bound = 5e-3 if name == "embedding" else tolerance
        assert (loaded - decoded[name]).abs().max() <= bound * decoded[name].abs().max()
    # At this width, rounding only the reference's activations to 8 bits gives 0.03.
    assert largest_error(llm, reference, INPUT_IDS) < 0.05


def test_a_file_of_mixed_types_runs_tunes_and_reports_its_widening(small, tmp_path):
    model = small(**WIDE_CONFIG, vocab_size=32000)
    path = tmp_path / "Mixed-Q4_K_M.gguf"
    model.add_tokenizer()
    gguf_files.write(model, path, {"blk.0.ffn_down": "Q6_K", "blk.0.attn_v": "Q6_K", "": "Q4_K"})
    result = succeed("generate", "Hi", "-m", path, "--max-tokens", 3, "--json")
    assert "Q4_K_M on cpu" in result.stderr
    assert len(json.loads(result.stdout)["token_ids"]) == 3
    assert "Widening its Q4_K and Q6_K matrices" in describe_model(str(path))["notes"][0]

    pair = {"prompt": "Hi", "completion": "Hello there"}
    tuned = moekit.sft([pair] * 4, tmp_path / "tuned", model=path, steps=3, lr=1e-2, held_out=0)
    first = json.loads((tmp_path / "tuned" / "metrics.jsonl").read_text().splitlines()[0])
    assert tuned["loss"] < first["loss"]
    assert moekit.load(tmp_path / "tuned").model_info["weights"] == "Q4_K_M"


def test_sentencepiece_and_the_template_come_from_the_file(talker, tmp_path):
    gguf_files.write(talker, tmp_path / "model.gguf")
    ours, theirs = moekit.load(tmp_path / "model.gguf", "f32"), moekit.load(talker.folder, "f32")
    assert ours.tokenizer.encode_prompt(TEXT) == theirs.tokenizer.encode_prompt(TEXT)
    messages = [{"role": "user", "content": "Hello"}]
    assert ours.chat(messages, max_tokens=5, seed=0) == theirs.chat(messages, max_tokens=5, seed=0)


@pytest.mark.parametrize("model", ["granite", "reasoner"])
def test_a_vocabulary_round_trips_without_tokenizer_json(request, tmp_path, model):
    found = request.getfixturevalue(model)
    folder = found if model == "granite" else found.folder
    original = Tokenizer.from_folder(folder)
    metadata = vocab.to_gguf_metadata(
        original, load_eos_ids(folder, original), original.vocab_size + 3
    )
    for given in (metadata, metadata | {vocab.HF_TOKENIZER_KEY: None}):
        for name, text in vocab.to_tokenizer_files(given, "a file").items():
            (tmp_path / name).write_text(text)
        copy = Tokenizer.from_folder(tmp_path)
        text = f"{TEXT}<think><|end_of_text|>"
        assert copy.encode(text) == original.encode(text)
        assert copy.encode_prompt(text) == original.encode_prompt(text)
        assert copy.config["chat_template"] == original.config["chat_template"]


@pytest.mark.parametrize("family", ["mixtral", "deepseek", "granitemoe", "qwen2_moe", "qwen3_moe"])
def test_export_has_the_gguf_packages_names_and_row_order(small, tmp_path, family):
    moekit.convert(small(family).folder, tmp_path / "ours.gguf")
    expected = gguf_files.write(small(family), tmp_path / "theirs.gguf")
    written = {t.name: t.data for t in gguf.GGUFReader(tmp_path / "ours.gguf").tensors}
    assert written.keys() == expected.keys()
    assert all(np.array_equal(written[name], expected[name]) for name in expected)
    assert relative_error(logits(tmp_path / "ours.gguf"), small(family).logits(INPUT_IDS)) < 1e-5


def test_a_native_config_that_describes_a_mixtral_keeps_its_logits(small, tmp_path):
    """The file is read back as a Mixtral, so its RoPE pairs must be interleaved as Mixtral's."""
    folder = small().copy(tmp_path)
    config = read_config(resolve_source(folder))
    (folder / "config.json").write_text(json.dumps(native.export_config(config)))
    assert moekit.convert(folder, tmp_path / "model.gguf")["family"] == "moekit"
    assert torch.equal(logits(tmp_path / "model.gguf"), logits(folder))
    assert relative_error(logits(folder), small().logits(INPUT_IDS)) < 1e-5


@pytest.mark.parametrize("weights", ["q8", "q4"])
def test_exported_blocks_equal_those_of_the_cpu_backend(small, tmp_path, weights):
    folder, path = small(**WIDE_CONFIG).folder, tmp_path / "model.gguf"
    succeed("convert", "-m", folder, "--out", path, "--weights", weights)
    llm = moekit.load(folder, weights)
    assert torch.equal(logits(path, "auto"), llm.logits(INPUT_IDS))
    (down,) = (t for t in gguf.GGUFReader(path).tensors if t.name == "blk.0.ffn_down_exps.weight")
    values = gguf.dequantize(down.data, down.tensor_type)
    assert np.array_equal(values, unpack(llm.model.layers[0].ffn.experts.down))


def test_llama3_rope_is_exported_and_clip_qkv_is_refused(small, tmp_path):
    scaled = SmallModel(tmp_path / "scaled", "llama", rope_parameters=LLAMA3_ROPE)
    moekit.convert(scaled.folder, tmp_path / "scaled.gguf")
    assert relative_error(logits(tmp_path / "scaled.gguf"), scaled.logits(INPUT_IDS)) < 1e-5
    with pytest.raises(MoekitError, match="whose clip_qkv is"):
        moekit.convert(small("olmoe").folder, tmp_path / "clipped.gguf")


def test_export_warns_of_a_context_cut_to_the_sliding_window(small, tmp_path, capsys):
    moekit.convert(small("mistral").folder, path := tmp_path / "window.gguf")
    assert "cut from 2,048 tokens to the window's 16" in capsys.readouterr().err
    llm = moekit.load(path, "f32")
    assert llm.max_model_len == 16
    assert (
        relative_error(llm.logits(INPUT_IDS[:16]), small("mistral").logits(INPUT_IDS[:16])) < 1e-5
    )


def test_a_lossless_export_gives_no_warning(talker, tmp_path, capsys):
    moekit.convert(talker.folder, tmp_path / "model.gguf")
    assert capsys.readouterr().err == "Writing the weights…\n"


def test_added_tokens_beyond_the_embedding_are_left_out(talker, tmp_path, capsys):
    folder, path = talker.copy(tmp_path), tmp_path / "model.gguf"
    added = {"32000": {"content": "<pad>", "special": True}}
    settings = {"pad_token": "<pad>", "added_tokens_decoder": added}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    moekit.convert(folder, path)
    assert "left out: '<pad>'" in capsys.readouterr().err
    messages = [{"role": "user", "content": "Is <pad> text?"}]
    options = {"max_tokens": 5, "seed": 0}
    ours, theirs = (moekit.load(each, "f32").chat(messages, **options) for each in (path, folder))
    assert ours == theirs


def test_the_metadata_has_no_token_without_a_row(reasoner):
    tokenizer = Tokenizer.from_folder(reasoner.folder)
    tokenizer.config["pad_token"] = "</tool_call>"
    metadata = vocab.to_gguf_metadata(tokenizer, {2, 32003}, 32002)
    assert metadata["tokenizer.ggml.tokens"][32000:] == ["<think>", "</think>"]
    assert {value for key, value in metadata.items() if key.endswith("_token_id")} <= {0, 1, 2}
    with pytest.raises(MoekitError, match="more tokens than the model"):
        vocab.to_gguf_metadata(tokenizer, {2}, 31000)


def test_export_warns_of_every_other_loss(small, tmp_path, capsys):
    folder, path = small(vocab_size=300).copy(tmp_path), tmp_path / "model.gguf"
    train_tokenizer([[TEXT]], 300, folder)
    edit_json(folder / "tokenizer.json", normalizer={"type": "Lowercase"})
    edit_json(folder / "generation_config.json", eos_token_id=[70, 71, 72], num_beams=4, top_k=3)
    moekit.convert(folder, path, weights="q8")
    warnings = capsys.readouterr().err
    for warning in (
        "will not stop at",
        "defaults: num_beams.",
        "differently",
        "2 tensors stay in f32",
    ):
        assert warning in warnings
    ours, theirs = moekit.load(path, "f32"), moekit.load(folder, "f32")
    assert ours.eos_ids == theirs.eos_ids > {70, 71, 72}
    assert ours.tokenizer.encode(TEXT) == theirs.tokenizer.encode(TEXT)


def test_a_tokenizer_without_merges_is_refused(small, tmp_path):
    folder = small(vocab_size=300).copy(tmp_path)
    train_tokenizer([["a"]], 300, folder)
    with pytest.raises(MoekitError, match="cannot describe this model's tokenizer"):
        moekit.convert(folder, tmp_path / "model.gguf")


def test_experts_per_token_is_not_ignored(small, tmp_path):
    with pytest.raises(MoekitError, match="for --upcycle"):
        moekit.convert(small().folder, tmp_path / "model.gguf", experts_per_token=4)


def add_integers(writer):
    writer.add_tensor("extra.weight", np.zeros((2, 32), np.int8))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda w: w.add_block_count(3), "lacks the tensor blk.2.attn_norm.weight"),
        (lambda w: w.add_expert_count(4), r"is \[8, 96\], but the config implies \[4, 96\]"),
        (lambda w: w.add_string("general.architecture", "mamba"), "'mamba' model"),
        (lambda w: w.add_rope_scaling_type(gguf.RopeScalingType.YARN), "rope.scaling.type"),
        (lambda w: w.add_expert_weights_scale(2.5), "expert_weights_scale"),
        (
            lambda w: (w.add_tokenizer_model("gpt2"), w.add_token_list(["a"])),
            "with the pre-tokenizer None",
        ),
        (lambda w: w.add_block_count(2**24), "more layers than it has"),
        (add_integers, "blocks of type I8"),
    ],
)
def test_inconsistent_files_are_refused(small, tmp_path, change, named):
    gguf_files.write(small(), tmp_path / "model.gguf", change=change)
    with pytest.raises(MoekitError, match=named):
        moekit.load(tmp_path / "model.gguf")


def test_files_cut_off_anywhere_are_refused(small, tmp_path):
    gguf_files.write(small(), path := tmp_path / "model.gguf")
    data = path.read_bytes()
    unknown = data.index(b"output_norm.weight") + len(b"output_norm.weight") + 12
    path.write_bytes(data[:unknown] + b"\xde" + data[unknown + 1 :])
    assert "type number 222" in refuse("generate", "a", "-m", path)
    for length in (0, 3, 6, 20, *range(30, 3000, 97), len(data) // 2, len(data) - 40):
        path.write_bytes(data[:length])
        with pytest.raises(MoekitError, match=r"cut off|not a GGUF file"):
            resolve_source(path)


@pytest.mark.parametrize("out", ["model.gguf", "folder"])
def test_a_full_disk_leaves_nothing(small, tmp_path, monkeypatch, out):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(MoekitError, match="No space left"):
        moekit.convert(small().folder, tmp_path / out, weights="q8")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(9, 0, 9))
    with pytest.raises(MoekitError, match="its disk has 0 kB free"):
        moekit.convert(small().folder, tmp_path / out)
    assert not [*tmp_path.iterdir()]


def test_queries_keys_and_values_may_be_fused(small, tmp_path):
    def fuse(writer):
        tensors = writer.tensors[0]
        for layer in range(2):
            parts = [tensors.pop(f"blk.{layer}.attn_{part}.weight").tensor for part in "qkv"]
            writer.add_tensor(f"blk.{layer}.attn_qkv.weight", np.concatenate(parts))

    gguf_files.write(small(), tmp_path / "model.gguf", change=fuse)
    assert relative_error(logits(tmp_path / "model.gguf"), small().logits(INPUT_IDS)) < 1e-5


def test_eos_ids_are_those_of_llama_cpp():
    metadata = {"tokenizer.ggml.eos_token_id": 2, "tokenizer.ggml.tokens": ["a", "<|im_end|>", "b"]}
    assert vocab.get_eos_ids(metadata) == [2, 1]


def test_export_keeps_to_what_llama_cpp_runs(small, tmp_path):
    tied = small("qwen2_moe", tie_word_embeddings=True)
    moekit.convert(tied.folder, tmp_path / "tied.gguf")
    assert "output.weight" in resolve_source(tmp_path / "tied.gguf").read_tensor_infos()
    assert relative_error(logits(tmp_path / "tied.gguf"), tied.logits(INPUT_IDS)) < 1e-5
    with pytest.raises(MoekitError, match="no olmoe model with grouped heads"):
        moekit.convert(small("olmoe", clip_qkv=None).folder, tmp_path / "grouped.gguf")
