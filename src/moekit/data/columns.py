"""A record's columns: how the user maps them to fields, and which may go unused."""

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
"""Fields and their columns, as `{"prompt": ["title", "body"]}` or `"prompt=title,body"`."""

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
"""The fields of a record, each with the columns that give it unless others are mapped."""

BOOKKEEPING = re.compile(
    r"(.* )?(ids?|uid|uuid|guid|idx|index|hash|sha|url|uri|link|path|file|filename|licen[cs]e"
    r"|date|time|timestamp|created|updated|version|split|subset|dataset|dump|source|origin"
    r"|count|len|length|meta|metadata)"
    r"|.* (at|tokens)|(num|n|id|index level)( .*)?"
)
"""Names, as words, that say which record this is or where it came from."""

DESCRIPTIVE = re.compile(
    r"(.* )?((sub)?categor(y|ies)|topic|subject|domain|task|type|kind|tags?|lang|language|level"
    r"|difficulty|quality|scores?|ratings?|rank|(up)?votes|author|annotator|model|generator)"
    r"|((model|dataset|task|file|repo|author|user|source|subset|config) )?name"
    r"|score .*|(label|class|answer|target|category|topic) (ids?|idx|index)"
)
"""Names that describe a record. Where it has no answer, one of these may be its label."""

OFTEN_THE_INPUT = re.compile("source|topic|subject|task|unnamed")
"""Names that are metadata if they hold a word or two, and the input if they hold a sentence."""

ASKED_FOR = re.compile(r"(target|tgt|output|to) lang(uage)?")
"""Names that end like metadata, but say what the answer should be."""

SPLIT_COLUMN = re.compile(r"(.* )?(split|set|subset|dataset|partition|fold|phase|usage)")

METADATA_WORDS = 20
"""A longer text is content, whatever its column is called."""

WORD = re.compile(r"[\u0e00-\u0eff\u3040-\u9fff]{1,3}|[^\s\u0e00-\u0eff\u3040-\u9fff]+")
"""Thai, Japanese and Chinese have no spaces, so a few of their characters count as a word."""

TEMPLATE_WORDS = 40, 8
"""The most words that a prompt template has before its first field, and after any field."""

ReadMode = Literal["answer", "bare text", "document"]
"""A record is learned as an answer, learned as `sft`'s text for want of one, or read whole."""


class RecordFields(dict[str, Any]):
    """A record's values by lower-case name, which remembers those that have been used."""

    def __init__(self, values: Mapping[str, Any], written: Mapping[str, str] | None = None) -> None:
        super().__init__(values)
        self.original_names = written or {
            name: name for name in values
        }  # each column, in its own case
        self.used: set[str] = set()
        self.source_columns: dict[str, list[str]] = {}  # of the fields that were mapped
        self.displaced: dict[str, Any] = {}  # columns whose field was mapped to others

    def use(self, name: str) -> Any:
        self.used.add(name)
        return self[name]

    def unused(self) -> dict[str, Any]:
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
        own = {column for name in self for column in self.source_columns.get(name, [name])}
        return [
            column for column in self.original_names if column in own or column in self.displaced
        ]


@dataclass(frozen=True)
class ColumnOptions:
    """The options `--columns` and `--ignore-columns`, with all names in lower case."""

    mapped: Mapping[str, list[str]] = field(default_factory=dict)
    ignored: frozenset[str] = frozenset()

    @classmethod
    def from_options(
        cls, columns: ColumnMap | None, ignore_columns: ColumnNames | None
    ) -> "ColumnOptions":
        mapped: dict[str, list[str]] = {}
        for name, column in _pairs(columns or ()):
            if name not in FIELD_COLUMNS or not column:
                raise MoekitError(
                    f"--columns has {f'{name}={column}'.lstrip('=')!r}. "
                    f"Give FIELD=COLUMN, where FIELD is one of {', '.join(FIELD_COLUMNS)}."
                )
            mapped.setdefault(name, []).append(column)
        result = cls(mapped, frozenset(_listed(ignore_columns or ())))
        if both := result.ignored & result.mapped_names:
            raise MoekitError(f"The column {min(both)} is both mapped and ignored. Choose one.")
        return result

    @property
    def mapped_names(self) -> set[str]:
        return {column for columns in self.mapped.values() for column in columns}

    def map_record(self, record: Mapping[Any, Any]) -> RecordFields:
        """A mapping applies to the records that have its columns, so sources may be mixed."""
        values: dict[str, Any] = {}
        written: dict[str, str] = {}
        for column, value in record.items():
            if (name := normalize_column_name(column)) in values:
                raise MoekitError(f"It has two columns named {name}. Rename one.")
            values[name], written[name] = "" if is_missing(value) else value, str(column)
        if not self.mapped and not self.ignored:
            return RecordFields(values, written)
        found = {name: [c for c in own if c in values] for name, own in self.mapped.items()}
        found = {name: own for name, own in found.items() if own}
        taken = self.ignored.union(*found.values())
        fields = RecordFields(
            {name: value for name, value in values.items() if name not in taken}, written
        )
        for name in found:
            fields.displaced |= {c: fields.pop(c) for c in _rivals(name) if c in fields}
        for name, own in found.items():
            fields[name], fields.source_columns[name] = _joined(name, [values[c] for c in own]), own
        return fields


@lru_cache(1024, typed=True)
def normalize_column_name(name: object) -> str:
    """Commas separate names in the options. pandas calls a nameless column `Unnamed: 0`."""
    return re.sub(r",\s*", " ", str(name)).strip().lower() or "unnamed: 0"


