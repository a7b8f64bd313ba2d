"""Checks that LoRA adapters from current and older PEFT releases give PEFT's logits."""

import dataclasses
import math
import shutil

import gguf_files
import peft
import pytest
import tokenizers
import torch
import transformers
from checkpoints import edit_json, relative_error
from runs import PREFERENCE_PAIRS, read_metrics
from safetensors.torch import load_file, save_file

import moekit
from moekit.checkpoint.peft_files import LORA_VARIANT_PATTERN, PLAIN_LORA_FIELDS
from moekit.cli.model_info import describe_model
from moekit.utils import disk_cache

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

VOCAB_SIZE, RESIZED_VOCAB_SIZE = 260, 264
EMBEDDING, HEAD = "embed_tokens", "lm_head"
INPUT_IDS = [1, 5, 3, 7, 259, 20, 31, 5, 64, 2]
WEIGHTS_FILE, CONFIG_FILE = "adapter_model.safetensors", "adapter_config.json"


@pytest.fixture(scope="module")
def base(small, tmp_path_factory):
    """`base(family)` is a model with a byte-level tokenizer and, like Granite, a square gate_up."""
    tokenizer_folder = tmp_path_factory.mktemp("tokenizer_folder")
    moekit.train(
        PREFERENCE_PAIRS, tokenizer_folder, steps=1, width=8, layers=1, vocab_size=258, context=8
    )

    def make(family="mixtral"):
        model = small(family, vocab_size=VOCAB_SIZE, intermediate_size=48)
        for file in tokenizer_folder.glob("tokenizer*"):
            shutil.copy(file, model.folder)
        return model

    return make


def pretrained(model, vocab_size=None):
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model.folder)
    loaded.resize_token_embeddings(vocab_size, mean_resizing=False)
    return loaded


@torch.no_grad()
def their_logits(model, ids=INPUT_IDS):
    return model(torch.tensor([ids])).logits[0]


def our_logits(folder, ids=INPUT_IDS):
    return moekit.load_model(folder)(torch.tensor(ids))


def tuned_by_peft(model, folder, vocab_size=None, save_options=None, **config):
    """Save an adapter in which every parameter that PEFT would train has been perturbed."""
    torch.manual_seed(0)
    config = peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj"]} | config)
    tuned = peft.get_peft_model(pretrained(model, vocab_size), config).eval()
    for parameter in tuned.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) / 20
    tuned.save_pretrained(folder, **save_options or {})
    return tuned


def load_error(folder):
    with pytest.raises(moekit.MoekitError) as caught:
        moekit.load_model(folder)
    assert describe_model(folder)["faults"] == [str(caught.value)]
    return str(caught.value)


@pytest.mark.parametrize("vocab_size", [None, RESIZED_VOCAB_SIZE, 250])
@pytest.mark.parametrize("family", ["mixtral", "granitemoe"], ids=["untied", "tied"])
@pytest.mark.parametrize(
    "config",
    [
        {},
        {"modules_to_save": [EMBEDDING]},
        {"modules_to_save": [HEAD]},
        {"modules_to_save": [EMBEDDING], "ensure_weight_tying": True},
        {"target_modules": [EMBEDDING, HEAD], "alpha_pattern": {HEAD: 3}},
        {"target_modules": [EMBEDDING], "modules_to_save": [HEAD]},
        {"trainable_token_indices": [7, 3]},
        {"trainable_token_indices": {EMBEDDING: [7, 3], HEAD: [5]}},
    ],
    ids=str,
)
def test_changes_to_the_embedding_and_the_lm_head(
    base, tmp_path, monkeypatch, family, vocab_size, config
):
    monkeypatch.setattr("moekit.checkpoint.reader.MAX_SLICE_ELEMENTS", 96 * 64)
    ids = [token % (vocab_size or VOCAB_SIZE) for token in [*INPUT_IDS, -1]]
    expected = their_logits(tuned_by_peft(base(family), tmp_path, vocab_size, **config), ids)
    assert relative_error(our_logits(tmp_path, ids), expected) < 1e-5


