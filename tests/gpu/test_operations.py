"""Each Triton operation against the reference."""

import dataclasses

import numpy as np
import pytest
import torch
from checkpoints import error_of
from packing import pack, unpack

from moekit.backends.cuda.kernels import configs, gemm, moe_permute
from moekit.backends.cuda.kernels.gemv import grouped_gemv
from moekit.backends.cuda.kernels.kv_cache import get_kv_cache_shape
from moekit.backends.cuda.ops import CudaOps
from moekit.backends.cuda.weights import CudaWeight, upload_packed_matrix
from moekit.ops import PAGE_SIZE
from moekit.ops.batch import Batch, Chunk
from moekit.ops.interface import AttentionSpec, ExpertWeights, Routing
from moekit.ops.reference import REFERENCE
from moekit.quant import QUANT_BITS

pytestmark = pytest.mark.slow

TOLERANCE = {"f32": 2e-6, "bf16": 0.006, "q8": 0.012, "q4": 0.012, "q4m": 0.012, "fp8": 0.05}
KINDS = list(TOLERANCE)


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def kernels(gpu, kind, **options):
    if kind == "fp8" and not gpu.has_fp8:
        pytest.skip("this GPU has no fp8")
    return CudaOps(gpu, torch.float32 if kind == "f32" else torch.bfloat16, **options)


def weight(gpu, kind, *shape, swiglu=False, precise=False):
    """Packed for the GPU, and then the values of each half as the CPU's unpacking gives them."""
    packed, halves = CudaWeight.empty(kind, shape, gpu.device, swiglu, precise), []
    for is_up in range(1 + swiglu):
        values = normal(*shape, seed=1 + is_up) / shape[-1] ** 0.5
        for index, matrix in enumerate(values.view(-1, *shape[-2:])):
            rows = packed.row_slice(index, 0, shape[-2], is_up)
            if kind in QUANT_BITS:
                panels = pack(matrix.numpy(), kind)
                upload_packed_matrix(panels.data[0], packed, index, is_up)
                matrix.copy_(torch.from_numpy(unpack(panels)))
            else:
                packed.write_floats(rows, matrix.to(gpu.device))
        halves.append(values)
    return packed, *halves


def moved(ops, *values):
    """On the GPU. Matrices of floats become activations."""
    return [v if v is None else v.to(ops.gpu.device, ops.dtype) for v in values]


def close(ours, expected, tolerance):
    return error_of(ours.float().cpu(), expected) < tolerance


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("rows", "width", "outputs"), [(1, 2500, 7), (2, 35, 10), (3, 96, 211), (70, 300, 136)]
)
def test_linear(each_gpu, kind, rows, width, outputs):
    ops, x, bias = kernels(each_gpu, kind), normal(rows, width), normal(outputs)
    packed, w = weight(each_gpu, kind, outputs, width, precise=outputs == 211)
    ours = ops.linear(*moved(ops, x), packed, bias.to(each_gpu.device), 0.5)
    assert ours.dtype == (torch.float32 if packed.fp32_output else ops.dtype)
    assert close(ours, REFERENCE.linear(x, w, bias, 0.5), TOLERANCE[kind])


def test_fp8_sums_over_mixtrals_width(gpu):
    """Hopper adds fp8 products in less than float32's precision."""
    ops, x, (packed, w) = kernels(gpu, "fp8"), normal(3, 14336), weight(gpu, "fp8", 16, 14336)
    assert close(ops.linear(*moved(ops, x), packed), x @ w.T, TOLERANCE["fp8"])


def experts_agree(gpu, kind, ids, matrices, slots=None, width=72, hidden=40, shared=True):
    ops, tokens = kernels(gpu, kind), len(ids)
    x, onto = normal(tokens, width), normal(tokens, width, seed=5) / 8 if shared else None
    gate_up, gate, up = weight(gpu, kind, matrices, hidden, width, swiglu=True)
    packed_down, down = weight(gpu, kind, matrices, width, hidden)
    gates = normal(*ids.shape, seed=4).sigmoid().masked_fill(ids < 0, torch.nan)
    expected = REFERENCE.experts(
        x, ExpertWeights(gate, up, down, slots), Routing(ids, gates, None), onto
    )

    table = slots if slots is None else slots.to(gpu.device)
    weights = ExpertWeights(gate_up, gate_up, packed_down, table)
    routing = Routing(ids.to(gpu.device), gates.to(gpu.device), None)
    (x, onto) = moved(ops, x, onto)
    return close(ops.experts(x, weights, routing, onto), expected, 2 * TOLERANCE[kind])


def random_ids(tokens, experts, chosen):
    return normal(tokens, experts, seed=3).topk(chosen).indices


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("tokens", [2, 13])
def test_experts(each_gpu, kind, tokens):
    assert experts_agree(each_gpu, kind, random_ids(tokens, 5, 2), 5, width=40, hidden=24)


