"""Routing control for each request."""

import numpy as np
import pytest
import torch
from checkpoints import tokens

import moekit
from moekit.engine.request import GenerationRequest

TRACED = {"max_tokens": 0, "echo": True, "logprobs": 0, "return_experts": True}
RULES = [
    {},
    {"experts_per_token": 1},
    {"experts_per_token": 4},
    {"disabled_experts": [0, 1, 5]},
    {"experts_per_token": 3, "disabled_experts": {1: [2, 3, 4]}},
]


def steered_oracle(model, ids, experts_per_token=None, disabled_experts=()):
    """transformers' log-probabilities and choices, with its routers overruled."""
    config, choices, hooks = model.oracle.config, {}, []

    def overrule(layer):
        disabled = (
            disabled_experts.get(layer, [])
            if isinstance(disabled_experts, dict)
            else disabled_experts
        )

        def hook(router, inputs, _):
            logits = inputs[0].flatten(0, -2) @ router.weight.T
            scores = logits.softmax(-1).index_fill(1, torch.tensor(disabled, dtype=int), -1)
            gates, choices[layer] = scores.topk(experts_per_token or config.num_experts_per_tok)
            renormalise = getattr(config, "norm_topk_prob", True)
            return (
                logits,
                gates / gates.sum(-1, keepdim=True) if renormalise else gates,
                choices[layer],
            )

        return hook

    for index, layer in enumerate(model.oracle.model.layers):
        if hasattr(layer.mlp, "experts"):
            hooks.append(layer.mlp.gate.register_forward_hook(overrule(index)))
    logprobs = model.logits(ids).log_softmax(-1)[range(len(ids) - 1), ids[1:]]
    for hook in hooks:
        hook.remove()
    layers = range(config.num_hidden_layers)
    experts = [
        [choices[n][t].tolist() if n in choices else [] for n in layers] for t in range(len(ids))
    ]
    return logprobs.numpy(), experts


def error(done, logprobs):
    return np.median(np.abs([entry.logprob for entry in done.logprobs] - logprobs))


@pytest.mark.parametrize("family", ["mixtral", "deepseek"])
@pytest.mark.parametrize("rule", RULES)
def test_against_transformers(small, family, rule):
    model, ids = small(family), tokens(60)
    logprobs, experts = steered_oracle(model, ids, **rule)
    exact, rounded = (
        moekit.load(model.folder, w, step_tokens=25).generate(ids, **TRACED, **rule)
        for w in ("f32", "q8")
    )
    assert exact.experts == experts
    assert [entry.logprob for entry in exact.logprobs] == pytest.approx(logprobs, abs=1e-4)
    unsteered = moekit.load(model.folder).generate(ids, **TRACED)
    assert error(rounded, logprobs) < 2 * error(unsteered, steered_oracle(model, ids)[0])
    assert (
        np.mean([ours == theirs for ours, theirs in zip(rounded.experts, experts, strict=True)])
        > 0.75
    )


def test_an_answers_experts_are_its_own_tokens(small):
    llm, prompt = moekit.load(small().folder), tokens(70)
    for rule in RULES:
        done = llm.generate(prompt, max_tokens=9, seed=0, return_experts=True, **rule)
        assert done.token_ids == llm.generate(prompt, max_tokens=9, seed=0, **rule).token_ids
        assert done.experts == llm.generate(prompt + done.token_ids, **TRACED, **rule).experts[70:]


def test_rules_share_a_batch_and_never_a_prefix(small):
    folder, prompt, options = (
        small().folder,
        tokens(150),
        {"max_tokens": 8, "seed": 0, "logprobs": 3},
    )
    alone = [moekit.load(folder).generate(prompt, **options, **rule).logprobs for rule in RULES]
    assert len(set(map(str, alone))) == len(RULES)
    llm = moekit.load(folder, step_tokens=1024)
    for cached in (0, 149):
        generations = [
            GenerationRequest(llm.prepare_request(prompt, False, options | rule)) for rule in RULES
        ]
        llm.engine.submit(generations)
        results = [generation.result() for generation in generations]
        assert [(d.logprobs, d.cached_tokens) for d in results] == [(a, cached) for a in alone]
    assert llm.engine.stats.num_steps <= 16
    assert llm.generate(prompt, max_tokens=1, experts_per_token=2).cached_tokens == 149


def test_load_counts_every_choice(small):
    llm, ids = moekit.load(small("deepseek").folder, step_tokens=1), tokens(100)
    load = llm.engine.track_expert_load()
    chosen = [layers[1] for layers in llm.generate(ids, **TRACED).experts]
    assert (load.moe_layer_ids, load.counts().tolist()) == (
        [1],
        [np.bincount(np.ravel(chosen), minlength=12).tolist()],
    )


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("mixtral", {"experts_per_token": 5}, "Give 1 to 4"),
        ("mixtral", {"experts_per_token": 0}, "experts_per_token is 0"),
        ("mixtral", {"disabled_experts": [8]}, "from 0 to 7"),
        ("mixtral", {"disabled_experts": 0}, "from 0 to 7"),
        ("mixtral", {"disabled_experts": range(7)}, "leaves 1 in layer 0"),
        ("deepseek", {"disabled_experts": {0: [1]}}, "names layer 0"),
        ("llama", {"return_experts": True}, "no experts"),
        ("llama", {"experts_per_token": 1}, "no experts"),
    ],
)
def test_impossible_rules(small, family, options, message):
    with pytest.raises(moekit.MoekitError, match=message):
        moekit.load(small(family).folder).generate([1], **options)
