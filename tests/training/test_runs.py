"""Whole training runs: new models, arguments, and resuming after an interruption."""

import json
import signal
import subprocess
import time
from itertools import product

import pytest
import torch
import transformers
from checkpoints import random_token_ids, relative_error
from commands import COMMAND, heed_ctrl_c, refuse, succeed
from runs import LICENSE, PREFERENCE_PAIRS, TINY_MODEL_OPTIONS, interrupt, read_metrics, write_jsonl
from safetensors.torch import load_file

import moekit
from moekit.backends.cuda.device import Gpu
from moekit.model.transformer import count_parameters
from moekit.training import memory
from moekit.training.architectures import build_model_config
from moekit.training.args import PretrainArgs, SftArgs, resolve_options, validate_args
from moekit.training.loggers import ProgressLogger

ARCHITECTURES = {
    "dense": "llama",
    "hash": "moekit",
    "switch": "moekit",
    "gshard": "moekit",
    "mixtral": "mixtral",
    "deepseek": "deepseek",
}


def make_config(**options):
    args = validate_args(PretrainArgs, resolve_options(options))
    return build_model_config(args, args.vocab_size, 64)


def read_weight_bytes(folder):
    (path,) = folder.glob("*model.safetensors")
    return path.read_bytes()


@pytest.mark.parametrize(("architecture", "family"), ARCHITECTURES.items())
def test_each_architecture_trains_and_runs_in_the_engine(tmp_path, architecture, family):
    result = moekit.train(
        LICENSE, tmp_path, architecture=architecture, steps=30, weights="f32", **TINY_MODEL_OPTIONS
    )
    assert result["eval_loss"] < result["before"]["eval_loss"] - 0.5
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == family
    llm = moekit.load(tmp_path, "f32")
    ids = random_token_ids(30)
    assert relative_error(moekit.load(tmp_path).logits(ids), llm.logits(ids)) < 0.05
    completion = moekit.load(tmp_path).generate(
        "the", max_tokens=9, return_experts=family != "llama", seed=0
    )
    if architecture == "hash":
        again = llm.generate(
            completion.token_ids[::-1], echo=True, max_tokens=0, return_experts=True
        )
        assert again.experts == completion.experts[::-1]
    if family in ("llama", "mixtral"):
        hf_model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        assert relative_error(hf_model(torch.tensor([ids])).logits[0], llm.logits(ids)) < 1e-4
        tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
        assert tokenizer.encode("the Work") == llm.tokenizer.encode("the Work")


def test_architectures_are_equal_in_size():
    sizes = {name: count_parameters(make_config(architecture=name)) for name in ARCHITECTURES}
    total, active = sizes["mixtral"]
    assert sizes.pop("dense")[1] == pytest.approx(active, 0.01)
    hash_table_size = 4 * 8192 * 8  # layers × vocab_size × experts
    sizes["hash"] = tuple(count - hash_table_size for count in sizes["hash"])
    assert all(size == pytest.approx((total, active), 0.01) for size in sizes.values())


@pytest.mark.parametrize(
    ("preset", "total", "active", "error"),
    [
        ("mixtral-8x7b", 46_702_792_704, 12_879_925_248, 0),
        ("deepseek-moe-16b", 16_375_728_128, 2_828_650_496, 0),
        ("deepseek-moe-2b", 2.0e9, 0.3e9, 0.07),
        ("deepseek-moe-145b", 144.6e9, 22.2e9, 0.01),
    ],
)
def test_presets_have_the_papers_sizes(preset, total, active, error):
    assert count_parameters(make_config(preset=preset)) == pytest.approx((total, active), error, 0)


