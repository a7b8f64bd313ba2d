"""Checks of a training back end against autograd through the reference's plain loops."""

import torch
import torch.nn.functional as F

from moekit.ops.interface import ExpertWeights, LoraWeights, Routing
from moekit.ops.reference import REFERENCE

TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 3e-2}
ROUTINGS = {
    "spread": lambda tokens, experts: torch.rand(tokens, experts).argsort()[:, :3],
    "one takes all": lambda tokens, experts: torch.full((tokens, 1), experts - 2),
    "some skipped": lambda tokens, experts: torch.randint(-1, 2, (tokens, 2)),
    "all skipped": lambda tokens, experts: torch.full((tokens, 2), -1),
}


def assert_gradients_match(ops, run, tensors, rounded=()):
    """`run(ops, *tensors)` gives outputs. The `rounded` tensors reach `ops` in its own type."""
    tensors = [t.to(ops.dtype).float() for t in tensors]
    results = []
    for back_end in (REFERENCE, ops):
        device = getattr(back_end, "device", "cpu")
        leaves = [t.to(device, copy=True).requires_grad_() for t in tensors]
        dtype = getattr(back_end, "dtype", torch.float32)
        outputs = run(back_end, *(t.to(dtype) if i in rounded else t for i, t in enumerate(leaves)))
        torch.manual_seed(1)
        total = sum((y.float() * torch.randn(y.shape).to(device)).sum() for y in outputs)
        if total.requires_grad:
            total.backward()
        gradients = [torch.zeros_like(t) if t.grad is None else t.grad for t in leaves]
        results.append([each.detach().float().cpu() for each in (*outputs, *gradients)])
    for index, (expected, ours) in enumerate(zip(*results, strict=True)):
        assert (ours - expected).abs().max() <= TOLERANCE[ops.dtype] * expected.abs().max(), index
    return results[1]


def check_experts(ops, routing, rank, tokens=45, width=72, hidden=40, experts=5):
    torch.manual_seed(0)
    ids = ROUTINGS[routing](tokens, experts)
    shapes = [(hidden, width), (hidden, width), (width, hidden)]
    shapes += [(rank, width), (2 * hidden, rank), (rank, hidden), (width, rank)] * bool(rank)
    tensors = [torch.randn(tokens, width), torch.rand(ids.shape)]
    tensors += [torch.randn(experts, *shape) / shape[1] ** 0.5 for shape in shapes]

    def run(back_end, x, gates, *stacks):
        factors = (LoraWeights(*stacks[3:5]), LoraWeights(*stacks[5:])) if rank else ()
        weights = ExpertWeights(*stacks[:3], None, *factors)
        return [back_end.experts(x, weights, Routing(ids.to(x.device), gates, None))]

    _, _, _, *of_weights = assert_gradients_match(ops, run, tensors, rounded=[0])
    idle = [expert for expert in range(experts) if expert not in ids]
    assert all((gradient[idle] == 0).all() for gradient in of_weights)


def check_rows(ops, tokens=70, width=50):
    torch.manual_seed(0)
    stream, branch, gain = (
        torch.randn(tokens, width),
        torch.randn(tokens, width),
        torch.randn(width),
    )
    assert_gradients_match(
        ops,
        lambda o, x, y, w: o.add_rms_norm(x, y, 0.4, w, 1e-5),
        [stream, branch, gain],
        rounded=[1],
    )
    assert_gradients_match(ops, lambda o, x, w: o.add_rms_norm(x, None, 1, w, 1e-5), [stream, gain])
    rotations = REFERENCE.rope_cos_sin(torch.arange(tokens), torch.rand(20))
    assert_gradients_match(
        ops,
        lambda o, heads: [o.apply_rope(heads, rotations.to(heads.device), 3)],
        [torch.randn(tokens, 5, 40)],
        rounded=[0],
    )


def check_loss(ops, tokens=150, width=24, vocabulary=211):
    torch.manual_seed(0)
    targets, weights = torch.randint(vocabulary, (tokens,)), torch.rand(tokens)
    ops.max_logits_per_chunk = 64 * vocabulary

    def run(back_end, x, head):
        if back_end is ops:
            return ops.linear_cross_entropy(
                x, head, targets.to(x.device), weights.to(x.device), 0.5
            )
        losses = F.cross_entropy(x @ head.T * 0.5, targets, reduction="none")
        return losses @ weights, losses.detach()

    tensors = [torch.randn(tokens, width), torch.randn(vocabulary, width) / 2]
    assert_gradients_match(ops, run, tensors, rounded=[0])
