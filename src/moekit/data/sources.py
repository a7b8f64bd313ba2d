"""Where records come from: a file, a folder, the hub, or Python objects."""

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

WITH_SPLIT = re.compile(r"(?P<source>.+?)(:(?P<split>\w[\w.+%:\[\]-]*)|(?P<rows>\[[\d%:-]+\]))")


class DataSource:
    """One source of records, of which only the splits that suit its use are read."""

    def __init__(self, data: Any, score: HeaderScorer, for_training: bool) -> None:
        self._data, self._score, self.for_training = data, score, for_training
        self.name = os.fspath(data) if isinstance(data, str | os.PathLike) else "the dataset"
        self._kept_out: list[Path] = []
        self._notes: set[str] = set()

    def exclude(self, others: Iterable[Any]) -> None:
        """Do not read these sources, if they lie inside this one's folder."""
        names = (other for other in others if isinstance(other, str | os.PathLike))
        self._kept_out += [Path(name).expanduser().resolve() for name in names]

    def note(self, text: str) -> None:
        """Tell the user once, however often the source is read."""
        if text not in self._notes:
            self._notes.add(text)
            logger.info(f"{self.name}: {text}.")

    def iter_records(self) -> Iterator[Record]:
        """Read the records as they are stored."""
        if isinstance(self._data, Mapping):
            for split in self._splits_of(self._data):
                yield from self._read(self._data[split], f"the dataset's {split}")
        else:
            yield from self._read(self._data, self.name)

    def _read(self, data: Any, name: str) -> Iterator[Record]:
        if isinstance(data, str | os.PathLike):
            return self._read_named(os.fspath(data))
        return rows_to_records(name, arrow.read_rows(data))

    def _splits_of(self, data: Mapping[Any, Any]) -> list[str]:
        found = {name: splits.infer_split(str(name)) for name in data}
        named = {name: split for name, split in found.items() if split}
        if not (chosen := splits.select_usable(named, self.for_training)):
            raise MoekitError("The data is a mapping with no train split. Give its records.")
        if others := [str(name) for name in data if name not in chosen]:
            self.note(f"left out as another split: {', '.join(others)}")
        return chosen

    def _read_named(self, name: str) -> Iterator[Record]:
        source, split, rows = name, None, ""
        # Unlike Path's, this does not raise for a name that is too long.
        exists = os.path.exists
        if not exists(Path(name).expanduser()) and (found := WITH_SPLIT.fullmatch(name)):
            source, split, rows = found["source"], found["split"], found["rows"] or ""
        path, hub_id = Path(source).expanduser(), arrow.HUB_ID.fullmatch(source)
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
        name, wanted = arrow.parse_split_slice(split or f"train{rows}")
        if "[" in name:
            raise MoekitError(f"Cannot take {name} of {path}. Slice by rows, as in train[:100].")
        if self.for_training and not split and _is_named_held_out(path):
            self.note("it is named like a test or validation split, but is read as asked")
        if path.is_dir() and not arrow.is_saved_dataset(path):
            folder = DatasetFolder(path, self._score, self.for_training, name if split else None)
            folder.exclude(self._kept_out)
            for note in folder.notes:
                self.note(note)
            records = folder.iter_records()
        elif name == "train":  # as the datasets package calls a lone file
            records = read_records(path, self._score)
        else:
            raise MoekitError(f"{path} has no splits. Leave out :{name}.")
        return islice(records, wanted.start, wanted.stop)


def _is_named_held_out(path: Path) -> bool:
    name = splits.SplitName.from_string(path.name)
    return (name.is_split_only or path.is_file()) and splits.infer_split(
        path.name
    ) in splits.HELD_OUT_SPLITS
