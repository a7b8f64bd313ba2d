from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

from moekit import DEFAULT_MODEL, console
from moekit.cli import options as o
from moekit.cli.evaluate.options import Seed
from moekit.cli.loading import Loading
from moekit.cli.tables import print_json, print_table, shown
from moekit.errors import MoekitError
from moekit.outputs import require_vacant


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
    from moekit.evaluation.files import rows_of
    from moekit.evaluation.mt_bench import (
        Judge,
        Rubric,
        answer,
        judged,
        read_questions,
        save_answers,
    )

    if (out is None) == (answers is None) or (answers and not judge_url):
        raise MoekitError("Give --out FILE for new answers, or --answers FILE and --judge-url.")
    require_vacant(out, overwrite)
    questions = read_questions(folder, limit)
    rubric = Rubric(folder, questions) if judge_url else None
    if answers:
        given = rows_of(answers)
    elif out:
        given = answer(Loading.of(command).load(), questions, seed)
        save_answers(given, out, overwrite)
        console.note(f"Wrote {out}. To judge it another time, give it as --answers.")
    result = {"answers": str(out or answers), "questions": len(questions)}
    if judge_url and rubric:
        result |= judged(rubric, given, Judge(judge_url, judge_model, judge_key))
    if as_json:
        print_json(result)
    elif judge_url:
        _print_ratings(result)


def _print_ratings(result: dict[str, Any]) -> None:
    turns = {f"turn {number}": value for number, value in enumerate(result["turns"], 1)}
    rows = (result["categories"] | turns | {"all": result["score"]}).items()
    print_table(["", f"rated by {result['judge']}"], ([name, shown(v, ".2f")] for name, v in rows))
    if result["unrated"]:
        print(f"{result['unrated']} verdicts failed or had no rating, and are left out.")
