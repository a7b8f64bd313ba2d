"""The default model, which is trained."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from checkpoints import Small, error_of
from safetensors.torch import load_file, save_file

import moekit
from moekit.describe import describe
from moekit.text.tokenizer import Tokenizer


@pytest.fixture(scope="module")
def ids(granite):
    return Tokenizer.from_folder(granite).encode(
        (Path(__file__).parents[1] / "LICENSE").read_text()
    )[:768]


def oracle_logits(folder, ids, change=lambda name, weight: None):
    with torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        for name, weight in model.named_parameters():
            change(name, weight)
        return model(torch.tensor([ids])).logits[0]


@pytest.fixture(scope="module")
def expected(granite, ids):
    return oracle_logits(granite, ids)


def test_f32_as_published(granite, ids, expected):
    assert error_of(moekit.load(granite, "f32").logits(ids), expected) < 1e-4


def test_f32_folded_into_mixtral(granite, ids, expected, tmp_path):
    tensors = {}
    for name, weight in load_file(granite / "model.safetensors").items():
        moe = name.partition("moe.")[0] + "moe."
        if "embed_tokens" in name:
            tensors |= {name: weight.float() * 12, "lm_head.weight": weight.float() / 6}
        elif "input_linear" in name:
            for e, both in enumerate(weight):
                tensors[f"{moe}experts.{e}.w1.weight"], tensors[f"{moe}experts.{e}.w3.weight"] = (
                    both.chunk(2)
                )
        elif "output_linear" in name:
            tensors |= {
                f"{moe}experts.{e}.w2.weight": w.float() * 0.22 for e, w in enumerate(weight)
            }
        else:
            scale = 1 / 8 if "q_proj" in name else 0.22 if "o_proj" in name else 1
            tensors[name.replace("router.layer", "gate")] = weight.float() * scale
    save_file(tensors, tmp_path / "model.safetensors")
    del tensors
    config = json.loads((granite / "config.json").read_text())
    config = {
        key: value
        for key, value in config.items()
        if "multiplier" not in key and key != "logits_scaling"
    }
    config |= {
        "model_type": "mixtral",
        "architectures": ["MixtralForCausalLM"],
        "tie_word_embeddings": False,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    logits, folded = moekit.load(tmp_path, "f32").logits(ids), oracle_logits(tmp_path, ids)
    (tmp_path / "model.safetensors").unlink()
    assert error_of(logits, folded) < 1e-4
    assert error_of(logits, expected) < 1e-4


@pytest.mark.parametrize("weights", ["q8", "q4"])
def test_peak_memory_of_a_first_load(granite, weights, tmp_path):
    """The runtime is what the same program takes for a model of no size."""

    def peak(folder):
        program = f"""
import moekit, pathlib
moekit.load({str(folder)!r}, {weights!r}).generate(list(range(200)), max_tokens=8)
print(pathlib.Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
"""
        return 1024 * int(subprocess.check_output([sys.executable, "-c", program]))

    if sys.platform != "linux":
        pytest.skip("reads /proc")
    runtime = peak(Small(tmp_path, "mixtral").folder)
    assert peak(granite) - runtime < 1.2 * describe(granite)["weight_bytes"][weights]


@pytest.mark.parametrize(("weights", "bits", "allowance"), [("q8", 8, 2.0), ("q4", 4, 1.1)])
def test_divergence_from_f32(granite, ids, expected, weights, bits, allowance):
    """Texts differ in how much rounding shows, so GGUF's rounding of the oracle sets the scale.

    That leaves the activations exact. In eight bits they cost about as much as the weights.
    """

    def divergence(logits):
        p, q = expected.log_softmax(-1), logits.log_softmax(-1)
        return (p.exp() * (p - q)).sum(-1).mean()

    def round_as_gguf(name, weight):
        if weight.ndim > 1 and "router" not in name:
            level = -8 if bits == 4 and weight.ndim == 3 else 127
            blocks = weight.view(-1, 32)
            scales = (blocks.gather(1, blocks.abs().argmax(1, keepdim=True)) / level).half()
            blocks.div_(scales).nan_to_num_().round_().clamp_(max=7 if level < 0 else 127).mul_(
                scales
            )

    yardstick = divergence(oracle_logits(granite, ids, round_as_gguf))
    print(yardstick, divergence(moekit.load(granite, weights).logits(ids)))
    assert divergence(moekit.load(granite, weights).logits(ids)) < allowance * yardstick


def test_q4_is_no_larger_than_q4_k_m(granite):
    assert describe(granite)["weight_bytes"]["q4"] <= 821_847_456


def test_a_chat_ends_its_answers_and_never_recomputes_its_history(granite):
    llm = moekit.load(granite)
    messages = [{"role": "user", "content": "What is the capital of France? One sentence."}]
    first = llm.chat(messages, temperature=0)
    assert ("Paris" in first.text, first.finish_reason, first.token_ids[-1]) == (True, "stop", 0)
    messages += [
        {"role": "assistant", "content": first.text},
        {"role": "user", "content": "And of Italy?"},
    ]
    second = llm.chat(messages, temperature=0)
    assert "Rome" in second.text
    assert second.cached_tokens == first.prompt_tokens + len(first.token_ids) - 1
