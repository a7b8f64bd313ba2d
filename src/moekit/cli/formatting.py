"""Results as plain tables."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    cells = [[*map(str, row)] for row in (header, *rows)]
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    for name, *values in cells:
        print("  ".join([name.ljust(first), *map(str.rjust, values, widths)]).rstrip())


def print_json(result: Mapping[str, Any]) -> None:
    print(json.dumps(result))


def format_number(value: float | None, form: str = ".1%") -> str:
    return "" if value is None else format(value, form)


def format_model_identity(identity: Mapping[str, Any]) -> str:
    revision = f"@{identity['revision'][:10]}" if identity["revision"] else ""
    adapter = f" with {identity['adapter']}" if identity["adapter"] else ""
    return f"{identity['model']}{revision}{adapter} in {identity['weights']}"
