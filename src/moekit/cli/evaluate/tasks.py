import argparse
import sys
from typing import Annotated

from typer import Argument, Context, Option

from moekit import DEFAULT_MODEL
from moekit.cli import options as o
from moekit.cli.evaluate.options import ChartPath
from moekit.cli.formatting import format_model_identity, format_number, print_json, print_table
from moekit.cli.model_options import ModelOptions
from moekit.cli.repeated_options import RepeatedOptionError, reject_repeated_options
from moekit.errors import MoekitError, require_extra
from moekit.utils.output_paths import stage_output


def tasks(
    command: Context,
    names: Annotated[
        list[str] | None,
        Argument(help="Such as mmlu or gsm8k. By default, the Mixtral paper's suite."),
    ] = None,
    model: o.Model = DEFAULT_MODEL,
    adapter: o.Adapter = None,
    weights: o.Weights = "auto",
    device: o.Device = "auto",
    threads: o.Threads = None,
    memory: o.Memory = None,
    expert_parallel: o.ExpertParallel = 1,
    tensor_parallel: o.TensorParallel = 1,
    data: Annotated[
        list[str] | None, Option(help="Read a task from local files: NAME=PATH. May be repeated.")
    ] = None,
    limit: o.Limit = None,
    shots: Annotated[int | None, Option(min=0, help="In place of the paper's number.")] = None,
    run_code: Annotated[
        bool, Option("--run-code", help="Run the code that the model writes. There is no sandbox.")
    ] = False,
    out: ChartPath = None,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> None:
    """Benchmarks, beside the Mixtral paper's scores."""
    from moekit.evaluation import charts
    from moekit.evaluation.tasks import prepare_tasks, run_tasks

    charts.check_chart_path(out, overwrite)
    wanted = [name.lower() for each in names or () for name in each.split(",")]
    paths: dict[str, str] = {}
    for given in data or ():
        if "=" not in given and len(wanted) != 1:
            raise MoekitError(
                f"It is not clear which task {given} is for. Write --data NAME={given}."
            )
        name, _, path = given.partition("=") if "=" in given else (wanted[0], "", given)
        if paths.setdefault(name.lower(), path) != path:
            raise RepeatedOptionError(f"--data {name}")
    prepared = prepare_tasks(wanted, paths, shots, run_code)
    result = run_tasks(
        ModelOptions.from_context(command, max_model_len=32768).load(),
        prepared,
        limit,
    )
    if as_json:
        print_json(result)
    else:
        print(format_model_identity(result))
        print_table(
            [
                "",
                "shots",
                "metric",
                "questions",
                "score",
                "95% interval",
                "Mixtral 8x7B",
                "Llama 2 70B",
            ],
            (
                [
                    name,
                    t["shots"],
                    t["metric"],
                    f"{t['samples']:,}",
                    format_number(t["score"], ".1%" if t["interval"] else ".4g"),
                    " to ".join(map(format_number, t["interval"] or ())),
                    *(
                        format_number(t["paper"].get(peer))
                        for peer in ("Mixtral 8x7B", "Llama 2 70B")
                    ),
                ]
                for name, t in result["tasks"].items()
            ),
        )
        for name, task in result["tasks"].items():
            if task["prompts_cut"]:
                print(f"{name}: {task['prompts_cut']:,} prompts were cut to fit the context.")
    if out:
        with stage_output(out, overwrite) as chart:
            charts.draw_tasks(result, chart)


def lm_eval(command: Context) -> None:
    """lm-evaluation-harness's own command line, which then has --model moekit."""
    with require_extra("eval"):
        from lm_eval.__main__ import cli_evaluate
        from lm_eval._cli.run import Run

        import moekit.evaluation.harness  # noqa: F401

    subcommands = argparse.ArgumentParser().add_subparsers()
    Run.create(subcommands)
    reject_repeated_options(subcommands.choices["run"], command.args)
    sys.argv = ["lm_eval", *command.args]
    cli_evaluate()
