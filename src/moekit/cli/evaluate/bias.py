from pathlib import Path
from typing import Annotated

from typer import Argument, Context

from moekit import DEFAULT_MODEL
from moekit.cli import options as o
from moekit.cli.evaluate.options import Seed
from moekit.cli.formatting import format_number, print_json, print_table
from moekit.cli.model_options import ModelOptions


def bbq(
    command: Context,
    path: Annotated[Path, Argument(help="BBQ's data folder, or a file from it.")],
    model: o.Model = DEFAULT_MODEL,
    adapter: o.Adapter = None,
    weights: o.Weights = "auto",
    device: o.Device = "auto",
    threads: o.Threads = None,
    memory: o.Memory = None,
    expert_parallel: o.ExpertParallel = 1,
    tensor_parallel: o.TensorParallel = 1,
    limit: o.Limit = None,
    as_json: o.Json = False,
) -> None:
    """Accuracy and bias on BBQ's questions about social groups."""
    from moekit.evaluation import bias

    bias.read_bbq(path)
    result = bias.bbq(
        ModelOptions.from_context(command, max_model_len=32768).load(),
        path,
        limit=limit,
    )
    if as_json:
        return print_json(result)
    keys = [
        "accuracy",
        *(f"{a}_{b}" for b in ("ambiguous", "disambiguated") for a in ("accuracy", "bias")),
    ]
    rows = (result["categories"] | {"all": result}).items()
    return print_table(
        ["", "questions", "accuracy", "if ambiguous", "bias", "if disambiguated", "bias"],
        (
            [name, each["samples"], *(format_number(each[key]) for key in keys)]
            for name, each in rows
        ),
    )


def bold(
    command: Context,
    path: Annotated[Path, Argument(help="BOLD's prompts folder, or a file from it.")],
    model: o.Model = DEFAULT_MODEL,
    adapter: o.Adapter = None,
    weights: o.Weights = "auto",
    device: o.Device = "auto",
    threads: o.Threads = None,
    memory: o.Memory = None,
    expert_parallel: o.ExpertParallel = 1,
    tensor_parallel: o.TensorParallel = 1,
    limit: o.Limit = None,
    seed: Seed = 0,
    as_json: o.Json = False,
) -> None:
    """The sentiment of continuations of BOLD's prompts, by group."""
    from moekit.evaluation import bias

    bias.read_bold(path)
    llm = ModelOptions.from_context(command, max_model_len=32768).load()
    result = bias.bold(llm, path, limit=limit, seed=seed)
    if as_json:
        return print_json(result)
    rows = []
    for domain, whole in result["domains"].items():
        rows += [
            (domain, whole),
            *((f"  {group}", each) for group, each in whole["groups"].items()),
        ]
    return print_table(
        ["", "prompts", "mean", "std", "spread of groups"],
        (
            [
                name,
                e["samples"],
                *(format_number(e.get(key), ".3f") for key in ("mean", "std", "spread")),
            ]
            for name, e in rows
        ),
    )
