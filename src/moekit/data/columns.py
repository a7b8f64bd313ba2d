"""Maps a dataset's columns to fields, and decides which columns may safely go unused.

A column is a key of a record as it is stored. A field is a role that moekit reads, such as `prompt`
or `completion`. An unused column is harmless if it is metadata, or if it repeats a used one.
"""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from typing import Any, Literal

from moekit.data.splits import Split, SplitName, extract_words, infer_split
from moekit.errors import MoekitError

ColumnNames = str | Sequence[str]
ColumnMap = Mapping[str, ColumnNames] | ColumnNames
"""Maps fields to columns, as `{"prompt": ["title", "body"]}` or `"prompt=title,body"`."""

FIELD_COLUMNS = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("instruction", "prompt", "question", "query", "input", "context"),
    "completion": ("output", "response", "completion", "answer"),
    "text": ("text", "content"),
    "chosen": ("chosen",),
    "rejected": ("rejected",),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "tools": ("tools", "functions"),
}
"""The columns that provide each field, unless `--columns` maps others to it."""

BOOKKEEPING_NAME = re.compile(
    r"(.* )?(ids?|uid|uuid|guid|idx|index|hash|sha|url|uri|link|path|file|filename|licen[cs]e"
    r"|date|time|timestamp|created|updated|version|split|subset|dataset|dump|source|origin"
    r"|count|len|length|meta|metadata)"
    r"|.* (at|tokens)|(num|n|id|index level)( .*)?"
)
"""Matches column names, split into words, that identify a record or say where it came from."""

DESCRIPTIVE_NAME = re.compile(
    r"(.* )?((sub)?categor(y|ies)|topic|subject|domain|task|type|kind|tags?|lang|language|level"
    r"|difficulty|quality|scores?|ratings?|rank|(up)?votes|author|annotator|model|generator)"
    r"|((model|dataset|task|file|repo|author|user|source|subset|config) )?name"
    r"|score .*|(label|class|answer|target|category|topic) (ids?|idx|index)"
)
"""Matches names that describe a record. In a record with no answer, one may be the label."""

AMBIGUOUS_NAME = re.compile("source|topic|subject|task|unnamed")
"""Matches columns that are metadata if they hold a word or two, but the input if they hold more."""

INSTRUCTION_NAME = re.compile(r"(target|tgt|output|to) lang(uage)?")
"""Matches names that end like metadata, but are part of the instruction."""

SPLIT_COLUMN_NAME = re.compile(r"(.* )?(split|set|subset|dataset|partition|fold|phase|usage)")

MAX_METADATA_WORDS = 20
"""A longer text is content, whatever its column is called."""

WORD = re.compile(r"[\u0e00-\u0eff\u3040-\u9fff]{1,3}|[^\s\u0e00-\u0eff\u3040-\u9fff]+")
"""Thai, Japanese and Chinese have no spaces, so a few of their characters count as a word."""

MAX_PREAMBLE_WORDS = 40
"""A prompt template has at most this many words before its first field."""

MAX_SEPARATOR_WORDS = 8
"""A prompt template has at most this many words after any field."""

ReadMode = Literal["answer", "bare text", "document"]
"""How a record is used, which decides what its unused columns could be.

- `answer`: it has a prompt and an answer.
- `bare text`: it has no column of answers, so fine-tuning learns its text.
- `document`: it is read whole as running text.
"""


