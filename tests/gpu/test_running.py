"""The engine's GPU path on tiny models: loading, CUDA graphs, sampling and expert offload."""

import numpy as np
import pytest
import torch
from checkpoints import FAMILIES, SmallModel, edit_tensors, random_token_ids, relative_error

import moekit
from moekit.backends.cuda import graphs
from moekit.backends.cuda.ops import CudaOps
from moekit.backends.offload.hybrid import OffloadCosts
from moekit.checkpoint.lora import LoraAdapter
from moekit.checkpoint.model_config import read_config
from moekit.checkpoint.peft import write_adapter
from moekit.checkpoint.resolve import resolve_source
from moekit.engine.args import EngineArgs
from moekit.engine.memory import MemoryPlan
from moekit.engine.request import GenerationRequest
from moekit.engine.runners.gpu_sampler import sample_batch
from moekit.engine.sampling import INVALID_TOKEN_ID, Sampler, SamplingParams, sample_token

pytestmark = pytest.mark.slow

VOCAB_SIZE = 23
SIZES = {"vocab_size": VOCAB_SIZE, "hidden_size": 16, "intermediate_size": 8}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1}
EXPERT_SIZES = {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 16}


@pytest.fixture
def tiny(small):
    def make(family="mixtral", **config):
        expert_sizes = {
            name: size for name, size in EXPERT_SIZES.items() if name in FAMILIES[family]
        }
        return small(family, **SIZES | expert_sizes | config)

    return make


def prompt(length, seed=0):
    return random_token_ids(length, seed, VOCAB_SIZE)


@pytest.mark.parametrize("family", ["deepseek", "granitemoe", "olmoe", "qwen2_moe", "qwen3_moe"])
def test_families_match_transformers(gpu, tiny, family):
    model, ids = tiny(family), prompt(3)
    assert relative_error(moekit.load(model.folder, "f32").logits(ids), model.logits(ids)) < 1e-5


@pytest.mark.parametrize(("weights", "tolerance"), [("auto", 0.02), ("q4", 0.02), ("fp8", 0.1)])
def test_formats(gpu, tiny, weights, tolerance, capsys):
    """`q4` is compared with the CPU's `q4`, since both have the same quantised values."""
    if weights == "fp8" and not gpu.has_fp8:
        pytest.skip("this GPU has no fp8")
    model, ids = tiny(num_local_experts=2, num_hidden_layers=1), prompt(3)
    llm = moekit.load(model.folder, weights)
    weight_format = "bf16" if weights == "auto" else weights
    assert f"{weight_format} on {gpu.device} ({gpu.name})" in capsys.readouterr().err
    expected = moekit.load(model.folder, "q4" if weights == "q4" else "f32", "cpu").logits(ids)
    first = llm.logits(ids)
    assert relative_error(first, expected) < tolerance
    assert torch.equal(llm.logits(ids), first)


def test_chunks_batches_and_prefixes_match_the_cpu(gpu, tiny, monkeypatch):
    """This covers eager chunks, one without logits, padded graphs, and a copied page."""
    monkeypatch.setattr(graphs, "MAX_GRAPH_QUERY_LEN", 4)
    folder = tiny(num_hidden_layers=1, sliding_window=40).folder
    options = {"temperature": 1, "seed": 5, "top_k": 9, "logprobs": 2, "ignore_eos": True}
    results = {}
    for device in ("cuda", "cpu"):
        llm = moekit.load(folder, "f32", device, step_tokens=40, context=256)
        first = llm.generate([prompt(62), prompt(2, 1), prompt(3, 2)], max_tokens=4, **options)
        again = llm.generate([*prompt(30), 0, 1], max_tokens=2, presence_penalty=1, **options)
        assert again.cached_tokens == 30
        assert llm.engine.scheduler.prefix_cache.num_available_pages == 4
        results[device] = [entry for done in (*first, again) for entry in done.logprobs]
    for actual, expected in zip(*results.values(), strict=True):
        assert (actual.token_id, list(actual.top)) == (expected.token_id, list(expected.top))
        assert actual.logprob == pytest.approx(expected.logprob, abs=1e-4)


@pytest.mark.parametrize("max_query_len", [2, 32], ids=["eager", "graphs"])
def test_routing_override_matches_the_cpu(gpu, tiny, max_query_len, monkeypatch):
    monkeypatch.setattr(graphs, "MAX_GRAPH_QUERY_LEN", max_query_len)
    folder = tiny().folder
    options = {"max_tokens": 1, "temperature": 0, "return_experts": True}
    rules = [{"experts_per_token": 3, "disabled_experts": {1: [0, 1, 2, 3]}}, {}]
    results = []
    for device in ("cuda", "cpu"):
        llm = moekit.load(folder, "f32", device)
        requests = [
            GenerationRequest(llm.prepare_request(prompt(3), False, options | rule))
            for rule in rules
        ]
        llm.engine.submit(requests)
        results.append([request.result() for request in requests])
    assert results[0] == results[1]


def test_broken_logits_are_an_error(gpu, tiny, tmp_path):
    folder = tiny(num_hidden_layers=1).copy(tmp_path)
    edit_tensors(folder, lambda t: t | {"model.norm.weight": torch.full((16,), torch.nan)})
    with pytest.raises(moekit.MoekitError, match="not finite"):
        moekit.load(folder, "q8").generate([1], max_tokens=3)


