"""Options that several evaluation commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from moekit.errors import MoekitError

BENCHMARK_MAX_MODEL_LEN = 32768
"""The longest context that a model is loaded with for `tasks`, `bbq` and `bold`."""

DatasetArgument = Annotated[
    str,
    Argument(
        help="The text to score: a file, a folder or a Hugging Face dataset.", show_default=False
    ),
]
ChartOption = Annotated[
    Path | None, Option("--out", help="Draw a chart in this .png, .svg or .pdf file.")
]
MaxTokensOption = Annotated[int | None, Option(min=1, help="Read at most this many tokens.")]
LimitOption = Annotated[
    int | None,
    Option(min=1, help="Use at most this many examples from each subject, category or group."),
]
SeedOption = Annotated[int, Option(min=0, help="Seed the evaluation's random choices.")]


def int_list_option(description: str) -> Any:
    """Declare an option whose value is for `parse_int_list`."""
    return Option(
        help=f"{description} Separate several values with commas, or repeat the option.",
        metavar="N,N",
        show_default=False,
    )


def parse_int_list(values: list[str] | None) -> list[int] | None:
    """Flatten a repeated option of comma-separated integers."""
    if values is None:
        return None
    try:
        return [int(item) for value in values for item in value.split(",")]
    except ValueError:
        raise MoekitError(
            f"{' '.join(values)} is not a list of whole numbers. Write them as in 512,2048."
        ) from None