class RecordFields(dict[str, Any]):
    """A record's values by lower-case name, with a note of which have been used.

    Attributes:
        original_names: Each column's name as the dataset spells it.
        used: The names that have been read with `use`.
        source_columns: For each field that `--columns` maps, the columns that were joined into it.
        displaced: The values of columns that would have provided a field had it not been mapped.
    """

    def __init__(
        self, values: Mapping[str, Any], original_names: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(values)
        self.original_names = original_names or {name: name for name in values}
        self.used: set[str] = set()
        self.source_columns: dict[str, list[str]] = {}
        self.displaced: dict[str, Any] = {}

    def use(self, name: str) -> Any:
        """Return a value, and mark it as used."""
        self.used.add(name)
        return self[name]

    def unused(self) -> dict[str, Any]:
        """Return the values that have not been used, by column."""
        unused = {
            column: value
            for name, value in self.items()
            if name not in self.used
            for column in self.source_columns.get(name, [name])
        }
        return unused | self.displaced

    @property
    def column_names(self) -> list[str]:
        """The columns that are not ignored, in the record's order."""
        kept = {column for name in self for column in self.source_columns.get(name, [name])}
        kept.update(self.displaced)
        return [column for column in self.original_names if column in kept]


@dataclass(frozen=True)
class ColumnOptions:
    """The options `--columns` and `--ignore-columns`, with all names in lower case."""

    mapped: Mapping[str, list[str]] = field(default_factory=dict)
    ignored: frozenset[str] = frozenset()

    @classmethod
    def from_options(
        cls, columns: ColumnMap | None, ignore_columns: ColumnNames | None
    ) -> "ColumnOptions":
        """Parse and validate the options, in any form that a flag, recipe or keyword gives."""
        mapped: dict[str, list[str]] = {}
        for name, column in _parse_mapping(columns or ()):
            if name not in FIELD_COLUMNS or not column:
                raise MoekitError(
                    f"--columns has {f'{name}={column}'.lstrip('=')!r}. "
                    f"Give FIELD=COLUMN, where FIELD is one of {', '.join(FIELD_COLUMNS)}."
                )
            mapped.setdefault(name, []).append(column)
        result = cls(mapped, frozenset(_parse_names(ignore_columns or ())))
        if both := result.ignored & result.mapped_names:
            raise MoekitError(f"The column {min(both)} is both mapped and ignored. Choose one.")
        return result

    @property
    def mapped_names(self) -> set[str]:
        return {column for columns in self.mapped.values() for column in columns}

    def map_record(self, record: Mapping[Any, Any]) -> RecordFields:
        """Normalise a record's column names, and apply the options to it.

        A mapping applies only to records that have its columns, so datasets can be mixed.
        """
        values: dict[str, Any] = {}
        original_names: dict[str, str] = {}
        for column, value in record.items():
            if (name := normalize_column_name(column)) in values:
                raise MoekitError(f"It has two columns named {name}. Rename one.")
            values[name] = "" if is_missing(value) else value
            original_names[name] = str(column)
        if not self.mapped and not self.ignored:
            return RecordFields(values, original_names)

        sources = {
            name: present
            for name, columns in self.mapped.items()
            if (present := [column for column in columns if column in values])
        }
        removed = self.ignored.union(*sources.values())
        remaining = {name: value for name, value in values.items() if name not in removed}
        fields = RecordFields(remaining, original_names)
        for name in sources:
            for column in _get_competing_columns(name):
                if column in fields:
                    fields.displaced[column] = fields.pop(column)
        for name, columns in sources.items():
            fields[name] = _join_columns(name, [values[column] for column in columns])
            fields.source_columns[name] = columns
        return fields


@lru_cache(1024, typed=True)
def normalize_column_name(name: object) -> str:
    """Lower-case a name, and replace its commas, which separate names in the options.

    A column with no name is called `unnamed: 0`, as in pandas.
    """
    return re.sub(r",\s*", " ", str(name)).strip().lower() or "unnamed: 0"


def is_missing(value: Any) -> bool:
    """Return whether a cell is empty: None, or pandas' NaN, `NA` or `NaT`."""
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or type(value).__name__ in ("NAType", "NaTType")


def is_blank(value: Any) -> bool:
    """Return whether a value is only white space, or an empty list or object."""
    if isinstance(value, str):
        return not value or value.isspace()
    return isinstance(value, list | dict) and not value


def adds_content(value: Any, mode: ReadMode, texts: Sequence[str]) -> bool:
    """Return whether an unused value holds something that the used `texts` do not."""
    if mode == "document":  # a label or a number cannot be the text
        return any(
            _exceeds_words(text, 2) and text.strip() not in texts[0]
            for text in _iter_strings(value)
        )
    return not is_blank(value) and not _is_duplicate(value, texts)


def find_split_column(fields: RecordFields) -> tuple[str, Split | None]:
    """Find a column such as `split`, mark it as used, and return it with the record's split."""
    for name, value in fields.items():
        if isinstance(value, str) and _could_be_split(fields.original_names.get(name, "")):
            split_name = SplitName.from_string(value[:40])
            # Unless it is named `split`, the column may hold a dataset's name, like alpaca_eval.
            if split_name.is_split_only or (split_name.splits and name.endswith("split")):
                return name, infer_split(fields.use(name)[:40])
    return "", None


def _is_bookkeeping(name: str) -> bool:
    is_pandas_index = normalize_column_name(name).partition(".")[0] == "unnamed: 0"
    return is_pandas_index or BOOKKEEPING_NAME.fullmatch(_as_words(name)) is not None


def is_metadata(name: str, value: Any, mode: ReadMode) -> bool:
    """Return whether a column's name and value show it to be neither the input nor the answer."""
    words = _as_words(name)
    if mode == "document" and words == "title":
        return True
    may_be_json_metadata = isinstance(value, str) and words.startswith("meta")
    if not may_be_json_metadata:
        max_words = 2 if AMBIGUOUS_NAME.fullmatch(words) else MAX_METADATA_WORDS
        if any(_exceeds_words(text, max_words) for text in _iter_strings(value)):
            return False
    return _is_metadata_name(name, mode)


@lru_cache(1024)
def _is_metadata_name(name: str, mode: ReadMode) -> bool:
    if DESCRIPTIVE_NAME.fullmatch(_as_words(name)):
        return mode != "bare text" and not INSTRUCTION_NAME.fullmatch(_as_words(name))
    return _is_bookkeeping(name)


@lru_cache(1024)
def _could_be_split(name: str) -> bool:
    return SPLIT_COLUMN_NAME.fullmatch(_as_words(name)) is not None


@lru_cache(1024)
def _as_words(name: str) -> str:
    return " ".join(extract_words(name))


def _is_duplicate(value: Any, texts: Sequence[str]) -> bool:
    """Return whether a value copies one of the texts, or all in a template, as in Alpaca."""
    if not isinstance(value, str | int | float):
        return False
    parts = [text.strip() for text in texts if text.strip()]
    text = str(value).strip()
    return text in parts or (len(parts) > 1 and _is_templated(text, parts))


def _is_templated(text: str, parts: list[str]) -> bool:
    """Return whether a text is these parts with only headings or tags around them."""
    for part in sorted(parts, key=len, reverse=True):
        before, found, after = text.rpartition(part)
        if not found:
            return False
        text = f"{before}\0{after}"
    preamble, *gaps = text.split("\0")
    if _exceeds_words(preamble, MAX_PREAMBLE_WORDS):
        return False
    if any(_exceeds_words(gap, MAX_SEPARATOR_WORDS) for gap in gaps):
        return False
    return all(is_blank(gap) or set(gap) & set("#:<>[]") for gap in (preamble, *gaps))


def _exceeds_words(text: str, num_words: int) -> bool:
    return next(islice(WORD.finditer(text), num_words, None), None) is not None


def _iter_strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_strings(item)


def _get_competing_columns(name: str) -> tuple[str, ...]:
    """Return the columns that would be read instead of this field, or along with it."""
    return FIELD_COLUMNS[name] + (FIELD_COLUMNS["messages"] if name == "prompt" else ())


def _join_columns(name: str, values: list[Any]) -> Any:
    """Join columns as paragraphs of one text. A single column of messages or tools is kept."""
    first = values[0][0] if isinstance(values[0], list) and values[0] else values[0]
    is_message = isinstance(first, Mapping) and not first.keys().isdisjoint({"role", "from"})
    if len(values) == 1 and (is_message or name in ("messages", "history", "tools")):
        return values[0]
    return "\n\n".join(_as_text(value) for value in values if not is_blank(value))


def _as_text(value: Any) -> str:
    """Write a flat list, such as a question's choices, as lines, and other structures as JSON."""
    if isinstance(value, list) and not any(isinstance(item, list | dict) for item in value):
        return "\n".join(map(_as_text, value))
    if isinstance(value, list | dict | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def _parse_mapping(columns: ColumnMap) -> Iterator[tuple[str, str]]:
    """Yield (field, column) pairs. In `prompt=a,b`, `b` belongs to the last field named."""
    if isinstance(columns, Mapping):
        for name, sources in columns.items():
            for column in _parse_names(sources, separator=None):
                yield normalize_column_name(name), column
        return
    name = ""
    for item in _parse_names(columns):
        if "=" in item:
            name, item = map(str.strip, item.split("=", 1))
        yield name, item


def _parse_names(names: ColumnNames, separator: str | None = ",") -> list[str]:
    items = [names] if isinstance(names, str) or not isinstance(names, Iterable) else [*names]
    if not all(isinstance(item, str) for item in items):
        raise MoekitError(f"Columns are given as {names!r:.40}. Give their names.")
    if separator:
        items = [part for item in items for part in item.split(separator) if part.strip()]
    return [normalize_column_name(item) for item in items]
