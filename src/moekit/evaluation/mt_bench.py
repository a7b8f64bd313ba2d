"""MT-Bench (Zheng et al., arXiv 2306.05685): two turns, each rated from 1 to 10 by a judge."""

import json
import logging
import os
import re
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import httpx2

from moekit.errors import MoekitError
from moekit.evaluation.local_data import Rows, read_file_rows
from moekit.evaluation.scoring import generate_texts
from moekit.llm import LLM
from moekit.utils import console
from moekit.utils.output_paths import stage_output

logger = logging.getLogger(__name__)

TEMPERATURES = {"writing": 0.7, "roleplay": 0.7, "stem": 0.1, "humanities": 0.1}
"""The other categories are greedy."""

NEED_REFERENCES = ("math", "reasoning", "coding")
MAX_TOKENS = 1024
RETRY_SECONDS = (1, 4, 15, 40)
RATING = re.compile(r"\[\[(\d+(?:\.\d+)?)\]\]")
Name = str | os.PathLike[str]


class Judge(NamedTuple):
    url: str  # the base of an OpenAI-compatible API, such as http://127.0.0.1:8000/v1
    model: str
    key: str | None = None

    def rate(self, system: str, prompt: str) -> float | None:
        messages = [{"role": "system", "content": system}, {"role": "user", "content": prompt}]
        try:
            for pause in (*RETRY_SECONDS, 0):
                reply = httpx2.post(
                    f"{self.url.rstrip('/')}/chat/completions",
                    json={"model": self.model, "messages": messages, "temperature": 0},
                    headers={"Authorization": f"Bearer {self.key}"} if self.key else {},
                    timeout=600,
                )
                if reply.status_code != 429 and not reply.is_server_error:
                    break
                time.sleep(pause)
            verdict = reply.raise_for_status().json()["choices"][0]["message"]["content"] or ""
        except (httpx2.HTTPError, httpx2.InvalidURL, ValueError, LookupError, TypeError) as error:
            cause = str(error).partition("\n")[0].rstrip(".")
            raise MoekitError(
                f"The judge did not answer: {cause}. Check its URL, model and key."
            ) from None
        # The verdict ends with its rating, and may quote another before that.
        return next(
            (r for r in map(float, reversed(RATING.findall(verdict))) if 1 <= r <= 10), None
        )


def read_questions(folder: Name, limit: int | None) -> Rows:
    """`limit` is for each category."""
    questions = read_file_rows(Path(folder, "question.jsonl"))
    if not all(
        {"question_id", "category"} <= q.keys() and len(q.get("turns", ())) == 2 for q in questions
    ):
        raise MoekitError(f"{folder} does not hold MT-Bench's questions. Use FastChat's mt_bench.")
    by_category = [
        [q for q in questions if q["category"] == c]
        for c in dict.fromkeys(q["category"] for q in questions)
    ]
    return [question for each in by_category for question in each[:limit]]


def generate_answers(llm: LLM, questions: Rows, seed: int = 0) -> Rows:
    """In FastChat's form."""
    chats: list[Rows] = [[] for _ in questions]
    for turn in range(2):
        prompts: list[tuple[Rows, dict[str, Any]]] = []
        for chat, question in zip(chats, questions, strict=True):
            chat.append({"role": "user", "content": question["turns"][turn]})
            options = {
                "temperature": TEMPERATURES.get(question["category"], 0),
                "max_tokens": MAX_TOKENS,
            }
            prompts.append((chat, options | {"seed": seed + len(prompts)}))
        for chat, text in zip(chats, generate_texts(llm, prompts), strict=True):
            chat.append({"role": "assistant", "content": text})
    return [
        {
            "question_id": question["question_id"],
            "model_id": llm.model_info["model"],
            "choices": [{"index": 0, "turns": [message["content"] for message in chat[1::2]]}],
        }
        for question, chat in zip(questions, chats, strict=True)
    ]


def save_answers(rows: Rows, path: Name, overwrite: bool = False) -> None:
    with stage_output(Path(path), overwrite) as staged:
        staged.write_text("".join(json.dumps(row) + "\n" for row in rows))


