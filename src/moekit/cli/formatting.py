"""Prints the results of commands on stdout, as tables or as JSON."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

Alignment = Literal["left", "right"]
Rows = Iterable[Sequence[object]]

UNLIMITED_WIDTH = 10**6


def print_table(header: Sequence[str], rows: Rows) -> None:
    """Print a table whose first column names the rows, and whose other columns hold numbers."""
    alignments: list[Alignment] = ["right" if index else "left" for index in range(len(header))]
    print_columns(rows, alignments, header)


def print_fields(fields: Iterable[tuple[str, str]]) -> None:
    """Print each label with its text beside it."""
    print_columns(fields, ["left", "left"])


def print_columns(rows: Rows, alignments: Sequence[Alignment], header: Sequence[str] = ()) -> None:
    """Print aligned columns with no borders, so that the output suits `grep` and `awk`.

    Rows are neither wrapped nor truncated to the terminal's width, and cells are never read as
    markup. Only a terminal gets escape codes.
    """
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False, show_header=bool(header))
    for index, alignment in enumerate(alignments):
        table.add_column(Text(header[index] if header else ""), justify=alignment, overflow="fold")
    for row in rows:
        table.add_row(*(Text(str(cell).expandtabs()) for cell in row))
    # On a dumb terminal, rich obeys the width only if it is given a height too.
    console = Console(width=UNLIMITED_WIDTH, height=1, force_terminal=sys.stdout.isatty())
    with console.capture() as capture:
        console.print(table)
    for line in capture.get().splitlines():
        print(line.rstrip())  # rich pads every line to the longest


def print_json(result: Mapping[str, Any], indent: int | None = None) -> None:
    print(json.dumps(result, indent=indent))


def format_number(value: float | None, format_spec: str = ".1%") -> str:
    """Format a table's cell, which is empty for a missing value."""
    return "" if value is None else format(value, format_spec)


def format_model_identity(identity: Mapping[str, Any]) -> str:
    """Name the model that a result came from, with its revision, adapter and weight format."""
    revision = f"@{identity['revision'][:10]}" if identity["revision"] else ""
    adapter = f" with {identity['adapter']}" if identity["adapter"] else ""
    return f"{identity['model']}{revision}{adapter} in {identity['weights']}"
