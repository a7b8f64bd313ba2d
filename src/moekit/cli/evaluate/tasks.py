"""`moekit eval tasks` and `moekit eval lm-eval`: benchmarks run by lm-evaluation-harness."""

import argparse
import sys
from typing import Annotated, Any

from typer import Argument, Context, Option

from moekit.cli.evaluate.options import BENCHMARK_MAX_MODEL_LEN, ChartOption, LimitOption
from moekit.cli.formatting import format_model_identity, format_number, print_json, print_table
from moekit.cli.model_options import ModelOptions
from moekit.cli.options import JsonFlag, OverwriteFlag, option_group
from moekit.cli.repeated_options import RepeatedOptionError, reject_repeated_options
from moekit.errors import MoekitError, require_extra
from moekit.utils.output_paths import stage_output

PAPER_MODELS = ("Mixtral 8x7B", "Llama 2 70B")
"""The table shows the Mixtral paper's scores for these models."""


@option_group("model_options", ModelOptions, exclude=("context",))
def tasks(
    model_options: ModelOptions,
    names: Annotated[
        list[str] | None,
        Argument(
            help="The tasks to run, such as mmlu or gsm8k. The default is the Mixtral paper's "
            "suite."
        ),
    ] = None,
    data: Annotated[
        list[str] | None,
        Option(help="Read a task from local files, given as NAME=PATH. May be repeated."),
    ] = None,
    limit: LimitOption = None,
    shots: Annotated[
        int | None,
        Option(min=0, help="The number of few-shot examples. The default is the paper's."),
    ] = None,
    run_code: Annotated[
        bool,
        Option(
            "--run-code",
            help="Run the code that the model writes, as humaneval and mbpp need. There is no "
            "sandbox.",
        ),
    ] = False,
    out: ChartOption = None,
    overwrite: OverwriteFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Run benchmarks such as MMLU, and compare with the Mixtral paper's scores."""
    from moekit.evaluation import charts
    from moekit.evaluation.tasks import prepare_tasks, run_tasks

    charts.check_chart_path(out, overwrite)
    task_names = [name.lower() for value in names or () for name in value.split(",")]
    prepared = prepare_tasks(task_names, _parse_data_paths(data or [], task_names), shots, run_code)
    result = run_tasks(model_options.load(BENCHMARK_MAX_MODEL_LEN), prepared, limit)
    if as_json:
        print_json(result)
    else:
        _print_scores(result)
    if out:
        with stage_output(out, overwrite) as staged:
            charts.draw_tasks(result, staged)


def _parse_data_paths(values: list[str], task_names: list[str]) -> dict[str, str]:
    """Parse `--data NAME=PATH`. The name may be left out if only one task is run."""
    paths: dict[str, str] = {}
    for value in values:
        if "=" in value:
            name, path = value.split("=", 1)
        elif len(task_names) == 1:
            name, path = task_names[0], value
        else:
            raise MoekitError(
                f"It is not clear which task {value} is for. Write --data NAME={value}."
            )
        if paths.setdefault(name.lower(), path) != path:
            raise RepeatedOptionError(f"--data {name}")
    return paths


def _print_scores(result: dict[str, Any]) -> None:
    rows = [
        [
            name,
            task["shots"],
            task["metric"],
            f"{task['samples']:,}",
            format_number(task["score"], ".1%" if task["interval"] else ".4g"),
            " to ".join(map(format_number, task["interval"] or ())),
            *(format_number(task["paper"].get(model)) for model in PAPER_MODELS),
        ]
        for name, task in result["tasks"].items()
    ]
    print(format_model_identity(result))
    print_table(["", "shots", "metric", "questions", "score", "95% interval", *PAPER_MODELS], rows)
    for name, task in result["tasks"].items():
        if task["prompts_cut"]:
            print(f"{name}: {task['prompts_cut']:,} prompts were cut to fit the context.")


def lm_eval(ctx: Context) -> None:
    """Run lm-evaluation-harness's own command line, with --model moekit available."""
    with require_extra("eval"):
        from lm_eval.__main__ import cli_evaluate
        from lm_eval._cli.run import Run

        import moekit.evaluation.harness  # noqa: F401

    subcommands = argparse.ArgumentParser().add_subparsers()
    Run.create(subcommands)
    reject_repeated_options(subcommands.choices["run"], ctx.args)
    sys.argv = ["lm_eval", *ctx.args]
    cli_evaluate()
