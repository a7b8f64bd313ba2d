"""Routing overrides for a request, and the routing that the engine returns and counts."""

import numpy as np
import pytest
import torch
from checkpoints import random_token_ids

import moekit
from moekit.engine.request import GenerationRequest

SCORE_PROMPT = {"max_tokens": 0, "echo": True, "logprobs": 0, "return_experts": True}
RULES = [
    {},
    {"experts_per_token": 1},
    {"experts_per_token": 4},
    {"disabled_experts": [0, 1, 5]},
    {"experts_per_token": 3, "disabled_experts": {1: [2, 3, 4]}},
]


def run_oracle(model, ids, experts_per_token=None, disabled_experts=()):
    """Return transformers' logprobs and each token's experts, with its routers overridden."""
    config = model.oracle.config
    top_k = experts_per_token or config.num_experts_per_tok
    ids_by_layer = {}

    def make_hook(layer):
        disabled = disabled_experts
        if isinstance(disabled_experts, dict):
            disabled = disabled_experts.get(layer, [])

        def hook(router, inputs, _):
            logits = inputs[0].flatten(0, -2) @ router.weight.T
            scores = logits.softmax(-1).index_fill(1, torch.tensor(disabled, dtype=int), -1)
            gates, ids_by_layer[layer] = scores.topk(top_k)
            if getattr(config, "norm_topk_prob", True):
                gates = gates / gates.sum(-1, keepdim=True)
            return logits, gates, ids_by_layer[layer]

        return hook

    hooks = [
        layer.mlp.gate.register_forward_hook(make_hook(index))
        for index, layer in enumerate(model.oracle.model.layers)
        if hasattr(layer.mlp, "experts")
    ]
    logprobs = model.logits(ids).log_softmax(-1)[range(len(ids) - 1), ids[1:]]
    for hook in hooks:
        hook.remove()
    experts = [
        [
            ids_by_layer[layer][position].tolist() if layer in ids_by_layer else []
            for layer in range(config.num_hidden_layers)
        ]
        for position in range(len(ids))
    ]
    return logprobs.numpy(), experts


def median_error(completion, logprobs):
    return np.median(np.abs([entry.logprob for entry in completion.logprobs] - logprobs))


@pytest.mark.parametrize("family", ["mixtral", "deepseek"])
@pytest.mark.parametrize("rule", RULES)
def test_overrides_match_transformers(small, family, rule):
    model = small(family)
    ids = random_token_ids(60)
    logprobs, experts = run_oracle(model, ids, **rule)
    exact, quantized = (
        moekit.load(model.folder, weights, step_tokens=25).generate(ids, **SCORE_PROMPT, **rule)
        for weights in ("f32", "q8")
    )
    assert exact.experts == experts
    assert [entry.logprob for entry in exact.logprobs] == pytest.approx(logprobs, abs=1e-4)

    plain = moekit.load(model.folder).generate(ids, **SCORE_PROMPT)
    plain_logprobs, _ = run_oracle(model, ids)
    assert median_error(quantized, logprobs) < 2 * median_error(plain, plain_logprobs)
    agreements = [ours == theirs for ours, theirs in zip(quantized.experts, experts, strict=True)]
    assert np.mean(agreements) > 0.75


def test_a_completion_reports_the_experts_of_its_own_tokens(small):
    llm = moekit.load(small().folder)
    prompt = random_token_ids(70)
    for rule in RULES:
        completion = llm.generate(prompt, max_tokens=9, seed=0, return_experts=True, **rule)
        assert completion.token_ids == llm.generate(prompt, max_tokens=9, seed=0, **rule).token_ids
        scored = llm.generate(prompt + completion.token_ids, **SCORE_PROMPT, **rule)
        assert completion.experts == scored.experts[70:]


def test_different_rules_share_a_batch_but_never_a_cached_prefix(small):
    folder = small().folder
    prompt = random_token_ids(150)
    options = {"max_tokens": 8, "seed": 0, "logprobs": 3}
    alone = [moekit.load(folder).generate(prompt, **options, **rule).logprobs for rule in RULES]
    assert len(set(map(str, alone))) == len(RULES)
    llm = moekit.load(folder, step_tokens=1024)
    for num_cached_tokens in (0, 149):
        requests = [
            GenerationRequest(llm.prepare_request(prompt, False, options | rule)) for rule in RULES
        ]
        llm.engine.submit(requests)
        completions = [request.result() for request in requests]
        assert [completion.logprobs for completion in completions] == alone
        assert {completion.cached_tokens for completion in completions} == {num_cached_tokens}
    assert llm.engine.stats.num_steps <= 16
    assert llm.generate(prompt, max_tokens=1, experts_per_token=2).cached_tokens == 149


def test_expert_load_counts_every_assignment(small):
    llm = moekit.load(small("deepseek").folder, step_tokens=1)
    load = llm.engine.track_expert_load()
    expert_ids = [
        layers[1] for layers in llm.generate(random_token_ids(100), **SCORE_PROMPT).experts
    ]
    assert load.moe_layer_ids == [1]
    assert load.counts().tolist() == [np.bincount(np.ravel(expert_ids), minlength=12).tolist()]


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
def test_impossible_rules_are_refused(small, family, options, message):
    with pytest.raises(moekit.MoekitError, match=message):
        moekit.load(small(family).folder).generate([1], **options)
