"""MT-Bench (Zheng et al., arXiv 2306.05685): two turns, each rated from 1 to 10 by a judge."""

import json
import logging
import os
import re
import time
from collections import defaultdict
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
"""The temperature of each category. The others use greedy decoding."""

REFERENCE_CATEGORIES = ("math", "reasoning", "coding")
NUM_TURNS = 2
MAX_TOKENS = 1024
RETRY_SECONDS = (1, 4, 15, 40)
RATING = re.compile(r"\[\[(\d+(?:\.\d+)?)\]\]")
StrPath = str | os.PathLike[str]


class Judge(NamedTuple):
    """A judge model behind an OpenAI-compatible API."""

    url: str  # The API's base, such as http://127.0.0.1:8000/v1.
    model: str
    key: str | None = None

    def rate(self, system: str, prompt: str) -> float | None:
        """Return the judge's rating, or None if its verdict has none. A busy judge is retried."""
        messages = [{"role": "system", "content": system}, {"role": "user", "content": prompt}]
        try:
            for pause in (*RETRY_SECONDS, 0):
                response = httpx2.post(
                    f"{self.url.rstrip('/')}/chat/completions",
                    json={"model": self.model, "messages": messages, "temperature": 0},
                    headers={"Authorization": f"Bearer {self.key}"} if self.key else {},
                    timeout=600,
                )
                if response.status_code != 429 and not response.is_server_error:
                    break
                time.sleep(pause)
            verdict = response.raise_for_status().json()["choices"][0]["message"]["content"] or ""
        except (httpx2.HTTPError, httpx2.InvalidURL, ValueError, LookupError, TypeError) as error:
            cause = str(error).partition("\n")[0].rstrip(".")
            raise MoekitError(
                f"The judge did not answer: {cause}. Check its URL, model and key."
            ) from None
        # The verdict ends with its rating, and may quote another before that.
        ratings = map(float, reversed(RATING.findall(verdict)))
        return next((rating for rating in ratings if 1 <= rating <= 10), None)


def read_questions(folder: StrPath, limit: int | None) -> Rows:
    """Return the first `limit` questions of each category."""
    categories: dict[str, Rows] = defaultdict(list)
    for question in read_file_rows(Path(folder, "question.jsonl")):
        has_fields = {"question_id", "category"} <= question.keys()
        if not has_fields or len(question.get("turns", ())) != NUM_TURNS:
            raise MoekitError(
                f"{folder} does not hold MT-Bench's questions. Use FastChat's mt_bench."
            )
        categories[question["category"]].append(question)
    return [question for category in categories.values() for question in category[:limit]]


def generate_answers(llm: LLM, questions: Rows, seed: int = 0) -> Rows:
    """Answer both turns of each question, and return the answers in FastChat's format."""
    chats: list[Rows] = [[] for _ in questions]
    for turn in range(NUM_TURNS):
        prompts: list[tuple[Rows, dict[str, Any]]] = []
        for chat, question in zip(chats, questions, strict=True):
            chat.append({"role": "user", "content": question["turns"][turn]})
            options = {
                "temperature": TEMPERATURES.get(question["category"], 0),
                "max_tokens": MAX_TOKENS,
                "seed": seed + len(prompts),
            }
            prompts.append((chat, options))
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


def save_answers(rows: Rows, path: StrPath, overwrite: bool = False) -> None:
    with stage_output(Path(path), overwrite) as staged:
        staged.write_text("".join(json.dumps(row) + "\n" for row in rows))