ADAPTER_CONFIGS = [
    ("granitemoe", {"target_modules": [EMBEDDING]}),
    ("granitemoe", {"target_modules": [HEAD], "ensure_weight_tying": True}),
    ("granitemoe", {"modules_to_save": ["router", "norm"], "trainable_token_indices": [5]}),
    ("qwen3_moe", {"modules_to_save": ["gate", "q_norm", "input_layernorm"]}),
    ("qwen2_moe", {"bias": "all", "modules_to_save": ["shared_expert_gate"]}),
    ("llama", {"bias": "lora_only", "layers_to_transform": [1]}),
    ("mixtral", {"target_parameters": ["gate.weight"], "alpha_pattern": {"gate.weight": 30}}),
    ("olmoe", {"target_parameters": ["1.mlp.experts.down_proj"], "rank_pattern": {"down_proj": 3}}),
]


@pytest.mark.parametrize(("family", "config"), ADAPTER_CONFIGS, ids=str)
def test_an_adapter_loads_is_tuned_further_and_loads_in_peft(base, tmp_path, family, config):
    expected = their_logits(tuned_by_peft(base(family), tmp_path / "theirs", **config))
    assert relative_error(our_logits(tmp_path / "theirs"), expected) < 1e-5
    moekit.sft(PREFERENCE_PAIRS[:4], out := tmp_path / "ours", model=tmp_path / "theirs", lr=1e-9)
    assert relative_error(our_logits(out), expected) < 1e-4
    back_in_peft = peft.PeftModel.from_pretrained(pretrained(base(family)), out)
    assert relative_error(their_logits(back_in_peft), expected) < 1e-4


