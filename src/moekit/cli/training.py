"""`train`, `sft` and `dpo`, whose options are the fields of their settings."""

import dataclasses
import json
from collections.abc import Callable
from inspect import Parameter, Signature
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from moekit.cli import options as o
from moekit.cli.signals import install_sigterm_handler
from moekit.training.args import ARGS_BY_TASK, list_presets
from moekit.utils import console
from moekit.utils.console import format_bytes

SHOWN_CHARACTERS = 1500
SHOWN = {"full=True": "full", "full=False": "lora", "raw=False": "no-raw"}
FLAGS = {"model": ["--model", "-m"], "full": ["--full/--lora"]}
SOURCES = {
    "data": Annotated[
        list[str] | None,
        Option(help="A file, a folder or a hub id. May be repeated; FILE=3 takes it three times."),
    ],
    "out": Annotated[Path | None, Option(help="The run's folder. The same command resumes it.")],
    "eval_data": Annotated[list[str] | None, Option(help="Score this, and hold nothing out.")],
    "columns": o.ColumnMap,
    "ignore_columns": o.IgnoreColumns,
    "recipe": Annotated[
        Path | None,
        Option(
            help="A TOML file of these options, which flags override.", exists=True, dir_okay=False
        ),
    ],
}
PRESET = {"preset": Annotated[str | None, Option(help=f"A paper's: {', '.join(list_presets())}.")]}
SWITCHES = {
    "dry_run": Annotated[
        bool, Option("--dry-run", help="Show an example, what would be trained, and the memory.")
    ],
    "as_json": o.Json,
}


def _command(task: str, summary: str) -> Callable[..., None]:
    def command(dry_run: bool, as_json: bool, **given: Any) -> None:
        from moekit.training.api import run_training

        install_sigterm_handler()  # so that a scheduler's signal gets a checkpoint too
        result = run_training(task, dry_run=dry_run, **given)
        if console.is_silenced():
            return
        if as_json:
            print(json.dumps(result, indent=2))
        elif dry_run:
            _print_plan(result, ["Chosen", "Rejected"] if task == "dpo" else ["An example"])
        else:
            _print_result(result)

    kinds = SOURCES | (PRESET if task == "train" else {}) | SWITCHES
    for field in dataclasses.fields(ARGS_BY_TASK[task]):
        shown = (
            False
            if field.default is None
            else SHOWN.get(f"{field.name}={field.default}", str(field.default))
        )
        text, panel = field.metadata["help"], field.metadata["panel"]
        option = Option(
            *FLAGS.get(field.name, ()), help=text, rich_help_panel=panel, show_default=shown
        )
        kinds[field.name] = Annotated[field.type | None, option]  # type: ignore[operator]
    # Every default is None, so that a recipe's value stands unless a flag is given.
    parameters = [
        Parameter(
            name,
            Parameter.KEYWORD_ONLY,
            default=False if name in SWITCHES else None,
            annotation=kind,
        )
        for name, kind in kinds.items()
    ]
    vars(command)["__signature__"], command.__annotations__ = Signature(parameters), kinds
    command.__name__, command.__doc__ = task, summary
    return command


train = _command("train", "Pre-train a new model on text, or go on with one.")
sft = _command("sft", "Tune a model on the assistant's part of conversations.")
dpo = _command("dpo", "Tune a model towards chosen answers, and away from rejected ones.")


def _print_result(result: dict[str, Any]) -> None:
    from moekit.training.loggers import format_metrics

    before = result["before"].get("eval_loss")
    start = "" if before is None else f" (held-out loss was {before:.4f})"
    print(f"Step {result['step']:,}: {format_metrics(result)}{start}.")
    print(f"Use it with -m {result['out']}")


def _print_plan(f: dict[str, Any], titles: list[str]) -> None:
    from rich.console import Console
    from rich.text import Text

    screen, most = Console(soft_wrap=True), SHOWN_CHARACTERS
    for title, pieces in zip(titles, f["example"], strict=False):
        example = Text(f"{title}, with ⟦what is learned⟧:\n\n")
        for piece in pieces:
            text = piece["text"] if len(piece["text"]) <= most else piece["text"][:most] + "…"
            example.append(*(f"⟦{text}⟧", "bold green") if piece["learned"] else (text, "dim"))
        screen.print(example, end="\n\n")
    method = (
        "every weight" if f["method"] == "full" else "LoRA on attention, experts and other FFNs"
    )
    parts = ", ".join(f"{format_bytes(count)} {use}" for use, count in f["memory"].items() if count)
    lines = {
        "Model": f"{f['total_parameters']:,} parameters, {f['active_parameters']:,} active",
        "Trained": f"{f['trained_parameters']:,} parameters: {method}",
        "Data": f"{f['examples']:,} examples and {f['tokens']:,} tokens an epoch; "
        f"{f['held_out']:,} held out",
        "Mixture": ", ".join(f"{each['share']:.0%} {each['data']}" for each in f["mixture"]),
        "Steps": f"{f['steps']:,}, at a rate of up to {f['lr']:g}; balance factor {f['balance']:g}",
        "Computing": f["computing"],
        "Memory": f"{format_bytes(sum(f['memory'].values()))} ({parts}), which "
        f"{'fits' if f['fits'] else 'does not fit'} in {format_bytes(f['available_memory'])}",
    }
    for label, text in lines.items():
        print(f"{label:<11}{text}")
