"""Reads a folder as a dataset, choosing its files and whether they are records or text."""

import os
import re
from collections.abc import Callable, Collection, Iterator
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from moekit.data import arrow, splits
from moekit.data.columns import normalize_column_name
from moekit.data.csv_reader import HeaderScorer
from moekit.data.file_formats import (
    Record,
    get_format_suffix,
    is_table_file,
    read_records,
    read_text_chunks,
)
from moekit.data.splits import HELD_OUT_SPLITS, Split
from moekit.errors import MoekitError

SOURCE_CODE = re.compile(
    r".*\.(pyi?|pyx|ipynb|[cm]?[jt]sx?|vue|svelte|s?css|[ch](pp|xx)?|cc|cuh?|cs|mm?|rs|go|java|kts?"
    r"|scala|swift|rb|php|pl|lua|r|jl|hs|ml|exs?|erl|clj|dart|zig|f90|sql|proto|(ba|z)?sh|ps1|bat"
    r"|toml|ya?ml|ini|cfg|cmake|gradle|lock)"
    r"|makefile|dockerfile.*|package\.json|cmakelists\.txt|.*requirements.*\.txt",
    re.IGNORECASE,
)
MARKUP_SUFFIXES = (".md", ".rst", ".html", ".tex", ".adoc")
MANUAL_TOPIC = re.compile("training|testing|development|evaluation", re.IGNORECASE)
DATASET_DOCUMENTATION = re.compile(
    r"(readme|licen[cs]e)([._-][a-z\d-]+)?(\.md|\.txt|\.rst)?"
    r"|dataset_(infos?|dict)\.json|(dataset-)?metadata\.json",
    re.IGNORECASE,
)
MAX_FIXTURE_BYTES = 2**14
"""Among source code, a table up to this size with unknown columns counts as a test fixture."""


