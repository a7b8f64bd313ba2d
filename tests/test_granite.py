"""Checks accuracy, memory and chat on Granite, the default model, with its trained weights."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from checkpoints import WEATHER, SmallModel, relative_error
from safetensors.torch import load_file, save_file

import moekit
from moekit.cli.model_info import describe_model
from moekit.text.tokenizer import Tokenizer


@pytest.fixture(scope="module")
def ids(granite):
    text = (Path(__file__).parents[1] / "LICENSE").read_text()
    return Tokenizer.from_folder(granite).encode(text)[:768]


def oracle_logits(folder, ids):
    with torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        model.set_experts_implementation("eager")
        return model(torch.tensor([ids])).logits[0]


@pytest.fixture(scope="module")
def expected(granite, ids):
    return oracle_logits(granite, ids)


@pytest.mark.slow
def test_f32_as_published(granite, ids, expected):
    assert relative_error(moekit.load(granite, "f32").logits(ids), expected) < 1e-4


@pytest.mark.slow
def test_f32_folded_into_mixtral(granite, ids, expected, tmp_path):
    """With its multipliers folded into its weights, Granite is a trained Mixtral."""
    tensors = {}
    for name, weight in load_file(granite / "model.safetensors").items():
        moe = name.partition("moe.")[0] + "moe."
        if "embed_tokens" in name:
            tensors |= {name: weight.float() * 12, "lm_head.weight": weight.float() / 6}
        elif "input_linear" in name:
            for expert, gate_up in enumerate(weight):
                gate_proj, up_proj = gate_up.chunk(2)
                tensors[f"{moe}experts.{expert}.w1.weight"] = gate_proj
                tensors[f"{moe}experts.{expert}.w3.weight"] = up_proj
        elif "output_linear" in name:
            for expert, down_proj in enumerate(weight):
                tensors[f"{moe}experts.{expert}.w2.weight"] = down_proj.float() * 0.22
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
    logits = moekit.load(tmp_path, "f32").logits(ids)
    folded = oracle_logits(tmp_path, ids)
    (tmp_path / "model.safetensors").unlink()
    assert relative_error(logits, folded) < 1e-4
    assert relative_error(logits, expected) < 1e-4


@pytest.mark.parametrize("weights", ["q8", "q4"])
@pytest.mark.slow
def test_peak_memory_of_a_first_load(granite, weights, tmp_path):
    """The runtime's own memory is measured by running the same program on a tiny model."""

    def peak(folder):
        program = f"""
import moekit, pathlib
moekit.load({str(folder)!r}, {weights!r}).generate(list(range(200)), max_tokens=8)
print(pathlib.Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
"""
        return 1024 * int(subprocess.check_output([sys.executable, "-c", program]))

    if sys.platform != "linux":
        pytest.skip("reads /proc")
    runtime = peak(SmallModel(tmp_path, "mixtral").folder)
    assert peak(granite) - runtime < 1.2 * describe_model(granite)["weight_bytes"][weights]


class LlamaCppQuantization(torch.overrides.TorchFunctionMode):
    """Simulates llama.cpp's matmuls: all in Q8_0, or with experts in Q4_0. Routers stay exact."""

    def __init__(self, expert_bits):
        super().__init__()
        self.expert_bits = expert_bits

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function is torch.nn.functional.linear and len(arguments[1]) > 32:
            x, weight, *rest = arguments
            bits = 8 if isinstance(weight, torch.nn.Parameter) else self.expert_bits
            arguments = self.fake_quantize(x, 8), self.fake_quantize(weight, bits), *rest
        return function(*arguments, **options or {})

    @staticmethod
    def fake_quantize(values, bits):
        absmax_level, max_level = {4: (-8, 7), 8: (127, 127)}[bits]
        blocks = values.reshape(-1, 32)
        scales = blocks.gather(1, blocks.abs().argmax(1, keepdim=True)) / absmax_level
        levels = (blocks / scales).nan_to_num_().round_().clamp_(max=max_level)
        return levels.mul_(scales).view_as(values)


@pytest.mark.parametrize(("bits", "allowance"), [(8, 0.005 / 0.0035), (4, 0.06 / 0.053)])
@pytest.mark.slow
def test_kl_divergence_from_f32(granite, ids, expected, bits, allowance):
    """KL divergence varies with the text, so round-to-nearest (RTN) on the oracle sets the scale.

    The allowance is the ratio of moekit's limit on WikiText-2 to what RTN gives there.
    """

    def divergence(logits):
        p, q = expected.log_softmax(-1), logits.log_softmax(-1)
        return (p.exp() * (p - q)).sum(-1).mean()

    with LlamaCppQuantization(bits):
        rtn_divergence = divergence(oracle_logits(granite, ids))
    assert divergence(moekit.load(granite, f"q{bits}").logits(ids)) < allowance * rtn_divergence


def test_q4_is_no_larger_than_q4_k_m(granite):
    assert describe_model(granite)["weight_bytes"]["q4"] <= 821_847_456


@pytest.mark.parametrize("system_messages", [[], [{"role": "system", "content": "Be brief."}]])
def test_a_tool_is_called_and_its_result_used(granite, system_messages):
    llm = moekit.load(granite)
    options = {"tools": [WEATHER], "temperature": 0, "max_tokens": 40}
    messages = [*system_messages, {"role": "user", "content": "What's the weather in Paris?"}]
    first = llm.chat(messages, **options)
    (call,) = first.tool_calls
    assert (first.finish_reason, first.text, call.name) == ("tool_calls", "", "get_weather")
    assert json.loads(call.arguments)["city"] == "Paris"
    result = {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17}'}
    assert "17" in llm.chat([*messages, first.message, result], **options).text


def test_a_chat_stops_at_eos_and_reuses_its_history_from_the_prefix_cache(granite):
    llm = moekit.load(granite)
    messages = [{"role": "user", "content": "What is the capital of France? One sentence."}]
    first = llm.chat(messages, temperature=0)
    assert "Paris" in first.text
    assert (first.finish_reason, first.token_ids[-1]) == ("stop", 0)
    messages += [
        {"role": "assistant", "content": first.text},
        {"role": "user", "content": "And of Italy?"},
    ]
    second = llm.chat(messages, temperature=0)
    assert "Rome" in second.text
    assert second.cached_tokens == first.prompt_tokens + len(first.token_ids) - 1
