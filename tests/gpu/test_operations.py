"""Each Triton operation gives the reference's result."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from checkpoints import relative_error
from packing import pack, unpack

from moekit.backends.cuda.device import HOPPER
from moekit.backends.cuda.kernels import configs, gemm, moe_permute
from moekit.backends.cuda.kernels.gemv import grouped_gemv
from moekit.backends.cuda.kernels.moe_permute import ExpertSelection, PermutedLayout
from moekit.backends.cuda.ops import CudaOps
from moekit.backends.cuda.weights import CudaWeight, upload_packed_matrix
from moekit.ops import PAGE_SIZE
from moekit.ops.batch import Batch, Chunk
from moekit.ops.interface import ExpertWeights, Routing
from moekit.ops.kv_cache import KVCache, PageLayout
from moekit.ops.reference import REFERENCE, reference_page_layout
from moekit.ops.specs import AttentionSpec, RouterSpec
from moekit.quant.formats import BLOCK_FORMATS

pytestmark = pytest.mark.slow

TOLERANCE = {"f32": 2e-6, "bf16": 0.006, "q8": 0.012, "q4": 0.012, "q4_1": 0.012, "fp8": 0.05}
QUANT_TYPES = list(TOLERANCE)


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def make_ops(gpu, quant_type, **options):
    if quant_type == "fp8" and not gpu.has_fp8:
        pytest.skip("this GPU has no fp8")
    return CudaOps(gpu, torch.float32 if quant_type == "f32" else torch.bfloat16, **options)


def random_weight(gpu, quant_type, *shape, gated=False, fp32_output=False):
    """Return a weight in the GPU's layout, and its float32 values for the reference.

    If it is `gated`, `shape` is that of one projection. Blocks go through the CPU's layout.
    """
    weight = CudaWeight.empty(quant_type, shape, gpu.device, gated, fp32_output)
    parts = [normal(*shape, seed=1 + part) / shape[-1] ** 0.5 for part in range(weight.num_parts)]
    values = torch.cat(parts, -2)
    for index, matrix in enumerate(values.view(-1, *values.shape[-2:])):
        if quant_type in BLOCK_FORMATS:
            packed = pack(matrix.numpy(), quant_type, weight.num_parts)
            upload_packed_matrix(packed.data[0], weight, index)
            matrix.copy_(torch.from_numpy(unpack(packed)))
        else:
            for part, rows in enumerate(matrix.chunk(weight.num_parts)):
                target = weight.row_slice(index, 0, len(rows), part)
                weight.write_floats(target, rows.to(gpu.device))
    return weight, values


def to_activation(ops, x):
    return None if x is None else x.to(ops.gpu.device, ops.dtype)


def is_close(actual, expected, tolerance):
    return relative_error(actual.float().cpu(), expected) < tolerance


@pytest.mark.parametrize("quant_type", QUANT_TYPES)
@pytest.mark.parametrize(("m", "k", "n"), [(1, 2500, 7), (2, 35, 10), (3, 96, 211), (70, 300, 136)])
def test_linear(each_gpu, quant_type, m, k, n):
    ops = make_ops(each_gpu, quant_type)
    x, bias = normal(m, k), normal(n)
    weight, values = random_weight(each_gpu, quant_type, n, k, fp32_output=n == 211)
    actual = ops.linear(to_activation(ops, x), weight, bias.to(each_gpu.device), 0.5)
    assert actual.dtype == (torch.float32 if weight.fp32_output else ops.dtype)
    assert is_close(actual, REFERENCE.linear(x, values, bias, 0.5), TOLERANCE[quant_type])


def test_fp8_accumulates_over_mixtrals_intermediate_size(gpu):
    """Hopper accumulates fp8 matmuls in less than float32's precision."""
    ops = make_ops(gpu, "fp8")
    x = normal(3, 14336)
    weight, values = random_weight(gpu, "fp8", 16, 14336)
    assert is_close(ops.linear(to_activation(ops, x), weight), x @ values.T, TOLERANCE["fp8"])