class DatasetFolder:
    """The files to read from a folder, which holds either a dataset or source code.

    A dataset's scripts and documentation are left out. In source code, every file is read as text.
    `notes` tells the user what is left out, and why.
    """

    def __init__(
        self, path: Path, score: HeaderScorer, for_training: bool, split: str | None
    ) -> None:
        self._path = path
        self._score = score
        self.notes: list[str] = []
        self._files = sorted(_walk(path, ancestors=()))
        self._leave_out(_is_binary, "as binary or not UTF-8")
        self._is_code = self._is_mostly_code()
        if not self._is_code:
            self._leave_out(_is_source_code, "as code beside the data")
            if any(is_table_file(file) or self._splits[file] for file in self._files):
                self._leave_out(_is_documentation, "as a description of the data")
        selected = set(self._select_split(split) if split else self._select_usable(for_training))
        self._leave_out(lambda file: file not in selected, "as another split")
        if for_training and not split:
            self._note_held_out_words()
        if self._is_code and any(map(is_table_file, self._files)):
            self.notes.append("it is mostly source code, so every file is read as text")

    def exclude(self, paths: Collection[Path]) -> None:
        """Leave out the files that are at or under any of these resolved paths."""
        inside = [path for path in paths if not self._path.resolve().is_relative_to(path)]
        if inside:
            self._leave_out(
                lambda file: any(map(file.resolve().is_relative_to, inside)), "as --eval-data"
            )

    def iter_records(self) -> Iterator[Record]:
        for file in self._files:
            is_text = self._is_code and file.is_file()
            partition = _partition_columns(file.relative_to(self._path))
            for record in read_text_chunks(file) if is_text else read_records(file, self._score):
                yield record._replace(columns=partition | record.columns) if partition else record

    def _leave_out(self, is_unwanted: Callable[[Path], bool], reason: str) -> None:
        if unwanted := dict.fromkeys(filter(is_unwanted, self._files)):
            self._files = [file for file in self._files if file not in unwanted]
            self.notes.append(
                f"{len(unwanted):,} left out {reason} ({self._format_names([*unwanted])})"
            )

    def _note_held_out_words(self) -> None:
        """Warn of files that are trained on although their names mention a held-out split."""
        others = (
            file for file in self._files if not self._splits[file] and not _is_source_code(file)
        )
        if named := [file for file in others if self._mentioned_split(file) in HELD_OUT_SPLITS]:
            self.notes.append(
                f"{len(named):,} read, though named with a word like test "
                f"({self._format_names(named)}). Move any held-out data to a folder named test"
            )

    def _format_names(self, files: list[Path]) -> str:
        names = [file.relative_to(self._path).as_posix() for file in files[:3]]
        return ", ".join([*names, "…"] if len(files) > 3 else names)

    def _is_mostly_code(self) -> bool:
        if not (code := [*filter(_is_source_code, self._files)]):
            return False
        data = [
            file
            for file in self._files
            if not _is_source_code(file) and self._is_clearly_data(file)
        ]
        tables = (file for file in data if file.parent == self._path and is_table_file(file))
        if any(self._mentioned_split(file) == "train" for file in tables):
            return False
        return len(code) > len(data) and sum(map(_size_bytes, code)) > sum(map(_size_bytes, data))

    def _is_clearly_data(self, file: Path) -> bool:
        """Tell data from the JSON settings and the small test fixtures that come with code."""
        split = self._mentioned_split(file)
        is_json = get_format_suffix(file) == ".json"
        if split == "train" and not is_json and get_format_suffix(file) not in MARKUP_SUFFIXES:
            return True
        is_among_tests = split in HELD_OUT_SPLITS and not splits.infer_split(file.name)
        if is_among_tests or not is_table_file(file):
            return False
        is_large = _size_bytes(file) > MAX_FIXTURE_BYTES
        try:
            records = [*islice(read_records(file, self._score), 2)]
        except MoekitError:
            return is_large and not is_json
        names = {normalize_column_name(name) for record in records for name in record.columns}
        return self._score(names) > 0 or (is_large and len(records) > 1)

    def _select_usable(self, for_training: bool) -> list[Path]:
        file_splits = {file: self._splits[file] for file in self._files}
        unrelated = self._find_unrelated_files(file_splits)
        dataset = {file: split for file, split in file_splits.items() if file not in unrelated}
        usable = [*splits.select_usable(dataset, for_training), *unrelated]
        if file_splits and not usable:
            names = self._format_names(list(file_splits))
            example_split = next(iter(file_splits.values()))
            raise MoekitError(
                f"{self._path} holds only a test or validation split ({names}), which is never "
                f"trained on. If you mean to, name a file or give {self._path}:{example_split}."
            )
        return usable

    def _find_unrelated_files(self, file_splits: dict[Path, Split | None]) -> set[Path]:
        """Return the files that cannot be a copy of the splits: code, or a corpus around them."""
        named = [file for file, split in file_splits.items() if split]
        others = file_splits.keys() - named
        if self._is_code or not named:
            return others
        dataset_dir = os.path.commonpath(named)
        outside = {file for file in others if not file.is_relative_to(dataset_dir)}
        return outside if 2 * len(outside) > len(file_splits) else set()

    def _select_split(self, split: str) -> list[Path]:
        """Return the files of a split: train, validation, test, or a file's or folder's name."""
        file_splits = {file: self._splits[file] for file in self._files}
        standard = splits.infer_split(split) if len(splits.extract_words(split)) == 1 else None
        if standard == "train" and not any(file_splits.values()):  # as in the datasets package
            files = [*file_splits]
        elif standard:
            files = [file for file in file_splits if file_splits[file] == standard]
        else:
            is_named = re.compile(rf"{re.escape(split)}([.-].*)?").fullmatch
            files = [
                file
                for file in file_splits
                if any(map(is_named, file.relative_to(self._path).parts))
            ]
        if not files:
            known = ", ".join(sorted(set(filter(None, file_splits.values())))) or "none"
            raise MoekitError(f"{self._path} has no split {split}. Its splits are {known}.")
        return files

    @cached_property
    def _splits(self) -> dict[Path, Split | None]:
        """Each file's split, from the dataset card or else from the names along its path."""
        declared = [*_read_card_splits(self._path)]
        names = {file: file.relative_to(self._path) for file in self._files}
        resolver = splits.SplitResolver(names.values())
        code_folders = {
            folder for name in filter(_is_source_code, names.values()) for folder in name.parents
        }
        test_suites = {
            folder for folder in code_folders if splits.infer_split(folder.name) == "test"
        }

        def resolve_split(file: Path, name: Path) -> Split | None:
            if matched := {split for glob, split in declared if fnmatchcase(name.as_posix(), glob)}:
                return min(matched, key=[*splits.SPLIT_WORDS].index)
            suffix = get_format_suffix(name)
            if _is_source_code(name) or not test_suites.isdisjoint(name.parents):
                return resolver.resolve(name.parent, "paired")
            if suffix in MARKUP_SUFFIXES:
                is_manual = self._is_code or MANUAL_TOPIC.search(name.as_posix())
                path = name.parent if MANUAL_TOPIC.search(name.name) else name
                return resolver.resolve(path, "paired" if is_manual else "bare")
            is_table = is_table_file(file) and not (self._is_code and suffix == ".json")
            return resolver.resolve(name, "word" if is_table else "label")

        return {file: resolve_split(file, name) for file, name in names.items()}

    def _mentioned_split(self, file: Path) -> Split | None:
        return splits.infer_split(file.relative_to(self._path).as_posix())