def test_a_router_bias_balances_the_load_without_an_auxiliary_loss(tmp_path):
    def busiest_expert_load(name, **options):
        moekit.train(
            LICENSE,
            tmp_path / name,
            architecture="mixtral",
            steps=40,
            **TINY_MODEL_OPTIONS,
            **options,
        )
        return torch.tensor([m["load"] for m in read_metrics(tmp_path / name)[-9:]]).sum(0).max()

    assert busiest_expert_load("biased", bias_rate=0.01) < 0.8 * busiest_expert_load(
        "unbalanced", balance=0
    )
    model = moekit.load_model(tmp_path / "biased")
    router = model.layers[1].ffn.router
    routing = router(torch.randn(50, 32))
    assert torch.equal(routing.ids, (routing.scores + router.bias).topk(2).indices)
    assert not torch.equal(routing.ids, routing.scores.topk(2).indices)
    ids = random_token_ids(30)
    engine_logits = moekit.load(tmp_path / "biased").logits(ids)
    assert (engine_logits - model(torch.tensor(ids))).abs().median() < 0.01


def test_routing_collapse_is_reported_once(capsys):
    progress = ProgressLogger(make_config(architecture="mixtral", layers=2, experts=4), 9)
    for step in (1, 2):
        progress(
            {"step": step, "loss": 1, "tokens_per_second": 1, "load": [[5] * 4, [10, 10, 0, 0]]}
        )
    stderr = capsys.readouterr().err
    assert stderr.count("collapsed in layer 1:") == 1
    assert "load █▁" in stderr


def test_lora_on_mixtral_fits_one_80_gb_gpu(monkeypatch):
    gpu = Gpu(torch.device("cuda"), "a GPU", (9, 0), 132)
    monkeypatch.setattr(Gpu, "get_free_memory", lambda _: 79 * 10**9)
    monkeypatch.setattr(memory, "select_gpu", lambda _: (gpu, ""))
    memory_plan = memory.plan_train_memory(
        make_config(preset="mixtral-8x7b"), SftArgs(), 10**8, 2048
    )
    assert (memory_plan.weights, memory_plan.recompute, memory_plan.fits) == ("q8", True, True)


class Crash(Exception):
    pass


@pytest.mark.parametrize("stop", [KeyboardInterrupt, Crash])
@pytest.mark.parametrize("task", ["train", "dpo"])
def test_a_resumed_run_ends_bit_for_bit_the_same(talker, tmp_path, task, stop):
    def stop_at_step_five(metrics):
        if metrics["step"] == 5:
            raise stop

    options = {"steps": 7, "save_every": 3}
    if task == "train":
        options |= TINY_MODEL_OPTIONS | {"architecture": "gshard", "bias_rate": 0.01}
    else:
        options |= {"model": talker.folder}
    run = getattr(moekit, task)
    run(PREFERENCE_PAIRS, tmp_path / "uninterrupted", **options)
    with pytest.raises(stop):
        run(PREFERENCE_PAIRS, tmp_path / "resumed", callbacks=[stop_at_step_five], **options)
    steps = []
    run(PREFERENCE_PAIRS, tmp_path / "resumed", callbacks=[steps.append], **options)
    assert [each["step"] for each in steps] == ([4, 5, 6, 7] if stop is Crash else [6, 7])
    assert read_weight_bytes(tmp_path / "resumed") == read_weight_bytes(tmp_path / "uninterrupted")
    logs = [
        [m | {"tokens_per_second": 0} for m in read_metrics(tmp_path / n)]
        for n in ("resumed", "uninterrupted")
    ]
    assert logs[0] == logs[1]


