"""Losses and gradients of whole models, against plain autograd, TRL and worked examples."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from checkpoints import FAMILIES, TEMPLATE
from runs import (
    LICENSE,
    PREFERENCE_PAIRS,
    assert_tensors_close,
    get_gradients,
    make_example,
    make_loss_computer,
    read_metrics,
)

import moekit
from moekit.checkpoint.model_config import read_config
from moekit.checkpoint.resolve import resolve_source
from moekit.distributed.single_device import SingleDevice
from moekit.ops.interface import Routing
from moekit.training.conversations import unmask_ids
from moekit.training.load_balancing import (
    AuxLossConfig,
    apply_token_dropping,
    compute_load_balancing_losses,
)
from moekit.training.loss import DpoInputs
from moekit.training.optimizer import LrSchedule, Optimizer
from moekit.training.tokenizer_training import train_tokenizer

BATCH = [
    make_example(30, 1, num_masked=9),
    make_example(7, 2),
    make_example(30, 3, num_masked=2),
    make_example(30, 4),
]
MOE_FAMILIES = [family for family in FAMILIES if family not in ("llama", "mistral")]


def sequence_logprob(model, sequence):
    ids = torch.from_numpy(unmask_ids(sequence)).long()
    logprobs = -F.cross_entropy(model(ids[:-1]), ids[1:], reduction="none")
    return logprobs[sequence[1:] >= 0].sum()


@pytest.mark.parametrize("family", FAMILIES)
def test_sequence_packing_matches_running_each_sequence_alone(small, family):
    ours = make_loss_computer(small(family).folder)
    plain = moekit.load_model(small(family).folder)
    num_labels = sum((sequence[1:] >= 0).sum() for (sequence,) in BATCH)
    loss = -sum(sequence_logprob(plain, sequence) for (sequence,) in BATCH) / num_labels
    loss.backward()
    assert ours.forward_backward(BATCH)["loss"].item() == pytest.approx(loss.item(), 1e-5)
    assert_tensors_close(get_gradients(ours.model), get_gradients(plain))


def test_dpo_matches_its_formula(small):
    ours = make_loss_computer(small().folder, micro_batch_tokens=64)
    plain = moekit.load_model(small().folder)
    pairs = [BATCH[0] + BATCH[1], BATCH[2] + BATCH[3]]
    logprobs = torch.stack([sequence_logprob(plain, s) for pair in pairs for s in pair]).view(2, 2)
    reference = logprobs.detach() + torch.tensor([[3.0, -1], [-2, 5]])
    loss = -F.logsigmoid(0.3 * (logprobs - reference) @ torch.tensor([1.0, -1])).mean()
    loss.backward()
    actual = ours.forward_backward(pairs, DpoInputs(0.3, reference))
    found = [actual[name].item() for name in ("loss", "margin", "accuracy")]
    assert found == pytest.approx([loss.item(), 0.3 * (7 - 4) / 2, 0.5], 1e-4)
    assert_tensors_close(get_gradients(ours.model), get_gradients(plain))


@pytest.mark.parametrize(
    ("options", "copies"),
    [
        ({"micro_batch_tokens": 30}, 1),
        ({"recompute": True}, 1),
        ({"micro_batch_tokens": 93}, 3),
        ({"micro_batch_tokens": 93, "by_sequence": False, "capacity_factor": 1}, 3),
        ({"recompute": True, "by_sequence": False, "random_second": True, "capacity_factor": 1}, 1),
    ],
)
def test_gradient_accumulation_and_activation_checkpointing_change_nothing(small, options, copies):
    coefs = {"aux_loss_coef": 0.1, "device_loss_coef": 0.1, "z_loss_coef": 0.01}
    options = coefs | {"device_groups": 2} | options
    whole = make_loss_computer(
        small().folder, **options | {"micro_batch_tokens": 1000, "recompute": False}
    )
    other = make_loss_computer(small().folder, **options)
    expected = whole.forward_backward(BATCH)
    actual = other.forward_backward(BATCH * copies)
    assert_tensors_close(actual, expected | {"load": expected["load"] * copies})
    assert expected["load"].sum(1).tolist() == [2 * 93] * 2
    assert_tensors_close(get_gradients(other.model), get_gradients(whole.model))


def test_load_balancing_losses_on_worked_examples():
    def losses(ids_by_layer, groups=2):
        """Of four experts, those that a token chooses score 0.4, and the others 0.1."""
        expert_mask = F.one_hot(torch.tensor(ids_by_layer), 4).sum(-2).float()
        devices = torch.eye(groups).repeat_interleave(4 // groups, 0)
        levels = compute_load_balancing_losses(
            expert_mask.sum(1, True), 0.1 + 0.3 * expert_mask.mean(1, True), devices
        )
        return [level.item() for level in levels]

    assert losses([[[0, 1], [2, 3]]]) == pytest.approx([1, 1])
    # Pooled over the layers this would look balanced.
    assert losses([[[0, 1]] * 2, [[2, 3]] * 2]) == pytest.approx([2 * 1.6, 2 * 1.6])
    assert losses([[[0, 2]] * 2]) == pytest.approx([1.6, 1])


def test_sequences_are_balanced_one_by_one(small):
    alone = [
        make_loss_computer(small().folder).forward_backward([each])["balance_loss"]
        for each in BATCH
    ]
    by_sequence = make_loss_computer(small().folder).forward_backward(BATCH)
    assert by_sequence["balance_loss"] == pytest.approx(np.mean(alone))
    by_batch = make_loss_computer(small().folder, by_sequence=False).forward_backward(BATCH)
    assert by_batch["balance_loss"] < min(alone)


@pytest.mark.parametrize("family", MOE_FAMILIES)
@pytest.mark.parametrize("loss", ["aux_loss_coef", "device_loss_coef", "z_loss_coef"])
def test_each_auxiliary_loss_changes_the_routers_gradient(small, family, loss):
    runs = [
        make_loss_computer(small(family).folder, device_groups=2, **{loss: coef}) for coef in (0, 1)
    ]
    for run in runs:
        run.forward_backward(BATCH)
    without, balanced = (run.model.layers[1].ffn.router.weight.grad for run in runs)
    assert (balanced - without).norm() > 0.01 * without.norm()


@pytest.mark.parametrize("task", [moekit.sft, moekit.dpo])
def test_the_load_balancing_loss_reaches_an_adapter(talker, tmp_path, task):
    results = [
        task(PREFERENCE_PAIRS, tmp_path / str(coef), model=talker.folder, steps=1, balance=coef)
        for coef in (0, 9)
    ]
    assert results[0]["loss"] == results[1]["loss"]
    assert results[0]["grad_norm"] != results[1]["grad_norm"]


def test_a_checkpoints_coefficient_keeps_its_strength(small):
    """The model has one layer, so transformers' pooling over layers makes no difference."""
    model = small(num_hidden_layers=1, router_aux_loss_coef=0.02)
    config = read_config(resolve_source(model.folder))
    (ids,) = BATCH[3]
    aux_loss_config = AuxLossConfig.from_checkpoint(config, model.oracle.config.to_dict())
    expected = model.oracle(torch.from_numpy(ids[None, :-1]).long(), output_router_logits=True)
    ours = make_loss_computer(model.folder, by_sequence=aux_loss_config.by_sequence)
    aux_loss = aux_loss_config.aux_loss_coef * ours.forward_backward([[ids]])["balance_loss"]
    assert aux_loss == pytest.approx(0.02 * expected.aux_loss.item())

    two_layers = read_config(resolve_source(small().folder))
    fields = {"router_aux_loss_coef": 0.02}
    assert AuxLossConfig.from_checkpoint(two_layers, fields).aux_loss_coef == 0.02 * 2 / 2
    assert AuxLossConfig(0.02).to_config_fields(two_layers) == fields