def _walk(folder: Path, ancestors: tuple[str, ...]) -> Iterator[Path]:
    """Yield files and saved datasets, following links. Skip hidden files and training runs."""
    if (real := os.path.realpath(folder)) in ancestors:
        return
    if (folder / "run.json").exists() and (folder / "metrics.jsonl").exists():
        return
    for path in folder.iterdir():
        if path.name.startswith(".") or path.name == "__MACOSX":
            continue
        if path.is_dir() and not arrow.is_saved_dataset(path):
            yield from _walk(path, (*ancestors, real))
        else:
            yield path


def _read_card_splits(folder: Path) -> Iterator[tuple[str, Split]]:
    """Yield the patterns of files that a dataset card assigns to each split."""
    card = folder / "README.md"
    if not card.is_file() or b"\nconfigs:" not in card.read_bytes():
        return
    from huggingface_hub import metadata_load

    try:
        configs: Any = (metadata_load(card) or {}).get("configs") or []
        pairs = [
            (entry["path"], splits.infer_split(entry["split"]))
            for config in configs
            for entry in config.get("data_files", ())
            if "split" in entry and isinstance(entry, dict)
        ]
    except Exception as error:  # YAML's own errors, or a card of another shape
        raise MoekitError(f"{card} has a malformed YAML header. Correct it.") from error
    for globs, split in pairs:
        if split:
            yield from ((glob, split) for glob in ([globs] if isinstance(globs, str) else globs))


def _partition_columns(name: Path) -> dict[str, str]:
    """Read the columns that partitioned Parquet keeps in folder names, as in `label=spam`."""
    folders = name.parts[:-1] if get_format_suffix(name) == ".parquet" else ()
    cells = (map(unquote, folder.split("=", 1)) for folder in folders if "=" in folder)
    return {
        column: value
        for column, value in cells
        if not splits.SplitName.from_string(value).is_split_only
    }


def _is_binary(file: Path) -> bool:
    """Return whether to skip a file as binary.

    A file whose name promises text or records is never skipped, so that reading it gives an error.
    """
    if is_table_file(file) or get_format_suffix(file) == ".txt":
        return False
    if not file.is_file():
        return True
    try:
        next(read_text_chunks(file), None)
    except MoekitError:
        return True
    return False


def _is_source_code(file: Path) -> bool:
    return SOURCE_CODE.fullmatch(file.name) is not None


def _is_documentation(file: Path) -> bool:
    return DATASET_DOCUMENTATION.fullmatch(file.name) is not None


def _size_bytes(path: Path) -> int:
    return sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path]))