@pytest.fixture(scope="module")
def chatml(base, tmp_path_factory):
    """An adapter that adds ChatML's tokens to a tied model, with PEFT's logits for some ids."""
    folder = tmp_path_factory.mktemp("chatml")
    model = base("granitemoe")
    config = {"modules_to_save": ["router", HEAD], "target_modules": ["v_proj", EMBEDDING]}
    tuned = tuned_by_peft(model, folder, RESIZED_VOCAB_SIZE, **config)
    tokenizer = tokenizers.Tokenizer.from_file(str(model.folder / "tokenizer.json"))
    spare = [f"<spare{i}>" for i in range(tokenizer.get_vocab_size(), RESIZED_VOCAB_SIZE - 2)]
    tokenizer.add_special_tokens([*spare, "<|im_start|>", "<|im_end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    shutil.copy(model.folder / "tokenizer_config.json", folder)
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
        "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
    )
    ids = [*INPUT_IDS, RESIZED_VOCAB_SIZE - 2, RESIZED_VOCAB_SIZE - 1]
    return folder, ids, their_logits(tuned, ids)


@pytest.mark.parametrize("weights", ["f32", "bf16", "q8", "q4"])
def test_added_tokens_in_every_format(chatml, tmp_path, weights):
    folder, ids, expected = chatml
    llm = moekit.load(folder, weights)
    tolerance = {"f32": 1e-5, "bf16": 0.02, "q8": 0.02, "q4": 0.06}[weights]
    assert relative_error(llm.logits(ids), expected) < tolerance
    done = llm.chat([{"role": "user", "content": "Hi"}], logit_bias={RESIZED_VOCAB_SIZE - 1: 100})
    assert (done.text, done.finish_reason) == ("", "stop")


@pytest.mark.parametrize("saved", [[EMBEDDING, "router", "norm", "v_proj"], ["experts"]], ids=str)
def test_saved_weights_are_packed_and_offloaded_as_if_merged(base, tmp_path, saved):
    """LoRA's B is zero here, so the kernels multiply the very same blocks."""
    tuned = tuned_by_peft(base("granitemoe"), tmp_path, RESIZED_VOCAB_SIZE, modules_to_save=saved)
    for name, parameter in tuned.named_parameters():
        parameter.data *= "lora_B" not in name
    tuned.save_pretrained(tmp_path)
    moekit.convert(tmp_path, merged := tmp_path / "merged")
    expected = moekit.load(merged, "q4").logits(INPUT_IDS)
    assert torch.equal(moekit.load(tmp_path, "q4").logits(INPUT_IDS), expected)
    budget = describe_model(tmp_path, "q4")["weight_bytes"]["q4"]
    offloaded = moekit.load(tmp_path, "q4", memory=budget, context=16)
    assert torch.equal(offloaded.logits(INPUT_IDS), expected)
    assert offloaded.paging["misses"] > 0


def test_added_tokens_on_a_gguf_base(chatml, base, tmp_path):
    folder, ids, expected = chatml
    gguf_files.write(base("granitemoe"), path := tmp_path / "base.gguf")
    assert relative_error(moekit.load(path, "f32", adapter=folder).logits(ids), expected) < 1e-5
    assert describe_model(path, adapter=folder)["vocab_size"] == RESIZED_VOCAB_SIZE


def test_a_saved_head_replaces_one_in_four_bits(base, tmp_path):
    tuned_by_peft(base(), tmp_path / "adapter", modules_to_save=[HEAD])
    gguf_files.write(base(), path := tmp_path / "base.gguf", {"output.weight": "Q4_0"})
    exact, packed = (moekit.load(path, w, adapter=tmp_path / "adapter") for w in ("f32", "q8"))
    assert (moekit.load(path).model.head.bits, packed.model.head.bits) == (4, 8)
    assert (packed.logits(INPUT_IDS) - exact.logits(INPUT_IDS)).abs().median() < 0.03


def test_added_tokens_are_merged_and_tuned_further(chatml, base, tmp_path):
    folder, ids, expected = chatml
    assert moekit.convert(folder, tmp_path / "merged")["conversion_kl"] < 1e-9
    moekit.convert(folder, tmp_path / "merged.gguf")
    moekit.sft(PREFERENCE_PAIRS[:4], tmp_path / "full", model=folder, full=True, lr=1e-9)
    moekit.dpo(PREFERENCE_PAIRS[:4], tmp_path / "dpo", model=folder, lr=1e-9)
    assert read_metrics(tmp_path / "dpo")[0]["loss"] == pytest.approx(math.log(2), 1e-6)
    for name in ("merged", "merged.gguf", "full", "dpo"):
        llm = moekit.load(tmp_path / name, "f32")
        assert relative_error(llm.logits(ids), expected) < 1e-4
        assert RESIZED_VOCAB_SIZE - 1 in llm.eos_ids
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert relative_error(their_logits(merged, ids), expected) < 1e-4
    assert RESIZED_VOCAB_SIZE - 1 in merged.generation_config.eos_token_id


def test_a_completion_is_learned_up_to_an_eos_token_that_no_config_declares(chatml):
    turns = [{"role": role, "content": role[0]} for role in ["user", "assistant"] * 2]
    (sequence,) = moekit.sft([{"messages": turns}], None, model=chatml[0], dry_run=True)["example"]
    assert [run["text"] for run in sequence if run["learned"]] == ["a<|im_end|>"] * 2


def test_a_changed_adapter_is_packed_again_and_its_base_is_not(base, tmp_path, monkeypatch):
    tuned_by_peft(base(), tmp_path, target_modules=[HEAD])
    moekit.load(base().folder)  # This takes the compiled kernels from the shared cache.
    monkeypatch.setenv("MOEKIT_CACHE", str(tmp_path / "cache"))  # Other workers write to that one.
    moekit.load(base().folder)
    before = {*disk_cache.list_entries()}
    first = moekit.load(tmp_path).logits(INPUT_IDS)
    edit_json(tmp_path / CONFIG_FILE, lora_alpha=80)
    assert relative_error(moekit.load(tmp_path).logits(INPUT_IDS), first) > 0.1
    (added,) = {*disk_cache.list_entries()} - before
    assert before < {*disk_cache.list_entries()}
    assert added.stat().st_size < 1.5 * VOCAB_SIZE * 96  # This is the LM head alone, in 8 bits.


def test_whole_experts_load_and_are_refused_by_lora(base, tmp_path):
    tuned = tuned_by_peft(base(), tmp_path, modules_to_save=["experts", "k_proj"])
    assert relative_error(our_logits(tmp_path), their_logits(tuned)) < 1e-5
    report = moekit.convert(tmp_path, tmp_path / "merged")
    assert report["adapter_kl"] > 0.01
    with pytest.raises(moekit.MoekitError, match=r"modules_to_save replaces .* Add --full"):
        moekit.sft(PREFERENCE_PAIRS[:4], tmp_path / "out", model=tmp_path)


def test_new_tokens_saved_as_their_rows_alone(base, tmp_path):
    """An untied head's new rows are in no file, so PEFT would make them up."""
    options = {
        "trainable_token_indices": [261, 260],
        "save_options": {"save_embedding_layers": False},
    }
    tuned = tuned_by_peft(base("granitemoe"), tmp_path, 262, **options)
    assert relative_error(our_logits(tmp_path, [260, 261]), their_logits(tuned, [260, 261])) < 1e-5
    tuned_by_peft(base(), tmp_path, 262, **options)
    assert "has not saved their rows of lm_head" in load_error(tmp_path)


def test_a_pickled_adapter(base, tmp_path):
    save_options = {"safe_serialization": False}
    tuned = tuned_by_peft(base("granitemoe"), tmp_path, RESIZED_VOCAB_SIZE, save_options)
    assert relative_error(our_logits(tmp_path), their_logits(tuned)) < 1e-5
    torch.save({"weights": shutil.Error()}, tmp_path / "adapter_model.bin")
    assert "holds more than tensors" in load_error(tmp_path)


def write_old_adapter(model, folder, lora_weights, **config):
    tensors = {
        f"base_model.model.model.layers.1.{module}.lora_{which}.weight": matrix
        for module, pair in lora_weights.items()
        for which, matrix in zip("AB", pair, strict=True)
    }
    save_file(tensors, folder / WEIGHTS_FILE)
    (folder / CONFIG_FILE).write_text('{"peft_type": "LORA", "r": 2, "lora_alpha": 6}')
    edit_json(folder / CONFIG_FILE, base_model_name_or_path=str(model.folder), **config)


@pytest.mark.parametrize("version", [None, "0.18.1", "0.18.2.dev0@abc", "0.19.0"])
@pytest.mark.parametrize(
    "modules", [("experts.base_layer", "experts"), ("input_linear", "output_linear"), ("experts",)]
)
def test_transposed_expert_stacks_from_older_peft_releases(base, tmp_path, version, modules):
    """Those releases add `einsum("ore,eri->eio", B, A)` to a stack of `[e, i, o]`."""
    model = pretrained(base("granitemoe"))
    stacks = model.model.layers[1].block_sparse_moe.experts.parameters()
    lora_weights = {}
    for module, stack in zip(modules, stacks, strict=False):
        experts, first, second = stack.shape
        a, b = torch.randn(experts, 2, first) / 9, torch.randn(second, 2, experts) / 9
        stack.data += 3 * torch.einsum("ore,eri->eio", b, a)
        lora_weights[f"block_sparse_moe.{module}"] = a.flatten(0, 1), b.flatten(1)
    write_old_adapter(base("granitemoe"), tmp_path, lora_weights, peft_version=version)
    assert relative_error(our_logits(tmp_path), their_logits(model)) < 1e-5


def test_a_square_stack_of_an_unknown_release_is_refused(base, tmp_path):
    tuned = tuned_by_peft(base(), tmp_path, target_parameters=["experts.gate_up_proj"])
    assert relative_error(our_logits(tmp_path), their_logits(tuned)) < 1e-5
    for version in (None, "0.18.1", "0.19.0", "0.19.1.dev0", "main"):
        edit_json(tmp_path / CONFIG_FILE, peft_version=version)
        assert "Set its peft_version" in load_error(tmp_path)


def test_an_old_adapter_that_a_later_peft_has_saved_again(base, tmp_path):
    """PEFT stacks the experts' LoRA weights in its own layout, and keeps the old `peft_version`."""
    sizes = {"w1": (96, 48), "w3": (96, 48), "w2": (48, 96)}
    lora_weights = {
        f"block_sparse_moe.experts.{expert}.{name}": (torch.randn(2, i) / 9, torch.randn(o, 2) / 9)
        for expert in range(8)
        for name, (i, o) in sizes.items()
    }
    write_old_adapter(
        base(), tmp_path, lora_weights, target_modules=[*sizes], peft_version="0.18.0"
    )
    tuned = peft.PeftModel.from_pretrained(pretrained(base()), tmp_path)
    tuned.save_pretrained(again := tmp_path / "again")
    assert peft.LoraConfig.from_pretrained(again).peft_version == "0.18.0"
    assert relative_error(their_logits(tuned), base().logits(INPUT_IDS)) > 0.01
    assert relative_error(our_logits(again), their_logits(tuned)) < 1e-5


UNSLOTH = {"auto_mapping": {"unsloth_fixed": True}}
STACK = ["experts.down_proj"]
RANK_MAJOR = {"lora_B_layout": "rank_major"}


@pytest.mark.parametrize(
    ("parameters", "fields", "loads"),
    [
        (None, UNSLOTH, True),
        (STACK, UNSLOTH | RANK_MAJOR, True),
        (STACK, {"auto_mapping": {"unsloth_fused_expert_lora": RANK_MAJOR}}, True),
        (STACK, UNSLOTH, False),
        (STACK, {"lora_B_layout": "grouped_by_expert"}, False),
    ],
)
def test_unsloths_stacks_load_only_in_the_order_of_peft(base, tmp_path, parameters, fields, loads):
    tuned = tuned_by_peft(base(), tmp_path, target_parameters=parameters)
    edit_json(tmp_path / CONFIG_FILE, **fields)
    if loads:
        assert relative_error(our_logits(tmp_path), their_logits(tuned)) < 1e-5
    else:
        assert "lora_B_layout" in load_error(tmp_path)


def test_lora_on_only_some_experts(base, tmp_path):
    model = pretrained(base())
    experts = model.model.layers[1].mlp.experts
    lora_weights = {}
    for name, matrix, rank, scale in [
        ("3.w3", experts.gate_up_proj.data[3, 48:], 2, 3),
        ("5.w1", experts.gate_up_proj.data[5, :48], 4, 1.5),
        ("5.w2", experts.down_proj.data[5], 2, 0.5),
    ]:
        a, b = torch.randn(rank, matrix.shape[1]) / 5, torch.randn(len(matrix), rank) / 5
        matrix += scale * b @ a
        lora_weights[f"block_sparse_moe.experts.{name}"] = a, b
    patterns = {"rank_pattern": {"5.w1": 4}, "alpha_pattern": {"w2": 1}}
    write_old_adapter(base(), tmp_path, lora_weights, target_modules=r".*\.[35]\.w\d", **patterns)
    assert relative_error(their_logits(model), base().logits(INPUT_IDS)) > 0.01
    assert relative_error(our_logits(tmp_path), their_logits(model)) < 1e-5


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"r": 4}, "LoRA weights of rank 2"),
        ({"target_modules": ["v_proj"]}, "q_proj.lora_A"),
        ({"exclude_modules": ".*1.self_attn.*"}, "layers.1.self_attn.q_proj"),
        ({"layers_to_transform": 0}, "layers.1.self_attn.q_proj"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern"),
        ({"trainable_token_indices": [1]}, "trainable_tokens_delta"),
        ({"trainable_token_indices": [-1]}, "trainable_token_indices"),
        ({"peft_type": "LOHA"}, "peft_type"),
        ({"use_something_new": True}, "use_something_new"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
    ],
)
def test_a_config_that_does_not_match_the_tensors_or_is_unsupported_is_refused(
    base, tmp_path, changes, message
):
    tuned_by_peft(base(), tmp_path)
    edit_json(tmp_path / CONFIG_FILE, **changes)
    assert message in load_error(tmp_path)


