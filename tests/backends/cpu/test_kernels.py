"""Each CPU operation against the reference, and the rules of recording."""

import dataclasses
import threading
import time

import numpy as np
import psutil
import pytest
import torch
from checkpoints import error_of
from hypothesis import given, settings
from hypothesis import strategies as st
from packing import pack, unpack

from moekit.backends.cpu.graph import CpuGraph, allocate_kv_cache
from moekit.ops import PAGE_SIZE
from moekit.ops.batch import Batch, Chunk
from moekit.ops.interface import AttentionSpec, ExpertWeights, Routing
from moekit.ops.reference import REFERENCE
from moekit.quant import QUANT_BITS

ROUNDED_ACTIVATIONS = 0.015


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def packed(*shape, kind="q8", seed=1):
    return pack((normal(*shape, seed=seed) / shape[-1] ** 0.5).numpy(), kind)


def expanded(panels):
    return torch.from_numpy(unpack(panels))


class Pair:
    """One step on both back ends. `step(ops, batch, x, weight)` gets rows of `x` by token id."""

    def __init__(self, step, x, kv_heads=1, head_size=2, pages=64, capacity=512, threads=3):
        table = packed(len(x), x.shape[1])

        def run(batch, ops, weight):
            rows = ops.embed(batch.input_ids, weight(table), 1.0)
            ops.host_callback(lambda rows: rows.copy_(x[self.ids]), rows)
            return step(ops, batch, rows, weight)

        self.cache = allocate_kv_cache(pages, 1, kv_heads, head_size)
        self.cache.fill_(255)  # NaN, wherever a kernel reads what it has not written
        self.reference_cache = torch.zeros(pages, 1, PAGE_SIZE, 2 * kv_heads, head_size)
        self.recording = CpuGraph(
            lambda b, ops: (run(b, ops, lambda w: w),), self.cache, capacity, threads
        )
        self.reference = lambda batch: run(batch, REFERENCE, expanded)

    def __call__(self, *chunks):
        self.ids = [token for chunk in chunks for token in chunk.token_ids]
        ours = torch.tensor(next(self.recording(Batch.from_chunks(chunks, self.cache))))
        return ours, self.reference(Batch.from_chunks(chunks, self.reference_cache))


def both(step, x):
    return Pair(step, x)(Chunk(range(len(x)), 0, range(8)))


@settings(max_examples=25)
@given(
    st.integers(1, 450), st.integers(8, 200), st.integers(2, 200), st.sampled_from([*QUANT_BITS])
)
def test_linear(rows, width, outputs, kind):
    w, bias = packed(outputs, width, kind=kind), normal(outputs)
    ours, expected = both(
        lambda ops, _, x, weight: ops.linear(x, weight(w), bias, 0.5), normal(rows, width)
    )
    assert error_of(ours, expected) < ROUNDED_ACTIVATIONS


@pytest.mark.parametrize("width", [2, 31, 32, 100])
def test_embed_add_norm_and_select(width):
    table, gain = packed(70, width, seed=1), normal(width)

    def step(ops, batch, x, weight):
        stream, normed = ops.add_rms_norm(
            x, ops.embed(batch.input_ids, weight(table), 12.0), 0.3, gain, 1e-5
        )
        return ops.select_rows(
            ops.add_rms_norm(stream, normed, 1.0, gain, 1e-2)[1], batch.logits_indices
        )

    ours, expected = Pair(step, normal(70, width))(Chunk(range(60), 0, [0], 7), Chunk([69], 0, [1]))
    assert ours.shape == (8, width)
    assert error_of(ours, expected) < 1e-6


@pytest.mark.parametrize(("experts", "chosen"), [(1, 1), (4, 4), (8, 2), (60, 4), (128, 8)])
@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize("renormalise", [True, False])
def test_route(experts, chosen, scoring, renormalise):
    router = normal(experts, 50, seed=1) / 3
    for field in Routing._fields:

        def step(ops, _, x, __, field=field):
            return getattr(ops.route(x, router, chosen, scoring, renormalise), field)

        torch.testing.assert_close(*both(step, normal(37, 50)), atol=1e-6, rtol=1e-4)


