"""Expert offload to disk gives the same logits as keeping every expert in memory."""

import json
import os

import numpy as np
import pytest
import torch
from checkpoints import random_token_ids
from commands import refuse, succeed
from hypothesis import given
from hypothesis import strategies as st

import moekit
from moekit import MoekitError
from moekit.backends.offload.disk import SECTOR_SIZE, DiskExpertCache, LayerExtent
from moekit.backends.offload.policy import EvictionPolicy, ExpertPrefetcher
from moekit.checkpoint.model_config import read_config
from moekit.checkpoint.resolve import resolve_source
from moekit.engine.args import EngineArgs
from moekit.engine.memory import MemoryPlan
from moekit.ops import PAGE_SIZE
from moekit.utils import hardware

CONTEXT = 256
IDS = random_token_ids(150)


def memory_budget(folder, weights, num_slots):
    """Return the bytes for the resident weights, the KV cache, and this many experts."""
    config = read_config(resolve_source(folder))
    plan = MemoryPlan(config, EngineArgs(), weights, None, 0, offloads_experts=True)
    kv_cache_bytes = CONTEXT // PAGE_SIZE * plan.backend.page_bytes
    return plan.min_weight_bytes + kv_cache_bytes + (num_slots - 1) * plan.backend.expert_slot_bytes


def load_offloaded(folder, weights, num_slots, **options):
    memory = memory_budget(folder, weights, num_slots)
    llm = moekit.load(folder, weights, context=CONTEXT, memory=memory, **options)
    assert llm.engine.runner.memory_plan.num_expert_slots == num_slots
    return llm


@pytest.mark.parametrize(
    ("family", "weights", "num_slots"),
    [
        ("mixtral", "q8", 1),
        ("mixtral", "q4", 8),
        ("deepseek", "q4", 3),
        ("qwen2_moe", "q8", 17),
        ("olmoe", "q4", 30),
    ],
)
def test_offloaded_equals_resident(small, family, weights, num_slots):
    folder = small(family, **{"num_hidden_layers": 6} if family == "olmoe" else {}).folder
    resident = moekit.load(folder, weights)
    llm = load_offloaded(folder, weights, num_slots, step_tokens=64)
    assert torch.equal(llm.logits(IDS), resident.logits(IDS))
    prompts = [IDS[:9], IDS[50:70]]
    options = {"max_tokens": 30, "seed": 1, "experts_per_token": 4}
    actual, expected = (each.generate(prompts, **options) for each in (llm, resident))
    assert [done.token_ids for done in actual] == [done.token_ids for done in expected]
    assert llm.paging["misses"] > 0
    assert resident.paging["misses"] == 0


def test_a_chunk_reads_each_expert_once(small):
    llm = load_offloaded(small().folder, "q8", 2)
    llm.logits(IDS)
    assert llm.paging == {"hits": 0, "misses": 16}


def test_an_adapter_stays_with_its_expert(talker, tmp_path):
    pairs = [{"prompt": "Hi", "completion": "Hello there"}] * 4
    moekit.sft(pairs, tmp_path / "tuned", model=talker.folder, steps=2, lr=1e-2, held_out=0)
    tuned = load_offloaded(talker.folder, "q8", 3, adapter=tmp_path / "tuned").logits(IDS)
    assert torch.equal(tuned, moekit.load(tmp_path / "tuned").logits(IDS))
    assert not torch.equal(tuned, moekit.load(talker.folder).logits(IDS))


def test_a_small_machine_offloads_by_default(small, monkeypatch):
    folder = small(num_local_experts=64).folder
    expected = moekit.load(folder).logits(IDS)
    monkeypatch.setattr(hardware, "available_memory", lambda: 2_500_000)
    llm = moekit.load(folder)
    assert "read from the disk" in str(llm.engine.runner.memory_plan)
    assert torch.equal(llm.logits(IDS), expected)


@pytest.mark.slow
def test_info_and_bench_under_a_budget(talker):
    memory = memory_budget(talker.folder, "q8", 4)
    options = "-m", talker.folder, "--memory", memory, "--context", CONTEXT
    info = json.loads(succeed("info", *options, "--json").stdout)
    assert [place["where"] for place in info["places"]] == ["memory", "memory", "disk", "memory"]
    assert 3 * info["places"][1]["bytes"] == info["places"][2]["bytes"]
    assert info["expected_tokens_per_second"]["decode"] > 0
    measured = json.loads(succeed("bench", *options, "--random", "--repeats", 1, "--json").stdout)
    assert 0 < measured["results"][0]["hit_rate"] < 1
    assert "the budget is 1 MB" in refuse("generate", "a", "-m", talker.folder, "--memory", "1MB")
    assert "such as 12GB" in refuse("generate", "a", "-m", talker.folder, "--memory", "lots")


@pytest.fixture(scope="module")
def expert_file(tmp_path_factory):
    """A file and its extents: three layers of five experts, each filled with its own number."""
    path = tmp_path_factory.mktemp("offload") / "experts"
    np.arange(15, dtype=np.uint8).repeat(SECTOR_SIZE).tofile(path)
    return path, [LayerExtent(5 * layer * SECTOR_SIZE, SECTOR_SIZE) for layer in range(3)]


@given(
    num_slots=st.integers(1, 15),
    steps=st.lists(st.dictionaries(st.integers(0, 4), st.integers(1, 200)), max_size=30),
)
def test_every_expert_arrives_once_and_whole(expert_file, num_slots, steps):
    rng = np.random.default_rng(num_slots)
    prefetcher = ExpertPrefetcher(rng.normal(size=(3, 5, 4)), np.ones((3, 4)), top_k=2)
    cache = DiskExpertCache(*expert_file, EvictionPolicy(3, 5, 2, num_slots), prefetcher)
    for index, token_counts in enumerate(steps):
        layer = index % 3
        seen = []
        for experts in cache.fetch(layer, token_counts, rng.normal(size=(1 + index % 2, 4))):
            seen += experts
            contents = cache.slot_buffer[cache.policy.slot_table[layer, experts]]
            assert (5 * layer + np.array(experts) == contents.T).all()
        assert sorted(seen) == sorted(token_counts)


def test_a_failed_read_is_reported_and_never_used(expert_file, tmp_path):
    original, extents = expert_file
    data = original.read_bytes()
    path = tmp_path / "experts"
    path.write_bytes(data)
    cache = DiskExpertCache(path, extents, EvictionPolicy(3, 5, 2, 4))
    os.truncate(path, 6 * SECTOR_SIZE)
    with pytest.raises(MoekitError, match="cut off"):
        list(cache.fetch(1, {0: 1, 1: 1, 2: 1}, np.ones((1, 4))))
    path.write_bytes(data)
    list(cache.fetch(1, {2: 1}, np.ones((1, 4))))
    assert (cache.slot_buffer[cache.policy.slot_table[1, 2]] == 7).all()
