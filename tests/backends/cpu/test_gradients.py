"""Checks the CPU training backend's outputs and gradients against the reference."""

import gradients
import pytest
import torch
from packing import pack, unpack

from moekit.backends.cpu.train.ops import CpuTrainingOps, DequantizingStack
from moekit.ops.batch import Batch
from moekit.ops.specs import AttentionSpec
from moekit.quant.formats import BLOCK_FORMATS


@pytest.fixture(params=[torch.float32, torch.bfloat16])
def ops(request):
    """Deterministic mode fills new tensors with NaN, which exposes any unwritten gradient."""
    torch.use_deterministic_algorithms(True)
    yield CpuTrainingOps(request.param)
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("lora_rank", [0, 3, 20])
@pytest.mark.parametrize("routing", gradients.ROUTINGS)
def test_experts(ops, routing, lora_rank):
    gradients.check_experts(ops, routing, lora_rank)


def test_rms_norm_and_rope(ops):
    gradients.check_rows(ops)


@pytest.mark.parametrize(("sliding_window", "head_dim"), [(None, 64), (1, 10), (37, 40)])
def test_attention(ops, sliding_window, head_dim):
    spec = AttentionSpec(0, 6, 2, head_dim, scale=0.3, sliding_window=sliding_window)
    batch = Batch(input_ids=None, positions=None, cu_seqlens=torch.tensor([0, 1, 33, 140, 147]))

    def attend(backend, qkv):
        return [backend.attend(qkv, batch, spec)]

    gradients.assert_gradients_match(ops, attend, [torch.randn(147, 10, head_dim)], rounded=[0])


def test_loss(ops):
    gradients.check_loss(ops)


@pytest.mark.parametrize("quant_type", BLOCK_FORMATS)
def test_dequantizing_stack(ops, quant_type):
    gate_up = pack(torch.randn(3, 2 * 41, 70).numpy(), quant_type, num_parts=2)
    expected = torch.from_numpy(unpack(gate_up)[2])
    assert torch.equal(DequantizingStack(gate_up, ops.dtype)[2], expected.to(ops.dtype))