def check_experts(
    gpu, quant_type, ids, num_slots, hidden_size, intermediate_size, expert_map=None, shared=True
):
    """With `shared`, the result is added to another tensor, as if from a shared expert."""
    ops = make_ops(gpu, quant_type)
    x = normal(len(ids), hidden_size)
    add_to = normal(len(ids), hidden_size, seed=5) / 8 if shared else None
    gate_up, gate_up_values = random_weight(
        gpu, quant_type, num_slots, intermediate_size, hidden_size, gated=True
    )
    down, down_values = random_weight(gpu, quant_type, num_slots, hidden_size, intermediate_size)
    gates = normal(*ids.shape, seed=4).sigmoid().masked_fill(ids < 0, torch.nan)
    weights = ExpertWeights(gate_up_values, down_values, expert_map)
    expected = REFERENCE.experts(x, weights, Routing(ids, gates, None), add_to)

    weights = ExpertWeights(
        gate_up, down, None if expert_map is None else expert_map.to(gpu.device)
    )
    routing = Routing(ids.to(gpu.device), gates.to(gpu.device), None)
    actual = ops.experts(to_activation(ops, x), weights, routing, to_activation(ops, add_to))
    assert is_close(actual, expected, 2 * TOLERANCE[quant_type])


def random_ids(num_tokens, num_experts, top_k):
    return normal(num_tokens, num_experts, seed=3).topk(top_k).indices


@pytest.mark.parametrize("quant_type", QUANT_TYPES)
@pytest.mark.parametrize("num_tokens", [2, 13])
def test_experts(each_gpu, quant_type, num_tokens):
    ids = random_ids(num_tokens, 5, 2)
    check_experts(each_gpu, quant_type, ids, 5, hidden_size=40, intermediate_size=24)


@pytest.mark.parametrize(
    ("for_hopper", "quant_type", "config"),
    [
        (table is configs.HOPPER_GEMM_CONFIGS, quant_type, config)
        for table in (configs.HOPPER_GEMM_CONFIGS, configs.DEFAULT_GEMM_CONFIGS)
        for quant_type in QUANT_TYPES
        for config in table["quantized" if quant_type in BLOCK_FORMATS else quant_type].values()
    ],
)
def test_every_gemm_config(gpu, gpus, for_hopper, quant_type, config, monkeypatch):
    monkeypatch.setattr("moekit.backends.cuda.ops.get_gemm_config", lambda *_: config)
    monkeypatch.setattr(gemm, "shrink_config_for_occupancy", lambda config, *_: config)
    if for_hopper and gpu.capability != HOPPER:
        pytest.skip("this config is for Hopper")
    gpu = gpus[0] if for_hopper else gpus[1]
    check_experts(gpu, quant_type, random_ids(5, 2, 1), 2, hidden_size=272, intermediate_size=144)


@pytest.mark.parametrize(
    "ids",
    [
        torch.full((40, 1), 58),
        torch.tensor([[0, 59]] * 3),
        random_ids(9, 60, 4),
        torch.tensor([[3, -1], [-1, -1], [-1, 7], [7, 3]]),
        torch.tensor([[-1, 7]]),
        torch.full((3, 2), -1),
    ],
    ids=["one takes all", "most are empty", "random", "skips", "one token skips", "all skipped"],
)
def test_uneven_routing_over_60_experts(gpu, ids, monkeypatch):
    monkeypatch.setattr(moe_permute, "SORT_CHUNK_SIZE", 32)
    check_experts(gpu, "f32", ids, 60, hidden_size=24, intermediate_size=8)


def test_more_tiles_than_group_size_m(gpu):
    ids = random_ids(12, 11, 4)
    check_experts(gpu, "bf16", ids, 11, hidden_size=136, intermediate_size=72, shared=False)


@pytest.mark.parametrize("num_tokens", [1, 6])
def test_expert_map(gpu, num_tokens):
    ids = random_ids(num_tokens, 4, 3)
    expert_map = torch.tensor([2, -1, 0, 1])
    check_experts(gpu, "f32", ids, 3, hidden_size=24, intermediate_size=8, expert_map=expert_map)