def is_missing(value: Any) -> bool:
    """pandas has NaN, `NA` or `NaT` for an empty cell."""
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or type(value).__name__ in ("NAType", "NaTType")


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return isinstance(value, list | dict) and not value


def adds_content(value: Any, reading: ReadMode, texts: Sequence[str]) -> bool:
    """Whether an unused value holds something that the used `texts` do not."""
    if reading == "document":  # a label or a number cannot be the text
        return any(_is_longer(each, 2) and each.strip() not in texts[0] for each in _strings(value))
    return not is_blank(value) and not _repeats(value, texts)


def find_split_column(fields: RecordFields) -> tuple[str, Split | None]:
    """Use a column such as `split` or `partition`, and return its name and the record's split."""
    for name, value in fields.items():
        if isinstance(value, str) and _could_be_split(fields.original_names.get(name, "")):
            given = SplitName.from_string(value[:40])
            # The other columns may hold a dataset's name, such as alpaca_eval.
            if given.is_split_only or (given.splits and name.endswith("split")):
                return name, infer_split(fields.use(name)[:40])
    return "", None


def is_bookkeeping(name: str) -> bool:
    is_pandas_index = normalize_column_name(name).partition(".")[0] == "unnamed: 0"
    return is_pandas_index or BOOKKEEPING.fullmatch(_spaced(name)) is not None


def is_metadata(name: str, value: Any, reading: ReadMode) -> bool:
    """Whether a column's name and value show that it is neither the input nor the answer."""
    words = _spaced(name)
    if reading == "document" and words == "title":
        return True
    if not (isinstance(value, str) and words.startswith("meta")):  # which may be an object as JSON
        most = 2 if OFTEN_THE_INPUT.fullmatch(words) else METADATA_WORDS
        if any(_is_longer(text, most) for text in _strings(value)):
            return False
    return _is_metadata_name(name, reading)


@lru_cache(1024)
def _is_metadata_name(name: str, reading: ReadMode) -> bool:
    if DESCRIPTIVE.fullmatch(_spaced(name)):
        return reading != "bare text" and not ASKED_FOR.fullmatch(_spaced(name))
    return is_bookkeeping(name)


@lru_cache(1024)
def _could_be_split(name: str) -> bool:
    return SPLIT_COLUMN.fullmatch(_spaced(name)) is not None


@lru_cache(1024)
def _spaced(name: str) -> str:
    return " ".join(extract_words(name))


def _repeats(value: Any, texts: Sequence[str]) -> bool:
    """Whether a value is one of the texts again, or all of them in a template, as in Alpaca."""
    if not isinstance(value, str | int | float):
        return False
    parts = [text.strip() for text in texts if text.strip()]
    text = str(value).strip()
    return text in parts or (len(parts) > 1 and _is_templated(text, parts))


def _is_templated(text: str, parts: list[str]) -> bool:
    """Whether a text is these parts with no more than headings or tags around them."""
    for part in sorted(parts, key=len, reverse=True):
        before, found, after = text.rpartition(part)
        if not found:
            return False
        text = f"{before}\0{after}"
    preamble, *gaps = text.split("\0")
    is_short = not _is_longer(preamble, TEMPLATE_WORDS[0]) and not any(
        _is_longer(gap, TEMPLATE_WORDS[1]) for gap in gaps
    )
    return is_short and all(is_blank(gap) or {*gap} & {*"#:<>[]"} for gap in (preamble, *gaps))


def _is_longer(text: str, words: int) -> bool:
    return next(islice(WORD.finditer(text), words, None), None) is not None


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


def _rivals(name: str) -> tuple[str, ...]:
    """Return the columns that would be read instead of this field, or along with it."""
    return FIELD_COLUMNS[name] + (FIELD_COLUMNS["messages"] if name == "prompt" else ())


def _joined(name: str, values: list[Any]) -> Any:
    """Several columns become paragraphs of one text. One column of messages or tools stays so."""
    first = values[0][0] if isinstance(values[0], list) and values[0] else values[0]
    is_message = isinstance(first, Mapping) and not first.keys().isdisjoint({"role", "from"})
    if len(values) == 1 and (is_message or name in ("messages", "history", "tools")):
        return values[0]
    return "\n\n".join(_as_text(value) for value in values if not is_blank(value))


def _as_text(value: Any) -> str:
    """A list, such as a question's choices, has an item on each line. An object is JSON."""
    if isinstance(value, list) and not any(isinstance(item, list | dict) for item in value):
        return "\n".join(map(_as_text, value))
    if isinstance(value, list | dict | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def _pairs(columns: ColumnMap) -> Iterator[tuple[str, str]]:
    if isinstance(columns, Mapping):
        for name, own in columns.items():
            yield from ((normalize_column_name(name), c) for c in _listed(own, separator=None))
        return
    name = ""
    for item in _listed(columns):
        if "=" in item:
            name, item = map(str.strip, item.split("=", 1))
        yield name, item


def _listed(names: ColumnNames, separator: str | None = ",") -> list[str]:
    items = [names] if isinstance(names, str) or not isinstance(names, Iterable) else [*names]
    if not all(isinstance(item, str) for item in items):
        raise MoekitError(f"Columns are given as {names!r:.40}. Give their names.")
    if separator:
        items = [part for item in items for part in item.split(separator) if part.strip()]
    return [normalize_column_name(item) for item in items]