def test_token_dropping_serves_first_choices_first():
    ids = torch.tensor([[0, 1], [0, 2], [0, 1], [1, 0]])
    routing = Routing(ids, torch.full((4, 2), 0.5), torch.zeros(4, 4))
    kept = apply_token_dropping(routing, AuxLossConfig(capacity_factor=1), 0).ids
    assert kept.tolist() == [[0, 1], [0, 2], [-1, -1], [1, -1]]


def test_the_second_expert_is_taken_with_twice_its_gate():
    ids, gates = (torch.tensor([pair]).expand(9000, 2) for pair in ([0, 1], [0.9, 0.1]))
    routing = apply_token_dropping(Routing(ids, gates, gates), AuxLossConfig(random_second=True), 0)
    kept = routing.ids >= 0
    assert kept.float().mean(0).tolist() == pytest.approx([1, 0.2], abs=0.02)


def test_nothing_is_dropped_in_evaluation(small):
    dropping = make_loss_computer(small().folder, capacity_factor=0.5)
    plain = make_loss_computer(small().folder)
    assert dropping.forward_backward(BATCH)["loss"] != plain.forward_backward(BATCH)["loss"]
    assert dropping.evaluate(BATCH, None) == plain.evaluate(BATCH, None)


def test_weight_decay_spares_norms_and_biases(small):
    model = moekit.load_model(small("qwen2_moe").folder).requires_grad_()
    strategy = SingleDevice()
    strategy.parallelize(model, torch.device("cpu"))
    expected = {}
    for name, parameter in model.named_parameters():
        parameter.grad = torch.zeros_like(parameter)
        is_spared = name.endswith(("norm.weight", "bias"))
        expected[name] = parameter.detach() * (1.0 if is_spared else 0.75)
    optimizer = Optimizer(strategy, weight_decay=0.5, beta2=0.95, max_grad_norm=1.0)
    optimizer.step(0.5, optimizer.collect_gradients())
    torch.testing.assert_close(dict(model.named_parameters()), expected)


