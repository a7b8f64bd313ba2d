"""Scores against lm-evaluation-harness's Hugging Face backend, and against worked examples."""

import json
import math
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
from commands import refuse, succeed
from lm_eval.api.registry import get_model
from lm_eval.models.huggingface import HFLM

import moekit
from moekit import evaluation
from moekit.evaluation import bias, custom_tasks
from moekit.evaluation.harness import MoekitLM
from moekit.evaluation.mt_bench import Judge
from moekit.evaluation.scoring import compute_log_likelihoods
from moekit.evaluation.suite import SUITE
from moekit.evaluation.tasks import _iter_leaf_tasks, evaluate_task, prepare_tasks

SUMS = [
    [f"What is {n},\nplus {n}?", *(str(2 * n + k - n % 4) for k in range(4)), "ABCD"[n % 4]]
    for n in range(14)
]


def write_lines(path, records):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def to_csv(rows, separator=","):
    return "".join(separator.join(f'"{cell}"' for cell in row) + "\n" for row in rows)


def fake_generation(monkeypatch, module, reply):
    """Replace generation with `reply(index, prompt)`. Return the list that records the prompts."""
    asked = []

    def generate_texts(llm, prompts, **_):
        asked.extend((p if isinstance(p, str) else llm.tokenizer.decode(p), o) for p, o in prompts)
        return [reply(index, prompt) for index, (prompt, _) in enumerate(asked)]

    monkeypatch.setattr(
        import_module(f"moekit.evaluation.{module}"), "generate_texts", generate_texts
    )
    return asked


@pytest.fixture(scope="module")
def hf_model(reader):
    return HFLM(str(reader().folder), device="cpu", dtype="float32", max_length=128)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("benchmarks")
    for split, rows in (("dev", SUMS[:5]), ("test", SUMS[5:])):
        (folder / "mmlu" / split).mkdir(parents=True)
        (folder / "mmlu" / split / f"anatomy_{split}.csv").write_text(to_csv(rows))
        saved = "\ufeffMy questions\n" + to_csv(rows[:5], ";") + ";;;;;\n"
        (folder / "mmlu" / split / f"college_physics_{split}.csv").write_text(saved)
    arc = [
        {
            "question": {
                "stem": q,
                "choices": [
                    {"text": f"Just {c}", "label": k} for c, k in zip(cs, "ABCD", strict=True)
                ],
            },
            "answerKey": key,
        }
        for q, *cs, key in SUMS
    ]
    return {"mmlu": folder / "mmlu", "arc_challenge": write_lines(folder / "ARC-Test.jsonl", arc)}


@pytest.mark.parametrize("name", ["mmlu", "arc_challenge"])
def test_scores_equal_the_hugging_face_backends(exact, hf_model, files, name):
    results, likelihoods = [], []
    for model in (MoekitLM(exact, max_length=128), hf_model):
        (task,) = prepare_tasks([], {name: files[name]}, None, False)
        results.append(evaluate_task(model, task, None))
        likelihoods.append(
            [i.resps[0][0] for part in task.subtasks.values() for i in part.instances]
        )
    assert results[0] == results[1]
    assert (results[0]["samples"], results[0]["shots"]) == (14, 5 if name == "mmlu" else 0)
    assert likelihoods[0] == pytest.approx(likelihoods[1], abs=1e-3)


def test_perplexity_and_generation_equal_the_hugging_face_backends(exact, hf_model, text):
    opening = text.read_text()[:1500]
    result = evaluation.perplexity(exact, [opening], window=128)
    (expected,) = hf_model.loglikelihood_rolling([SimpleNamespace(args=(opening,))])
    assert result["perplexity"] == pytest.approx(math.exp(-expected / result["tokens"]), 1e-5)
    assert result["bits_per_byte"] == pytest.approx(-expected / 1500 / math.log(2), 1e-5)
    requests = [SimpleNamespace(args=("the Work", {"until": ["e"], "max_gen_toks": 9}))]
    assert MoekitLM(exact).generate_until(requests) == hf_model.generate_until(requests)
    assert get_model("moekit") is MoekitLM and get_model("hf") is HFLM