@pytest.mark.parametrize("quant_type", ["q8", "bf16"])
@pytest.mark.parametrize("num_tokens", [1, 3])
def test_weights_past_two_to_the_31(gpus, gpu, quant_type, num_tokens):
    """Only the last expert is written, so the rest of the stack takes no memory on a CPU."""
    torch.use_deterministic_algorithms(False)
    ops = make_ops(gpus[1], quant_type)
    num_experts = 2**31 // (16 * 128) + 2
    x = normal(num_tokens, 128)
    weight, values = random_weight(gpu, quant_type, 16, 128)
    stack = CudaWeight.empty(quant_type, (num_experts, 16, 128), gpu.device)
    stack.values[-16:] = weight.values
    if quant_type in BLOCK_FORMATS:
        stack.scales[-16:] = weight.scales
    ids = torch.full((num_tokens, 1), num_experts - 1, device=gpu.device)
    if num_tokens == 1:
        selection = ExpertSelection(ids, None, num_experts)
        actual = grouped_gemv(to_activation(ops, x), stack, ops.dtype, selection)
    else:
        layout = PermutedLayout(None, ids[0].int(), torch.ones_like(ids[0]).int())
        config = configs.get_gemm_config(ops.gpu, quant_type, num_tokens)
        actual = gemm.grouped_gemm(ops.gpu, config, to_activation(ops, x), stack, ops.dtype, layout)
    assert is_close(actual, x @ values.T, TOLERANCE[quant_type])


def test_rows_past_two_to_the_31(gpu):
    """The tiles are so tall that the second expert's rows start 2^31 elements in."""
    torch.use_deterministic_algorithms(False)
    x = normal(3, 128).to(gpu.device, torch.bfloat16)
    selection = ExpertSelection(torch.tensor([[0], [1], [1]], device=gpu.device), None, 2)
    rows, layout = moe_permute.permute_tokens(x, selection, 2, block_m=2**24)
    assert layout.row_indices.tolist() == [0, 2**24, 2**24 + 1]
    gates = torch.ones(3, 1, device=gpu.device)
    assert torch.equal(moe_permute.unpermute_tokens(rows, selection, 2, layout, gates, None), x)


@pytest.mark.parametrize(
    ("num_tokens", "num_experts", "top_k"), [(1, 8, 2), (9, 60, 4), (8, 16, 2), (3, 1, 1)]
)
@pytest.mark.parametrize(("scoring", "renormalize"), [("softmax", True), ("sigmoid", False)])
def test_route(gpu, num_tokens, num_experts, top_k, scoring, renormalize):
    ops = make_ops(gpu, "bf16")
    spec = RouterSpec(top_k, scoring, renormalize)
    x = normal(num_tokens, 50).bfloat16()
    router = normal(num_experts, 50, seed=1) / 5
    half = num_experts // 2
    router[half:] = router[: num_experts - half].clone()  # Every expert ties with another.
    actual = ops.route(to_activation(ops, x), router.to(gpu.device), spec)
    expected = REFERENCE.route(x, router, spec)
    assert torch.equal(actual.ids.cpu(), expected.ids)
    assert torch.allclose(actual.gates.cpu(), expected.gates, atol=3e-6)
    assert torch.allclose(actual.scores.cpu(), expected.scores, atol=3e-6)


def test_padding_selects_no_expert(gpu):
    ops = make_ops(gpu, "f32", num_actual_tokens=torch.tensor([3], device=gpu.device))
    x = normal(6, 20).to(gpu.device)
    x[4] = torch.nan
    router = normal(8, 20, seed=1).to(gpu.device)
    ids = ops.route(x, router, RouterSpec(top_k=2)).ids
    assert torch.equal(ids[:3], REFERENCE.route(x[:3], router, RouterSpec(top_k=2)).ids)
    assert (ids[3:] == -1).all()


@pytest.mark.parametrize("quant_type", ["f32", "bf16", "q8"])
def test_embed_and_add_rms_norm(gpu, quant_type):
    ops = make_ops(gpu, quant_type)
    ids = torch.tensor([69, 0, 5])
    norm = normal(50)
    table, values = random_weight(gpu, quant_type, 70, 50)
    residual = ops.embed(ids.to(gpu.device), table, 3.0)
    expected_residual = REFERENCE.embed(ids, values, 3.0)
    for hidden in (None, normal(3, 50)):
        actual = ops.add_rms_norm(
            residual, to_activation(ops, hidden), 0.5, norm.to(gpu.device), 0.1
        )
        expected = REFERENCE.add_rms_norm(expected_residual, hidden, 0.5, norm, 0.1)
        for pair in zip(actual, expected, strict=True):
            assert is_close(*pair, TOLERANCE[quant_type])
    assert not ops.embed(torch.tensor([-1, 70], device=gpu.device), table, 1.0).any()


