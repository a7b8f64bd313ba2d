"""Data files and datasets, as a stream of records that know where they came from."""

import csv
import gzip
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from moekit.errors import MoekitError, needing_extra

Data = str | os.PathLike[str] | Iterable[Mapping[str, Any] | str]
"""A file, a folder, a dataset's hub id, or the records themselves."""

Rating = Callable[[set[str]], int]
"""How many of a row's cells are names that a table's header might have. 0 is no header."""

HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*/[\w.-]+)(/(?P<subset>[\w.-]+))?(:(?P<split>\w+))?")
TABLES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".gz")
"""The suffixes of files that hold records."""

PIECE_CHARACTERS = 2**16
HEADER_WITHIN = 20


class Record(NamedTuple):
    place: str
    given: dict[str, Any]
    opens: bool = True  # a long text comes in pieces
    closes: bool = True

    @property
    def fields(self) -> dict[str, Any]:
        """By lower-case name, without those that are null."""
        return {_plain(key): item for key, item in self.given.items() if item is not None}


def name_of(data: Data) -> str:
    return os.fspath(data) if isinstance(data, str | os.PathLike) else "the dataset"


@contextmanager
def naming(record: Record) -> Iterator[None]:
    """Any fault in here is that record's."""
    try:
        yield
    except MoekitError as error:
        raise MoekitError(f"{record.place}: {error}") from None


def read_records(data: Data, rate_header: Rating) -> Iterator[Record]:
    if hasattr(data, "itertuples"):  # a DataFrame would give its columns' names
        data = (row.dropna().to_dict() for _, row in data.iterrows())  # type: ignore[union-attr]
    if isinstance(data, Mapping):
        if "train" not in data:
            raise MoekitError("The data is a mapping with no train split. Give its records.")
        data = data["train"]
    if not isinstance(data, str | os.PathLike):
        yield from _rows("the dataset", data)
    elif os.path.isdir(path := Path(data).expanduser()):  # noqa: PTH112 (Path's raises for a long name)
        for file in _files_in(path):
            yield from _file(file, rate_header)
    elif os.path.exists(path):  # noqa: PTH110
        yield from _file(path, rate_header)
    elif (hub_id := HUB_ID.fullmatch(str(data))) and path.suffix.lower() not in (
        *TABLES,
        ".txt",
        ".md",
    ):
        yield from _rows(str(data), _from_hub(hub_id))
    else:
        raise MoekitError(
            f"There is no file {data!s:.200}. Give a file, a folder, a hub id or a list of dicts."
        )


def _files_in(folder: Path) -> list[Path]:
    """Without hidden files, the folders of runs, or the README of a dataset."""
    runs = [
        path.parent for path in folder.rglob("metrics.jsonl") if path.with_name("run.json").exists()
    ]
    files = [
        file
        for file in sorted(filter(Path.is_file, folder.rglob("*")))
        if not any(part.startswith(".") for part in file.relative_to(folder).parts)
        and not any(map(file.is_relative_to, runs))
    ]
    others = [file for file in files if not re.match(r"(?i)readme|licen[cs]e", file.name)]
    if not others or any(file.suffix.lower() not in TABLES for file in others):
        return files
    words = {
        w for file in others for w in re.findall("[a-z]+", str(file.relative_to(folder)).lower())
    }
    if "train" in words and words & {"test", "dev", "val", "valid", "validation", "eval"}:
        raise MoekitError(f"{folder} holds both training and test files. Name those that you mean.")
    return others


def _record(place: str, value: Any) -> Record:
    if isinstance(value, str):
        return Record(place, {"text": value})
    if not isinstance(value, Mapping):
        raise MoekitError(f"{place} is {value!r:.40}, not a record. Make it an object with fields.")
    return Record(place, dict(value))


def _plain(name: object) -> str:
    return str(name).strip().lower()


def _rows(name: str, rows: Iterable[Any]) -> Iterator[Record]:
    return (_record(f"{name}, row {number}", row) for number, row in enumerate(rows, 1))


def _file(path: Path, rate_header: Rating) -> Iterator[Record]:
    kind = Path(path.stem if _is_packed(path) else path).suffix.lower()
    if kind == ".parquet":
        yield from _rows(str(path), _parquet(path))
        return
    with reading(path) as file:
        if kind in (".json", ".jsonl", ".ndjson"):
            yield from _json(path, file)
        elif kind in (".csv", ".tsv"):
            yield from _table(path, file, rate_header)
        else:
            yield from _text(path, file)


