"""Reads a dataset's files as streams of records: JSON, CSV, Parquet, Arrow and plain text."""

import gzip
import json
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from moekit.data import arrow
from moekit.data.csv_reader import HeaderScorer, read_delimited
from moekit.errors import MoekitError

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
CSV_SUFFIXES = (".csv", ".tsv")
ARROW_SUFFIXES = (".parquet", ".arrow")
TABLE_SUFFIXES = (*JSON_SUFFIXES, *CSV_SUFFIXES, *ARROW_SUFFIXES)
"""The suffixes of files that hold records. Any other file is one document."""

TEXT_CHUNK_CHARS = 2**16
JSON_SEPARATOR = re.compile(r"[\s,]*")


class Record(NamedTuple):
    """A row of a table, or a chunk of a text file."""

    location: str  # such as "a.csv, line 3", for error messages
    columns: dict[str, Any]
    is_first: bool = True  # whether this is the first chunk of its document
    is_last: bool = True


def get_format_suffix(path: Path) -> str:
    """Return the file's suffix in lower case, looking past `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_table_file(path: Path) -> bool:
    return get_format_suffix(path) in TABLE_SUFFIXES or arrow.is_saved_dataset(path)


def read_records(path: Path, score: HeaderScorer = lambda names: 0) -> Iterator[Record]:
    """Read a file, or the folder of a saved `Dataset`, in the format that its name gives."""
    suffix = get_format_suffix(path)
    if suffix in ARROW_SUFFIXES or path.is_dir():
        yield from rows_to_records(str(path), arrow.read_arrow(path))
    elif suffix in JSON_SUFFIXES:
        with open_text(path) as file:
            records = _read_json(path, file)
            first_records = [*islice(records, 2)]
            if len(first_records) == 1 and _is_whole_table(first_records[0].columns, score):
                raise MoekitError(
                    f"{path} holds a whole table in one object. Save a list of its records, or one "
                    'on each line, as to_json(orient="records") does, with a file for each split.'
                )
            yield from chain(first_records, records)
    elif suffix in CSV_SUFFIXES:
        with open_text(path) as file:
            for line, row in read_delimited(path, file, score, is_tsv=suffix == ".tsv"):
                yield Record(f"{path}, line {line}", row)
    else:
        yield from read_text_chunks(path)


def read_text_chunks(path: Path) -> Iterator[Record]:
    """Read a file as one document, in chunks that end at line breaks."""
    with open_text(path) as file:
        chunks = iter(lambda: file.read(TEXT_CHUNK_CHARS) + file.readline(TEXT_CHUNK_CHARS), "")
        line = 1
        is_first = True
        text = next(chunks, "")
        while text:
            if "\0" in text:
                raise UnicodeError  # a binary file, which `open_text` reports
            following = next(chunks, "")
            yield Record(f"{path}, line {line}", {"text": text}, is_first, not following)
            line += text.count("\n")
            is_first = False
            text = following


def rows_to_records(name: str, rows: Iterable[Any]) -> Iterator[Record]:
    return (_build_record(f"{name}, row {number}", row) for number, row in enumerate(rows, 1))


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open a UTF-8 file, which may be gzipped, and report any failure to decode it."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            yield file
    except UnicodeError as error:
        raise MoekitError(
            f"{path} is not UTF-8 text. Save it as UTF-8 text, JSON or CSV, or as Parquet."
        ) from error
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise MoekitError(f"{path} is damaged ({error}). Copy it again.") from error


def _build_record(location: str, value: Any) -> Record:
    if isinstance(value, str):
        return Record(location, {"text": value})
    if not isinstance(value, Mapping):
        raise MoekitError(
            f"{location} is {value!r:.40}, not a record. Make it an object with fields."
        )
    return Record(location, dict(value))


def _read_json(path: Path, file: TextIO) -> Iterator[Record]:
    """Stream JSON Lines, and read any other JSON, such as one long list, whole."""
    lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
    for number, line in islice(lines, 1):
        if line.lstrip()[0] == "[" or line.rstrip()[-1] not in '}"':
            yield from _parse_json_records(path, "\n" * (number - 1) + line + file.read(), 1)
        else:
            for line_number, text in chain([(number, line)], lines):
                yield from _parse_json_records(path, text.rstrip(), line_number)


def _is_whole_table(value: dict[str, Any], score: HeaderScorer) -> bool:
    """Return whether a JSON object holds a whole table, and not one record.

    By default pandas keys the cells by row number, and people also write `{"data": [...]}`.
    """
    objects = [value, *value.values()]
    if any(isinstance(item, dict) and item and all(map(str.isdigit, item)) for item in objects):
        return all(isinstance(item, dict) for item in objects)
    lists = [item for item in value.values() if isinstance(item, list) and item]
    return not score({*map(str.lower, value)}) and any(
        isinstance(first, dict) and score({*map(str.lower, first)}) and "role" not in first
        for first, *_ in lists
    )


def _parse_json_records(path: Path, text: str, line: int) -> Iterator[Record]:
    """Yield consecutive values, or the items of a list, each with its line."""
    counted = 0  # `line` is the line number at this offset
    in_list = text.lstrip().startswith("[")
    offset = text.index("[") + 1 if in_list else 0
    while (offset := JSON_SEPARATOR.match(text, offset).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", counted, offset)
        counted = offset
        if in_list and text[offset] == "]":
            in_list = False
            offset += 1
            continue
        try:
            value, offset = _DECODER.raw_decode(text, offset)
        except json.JSONDecodeError as error:
            line += text.count("\n", counted, error.pos)
            raise MoekitError(
                f"{path}, line {line} is not JSON: {error.msg}. Correct it."
            ) from None
        except (ValueError, RecursionError) as error:
            raise MoekitError(f"{path}, line {line} cannot be read: {error}. Correct it.") from None
        yield _build_record(f"{path}, line {line}", value)
    if in_list:
        raise MoekitError(f"{path} ends in the middle of its list. Copy it again, or add the ].")


def _build_json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuse a key with two different values, of which `json` would silently keep the last."""
    fields = dict(pairs)
    if len(fields) < len(pairs):
        for key, value in pairs:
            if value != fields[key]:
                raise ValueError(f"the key {key!r:.40} has two values")
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_build_json_object)
