"""The CPU's training back end."""

import gradients
import pytest
import torch
from packing import pack, unpack

from moekit.backends.cpu.train.ops import CpuTrainingOps, DequantizingStack
from moekit.ops.batch import Batch
from moekit.ops.interface import AttentionSpec
from moekit.quant import QUANT_BITS


@pytest.fixture(params=[torch.float32, torch.bfloat16])
def ops(request):
    """Fresh tensors hold NaN, to expose a gradient that was never written."""
    torch.use_deterministic_algorithms(True)
    yield CpuTrainingOps(request.param)
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("rank", [0, 3, 20])
@pytest.mark.parametrize("routing", gradients.ROUTINGS)
def test_experts(ops, routing, rank):
    gradients.check_experts(ops, routing, rank)


def test_norms_and_rotations(ops):
    gradients.check_rows(ops)


@pytest.mark.parametrize(("window", "size"), [(None, 64), (1, 10), (37, 40)])
def test_attention(ops, window, size):
    spec, bounds = AttentionSpec(0, 6, 2, size, 0.3, window), torch.tensor([0, 1, 33, 140, 147])
    batch = Batch(None, None, bounds)
    gradients.assert_gradients_match(
        ops, lambda o, heads: [o.attend(heads, batch, spec)], [torch.randn(147, 10, size)], [0]
    )


def test_loss(ops):
    gradients.check_loss(ops)


@pytest.mark.parametrize("kind", QUANT_BITS)
def test_blocks_expand_to_their_values(ops, kind):
    stacks = [pack(torch.randn(3, 41, 70).numpy(), kind) for _ in range(2)]
    expected = torch.cat([torch.from_numpy(unpack(stack)[2]) for stack in stacks])
    assert torch.equal(DequantizingStack(stacks, ops.dtype)[2], expected.to(ops.dtype))
