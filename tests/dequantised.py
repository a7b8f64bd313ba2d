"""The float32 reference for a model in a narrower format, on the values that its weights hold."""

import torch
from checkpoints import error_of
from packing import unpack

import moekit
from moekit.backends.cpu.weights import PackedWeight
from moekit.model.moe import MoE

NEAR_TIE = 0.2
"""A gap between two router logits, in standard deviations of a token's."""


def reference_of(llm, model):
    """`load_model`'s module, which the tests hold to transformers, with the weights of `llm`."""
    reference = moekit.load_model(model, "f32")
    for name, parameter in reference.named_parameters():
        path, _, attribute = name.rpartition(".")
        held = getattr(llm.model.get_submodule(path), attribute)
        parameter.data = (
            torch.tensor(unpack(held)) if isinstance(held, PackedWeight) else held.float()
        )
    return reference


@torch.no_grad()
def largest_error(llm, reference, ids):
    """Over every logit at every position, as a share of their range.

    Rounded activations may break a near tie of experts the other way. The reference follows such
    a choice, and fails on any other.
    """
    routers = {
        layer.ffn.router: layer.index for layer in reference.layers if isinstance(layer.ffn, MoE)
    }
    options = {"max_tokens": 0, "echo": True, "logprobs": 0, "return_experts": True}
    traced = llm.generate(ids, **options).experts if routers else []

    def follow(router, _, routing):
        chosen = torch.tensor([token[routers[router]] for token in traced])
        gates = routing.scores.gather(-1, chosen)
        gap = (gates.log() - routing.scores.gather(-1, routing.ids).log()).abs().max()
        assert gap < NEAR_TIE * routing.scores.log().std(-1).mean()
        gates = gates / gates.sum(-1, keepdim=True) if router.renormalize else gates
        return routing._replace(ids=chosen, gates=gates)

    for router in routers:
        router.register_forward_hook(follow)
    return error_of(llm.logits(ids), reference(torch.tensor([ids]))[0])
