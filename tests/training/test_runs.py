"""New models, settings, and runs that are stopped."""

import json
import signal
import subprocess
import time
from itertools import product

import pytest
import torch
import transformers
from checkpoints import error_of, tokens
from commands import COMMAND, heed_ctrl_c, refuse, succeed
from runs import LICENSE, NEW, SUMS, metrics, write_lines
from safetensors.torch import load_file

import moekit
from moekit.backends.cuda.device import Gpu
from moekit.checkpoint.formats import count_parameters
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


def config_of(**given):
    settings = validate_args(PretrainArgs, resolve_options(given))
    return build_model_config(settings, settings.vocab_size, 64)


def weights_in(folder):
    (path,) = folder.glob("*model.safetensors")
    return path.read_bytes()


@pytest.mark.parametrize(("architecture", "family"), ARCHITECTURES.items())
def test_each_architecture_learns_and_then_runs(tmp_path, architecture, family):
    result = moekit.train(
        LICENSE, tmp_path, architecture=architecture, steps=30, weights="f32", **NEW
    )
    assert result["eval_loss"] < result["before"]["eval_loss"] - 0.5
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == family
    llm, ids = moekit.load(tmp_path, "f32"), tokens(30)
    assert error_of(moekit.load(tmp_path).logits(ids), llm.logits(ids)) < 0.05
    answer = moekit.load(tmp_path).generate(
        "the", max_tokens=9, return_experts=family != "llama", seed=0
    )
    if architecture == "hash":
        again = llm.generate(answer.token_ids[::-1], echo=True, max_tokens=0, return_experts=True)
        assert again.experts == answer.experts[::-1]
    if family in ("llama", "mixtral"):
        theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        assert error_of(theirs(torch.tensor([ids])).logits[0], llm.logits(ids)) < 1e-4
        tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
        assert tokenizer.encode("the Work") == llm.tokenizer.encode("the Work")


def test_architectures_are_equal_in_size():
    sizes = {name: count_parameters(config_of(architecture=name)) for name in ARCHITECTURES}
    total, active = sizes["mixtral"]
    assert sizes.pop("dense")[1] == pytest.approx(active, 0.01)
    sizes["hash"] = tuple(count - 4 * 8192 * 8 for count in sizes["hash"])  # its tables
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
    assert count_parameters(config_of(preset=preset)) == pytest.approx((total, active), error, 0)


def test_a_bias_balances_without_a_loss(tmp_path):
    def busiest(name, **settings):
        moekit.train(LICENSE, tmp_path / name, architecture="mixtral", steps=40, **NEW, **settings)
        return torch.tensor([m["load"] for m in metrics(tmp_path / name)[-9:]]).sum(0).max()

    assert busiest("biased", bias_rate=0.01) < 0.8 * busiest("left", balance=0)
    ids, model = tokens(30), moekit.load_model(tmp_path / "biased")
    router, x = model.layers[1].ffn.router, torch.randn(50, 32)
    routing = router(x)
    assert torch.equal(routing.ids, (routing.scores + router.bias).topk(2).indices)
    assert not torch.equal(routing.ids, routing.scores.topk(2).indices)
    assert (
        moekit.load(tmp_path / "biased").logits(ids) - model(torch.tensor(ids))
    ).abs().median() < 0.01


def test_collapse_is_said_once(capsys):
    progress = ProgressLogger(config_of(architecture="mixtral", layers=2, experts=4), 9)
    for step in (1, 2):
        progress(
            {"step": step, "loss": 1, "tokens_per_second": 1, "load": [[5] * 4, [10, 10, 0, 0]]}
        )
    said = capsys.readouterr().err
    assert (said.count("collapsed in layer 1:"), "load █▁" in said) == (1, True)


def test_mixtral_tunes_on_one_card(monkeypatch):
    card = Gpu(torch.device("cuda"), "a card", (9, 0), 132)
    monkeypatch.setattr(Gpu, "get_free_memory", lambda _: 79 * 10**9)
    monkeypatch.setattr(memory, "select_gpu", lambda _: (card, ""))
    footing = memory.plan_train_memory(config_of(preset="mixtral-8x7b"), SftArgs(), 10**8, 2048)
    assert (footing.weights, footing.recompute, footing.fits) == ("q8", True, True)


class Crash(Exception):
    pass


