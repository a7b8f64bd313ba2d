"""Routing traces against hooks on transformers, statistics on worked examples, and the page."""

import json
import tracemalloc

import numpy as np
import pytest
import torch
from checkpoints import random_token_ids, relative_error
from commands import refuse, succeed
from hypothesis import given
from hypothesis import strategies as st
from selenium.webdriver.support.ui import WebDriverWait

import moekit
from moekit import analysis
from moekit.analysis.ablation import Ablation, build_ablated_llm
from moekit.analysis.report import to_jsonable
from moekit.analysis.statistics import (
    RoutingComparison,
    RoutingStatistics,
    explained_entropy,
    random_repeat_rates,
)
from moekit.analysis.traces import TraceMetadata, TraceWindow, read_trace, trace_routing
from moekit.evaluation.intervals import RateEstimator

MARKUP = "</script><img src=x onerror=\"document.title='run'\"><b>{{ 7 * 7 }}</b>"


def make_metadata():
    token_bytes = {n: b"%d" % n for n in range(9)}
    return TraceMetadata({}, 8, ["a"], layers=[0], experts=4, chosen=2, pieces=token_bytes)


def make_window(tokens, choices, domain=0, document=0):
    ids = np.array(choices)[:, None]
    return TraceWindow(domain, document, np.array(tokens), ids, np.full(ids.shape, 0.5))


@pytest.mark.parametrize("family", ["mixtral", "granitemoe", "deepseek"])
def test_a_trace_is_what_hooks_on_transformers_see(reader, text, family):
    model = reader(family)
    seen = []
    llm = moekit.load(model.folder, "f32", step_tokens=48, context=256)
    llm.generate(llm.tokenizer.encode(text.read_text())[:90], max_tokens=1)  # a cached prefix
    routers = [m for m in model.oracle.modules() if type(m).__name__.endswith("Router")]
    hooks = [
        router.register_forward_hook(lambda _, __, out: seen.append(out)) for router in routers
    ]
    windows = list(trace_routing(llm, {"a": text}, 100, 450).windows)
    assert [len(each.tokens) for each in windows] == [100] * 4 + [50]
    for each in windows:
        seen.clear()
        model.logits(each.tokens.tolist())
        gates, ids = (torch.stack([out[field] for out in seen], 1).numpy() for field in (1, 2))
        assert np.array_equal(each.ids, ids)
        assert each.gates == pytest.approx(gates, abs=1e-5)
    for hook in hooks:
        hook.remove()


def test_statistics_worked_example():
    statistics = RoutingStatistics(make_metadata())
    statistics.add(make_window([1, 1, 2, 1], [[0, 1], [0, 2], [1, 3], [0, 1]]))
    statistics.add(make_window([1, 2], [[0, 1], [1, 0]]))
    numbers = to_jsonable(statistics.summarize())
    (domain,) = numbers["domains"]
    assert domain["shares"]["first"] == [pytest.approx([4 / 6, 2 / 6, 0, 0], abs=1e-5)]
    assert domain["shares"]["second"] == [pytest.approx([1 / 6, 3 / 6, 1 / 6, 1 / 6], abs=1e-5)]
    assert (
        domain["shares"]["any"]
        == numbers["load"]
        == [pytest.approx([5 / 12, 5 / 12, 1 / 12, 1 / 12], abs=1e-5)]
    )
    # Four pairs: none spans the two windows.
    assert (domain["repeats"]["first"], domain["repeats"]["any"]) == ([1 / 4], [3 / 4])
    assert numbers["coactivation"][0][0] == [1, 4 / 5, 1 / 5, 0]
    assert numbers["entropy"] == [pytest.approx(5 / 6 * np.log2(12 / 5) + np.log2(12) / 6, 1e-5)]
    assert numbers["device_imbalance"]["2"] == [pytest.approx((4 * 1.5 + 2 * 2) / 6, 1e-5)]
    assert (numbers["typical_tokens"], numbers["dead_experts"]) == ([[["1"], ["2"], [], []]], [[]])


def test_mixtrals_random_baselines():
    assert random_repeat_rates(8, 2) == pytest.approx({"first": 0.125, "any": 1 - 6 / 8 * 5 / 7})
    assert random_repeat_rates(4, 3)["any"] == 1


def test_tokens_that_occur_once_explain_nothing():
    assert explained_entropy(np.tile(np.eye(4), (50, 1))) == 0
    assert explained_entropy(np.array([[3, 0], [0, 3]])) == pytest.approx(1 + np.log2(2.5 / 3))


@given(st.lists(st.integers(0, 9), min_size=8, max_size=40))
def test_intervals_are_t_intervals_over_documents(hits):
    from scipy import stats

    rate = RateEstimator()
    for document, count in enumerate(hits):
        for part in (count, 0):
            rate.add(document, np.array(part), 10)
    expected = stats.t.ppf(0.975, len(hits) - 1) * stats.sem(hits) / 20
    assert rate.estimate() == pytest.approx((np.mean(hits) / 20, expected), rel=5e-3, abs=1e-7)
    assert rate.select_clusters()[0] == "documents"


def test_comparison_worked_example():
    comparison = RoutingComparison(make_metadata(), make_metadata())
    comparison.add(make_window([1, 2], [[0, 1], [2, 3]]), make_window([1, 2], [[0, 2], [3, 2]]))
    (domain,) = to_jsonable(comparison.summarize())["domains"]
    assert (domain["agreement"]["first"], domain["agreement"]["any"]) == ([0.5], [0.75])
    assert domain["largest_share_difference"] == [1]  # expert 2, as the second choice
    with pytest.raises(moekit.MoekitError, match="different tokens"):
        comparison.add(make_window([1], [[0, 1]]), make_window([2], [[0, 1]]))


