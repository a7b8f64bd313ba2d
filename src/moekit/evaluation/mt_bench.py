"""MT-Bench (Zheng et al., arXiv 2306.05685): two turns, each rated from 1 to 10 by a judge."""

import json
import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import httpx2

from moekit import console
from moekit.errors import MoekitError
from moekit.evaluation.files import Rows, rows_of
from moekit.evaluation.scoring import answers
from moekit.files import replacing
from moekit.llm import LLM

TEMPERATURES = {"writing": 0.7, "roleplay": 0.7, "stem": 0.1, "humanities": 0.1}
"""The other categories are greedy."""

MAX_TOKENS = 1024
RATING = re.compile(r"\[\[(\d+(?:\.\d+)?)\]\]")
Name = str | os.PathLike[str]


class Judge(NamedTuple):
    url: str  # the base of an OpenAI-compatible API, such as http://127.0.0.1:8000/v1
    model: str
    key: str | None = None

    def rate(self, system: str, prompt: str) -> float | None:
        messages = [{"role": "system", "content": system}, {"role": "user", "content": prompt}]
        try:
            reply = httpx2.post(
                f"{self.url.rstrip('/')}/chat/completions",
                json={"model": self.model, "messages": messages, "temperature": 0},
                headers={"Authorization": f"Bearer {self.key}"} if self.key else {},
                timeout=600,
            )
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
    questions = rows_of(Path(folder, "question.jsonl"))
    if not all(
        {"question_id", "category"} <= q.keys() and len(q.get("turns", ())) == 2 for q in questions
    ):
        raise MoekitError(f"{folder} does not hold MT-Bench's questions. Use FastChat's mt_bench.")
    by_category = [
        [q for q in questions if q["category"] == c]
        for c in dict.fromkeys(q["category"] for q in questions)
    ]
    return [question for each in by_category for question in each[:limit]]


def answer(llm: LLM, questions: Rows, seed: int = 0) -> Rows:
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
        for chat, text in zip(chats, answers(llm, prompts, is_chat=True), strict=True):
            chat.append({"role": "assistant", "content": text})
    return [
        {
            "question_id": question["question_id"],
            "model_id": llm.identity["model"],
            "choices": [{"index": 0, "turns": [message["content"] for message in chat[1::2]]}],
        }
        for question, chat in zip(questions, chats, strict=True)
    ]


def save_answers(rows: Rows, path: Name) -> None:
    with replacing(Path(path)) as partial:
        partial.write_text("".join(json.dumps(row) + "\n" for row in rows))


def judged(folder: Name, questions: Rows, given: Rows, judge: Judge) -> dict[str, Any]:
    """With the folder's own prompts, and its reference answers where it has them."""
    templates = {row.get("name"): row for row in _judge_prompts(Path(folder))}
    files = sorted(Path(folder).glob("reference_answer/*.jsonl"))[:1]
    references, turns = _turns([row for file in files for row in rows_of(file)]), _turns(given)
    if missing := [q["question_id"] for q in questions if q["question_id"] not in turns]:
        raise MoekitError(f"There is no answer to question {missing[0]}. Use the same --limit.")

    def rating(question: dict[str, Any], turn: int) -> float | None:
        said = turns[question["question_id"]]
        reference = references.get(question["question_id"])
        template = templates[f"single{'-math' * bool(reference)}-v1{'-multi-turn' * turn}"]
        parts = {"question": question["turns"], "answer": said, "ref_answer": reference or ["", ""]}
        fields = {f"{name}_{n + 1}": texts[n] for name, texts in parts.items() for n in range(2)}
        fields |= {name: texts[0] for name, texts in parts.items()}
        value = judge.rate(template["system_prompt"], template["prompt_template"].format(**fields))
        advance(1)
        return value

    cases = [(question, turn) for question in questions for turn in range(2)]
    with console.progress("Judging", len(cases)) as advance, ThreadPoolExecutor(4) as pool:
        ratings = list(zip(cases, pool.map(lambda case: rating(*case), cases), strict=True))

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
    given = answer(llm, questions, seed)
    return (
        llm.identity
        | (judged(folder, questions, given, judge) if judge else {})
        | {"answers": given}
    )


def _judge_prompts(folder: Path) -> Rows:
    """FastChat keeps them beside the folder."""
    beside = folder.absolute().parent / "judge_prompts.jsonl"
    return rows_of(beside if beside.exists() else folder / beside.name)


def _turns(rows: Rows) -> dict[Any, list[str]]:
    try:
        return {row["question_id"]: row["choices"][0]["turns"] for row in rows}
    except (LookupError, TypeError):
        raise MoekitError(
            "The answers are not in FastChat's form. Write them with --out."
        ) from None