@pytest.mark.parametrize(
    ("table", "kind", "tile"),
    [
        (table, kind, tile)
        for table, kinds in enumerate((configs.HOPPER_GEMM_CONFIGS, configs.DEFAULT_GEMM_CONFIGS))
        for kind in KINDS
        for tile in kinds["blocks" if kind in QUANT_BITS else kind].values()
    ],
)
def test_every_tile(gpu, chips, table, kind, tile, monkeypatch):
    monkeypatch.setattr("moekit.backends.cuda.ops.get_gemm_config", lambda *_: tile)
    monkeypatch.setattr(gemm, "shrink_config_for_occupancy", lambda tile, *_: tile)
    if table == 0 and gpu.capability != (9, 0):
        pytest.skip("these tiles are for Hopper")
    assert experts_agree(chips[table], kind, random_ids(5, 2, 1), 2, width=272, hidden=144)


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
    ids=["one takes all", "most are empty", "spread", "skips", "one token skips", "nobody"],
)
def test_uneven_routing_over_60_experts(gpu, ids, monkeypatch):
    monkeypatch.setattr(moe_permute, "SORT_CHUNK_SIZE", 32)
    assert experts_agree(gpu, "f32", ids, 60, width=24, hidden=8)


def test_more_tiles_than_a_band(gpu):
    assert experts_agree(gpu, "bf16", random_ids(12, 11, 4), 11, width=136, hidden=72, shared=False)


@pytest.mark.parametrize("tokens", [1, 6])
def test_table_of_slots(gpu, tokens):
    assert experts_agree(
        gpu, "f32", random_ids(tokens, 4, 3), 3, torch.tensor([2, -1, 0, 1]), 24, 8
    )


@pytest.mark.parametrize("kind", ["q8", "bf16"])
@pytest.mark.parametrize("tokens", [1, 3])
def test_weights_past_two_to_the_31(chips, gpu, kind, tokens):
    """Only the last expert is written, so the rest of the stack takes no memory on a CPU."""
    torch.use_deterministic_algorithms(False)
    ops, count, x = kernels(chips[1], kind), 2**31 // (16 * 128) + 2, normal(tokens, 128)
    small, w = weight(gpu, kind, 16, 128)
    stack = CudaWeight.empty(kind, (count, 16, 128), gpu.device, False, False)
    stack.values[-16:] = small.values
    if kind in QUANT_BITS:
        stack.scales[-16:] = small.scales
    last = torch.full((tokens, 1), count - 1, device=gpu.device)
    if tokens == 1:
        ours = grouped_gemv(
            *moved(ops, x), stack, ops.dtype, moe_permute.ExpertSelection(last, None, count)
        )
    else:
        groups = moe_permute.PermutedLayout(None, last[0].int(), torch.ones_like(last[0]).int())
        tile = configs.get_gemm_config(ops.gpu, kind, tokens)
        ours = gemm.grouped_gemm(ops.gpu, tile, *moved(ops, x), stack, ops.dtype, groups)
    assert close(ours, x @ w.T, TOLERANCE[kind])


def test_rows_past_two_to_the_31(chips, gpu):
    """Two experts' tiles lie so far apart that the second's rows start past 2^31 values."""
    torch.use_deterministic_algorithms(False)
    x, ids = normal(3, 128), torch.tensor([[0], [1], [1]], device=gpu.device)
    choices, (rows,) = moe_permute.ExpertSelection(ids, None, 2), moved(kernels(gpu, "bf16"), x)
    copies, groups = moe_permute.permute_tokens(rows, choices, 2, tile_rows=2**24)
    assert groups.row_indices.tolist() == [0, 2**24, 2**24 + 1]
    gates = torch.ones(3, 1, device=gpu.device)
    assert torch.equal(moe_permute.unpermute_tokens(copies, choices, 2, groups, gates, None), rows)


