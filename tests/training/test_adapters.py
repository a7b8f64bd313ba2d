"""LoRA adapters and checkpoints, exchanged with transformers and PEFT in both directions."""

import json
import math
import shutil
from itertools import product

import peft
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
from runs import PREFERENCE_PAIRS, assert_tensors_close, get_gradients, read_metrics
from safetensors.torch import load_file, save_file

import moekit
from moekit.checkpoint import export
from moekit.checkpoint.model_config import read_config
from moekit.checkpoint.reader import Checkpoint
from moekit.checkpoint.resolve import resolve_source
from moekit.cli.model_info import describe_model
from moekit.utils.files import write_safetensors

IDS = random_token_ids(40)
TRANSFORMERS_FAMILIES = [family for family in FAMILIES if family != "deepseek"]
EXPERT_PARAMETERS = ["experts.gate_up_proj", "experts.down_proj"]


def logits(folder, weights="f32", **options):
    return moekit.load(folder, weights, **options).logits(IDS)


@torch.no_grad()
def transformers_logits(folder, adapter=None):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    model = peft.PeftModel.from_pretrained(model, adapter) if adapter else model
    return model(torch.tensor([IDS])).logits[0]


def save_peft_adapter(base, folder, **config):
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    tuned = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **config))
    tuned.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def tuned(small, tmp_path_factory):
    """`tuned(family)` is a base model, and an adapter that moekit has trained on it."""
    tokenizer_folder = tmp_path_factory.mktemp("byte_tokenizer")
    cache = {}
    moekit.train(
        PREFERENCE_PAIRS, tokenizer_folder, steps=1, width=8, layers=1, vocab_size=258, context=8
    )

    def make(family, **options):
        key = family, *options.items()
        if key not in cache:
            base = small(family, vocab_size=260)
            out = tmp_path_factory.mktemp("adapter")
            for file in tokenizer_folder.glob("tokenizer*"):
                shutil.copy(file, base.folder)
            moekit.sft(
                PREFERENCE_PAIRS[:8], out, model=base.folder, steps=2, lr=0.01, rank=3, **options
            )
            cache[key] = base, out
        return cache[key]

    return make


@pytest.mark.parametrize("family", FAMILIES)
def test_an_adapter_gives_the_same_logits_attached_merged_and_in_peft(tuned, tmp_path, family):
    base, adapter = tuned(family)
    ours = logits(adapter)
    report = moekit.convert(adapter, tmp_path)
    assert relative_error(ours, base.logits(IDS)) > 0.02
    assert relative_error(logits(tmp_path), ours) < 1e-4
    assert relative_error(moekit.load_model(adapter)(torch.tensor(IDS)), ours) < 1e-4
    assert report["adapter_kl"] > 1e-3 > 1e-9 > report["conversion_kl"]
    if family in TRANSFORMERS_FAMILIES:
        assert relative_error(transformers_logits(base.folder, adapter), ours) < 1e-4
        assert relative_error(transformers_logits(tmp_path), ours) < 1e-4


@pytest.mark.parametrize(("family", "weights"), [("qwen2_moe", "q8"), ("deepseek", "q4")])
def test_the_kernels_apply_lora_to_quantized_weights(tuned, family, weights):
    def median_error(ours, expected):
        return (ours - expected).abs().median()

    base, adapter = tuned(family)
    ours = logits(adapter, weights)
    quantization_error = median_error(logits(base.folder, weights), base.logits(IDS))
    assert median_error(ours, logits(adapter)) < 1.5 * quantization_error
    chunked = logits(base.folder, weights, adapter=adapter, step_tokens=7, threads=1)
    assert torch.equal(ours, chunked)


@pytest.mark.parametrize(("weights", "tolerance"), [("q8", 0.01), ("q4", 0.05)])
def test_lora_on_quantized_weights_tracks_lora_on_float32(tuned, weights, tolerance):
    exact, quantized = (
        read_metrics(tuned("deepseek", weights=each)[1]) for each in ("f32", weights)
    )
    assert quantized[0]["loss"] == pytest.approx(exact[0]["loss"], tolerance)
    assert quantized[0]["grad_norm"] == pytest.approx(exact[0]["grad_norm"], 5 * tolerance)
    assert quantized[1]["loss"] < quantized[0]["loss"] != exact[0]["loss"]


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("mixtral", {"target_modules": ["v_proj"], "use_rslora": True}),
        ("mixtral", {"target_modules": "all-linear", "lora_alpha": 4}),
        ("qwen2_moe", {"target_modules": "all-linear"}),
        (
            "granitemoe",
            {"target_modules": [], "target_parameters": [*EXPERT_PARAMETERS, "router.weight"]},
        ),
        (
            "olmoe",
            {"target_modules": ["q_proj"], "target_parameters": EXPERT_PARAMETERS[:1], "r": 2},
        ),
        ("llama", {"target_modules": ["up_proj", "o_proj"], "alpha_pattern": {"o_proj": 30}}),
    ],
)
def test_peft_adapters_load_and_train_further(tuned, tmp_path, family, config):
    base = tuned(family)[0].folder
    adapter = save_peft_adapter(base, tmp_path / "theirs", **config)
    assert relative_error(logits(adapter), transformers_logits(base, adapter)) < 1e-4
    moekit.sft(PREFERENCE_PAIRS[:8], tmp_path / "ours", model=adapter, lr=1e-9)
    assert relative_error(transformers_logits(base, tmp_path / "ours"), logits(adapter)) < 1e-4