@pytest.mark.slow
def test_the_command_resumes_after_sigint_and_sigkill(tmp_path):
    recipe = tmp_path / "recipe.toml"
    lines = [f"{name.replace('_', '-')} = {value}" for name, value in TINY_MODEL_OPTIONS.items()]
    recipe.write_text("\n".join([f"data = '{LICENSE}'", "steps = 5", "[model]", *lines]))
    arguments = ["train", "--recipe", recipe, "--out", tmp_path / "resumed"]
    arguments += ["--steps", 150, "--save-every", 7]
    log = tmp_path / "resumed" / "metrics.jsonl"
    for signal_number, steps in ((signal.SIGINT, 10), (signal.SIGKILL, 40)):
        with subprocess.Popen([*COMMAND, *map(str, arguments)], preexec_fn=heed_ctrl_c) as process:
            while not log.exists() or log.read_text().count("\n") < steps:
                assert process.poll() is None
                time.sleep(0.005)
            process.send_signal(signal_number)
        assert process.returncode != 0
    finished = succeed(*arguments, "--json")
    assert "Resuming after step" in finished.stderr
    assert json.loads(finished.stdout)["step"] == len(read_metrics(tmp_path / "resumed")) == 150
    moekit.train(LICENSE, tmp_path / "uninterrupted", steps=150, **TINY_MODEL_OPTIONS)
    assert read_weight_bytes(tmp_path / "resumed") == read_weight_bytes(tmp_path / "uninterrupted")

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(tmp_path / "resumed" / "tensorboard")).Reload().Scalars("loss")
    assert events[-1].step == 150


def test_an_output_folder_refuses_a_different_run(talker, tmp_path):
    options = {"model": talker.folder, "steps": 1}
    out = tmp_path / "out"
    result = moekit.sft(PREFERENCE_PAIRS, out, **options)
    before = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    for task, data, changed, message in [
        (moekit.sft, PREFERENCE_PAIRS[1:], {}, "other data"),
        (moekit.sft, PREFERENCE_PAIRS, {"steps": 2}, "steps = 1"),
        (moekit.sft, PREFERENCE_PAIRS, {"model": out}, "another model"),
        (moekit.dpo, PREFERENCE_PAIRS, {}, 'task = "sft"'),
    ]:
        with pytest.raises(moekit.MoekitError, match=message):
            task(data, out, **options | changed)
    assert moekit.sft(PREFERENCE_PAIRS, out, **options, threads=1) == result
    assert {path: path.read_bytes() for path in out.rglob("*") if path.is_file()} == before
    with pytest.raises(moekit.MoekitError, match="holds no run"):
        moekit.sft(PREFERENCE_PAIRS, talker.folder, **options)


def test_a_resumed_run_keeps_its_split_and_its_precision(talker, tmp_path, monkeypatch):
    options = {"out": tmp_path, "model": talker.folder, "steps": 2}
    with pytest.raises(KeyboardInterrupt):
        moekit.sft(
            PREFERENCE_PAIRS[:30], eval_data=PREFERENCE_PAIRS[30:], callbacks=[interrupt], **options
        )
    with pytest.raises(moekit.MoekitError, match="other data"):
        moekit.sft(PREFERENCE_PAIRS[:10], eval_data=PREFERENCE_PAIRS[10:], **options)
    monkeypatch.setattr(memory.TrainMemoryPlan, "fits", property(lambda self: self.weights == "q8"))
    with pytest.raises(moekit.MoekitError, match="This run needs"):
        moekit.sft(PREFERENCE_PAIRS[:30], eval_data=PREFERENCE_PAIRS[30:], **options)


def test_continued_training_keeps_the_load_balancing_settings(tmp_path):
    moekit.train(
        LICENSE,
        tmp_path / "a",
        architecture="gshard",
        bias_rate=0.01,
        steps=1,
        **TINY_MODEL_OPTIONS,
    )
    moekit.train(LICENSE, tmp_path / "b", model=tmp_path / "a", steps=1)
    fields = json.loads((tmp_path / "b" / "config.json").read_text())
    expected = {"bias_rate": 0.01, "capacity_factor": 1, "random_second": True}
    assert {name: fields[name] for name in expected} == expected


