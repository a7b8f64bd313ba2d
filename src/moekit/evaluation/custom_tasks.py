"""The benchmarks whose protocol in the Mixtral paper is not lm-evaluation-harness's."""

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
"""The paper does not give its own."""

PROGRAM_TIMEOUT_SECONDS = 10
RUN_BYTES = 2**32
STARTED_MARKER, PASSED_MARKER = "the program started", "all the tests passed"
RUNNER_SCRIPT = f"""
import contextlib, os, resource, sys
with contextlib.suppress(ValueError, OSError):  # macOS refuses, as does a lower hard limit
    resource.setrlimit(resource.RLIMIT_DATA, ({RUN_BYTES}, {RUN_BYTES}))
program, report = sys.stdin.buffer.read(), os.dup(1)
for stream in (1, 2):
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
os.write(report, b"{STARTED_MARKER}")
exec(program.decode(), {{}})
os.write(report, b"{PASSED_MARKER}")
"""
MATH_SUBJECTS = (
    "algebra", "counting_and_probability", "geometry", "intermediate_algebra", "number_theory",
    "prealgebra", "precalculus",
)  # fmt: skip


class CustomTask(NamedTuple):
    hub_datasets: list[tuple[str, str | None]]  # datasets and their subsets
    prompt: Callable[[Doc], str]
    solution: Callable[[Doc], str]  # as a shot shows it
    until: list[str]
    score: Callable[[Doc, Sequence[str]], float]
    num_votes: int = 1
    max_tokens: int = 512
    prepare: Callable[[dict[str, Rows]], dict[str, Rows]] = dict
    required_fields: tuple[str, ...] = ()  # the fields that only scoring reads


def majority(votes: Sequence[str | None]) -> str | None:
    """The commonest, or of those the earliest. An answer that gives none does not vote."""
    return next((vote for vote, _ in Counter(filter(None, votes)).most_common(1)), None)


def final_number(text: str) -> str | None:
    """The first after GSM8K's `####`, or else the last."""
    _, marker, after = text.partition("####")
    numbers = re.findall(r"-?\d+(?:\.\d+)?", re.sub(r"(?<=\d),(?=\d{3})", "", after or text))
    return str(float(numbers[0 if marker else -1])) if numbers else None


def extract_boxed_answer(text: str) -> str | None:
    from lm_eval.tasks.hendrycks_math import utils

    with suppress(AssertionError, TypeError, IndexError):  # its way to say that there is none
        answer = utils.remove_boxed(utils.last_boxed_only_string(text))
        with suppress(AssertionError, ValueError, IndexError):
            return str(utils.strip_string(answer))
        return str(answer)
    return None


def program_passes(program: str) -> bool:
    """Whether it runs to its end, in a process and a folder of its own. That is not a sandbox.

    A failure to start it is the machine's and not the model's, so that is an error.
    """
    try:
        report = _run(program)
    except OSError as error:
        report = str(error)
    if STARTED_MARKER not in report:
        cause = report.strip().rpartition("\n")[2] or "it gave no reason"
        raise MoekitError(
            f"Cannot run programs here ({cause}). Check that {sys.executable} starts with no "
            "environment variables, and that the temporary folder has room."
        )
    return PASSED_MARKER in report


def _run(program: str) -> str:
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
            with suppress(ProcessLookupError, PermissionError):  # macOS's word for an ended group
                os.killpg(process.pid, signal.SIGKILL)  # with whatever it has started
        report.seek(0)
        return report.read().decode(errors="replace")


def overlap(answer: str, reference: str) -> float:
    """F1 over words, without case, punctuation or articles."""
    ours, theirs = (
        Counter(re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(NO_PUNCTUATION)).split())
        for text in (answer, reference)
    )
    return 2 * (ours & theirs).total() / max(ours.total() + theirs.total(), 1)


NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def _by_vote(
    extract: Callable[[str], str | None], field: str
) -> Callable[[Doc, Sequence[str]], float]:
    def score(doc: Doc, texts: Sequence[str]) -> float:
        vote = majority([*map(extract, texts)])
        return float(vote is not None and vote == extract(doc[field]))

    return score


def _quac_score(doc: Doc, texts: Sequence[str]) -> float:
    """As QuAC does it: the best match among all references but one, averaged over that one."""
    given = [text for text in doc["references"] if text != "CANNOTANSWER"]
    if 2 * len(given) <= len(doc["references"]):
        return float(texts[0].strip() == "CANNOTANSWER")
    scores = [overlap(texts[0], reference) for reference in given]
    return sum(max(scores[:n] + scores[n + 1 :] or scores) for n in range(len(scores))) / len(
        scores
    )