class JudgePrompts:
    """The judge's prompt templates and reference answers, from FastChat's folder."""

    def __init__(self, folder: StrPath, questions: Rows) -> None:
        self.questions = questions
        path = Path(folder)
        templates_file = path / "judge_prompts.jsonl"
        if not templates_file.exists():  # FastChat keeps the file beside the folder.
            templates_file = path.absolute().parent / templates_file.name
        self._templates = {row.get("name"): row for row in read_file_rows(templates_file)}
        files = sorted(path.glob("reference_answer/*.jsonl"))
        self._references = _index_turns(read_file_rows(files[0])) if files else {}
        for question in questions:
            question_id = question["question_id"]
            if question["category"] in REFERENCE_CATEGORIES and question_id not in self._references:
                raise MoekitError(
                    f"{folder} has no reference answer to question {question_id}. "
                    "Add FastChat's reference_answer folder."
                )
            for turn in range(NUM_TURNS):  # This finds a missing template before any generation.
                self.render(question, ["", ""], turn)

    def render(self, question: dict[str, Any], answers: list[str], turn: int) -> tuple[str, str]:
        """Return the system and user prompts that ask the judge to rate one turn."""
        reference = self._references.get(question["question_id"])
        name = "single-math-v1" if reference else "single-v1"
        if turn:
            name += "-multi-turn"
        if (template := self._templates.get(name)) is None:
            raise MoekitError(f"judge_prompts.jsonl has no {name}. Use FastChat's file.")
        sources = {
            "question": question["turns"],
            "answer": answers,
            "ref_answer": reference or ["", ""],
        }
        fields: dict[str, str] = {}
        for field, (first, second) in sources.items():
            fields |= {field: first, f"{field}_1": first, f"{field}_2": second}
        return template["system_prompt"], template["prompt_template"].format(**fields)


def judge_answers(judge_prompts: JudgePrompts, answers: Rows, judge: Judge) -> dict[str, Any]:
    """Rate every turn, and return the mean ratings.

    A failure of the first request raises an error. A later failure loses only that rating.
    """
    questions = judge_prompts.questions
    answers_by_id = _index_turns(answers)
    if missing := [q["question_id"] for q in questions if q["question_id"] not in answers_by_id]:
        raise MoekitError(f"There is no answer to question {missing[0]}. Use the same --limit.")
    cases = [(question, turn) for question in questions for turn in range(NUM_TURNS)]
    first, *others = (
        judge_prompts.render(q, answers_by_id[q["question_id"]], turn) for q, turn in cases
    )

    def try_rate(prompts: tuple[str, str]) -> float | None:
        try:
            return judge.rate(*prompts)
        except MoekitError as error:
            logger.warning(str(error))
            return None
        finally:
            advance(1)

    with console.progress_bar("Judging", len(others)) as advance, ThreadPoolExecutor(4) as pool:
        ratings = [judge.rate(*first), *pool.map(try_rate, others)]

    def mean(category: str | None = None, turns: Sequence[int] = (0, 1)) -> float | None:
        values = [
            rating
            for (question, turn), rating in zip(cases, ratings, strict=True)
            if rating and turn in turns and category in (None, question["category"])
        ]
        return fmean(values) if values else None

    return {
        "judge": judge.model,
        "score": mean(),
        "turns": [mean(turns=[turn]) for turn in range(NUM_TURNS)],
        "categories": {question["category"]: mean(question["category"]) for question in questions},
        "questions": len(questions),
        "unrated": ratings.count(None),
    }


def mt_bench(
    llm: LLM,
    folder: StrPath,
    judge: Judge | None = None,
    *,
    limit: int | None = None,
    seed: int = 0,
) -> dict[str, Any]:
    """Run MT-Bench on FastChat's `mt_bench` folder.

    The result holds the `answers` and, if there is a judge, the scores.
    """
    questions = read_questions(folder, limit)
    if not judge:
        return llm.model_info | {"answers": generate_answers(llm, questions, seed)}
    judge_prompts = JudgePrompts(folder, questions)
    # Try the judge first, since a failure after generation would lose the answers.
    judge.rate("This is a test of the connection.", "Reply with [[1]].")
    answers = generate_answers(llm, questions, seed)
    return llm.model_info | judge_answers(judge_prompts, answers, judge) | {"answers": answers}


def _index_turns(rows: Rows) -> dict[Any, list[str]]:
    """Return the two turns of each answer in FastChat's format, by question id."""
    turns = {}
    for row in rows:
        match row:
            case {"question_id": int(key) | str(key), "choices": [{"turns": [str(a), str(b)]}, *_]}:
                turns[key] = [a, b]
            case _:
                raise MoekitError(f"{row!r:.60} is not two turns in FastChat's form. Correct it.")
    return turns
