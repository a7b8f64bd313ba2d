"""Checks each CPU operation against the reference, and the rules of graph capture."""

import dataclasses
import threading
import time

import numpy as np
import psutil
import pytest
import torch
from checkpoints import relative_error
from hypothesis import given, settings
from hypothesis import strategies as st
from packing import pack, unpack

from moekit.backends.cpu.buffers import aligned_zeros
from moekit.backends.cpu.graph import CpuGraph
from moekit.backends.cpu.ops import get_page_layout
from moekit.ops.batch import Batch, Chunk
from moekit.ops.interface import ExpertWeights, Routing
from moekit.ops.kv_cache import KVCache
from moekit.ops.reference import REFERENCE, reference_page_layout
from moekit.ops.specs import AttentionSpec, CacheSpec, RouterSpec
from moekit.quant.formats import BLOCK_FORMATS

INT8_TOLERANCE = 0.015
"""This is the error that quantising a matmul's activations may cause."""

TINY_CACHE = CacheSpec("kv", num_kv_heads=1, key_dim=2, value_dim=2)


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def random_weight(*shape, quant_type="q8", seed=1, num_parts=1):
    return pack((normal(*shape, seed=seed) / shape[-1] ** 0.5).numpy(), quant_type, num_parts)


def dequantize(weight):
    return torch.from_numpy(unpack(weight))


def allocate_kv_cache(num_pages, layout):
    return KVCache(torch.from_numpy(aligned_zeros((num_pages, layout.nbytes), np.uint8)), [layout])


class Harness:
    """Runs `step(ops, batch, x, convert)` both as a `CpuGraph` and on the reference.

    The step gets the rows of `x` that its token ids select. `convert` puts a packed weight into
    the format that `ops` takes.
    """

    def __init__(self, step, x, cache_spec=TINY_CACHE, num_threads=3):
        table = random_weight(*x.shape)

        def forward(batch, ops, convert):
            rows = ops.embed(batch.input_ids, convert(table), 1.0)
            ops.host_callback(lambda rows: rows.copy_(x[self.ids]), rows)
            return step(ops, batch, rows, convert)

        self.kv_cache = allocate_kv_cache(64, get_page_layout(cache_spec))
        self.kv_cache.pages.fill_(255)  # A kernel that reads what it has not written gets NaN.
        self.reference_cache = allocate_kv_cache(
            64, reference_page_layout(cache_spec, torch.float32)
        )
        self.graph = CpuGraph(
            lambda batch, ops: (forward(batch, ops, lambda weight: weight),),
            self.kv_cache,
            max_num_tokens=512,
            num_threads=num_threads,
        )
        self._reference = lambda batch: forward(batch, REFERENCE, dequantize)

    def replay(self, *chunks):
        self.ids = [token for chunk in chunks for token in chunk.token_ids]
        return torch.tensor(next(self.graph(Batch.from_chunks(chunks, self.kv_cache))))

    def __call__(self, *chunks):
        """Return the graph's result, and then the reference's."""
        actual = self.replay(*chunks)
        return actual, self._reference(Batch.from_chunks(chunks, self.reference_cache))


def run_both(step, x):
    return Harness(step, x)(Chunk(range(len(x)), 0, range(8)))


@settings(max_examples=25)
@given(
    num_tokens=st.integers(1, 450),
    in_features=st.integers(8, 200),
    out_features=st.integers(2, 200),
    quant_type=st.sampled_from([*BLOCK_FORMATS]),
)
def test_linear(num_tokens, in_features, out_features, quant_type):
    weight = random_weight(out_features, in_features, quant_type=quant_type)
    bias = normal(out_features)

    def step(ops, batch, x, convert):
        return ops.linear(x, convert(weight), bias, 0.5)

    assert relative_error(*run_both(step, normal(num_tokens, in_features))) < INT8_TOLERANCE