def test_an_adapter_with_separate_lora_weights_for_each_expert(small, tmp_path):
    base = small().folder
    tensors = {}
    shapes = {"w1": (80, 96), "w3": (80, 96), "w2": (96, 80)}
    for layer, expert, (name, (out_features, in_features)) in product(
        range(2), range(8), shapes.items()
    ):
        module = f"base_model.model.model.layers.{layer}.block_sparse_moe.experts.{expert}.{name}"
        tensors[f"{module}.lora_A.weight"] = torch.randn(2, in_features) / 9
        tensors[f"{module}.lora_B.weight"] = torch.randn(out_features, 2) / 9
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    peft.LoraConfig(r=2, lora_alpha=5, target_modules=[*shapes]).save_pretrained(tmp_path)
    assert (
        relative_error(logits(base, adapter=tmp_path), transformers_logits(base, tmp_path)) < 1e-4
    )


def test_dpo_from_an_adapter_holds_both_stages(tuned, tmp_path):
    base, first = tuned("mixtral")
    moekit.dpo(PREFERENCE_PAIRS[:8], tmp_path, model=first, lr=1e-5)
    assert read_metrics(tmp_path)[0]["loss"] == pytest.approx(math.log(2), 1e-6)
    sft_change = relative_error(logits(first), base.logits(IDS))
    dpo_change = relative_error(logits(tmp_path), logits(first))
    assert 0 < dpo_change < sft_change / 5


def test_adapters_that_do_not_fit_are_refused(tuned, small, tmp_path):
    base, adapter = tuned("mixtral")
    with pytest.raises(moekit.MoekitError, match=r"do not fit .* such as .*experts"):
        logits(small("olmoe", intermediate_size=48).folder, adapter=adapter)
    dora = save_peft_adapter(
        base.folder, tmp_path / "dora", target_modules=["q_proj"], use_dora=True
    )
    with pytest.raises(moekit.MoekitError, match="use_dora"):
        logits(dora)

    moved = shutil.copytree(adapter, tmp_path / "moved")
    changed = base.copy(tmp_path)
    edit_tensors(changed, lambda t: t | {"model.norm.weight": t["model.norm.weight"] * 2})
    edit_json(moved / "adapter_config.json", base_model_name_or_path=str(changed))
    assert "has changed since" in describe_model(moved)["faults"][0]
    shutil.rmtree(changed)
    with pytest.raises(moekit.MoekitError, match="use -m BASE --adapter"):
        logits(moved)


