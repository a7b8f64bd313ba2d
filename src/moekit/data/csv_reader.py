"""Reads CSV and TSV files, detecting the delimiter and the header before `csv` parses them."""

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
"""Counts how many of a row's lower-case cells are column names that the caller expects."""

DELIMITERS = ",;\t|"
HEADER_SEARCH_LINES = 20


class CsvHeader(NamedTuple):
    """A row near the top of a file, parsed with one delimiter, as a candidate for the header."""

    delimiter: str
    names: list[str]
    first_line: int
    last_line: int
    num_filled: int  # the number of cells that are not blank
    score: int
    is_spaced: bool  # whether a space follows each delimiter


def read_delimited(
    path: Path, file: Iterator[str], score: HeaderScorer, is_tsv: bool
) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield the number of the line on which each row starts, and the row."""
    csv.field_size_limit(2**31 - 1)
    first_lines = list(islice(file, HEADER_SEARCH_LINES))
    if not (header := _find_header(first_lines, score)):
        return
    if any(line.strip(f"{DELIMITERS} \n") for line in first_lines[: header.first_line - 1]):
        logger.warning(
            f"{path}: the header is on line {header.first_line}; what is above is unused."
        )
    names = _name_blank_columns(header.names)
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise MoekitError(f"{path} has two columns named {repeated[0]}. Rename one.")

    row_lines: list[str] = []
    lines = _tee_lines(chain(first_lines[header.last_line :], file), into=row_lines)
    line = header.last_line + 1
    try:
        for cells in csv.reader(
            lines, delimiter=header.delimiter, skipinitialspace=header.is_spaced, strict=True
        ):
            if any(cell.strip() for cell in cells[len(names) :]):
                raise csv.Error(f"more cells than the header's {len(names)}")
            if is_tsv and _look_like_rows(row_lines, len(names)):
                raise csv.Error(f"a quoted cell joins {len(row_lines)} lines that look like rows")
            if [cell.strip() for cell in cells] == header.names:
                logger.info(f"{path}, line {line} repeats the header, and is skipped.")
            elif any(map(str.strip, cells)):
                row = zip(names, header.names, cells, strict=False)
                yield line, {name: cell for name, label, cell in row if label or cell.strip()}
            line += len(row_lines)
            row_lines.clear()
    except csv.Error as error:
        raise MoekitError(
            f"{path}, line {line} is malformed: {error}. Check its quotation marks."
        ) from None


def _name_blank_columns(header: list[str]) -> list[str]:
    """Name the columns whose header cell is blank, as pandas does."""
    names = list(header)
    for index, name in enumerate(header):
        if not name:
            unnamed = f"Unnamed: {index}"
            copies = sum(other.partition(".")[0] == unnamed for other in header)
            names[index] = f"{unnamed}.{copies}" if copies else unnamed
    return names


def _find_header(first_lines: list[str], score: HeaderScorer) -> CsvHeader | None:
    """Return the first row that names known columns, or else the first of the widest rows."""
    rows = [
        row
        for delimiter in DELIMITERS
        for row in _iter_header_candidates(first_lines, delimiter, score)
    ]

    def could_be_data(row: CsvHeader) -> bool:
        return row.score < 2 and any(
            other.delimiter == row.delimiter
            and other.first_line < row.first_line
            and other.num_filled >= row.num_filled
            for other in rows
        )

    if known := [row for row in rows if row.score and not could_be_data(row)]:
        # A lone "Text" above a wider header is a title.
        return min(
            known, key=lambda row: (row.num_filled < 2, row.first_line, -row.score, -row.num_filled)
        )

    # The right delimiter gives the most rows of one length, which commas in sentences do not.
    # A tie goes to the longer rows.
    shapes = Counter((row.delimiter, len(row.names)) for row in rows if row.num_filled > 1)
    delimiter, _ = max(shapes, key=lambda shape: (shapes[shape], shape[1]), default=(",", 0))

    def count_columns(row: CsvHeader) -> int:
        has_pandas_index = not row.names[0] and row.num_filled > 1  # whose header cell is blank
        return row.num_filled + has_pandas_index

    return max((row for row in rows if row.delimiter == delimiter), key=count_columns, default=None)


def _iter_header_candidates(
    first_lines: list[str], delimiter: str, score: HeaderScorer
) -> Iterator[CsvHeader]:
    reader = csv.reader(first_lines, delimiter=delimiter)
    line = 1
    with suppress(csv.Error):  # `read_delimited` will report it, with the line's number
        for cells in reader:
            names = [cell.strip() for cell in cells]
            if filled := [name.lower() for name in names if name]:
                is_spaced = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
                yield CsvHeader(
                    delimiter=delimiter,
                    names=names,
                    first_line=line,
                    last_line=reader.line_num,
                    num_filled=len(filled),
                    score=score(set(filled)),
                    is_spaced=is_spaced,
                )
            line = reader.line_num + 1


def _look_like_rows(lines: list[str], num_columns: int) -> bool:
    """Return whether each line of one parsed row looks like a whole TSV row itself.

    Many TSV files have no quoting, so two stray quotation marks would join their rows.
    """
    rows = [line.split("\t") for line in lines if line.strip()]
    return (
        num_columns > 1
        and len(rows) > 1
        and all(len(row) == num_columns and row[0] for row in rows)
    )


def _tee_lines(lines: Iterable[str], into: list[str]) -> Iterator[str]:
    for line in lines:
        into.append(line)
        yield line
