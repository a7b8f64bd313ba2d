"""CSV and TSV files. The `csv` module parses them; this finds the delimiter and the header."""

import csv
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from moekit.errors import MoekitError

logger = logging.getLogger(__name__)

HeaderScorer = Callable[[set[str]], int]
"""Counts the lower-case cells of a row that are column names which the reader is looking for."""

DELIMITERS = ",;\t|"
HEADER_WITHIN_LINES = 20


class CsvHeader(NamedTuple):
    delimiter: str
    names: list[str]
    first_line: int
    last_line: int
    width: int  # the cells that are not blank
    score: int
    is_spaced: bool  # whether a space follows each delimiter


def read_delimited(
    path: Path, file: Iterator[str], score: HeaderScorer, is_tsv: bool
) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each row with the line on which it starts."""
    csv.field_size_limit(2**31 - 1)
    opening = list(islice(file, HEADER_WITHIN_LINES))
    if not (header := _find_header(opening, score)):
        return
    if any(line.strip(f"{DELIMITERS} \n") for line in opening[: header.first_line - 1]):
        logger.info(f"{path}: the header is on line {header.first_line}; what is above is unused.")
    # Columns without a name are called as pandas calls them.
    names = [*header.names]
    for index in (index for index, name in enumerate(header.names) if not name):
        unnamed = f"Unnamed: {index}"
        copies = sum(name.partition(".")[0] == unnamed for name in header.names)
        names[index] = f"{unnamed}.{copies}" if copies else unnamed
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise MoekitError(f"{path} has two columns named {repeated[0]}. Rename one.")

    row_lines: list[str] = []
    lines = _copied(chain(opening[header.last_line :], file), into=row_lines)
    line = header.last_line + 1
    try:
        for cells in csv.reader(
            lines, delimiter=header.delimiter, skipinitialspace=header.is_spaced, strict=True
        ):
            if any(cell.strip() for cell in cells[len(names) :]):
                raise csv.Error(f"more cells than the header's {len(names)}")
            if is_tsv and _are_rows(row_lines, len(names)):
                raise csv.Error(f"a quoted cell joins {len(row_lines)} lines that look like rows")
            if [cell.strip() for cell in cells] == header.names:
                logger.info(f"{path}, line {line} repeats the header, and is skipped.")
            elif any(map(str.strip, cells)):
                row = zip(names, header.names, cells, strict=False)
                yield line, {name: cell for name, written, cell in row if written or cell.strip()}
            line += len(row_lines)
            row_lines.clear()
    except csv.Error as error:
        raise MoekitError(
            f"{path}, line {line} is malformed: {error}. Check its quotation marks."
        ) from None


def _find_header(opening: list[str], score: HeaderScorer) -> CsvHeader | None:
    """The header is the first row that names known columns, or else the first of the widest."""
    rows = [row for each in DELIMITERS for row in _opening_rows(opening, each, score)]

    def could_be_data(row: CsvHeader) -> bool:
        above = (r for r in rows if r.delimiter == row.delimiter and r.first_line < row.first_line)
        return row.score < 2 and any(other.width >= row.width for other in above)

    if known := [row for row in rows if row.score and not could_be_data(row)]:
        # A lone "Text" above a wider header is a title.
        return min(known, key=lambda row: (row.width < 2, row.first_line, -row.score, -row.width))
    # The right delimiter cuts the most rows to one width. Commas in sentences do not.
    shapes = Counter((row.delimiter, len(row.names)) for row in rows if row.width > 1)
    delimiter = max(shapes, key=lambda shape: (shapes[shape], shape[1]), default=",")[0]
    own = [row for row in rows if row.delimiter == delimiter]
    # pandas leaves the header's first cell blank above its index, which counts as filled.
    return max(own, key=lambda row: row.width + (not row.names[0] and row.width > 1), default=None)


def _opening_rows(opening: list[str], delimiter: str, score: HeaderScorer) -> Iterator[CsvHeader]:
    reader, line = csv.reader(opening, delimiter=delimiter), 1
    with suppress(csv.Error):  # reading the rows will name the line
        for cells in reader:
            names = [cell.strip() for cell in cells]
            if filled := [name.lower() for name in names if name]:
                is_spaced = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
                lines = line, reader.line_num
                yield CsvHeader(delimiter, names, *lines, len(filled), score({*filled}), is_spaced)
            line = reader.line_num + 1


def _are_rows(lines: list[str], width: int) -> bool:
    """Many TSV files have no quoting, and two stray quotation marks would join their rows."""
    rows = [line.split("\t") for line in lines if line.strip()]
    return width > 1 and len(rows) > 1 and all(len(row) == width and row[0] for row in rows)


def _copied(lines: Iterable[str], into: list[str]) -> Iterator[str]:
    for line in lines:
        into.append(line)
        yield line
