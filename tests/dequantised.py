"""Checks a quantised or bf16 model against the float32 reference, on the same weight values."""

import torch
from checkpoints import relative_error
from packing import unpack

import moekit
from moekit.backends.cpu.weights import PackedWeight
from moekit.model.moe import MoE

NEAR_TIE = 0.2
"""Router logits nearly tie if they differ by less than this many of their standard deviations."""


def reference_of(llm, model):
    """Return the float32 model, which is tested against transformers, with the weights of `llm`."""
    reference = moekit.load_model(model, "f32")
    for name, parameter in reference.named_parameters():
        path, _, attribute = name.rpartition(".")
        weight = getattr(llm.model.get_submodule(path), attribute)
        is_packed = isinstance(weight, PackedWeight)
        parameter.data = torch.tensor(unpack(weight)) if is_packed else weight.float()
    return reference


@torch.no_grad()
def largest_error(llm, reference, ids):
    """Return the largest error in any logit at any position, as a fraction of their range.

    Quantised activations may break a near tie between experts the other way. The reference follows
    such a choice, and fails on any other.
    """
    router_layers = {
        layer.ffn.router: layer.index for layer in reference.layers if isinstance(layer.ffn, MoE)
    }
    options = {"max_tokens": 0, "echo": True, "logprobs": 0, "return_experts": True}
    traced = llm.generate(ids, **options).experts if router_layers else []

    def follow_trace(router, _, routing):
        expert_ids = torch.tensor([token[router_layers[router]] for token in traced])
        gates = routing.scores.gather(-1, expert_ids)
        gap = (gates.log() - routing.scores.gather(-1, routing.ids).log()).abs().max()
        assert gap < NEAR_TIE * routing.scores.log().std(-1).mean()
        if router.spec.renormalize:
            gates = gates / gates.sum(-1, keepdim=True)
        return routing._replace(ids=expert_ids, gates=gates)

    for router in router_layers:
        router.register_forward_hook(follow_trace)
    return relative_error(llm.logits(ids), reference(torch.tensor([ids]))[0])