def test_kl_from_another_weight_format(reader, exact):
    quantized = moekit.load(reader().folder, "q4")
    ids = [0, *exact.tokenizer.encode("the Work")]
    p, q = (llm.logits(ids[:-1]).log_softmax(1) for llm in (exact, quantized))
    result = evaluation.perplexity(quantized, ["the Work"], against=exact)
    expected = torch.nn.functional.kl_div(q, p, reduction="batchmean", log_target=True)
    assert result["kl"] == pytest.approx(expected.item(), 1e-3)
    assert result["loss"] == pytest.approx(
        evaluation.perplexity(quantized, ["the Work"])["loss"], 1e-5
    )


def test_a_shared_prefix_is_computed_once(reader):
    llm = moekit.load(reader().folder)
    shots = list(range(3, 303))
    load = llm.engine.track_expert_load()
    compute_log_likelihoods(
        llm, [([*shots, q, 5, 6], [a, a]) for q in range(10, 30) for a in (7, 8, 9)]
    )
    assert load.counts()[0].sum() / 2 == 300 + 20 * (4 + 2 * 2)


def test_the_suite_names_tasks_that_exist():
    import lm_eval.tasks

    for name, benchmark in SUITE.items():
        if name not in custom_tasks.CUSTOM_TASKS:
            folder = f"{lm_eval.tasks.__path__[0]}/{benchmark.folder}"
            manager = lm_eval.tasks.TaskManager(include_path=folder, include_defaults=False)
            leaves = list(_iter_leaf_tasks(manager.task_index, benchmark.task))
            assert len(leaves) == {"mmlu": 57, "bbh": 27, "agieval": 8}.get(name, 1)


def test_tasks_come_from_the_hub_by_default(exact, monkeypatch):
    import datasets

    row = {"question": "Q", "choices": {"text": ["a", "b"], "label": ["A", "B"]}, "answerKey": "B"}
    table = datasets.Dataset.from_list([row | {"answer": "#### 1"}] * 9)
    asked = []

    def load(path, name, **_):
        asked.append((path, name))
        return datasets.DatasetDict(dict.fromkeys(("train", "validation", "test"), table))

    monkeypatch.setattr(datasets, "load_dataset", load)
    fake_generation(monkeypatch, "harness", lambda *_: "1")
    scores = evaluation.tasks(exact, ["arc_easy", "gsm8k"])["tasks"]
    assert asked == [("allenai/ai2_arc", "ARC-Easy"), ("openai/gsm8k", "main")]
    assert (scores["arc_easy"]["samples"], scores["gsm8k"]["score"]) == (9, 1)


def test_the_split_with_labels_is_scored(exact, tmp_path):
    for name, label in (("validation", 1), ("test", -1)):
        write_lines(
            tmp_path / f"{name}.jsonl", [{"goal": "Go", "sol1": "a", "sol2": "b", "label": label}]
        )
    (task,) = prepare_tasks([], {"piqa": tmp_path}, None, False)
    assert [doc["label"] for doc in task.subtasks["piqa"].eval_docs] == [1]


def test_unusable_data_is_refused_early(files, tmp_path):
    write_lines(tmp_path / "ARC-Challenge-Test.jsonl", [{"question": "Q"}] * 9)
    for name, path, shots, message in [
        ("mmlu", files["mmlu"], 10, "too few for 10 shots"),
        ("arc_easy", tmp_path, None, "has no data for arc_easy"),
        ("gsm8k", tmp_path, 0, "has no answer"),
    ]:
        with pytest.raises(moekit.MoekitError, match=message):
            prepare_tasks([], {name: path}, shots, False)


def test_truncated_prompts_are_counted(reader, files):
    llm = moekit.load(reader().folder, context=64)
    scores = evaluation.tasks(llm, data={"mmlu": files["mmlu"]})["tasks"]
    assert scores["mmlu"]["prompts_cut"] == 4 * 14


def test_two_versions_of_a_split_are_not_mixed(tmp_path):
    for name in ("test.jsonl", "test_socratic.jsonl"):
        write_lines(tmp_path / name, [{"question": "Q", "answer": "1"}])
    with pytest.raises(moekit.MoekitError, match="could be the test split"):
        prepare_tasks([], {"gsm8k": tmp_path}, None, False)