@pytest.mark.parametrize("hidden_size", [2, 31, 32, 100])
def test_embed_add_rms_norm_and_select_rows(hidden_size):
    table = random_weight(70, hidden_size)
    norm_weight = normal(hidden_size)

    def step(ops, batch, x, convert):
        embedded = ops.embed(batch.input_ids, convert(table), 12.0)
        residual, normed = ops.add_rms_norm(x, embedded, 0.3, norm_weight, 1e-5)
        _, normed = ops.add_rms_norm(residual, normed, 1.0, norm_weight, 1e-2)
        return ops.select_rows(normed, batch.logits_indices)

    harness = Harness(step, normal(70, hidden_size))
    actual, expected = harness(Chunk(range(60), 0, [0], num_logits=7), Chunk([69], 0, [1]))
    assert actual.shape == (8, hidden_size)
    assert relative_error(actual, expected) < 1e-6


@pytest.mark.parametrize(("num_experts", "top_k"), [(1, 1), (4, 4), (8, 2), (60, 4), (128, 8)])
@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize("renormalize", [True, False])
def test_route(num_experts, top_k, scoring, renormalize):
    router = normal(num_experts, 50, seed=1) / 3
    spec = RouterSpec(top_k, scoring, renormalize)
    for field in Routing._fields:

        def step(ops, batch, x, convert, field=field):
            return getattr(ops.route(x, router, spec), field)

        torch.testing.assert_close(*run_both(step, normal(37, 50)), atol=1e-6, rtol=1e-4)


def test_ties_go_to_the_lower_id_and_near_ties_need_float32():
    router = torch.zeros(8, 32)
    router[[1, 4, 6], 0] = 1
    router[7, 0] = 1 + 2**-12  # In bfloat16, this equals the others.
    x = torch.ones(3, 32)
    for ids in run_both(lambda ops, batch, x, _: ops.route(x, router, RouterSpec(5)).ids, x):
        assert ids.tolist() == [[7, 1, 4, 6, 0]] * 3
    assert REFERENCE.route(x.bfloat16(), router, RouterSpec(2)).ids[0].tolist() == [7, 1]


def build_moe_step(
    num_slots, top_k, hidden_size, intermediate_size, quant_type, reroute=None, expert_map=None
):
    gate_up = random_weight(
        num_slots, 2 * intermediate_size, hidden_size, quant_type=quant_type, num_parts=2
    )
    down = random_weight(num_slots, hidden_size, intermediate_size, quant_type=quant_type, seed=3)
    num_experts = num_slots if expert_map is None else len(expert_map)
    router = normal(num_experts, hidden_size, seed=5) / hidden_size**0.5

    def step(ops, batch, x, convert):
        routing = ops.route(x, router, RouterSpec(top_k))
        if reroute:
            ops.host_callback(reroute, routing.ids)
        return ops.experts(x, ExpertWeights(convert(gate_up), convert(down), expert_map), routing)

    return step


@pytest.mark.parametrize("quant_type", BLOCK_FORMATS)
@pytest.mark.parametrize(
    ("num_slots", "top_k", "num_tokens", "reroute", "expert_map"),
    [
        (8, 2, 1, None, None),
        (60, 4, 9, None, None),
        (4, 4, 400, None, None),
        (8, 3, 500, lambda ids: ids.fill_(5), None),
        (8, 3, 50, lambda ids: ids[::2, 1:].fill_(-1), None),
        (3, 2, 50, None, torch.tensor([2, -1, 0, 1, 1])),
    ],
    ids=["one token", "empty experts", "all selected", "one takes all", "skipped", "expert map"],
)
def test_experts(num_slots, top_k, num_tokens, reroute, expert_map, quant_type):
    step = build_moe_step(num_slots, top_k, 100, 72, quant_type, reroute, expert_map)
    assert relative_error(*run_both(step, normal(num_tokens, 100))) < INT8_TOLERANCE


