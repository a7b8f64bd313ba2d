import logging
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

from moekit import DEFAULT_MODEL
from moekit.cli import options as o
from moekit.cli.evaluate.options import Seed
from moekit.cli.formatting import format_number, print_json, print_table
from moekit.cli.model_options import ModelOptions
from moekit.errors import MoekitError
from moekit.utils.output_paths import require_output_path

logger = logging.getLogger(__name__)


def mt_bench(
    command: Context,
    folder: Annotated[Path, Argument(help="FastChat's mt_bench folder.")],
    model: o.Model = DEFAULT_MODEL,
    adapter: o.Adapter = None,
    weights: o.Weights = "auto",
    device: o.Device = "auto",
    threads: o.Threads = None,
    memory: o.Memory = None,
    expert_parallel: o.ExpertParallel = 1,
    tensor_parallel: o.TensorParallel = 1,
    out: Annotated[Path | None, Option(help="Write the answers here, before any judging.")] = None,
    answers: Annotated[Path | None, Option(help="Judge these answers, and load no model.")] = None,
    judge_url: Annotated[
        str | None, Option(help="An OpenAI-compatible API, up to its /v1.")
    ] = None,
    judge_model: Annotated[str, Option(help="The model to ask there.")] = "gpt-4",
    judge_key: Annotated[str | None, Option(envvar="MOEKIT_JUDGE_KEY", help="Its API key.")] = None,
    limit: o.Limit = None,
    seed: Seed = 0,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> None:
    """Answer MT-Bench's two turns, and have a judge of your choice rate them."""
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
    rubric = JudgePrompts(folder, questions) if judge_url else None
    if answers:
        given = read_file_rows(answers)
    elif out:
        given = generate_answers(ModelOptions.from_context(command).load(), questions, seed)
        save_answers(given, out, overwrite)
        logger.info(f"Wrote {out}. To judge it another time, give it as --answers.")
    result = {"answers": str(out or answers), "questions": len(questions)}
    if judge_url and rubric:
        result |= judge_answers(rubric, given, Judge(judge_url, judge_model, judge_key))
    if as_json:
        print_json(result)
    elif judge_url:
        _print_ratings(result)


def _print_ratings(result: dict[str, Any]) -> None:
    turns = {f"turn {number}": value for number, value in enumerate(result["turns"], 1)}
    rows = (result["categories"] | turns | {"all": result["score"]}).items()
    print_table(
        ["", f"rated by {result['judge']}"], ([name, format_number(v, ".2f")] for name, v in rows)
    )
    if result["unrated"]:
        print(f"{result['unrated']} verdicts failed or had no rating, and are left out.")