def test_ties_go_to_the_lower_id_and_near_ties_need_float32():
    router = torch.zeros(8, 32)
    router[[1, 4, 6], 0] = 1
    router[7, 0] = 1 + 2**-12  # equal to the others in bfloat16
    x = torch.ones(3, 32)
    for ids in both(lambda ops, _, x, __: ops.route(x, router, 5, "softmax", True).ids, x):
        assert ids.tolist() == [[7, 1, 4, 6, 0]] * 3
    assert REFERENCE.route(x.bfloat16(), router, 2, "softmax", True).ids[0].tolist() == [7, 1]


def experts_step(count, chosen, width, hidden, kind, reroute=None, slots=None):
    shapes = [(count, hidden, width), (count, hidden, width), (count, width, hidden)]
    stacks = [packed(*shape, kind=kind, seed=seed) for seed, shape in enumerate(shapes, 1)]
    router = normal(count if slots is None else len(slots), width, seed=5) / width**0.5

    def step(ops, _, x, weight):
        routing = ops.route(x, router, chosen, "softmax", True)
        if reroute:
            ops.host_callback(reroute, routing.ids)
        return ops.experts(x, ExpertWeights(*map(weight, stacks), slots), routing)

    return step


@pytest.mark.parametrize("kind", QUANT_BITS)
@pytest.mark.parametrize(
    ("count", "chosen", "rows", "reroute", "slots"),
    [
        (8, 2, 1, None, None),
        (60, 4, 9, None, None),
        (4, 4, 400, None, None),
        (8, 3, 500, lambda ids: ids.fill_(5), None),
        (8, 3, 50, lambda ids: ids[::2, 1:].fill_(-1), None),
        (3, 2, 50, None, torch.tensor([2, -1, 0, 1, 1])),
    ],
    ids=["one token", "empty experts", "all chosen", "one takes all", "skipped", "slots"],
)
def test_experts(count, chosen, rows, reroute, slots, kind):
    step = experts_step(count, chosen, 100, 72, kind, reroute, slots)
    assert error_of(*both(step, normal(rows, 100))) < ROUNDED_ACTIVATIONS


def test_nan_rows_and_wild_ids_leave_other_rows_alone():
    x = normal(20, 64)
    clean, _ = both(experts_step(8, 2, 64, 64, "q8"), x)
    x[3], x[7, 5] = torch.nan, torch.inf
    pair = Pair(
        experts_step(8, 2, 64, 64, "q8", lambda ids: ids[10].copy_(torch.tensor([8, -(2**62)]))), x
    )
    pair.ids = range(20)
    dirty = torch.tensor(
        next(pair.recording(Batch.from_chunks([Chunk(range(20), 0, [0])], pair.cache)))
    )
    others = [row for row in range(20) if row not in (3, 7, 10)]
    assert torch.equal(dirty[others], clean[others])
    assert dirty[3].isnan().all()
    assert not dirty[10].any()