@contextmanager
def reading(path: Path) -> Iterator[TextIO]:
    try:
        with (gzip.open if _is_packed(path) else open)(path, "rt", encoding="utf-8-sig") as file:
            yield file
    except UnicodeError as error:
        raise MoekitError(
            f"{path} is not UTF-8 text. Save it as UTF-8 text, JSON or CSV, or as Parquet."
        ) from error
    except (gzip.BadGzipFile, EOFError) as error:
        raise MoekitError(f"{path} is damaged ({error}). Copy it again.") from error


def _is_packed(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def _text(path: Path, file: TextIO) -> Iterator[Record]:
    def piece() -> str:
        return file.read(PIECE_CHARACTERS) + file.readline(PIECE_CHARACTERS)

    line, text, opens = 1, piece(), True
    while text:
        if "\0" in text:
            raise UnicodeError
        following = piece()
        yield Record(f"{path}, line {line}", {"text": text}, opens, not following)
        line, text, opens = line + text.count("\n"), following, False


def _json(path: Path, file: TextIO) -> Iterator[Record]:
    """A value on each line streams. Anything else, such as one long list, is read whole."""
    lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
    for number, line in islice(lines, 1):
        if line.lstrip()[0] == "[" or line.rstrip()[-1] not in '}"':
            yield from _json_values(path, "\n" * (number - 1) + line + file.read(), 1)
        else:
            for first, text in chain([(number, line)], lines):
                yield from _json_values(path, text.rstrip(), first)


def _json_values(path: Path, text: str, line: int) -> Iterator[Record]:
    """Values one after another, or the items of a list, each with its line."""
    decoder, gap, counted = json.JSONDecoder(), re.compile(r"[\s,]*"), 0
    in_list = text.lstrip().startswith("[")
    at = text.index("[") + 1 if in_list else 0
    while (at := gap.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, at), at
        if in_list and text[at] == "]":
            in_list, at = False, at + 1
            continue
        try:
            value, at = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            line += text.count("\n", counted, error.pos)
            raise MoekitError(
                f"{path}, line {line} is not JSON: {error.msg}. Correct it."
            ) from None
        yield _record(f"{path}, line {line}", value)
    if in_list:
        raise MoekitError(f"{path} ends in the middle of its list. Copy it again, or add the ].")


def _table(path: Path, file: TextIO, rate_header: Rating) -> Iterator[Record]:
    csv.field_size_limit(2**31 - 1)
    opening = list(islice(file, HEADER_WITHIN))
    headers = (
        (index, separator, [_plain(name) for name in next(csv.reader([line], delimiter=separator))])
        for index, line in enumerate(opening)
        for separator in ",;\t|"
    )
    found = [header for header in headers if rate_header(set(header[2]))]
    if not found:
        raise MoekitError(
            f"{path} has no header that names its columns. "
            "Add one, such as prompt,completion or text."
        )
    index, separator, names = max(found, key=lambda h: (rate_header(set(h[2])), len(h[2])))
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise MoekitError(f"{path} has two columns named {repeated[0]}. Rename one.")
    rows = csv.reader(chain(opening[index + 1 :], file), delimiter=separator, strict=True)
    place = f"{path}, line {index + 2}"
    try:
        for cells in rows:
            if any(cell.strip() for cell in cells[len(names) :]):
                raise csv.Error(f"more cells than the header's {len(names)}")
            if any(map(str.strip, cells)) and list(map(_plain, cells)) != names:
                yield Record(place, dict(zip(names, cells, strict=False)))
            place = f"{path}, line {index + 2 + rows.line_num}"
    except csv.Error as error:
        raise MoekitError(f"{place} is malformed: {error}. Check its quotation marks.") from None


def _parquet(path: Path) -> Iterator[Any]:
    with needing_extra("train"):
        import pyarrow.parquet

    try:
        for batch in pyarrow.parquet.ParquetFile(path).iter_batches(256):
            yield from batch.to_pylist()
    except pyarrow.ArrowException as error:
        raise MoekitError(f"{path} is damaged ({error}). Copy it again.") from error


def _from_hub(hub_id: re.Match[str]) -> Iterator[Any]:
    with needing_extra("train"):
        import datasets

    try:
        split = hub_id["split"] or "train"
        yield from datasets.load_dataset(
            hub_id["repo"], hub_id["subset"], split=split, streaming=True
        )
    except Exception as error:  # the datasets package has no common base for its errors
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise MoekitError(
            f"{hub_id.string} is no file, and the hub did not give it as a dataset: {cause}. "
            "Check the name, which may be owner/name/subset:split."
        ) from error