def test_the_step_decay_schedule():
    rates = map(LrSchedule("steps", 1.0, 10, 100).get_lr, (1, 10, 80, 81, 91))
    assert list(rates) == pytest.approx([0.1, 1, 1, 0.316, 0.316**2])


@pytest.fixture(scope="module")
def base(small):
    folder = small(vocab_size=300).folder
    train_tokenizer([[LICENSE.read_text()]], 300, folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture
def trl_setup(base, tmp_path_factory):
    """The tokenizer and the options for TRL's trainers."""
    options = {"use_cpu": True, "bf16": False, "report_to": [], "per_device_eval_batch_size": 8}
    options |= {"router_aux_loss_coef": 0, "output_dir": tmp_path_factory.mktemp("trl")}
    return transformers.AutoTokenizer.from_pretrained(base), options


def to_messages(record):
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    return {key: [{"role": roles[key], "content": text}] for key, text in record.items()}


def test_sft_loss_matches_trl(base, trl_setup, tmp_path):
    import datasets
    import trl

    records = [
        {"prompt": r["prompt"], "completion": r["chosen"]}
        for r in map(to_messages, PREFERENCE_PAIRS[:8])
    ]
    data = datasets.Dataset.from_list(records)
    tokenizer, options = trl_setup
    config = trl.SFTConfig(**options)
    peer = trl.SFTTrainer(str(base), config, None, data, data, tokenizer)
    moekit.sft(data, tmp_path, model=base, weights="f32", held_out=0)
    assert read_metrics(tmp_path)[0]["loss"] == pytest.approx(peer.evaluate()["eval_loss"], 1e-5)


def test_dpo_loss_matches_trl(base, trl_setup, tmp_path):
    import datasets
    import trl

    data = datasets.Dataset.from_list([*map(to_messages, PREFERENCE_PAIRS[:8])])
    tokenizer, options = trl_setup
    ours = moekit.dpo(data, tmp_path, eval_data=data, model=base, weights="f32", full=True, lr=1e-4)
    tuned, base = map(transformers.AutoModelForCausalLM.from_pretrained, (tmp_path, base))
    config = trl.DPOConfig(**options, beta=0.1)
    peer = trl.DPOTrainer(tuned, base, config, None, data, data, tokenizer).evaluate()
    assert ours["loss"] == pytest.approx(math.log(2))
    assert ours["eval_loss"] == pytest.approx(peer["eval_loss"], 1e-4)
    assert ours["eval_margin"] == pytest.approx(peer["eval_rewards/margins"], 1e-3)
    assert ours["eval_loss"] < 0.65
