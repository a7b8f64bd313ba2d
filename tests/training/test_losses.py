"""Losses and gradients of whole models, against plain autograd, TRL and sums done on paper."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from checkpoints import FAMILIES, TEMPLATE
from runs import LICENSE, SUMS, assert_same, example, gradients_of, metrics, trainer

import moekit
from moekit.checkpoint.families import read_config
from moekit.checkpoint.resolve import resolve_source
from moekit.ops.interface import Routing
from moekit.training.conversations import unmask_ids
from moekit.training.load_balancing import (
    AuxLossConfig,
    apply_token_dropping,
    compute_load_balancing_losses,
)
from moekit.training.loss import DpoInputs
from moekit.training.optimizer import LrSchedule
from moekit.training.tokenizer_training import train_tokenizer

STEP = [example(30, 1, given=9), example(7, 2), example(30, 3, given=2), example(30, 4)]
SPARSE = [family for family in FAMILIES if family not in ("llama", "mistral")]


def log_probability(model, sequence):
    ids = torch.from_numpy(unmask_ids(sequence)).long()
    each = -F.cross_entropy(model(ids[:-1]), ids[1:], reduction="none")
    return each[sequence[1:] >= 0].sum()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_packed_step_is_its_sequences_one_by_one(small, family):
    ours, plain = trainer(small(family).folder), moekit.load_model(small(family).folder)
    learned = sum((sequence[1:] >= 0).sum() for (sequence,) in STEP)
    loss = -sum(log_probability(plain, sequence) for (sequence,) in STEP) / learned
    loss.backward()
    assert ours.forward_backward(STEP)["loss"].item() == pytest.approx(loss.item(), 1e-5)
    assert_same(gradients_of(ours.model), gradients_of(plain))


def test_dpo_is_its_formula(small):
    ours, plain = trainer(small().folder, micro_batch_tokens=64), moekit.load_model(small().folder)
    pairs = [STEP[0] + STEP[1], STEP[2] + STEP[3]]
    scores = torch.stack([log_probability(plain, s) for pair in pairs for s in pair]).view(2, 2)
    reference = scores.detach() + torch.tensor([[3.0, -1], [-2, 5]])
    loss = -F.logsigmoid(0.3 * (scores - reference) @ torch.tensor([1.0, -1])).mean()
    loss.backward()
    measures = ours.forward_backward(pairs, DpoInputs(0.3, reference))
    found = [measures[name].item() for name in ("loss", "margin", "accuracy")]
    assert found == pytest.approx([loss.item(), 0.3 * (7 - 4) / 2, 0.5], 1e-4)
    assert_same(gradients_of(ours.model), gradients_of(plain))


@pytest.mark.parametrize(
    ("settings", "copies"),
    [
        ({"micro_batch_tokens": 30}, 1),
        ({"recompute": True}, 1),
        ({"micro_batch_tokens": 93}, 3),
        ({"micro_batch_tokens": 93, "by_sequence": False, "capacity_factor": 1}, 3),
        ({"recompute": True, "by_sequence": False, "random_second": True, "capacity_factor": 1}, 1),
    ],
)
def test_how_a_step_is_computed_changes_nothing(small, settings, copies):
    balance = {
        "aux_loss_coef": 0.1,
        "device_loss_coef": 0.1,
        "device_groups": 2,
        "z_loss_coef": 0.01,
    } | settings
    whole = trainer(small().folder, **balance | {"micro_batch_tokens": 1000, "recompute": False})
    other = trainer(small().folder, **balance)
    expected, measures = whole.forward_backward(STEP), other.forward_backward(STEP * copies)
    assert_same(measures, expected | {"load": expected["load"] * copies})
    assert expected["load"].sum(1).tolist() == [2 * 93] * 2
    assert_same(gradients_of(other.model), gradients_of(whole.model))


def test_balance_on_paper():
    def losses(chosen_by_layer, groups=2):
        """Four experts. Those that every token chooses score 0.4, and the others 0.1."""
        picks = F.one_hot(torch.tensor(chosen_by_layer), 4).sum(-2).float()
        devices = torch.eye(groups).repeat_interleave(4 // groups, 0)
        levels = compute_load_balancing_losses(
            picks.sum(1, True), 0.1 + 0.3 * picks.mean(1, True), devices
        )
        return [level.item() for level in levels]

    assert losses([[[0, 1], [2, 3]]]) == pytest.approx([1, 1])
    # Pooled over the layers this would look balanced.
    assert losses([[[0, 1]] * 2, [[2, 3]] * 2]) == pytest.approx([2 * 1.6, 2 * 1.6])
    assert losses([[[0, 2]] * 2]) == pytest.approx([1.6, 1])


def test_sequences_are_balanced_one_by_one(small):
    alone = [trainer(small().folder).forward_backward([each])["balance_loss"] for each in STEP]
    assert trainer(small().folder).forward_backward(STEP)["balance_loss"] == pytest.approx(
        np.mean(alone)
    )
    assert trainer(small().folder, by_sequence=False).forward_backward(STEP)["balance_loss"] < min(
        alone
    )


@pytest.mark.parametrize("family", SPARSE)
@pytest.mark.parametrize("loss", ["aux_loss_coef", "device_loss_coef", "z_loss_coef"])
def test_a_positive_factor_moves_the_routers(small, family, loss):
    runs = [trainer(small(family).folder, device_groups=2, **{loss: f}) for f in (0, 1)]
    for run in runs:
        run.forward_backward(STEP)
    without, balanced = (run.model.layers[1].ffn.router.weight.grad for run in runs)
    assert (balanced - without).norm() > 0.01 * without.norm()


@pytest.mark.parametrize("task", [moekit.sft, moekit.dpo])
def test_balance_reaches_an_adapter(talker, tmp_path, task):
    results = [
        task(SUMS, tmp_path / str(f), model=talker.folder, steps=1, balance=f) for f in (0, 9)
    ]
    assert results[0]["loss"] == results[1]["loss"]
    assert results[0]["grad_norm"] != results[1]["grad_norm"]


def test_a_checkpoints_coefficient_keeps_its_strength(small):
    """With one layer, transformers' pooling does no harm."""
    model = small(num_hidden_layers=1, router_aux_loss_coef=0.02)
    config, (ids,) = read_config(resolve_source(model.folder)), STEP[3]
    balance = AuxLossConfig.from_checkpoint(config, model.oracle.config.to_dict())
    theirs = model.oracle(torch.from_numpy(ids[None, :-1]).long(), output_router_logits=True)
    ours = trainer(model.folder, by_sequence=balance.by_sequence).forward_backward([[ids]])
    assert balance.aux_loss_coef * ours["balance_loss"] == pytest.approx(
        0.02 * theirs.aux_loss.item()
    )
    deep = read_config(resolve_source(small().folder))
    assert (
        AuxLossConfig.from_checkpoint(deep, {"router_aux_loss_coef": 0.02}).aux_loss_coef
        == 0.02 * 2 / 2
    )
    assert AuxLossConfig(0.02).to_config_fields(deep) == {"router_aux_loss_coef": 0.02}


