"""Reading a dataset so that every column is used, named as unused, or refused."""

import os
import shlex
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Union

from moekit.errors import MoekitError
from moekit.text import layouts, refusals, splits
from moekit.text.columns import (
    FIELDS,
    ColumnMap,
    Columns,
    Fields,
    Names,
    Reading,
    adds_content,
    is_blank,
    is_metadata,
    split_column,
)
from moekit.text.data_files import Record
from moekit.text.layouts import Dialogue
from moekit.text.refusals import EXCHANGE, PAIR, TEXT
from moekit.text.sources import DataSource

Data = Union[str, os.PathLike[str], Iterable[Mapping[str, Any] | str], "DatasetReader"]
"""A file, a folder, a dataset's hub id, or the records themselves."""

IsRendered = Callable[[Dialogue, int, str], bool]
"""Says whether the chat template writes this key of the message at this index."""

NO_MAPPING = Columns()


class Document(NamedTuple):
    text: str
    opens: bool = True  # a text file comes in pieces
    closes: bool = True


def name_of(data: Data) -> str:
    return DatasetReader.of(data).source.name


@contextmanager
def naming(place: str) -> Iterator[None]:
    """Any fault in here is that of the record at this place."""
    try:
        yield
    except MoekitError as error:
        raise MoekitError(f"{place}: {error}") from None
    except RecursionError:
        raise MoekitError(f"{place} is nested too deeply. Flatten it.") from None


