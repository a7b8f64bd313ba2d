"""Resolves a dataset to its records, from a file, a folder, the hub or Python objects."""

import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from moekit.data import arrow, splits
from moekit.data.csv_reader import HeaderScorer
from moekit.data.file_formats import (
    TABLE_SUFFIXES,
    Record,
    get_format_suffix,
    read_records,
    rows_to_records,
)
from moekit.data.folders import DatasetFolder
from moekit.errors import MoekitError

logger = logging.getLogger(__name__)

SOURCE_WITH_SPLIT = re.compile(
    r"(?P<source>.+?)(:(?P<split>\w[\w.+%:\[\]-]*)|(?P<rows>\[[\d%:-]+\]))"
)


class DataSource:
    """One source of records. It reads only the splits that suit training, or evaluation."""

    def __init__(self, data: Any, score: HeaderScorer, for_training: bool) -> None:
        self._data = data
        self._score = score
        self.for_training = for_training
        self.name = os.fspath(data) if isinstance(data, str | os.PathLike) else "the dataset"
        self._excluded: list[Path] = []
        self._notes: set[str] = set()

    def exclude(self, others: Iterable[Any]) -> None:
        """Skip these other sources where they lie inside this one's folder."""
        names = (other for other in others if isinstance(other, str | os.PathLike))
        self._excluded += [Path(name).expanduser().resolve() for name in names]

    def warn_once(self, text: str) -> None:
        """Warn the user about this source, only once however often it is read."""
        if text not in self._notes:
            self._notes.add(text)
            logger.warning(f"{self.name}: {text}.")

    def iter_records(self) -> Iterator[Record]:
        """Yield the records as they are stored, before any column is mapped."""
        if isinstance(self._data, Mapping):
            for split in self._select_splits(self._data):
                yield from self._read(self._data[split], f"the dataset's {split}")
        else:
            yield from self._read(self._data, self.name)

    def _read(self, data: Any, name: str) -> Iterator[Record]:
        if isinstance(data, str | os.PathLike):
            return self._read_named(os.fspath(data))
        return rows_to_records(name, arrow.read_rows(data))

    def _select_splits(self, data: Mapping[Any, Any]) -> list[str]:
        inferred = {name: splits.infer_split(str(name)) for name in data}
        named = {name: split for name, split in inferred.items() if split}
        if not (selected := splits.select_usable(named, self.for_training)):
            raise MoekitError("The data is a mapping with no train split. Give its records.")
        if others := [str(name) for name in data if name not in selected]:
            self.warn_once(f"left out as another split: {', '.join(others)}")
        return selected

    def _read_named(self, name: str) -> Iterator[Record]:
        """Read a path or a hub id, which may end in `:split` or a slice such as `[:100]`."""
        source = name
        split = None
        rows = ""
        # Unlike `Path.exists`, this does not raise for a name that is too long.
        exists = os.path.exists
        if not exists(Path(name).expanduser()) and (match := SOURCE_WITH_SPLIT.fullmatch(name)):
            source = match["source"]
            split = match["split"]
            rows = match["rows"] or ""
        path = Path(source).expanduser()
        hub_id = arrow.HUB_ID.fullmatch(source)
        if exists(path):
            yield from self._read_path(path, split, rows)
        elif hub_id and get_format_suffix(path) not in (*TABLE_SUFFIXES, ".txt", ".md"):
            yield from rows_to_records(
                name, arrow.read_hub_dataset(hub_id, split or f"train{rows}")
            )
        else:
            raise MoekitError(
                f"There is no file {name:.200}. Give a file, a folder, a hub id or a list of dicts."
            )

    def _read_path(self, path: Path, split: str | None, rows: str) -> Iterator[Record]:
        name, row_slice = arrow.parse_split_slice(split or f"train{rows}")
        if "[" in name:
            raise MoekitError(f"Cannot take {name} of {path}. Slice by rows, as in train[:100].")
        if self.for_training and not split and _is_named_held_out(path):
            self.warn_once("it is named like a test or validation split, but is read as asked")
        if path.is_dir() and not arrow.is_saved_dataset(path):
            folder = DatasetFolder(path, self._score, self.for_training, name if split else None)
            folder.exclude(self._excluded)
            for note in folder.notes:
                self.warn_once(note)
            records = folder.iter_records()
        elif name == "train":  # the datasets package's name for a single file's only split
            records = read_records(path, self._score)
        else:
            raise MoekitError(f"{path} has no splits. Leave out :{name}.")
        return islice(records, row_slice.start, row_slice.stop)


def _is_named_held_out(path: Path) -> bool:
    is_split_only = splits.SplitName.from_string(path.name).is_split_only
    is_held_out = splits.infer_split(path.name) in splits.HELD_OUT_SPLITS
    return is_held_out and (is_split_only or path.is_file())