def test_running_out_of_memory_is_one_line(gpu, tiny, monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate\n...")

    llm = moekit.load(tiny().folder, "f32")
    monkeypatch.setattr(graphs.CudaGraphRunner, "__call__", exhausted)
    with pytest.raises(moekit.MoekitError, match=r"^\S+ ran out of memory: .*--weights bf16 .*\.$"):
        llm.generate([1], max_tokens=1)


@pytest.mark.parametrize("vocab_size", [5, 20000])
def test_sampling_matches_the_cpu(gpu, vocab_size):
    settings = [
        {"temperature": 0},
        {"temperature": 0, "repetition_penalty": 3.0, "frequency_penalty": 1.5},
        {"temperature": 1.5},
        {"temperature": 0.5, "top_k": 3},
        {"top_p": 0.7, "repetition_penalty": 1.4},
        {"top_p": 0.0},
        {"temperature": 2.0, "top_k": 400, "top_p": 0.8, "min_p": 0.1},
    ]
    rng = np.random.default_rng(0)
    # The logits are rounded, so that many tie at the top-k and top-p cut-offs.
    logits = rng.normal(0, 3, (3 * len(settings), vocab_size)).round().astype(np.float32)
    logits[-1, 1] = np.nan
    logits[-2, 2] = np.inf
    logits[-3, :3] = -np.inf
    metadata = []
    for seed, row in enumerate(logits):
        sampler = Sampler(SamplingParams(seed=seed, **settings[seed % len(settings)]), [0, 4])
        sampler.get_metadata()
        sampler.accept(int(row.argmax()))
        metadata.append(sampler.get_metadata())
    expected = [sample_token(row, each) for row, each in zip(logits, metadata, strict=True)]
    assert sample_batch(gpu, torch.tensor(logits, device=gpu.device), metadata).tolist() == expected
    assert expected[-2:] == [INVALID_TOKEN_ID] * 2


@pytest.mark.parametrize("copy_seconds", [0, 0.5, 1e9])
def test_offloaded_experts_are_copied_or_computed_on_the_cpu(gpu, tmp_path, copy_seconds):
    model = SmallModel(tmp_path / "base", "deepseek", vocab_size=300)
    config = read_config(resolve_source(model.folder))
    adapter = LoraAdapter({}, 1.0).with_all_targets(config, 16, torch.Generator().manual_seed(0))
    for _, b in adapter.lora_weights.values():
        b.data.normal_(0, 0.1)
    (tmp_path / "adapter").mkdir()
    write_adapter(tmp_path / "adapter", adapter, config, resolve_source(model.folder), "")
    options = {"weights": "q4", "adapter": tmp_path / "adapter", "context": 64, "step_tokens": 32}
    plan = MemoryPlan(config, EngineArgs(), "q4", gpu, 0, offloads_experts=True)
    budget = plan.min_weight_bytes + plan.backend.page_bytes + 2 * plan.backend.expert_slot_bytes
    llm = moekit.load(model.folder, memory=budget, **options)
    assert "25% of the experts, the rest in the host's memory" in str(llm.engine.runner.memory_plan)
    experts = llm.model.layers[1].ffn.experts
    experts.costs = OffloadCosts(copy_seconds, 0.01, 0.1)

    ids = random_token_ids(33)
    logits = llm.logits(ids)
    expected = moekit.load(model.folder, device="cpu", **options).logits(ids)
    assert (logits - expected).abs().amax(1).median() < 0.02 * (expected.max() - expected.min())
    assert (experts.policy.slot_table[0, :3] >= 0).all() == (copy_seconds == 1e9)
    assert llm.paging["misses"] > 0


@pytest.mark.parametrize("has_kernel", [True, False], ids=["kernels", "fallback"])
def test_latent_attention_matches_the_cpu(gpu, tiny, has_kernel, monkeypatch):
    """This covers eager chunks over two pages, and padded graphs."""
    monkeypatch.setattr(graphs, "MAX_GRAPH_QUERY_LEN", 4)
    if not has_kernel:
        monkeypatch.delattr(CudaOps, "latent_attention")
    folder = tiny("deepseek_v2", num_hidden_layers=1, num_key_value_heads=2).folder
    options = {"temperature": 1, "seed": 5, "logprobs": 2, "ignore_eos": True, "max_tokens": 3}
    results = []
    for device in ("cuda", "cpu"):
        llm = moekit.load(folder, "f32", device, step_tokens=40, context=256)
        outputs = llm.generate([prompt(66), prompt(2, 1), prompt(3, 2)], **options)
        results.append([entry.logprob for output in outputs for entry in output.logprobs])
    assert results[0] == pytest.approx(results[1], abs=1e-4)


@pytest.mark.parametrize(("weights", "tolerance"), [("bf16", 0.03), ("q8", 0.03), ("fp8", 0.1)])
def test_latent_attention_with_lora(gpu, tiny, tmp_path, weights, tolerance):
    if weights == "fp8" and not gpu.has_fp8:
        pytest.skip("this GPU has no fp8")
    folder = tiny("deepseek_v2", num_hidden_layers=1, num_key_value_heads=2).folder
    source, generator = resolve_source(folder), torch.Generator().manual_seed(0)
    config = read_config(source)
    adapter = LoraAdapter({}, 1.0).with_all_targets(config, 2, generator)
    for _, b in adapter.lora_weights.values():
        b.data.normal_(0, 0.3, generator=generator)
    write_adapter(tmp_path, adapter, config, source, "")
    expected = moekit.load(folder, "f32", "cpu", adapter=tmp_path).logits(prompt(3))
    actual = moekit.load(folder, weights, adapter=tmp_path).logits(prompt(3))
    assert relative_error(actual, expected) < tolerance