SPEC = AttentionSpec(layer=1, num_heads=6, num_kv_heads=2, head_dim=24, scale=0.3, norm_eps=1e-6)


def as_kv_cache(values, layout):
    """Return a KV cache that shares the memory of `values`, which is `[pages, layers, ...]`."""
    return KVCache(values.flatten(1).view(torch.uint8), [layout] * values.shape[1])


@pytest.mark.parametrize(
    ("quant_type", "changes", "qk_norm", "num_sms", "max_query_len"),
    [
        ("f32", {}, None, 1, 1),
        ("f32", {"clip_qkv": 0.8}, "projection", 12, 100),
        ("f32", {"sliding_window": 65, "num_kv_heads": 6}, "head", 12, 1),
        ("f32", {"sliding_window": 3, "num_heads": 20, "num_kv_heads": 1, "head_dim": 2}, None, 1,
         100),
        ("bf16", {"num_heads": 8, "head_dim": 64}, None, 12, 100),
    ],
)  # fmt: skip
def test_attention(gpu, quant_type, changes, qk_norm, num_sms, max_query_len):
    """Prefill chunks and decodes share steps, over scattered pages that hold earlier tokens."""
    spec = SPEC._replace(**changes)
    head_dim = spec.head_dim
    ops = make_ops(replace(gpu, num_sms=num_sms), quant_type, max_query_len=max_query_len)
    norms = gpu_norms = None
    if qk_norm:
        heads = (spec.num_heads, spec.num_kv_heads) if qk_norm == "projection" else (1, 1)
        norms = tuple(normal(n * head_dim, seed=n * head_dim) for n in heads)
        gpu_norms = tuple(norm.to(gpu.device) for norm in norms)
    inv_freq = 0.7 ** torch.arange(head_dim // 2)
    page_tables = [[7, 2, 5], [0, 6], [3], [1, 4]]
    starts = [150, 55, 0, 63]

    history = normal(8, 2, PAGE_SIZE, 2 * spec.num_kv_heads, head_dim, seed=9).to(ops.dtype)
    layout = reference_page_layout(spec.cache, torch.float32)
    reference_cache = as_kv_cache(history.to(torch.float32, copy=True), layout)
    # Positions that have not been written hold NaN, so reading one spoils the result.
    for start, pages in zip(starts, page_tables, strict=True):
        for position in range(start, PAGE_SIZE * len(pages)):
            history[pages[position // PAGE_SIZE], :, position % PAGE_SIZE] = torch.nan
    layout = PageLayout((2 * spec.num_kv_heads, PAGE_SIZE, head_dim), ops.dtype)
    gpu_cache = as_kv_cache(history.transpose(2, 3).contiguous().to(gpu.device), layout)

    for lengths in ([1, 23, 3, 1], [2, 1, 1, 1]):
        chunks = [
            Chunk([0] * length, start, pages)
            for length, start, pages in zip(lengths, starts, page_tables, strict=True)
        ]
        starts = np.add(starts, lengths).tolist()
        batch = Batch.from_chunks(chunks, reference_cache)
        qkv_size = (spec.num_heads + 2 * spec.num_kv_heads) * head_dim
        qkv = normal(sum(lengths), qkv_size, seed=sum(lengths))
        cos_sin = REFERENCE.rope_cos_sin(batch.positions, inv_freq)
        expected = REFERENCE.attention(qkv, cos_sin, batch, spec, norms)

        indices = {name: t.to(gpu.device) for name, t in vars(batch).items() if torch.is_tensor(t)}
        gpu_batch = Batch(**indices, kv_cache=gpu_cache)
        actual = ops.attention(
            to_activation(ops, qkv), cos_sin.to(gpu.device), gpu_batch, spec, gpu_norms
        )
        assert is_close(actual, expected, 2 * TOLERANCE[quant_type])
