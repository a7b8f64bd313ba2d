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
from moekit import MoekitError, hardware
from moekit.checkpoint.families import read_config
from moekit.checkpoint.locate import locate
from moekit.engine.placement import Placement
from moekit.engine.wishes import Wishes
from moekit.weights.foresight import Foresight
from moekit.weights.reading import SECTOR
from moekit.weights.residency import Residency
from moekit.weights.store import ExpertStore, Records

CONTEXT, IDS = 256, tokens(150)


def budget(folder, weights, slots):
    """For the always-on weights, the cache, and so many experts."""
    p = Placement(read_config(locate(folder)), Wishes(), weights, None, 0, is_paged=True)
    return p.least_weight_bytes + CONTEXT // 64 * p.page_bytes + (slots - 1) * p.slot_bytes


def paged(folder, weights, slots, **options):
    memory = budget(folder, weights, slots)
    llm = moekit.load(folder, weights, context=CONTEXT, memory=memory, **options)
    assert llm.engine.runner.placement.slots == slots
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
    assert "read from the disk" in str(llm.engine.runner.placement)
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
    np.arange(15, dtype=np.uint8).repeat(SECTOR).tofile(path)
    return path, [Records(5 * layer * SECTOR, SECTOR) for layer in range(3)]


@given(
    slots=st.integers(1, 15),
    steps=st.lists(st.dictionaries(st.integers(0, 4), st.integers(1, 200)), max_size=30),
)
def test_every_expert_arrives_once_and_whole(records, slots, steps):
    random = np.random.default_rng(slots)
    foresight = Foresight(random.normal(size=(3, 5, 4)), np.ones((3, 4)), 2)
    store = ExpertStore(*records, Residency(3, 5, 2, slots), foresight)
    for index, rows in enumerate(steps):
        layer, seen = index % 3, []
        for wave in store.fetch(layer, rows, random.normal(size=(1 + index % 2, 4))):
            seen += wave
            held = store.pool[store.residency.slots[layer, wave]]
            assert (5 * layer + np.array(wave) == held.T).all()
        assert sorted(seen) == sorted(rows)


def test_a_failed_read_is_reported_and_never_used(records, tmp_path):
    (path := tmp_path / "experts").write_bytes(data := records[0].read_bytes())
    store = ExpertStore(path, records[1], Residency(3, 5, 2, 4))
    os.truncate(path, 6 * SECTOR)
    with pytest.raises(MoekitError, match="cut off"):
        list(store.fetch(1, {0: 1, 1: 1, 2: 1}, np.ones((1, 4))))
    path.write_bytes(data)
    list(store.fetch(1, {2: 1}, np.ones((1, 4))))
    assert (store.pool[store.residency.slots[1, 2]] == 7).all()