def test_an_unexpected_tensor_is_refused(base, tmp_path):
    tuned_by_peft(base(), tmp_path)
    tensors = load_file(tmp_path / WEIGHTS_FILE, backend="pread")
    save_file(
        tensors | {"base_model.model.score.weight": torch.ones(2, 96)}, tmp_path / WEIGHTS_FILE
    )
    assert "score.weight" in load_error(tmp_path)


def test_a_quantized_base_points_to_the_remedy(base, tmp_path):
    tuned_by_peft(base(), tmp_path)
    quantized = base().copy(tmp_path)
    edit_json(quantized / "config.json", quantization_config={"quant_method": "bitsandbytes"})
    edit_json(tmp_path / CONFIG_FILE, base_model_name_or_path=str(quantized))
    with pytest.raises(moekit.MoekitError, match=r"bitsandbytes.* -m BASE --adapter"):
        moekit.load(tmp_path)


def test_every_field_of_peft_is_accounted_for():
    """A field that a new release adds fails this until it is read, refused or known as harmless."""
    read = {"peft_type", "peft_version", "base_model_name_or_path", "revision", "r", "lora_alpha"}
    read |= {"rank_pattern", "alpha_pattern", "init_lora_weights", "ensure_weight_tying"}
    read |= {"target_modules", "target_parameters", "exclude_modules", "layers_to_transform"}
    read |= {"modules_to_save", "trainable_token_indices", *PLAIN_LORA_FIELDS}
    shown_by_the_tensors = {"bias", "task_type", "layers_pattern", "fan_in_fan_out"}
    harmless = {"auto_mapping", "inference_mode", "lora_dropout", "megatron_core"}
    others = {field.name for field in dataclasses.fields(peft.LoraConfig)}
    others -= read | shown_by_the_tensors | harmless | {"qalora_group_size"}
    assert [name for name in others if not LORA_VARIANT_PATTERN.fullmatch(name)] == []