def _quac_turns(splits: dict[str, Rows]) -> dict[str, Rows]:
    """QuAC's own file, as one question after each stretch of its true dialogue."""
    turns = []
    for article in (splits.get("validation") or splits.get("test") or [{"data": []}])[0]["data"]:
        for paragraph in article["paragraphs"]:
            text = f"{article['title']}\n\n{paragraph['context']}\n"
            for turn in paragraph["qas"]:
                text += f"\nQ: {turn['question']}\nA:"
                turns.append({"text": text, "references": [a["text"] for a in turn["answers"]]})
                text += f" {turn['orig_answer']['text']}\n"
    return {"test": turns}


def _mbpp_splits(splits: dict[str, Rows]) -> dict[str, Rows]:
    """Its ids say what each task is for."""
    rows = sorted((row for each in splits.values() for row in each), key=lambda row: row["task_id"])
    return {
        "train": [row for row in rows if row["task_id"] <= 10],
        "test": [row for row in rows if 10 < row["task_id"] <= 510],
    }


def _mbpp_prompt(doc: Doc) -> str:
    task, tests = doc.get("prompt") or doc["text"], "\n".join(doc["test_list"])
    return f"Task: {task}\nIt must pass these tests:\n{tests}\n[BEGIN]\n"


CUSTOM_TASKS = {
    "gsm8k": CustomTask(
        [("openai/gsm8k", "main")],
        lambda doc: f"Question: {doc['question']}\nAnswer:",
        lambda doc: " " + re.sub(r"<<.*?>>", "", doc["answer"]),
        ["Question:"],
        _by_vote(final_number, "answer"),
        required_fields=("answer",),
        num_votes=8,
        max_tokens=256,
    ),
    "math": CustomTask(
        [("EleutherAI/hendrycks_math", subject) for subject in MATH_SUBJECTS],
        lambda doc: f"Problem:\n{doc['problem']}\n\nSolution:",
        lambda doc: " " + doc["solution"],
        ["Problem:"],
        _by_vote(extract_boxed_answer, "solution"),
        required_fields=("solution",),
        num_votes=4,
    ),
    "humaneval": CustomTask(
        [("openai/openai_humaneval", None)],
        lambda doc: doc["prompt"].rstrip(),
        lambda doc: "\n" + doc["canonical_solution"],
        ["\nclass", "\ndef", "\n#", "\nif", "\nprint", "\n```"],
        lambda doc, texts: program_passes(
            f"{doc['prompt'].rstrip()}{texts[0]}\n{doc['test']}\ncheck({doc['entry_point']})"
        ),
        required_fields=("test", "entry_point"),
    ),
    "mbpp": CustomTask(
        [("google-research-datasets/mbpp", "sanitized")],
        _mbpp_prompt,
        lambda doc: doc["code"] + "\n[DONE]",
        ["[DONE]"],
        lambda doc, texts: program_passes(
            "\n".join([*doc.get("test_imports", []), texts[0], *doc["test_list"]])
        ),
        prepare=_mbpp_splits,
    ),
    "quac": CustomTask(
        [], lambda doc: doc["text"], lambda doc: " " + doc["references"][0], ["\n"], _quac_score,
        max_tokens=64, prepare=_quac_turns,
    ),
}  # fmt: skip


def build_task_config(
    name: str, splits: dict[str, Rows], shots: int, metric: str
) -> dict[str, Any]:
    """The shots are the first of the training set, or failing that, are taken out of the test."""
    import datasets

    task = CUSTOM_TASKS[name]
    rows, examples = select_eval_and_fewshot_rows(task.prepare(splits), shots)
    rows = rows[shots:] if rows is examples else rows
    if missing := [
        field for field in task.required_fields if any(field not in row for row in rows)
    ]:
        raise MoekitError(f"A question has no {missing[0]}. Add that field.")
    opening = "".join(f"{task.prompt(row)}{task.solution(row)}\n\n" for row in examples[:shots])
    docs = [{"index": i, "prompt": opening + task.prompt(row)} for i, row in enumerate(rows)]
    sampling = {
        "do_sample": task.num_votes > 1,
        "temperature": VOTING_TEMPERATURE * (task.num_votes > 1),
    }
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
