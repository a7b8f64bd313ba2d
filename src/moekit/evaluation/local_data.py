"""Reading benchmarks from local files, in their original formats or with the hub's fields."""

import csv
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from moekit.data.file_formats import TABLE_SUFFIXES, get_format_suffix, open_text, read_records
from moekit.errors import MoekitError

Rows = list[dict[str, Any]]

SPLITS = {
    "test": "test",
    "val": "validation",
    "validation": "validation",
    "dev": "dev",
    "train": "train",
}
"""The split that each word in the name of a file or a folder stands for."""


def list_table_files(path: Path) -> list[Path]:
    """Return the files of records at or under `path`, except hidden ones."""
    if not path.exists():
        raise MoekitError(f"There is no file or folder {path}. Check the name.")
    found = sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]
    return [
        f for f in found if get_format_suffix(f) in TABLE_SUFFIXES and not f.name.startswith(".")
    ]


def read_file_rows(file: Path) -> Rows:
    """Return a file's rows, with the column names as the file spells them."""
    return [record.columns for record in read_records(file)]


def read_splits(path: Path, subset: str | None = None) -> dict[str, Rows]:
    """Return the rows of each split, which a file's or a folder's name gives. It defaults to test.

    With `subset`, read only the files that are named after it, or are in a folder that is.
    """
    splits: dict[str, Rows] = defaultdict(list)
    first_files: dict[str, Path] = {}
    for file in list_table_files(path):
        file_words = _words(file.name.partition(".")[0])
        folder_words = _words(str(file.parent.relative_to(path))) if path.is_dir() else []
        names = [[w for w in words if w not in SPLITS] for words in (file_words, folder_words)]
        if subset is None or _words(subset) in names:
            split = next((SPLITS[w] for w in file_words + folder_words if w in SPLITS), "test")
            # Shards differ only in their numbers. Any other file may be a second version.
            first = first_files.setdefault(split, file)
            if _shard_group(first) != _shard_group(file):
                raise MoekitError(
                    f"Both {first} and {file} could be the {split} split. "
                    "Give one file, or a folder with one for each split."
                )
            splits[split] += _read_mmlu_csv(file) or map(_to_hub_fields, read_file_rows(file))
    return splits


def select_eval_and_fewshot_rows(
    splits: dict[str, Rows], shots: int, has_test_labels: bool = True
) -> tuple[Rows, Rows]:
    """Return the rows to score and the few-shot examples. With one split, they are one list."""
    # The first split that exists gives the examples, and the last is scored.
    if has_test_labels:
        order = ["train", "dev", "validation", "test"]
    else:
        order = ["train", "test", "dev", "validation"]
    if not (present := [splits[name] for name in order if splits.get(name)]):
        raise MoekitError("There are no questions in it. Check the files.")
    examples = present[0]
    scored = present[-1]
    min_rows = shots + 1 if scored is examples else shots
    if len(examples) < min_rows:
        raise MoekitError(f"{len(examples)} rows are too few for {shots} shots. Lower --shots.")
    return scored, examples


def _shard_group(file: Path) -> str:
    """Return a key that the shards of one split have in common."""
    # MATH has a numbered file for each problem, in a folder for each subject.
    return "" if file.stem.isdigit() else re.sub(r"\d", "", str(file))


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", name.lower())


def _to_hub_fields(row: dict[str, Any]) -> dict[str, Any]:
    """Convert a row that nests its choices in the question, as ARC's do, to the hub's fields."""
    if not isinstance(question := row.get("question"), dict) or "stem" not in question:
        return row
    choices = {key: [choice[key] for choice in question["choices"]] for key in ("text", "label")}
    return row | {
        "question": question["stem"],
        "question_stem": question["stem"],
        "choices": choices,
    }


def _read_mmlu_csv(file: Path) -> Rows:
    """Read rows of a question, four choices and a letter. Any other file gives no rows."""

    def is_question(cells: list[str]) -> bool:
        return len(cells) == 6 and cells[5].strip().upper() in [*"ABCD"]

    if file.suffix.lower() not in (".csv", ".tsv"):
        return []
    for separator in ",;\t":
        with open_text(file) as text:
            rows = [cells for cells in csv.reader(text, delimiter=separator) if any(cells)]
        if questions := [*filter(is_question, rows)]:
            # A title or a header may come first.
            if invalid := [r for r in rows[rows.index(questions[0]) :] if not is_question(r)]:
                raise MoekitError(
                    f"{file} has a row that begins {invalid[0][0]!r:.40}, and is not a question, "
                    "four choices and a letter. Correct it."
                )
            return [
                {"question": text, "choices": choices, "answer": "ABCD".index(key.strip().upper())}
                for text, *choices, key in questions
            ]
    return []