def test_the_stored_format_of_an_interrupted_lora_run(talker, tmp_path):
    """Users keep these files. A change to any of this needs a new version, and a migration."""

    with pytest.raises(KeyboardInterrupt):
        moekit.dpo(PREFERENCE_PAIRS, tmp_path, model=talker.folder, callbacks=[interrupt])
    run = json.loads((tmp_path / "run.json").read_text())
    assert run["moekit_format"] == 1
    assert run["identity"]["data"] == ["6f224f3f97fdbd89ab61", [[38, 1.0]], 2]
    state = load_file(tmp_path / "state.safetensors")
    parts = {
        "attention.qkv.": 3,
        "attention.out.": 1,
        "ffn.experts.gate_up_": 1,
        "ffn.experts.down_": 1,
    }
    assert state.keys() - {"reference"} == {
        f"layers.{layer}.{target_module}adapter.{matrix}.{part}{moment}"
        for layer, matrix, target_module in product("01", "ab", parts)
        for part in range(parts[target_module])
        for moment in ("", "/step", "/exp_avg", "/exp_avg_sq")
    }
    (tmp_path / "run.json").write_text(json.dumps(run | {"moekit_format": 2}))
    with pytest.raises(moekit.MoekitError, match="in format 2"):
        moekit.dpo(PREFERENCE_PAIRS, tmp_path, model=talker.folder)


def test_a_loss_that_is_not_finite_leaves_the_last_good_state(tmp_path):
    with pytest.raises(moekit.MoekitError, match="not finite at step"):
        moekit.train(LICENSE, tmp_path, lr=1e30, steps=9, save_every=1, **TINY_MODEL_OPTIONS)
    assert all(t.isfinite().all() for t in load_file(tmp_path / "state.safetensors").values())
    assert "NaN" not in (tmp_path / "metrics.jsonl").read_text()
    assert not (tmp_path / "config.json").exists()


def test_training_continues_from_a_model_or_starts_from_a_config(tmp_path):
    first = moekit.train(LICENSE, tmp_path / "a", steps=9, **TINY_MODEL_OPTIONS)
    second = moekit.train(LICENSE, tmp_path / "b", model=tmp_path / "a", steps=9, batch_size=4)
    assert second["before"]["eval_loss"] == pytest.approx(first["eval_loss"])
    (tmp_path / "a" / "model.safetensors").unlink()
    third = moekit.train(LICENSE, tmp_path / "c", model=tmp_path / "a", steps=9, batch_size=4)
    assert third["before"] == first["before"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": -1}, "lr is -1"),
        ({"lr": float("inf")}, "lr is inf"),
        ({"step": 3}, "Did you mean steps"),
        ({"architecture": "moe"}, "'gshard'"),
        ({"weights": "q4"}, "Use --lora"),
        ({"full": False}, "needs a trained model"),
        ({"experts": 1}, "Raise --experts"),
        ({"model": "anything", "width": 64}, "shapes a new model"),
        ({"preset": "deepseek-moe-145b", "vocab_size": 300}, "This run needs"),
    ],
)
def test_invalid_options_are_refused(tmp_path, options, message):
    with pytest.raises(moekit.MoekitError, match=message):
        moekit.train(LICENSE, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_the_tuning_commands(talker, tmp_path):
    data = "--data", write_jsonl(tmp_path / "sums.jsonl", PREFERENCE_PAIRS), "-m", talker.folder
    shown = succeed("sft", *data, "--dry-run").stdout
    assert all(part in shown for part in ("<assistant>⟦It is ", "LoRA", "which fits"))
    tuned = succeed("dpo", *data, "--out", tmp_path / "a", "--steps", 2)
    assert "held-out accuracy" in tuned.stdout
    merged = succeed("convert", "-m", tmp_path / "a", "--out", tmp_path / "b")
    assert "moves the output" in merged.stdout
    assert "needs --out" in refuse("sft", *data)


def test_a_recipe_in_any_letter_case(tmp_path):
    recipe = tmp_path / "recipe.toml"
    recipe.write_text(f"Data = '{LICENSE}'\nArchitecture = 'Dense'\nVocab-Size = 300")
    plan = moekit.train(recipe=recipe, dry_run=True)
    assert plan["active_parameters"] == plan["total_parameters"]