def test_capacity_serves_first_choices_first():
    ids = torch.tensor([[0, 1], [0, 2], [0, 1], [1, 0]])
    routing = Routing(ids, torch.full((4, 2), 0.5), torch.zeros(4, 4))
    kept = apply_token_dropping(routing, AuxLossConfig(capacity_factor=1), 0).ids
    assert kept.tolist() == [[0, 1], [0, 2], [-1, -1], [1, -1]]


def test_the_second_expert_is_taken_with_twice_its_gate():
    ids, gates = (torch.tensor([pair]).expand(9000, 2) for pair in ([0, 1], [0.9, 0.1]))
    kept = (
        apply_token_dropping(Routing(ids, gates, gates), AuxLossConfig(random_second=True), 0).ids
        >= 0
    )
    assert kept.float().mean(0).tolist() == pytest.approx([1, 0.2], abs=0.02)


def test_nothing_is_dropped_in_evaluation(small):
    dropping, plain = trainer(small().folder, capacity_factor=0.5), trainer(small().folder)
    assert dropping.forward_backward(STEP)["loss"] != plain.forward_backward(STEP)["loss"]
    assert dropping.evaluate(STEP, None) == plain.evaluate(STEP, None)


def test_deepseeks_schedule():
    rates = map(LrSchedule("steps", 1.0, 10, 100).get_lr, (1, 10, 80, 81, 91))
    assert list(rates) == pytest.approx([0.1, 1, 1, 0.316, 0.316**2])


@pytest.fixture(scope="module")
def base(small):
    folder = small(vocab_size=300).folder
    train_tokenizer([[LICENSE.read_text()]], 300, folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture
def theirs(base, tmp_path_factory):
    """What TRL's trainers take."""
    options = {"use_cpu": True, "bf16": False, "report_to": [], "per_device_eval_batch_size": 8}
    options |= {"router_aux_loss_coef": 0, "output_dir": tmp_path_factory.mktemp("trl")}
    return transformers.AutoTokenizer.from_pretrained(base), options


def turns(record):
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    return {key: [{"role": roles[key], "content": text}] for key, text in record.items()}


def test_sft_loss_is_trls(base, theirs, tmp_path):
    import datasets
    import trl

    records = [{"prompt": r["prompt"], "completion": r["chosen"]} for r in map(turns, SUMS[:8])]
    data, (tokenizer, options) = datasets.Dataset.from_list(records), theirs
    config = trl.SFTConfig(**options)
    peer = trl.SFTTrainer(str(base), config, None, data, data, tokenizer)
    moekit.sft(data, tmp_path, model=base, weights="f32", held_out=0)
    assert metrics(tmp_path)[0]["loss"] == pytest.approx(peer.evaluate()["eval_loss"], 1e-5)


def test_dpo_loss_is_trls(base, theirs, tmp_path):
    import datasets
    import trl

    data, (tokenizer, options) = datasets.Dataset.from_list([*map(turns, SUMS[:8])]), theirs
    settings = {"model": base, "weights": "f32", "full": True, "lr": 1e-4}
    ours = moekit.dpo(data, tmp_path, eval_data=data, **settings)
    tuned, base = map(transformers.AutoModelForCausalLM.from_pretrained, (tmp_path, base))
    config = trl.DPOConfig(**options, beta=0.1)
    peer = trl.DPOTrainer(tuned, base, config, None, data, data, tokenizer).evaluate()
    assert ours["loss"] == pytest.approx(math.log(2))
    assert ours["eval_loss"] == pytest.approx(peer["eval_loss"], 1e-4)
    assert ours["eval_margin"] == pytest.approx(peer["eval_rewards/margins"], 1e-3)
    assert ours["eval_loss"] < 0.65
