"""Checks a training backend's outputs and gradients against autograd through the reference."""

import torch
import torch.nn.functional as F

from moekit.ops.interface import ExpertWeights, LoraWeights, Routing
from moekit.ops.reference import REFERENCE

TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 3e-2}
ROUTINGS = {
    "spread": lambda num_tokens, num_experts: torch.rand(num_tokens, num_experts).argsort()[:, :3],
    "one takes all": lambda num_tokens, num_experts: torch.full((num_tokens, 1), num_experts - 2),
    "some skipped": lambda num_tokens, num_experts: torch.randint(-1, 2, (num_tokens, 2)),
    "all skipped": lambda num_tokens, num_experts: torch.full((num_tokens, 2), -1),
}


def assert_gradients_match(ops, run, tensors, rounded=()):
    """Compare `run(ops, *tensors)` with the reference, and return its outputs and then gradients.

    `rounded` holds the indices of the tensors that are cast to the backend's compute dtype.
    """
    tensors = [tensor.to(ops.dtype).float() for tensor in tensors]
    results = []
    for backend in (REFERENCE, ops):
        device = getattr(backend, "device", "cpu")
        dtype = getattr(backend, "dtype", torch.float32)
        leaves = [tensor.to(device, copy=True).requires_grad_() for tensor in tensors]
        inputs = [leaf.to(dtype) if i in rounded else leaf for i, leaf in enumerate(leaves)]
        outputs = run(backend, *inputs)
        torch.manual_seed(1)
        loss = sum((y.float() * torch.randn(y.shape).to(device)).sum() for y in outputs)
        if loss.requires_grad:
            loss.backward()
        gradients = [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves]
        results.append([each.detach().float().cpu() for each in (*outputs, *gradients)])
    for index, (expected, actual) in enumerate(zip(*results, strict=True)):
        assert (actual - expected).abs().max() <= TOLERANCE[ops.dtype] * expected.abs().max(), index
    return results[1]


def check_experts(
    ops, routing, lora_rank, num_tokens=45, hidden_size=72, intermediate_size=40, num_experts=5
):
    """Check the experts, with LoRA weights unless the rank is 0. Idle ones get no gradient."""
    torch.manual_seed(0)
    ids = ROUTINGS[routing](num_tokens, num_experts)
    shapes = [(2 * intermediate_size, hidden_size), (hidden_size, intermediate_size)]
    if lora_rank:
        shapes += [(lora_rank, hidden_size), (2 * intermediate_size, lora_rank)]
        shapes += [(lora_rank, intermediate_size), (hidden_size, lora_rank)]
    tensors = [torch.randn(num_tokens, hidden_size), torch.rand(ids.shape)]
    tensors += [torch.randn(num_experts, *shape) / shape[1] ** 0.5 for shape in shapes]

    def run(backend, x, gates, gate_up, down, *lora):
        loras = (LoraWeights(*lora[:2]), LoraWeights(*lora[2:])) if lora else ()
        weights = ExpertWeights(gate_up, down, None, *loras)
        return [backend.experts(x, weights, Routing(ids.to(x.device), gates, None))]

    _, _, _, *weight_gradients = assert_gradients_match(ops, run, tensors, rounded=[0])
    idle = [expert for expert in range(num_experts) if expert not in ids]
    assert all((gradient[idle] == 0).all() for gradient in weight_gradients)


def check_rows(ops, num_tokens=70, hidden_size=50):
    """Check the row-wise operations: RMSNorm, with and without a residual addition, and RoPE."""
    torch.manual_seed(0)
    residual = torch.randn(num_tokens, hidden_size)
    hidden = torch.randn(num_tokens, hidden_size)
    weight = torch.randn(hidden_size)
    cos_sin = REFERENCE.rope_cos_sin(torch.arange(num_tokens), torch.rand(20))

    def add_and_norm(backend, residual, hidden, weight):
        return backend.add_rms_norm(residual, hidden, 0.4, weight, 1e-5)

    def norm(backend, residual, weight):
        return backend.add_rms_norm(residual, None, 1, weight, 1e-5)

    def rope(backend, heads):
        return [backend.apply_rope(heads, cos_sin.to(heads.device), 3)]

    assert_gradients_match(ops, add_and_norm, [residual, hidden, weight], rounded=[1])
    assert_gradients_match(ops, norm, [residual, weight])
    assert_gradients_match(ops, rope, [torch.randn(num_tokens, 5, 40)], rounded=[0])


def check_loss(ops, num_tokens=150, hidden_size=24, vocab_size=211):
    """Check the fused LM head and cross-entropy, over several chunks of tokens."""
    torch.manual_seed(0)
    targets = torch.randint(vocab_size, (num_tokens,))
    weights = torch.rand(num_tokens)
    ops.max_logits_per_chunk = 64 * vocab_size

    def run(backend, x, head):
        if backend is ops:
            return ops.linear_cross_entropy(
                x, head, targets.to(x.device), weights.to(x.device), 0.5
            )
        losses = F.cross_entropy(x @ head.T * 0.5, targets, reduction="none")
        return losses @ weights, losses.detach()

    tensors = [torch.randn(num_tokens, hidden_size), torch.randn(vocab_size, hidden_size) / 2]
    assert_gradients_match(ops, run, tensors, rounded=[0])
