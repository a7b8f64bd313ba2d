"""Benchmarks for which the Mixtral paper's protocol differs from lm-evaluation-harness's."""

import os
import re
import signal
import string
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from moekit.errors import MoekitError
from moekit.evaluation.local_data import Rows, select_eval_and_fewshot_rows

Doc = dict[str, Any]

VOTING_TEMPERATURE = 0.7
"""The temperature for majority voting. The paper does not state the one that it used."""

PROGRAM_TIMEOUT_SECONDS = 10
PROGRAM_MEMORY_BYTES = 2**32
STARTED_MARKER = "the program started"
PASSED_MARKER = "all the tests passed"
RUNNER_SCRIPT = f"""
import contextlib, os, resource, sys
with contextlib.suppress(ValueError, OSError):  # macOS refuses, as does a lower hard limit
    resource.setrlimit(resource.RLIMIT_DATA, ({PROGRAM_MEMORY_BYTES}, {PROGRAM_MEMORY_BYTES}))
program, report = sys.stdin.buffer.read(), os.dup(1)
for stream in (1, 2):
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
os.write(report, b"{STARTED_MARKER}")
exec(program.decode(), {{}})
os.write(report, b"{PASSED_MARKER}")
"""
NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
MATH_SUBJECTS = (
    "algebra", "counting_and_probability", "geometry", "intermediate_algebra", "number_theory",
    "prealgebra", "precalculus",
)  # fmt: skip


class CustomTask(NamedTuple):
    """A generation benchmark: its data, its prompt and its scoring."""

    hub_datasets: list[tuple[str, str | None]]  # Each dataset's name and subset on the hub.
    prompt: Callable[[Doc], str]
    solution: Callable[[Doc], str]  # The text that follows the prompt in a few-shot example.
    until: list[str]  # The stop strings.
    score: Callable[[Doc, Sequence[str]], float]  # This takes one completion for each vote.
    num_votes: int = 1
    max_tokens: int = 512
    prepare: Callable[[dict[str, Rows]], dict[str, Rows]] = dict  # This rearranges the splits.
    required_fields: tuple[str, ...] = ()  # Only scoring reads these, so they are checked early.


def majority_vote(votes: Sequence[str | None]) -> str | None:
    """Return the commonest answer, or the earliest in a tie. Missing answers do not vote."""
    return next((vote for vote, _ in Counter(filter(None, votes)).most_common(1)), None)


def extract_final_number(text: str) -> str | None:
    """Return the first number after GSM8K's `####` or, without that marker, the last number."""
    _, marker, after = text.partition("####")
    numbers = re.findall(r"-?\d+(?:\.\d+)?", re.sub(r"(?<=\d),(?=\d{3})", "", after or text))
    return str(float(numbers[0 if marker else -1])) if numbers else None


def extract_boxed_answer(text: str) -> str | None:
    """Return the normalised content of the last LaTeX box, as MATH is scored."""
    from lm_eval.tasks.hendrycks_math import utils

    with suppress(AssertionError, TypeError, IndexError):  # These mean that there is no box.
        answer = utils.remove_boxed(utils.last_boxed_only_string(text))
        with suppress(AssertionError, ValueError, IndexError):
            return str(utils.strip_string(answer))
        return str(answer)
    return None


def program_passes(program: str) -> bool:
    """Return whether a program runs to its end.

    It gets a process and a folder of its own, which is not a sandbox. A failure to start it is not
    the model's fault, so that raises an error.
    """
    try:
        report = _run_program(program)
    except OSError as error:
        report = str(error)
    if STARTED_MARKER not in report:
        cause = report.strip().rpartition("\n")[2] or "it gave no reason"
        raise MoekitError(
            f"Cannot run programs here ({cause}). Check that {sys.executable} starts with no "
            "environment variables, and that the temporary folder has room."
        )
    return PASSED_MARKER in report


def _run_program(program: str) -> str:
    """Return the runner's output, which holds its markers but nothing that `program` prints."""
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        tempfile.TemporaryFile() as report,
        subprocess.Popen(
            [sys.executable, "-I", "-c", RUNNER_SCRIPT], stdin=subprocess.PIPE, stdout=report,
            stderr=report, cwd=folder, env={}, start_new_session=True,
        ) as process,
    ):  # fmt: skip
        try:
            with suppress(subprocess.TimeoutExpired):
                process.communicate(program.encode(), PROGRAM_TIMEOUT_SECONDS)
        finally:
            # Kill its children too. macOS raises PermissionError for a group that has ended.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
        report.seek(0)
        return report.read().decode(errors="replace")


def word_f1(answer: str, reference: str) -> float:
    """Return the F1 score over words, ignoring case, punctuation and articles."""
    predicted = _count_words(answer)
    expected = _count_words(reference)
    return 2 * (predicted & expected).total() / max(predicted.total() + expected.total(), 1)


def _count_words(text: str) -> Counter[str]:
    return Counter(re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(NO_PUNCTUATION)).split())


def _make_vote_scorer(
    extract: Callable[[str], str | None], field: str
) -> Callable[[Doc, Sequence[str]], float]:
    """Return a scorer that compares the majority's answer with the one in `doc[field]`."""

    def score(doc: Doc, texts: Sequence[str]) -> float:
        vote = majority_vote([*map(extract, texts)])
        return float(vote is not None and vote == extract(doc[field]))

    return score