@pytest.mark.parametrize("stop", [KeyboardInterrupt, Crash])
@pytest.mark.parametrize("task", ["train", "dpo"])
def test_a_resumed_run_ends_bit_for_bit_the_same(talker, tmp_path, task, stop):
    def at_step_five(metrics):
        if metrics["step"] == 5:
            raise stop

    options = (
        NEW | {"architecture": "gshard", "bias_rate": 0.01}
        if task == "train"
        else {"model": talker.folder}
    )
    options, run = options | {"steps": 7, "save_every": 3}, getattr(moekit, task)
    run(SUMS, tmp_path / "whole", **options)
    with pytest.raises(stop):
        run(SUMS, tmp_path / "cut", callbacks=[at_step_five], **options)
    steps = []
    run(
        SUMS, tmp_path / "cut", callbacks=[lambda metrics: steps.append(metrics["step"])], **options
    )
    assert steps == ([4, 5, 6, 7] if stop is Crash else [6, 7])
    assert weights_in(tmp_path / "cut") == weights_in(tmp_path / "whole")
    logs = [[m | {"tokens_per_second": 0} for m in metrics(tmp_path / n)] for n in ("cut", "whole")]
    assert logs[0] == logs[1]


def test_the_command_survives_signals(tmp_path):
    recipe = tmp_path / "recipe.toml"
    lines = [f"{name.replace('_', '-')} = {value}" for name, value in NEW.items()]
    recipe.write_text("\n".join([f"data = '{LICENSE}'", "steps = 5", "[model]", *lines]))
    arguments = [
        "train",
        "--recipe",
        recipe,
        "--out",
        tmp_path / "cut",
        "--steps",
        150,
        "--save-every",
        7,
    ]
    log = tmp_path / "cut" / "metrics.jsonl"
    for sent, steps in ((signal.SIGINT, 10), (signal.SIGKILL, 40)):
        with subprocess.Popen([*COMMAND, *map(str, arguments)], preexec_fn=heed_ctrl_c) as process:
            while not log.exists() or log.read_text().count("\n") < steps:
                assert process.poll() is None
                time.sleep(0.005)
            process.send_signal(sent)
        assert process.returncode != 0
    finished = succeed(*arguments, "--json")
    assert "Resuming after step" in finished.stderr
    assert json.loads(finished.stdout)["step"] == len(metrics(tmp_path / "cut")) == 150
    moekit.train(LICENSE, tmp_path / "whole", steps=150, **NEW)
    assert weights_in(tmp_path / "cut") == weights_in(tmp_path / "whole")

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(tmp_path / "cut" / "tensorboard")).Reload().Scalars("loss")
    assert events[-1].step == 150


def test_a_folder_keeps_to_its_run(talker, tmp_path):
    options, out = {"model": talker.folder, "steps": 1}, tmp_path / "out"
    result = moekit.sft(SUMS, out, **options)
    before = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    for task, data, changed, message in [
        (moekit.sft, SUMS[1:], {}, "other data"),
        (moekit.sft, SUMS, {"steps": 2}, "steps = 1"),
        (moekit.sft, SUMS, {"model": out}, "another model"),
        (moekit.dpo, SUMS, {}, 'task = "sft"'),
    ]:
        with pytest.raises(moekit.MoekitError, match=message):
            task(data, out, **options | changed)
    assert moekit.sft(SUMS, out, **options, threads=1) == result
    assert {path: path.read_bytes() for path in out.rglob("*") if path.is_file()} == before
    with pytest.raises(moekit.MoekitError, match="holds no run"):
        moekit.sft(SUMS, talker.folder, **options)


def test_a_resumed_run_keeps_its_split_and_its_precision(talker, tmp_path, monkeypatch):
    def stop(_):
        raise KeyboardInterrupt

    options = {"out": tmp_path, "model": talker.folder, "steps": 2}
    with pytest.raises(KeyboardInterrupt):
        moekit.sft(SUMS[:30], eval_data=SUMS[30:], callbacks=[stop], **options)
    with pytest.raises(moekit.MoekitError, match="other data"):
        moekit.sft(SUMS[:10], eval_data=SUMS[10:], **options)
    monkeypatch.setattr(memory.TrainMemoryPlan, "fits", property(lambda self: self.weights == "q8"))
    with pytest.raises(moekit.MoekitError, match="This run needs"):
        moekit.sft(SUMS[:30], eval_data=SUMS[30:], **options)