class JudgePrompts:
    """The folder's own prompts for the judge, and its reference answers."""

    def __init__(self, folder: Name, questions: Rows) -> None:
        self.questions, path = questions, Path(folder)
        beside = path.absolute().parent / "judge_prompts.jsonl"  # where FastChat keeps them
        prompts = read_file_rows(path / beside.name if (path / beside.name).exists() else beside)
        self._templates = {row.get("name"): row for row in prompts}
        files = sorted(path.glob("reference_answer/*.jsonl"))[:1]
        self._references = _turns([row for file in files for row in read_file_rows(file)])
        for question in questions:
            if (
                question["category"] in NEED_REFERENCES
                and question["question_id"] not in self._references
            ):
                raise MoekitError(
                    f"{folder} has no reference answer to question {question['question_id']}. "
                    "Add FastChat's reference_answer folder."
                )
            for turn in range(2):  # so that a missing prompt shows before any answer is written
                self.prompts(question, ["", ""], turn)

    def prompts(self, question: dict[str, Any], said: list[str], turn: int) -> tuple[str, str]:
        reference = self._references.get(question["question_id"])
        name = f"single{'-math' * bool(reference)}-v1{'-multi-turn' * turn}"
        if (template := self._templates.get(name)) is None:
            raise MoekitError(f"judge_prompts.jsonl has no {name}. Use FastChat's file.")
        parts = {"question": question["turns"], "answer": said, "ref_answer": reference or ["", ""]}
        fields = {f"{name}_{n + 1}": texts[n] for name, texts in parts.items() for n in range(2)}
        fields |= {name: texts[0] for name, texts in parts.items()}
        return template["system_prompt"], template["prompt_template"].format(**fields)


def judge_answers(rubric: JudgePrompts, given: Rows, judge: Judge) -> dict[str, Any]:
    """A judge that fails at once is an error. One that fails later loses only those verdicts."""
    questions, turns = rubric.questions, _turns(given)
    if missing := [q["question_id"] for q in questions if q["question_id"] not in turns]:
        raise MoekitError(f"There is no answer to question {missing[0]}. Use the same --limit.")
    cases = [(question, turn) for question in questions for turn in range(2)]
    first, *others = (rubric.prompts(q, turns[q["question_id"]], turn) for q, turn in cases)

    def rating(prompts: tuple[str, str]) -> float | None:
        try:
            return judge.rate(*prompts)
        except MoekitError as error:
            logger.info(str(error))
            return None
        finally:
            advance(1)

    with console.progress_bar("Judging", len(others)) as advance, ThreadPoolExecutor(4) as pool:
        ratings = list(zip(cases, [judge.rate(*first), *pool.map(rating, others)], strict=True))

    def mean(category: str | None = None, turns: Sequence[int] = (0, 1)) -> float | None:
        values = [
            r
            for (q, turn), r in ratings
            if r and turn in turns and category in (None, q["category"])
        ]
        return fmean(values) if values else None

    return {
        "judge": judge.model,
        "score": mean(),
        "turns": [mean(turns=[turn]) for turn in range(2)],
        "categories": {question["category"]: mean(question["category"]) for question in questions},
        "questions": len(questions),
        "unrated": sum(value is None for _, value in ratings),
    }


def mt_bench(
    llm: LLM, folder: Name, judge: Judge | None = None, *, limit: int | None = None, seed: int = 0
) -> dict[str, Any]:
    """`folder` is FastChat's `mt_bench`. The result has the `answers`, and with a judge, scores."""
    questions = read_questions(folder, limit)
    rubric = JudgePrompts(folder, questions) if judge else None
    if judge:  # its failure would otherwise take the answers with it
        judge.rate("This is a test of the connection.", "Reply with [[1]].")
    given = generate_answers(llm, questions, seed)
    return (
        llm.model_info
        | (judge_answers(rubric, given, judge) if rubric and judge else {})
        | {"answers": given}
    )


def _turns(rows: Rows) -> dict[Any, list[str]]:
    turns = {}
    for row in rows:
        match row:
            case {"question_id": int(key) | str(key), "choices": [{"turns": [str(a), str(b)]}, *_]}:
                turns[key] = [a, b]
            case _:
                raise MoekitError(f"{row!r:.60} is not two turns in FastChat's form. Correct it.")
    return turns