def _quac_score(doc: Doc, texts: Sequence[str]) -> float:
    """Return QuAC's F1: the best match with one reference left out, averaged over that one."""
    references = [text for text in doc["references"] if text != "CANNOTANSWER"]
    if 2 * len(references) <= len(doc["references"]):
        return float(texts[0].strip() == "CANNOTANSWER")
    scores = [word_f1(texts[0], reference) for reference in references]
    best = [max(scores[:n] + scores[n + 1 :] or scores) for n in range(len(scores))]
    return sum(best) / len(best)


def _quac_turns(splits: dict[str, Rows]) -> dict[str, Rows]:
    """Turn QuAC's original file into one row for each question, after the true dialogue so far."""
    turns = []
    rows = splits.get("validation") or splits.get("test")
    for article in rows[0]["data"] if rows else ():
        for paragraph in article["paragraphs"]:
            text = f"{article['title']}\n\n{paragraph['context']}\n"
            for turn in paragraph["qas"]:
                text += f"\nQ: {turn['question']}\nA:"
                turns.append({"text": text, "references": [a["text"] for a in turn["answers"]]})
                text += f" {turn['orig_answer']['text']}\n"
    return {"test": turns}


def _mbpp_splits(splits: dict[str, Rows]) -> dict[str, Rows]:
    """Split MBPP by task id: those up to 10 are few-shot examples, and 11 to 510 are the test."""
    rows = [row for split in splits.values() for row in split]
    rows.sort(key=lambda row: row["task_id"])
    return {
        "train": [row for row in rows if row["task_id"] <= 10],
        "test": [row for row in rows if 10 < row["task_id"] <= 510],
    }


def _mbpp_prompt(doc: Doc) -> str:
    task = doc.get("prompt") or doc["text"]
    tests = "\n".join(doc["test_list"])
    return f"Task: {task}\nIt must pass these tests:\n{tests}\n[BEGIN]\n"


CUSTOM_TASKS = {
    "gsm8k": CustomTask(
        hub_datasets=[("openai/gsm8k", "main")],
        prompt=lambda doc: f"Question: {doc['question']}\nAnswer:",
        solution=lambda doc: " " + re.sub(r"<<.*?>>", "", doc["answer"]),
        until=["Question:"],
        score=_make_vote_scorer(extract_final_number, "answer"),
        required_fields=("answer",),
        num_votes=8,
        max_tokens=256,
    ),
    "math": CustomTask(
        hub_datasets=[("EleutherAI/hendrycks_math", subject) for subject in MATH_SUBJECTS],
        prompt=lambda doc: f"Problem:\n{doc['problem']}\n\nSolution:",
        solution=lambda doc: " " + doc["solution"],
        until=["Problem:"],
        score=_make_vote_scorer(extract_boxed_answer, "solution"),
        required_fields=("solution",),
        num_votes=4,
    ),
    "humaneval": CustomTask(
        hub_datasets=[("openai/openai_humaneval", None)],
        prompt=lambda doc: doc["prompt"].rstrip(),
        solution=lambda doc: "\n" + doc["canonical_solution"],
        until=["\nclass", "\ndef", "\n#", "\nif", "\nprint", "\n```"],
        score=lambda doc, texts: program_passes(
            f"{doc['prompt'].rstrip()}{texts[0]}\n{doc['test']}\ncheck({doc['entry_point']})"
        ),
        required_fields=("test", "entry_point"),
    ),
    "mbpp": CustomTask(
        hub_datasets=[("google-research-datasets/mbpp", "sanitized")],
        prompt=_mbpp_prompt,
        solution=lambda doc: doc["code"] + "\n[DONE]",
        until=["[DONE]"],
        score=lambda doc, texts: program_passes(
            "\n".join([*doc.get("test_imports", []), texts[0], *doc["test_list"]])
        ),
        prepare=_mbpp_splits,
    ),
    "quac": CustomTask(
        hub_datasets=[],
        prompt=lambda doc: doc["text"],
        solution=lambda doc: " " + doc["references"][0],
        until=["\n"],
        score=_quac_score,
        max_tokens=64,
        prepare=_quac_turns,
    ),
}


def build_task_config(
    name: str, splits: dict[str, Rows], shots: int, metric: str
) -> dict[str, Any]:
    """Return the lm-evaluation-harness config of a custom task.

    The few-shot examples are the first rows of the training set. If there is only one split, they
    are its first rows, which are then not scored.
    """
    import datasets

    task = CUSTOM_TASKS[name]
    rows, examples = select_eval_and_fewshot_rows(task.prepare(splits), shots)
    rows = rows[shots:] if rows is examples else rows
    for field in task.required_fields:
        if any(field not in row for row in rows):
            raise MoekitError(f"A question has no {field}. Add that field.")
    few_shot = "".join(f"{task.prompt(row)}{task.solution(row)}\n\n" for row in examples[:shots])
    docs = [{"index": i, "prompt": few_shot + task.prompt(row)} for i, row in enumerate(rows)]
    do_sample = task.num_votes > 1
    sampling = {"do_sample": do_sample, "temperature": VOTING_TEMPERATURE if do_sample else 0.0}
    return {
        "task": f"moekit_{name}",
        "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(docs)},
        "test_split": "test",
        "output_type": "generate_until",
        "doc_to_text": "prompt",
        "doc_to_target": "index",
        "num_fewshot": 0,
        "repeats": task.num_votes,
        "generation_kwargs": {"until": task.until, "max_gen_toks": task.max_tokens, **sampling},
        "filter_list": [
            {"name": "all", "filter": [{"function": "take_first_k", "k": task.num_votes}]}
        ],
        "process_results": lambda doc, texts: {
            metric: float(task.score(rows[doc["index"]], texts[0]))
        },
        "metric_list": [{"metric": metric, "aggregation": "mean", "higher_is_better": True}],
    }