@pytest.mark.parametrize(
    ("tokens", "experts", "chosen"), [(1, 8, 2), (9, 60, 4), (8, 16, 2), (3, 1, 1)]
)
@pytest.mark.parametrize(("scoring", "renormalise"), [("softmax", True), ("sigmoid", False)])
def test_route(gpu, tokens, experts, chosen, scoring, renormalise):
    ops, x, w = kernels(gpu, "bf16"), normal(tokens, 50).bfloat16(), normal(experts, 50, seed=1) / 5
    w[experts // 2 :] = w[: experts - experts // 2].clone()  # every expert ties with another
    ours = ops.route(*moved(ops, x), w.to(gpu.device), chosen, scoring, renormalise)
    expected = REFERENCE.route(x, w, chosen, scoring, renormalise)
    assert torch.equal(ours.ids.cpu(), expected.ids)
    for values, others in zip(ours[1:], expected[1:], strict=True):
        assert torch.allclose(values.cpu(), others, atol=3e-6)


def test_padding_wakes_no_expert(gpu):
    ops = kernels(gpu, "f32", num_actual_tokens=torch.tensor([3], device=gpu.device))
    x, w = moved(ops, normal(6, 20), normal(8, 20, seed=1))
    x[4] = torch.nan
    ids = ops.route(x, w, 2, "softmax", True).ids
    assert torch.equal(ids[:3], REFERENCE.route(x[:3], w, 2, "softmax", True).ids)
    assert (ids[3:] == -1).all()


@pytest.mark.parametrize("kind", ["f32", "bf16", "q8"])
def test_embed_and_add_norm(gpu, kind):
    ops, ids, gain, branch = kernels(gpu, kind), torch.tensor([69, 0, 5]), normal(50), normal(3, 50)
    packed, table = weight(gpu, kind, 70, 50)
    stream, expected = ops.embed(ids.to(gpu.device), packed, 3.0), REFERENCE.embed(ids, table, 3.0)
    for added in (None, branch):
        ours = ops.add_rms_norm(stream, *moved(ops, added), 0.5, gain.to(gpu.device), 0.1)
        theirs = REFERENCE.add_rms_norm(expected, added, 0.5, gain, 0.1)
        assert all(close(a, b, TOLERANCE[kind]) for a, b in zip(ours, theirs, strict=True))
    assert not ops.embed(torch.tensor([-1, 70], device=gpu.device), packed, 1.0).any()


SPEC = AttentionSpec(layer=1, num_heads=6, num_kv_heads=2, head_dim=24, scale=0.3, norm_eps=1e-6)


@pytest.mark.parametrize(
    ("kind", "changes", "norm", "multiprocessors", "longest"),
    [
        ("f32", {}, None, 1, 1),
        ("f32", {"clip_qkv": 0.8}, "projection", 12, 100),
        ("f32", {"sliding_window": 65, "num_kv_heads": 6}, "head", 12, 1),
        (
            "f32",
            {"sliding_window": 3, "num_heads": 20, "num_kv_heads": 1, "head_dim": 2},
            None,
            1,
            100,
        ),
        ("bf16", {"num_heads": 8, "head_dim": 64}, None, 12, 100),
    ],
)
def test_attention(gpu, kind, changes, norm, multiprocessors, longest):
    """Chunks of prefill and decode share steps, over scattered pages with a history."""
    spec, gpu = SPEC._replace(**changes), dataclasses.replace(gpu, num_sms=multiprocessors)
    ops, size = kernels(gpu, kind, max_query_len=longest), spec.head_dim
    lengths = [
        (h * size if norm == "projection" else size) for h in (spec.num_heads, spec.num_kv_heads)
    ]
    norms = norm and tuple(normal(length, seed=length) for length in lengths)
    frequencies, pages = 0.7 ** torch.arange(size // 2), [[7, 2, 5], [0, 6], [3], [1, 4]]

    reference_cache = (
        normal(8, 2, PAGE_SIZE, 2 * spec.num_kv_heads, size, seed=9).to(ops.dtype).float()
    )
    cache = reference_cache.transpose(2, 3).to(gpu.device, ops.dtype).contiguous()
    assert cache.shape == get_kv_cache_shape(8, 2, spec.num_kv_heads, size)
    starts = [150, 55, 0, 63]
    for start, owned in zip(starts, pages, strict=True):
        for position in range(start, PAGE_SIZE * len(owned)):
            cache[owned[position // PAGE_SIZE], :, :, position % PAGE_SIZE] = torch.nan

    for counts in ([1, 23, 3, 1], [2, 1, 1, 1]):
        chunks = [Chunk([0] * n, s, p) for n, s, p in zip(counts, starts, pages, strict=True)]
        batch, starts = Batch.from_chunks(chunks, reference_cache), np.add(starts, counts).tolist()
        qkv = normal(sum(counts), (spec.num_heads + 2 * spec.num_kv_heads) * size, seed=sum(counts))
        angles = REFERENCE.rope_cos_sin(batch.positions, frequencies)
        expected = REFERENCE.attention(qkv, angles, batch, spec, norms)

        there = Batch(
            **{name: v.to(gpu.device) for name, v in vars(batch).items() if v is not None}
            | {"kv_cache": cache}
        )
        gains = norms and tuple(gain.to(gpu.device) for gain in norms)
        ours = ops.attention(*moved(ops, qkv), angles.to(gpu.device), there, spec, gains)
        assert close(ours, expected, 2 * TOLERANCE[kind])