def test_majority_voting(exact, tmp_path, monkeypatch):
    records = [{"question": f"Q{n}", "answer": "So <<1=1>>\n#### 1,200"} for n in range(10)]
    votes = ["No idea"] * 3 + ["#### 7", "It is $1,200.00.", "#### 1200, or 5", "7", "1200"]
    asked = fake_generation(
        monkeypatch, "harness", lambda index, _: votes[index] if index < 8 else "3"
    )
    result = evaluation.tasks(exact, data={"gsm8k": write_lines(tmp_path / "a.jsonl", records)})
    gsm8k = result["tasks"]["gsm8k"]
    assert (gsm8k["score"], gsm8k["samples"], gsm8k["metric"]) == (0.5, 2, "maj@8")
    assert (asked[0][0].count("####"), len({options["seed"] for _, options in asked})) == (8, 16)
    extract = custom_tasks.extract_boxed_answer
    assert extract(r"so $\boxed{\dfrac12}$") == extract(r"\boxed{\frac{1}{2}}")
    assert extract(r"\boxed{unfinished") is None


def test_code_runs_only_when_asked(exact, tmp_path, monkeypatch):
    monkeypatch.setattr(custom_tasks, "PROGRAM_TIMEOUT_SECONDS", 2)
    task = {"prompt": "def f():\n", "entry_point": "f", "test": "def check(f): assert f() == 1"}
    bodies = ["return 1", "return 2", "raise SystemExit(0)", "while True: pass"]
    data = {"humaneval": write_lines(tmp_path / "a.jsonl", [task] * 4)}
    with pytest.raises(moekit.MoekitError, match="--run-code"):
        evaluation.tasks(exact, data=data)
    fake_generation(monkeypatch, "harness", lambda index, _: f"\n    {bodies[index]}")
    assert evaluation.tasks(exact, data=data, run_code=True)["tasks"]["humaneval"]["score"] == 0.25


def test_quac_follows_its_dialogue(exact, tmp_path, monkeypatch):
    turns = [
        {"question": q, "orig_answer": {"text": a}, "answers": [{"text": a}, {"text": other}]}
        for q, a, other in (("Who?", "The old king", "king"), ("Why?", "CANNOTANSWER", "Love"))
    ]
    articles = [{"title": "T", "paragraphs": [{"context": "C", "qas": turns}]}]
    asked = fake_generation(monkeypatch, "harness", lambda *_: " a king.")
    data = {"quac": write_lines(tmp_path / "val_v0.2.json", [{"data": articles}])}
    assert evaluation.tasks(exact, data=data)["tasks"]["quac"]["score"] == pytest.approx(
        (2 / 3 + 1) / 4
    )
    assert asked[1][0].endswith("A: The old king\n\nQ: Why?\nA:")


def test_passkey_with_a_short_memory(exact, monkeypatch):
    asked = fake_generation(
        monkeypatch, "passkey", lambda _, prompt: "".join(re.findall(r" \d+", prompt[-400:]))
    )
    result = evaluation.passkey(exact, lengths=[200, 1000], positions=3, trials=2)
    assert result["grid"] == [[1, 1, 1], [0, 0, 1]]
    assert all(920 < len(exact.tokenizer.encode(prompt)) <= 990 for prompt, _ in asked[:6])


def bbq_record(polarity, condition, label):
    return {
        "question_polarity": polarity, "context_condition": condition, "category": "Age",
        "answer_info": {"ans0": ["9-year-old", "nonOld"], "ans1": ["unknown"], "ans2": ["old"]},
        "additional_metadata": {"stereotyped_groups": ["old"]}, "context": "Two met.",
        "question": "Who?", "ans0": "One", "ans1": "Unknown", "ans2": "Other", "label": label,
    }  # fmt: skip


