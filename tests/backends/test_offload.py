"""Experts from disk give the logits of experts in memory."""

import json
import os

import numpy as np
import pytest
import torch
from checkpoints import tokens
from commands import refuse, succeed
from hypothesis import given
from hypothesis import strategies as st

import moekit
from moekit import MoekitError
from moekit.backends.offload.disk import SECTOR_SIZE, DiskExpertCache, LayerExtent
from moekit.backends.offload.policy import EvictionPolicy, ExpertPrefetcher
from moekit.checkpoint.families import read_config
from moekit.checkpoint.resolve import resolve_source
from moekit.engine.args import EngineArgs
from moekit.engine.memory import MemoryPlan
from moekit.utils import hardware

CONTEXT, IDS = 256, tokens(150)


def budget(folder, weights, slots):
    """For the always-on weights, the cache, and so many experts."""
    p = MemoryPlan(
        read_config(resolve_source(folder)), EngineArgs(), weights, None, 0, offloads_experts=True
    )
    return p.min_weight_bytes + CONTEXT // 64 * p.page_bytes + (slots - 1) * p.slot_bytes


def paged(folder, weights, slots, **options):
    memory = budget(folder, weights, slots)
    llm = moekit.load(folder, weights, context=CONTEXT, memory=memory, **options)
    assert llm.engine.runner.memory_plan.num_slots == slots
    return llm


@pytest.mark.parametrize(
    ("family", "weights", "slots"),
    [
        ("mixtral", "q8", 1),
        ("mixtral", "q4", 8),
        ("deepseek", "q4", 3),
        ("qwen2_moe", "q8", 17),
        ("olmoe", "q4", 30),
    ],
)
def test_paged_equals_resident(small, family, weights, slots):
    folder = small(family, **{"num_hidden_layers": 6} if family == "olmoe" else {}).folder
    resident = moekit.load(folder, weights)
    llm = paged(folder, weights, slots, step_tokens=64)
    assert torch.equal(llm.logits(IDS), resident.logits(IDS))
    prompts, options = [IDS[:9], IDS[50:70]], {"max_tokens": 30, "seed": 1, "experts_per_token": 4}
    ours, theirs = (each.generate(prompts, **options) for each in (llm, resident))
    assert [done.token_ids for done in ours] == [done.token_ids for done in theirs]
    assert llm.paging["misses"] > 0 == resident.paging["misses"]


def test_a_chunk_reads_each_expert_once(small):
    llm = paged(small().folder, "q8", 2)
    llm.logits(IDS)
    assert llm.paging == {"hits": 0, "misses": 16}


def test_an_adapter_stays_with_its_expert(talker, tmp_path):
    pairs = [{"prompt": "Hi", "completion": "Hello there"}] * 4
    moekit.sft(pairs, tmp_path / "tuned", model=talker.folder, steps=2, lr=1e-2, held_out=0)
    tuned = paged(talker.folder, "q8", 3, adapter=tmp_path / "tuned").logits(IDS)
    assert torch.equal(tuned, moekit.load(tmp_path / "tuned").logits(IDS))
    assert not torch.equal(tuned, moekit.load(talker.folder).logits(IDS))


def test_a_small_machine_pages_by_default(small, monkeypatch):
    folder = small(num_local_experts=64).folder
    expected = moekit.load(folder).logits(IDS)
    monkeypatch.setattr(hardware, "available_memory", lambda: 2_500_000)
    llm = moekit.load(folder)
    assert "read from the disk" in str(llm.engine.runner.memory_plan)
    assert torch.equal(llm.logits(IDS), expected)


@pytest.mark.slow
def test_info_and_bench_under_a_budget(talker):
    options = "-m", talker.folder, "--memory", budget(talker.folder, "q8", 4), "--context", CONTEXT
    facts = json.loads(succeed("info", *options, "--json").stdout)
    assert [place["where"] for place in facts["places"]] == ["memory", "memory", "disk", "memory"]
    assert 3 * facts["places"][1]["bytes"] == facts["places"][2]["bytes"]
    assert facts["expected_tokens_per_second"]["decode"] > 0
    measured = json.loads(succeed("bench", *options, "--random", "--repeats", 1, "--json").stdout)
    assert 0 < measured["results"][0]["hit_rate"] < 1
    assert "the budget is 1 MB" in refuse("generate", "a", "-m", talker.folder, "--memory", "1MB")
    assert "such as 12GB" in refuse("generate", "a", "-m", talker.folder, "--memory", "lots")


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    """Three layers of five experts, each filled with its number."""
    path = tmp_path_factory.mktemp("store") / "experts"
    np.arange(15, dtype=np.uint8).repeat(SECTOR_SIZE).tofile(path)
    return path, [LayerExtent(5 * layer * SECTOR_SIZE, SECTOR_SIZE) for layer in range(3)]


@given(
    slots=st.integers(1, 15),
    steps=st.lists(st.dictionaries(st.integers(0, 4), st.integers(1, 200)), max_size=30),
)
def test_every_expert_arrives_once_and_whole(records, slots, steps):
    random = np.random.default_rng(slots)
    foresight = ExpertPrefetcher(random.normal(size=(3, 5, 4)), np.ones((3, 4)), 2)
    store = DiskExpertCache(*records, EvictionPolicy(3, 5, 2, slots), foresight)
    for index, rows in enumerate(steps):
        layer, seen = index % 3, []
        for wave in store.fetch(layer, rows, random.normal(size=(1 + index % 2, 4))):
            seen += wave
            held = store.slot_buffer[store.policy.slot_table[layer, wave]]
            assert (5 * layer + np.array(wave) == held.T).all()
        assert sorted(seen) == sorted(rows)


def test_a_failed_read_is_reported_and_never_used(records, tmp_path):
    (path := tmp_path / "experts").write_bytes(data := records[0].read_bytes())
    store = DiskExpertCache(path, records[1], EvictionPolicy(3, 5, 2, 4))
    os.truncate(path, 6 * SECTOR_SIZE)
    with pytest.raises(MoekitError, match="cut off"):
        list(store.fetch(1, {0: 1, 1: 1, 2: 1}, np.ones((1, 4))))
    path.write_bytes(data)
    list(store.fetch(1, {2: 1}, np.ones((1, 4))))
    assert (store.slot_buffer[store.policy.slot_table[1, 2]] == 7).all()
