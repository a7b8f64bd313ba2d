"""Benchmarks from local files, in their makers' forms or with the hub's fields."""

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


def list_table_files(path: Path) -> list[Path]:
    if not path.exists():
        raise MoekitError(f"There is no file or folder {path}. Check the name.")
    found = sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]
    return [
        f for f in found if get_format_suffix(f) in TABLE_SUFFIXES and not f.name.startswith(".")
    ]


def read_file_rows(file: Path) -> Rows:
    """With their fields' names as they are written."""
    return [record.columns for record in read_records(file)]


def read_splits(path: Path, subset: str | None = None) -> dict[str, Rows]:
    """By the split that each file's name or folder has, which is `test` if it has none.

    With `subset`, only from the files that are named for it.
    """
    splits: dict[str, Rows] = defaultdict(list)
    firsts: dict[str, Path] = {}
    for file in list_table_files(path):
        words = _words(file.name.partition(".")[0])
        around = _words(str(file.parent.relative_to(path))) if path.is_dir() else []
        names = [[w for w in each if w not in SPLITS] for each in (words, around)]
        if subset is None or _words(subset) in names:
            split = next((SPLITS[word] for word in words + around if word in SPLITS), "test")
            # Shards differ only in their numbers. Anything else may be a second version.
            first = firsts.setdefault(split, file)
            if _series(first) != _series(file):
                raise MoekitError(
                    f"Both {first} and {file} could be the {split} split. "
                    "Give one file, or a folder with one for each split."
                )
            splits[split] += _mmlu(file) or [_as_on_the_hub(row) for row in read_file_rows(file)]
    return splits


def select_eval_and_fewshot_rows(
    splits: dict[str, Rows], shots: int, has_test_labels: bool = True
) -> tuple[Rows, Rows]:
    """The rows to score, and those that give the shots. With one split, they are the same."""
    order = (
        ["train", "dev", "validation", "test"]
        if has_test_labels
        else ["train", "test", "dev", "validation"]
    )
    if not (present := [splits[name] for name in order if splits.get(name)]):
        raise MoekitError("There are no questions in it. Check the files.")
    scored, examples = present[-1], present[0]
    if len(examples) < shots + (scored is examples):
        raise MoekitError(f"{len(examples)} rows are too few for {shots} shots. Lower --shots.")
    return scored, examples


def _series(file: Path) -> str:
    """MATH has a numbered file for each problem, in a folder for each subject."""
    return "" if file.stem.isdigit() else re.sub(r"\d", "", str(file))


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", name.lower())


def _as_on_the_hub(row: dict[str, Any]) -> dict[str, Any]:
    """ARC and its kin nest their choices in the question."""
    if not isinstance(question := row.get("question"), dict) or "stem" not in question:
        return row
    choices = {key: [choice[key] for choice in question["choices"]] for key in ("text", "label")}
    return row | {
        "question": question["stem"],
        "question_stem": question["stem"],
        "choices": choices,
    }


def _mmlu(file: Path) -> Rows:
    """A question, four choices and a letter in each row. Any other file gives no rows."""

    def is_question(cells: list[str]) -> bool:
        return len(cells) == 6 and cells[5].strip().upper() in [*"ABCD"]

    for separator in ",;\t" if file.suffix.lower() in (".csv", ".tsv") else "":
        with open_text(file) as text:
            rows = [cells for cells in csv.reader(text, delimiter=separator) if any(cells)]
        if questions := [*filter(is_question, rows)]:
            # A title or a header may come first.
            if strays := [r for r in rows[rows.index(questions[0]) :] if not is_question(r)]:
                raise MoekitError(
                    f"{file} has a row that begins {strays[0][0]!r:.40}, and is not a question, "
                    "four choices and a letter. Correct it."
                )
            return [
                {"question": text, "choices": choices, "answer": "ABCD".index(key.strip().upper())}
                for text, *choices, key in questions
            ]
    return []
