"""Errors for records whose columns cannot be used, with a suggested `--columns` mapping."""

import re
import shlex
from collections.abc import Sequence

from moekit.data.columns import FIELD_COLUMNS, ReadMode, RecordFields, is_metadata
from moekit.data.splits import extract_words
from moekit.errors import MoekitError

# The sets of fields that an error can suggest mapping. The first field of each is the input.
TEXT_FIELDS = ("text",)
PROMPT_COMPLETION_FIELDS = ("prompt", "completion")
PREFERENCE_FIELDS = ("prompt", "chosen", "rejected")

CONTENT_COLUMNS = {
    column
    for field in (*TEXT_FIELDS, *PROMPT_COMPLETION_FIELDS, *PREFERENCE_FIELDS)
    for column in FIELD_COLUMNS[field]
}

LIKELY_NAMES = {
    "completion": (
        "|".join(FIELD_COLUMNS["completion"]) + "|chosen",
        "answers|label|target|solution|summary|highlights|translation|reply|category|class",
    ),
    "chosen": ("chosen", "(?<!non )preferred|accepted|good|better|positive|winner"),
    "rejected": ("rejected", "(non |dis)preferred|bad|worse|negative|loser"),
}
"""Patterns for a word in the name of a column that holds each field, most reliable first."""

MAX_SUGGESTED_INPUTS = 8


def build_unused_columns_error(
    fields: RecordFields, suspects: list[str], mode: ReadMode
) -> MoekitError:
    """Build the error for a record in a known format whose `suspects` would go unused."""
    role = "part of the text" if mode == "document" else "the input or the answer"
    used_columns = {
        column
        for name in fields.used & CONTENT_COLUMNS
        for column in fields.source_columns.get(name, [name])
    }
    columns = [name for name in fields.column_names if name in used_columns or name in suspects]
    if mode == "document":
        remedy = f"Map the columns, as in {_format_option({'text': columns})}"
    elif any(isinstance(fields[name], list | dict) for name in fields.used - {"tools", "history"}):
        remedy = "Move that into the messages, map it with --columns"
    else:
        required = PREFERENCE_FIELDS if "rejected" in fields.used else PROMPT_COMPLETION_FIELDS
        remedy = f"Map the columns, as in {_suggest_mapping(columns, required)}"
    return MoekitError(
        f"Its columns are {_format_names(fields.column_names)}, of which {_format_names(suspects)} "
        f"would go unused, but could be {role}. {remedy}, or add --ignore-columns "
        f"{shlex.quote(','.join(suspects)):.400}."
    )


def build_unknown_format_error(fields: RecordFields, required: Sequence[str]) -> MoekitError:
    """Build the error for a record whose columns do not provide the `required` fields."""
    candidates = fields.column_names
    mode: ReadMode
    # Leave as much metadata out of the suggestion as still leaves a column for each field.
    for mode in ("answer", "bare text"):
        content = [
            name
            for name in candidates
            if not is_metadata(fields.original_names[name], fields.get(name), mode)
        ]
        if len(content) >= len(required):
            candidates = content
            break
    return MoekitError(
        f"Its columns are {_format_names(fields.column_names) or 'none'}, which match no format "
        f"that this command reads. Map them, as in {_suggest_mapping(candidates, required)}, and "
        "leave out any others with --ignore-columns."
    )


def _suggest_mapping(columns: list[str], required: Sequence[str]) -> str:
    """Suggest a `--columns`, with placeholders unless the names or their order show each role."""
    input_field, *answer_fields = required
    answers = {field: _guess_column(field, columns) for field in answer_fields}
    if answers == {"completion": None} and len(columns) == 2:
        answers["completion"] = columns[-1]
    inputs = [name for name in columns if name not in answers.values()]
    if None in answers.values() or not 0 < len(inputs) <= MAX_SUGGESTED_INPUTS:
        return _format_option({field: ["NAME"] for field in required})
    outputs = {field: [str(name)] for field, name in answers.items()}
    return _format_option({input_field: inputs} | outputs)


def _guess_column(field: str, columns: list[str]) -> str | None:
    """Return the column whose name best suggests this field, preferring fewer words."""
    for pattern in LIKELY_NAMES[field]:
        search = re.compile(rf"\b({pattern})\b").search
        if matches := [name for name in columns if search(" ".join(extract_words(name)))]:
            return min(matches, key=lambda name: len(extract_words(name)))
    return None


def _format_option(mapping: dict[str, list[str]]) -> str:
    pairs = (f"{field}={','.join(columns)}" for field, columns in mapping.items())
    return f"--columns {shlex.quote(','.join(pairs)):.400}"


def _format_names(names: Sequence[str]) -> str:
    return ", ".join(f"{name:.40}" for name in names[:40]) + (", …" if len(names) > 40 else "")
