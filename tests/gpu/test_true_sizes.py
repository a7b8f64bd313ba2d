"""The kernels at real models' sizes, where a race would show. These tests need a real GPU."""

import pytest
import torch

from moekit.backends.cuda.kernels.kv_cache import get_kv_cache_shape
from moekit.backends.cuda.ops import CudaOps
from moekit.backends.cuda.weights import CudaWeight, upload_lora_weights
from moekit.ops import PAGE_SIZE
from moekit.ops.batch import Batch, Chunk
from moekit.ops.interface import AttentionSpec, ExpertWeights, LoraWeights
from moekit.ops.reference import REFERENCE
from moekit.quant import BLOCK_SIZE, QUANT_BITS

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="too large for the interpreter"),
]

TOLERANCE = {"bf16": 0.008, "q8": 0.02, "q4": 0.02, "fp8": 0.08}


def weight(gpu, kind, *shape, swiglu=False):
    """Packed for the GPU, and then the float32 values of each half."""
    packed, halves = CudaWeight.empty(kind, shape, gpu.device, swiglu, False), []
    for is_up in range(1 + swiglu):
        values = torch.randn(shape, device=gpu.device) / shape[-1] ** 0.5
        for index, matrix in enumerate(values.view(-1, *shape[-2:])):
            rows = packed.row_slice(index, 0, shape[-2], is_up)
            if kind in QUANT_BITS:
                blocks = matrix.view(len(matrix), -1, BLOCK_SIZE)
                scales = (blocks.abs().amax(2, True) / (2 ** (QUANT_BITS[kind] - 1) - 1)).half()
                levels = (blocks / scales).round()
                packed.write_quantized(rows, levels.flatten(1).to(torch.int8), scales)
                blocks.copy_(levels * scales)
            else:
                packed.write_floats(rows, matrix)
        halves.append(values)
    return packed, *halves


def worst_row(ours, expected):
    """The largest relative error of any row, so that one bad tile cannot hide in a mean."""
    return ((ours.float() - expected).norm(dim=1) / expected.norm(dim=1)).max().item()


@pytest.mark.parametrize("kind", TOLERANCE)
@pytest.mark.parametrize(
    ("experts", "chosen", "width", "hidden"),
    [(4, 2, 4096, 14336), (128, 8, 2048, 768)],
    ids=["mixtral", "qwen3"],
)
def test_experts(gpu, kind, experts, chosen, width, hidden):
    if kind == "fp8" and not gpu.has_fp8:
        pytest.skip("this GPU has no fp8")
    torch.manual_seed(0)
    ops, router = CudaOps(gpu, torch.bfloat16), torch.randn(experts, width, device=gpu.device) / 50
    gate_up, gate, up = weight(gpu, kind, experts, hidden, width, swiglu=True)
    packed_down, down = weight(gpu, kind, experts, width, hidden)
    weights = ExpertWeights(gate_up, gate_up, packed_down)
    for tokens in (1, 2, 7, 64, 600, 4096):
        x = torch.randn(tokens, width, device=gpu.device).bfloat16()
        routing = ops.route(x, router, chosen, "softmax", True)
        scores = REFERENCE.route(x, router, chosen, "softmax", True).scores
        assert worst_row(routing.scores, scores) < 1e-4
        expected = REFERENCE.experts(x.float(), ExpertWeights(gate, up, down), routing)
        ours = ops.experts(x, weights, routing)
        assert worst_row(ours, expected) < TOLERANCE[kind], tokens
        assert all(torch.equal(ops.experts(x, weights, routing), ours) for _ in range(10))


@pytest.mark.parametrize(("kind", "rank"), [("fp8", 16), ("q8", 64), ("bf16", 8), ("q4", 256)])
def test_experts_with_an_adapter(gpu, kind, rank):
    if kind == "fp8" and not gpu.has_fp8:
        pytest.skip("this GPU has no fp8")
    torch.manual_seed(0)
    ops, router = CudaOps(gpu, torch.bfloat16), torch.randn(4, 2048, device=gpu.device) / 50
    gate_up, gate, up = weight(gpu, kind, 4, 768, 2048, swiglu=True)
    packed_down, down = weight(gpu, kind, 4, 2048, 768)
    sites = {"gate_up": (2048, 2 * 768), "down": (768, 2048)}
    factors = {
        site: LoraWeights(
            torch.randn(4, rank, inputs, device=gpu.device) / inputs**0.5,
            torch.randn(4, outputs, rank, device=gpu.device) / rank**0.5,
        )
        for site, (inputs, outputs) in sites.items()
    }
    uploaded = [upload_lora_weights(*each, gpu.device, ops.dtype) for each in factors.items()]
    for tokens in (1, 16, 80, 600, 4096):
        x = torch.randn(tokens, 2048, device=gpu.device).bfloat16()
        routing = ops.route(x, router, 2, "softmax", True)
        exact = ExpertWeights(gate, up, down, None, *factors.values())
        ours = ops.experts(
            x, ExpertWeights(gate_up, gate_up, packed_down, None, *uploaded), routing
        )
        assert worst_row(ours, REFERENCE.experts(x.float(), exact, routing)) < 2 * TOLERANCE[kind]


@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(32, 8, 128), (16, 8, 64), (16, 16, 128)])
def test_attention(gpu, heads, kv_heads, size):
    """A long prefill, a chunk on top of it, and then decoding, over scattered pages."""
    torch.manual_seed(0)
    spec, length = AttentionSpec(0, heads, kv_heads, size, size**-0.5), 4096
    qkv = torch.randn(length, (heads + 2 * kv_heads) * size, device=gpu.device).bfloat16()
    whole = Batch.from_input_ids(torch.zeros(length, dtype=torch.int64, device=gpu.device))
    rotations = REFERENCE.rope_cos_sin(whole.positions, 0.9 ** torch.arange(size // 2))
    expected = REFERENCE.attention(qkv.float(), rotations, whole, spec)

    pages = torch.randperm(length // PAGE_SIZE).tolist()
    cache = qkv.new_empty(get_kv_cache_shape(len(pages), 1, kv_heads, size))
    for start, stop in ((0, 3500), (3500, 4090), (4090, 4095), (4095, 4096)):
        fields = vars(Batch.from_chunks([Chunk([0] * (stop - start), start, pages)], cache))
        batch = Batch(**{name: v.to(gpu.device) for name, v in fields.items() if v is not None})
        ops, rows = CudaOps(gpu, torch.bfloat16, stop - start), slice(start, stop)
        ours = ops.attention(qkv[rows], rotations[rows], batch, spec)
        assert worst_row(ours, expected[rows]) < 0.01