def test_a_saved_trace_gives_the_same_report(exact, text, tmp_path):
    data = {"a": text, "b": ["Short.", "", "Text."]}
    path = tmp_path / "a.trace"
    report = analysis.routing(exact, data, window=64, max_tokens=300, save_trace=path)
    assert analysis.routing(path) == report
    with pytest.raises(moekit.MoekitError, match="its own windows"):
        analysis.routing(path, window=8)
    again = analysis.routing(exact, data, window=64, max_tokens=300, against=path).numbers
    assert again["comparison"]["domains"][0]["agreement"]["any"] == [1, 1]


def test_version_1_of_a_trace(tmp_path):
    import zipfile

    rows = np.array(
        [(7, [[1, 0]], [[0.75, 0.25]])],
        [("token", "<i4"), ("ids", "<i2", (1, 2)), ("gates", "<f4", (1, 2))],
    )
    fields = {
        "identity": {},
        "window": 8,
        "domains": ["a"],
        "layers": [3],
        "experts": 2,
        "chosen": 2,
    }
    with zipfile.ZipFile(tmp_path / "old", "w") as file:
        with file.open("0-0-5.npy", "w") as entry:
            np.save(entry, rows)
        file.writestr(
            "trace.json", json.dumps(fields | {"moekit_format": 1, "pieces": {"7": "61"}})
        )
    found, (first,) = read_trace(tmp_path / "old")
    assert (found.pieces, first.document, first.ids.tolist()) == ({7: b"a"}, 5, [[[1, 0]]])


@pytest.mark.slow
def test_memory_does_not_grow_with_the_corpus(reader, text):
    llm = moekit.load(reader().folder)
    peaks = []
    for copies in (4, 44):
        tracemalloc.start()
        analysis.routing(llm, {"a": (text.read_text() for _ in range(copies))})
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    # The windows in flight vary by about 1 MB. Keeping them all would take over 10 MB more.
    assert peaks[1] - peaks[0] < 2e6
    assert llm.engine.scheduler.prefix_cache.num_evictable_pages == 0


@pytest.mark.parametrize("weights", ["f32", "q8"])
def test_ablations_choose_as_the_paper_says(reader, weights):
    llm = moekit.load(reader("deepseek").folder, weights)
    ids = random_token_ids(20)
    before = llm.logits(ids)
    model = moekit.load_model(reader("deepseek").folder)

    def ablated(_, __, routing):
        gates, expert_ids = (each[:, 2:] for each in routing.scores.topk(6))
        return routing._replace(ids=expert_ids, gates=gates)

    model.layers[1].ffn.router.register_forward_hook(ablated)
    model.layers[1].ffn.shared = None
    ablation = Ablation(skip_top_k=2, top_k=4, keeps_shared_experts=False)
    errors = (build_ablated_llm(llm, 64, ablation).logits(ids) - model(torch.tensor(ids))).abs()
    assert errors.median() < (1e-5 if weights == "f32" else 0.03)
    assert torch.equal(llm.logits(ids), before)


def test_pruning_keeps_the_most_used(reader, exact, text, tmp_path):
    import transformers

    report = moekit.convert(reader().folder, tmp_path, prune=5, data=text)
    ids = random_token_ids(30)
    assert 5 / 8 < report["gate_share"] < 1
    assert report["perplexity"] != report["perplexity_before"]
    dropped = {layer: [*set(range(8)) - set(kept)] for layer, kept in report["kept"].items()}
    options = {"echo": True, "max_tokens": 0, "logprobs": 0}
    ours = moekit.load(tmp_path, "f32")
    expected = exact.generate(ids, disabled_experts=dropped, **options).logprobs
    assert [e.logprob for e in ours.generate(ids, **options).logprobs] == pytest.approx(
        [e.logprob for e in expected], abs=1e-4
    )
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert relative_error(theirs(torch.tensor([ids])).logits[0], ours.logits(ids)) < 1e-4


def test_the_command_and_its_page(browser, reader, text, tmp_path):
    marked = tmp_path / "<i>&name.txt"
    page = tmp_path / "report.html"
    marked.write_text(MARKUP + " 東京")
    arguments = "routing", marked, text, "-m", reader().folder, "--out", page, "--against", "q4"
    assert "same first choice" in succeed(*arguments).stdout
    assert "add --overwrite" in refuse(*arguments)

    def script(expression):
        return browser.execute_script(f"return {expression}")

    def texts(selector):
        return script(f"[...document.querySelectorAll('{selector}')].map(e => e.textContent)")

    browser.get(page.as_uri())
    WebDriverWait(browser, 60, 0.05).until(lambda _: script("document.body.dataset.ready"))
    assert ("".join(texts("#text span")), browser.title) == (MARKUP + " 東京", "Routing report")
    assert texts("#shares .legendtext") == ["<i>&name", "LICENSE"]
    assert "q4 weights" in texts("#other")[0]
    hints = "[...document.querySelectorAll('#text span')].map(e => e.title)"
    first = script(hints)
    browser.find_element("id", "layer").send_keys("\ue014")  # the right arrow
    assert texts("#layer-name") == ["1"]
    assert script(hints) != first
    assert browser.get_log("browser") == []
    assert script("performance.getEntriesByType('resource').length") == 0
