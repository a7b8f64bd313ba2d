"""The messages that refuse a record's columns, with a `--columns` that could map them."""

import re
import shlex
from collections.abc import Sequence

from moekit.data.columns import FIELD_COLUMNS, ReadMode, RecordFields, is_metadata
from moekit.data.splits import extract_words
from moekit.errors import MoekitError

TEXT_FIELDS, PROMPT_COMPLETION_FIELDS, PREFERENCE_FIELDS = (
    ("text",),
    ("prompt", "completion"),
    ("prompt", "chosen", "rejected"),
)
"""The fields that a refusal suggests mapping."""

LIKELY_NAMES = {
    "completion": (
        "|".join(FIELD_COLUMNS["completion"]) + "|chosen",
        "answers|label|target|solution|summary|highlights|translation|reply|category|class",
    ),
    "chosen": ("chosen", "(?<!non )preferred|accepted|good|better|positive|winner"),
    "rejected": ("rejected", "(non |dis)preferred|bad|worse|negative|loser"),
}
"""Words in the name of a column that holds this field, the surest first."""

MOST_SUGGESTED = 8


def build_unused_columns_error(
    fields: RecordFields, suspects: list[str], reading: ReadMode
) -> MoekitError:
    """Refuse columns that would go unused beside those of a known layout."""
    role = "part of the text" if reading == "document" else "the input or the answer"
    read = {
        column
        for name in fields.used
        if any(
            name in FIELD_COLUMNS[field]
            for field in (*TEXT_FIELDS, *PROMPT_COMPLETION_FIELDS, *PREFERENCE_FIELDS)
        )
        for column in fields.source_columns.get(name, [name])
    }
    columns = [name for name in fields.column_names if name in read or name in suspects]
    if reading == "document":
        remedy = f"Map the columns, as in {_option({'text': columns})}"
    elif any(isinstance(fields[name], list | dict) for name in fields.used - {"tools", "history"}):
        remedy = "Move that into the messages, map it with --columns"
    else:
        wanted = PREFERENCE_FIELDS if "rejected" in fields.used else PROMPT_COMPLETION_FIELDS
        remedy = f"Map the columns, as in {_example(columns, wanted)}"
    return MoekitError(
        f"Its columns are {_listed(fields.column_names)}, of which {_listed(suspects)} would go "
        f"unused, but could be {role}. {remedy}, or add --ignore-columns "
        f"{shlex.quote(','.join(suspects)):.400}."
    )


def build_unknown_format_error(fields: RecordFields, wanted: Sequence[str]) -> MoekitError:
    """Refuse a record whose columns give none of the `wanted` fields."""
    names = fields.column_names
    reading: ReadMode
    for reading in ("answer", "bare text"):  # leave out as much metadata as can be spared
        content = [
            n for n in names if not is_metadata(fields.original_names[n], fields.get(n), reading)
        ]
        if len(content) >= len(wanted):
            names = content
            break
    return MoekitError(
        f"Its columns are {_listed(fields.column_names) or 'none'}, which is no known layout for "
        f"this command. Map them, as in {_example(names, wanted)}, and leave out any others with "
        "--ignore-columns."
    )


def _example(columns: list[str], wanted: Sequence[str]) -> str:
    """Use the record's own names only where they, or their order, show which is which."""
    answers = {field: _likeliest(field, columns) for field in wanted[1:]}
    if answers == {"completion": None} and len(columns) == 2:
        answers["completion"] = columns[-1]
    inputs = [name for name in columns if name not in answers.values()]
    if None in answers.values() or not 0 < len(inputs) <= MOST_SUGGESTED:
        return _option({field: ["NAME"] for field in wanted})
    return _option({wanted[0]: inputs} | {field: [str(name)] for field, name in answers.items()})


def _likeliest(field: str, columns: list[str]) -> str | None:
    for words in LIKELY_NAMES[field]:
        named = [
            name for name in columns if re.search(rf"\b({words})\b", " ".join(extract_words(name)))
        ]
        if named:
            return min(named, key=lambda name: len(extract_words(name)))
    return None


def _option(mapping: dict[str, list[str]]) -> str:
    pairs = (f"{field}={','.join(columns)}" for field, columns in mapping.items())
    return f"--columns {shlex.quote(','.join(pairs)):.400}"


def _listed(names: Sequence[str]) -> str:
    return ", ".join(f"{name:.40}" for name in names[:40]) + (", …" if len(names) > 40 else "")