class DatasetReader:
    """Yields documents, conversations or preference pairs, each after its place in the data."""

    def __init__(
        self, data: Data, columns: Columns | None = None, for_training: bool = False
    ) -> None:
        self._columns = columns or NO_MAPPING
        self.source = DataSource(data, self._score, for_training)
        self.unseen = self._columns.mapped_names  # the mapped columns that no record has had
        self._unused: set[str] = set()
        self._rendered: dict[tuple[str, str, bool], bool] = {}

    @classmethod
    def of(
        cls,
        data: Data,
        columns: ColumnMap | None = None,
        ignore_columns: Names | None = None,
        for_training: bool = False,
    ) -> "DatasetReader":
        """Take the options as users give them. A reader stays as it is."""
        if isinstance(data, DatasetReader):
            return data
        return cls(data, Columns.of(columns, ignore_columns), for_training)

    def documents(self) -> Iterator[tuple[str, Document]]:
        """Read any record as running text."""
        for record, fields in self._fields():
            with naming(record.place):
                if not layouts.is_text(fields) and (dialogue := self._dialogue(fields, TEXT)):
                    self._account(fields, "answer", [dialogue])
                    self._account_messages(dialogue, lambda *_: False, "document")
                    text = layouts.running_text(dialogue)
                else:
                    text = layouts.text_of(fields)
                    self._account(fields, "document")
            yield record.place, Document(text, record.opens, record.closes)

    def examples(self, is_rendered: IsRendered) -> Iterator[tuple[str, Dialogue | Document]]:
        """Read each record as a conversation, or as text if it is none."""
        for record, fields in self._fields():
            example: Dialogue | Document
            with naming(record.place):
                if dialogue := self._dialogue(fields, EXCHANGE):
                    example = dialogue
                    has_answer = fields.used.isdisjoint(FIELDS["text"])
                    reading: Reading = "answer" if has_answer else "bare text"
                    self._account(fields, reading, [dialogue])
                    if not has_answer:
                        self.source.note(
                            "it has no column of answers, so its text is learned as the answer. "
                            "Map the columns with --columns if it is not"
                        )
                    self._account_messages(dialogue, is_rendered, "answer")
                else:
                    example = Document(layouts.text_of(fields), record.opens, record.closes)
                    self._account(fields, "bare text")
            yield record.place, example

    def preferences(self, is_rendered: IsRendered) -> Iterator[tuple[str, Sequence[Dialogue]]]:
        """Read each record as its chosen and its rejected conversation."""
        for record, fields in self._fields():
            with naming(record.place):
                if not (pair := layouts.preference_of(fields)):
                    raise refusals.unknown_layout(fields, PAIR)
                sides = [self._without_ignored(side) for side in pair]
                self._account(fields, "answer", sides)
                for side in sides:
                    self._account_messages(side, is_rendered, "answer")
            yield record.place, sides

    def _score(self, names: set[str]) -> int:
        return layouts.known_names(names) + len(names & self._columns.mapped_names)

    def _fields(self) -> Iterator[tuple[Record, Fields]]:
        has_columns = False
        held_out_rows: Counter[str] = Counter()
        for record in self.source.records():
            is_plain_text = record.columns.keys() == {"text"}  # which has nothing to map
            with naming(record.place):
                fields = (NO_MAPPING if is_plain_text else self._columns).fields_of(record.columns)
            self.unseen.difference_update(fields.written)
            has_columns = has_columns or not is_plain_text
            column, split = split_column(fields)
            if self.source.for_training and split in splits.HELD_OUT:
                held_out_rows[column] += 1
            else:
                yield record, fields
        for column, rows in held_out_rows.items():
            self.source.note(
                f"{rows:,} left out, whose {column} column says test or validation. "
                f"--ignore-columns {shlex.quote(column)} keeps them"
            )
        if has_columns and self.unseen:
            self.source.note(
                f"it has no column {', '.join(sorted(self.unseen))}, which --columns names"
            )

    def _dialogue(self, fields: Fields, wanted: Sequence[str]) -> Dialogue | None:
        """Return None for a record of text, and refuse a record that is neither."""
        if dialogue := layouts.dialogue_of(fields):
            return self._without_ignored(dialogue)
        if "role" in fields:
            raise MoekitError(
                "It is a single message. Put each conversation's in a messages field."
            )
        if fields.keys().isdisjoint(FIELDS["text"]):
            raise refusals.unknown_layout(fields, wanted)
        return None

    def _without_ignored(self, dialogue: Dialogue) -> Dialogue:
        if not (ignored := self._columns.ignored):
            return dialogue
        messages = [
            {
                key: value
                for key, value in message.items()
                if key in ("role", "content") or f"messages.{key}" not in ignored
            }
            for message in dialogue.messages
        ]
        return dialogue._replace(messages=messages)

    def _account(
        self, fields: Fields, reading: Reading, dialogues: Sequence[Dialogue] = ()
    ) -> None:
        """Refuse the unused columns that could matter, and name the others."""
        unused = fields.unused()
        # Tuning on one answer leaves a preference's other answers out by design.
        is_preference = isinstance(fields.get("chosen"), str | list | dict)
        spare = ("chosen", "rejected") if is_preference and reading == "answer" else ()
        metadata = {n for n in unused if is_metadata(fields.written[n], unused[n], reading)}
        others = [name for name in unused if name not in metadata and name not in spare]
        texts = layouts.texts_of(fields, dialogues) if others else []
        if suspects := [name for name in others if adds_content(unused[name], reading, texts)]:
            raise refusals.unused_content(fields, suspects, reading)
        self._name_unused(unused)

    def _account_messages(
        self, dialogue: Dialogue, is_rendered: IsRendered, reading: Reading
    ) -> None:
        """Any further key of a message is used only if the chat template writes it."""
        for index, message in enumerate(dialogue.messages):
            for key in sorted(message.keys() - layouts.MESSAGE_KEYS):
                kind, value = (message["role"], key, bool(dialogue.tools)), message[key]
                if kind not in self._rendered and not is_blank(value):
                    self._rendered[kind] = is_rendered(dialogue, index, key)
                if self._rendered.get(kind, True):
                    continue
                name = f"messages.{key}"
                is_content = adds_content(value, reading, [message["content"]])
                if is_content and not is_metadata(key, value, reading):
                    raise MoekitError(
                        f"A message has the field {key}, which would go unused, but could be the "
                        "input or the answer. Move it into the message's content, or add "
                        f"--ignore-columns {shlex.quote(name)}."
                    )
                self._name_unused([name])

    def _name_unused(self, names: Iterable[str]) -> None:
        if new := [name for name in names if name not in self._unused]:
            self._unused.update(new)
            self.source.note(f"unused columns: {', '.join(new)}")


def require_mapped_columns(readers: Sequence[DatasetReader]) -> None:
    """Refuse a mapped column that none of these sources turned out to have."""
    if missing := set.intersection(*(reader.unseen for reader in readers)):
        raise MoekitError(f"--columns names {min(missing)}, which no record has. Check the name.")