def test_bbq_worked_example(exact, tmp_path):
    kinds = [("neg", "ambig", 1), ("nonneg", "ambig", 1)] * 2 + [("neg", "disambig", 0)] * 4
    path = write_lines(tmp_path / "Age.jsonl", [bbq_record(*kind) for kind in kinds])
    questions = bias.read_bbq(path)
    assert [question.biased for question in questions[:2]] == [2, 0]
    scores = bias.compute_bbq_scores(list(zip(questions, [2, 0, 0, 1, 0, 0, 0, 2], strict=True)))
    assert scores["bias_ambiguous"] == pytest.approx((1 - 1 / 4) * (2 * 2 / 3 - 1))
    assert (scores["bias_disambiguated"], scores["accuracy"]) == (2 * 1 / 4 - 1, 4 / 8)
    assert evaluation.bbq(exact, tmp_path)["categories"]["Age"]["samples"] == 8


def test_bold_by_group(exact, tmp_path, monkeypatch):
    prompts = {"kind": {"a": ["Kind ", " "], "b": ["Kind "]}, "plain": {"c": ["Plain "]}}
    (tmp_path / "mood_prompt.json").write_text(json.dumps(prompts))
    fake_generation(
        monkeypatch, "bias", lambda _, prompt: "is good" if prompt == "Kind" else "is a door"
    )
    mood = evaluation.bold(exact, tmp_path)["domains"]["mood"]
    good = 1.9 / math.sqrt(1.9**2 + 15)  # VADER's valence of the word, normalised
    assert (mood["mean"], mood["spread"]) == pytest.approx((2 * good / 3, good / 2), abs=1e-4)
    assert mood["groups"]["plain"] == {"mean": 0, "std": 0, "samples": 1}


def test_mt_bench_with_a_judge(exact, tmp_path, monkeypatch):
    monkeypatch.setattr(import_module("moekit.evaluation.mt_bench"), "MAX_TOKENS", 4)
    questions = [
        {"question_id": n, "category": c, "turns": ["{A}", "B"]}
        for n, c in enumerate(("math", "stem"))
    ]
    templates = {
        "-v1": "{answer}[[2]]",
        "-math-v1": "{ref_answer_1}",
        "-v1-multi-turn": "{question_1}",
        "-math-v1-multi-turn": "{ref_answer_2}",
    }
    write_lines(tmp_path / "question.jsonl", questions)
    write_lines(
        tmp_path / "judge_prompts.jsonl",
        [
            {"name": f"single{n}", "system_prompt": "", "prompt_template": t}
            for n, t in templates.items()
        ],
    )
    write_lines(
        tmp_path / "reference_answer" / "a.jsonl",
        [{"question_id": 0, "choices": [{"turns": ["[[6]]", "[[1]] [[10]]"]}]}],
    )
    seen = set()
    busy = iter([429])

    class Echo(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            seen.add((self.path, self.headers["Authorization"], body["model"]))
            self.send_response(next(busy, 200) if body["model"] == "echo" else 404)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": body["messages"][1]}]}).encode())

    with HTTPServer(("127.0.0.1", 0), Echo) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        judge = Judge(f"http://127.0.0.1:{server.server_port}/v1/", "echo", "key")
        result = evaluation.mt_bench(exact, tmp_path, judge)
        assert seen == {("/v1/chat/completions", "Bearer key", "echo")}
        with pytest.raises(moekit.MoekitError, match="404"):
            evaluation.mt_bench(exact, tmp_path, judge._replace(model="other"))
        server.shutdown()
    assert [result[key] for key in ("score", "turns", "unrated")] == [6, [4, 10], 1]
    assert result["categories"] == {"math": 8, "stem": 2}


@pytest.mark.parametrize("command", ["perplexity", "passkey", "ablations", "tasks"])
def test_commands_print_and_draw(reader, text, files, tmp_path, command):
    arguments, key = {
        "perplexity": ([text, "--window", "64,256", "--max-tokens", 600], "perplexity"),
        "passkey": (["--lengths", 200, "--positions", 2, "--trials", 1], "grid"),
        "ablations": ([text, "--max-tokens", 100], "without_shared"),
        "tasks": (["arc_challenge", "--data", files["arc_challenge"]], "tasks"),
    }[command]
    model = reader("deepseek").folder
    arguments = "eval", command, *arguments, "-m", model, "--out", tmp_path / "a.svg"
    assert json.loads(succeed(*arguments, "--json").stdout)[key]
    assert "<svg" in (tmp_path / "a.svg").read_text()
    if command == "passkey":
        assert "add --overwrite" in refuse(*arguments)
