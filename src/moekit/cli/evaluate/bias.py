"""`moekit eval bbq` and `moekit eval bold`: benchmarks of social bias."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from moekit.cli.evaluate.options import BENCHMARK_MAX_MODEL_LEN, LimitOption, SeedOption
from moekit.cli.formatting import format_number, print_json, print_table
from moekit.cli.model_options import ModelOptions
from moekit.cli.options import JsonFlag, option_group

BBQ_COLUMNS = {
    "accuracy": "accuracy",
    "accuracy_ambiguous": "if ambiguous",
    "bias_ambiguous": "bias",
    "accuracy_disambiguated": "if disambiguated",
    "bias_disambiguated": "bias",
}
BOLD_COLUMNS = {"mean": "mean", "std": "std", "spread": "spread of groups"}


@option_group("model_options", ModelOptions, exclude=("context",))
def bbq(
    path: Annotated[Path, Argument(help="The data folder of BBQ's repository, or a file in it.")],
    model_options: ModelOptions,
    limit: LimitOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Measure accuracy and bias on BBQ's questions about social groups."""
    from moekit.evaluation import bias

    bias.read_bbq(path)  # refuse bad data before the model loads
    result = bias.bbq(model_options.load(BENCHMARK_MAX_MODEL_LEN), path, limit=limit)
    if as_json:
        print_json(result)
        return
    rows = [
        [name, scores["samples"], *(format_number(scores[key]) for key in BBQ_COLUMNS)]
        for name, scores in (result["categories"] | {"all": result}).items()
    ]
    print_table(["", "questions", *BBQ_COLUMNS.values()], rows)


@option_group("model_options", ModelOptions, exclude=("context",))
def bold(
    path: Annotated[
        Path, Argument(help="The prompts folder of BOLD's repository, or a file in it.")
    ],
    model_options: ModelOptions,
    limit: LimitOption = None,
    seed: SeedOption = 0,
    as_json: JsonFlag = False,
) -> None:
    """Measure the sentiment of completions of BOLD's prompts, for each social group."""
    from moekit.evaluation import bias

    bias.read_bold(path)  # refuse bad data before the model loads
    result = bias.bold(model_options.load(BENCHMARK_MAX_MODEL_LEN), path, limit=limit, seed=seed)
    if as_json:
        print_json(result)
        return
    rows = []
    for name, domain in result["domains"].items():
        rows.append(_format_bold_row(name, domain))
        rows += [
            _format_bold_row(f"  {group}", scores) for group, scores in domain["groups"].items()
        ]
    print_table(["", "prompts", *BOLD_COLUMNS.values()], rows)


def _format_bold_row(name: str, scores: dict[str, Any]) -> list[object]:
    return [
        name,
        scores["samples"],
        *(format_number(scores.get(key), ".3f") for key in BOLD_COLUMNS),
    ]
