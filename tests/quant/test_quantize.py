"""Tests quantised checkpoints, and compares GPTQ with round-to-nearest."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from checkpoints import edit_json, random_token_ids
from commands import succeed
from dequantised import reference_of
from packing import unpack
from safetensors.numpy import load_file

import moekit
from moekit import MoekitError
from moekit.quant.gptq import gptq_quantize
from moekit.quant.rtn import quantize

INPUT_IDS = random_token_ids(70)
TEXT = Path(__file__).parents[2] / "LICENSE"


@pytest.mark.parametrize(
    ("family", "weights"), [("mixtral", "q4"), ("granitemoe", "q4"), ("qwen2_moe", "q8")]
)
def test_a_saved_quantized_checkpoint_equals_quantizing_on_load(small, tmp_path, family, weights):
    folder = small(family).folder
    moekit.convert(folder, tmp_path / "saved", weights=weights)
    assert moekit.convert(tmp_path / "saved", tmp_path / "again")["weights"] == weights
    llm = moekit.load(tmp_path / "again")
    assert llm.model_info["weights"] == weights
    assert torch.equal(llm.logits(INPUT_IDS), moekit.load(folder, weights).logits(INPUT_IDS))
    moekit.convert(tmp_path / "saved", tmp_path / "floats", weights="f32")
    floats = moekit.load_model(tmp_path / "floats").layers[1].ffn.experts.down
    assert np.array_equal(floats.detach(), unpack(llm.model.layers[1].ffn.experts.down))


def test_format_1_is_ggufs_blocks_under_the_usual_names(small, tmp_path):
    import gguf

    moekit.convert(small().folder, out := tmp_path / "saved", weights="q4")
    quantization_config = {"quant_method": "moekit", "format_version": 1, "weights": "q4"}
    assert (
        json.loads((out / "config.json").read_text())["quantization_config"] == quantization_config
    )
    tensors = load_file(out / "model.safetensors")
    blocks = tensors["model.layers.0.block_sparse_moe.experts.3.w2.weight"]
    assert blocks.shape == (96, 3, 18)
    values = gguf.dequantize(blocks.reshape(96, -1), gguf.GGMLQuantizationType.Q4_0)[:, :80]
    assert np.array_equal(values, unpack(moekit.load(out).model.layers[0].ffn.experts.down)[3])
    edit_json(out / "config.json", quantization_config=quantization_config | {"format_version": 2})
    with pytest.raises(MoekitError, match="format 2"):
        moekit.load(out)


@pytest.mark.parametrize("in_features", [64, 75])
def test_gptq_beats_round_to_nearest_on_held_out_inputs(in_features):
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(130, in_features, generator=generator)
    mixing = torch.randn(in_features, in_features, generator=generator)
    mixing *= 0.92 ** torch.arange(in_features)[:, None]
    calibration, held_out = torch.randn(2, 2000, in_features, generator=generator) @ mixing

    def error(blocks):
        dequantized = torch.from_numpy(blocks.dequantize()[:, :in_features])
        return (held_out @ (dequantized - weight).T).square().mean()

    hessian = calibration.T @ calibration + 10 * torch.eye(in_features)
    assert error(gptq_quantize(weight, hessian)) < 0.3 * error(quantize(weight.numpy(), "q4"))


def test_calibration_is_closer_and_the_result_tunes(talker, tmp_path):
    out = tmp_path / "calibrated"
    options = "--weights", "q4", "--calibrate", TEXT, "--out", out
    assert "16 of 16 experts" in succeed("convert", "-m", talker.folder, *options).stdout
    llm = moekit.load(out)
    ids = llm.tokenizer.encode_prompt(TEXT.read_text())[:500]
    exact = talker.logits(ids)
    errors = [
        (each.logits(ids) - exact).abs().median()
        for each in (llm, moekit.load(talker.folder, "q4"))
    ]
    assert errors[0] < 0.9 * errors[1]
    pairs = [{"prompt": "Hi", "completion": "Hello there"}] * 4
    plan = moekit.sft(pairs, model=out, dry_run=True)
    assert plan["computing"].startswith("q4 weights")
    tuned = moekit.sft(pairs, tmp_path / "tuned", model=out, steps=8, lr=1e-2, held_out=0)
    first = json.loads((tmp_path / "tuned" / "metrics.jsonl").read_text().splitlines()[0])
    prompt = llm.tokenizer.encode_prompt("<s><user>Hi</s><assistant>")
    ids = torch.tensor(llm.tokenizer.encode_prompt("<s><user>Hi</s><assistant>Hello there</s>"))
    logits = reference_of(llm, talker.folder)(ids[None, :-1])[0, len(prompt) - 1 :]
    expected = torch.nn.functional.cross_entropy(logits, ids[len(prompt) :]).item()
    assert first["loss"] == pytest.approx(expected, abs=0.02)
    assert tuned["loss"] < expected / 2


def test_an_expert_that_no_token_reaches_falls_back_to_round_to_nearest(talker, tmp_path):
    result = moekit.convert(talker.folder, tmp_path / "out", calibrate=["a"])
    ours, rtn = moekit.load(tmp_path / "out").model, moekit.load(talker.folder, "q4").model
    same = [
        np.array_equal(a, b)
        for layers in zip(ours.layers, rtn.layers, strict=True)
        for a, b in zip(*(layer.ffn.experts.gate_up.data for layer in layers), strict=True)
    ]
    assert 8 <= result["unreached_experts"] == sum(same) < 16