def test_nan_rows_and_out_of_range_ids_leave_other_rows_alone():
    def corrupt(ids):
        ids[10] = torch.tensor([8, -(2**62)])

    x = normal(20, 64)
    clean, _ = run_both(build_moe_step(8, 2, 64, 64, "q8"), x)
    x[3] = torch.nan
    x[7, 5] = torch.inf
    dirty = Harness(build_moe_step(8, 2, 64, 64, "q8", corrupt), x).replay(Chunk(range(20), 0, [0]))
    others = [row for row in range(20) if row not in (3, 7, 10)]
    assert torch.equal(dirty[others], clean[others])
    assert dirty[3].isnan().all()
    assert not dirty[10].any()


def build_attention_harness(spec, qk_norms=None):
    inv_freq = 1e4 ** -torch.linspace(0, 1, spec.head_dim // 2)

    def step(ops, batch, qkv, convert):
        cos_sin = ops.rope_cos_sin(batch.positions, inv_freq)
        return ops.attention(qkv, cos_sin, batch, spec, qk_norms)

    qkv = normal(700, (spec.num_heads + 2 * spec.num_kv_heads) * spec.head_dim) * 1.5
    return Harness(step, qkv, spec.cache)


CHUNK_SIZES = st.sampled_from([1, 2, 31, 64, 130, 255])


@settings(max_examples=40)
@given(
    num_kv_heads=st.integers(1, 3),
    gqa_ratio=st.sampled_from([1, 2, 3, 7, 50]),
    head_dim=st.sampled_from([2, 24, 64, 80, 128]),
    sliding_window=st.sampled_from([None, 1, 63, 64, 65, 256, 300]),
    clip_qkv=st.sampled_from([None, 1.0]),
    qk_norm=st.sampled_from([None, "head", "projection"]),
    steps=st.lists(st.tuples(CHUNK_SIZES, CHUNK_SIZES), min_size=1, max_size=5),
)
def test_attention(num_kv_heads, gqa_ratio, head_dim, sliding_window, clip_qkv, qk_norm, steps):
    spec = AttentionSpec(
        layer=0,
        num_heads=num_kv_heads * gqa_ratio,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        scale=head_dim**-0.5,
        sliding_window=sliding_window,
        clip_qkv=clip_qkv,
        norm_eps=1e-5,
    )
    qk_norms = {
        None: None,
        "head": (normal(head_dim), normal(head_dim)),
        "projection": (normal(spec.num_heads * head_dim), normal(num_kv_heads * head_dim)),
    }[qk_norm]
    harness = build_attention_harness(spec, qk_norms)
    random = np.random.default_rng(0)
    page_tables = random.permutation(64).reshape(2, -1).tolist()
    starts = np.zeros(2, int)
    for chunk_sizes in steps:
        chunks = [
            Chunk(random.integers(700, size=size).tolist(), start, pages)
            for size, start, pages in zip(chunk_sizes, starts, page_tables, strict=True)
        ]
        assert relative_error(*harness(*chunks)) < 5e-4
        starts += chunk_sizes


def test_a_host_callback_sees_each_replay():
    weight = random_weight(64, 64)
    seen = []

    def double(rows):
        seen.append(rows.clone())
        rows *= 2

    def step(ops, batch, x, convert):
        hidden = ops.linear(x, convert(weight))
        ops.host_callback(double, hidden)
        return ops.linear(hidden, convert(weight))

    x = normal(100, 64)
    harness = Harness(step, x)
    assert not seen
    matrix = dequantize(weight).T
    for ids in (range(100), range(3), range(40, 57)):
        actual = harness.replay(Chunk(ids, 0, [0, 1]))
        assert relative_error(seen[-1], x[ids] @ matrix) < INT8_TOLERANCE
        assert relative_error(actual, 2 * x[ids] @ matrix @ matrix) < INT8_TOLERANCE


@pytest.mark.parametrize(
    "stray",
    [
        lambda ops, batch, x: x * 2,
        lambda ops, batch, x: x.add_(1),
        lambda ops, batch, x: x[:1],
        lambda ops, batch, x: torch.cat([x, x]),
        lambda ops, batch, x: batch.positions.max(),
        lambda ops, batch, x: ops.linear(torch.ones(4, 32), random_weight(32, 32)),
        lambda ops, batch, x: torch.ones(4, 32),
    ],
)
def test_stray_torch_operation_raises(stray):
    with pytest.raises((RuntimeError, TypeError), match="graph capture"):
        Harness(lambda ops, batch, x, _: stray(ops, batch, x), normal(4, 32))


@pytest.mark.parametrize(
    "misuse",
    [
        lambda ops, batch, x: ops.linear(x, random_weight(32, 64)),
        lambda ops, batch, x: ops.linear(x, random_weight(64, 32), torch.ones(3)),
        lambda ops, batch, x: ops.route(x, torch.ones(4, 32), RouterSpec(5)),
        lambda ops, batch, x: ops.add_rms_norm(
            x, ops.select_rows(x, batch.logits_indices), 1, torch.ones(32), 0
        ),
        lambda ops, batch, x: ops.host_callback(print, batch.input_ids),
        lambda ops, batch, x: ops.embed(batch.positions, random_weight(32, 32), 1),
    ],
)
def test_mismatched_operands_are_refused_during_capture(misuse):
    with pytest.raises(ValueError, match="needs"):
        Harness(lambda ops, batch, x, _: misuse(ops, batch, x), normal(4, 32))


@pytest.mark.parametrize(
    "change",
    [
        {"input_ids": [0, 700, 1]},
        {"input_ids": [0, -1, 1]},
        {"input_ids": [0] * 513},
        {"positions": [62, 63, 64]},
        {"positions": [-1, 0, 1]},
        {"positions": [0, 2, 1]},
        {"positions": [2**63 - 2, 2**63 - 1, -(2**63)]},
        {"page_table": [64]},
        {"page_table": [-1]},
        {"page_indptr": [0, 2]},
        {"page_indptr": [1, 0]},
        {"cu_seqlens": [0, 4]},
        {"cu_seqlens": [0, 0, 3], "page_indptr": [0, 0, 1]},
        {"logits_indices": [3]},
    ],
)
def test_no_unchecked_index_reaches_a_kernel(change):
    harness = build_attention_harness(AttentionSpec(0, 1, 1, head_dim=8, scale=1.0))
    batch = Batch.from_chunks([Chunk([0, 1, 2], 0, [0])], harness.kv_cache)
    fields = {name: torch.tensor(values) for name, values in change.items()}
    with pytest.raises(IndexError):
        harness.graph(dataclasses.replace(batch, **fields))


def test_offsets_beyond_32_bits():
    """The page lies over 4 GB into a KV cache that is otherwise never touched."""
    spec = AttentionSpec(0, 1, 1, head_dim=64, scale=0.125)
    table = random_weight(100, 192)
    kv_cache = allocate_kv_cache(260_000, get_page_layout(spec.cache))

    def forward(batch, ops):
        cos_sin = ops.rope_cos_sin(batch.positions, torch.ones(32))
        return (ops.attention(ops.embed(batch.input_ids, table, 9.0), cos_sin, batch, spec),)

    graph = CpuGraph(forward, kv_cache, max_num_tokens=64, num_threads=2)

    def run_on_page(page):
        return next(graph(Batch.from_chunks([Chunk(range(50), 0, [page])], kv_cache))).copy()

    far = run_on_page(259_999)
    assert kv_cache.pages[259_999].any()
    assert np.array_equal(far, run_on_page(0))


def test_idle_workers_sleep_and_end_with_their_graph():
    before = set(threading.enumerate())
    harness = Harness(build_moe_step(8, 2, 64, 64, "q8"), normal(50, 64), num_threads=4)
    harness(Chunk(range(50), 0, [0]))
    workers = set(threading.enumerate()) - before
    assert len(workers) == 3
    worker_ids = {worker.native_id for worker in workers}
    deadline = time.monotonic() + 30
    cpu_times, earlier = [], None
    while cpu_times != earlier:
        assert time.monotonic() < deadline
        time.sleep(0.3)
        earlier = cpu_times
        cpu_times = [thread for thread in psutil.Process().threads() if thread.id in worker_ids]
    del harness.graph
    assert not any(worker.is_alive() for worker in workers)