def test_a_model_goes_on_with_its_own_balancing(tmp_path):
    moekit.train(LICENSE, tmp_path / "a", architecture="gshard", bias_rate=0.01, steps=1, **NEW)
    moekit.train(LICENSE, tmp_path / "b", model=tmp_path / "a", steps=1)
    fields = json.loads((tmp_path / "b" / "config.json").read_text())
    assert [fields[name] for name in ("bias_rate", "capacity_factor", "random_second")] == [
        0.01,
        1,
        True,
    ]


def test_version_1_of_a_stopped_run(talker, tmp_path):
    """Users keep these files. A change to any of this needs a new version, and a migration."""

    def stop(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        moekit.dpo(SUMS, tmp_path, model=talker.folder, callbacks=[stop])
    run, state = (
        json.loads((tmp_path / "run.json").read_text()),
        load_file(tmp_path / "state.safetensors"),
    )
    assert (run["moekit_format"], run["identity"]["data"]) == (
        1,
        ["6f224f3f97fdbd89ab61", [[38, 1.0]], 2],
    )
    parts = {
        "attention.qkv.": 3,
        "attention.out.": 1,
        "ffn.experts.gate_up_": 1,
        "ffn.experts.down_": 1,
    }
    assert state.keys() - {"reference"} == {
        f"layers.{layer}.{site}adapter.{factor}.{part}{moment}"
        for layer, factor, site in product("01", "ab", parts)
        for part in range(parts[site])
        for moment in ("", "/step", "/exp_avg", "/exp_avg_sq")
    }
    (tmp_path / "run.json").write_text(json.dumps(run | {"moekit_format": 2}))
    with pytest.raises(moekit.MoekitError, match="in format 2"):
        moekit.dpo(SUMS, tmp_path, model=talker.folder)


def test_a_loss_that_is_not_finite_leaves_the_last_good_state(tmp_path):
    with pytest.raises(moekit.MoekitError, match="not finite at step"):
        moekit.train(LICENSE, tmp_path, lr=1e30, steps=9, save_every=1, **NEW)
    assert all(t.isfinite().all() for t in load_file(tmp_path / "state.safetensors").values())
    assert "NaN" not in (tmp_path / "metrics.jsonl").read_text()
    assert not (tmp_path / "config.json").exists()


def test_training_goes_on_from_a_model_or_starts_from_a_config(tmp_path):
    first = moekit.train(LICENSE, tmp_path / "a", steps=9, **NEW)
    second = moekit.train(LICENSE, tmp_path / "b", model=tmp_path / "a", steps=9, batch_size=4)
    assert second["before"]["eval_loss"] == pytest.approx(first["eval_loss"])
    (tmp_path / "a" / "model.safetensors").unlink()
    third = moekit.train(LICENSE, tmp_path / "c", model=tmp_path / "a", steps=9, batch_size=4)
    assert third["before"] == first["before"]


@pytest.mark.parametrize(
    ("settings", "message"),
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
def test_bad_settings(tmp_path, settings, message):
    with pytest.raises(moekit.MoekitError, match=message):
        moekit.train(LICENSE, tmp_path / "out", **settings)
    assert not (tmp_path / "out").exists()


def test_the_tuning_commands(talker, tmp_path):
    data = "--data", write_lines(tmp_path / "sums.jsonl", SUMS), "-m", talker.folder
    shown = succeed("sft", *data, "--dry-run").stdout
    assert all(part in shown for part in ("<assistant>⟦It is ", "LoRA", "which fits"))
    assert (
        "held-out accuracy" in succeed("dpo", *data, "--out", tmp_path / "a", "--steps", 2).stdout
    )
    assert (
        "moves the output"
        in succeed("convert", "-m", tmp_path / "a", "--out", tmp_path / "b").stdout
    )
    assert "needs --out" in refuse("sft", *data)


def test_a_recipe_in_any_letter_case(tmp_path):
    recipe = tmp_path / "recipe.toml"
    recipe.write_text(f"Data = '{LICENSE}'\nArchitecture = 'Dense'\nVocab-Size = 300")
    plan = moekit.train(recipe=recipe, dry_run=True)
    assert plan["active_parameters"] == plan["total_parameters"]
