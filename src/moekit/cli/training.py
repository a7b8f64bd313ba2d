"""`moekit train`, `sft` and `dpo`, whose options are generated from `moekit.training.args`."""

import dataclasses
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from moekit.cli.formatting import print_fields, print_json
from moekit.cli.options import ColumnsOption, Command, IgnoreColumnsOption, JsonFlag, set_signature
from moekit.cli.signals import install_sigterm_handler
from moekit.training.args import ARGS_BY_TASK, list_presets
from moekit.utils import console
from moekit.utils.console import format_bytes

MAX_PREVIEW_CHARS = 1500
"""A dry run shows at most this much of each part of its example."""

FLAG_NAMES = {"model": ["--model", "-m"], "full": ["--full/--lora"]}
"""The flags that differ from the name of their field."""

DEFAULT_LABELS = {"full=True": "full", "full=False": "lora", "raw=False": "no-raw"}
"""The help shows these defaults as the name of a flag."""

INPUT_OUTPUT_OPTIONS = {
    "data": Annotated[
        list[str] | None,
        Option(
            help="Train on this file, folder or Hugging Face dataset. May be repeated. FILE=3 "
            "uses a source three times."
        ),
    ],
    "out": Annotated[
        Path | None,
        Option(help="Save the run in this folder. Repeat the command to resume the run."),
    ],
    "eval_data": Annotated[
        list[str] | None,
        Option(help="Evaluate on this dataset, and hold out none of --data. May be repeated."),
    ],
    "columns": ColumnsOption,
    "ignore_columns": IgnoreColumnsOption,
    "recipe": Annotated[
        Path | None,
        Option(
            help="Read options from this TOML file. Flags override it.", exists=True, dir_okay=False
        ),
    ],
}
PresetOption = Annotated[
    str | None, Option(help=f"Start from a paper's settings: {', '.join(list_presets())}.")
]
DryRunFlag = Annotated[
    bool,
    Option(
        "--dry-run",
        help="Show an example, what would be trained and the memory needed, without training.",
    ),
]


def _build_command(task: str, summary: str) -> Command:
    """Build a command that has an option for each field of the task's arguments."""

    def command(dry_run: bool, as_json: bool, **options: Any) -> None:
        from moekit.training.api import run_training

        install_sigterm_handler()  # so that a job scheduler's signal also saves a checkpoint
        result = run_training(task, dry_run=dry_run, **options)
        if console.is_silenced():  # only the main rank prints
            return
        if as_json:
            print_json(result, indent=2)
        elif dry_run:
            _print_example(result, ["Chosen", "Rejected"] if task == "dpo" else ["An example"])
            _print_plan(result)
        else:
            _print_result(result)

    parameters = [_parameter(name, option) for name, option in INPUT_OUTPUT_OPTIONS.items()]
    if task == "train":
        parameters.append(_parameter("preset", PresetOption))
    parameters.append(_parameter("dry_run", DryRunFlag, default=False))
    parameters.append(_parameter("as_json", JsonFlag, default=False))
    for field in dataclasses.fields(ARGS_BY_TASK[task]):
        parameters.append(_parameter(field.name, _build_option(field)))
    set_signature(command, parameters)
    command.__name__ = task
    command.__doc__ = summary
    return command


def _parameter(name: str, annotation: Any, default: bool | None = None) -> Parameter:
    """Declare an option. It defaults to None, so a recipe's value stands unless a flag is given."""
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _build_option(field: dataclasses.Field[Any]) -> Any:
    default_label = DEFAULT_LABELS.get(f"{field.name}={field.default}", str(field.default))
    option = Option(
        *FLAG_NAMES.get(field.name, ()),
        help=field.metadata["help"],
        rich_help_panel=field.metadata["panel"],
        show_default=False if field.default is None else default_label,
    )
    return Annotated[field.type | None, option]  # type: ignore[operator]


train = _build_command("train", "Pre-train a new model on text, or continue pre-training one.")
sft = _build_command("sft", "Fine-tune a model on the assistant's turns in conversations (SFT).")
dpo = _build_command("dpo", "Fine-tune a model on pairs of chosen and rejected answers (DPO).")


def _print_result(result: dict[str, Any]) -> None:
    from moekit.training.loggers import format_metrics

    initial_loss = result["before"].get("eval_loss")
    baseline = "" if initial_loss is None else f" (held-out loss was {initial_loss:.4f})"
    print(f"Step {result['step']:,}: {format_metrics(result)}{baseline}.")
    print(f"Use it with -m {result['out']}")


def _print_example(plan: dict[str, Any], titles: list[str]) -> None:
    """Print a dry run's example, and mark the text that counts towards the loss."""
    from rich.console import Console
    from rich.text import Text

    stdout = Console(soft_wrap=True)
    for title, segments in zip(titles, plan["example"], strict=False):
        example = Text(f"{title}, with ⟦what is learned⟧:\n\n")
        for segment in segments:
            text = segment["text"]
            if len(text) > MAX_PREVIEW_CHARS:
                text = text[:MAX_PREVIEW_CHARS] + "…"
            if segment["learned"]:
                example.append(f"⟦{text}⟧", "bold green")
            else:
                example.append(text, "dim")
        stdout.print(example, end="\n\n")


def _print_plan(plan: dict[str, Any]) -> None:
    is_full = plan["method"] == "full"
    method = "every weight" if is_full else "LoRA on attention, experts and other FFNs"
    memory = plan["memory"]
    breakdown = ", ".join(f"{format_bytes(size)} {use}" for use, size in memory.items() if size)
    verdict = "fits" if plan["fits"] else "does not fit"
    fields = {
        "Model": f"{plan['total_parameters']:,} parameters, {plan['active_parameters']:,} active",
        "Trained": f"{plan['trained_parameters']:,} parameters: {method}",
        "Data": f"{plan['examples']:,} examples and {plan['tokens']:,} tokens an epoch; "
        f"{plan['held_out']:,} held out",
        "Mixture": ", ".join(f"{part['share']:.0%} {part['data']}" for part in plan["mixture"]),
        "Steps": f"{plan['steps']:,}, at a learning rate of up to {plan['lr']:g}; "
        f"load-balancing factor {plan['balance']:g}",
        "Computing": plan["computing"],
        "Memory": f"{format_bytes(sum(memory.values()))} ({breakdown}), which {verdict} in "
        f"{format_bytes(plan['available_memory'])}",
    }
    print_fields(fields.items())
