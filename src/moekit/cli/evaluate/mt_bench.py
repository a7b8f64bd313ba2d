"""`moekit eval mt-bench`: two-turn chat quality, rated by another model."""

import logging
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from moekit.cli.evaluate.options import LimitOption, SeedOption
from moekit.cli.formatting import format_number, print_json, print_table
from moekit.cli.model_options import ModelOptions
from moekit.cli.options import JsonFlag, OverwriteFlag, option_group
from moekit.errors import MoekitError
from moekit.utils.output_paths import require_output_path

logger = logging.getLogger(__name__)


@option_group("model_options", ModelOptions, exclude=("context",))
def mt_bench(
    folder: Annotated[Path, Argument(help="The mt_bench folder of FastChat's repository.")],
    model_options: ModelOptions,
    out: Annotated[
        Path | None,
        Option(help="Generate answers, and write them to this file before any judging."),
    ] = None,
    answers: Annotated[
        Path | None, Option(help="Judge the answers in this file, without loading a model.")
    ] = None,
    judge_url: Annotated[
        str | None,
        Option(
            help="The base URL of the judge's OpenAI-compatible API, including /v1. Without it, "
            "the answers are not judged."
        ),
    ] = None,
    judge_model: Annotated[str, Option(help="The name of the judge's model.")] = "gpt-4",
    judge_key: Annotated[
        str | None, Option(envvar="MOEKIT_JUDGE_KEY", help="The judge's API key.")
    ] = None,
    limit: LimitOption = None,
    seed: SeedOption = 0,
    overwrite: OverwriteFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Answer MT-Bench's two-turn questions, and have a judge model rate the answers."""
    from moekit.evaluation.local_data import read_file_rows
    from moekit.evaluation.mt_bench import (
        Judge,
        JudgePrompts,
        generate_answers,
        judge_answers,
        read_questions,
        save_answers,
    )

    if (out is None) == (answers is None) or (answers and not judge_url):
        raise MoekitError("Give --out FILE for new answers, or --answers FILE and --judge-url.")
    require_output_path(out, overwrite)
    questions = read_questions(folder, limit)
    judge_prompts = JudgePrompts(folder, questions) if judge_url else None
    if answers:
        answer_rows = read_file_rows(answers)
    elif out:
        answer_rows = generate_answers(model_options.load(), questions, seed)
        save_answers(answer_rows, out, overwrite)
        logger.info(f"Wrote {out}. To judge it another time, give it as --answers.")
    result = {"answers": str(out or answers), "questions": len(questions)}
    if judge_url and judge_prompts:
        judge = Judge(judge_url, judge_model, judge_key)
        result |= judge_answers(judge_prompts, answer_rows, judge)
    if as_json:
        print_json(result)
    elif judge_url:
        _print_ratings(result)


def _print_ratings(result: dict[str, Any]) -> None:
    turns = {f"turn {number}": rating for number, rating in enumerate(result["turns"], 1)}
    ratings = result["categories"] | turns | {"all": result["score"]}
    rows = [[name, format_number(rating, ".2f")] for name, rating in ratings.items()]
    print_table(["", f"rated by {result['judge']}"], rows)
    if result["unrated"]:
        print(f"{result['unrated']} verdicts failed or had no rating, and are left out.")
