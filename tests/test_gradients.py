"""The CPU's training back end."""

import gradients
import pytest
import torch
from packing import pack, unpack

from moekit.ops.cpu.training.operations import CpuTraining, Expanding


@pytest.fixture(params=[torch.float32, torch.bfloat16])
def ops(request):
    """Fresh tensors hold NaN, to expose a gradient that was never written."""
    torch.use_deterministic_algorithms(True)
    yield CpuTraining(request.param)
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("rank", [0, 3])
@pytest.mark.parametrize("routing", gradients.ROUTINGS)
def test_experts(ops, routing, rank):
    gradients.check_experts(ops, routing, rank)


def test_norms_and_rotations(ops):
    gradients.check_rows(ops)


def test_loss(ops):
    gradients.check_loss(ops)


@pytest.mark.parametrize("bits", [4, 8])
def test_blocks_expand_to_their_values(ops, bits):
    stacks = [pack(torch.randn(3, 41, 70).numpy(), bits) for _ in range(2)]
    expected = torch.cat([torch.from_numpy(unpack(stack)[2]) for stack in stacks])
    assert torch.equal(Expanding(stacks, ops.dtype)[2], expected.to(ops.dtype))