def attention_pair(spec, norms=None):
    frequencies = 1e4 ** -torch.linspace(0, 1, spec.head_dim // 2)

    def step(ops, batch, x, _):
        return ops.attention(x, ops.rope_cos_sin(batch.positions, frequencies), batch, spec, norms)

    x = normal(700, (spec.num_heads + 2 * spec.num_kv_heads) * spec.head_dim) * 1.5
    return Pair(step, x, spec.num_kv_heads, spec.head_dim)


@settings(max_examples=40)
@given(
    kv_heads=st.integers(1, 3),
    group=st.sampled_from([1, 2, 3, 7, 50]),
    head_size=st.sampled_from([2, 24, 64, 80, 128]),
    window=st.sampled_from([None, 1, 63, 64, 65, 256, 300]),
    clip=st.sampled_from([None, 1.0]),
    norm=st.sampled_from([None, "head", "projection"]),
    steps=st.lists(
        st.tuples(*[st.sampled_from([1, 2, 31, 64, 130, 255])] * 2), min_size=1, max_size=5
    ),
)
def test_attention(kv_heads, group, head_size, window, clip, norm, steps):
    spec = AttentionSpec(
        0, kv_heads * group, kv_heads, head_size, head_size**-0.5, window, clip, 1e-5
    )
    sizes = {"head": (1, 1), "projection": (spec.num_heads, kv_heads)}.get(norm, ())
    pair = attention_pair(spec, tuple(normal(n * head_size) for n in sizes) or None)
    random, starts = np.random.default_rng(0), np.zeros(2, int)
    tables = random.permutation(64).reshape(2, -1).tolist()
    for counts in steps:
        chunks = [
            Chunk(random.integers(700, size=count).tolist(), start, table)
            for count, start, table in zip(counts, starts, tables, strict=True)
        ]
        assert error_of(*pair(*chunks)) < 5e-4
        starts += counts


def test_host_call_in_the_middle_sees_each_replay():
    w, seen = packed(64, 64), []

    def double(rows):
        seen.append(rows.clone())
        rows *= 2

    def step(ops, _, x, weight):
        hidden = ops.linear(x, weight(w))
        ops.host_callback(double, hidden)
        return ops.linear(hidden, weight(w))

    x = normal(100, 64)
    pair = Pair(step, x)
    assert not seen
    for ids in (range(100), range(3), range(40, 57)):
        ours, _ = pair(Chunk(ids, 0, [0, 1]))
        assert error_of(seen[-2], x[ids] @ expanded(w).T) < ROUNDED_ACTIVATIONS
        assert error_of(ours, 2 * x[ids] @ expanded(w).T @ expanded(w).T) < ROUNDED_ACTIVATIONS


@pytest.mark.parametrize(
    "stray",
    [
        lambda ops, batch, x: x * 2,
        lambda ops, batch, x: x.add_(1),
        lambda ops, batch, x: x[:1],
        lambda ops, batch, x: torch.cat([x, x]),
        lambda ops, batch, x: batch.positions.max(),
        lambda ops, batch, x: ops.linear(torch.ones(4, 32), packed(32, 32)),
        lambda ops, batch, x: torch.ones(4, 32),
    ],
)
def test_stray_torch_operation_raises(stray):
    with pytest.raises((RuntimeError, TypeError), match=r"recorded|recording"):
        Pair(lambda ops, batch, x, _: stray(ops, batch, x), normal(4, 32))


@pytest.mark.parametrize(
    "misuse",
    [
        lambda ops, batch, x: ops.linear(x, packed(32, 64)),
        lambda ops, batch, x: ops.linear(x, packed(64, 32), torch.ones(3)),
        lambda ops, batch, x: ops.route(x, torch.ones(4, 32), 5, "softmax", True),
        lambda ops, batch, x: ops.add_rms_norm(
            x, ops.select_rows(x, batch.logits_indices), 1, torch.ones(32), 0
        ),
        lambda ops, batch, x: ops.host_callback(print, batch.input_ids),
        lambda ops, batch, x: ops.embed(batch.positions, packed(32, 32), 1),
    ],
)
def test_mismatched_operands_are_refused_while_recording(misuse):
    with pytest.raises(ValueError, match="needs"):
        Pair(lambda ops, batch, x, _: misuse(ops, batch, x), normal(4, 32))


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
    pair = attention_pair(AttentionSpec(0, 1, 1, 8, 1.0))
    batch = Batch.from_chunks([Chunk([0, 1, 2], 0, [0])], pair.cache)
    with pytest.raises(IndexError):
        pair.recording(
            dataclasses.replace(batch, **{k: torch.tensor(v) for k, v in change.items()})
        )


def test_offsets_beyond_32_bits():
    """The page lies over 4 GB into a cache that is otherwise never touched."""
    spec, table = AttentionSpec(0, 1, 1, 64, 0.125), packed(100, 192)
    cache = allocate_kv_cache(260_000, 1, 1, 64)

    def step(batch, ops):
        rotations = ops.rope_cos_sin(batch.positions, torch.ones(32))
        return (ops.attention(ops.embed(batch.input_ids, table, 9.0), rotations, batch, spec),)

    recording = CpuGraph(step, cache, 64, 2)
    far = next(recording(Batch.from_chunks([Chunk(range(50), 0, [259_999])], cache))).copy()
    assert cache[259_999].any()
    assert np.array_equal(
        far, next(recording(Batch.from_chunks([Chunk(range(50), 0, [0])], cache)))
    )


def test_idle_helpers_sleep_and_end_with_their_recording():
    before = set(threading.enumerate())
    pair = Pair(experts_step(8, 2, 64, 64, "q8"), normal(50, 64), threads=4)
    pair(Chunk(range(50), 0, [0]))
    helpers = set(threading.enumerate()) - before
    assert len(helpers) == 3
    deadline = time.monotonic() + 30
    times, earlier = [], None
    while times != earlier:
        assert time.monotonic() < deadline
        time.sleep(0.3)
        ids = {helper.native_id for helper in helpers}
        times, earlier = [t for t in psutil.Process().threads() if t.id in ids], times
    del pair.recording
    assert not any(helper.is_alive() for helper in helpers)
