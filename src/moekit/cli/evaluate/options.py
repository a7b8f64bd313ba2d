"""Options that several of these commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from moekit.errors import MoekitError

DatasetArgument = Annotated[
    str, Argument(help="A file, a folder or a dataset's hub id.", show_default=False)
]
ChartPath = Annotated[Path | None, Option("--out", help="Draw a chart, as .png, .svg or .pdf.")]
MaxTokens = Annotated[int | None, Option(min=1, help="Read only this many.")]
Seed = Annotated[int, Option(min=0, help="For whatever is drawn at random.")]


def int_list_option(text: str) -> Any:
    return Option(help=f"{text} With commas, or repeated.", metavar="N,N", show_default=False)


def parse_int_list(lists: list[str] | None) -> list[int] | None:
    try:
        return lists and [int(word) for each in lists for word in each.split(",")]  # type: ignore[return-value]
    except ValueError:
        raise MoekitError(
            f"{' '.join(lists or ())} is not whole numbers. Write 512,2048."
        ) from None
