"""The file formats of datasets, each read as a stream of records."""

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

JSON, DELIMITED, ARROW = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv"), (".parquet", ".arrow")
TABLE_SUFFIXES = (*JSON, *DELIMITED, *ARROW)
"""The suffixes of files that hold records. Any other file is one document."""

TEXT_CHUNK_CHARS = 2**16


class Record(NamedTuple):
    location: str
    columns: dict[str, Any]
    is_first: bool = True  # a text file comes in pieces
    is_last: bool = True


def get_format_suffix(path: Path) -> str:
    """Return the file's suffix in lower case, looking past `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_table_file(path: Path) -> bool:
    return get_format_suffix(path) in TABLE_SUFFIXES or arrow.is_saved_dataset(path)


def read_records(path: Path, score: HeaderScorer = lambda names: 0) -> Iterator[Record]:
    """Read a file, or the folder of a saved `Dataset`, in the format that its name gives."""
    suffix = get_format_suffix(path)
    if suffix in ARROW or path.is_dir():
        yield from rows_to_records(str(path), arrow.read_arrow(path))
    elif suffix in JSON:
        with open_text(path) as file:
            records = _read_json(path, file)
            opening = [*islice(records, 2)]
            if len(opening) == 1 and _is_whole_table(opening[0].columns, score):
                raise MoekitError(
                    f"{path} holds a whole table in one object. Save a list of its records, or one "
                    'on each line, as to_json(orient="records") does, with a file for each split.'
                )
            yield from chain(opening, records)
    elif suffix in DELIMITED:
        with open_text(path) as file:
            for line, row in read_delimited(path, file, score, is_tsv=suffix == ".tsv"):
                yield Record(f"{path}, line {line}", row)
    else:
        yield from read_text_chunks(path)


def read_text_chunks(path: Path) -> Iterator[Record]:
    """Read a file as one document, in pieces that end at line breaks."""
    with open_text(path) as file:
        pieces = iter(lambda: file.read(TEXT_CHUNK_CHARS) + file.readline(TEXT_CHUNK_CHARS), "")
        line, text, opens = 1, next(pieces, ""), True
        while text:
            if "\0" in text:
                raise UnicodeError
            following = next(pieces, "")
            yield Record(f"{path}, line {line}", {"text": text}, opens, not following)
            line, text, opens = line + text.count("\n"), following, False


def rows_to_records(name: str, rows: Iterable[Any]) -> Iterator[Record]:
    return (_record(f"{name}, row {number}", row) for number, row in enumerate(rows, 1))


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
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


def _record(place: str, value: Any) -> Record:
    if isinstance(value, str):
        return Record(place, {"text": value})
    if not isinstance(value, Mapping):
        raise MoekitError(f"{place} is {value!r:.40}, not a record. Make it an object with fields.")
    return Record(place, dict(value))


def _read_json(path: Path, file: TextIO) -> Iterator[Record]:
    """JSON Lines are streamed. Anything else, such as one long list, is read whole."""
    lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
    for number, line in islice(lines, 1):
        if line.lstrip()[0] == "[" or line.rstrip()[-1] not in '}"':
            yield from _json_values(path, "\n" * (number - 1) + line + file.read(), 1)
        else:
            for first, text in chain([(number, line)], lines):
                yield from _json_values(path, text.rstrip(), first)


def _is_whole_table(value: dict[str, Any], score: HeaderScorer) -> bool:
    """pandas keys cells by row number unless told otherwise, and people write `{"data": [...]}`."""
    objects = [value, *value.values()]
    if any(isinstance(each, dict) and each and all(map(str.isdigit, each)) for each in objects):
        return all(isinstance(each, dict) for each in objects)
    lists = [each for each in value.values() if isinstance(each, list) and each]
    return not score({*map(str.lower, value)}) and any(
        isinstance(first, dict) and score({*map(str.lower, first)}) and "role" not in first
        for first, *_ in lists
    )


def _json_values(path: Path, text: str, line: int) -> Iterator[Record]:
    """Yield consecutive values, or the items of a list, each with its line."""
    gap, counted = re.compile(r"[\s,]*"), 0
    in_list = text.lstrip().startswith("[")
    at = text.index("[") + 1 if in_list else 0
    while (at := gap.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, at), at
        if in_list and text[at] == "]":
            in_list, at = False, at + 1
            continue
        try:
            value, at = _DECODER.raw_decode(text, at)
        except json.JSONDecodeError as error:
            line += text.count("\n", counted, error.pos)
            raise MoekitError(
                f"{path}, line {line} is not JSON: {error.msg}. Correct it."
            ) from None
        except (ValueError, RecursionError) as error:
            raise MoekitError(f"{path}, line {line} cannot be read: {error}. Correct it.") from None
        yield _record(f"{path}, line {line}", value)
    if in_list:
        raise MoekitError(f"{path} ends in the middle of its list. Copy it again, or add the ].")


def _json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Left to itself, `json` keeps only the last value of a repeated key."""
    fields = dict(pairs)
    if len(fields) < len(pairs):
        for key, value in pairs:
            if value != fields[key]:
                raise ValueError(f"the key {key!r:.40} has two values")
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_json_object)