def test_other_files_in_an_adapters_folder(tuned, tmp_path):
    base, adapter = tuned("mixtral")
    bare = shutil.copytree(adapter, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    (bare / "chat_template.jinja").write_text("own")
    (bare / "additional_chat_templates").mkdir()
    (bare / "additional_chat_templates" / "tool_use.jinja").write_text("tools")
    moekit.convert(bare, tmp_path / "merged")
    for folder in (bare, tmp_path / "merged"):
        templates = resolve_source(folder).load_tokenizer().config["chat_template"]
        assert [(t["name"], t["template"]) for t in templates] == [
            ("default", "own"),
            ("tool_use", "tools"),
        ]
    modes = {path.stat().st_mode for path in (tmp_path / "merged").glob("*.*")}
    assert len(modes) == 1

    edit_json(bare / "adapter_config.json", init_lora_weights="OLoRA")
    with pytest.raises(moekit.MoekitError, match="init_lora_weights"):
        logits(bare)
    with pytest.raises(moekit.MoekitError, match="both whole weights and an adapter"):
        logits(shutil.copytree(base.folder, bare, dirs_exist_ok=True))


def test_a_fingerprint_never_changes(small, tmp_path):
    folder = small().copy(tmp_path)
    edit_tensors(folder, lambda t: {k: torch.full_like(v, len(k)) for k, v in t.items()})
    checkpoint = Checkpoint(resolve_source(folder), read_config(resolve_source(folder)))
    assert checkpoint.fingerprint == "2c0d7175db5d4d95ddaf"
    assert checkpoint.checksum == "05f54c562c53315fe058"


def test_the_checksum_is_the_same_in_every_layout(small, tmp_path):
    small().oracle.save_pretrained(tmp_path, max_shard_size="300KB", save_original_format=False)
    per_expert, stacked = (resolve_source(folder) for folder in (small().folder, tmp_path))
    assert per_expert.read_tensor_infos().keys() != stacked.read_tensor_infos().keys()
    assert len({Checkpoint(s, read_config(s)).checksum for s in (per_expert, stacked)}) == 1


def test_one_changed_value_is_another_model(tuned, tmp_path):
    base = tuned("mixtral")[0].copy(tmp_path)
    out = tmp_path / "out"
    moekit.sft(PREFERENCE_PAIRS[:8], out, model=base, steps=1)
    last = "model.layers.1.block_sparse_moe.experts.7.w2.weight"
    edit_tensors(base, lambda t: t[last][-1, -1:].fill_(1) is None)
    with pytest.raises(moekit.MoekitError, match="has changed since"):
        logits(out)
    with pytest.raises(moekit.MoekitError, match="another model"):
        moekit.sft(PREFERENCE_PAIRS[:8], out, model=base, steps=1)


def test_an_adapter_with_a_fingerprint_and_no_checksum(tuned, tmp_path):
    """It has no peft_version either, and yet its square stacks are not in PEFT's old layout."""
    base = tuned("mixtral")[0].copy(tmp_path)
    SmallModel(base, "mixtral", vocab_size=260, intermediate_size=48)
    out = tmp_path / "out"
    moekit.sft(PREFERENCE_PAIRS[:8], out, model=base, steps=2, lr=0.01)
    expected = transformers_logits(base, out)
    path = out / "adapter_model.safetensors"
    fingerprint = Checkpoint(resolve_source(base), read_config(resolve_source(base))).fingerprint
    write_safetensors(
        path, load_file(path, backend="pread"), format=1, base_fingerprint=fingerprint
    )
    edit_json(out / "adapter_config.json", "peft_version", "bias", "modules_to_save")
    assert relative_error(logits(out), expected) < 1e-4
    edit_tensors(base, lambda t: t | {"model.norm.weight": t["model.norm.weight"] * 2})
    assert "has changed since" in describe_model(out)["faults"][0]


def test_small_updates_survive_bf16(tmp_path):
    """Each update is a hundredth of the gap between neighbouring bf16 values."""
    base = SmallModel(tmp_path / "base", "mixtral", vocab_size=32000)
    base.add_tokenizer()
    edit_tensors(base.folder, lambda t: {name: w.bfloat16() for name, w in t.items()})
    options = {"weights": "bf16", "full": True, "lr": 4e-6, "steps": 1}
    moekit.sft(PREFERENCE_PAIRS, tmp_path / "full", model=base.folder, **options)
    moekit.convert(tmp_path / "full", tmp_path / "half", weights="bf16")

    def experts(name):
        tensors = load_file(tmp_path / name / "model.safetensors")
        return torch.cat(
            [w.double().flatten() for k, w in sorted(tensors.items()) if "experts" in k]
        )

    f32_update, bf16_update = (experts(name) - experts("base") for name in ("full", "half"))
    assert f32_update.abs().max() == pytest.approx(4e-6, 0.02)
    assert bf16_update @ f32_update / (f32_update @ f32_update) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("family", ["mixtral", "granitemoe", "deepseek"])
def test_an_export_in_shards_is_exact(small, tmp_path, monkeypatch, family):
    monkeypatch.setattr(export, "SHARD_BYTES", 400_000)
    moekit.convert(small(family).folder, tmp_path)
    shards = [load_file(path) for path in tmp_path.glob("*.safetensors")]
    written = {name: tensor for shard in shards for name, tensor in shard.items()}
    assert len(shards) > 1
    assert torch.equal(logits(tmp_path), logits(small(family).folder))
    if family != "granitemoe":  # transformers saves its tensors under other names.
        assert_tensors_close(written, load_file(small(family).folder / "model.safetensors"), 0)
    with pytest.raises(moekit.MoekitError, match="exists"):
        moekit.convert(small(family).folder, tmp_path)


@pytest.mark.parametrize(("dense", "family"), [("mistral", "mixtral"), ("llama", "moekit")])
def test_upcycling_keeps_the_logits(small, tmp_path, dense, family):
    """This Llama becomes a `moekit` model, because Mixtral cannot store its biases."""
    report = moekit.convert(small(dense).folder, tmp_path, upcycle=4)
    expected = small(dense).logits(IDS)
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == family
    assert describe_model(tmp_path)["experts"] == 4
    assert report["conversion_kl"] < 1e-9
    assert (
        relative_error((transformers_logits if family == "mixtral" else logits)(tmp_path), expected)
        < 1e-4
    )


@pytest.mark.parametrize("family", ["mixtral", "granitemoe", "qwen3_moe"])
@pytest.mark.parametrize("adapted", [False, True])
def test_registered_experts_give_the_gradients_of_transformers(small, family, adapted):
    moekit.register_experts()
    ids = torch.tensor([IDS])
    gradients = []
    for implementation in ("eager", "moekit"):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            small(family).folder, experts_implementation=implementation
        )
        if adapted:
            torch.manual_seed(0)
            config = peft.LoraConfig(
                target_modules=[], target_parameters=EXPERT_PARAMETERS, init_lora_weights=False
            )
            model = peft.get_peft_model(model, config)
        model(ids, labels=ids).loss.backward()
        gradients.append(get_gradients(model))
    assert_tensors_close(*gradients)
