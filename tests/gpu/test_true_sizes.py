"""The kernels at real models' sizes, where a race would show. These tests need a real GPU."""

import pytest
import torch

from moekit.backends.cuda.ops import CudaOps
from moekit.backends.cuda.weights import CudaWeight, upload_lora_weights
from moekit.ops import PAGE_SIZE
from moekit.ops.batch import Batch, Chunk
from moekit.ops.interface import ExpertWeights, LoraWeights
from moekit.ops.kv_cache import KVCache, PageLayout
from moekit.ops.reference import REFERENCE
from moekit.ops.specs import AttentionSpec, RouterSpec
from moekit.quant import BLOCK_SIZE

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="too large for the interpreter"),
]

TOLERANCE = {"bf16": 0.008, "q8": 0.02, "q4": 0.02, "fp8": 0.08}


def random_weight(gpu, quant_type, *shape, gated=False):
    """Return a stack in the GPU's layout, and its float32 values for the reference.

    If it is `gated`, `shape` is that of one projection.
    """
    weight = CudaWeight.empty(quant_type, shape, gpu.device, gated)
    values = torch.randn(len(weight), weight.num_rows, shape[-1], device=gpu.device)
    values /= shape[-1] ** 0.5
    for index, matrix in enumerate(values):
        for part, rows in enumerate(matrix.chunk(weight.num_parts)):
            target = weight.row_slice(index, 0, len(rows), part)
            if weight.bits:
                blocks = rows.view(len(rows), -1, BLOCK_SIZE)
                max_code = 2 ** (weight.bits - 1) - 1
                scales = (blocks.abs().amax(2, keepdim=True) / max_code).half()
                codes = (blocks / scales).round()
                weight.write_quantized(target, codes.flatten(1).to(torch.int8), scales)
                blocks.copy_(codes * scales)
            else:
                weight.write_floats(target, rows)
    return weight, values


def random_experts(gpu, quant_type, num_experts, hidden_size, intermediate_size):
    """Return the same experts for the GPU's kernels and for the reference."""
    if quant_type == "fp8" and not gpu.has_fp8:
        pytest.skip("this GPU has no fp8")
    gate_up, gate_up_values = random_weight(
        gpu, quant_type, num_experts, intermediate_size, hidden_size, gated=True
    )
    down, down_values = random_weight(gpu, quant_type, num_experts, hidden_size, intermediate_size)
    return ExpertWeights(gate_up, down), ExpertWeights(gate_up_values, down_values)


def max_row_error(actual, expected):
    """Return the largest relative error of any row, so that one bad tile cannot hide in a mean."""
    return ((actual.float() - expected).norm(dim=1) / expected.norm(dim=1)).max().item()


@pytest.mark.parametrize("quant_type", TOLERANCE)
@pytest.mark.parametrize(
    ("num_experts", "top_k", "hidden_size", "intermediate_size"),
    [(4, 2, 4096, 14336), (128, 8, 2048, 768)],
    ids=["mixtral", "qwen3"],
)
def test_experts(gpu, quant_type, num_experts, top_k, hidden_size, intermediate_size):
    torch.manual_seed(0)
    ops = CudaOps(gpu, torch.bfloat16)
    router = torch.randn(num_experts, hidden_size, device=gpu.device) / 50
    weights, exact = random_experts(gpu, quant_type, num_experts, hidden_size, intermediate_size)
    for num_tokens in (1, 2, 7, 64, 600, 4096):
        x = torch.randn(num_tokens, hidden_size, device=gpu.device).bfloat16()
        routing = ops.route(x, router, RouterSpec(top_k))
        scores = REFERENCE.route(x, router, RouterSpec(top_k)).scores
        assert max_row_error(routing.scores, scores) < 1e-4
        expected = REFERENCE.experts(x.float(), exact, routing)
        actual = ops.experts(x, weights, routing)
        assert max_row_error(actual, expected) < TOLERANCE[quant_type], num_tokens
        assert all(torch.equal(ops.experts(x, weights, routing), actual) for _ in range(10))


@pytest.mark.parametrize(
    ("quant_type", "lora_rank"), [("fp8", 16), ("q8", 64), ("bf16", 8), ("q4", 256)]
)
def test_experts_with_lora(gpu, quant_type, lora_rank):
    def random_lora(in_features, out_features):
        return LoraWeights(
            torch.randn(4, lora_rank, in_features, device=gpu.device) / in_features**0.5,
            torch.randn(4, out_features, lora_rank, device=gpu.device) / lora_rank**0.5,
        )

    torch.manual_seed(0)
    ops = CudaOps(gpu, torch.bfloat16)
    router = torch.randn(4, 2048, device=gpu.device) / 50
    weights, exact = random_experts(gpu, quant_type, 4, 2048, 768)
    gate_up_lora, down_lora = random_lora(2048, 2 * 768), random_lora(768, 2048)
    exact = exact._replace(gate_up_lora=gate_up_lora, down_lora=down_lora)
    weights = weights._replace(
        gate_up_lora=upload_lora_weights(gate_up_lora, True, gpu.device, ops.dtype),
        down_lora=upload_lora_weights(down_lora, False, gpu.device, ops.dtype),
    )
    for num_tokens in (1, 16, 80, 600, 4096):
        x = torch.randn(num_tokens, 2048, device=gpu.device).bfloat16()
        routing = ops.route(x, router, RouterSpec(top_k=2))
        expected = REFERENCE.experts(x.float(), exact, routing)
        assert max_row_error(ops.experts(x, weights, routing), expected) < 2 * TOLERANCE[quant_type]


@pytest.mark.parametrize(
    ("num_heads", "num_kv_heads", "head_dim"), [(32, 8, 128), (16, 8, 64), (16, 16, 128)]
)
def test_attention(gpu, num_heads, num_kv_heads, head_dim):
    """A long prefill, two chunks on top of it, and then a decode, all over scattered pages."""
    torch.manual_seed(0)
    spec = AttentionSpec(0, num_heads, num_kv_heads, head_dim, head_dim**-0.5)
    length = 4096
    qkv_size = (num_heads + 2 * num_kv_heads) * head_dim
    qkv = torch.randn(length, qkv_size, device=gpu.device).bfloat16()
    whole = Batch.from_input_ids(torch.zeros(length, dtype=torch.int64, device=gpu.device))
    cos_sin = REFERENCE.rope_cos_sin(whole.positions, 0.9 ** torch.arange(head_dim // 2))
    expected = REFERENCE.attention(qkv.float(), cos_sin, whole, spec)

    pages = torch.randperm(length // PAGE_SIZE).tolist()
    layout = PageLayout((2 * num_kv_heads, PAGE_SIZE, head_dim), torch.bfloat16)
    memory = qkv.new_full((len(pages), layout.nbytes // 2), torch.nan)
    kv_cache = KVCache(memory.view(torch.uint8), [layout])
    for start, stop in ((0, 3500), (3500, 4090), (4090, 4095), (4095, 4096)):
        fields = vars(Batch.from_chunks([Chunk([0] * (stop - start), start, pages)]))
        indices = {name: t.to(gpu.device) for name, t in fields.items() if t is not None}
        batch = Batch(**indices, kv_cache=kv_cache)
        ops = CudaOps(gpu, torch.bfloat16, max_query_len=stop - start)
        actual = ops.attention(qkv[start:stop], cos_sin[start:stop], batch, spec)
        assert max_row_error(actual, expected[start:stop]) < 0.01
