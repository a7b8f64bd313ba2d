"""Reading a dataset so that every column is used, named as unused, or refused."""

import os
import shlex
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Union

from moekit.data import column_errors, dataset_formats, splits
from moekit.data.column_errors import PREFERENCE_FIELDS, PROMPT_COMPLETION_FIELDS, TEXT_FIELDS
from moekit.data.columns import (
    FIELD_COLUMNS,
    ColumnMap,
    ColumnNames,
    ColumnOptions,
    ReadMode,
    RecordFields,
    adds_content,
    find_split_column,
    is_blank,
    is_metadata,
)
from moekit.data.dataset_formats import Conversation
from moekit.data.file_formats import Record
from moekit.data.sources import DataSource
from moekit.errors import MoekitError

DatasetLike = Union[str, os.PathLike[str], Iterable[Mapping[str, Any] | str], "DatasetReader"]
"""A file, a folder, a dataset's hub id, or the records themselves."""

IsRendered = Callable[[Conversation, int, str], bool]
"""Says whether the chat template writes this key of the message at this index."""

NO_MAPPING = ColumnOptions()


class Document(NamedTuple):
    text: str
    is_first: bool = True  # a text file comes in pieces
    is_last: bool = True


def get_dataset_name(data: DatasetLike) -> str:
    return DatasetReader.from_data(data).source.name


@contextmanager
def locate_errors(place: str) -> Iterator[None]:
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
        self, data: DatasetLike, columns: ColumnOptions | None = None, for_training: bool = False
    ) -> None:
        self._columns = columns or NO_MAPPING
        self.source = DataSource(data, self._score, for_training)
        self.unseen = self._columns.mapped_names  # the mapped columns that no record has had
        self._unused: set[str] = set()
        self._rendered: dict[tuple[str, str, bool], bool] = {}

    @classmethod
    def from_data(
        cls,
        data: DatasetLike,
        columns: ColumnMap | None = None,
        ignore_columns: ColumnNames | None = None,
        for_training: bool = False,
    ) -> "DatasetReader":
        """Take the options as users give them. A reader stays as it is."""
        if isinstance(data, DatasetReader):
            return data
        return cls(data, ColumnOptions.from_options(columns, ignore_columns), for_training)

    def iter_documents(self) -> Iterator[tuple[str, Document]]:
        """Read any record as running text."""
        for record, fields in self._fields():
            with locate_errors(record.location):
                if not dataset_formats.is_text_record(fields) and (
                    dialogue := self._dialogue(fields, TEXT_FIELDS)
                ):
                    self._account(fields, "answer", [dialogue])
                    self._account_messages(dialogue, lambda *_: False, "document")
                    text = dataset_formats.conversation_to_text(dialogue)
                else:
                    text = dataset_formats.extract_text(fields)
                    self._account(fields, "document")
            yield record.location, Document(text, record.is_first, record.is_last)

    def iter_examples(
        self, is_rendered: IsRendered
    ) -> Iterator[tuple[str, Conversation | Document]]:
        """Read each record as a conversation, or as text if it is none."""
        for record, fields in self._fields():
            example: Conversation | Document
            with locate_errors(record.location):
                if dialogue := self._dialogue(fields, PROMPT_COMPLETION_FIELDS):
                    example = dialogue
                    has_answer = fields.used.isdisjoint(FIELD_COLUMNS["text"])
                    reading: ReadMode = "answer" if has_answer else "bare text"
                    self._account(fields, reading, [dialogue])
                    if not has_answer:
                        self.source.note(
                            "it has no column of answers, so its text is learned as the answer. "
                            "Map the columns with --columns if it is not"
                        )
                    self._account_messages(dialogue, is_rendered, "answer")
                else:
                    example = Document(
                        dataset_formats.extract_text(fields), record.is_first, record.is_last
                    )
                    self._account(fields, "bare text")
            yield record.location, example

    def iter_preference_pairs(
        self, is_rendered: IsRendered
    ) -> Iterator[tuple[str, Sequence[Conversation]]]:
        """Read each record as its chosen and its rejected conversation."""
        for record, fields in self._fields():
            with locate_errors(record.location):
                if not (pair := dataset_formats.parse_preference_pair(fields)):
                    raise column_errors.build_unknown_format_error(fields, PREFERENCE_FIELDS)
                sides = [self._without_ignored(side) for side in pair]
                self._account(fields, "answer", sides)
                for side in sides:
                    self._account_messages(side, is_rendered, "answer")
            yield record.location, sides

    def _score(self, names: set[str]) -> int:
        return dataset_formats.count_known_columns(names) + len(names & self._columns.mapped_names)

    def _fields(self) -> Iterator[tuple[Record, RecordFields]]:
        has_columns = False
        held_out_rows: Counter[str] = Counter()
        for record in self.source.iter_records():
            is_plain_text = record.columns.keys() == {"text"}  # which has nothing to map
            with locate_errors(record.location):
                fields = (NO_MAPPING if is_plain_text else self._columns).map_record(record.columns)
            self.unseen.difference_update(fields.original_names)
            has_columns = has_columns or not is_plain_text
            column, split = find_split_column(fields)
            if self.source.for_training and split in splits.HELD_OUT_SPLITS:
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

    def _dialogue(self, fields: RecordFields, wanted: Sequence[str]) -> Conversation | None:
        """Return None for a record of text, and refuse a record that is neither."""
        if dialogue := dataset_formats.parse_conversation(fields):
            return self._without_ignored(dialogue)
        if "role" in fields:
            raise MoekitError(
                "It is a single message. Put each conversation's in a messages field."
            )
        if fields.keys().isdisjoint(FIELD_COLUMNS["text"]):
            raise column_errors.build_unknown_format_error(fields, wanted)
        return None

    def _without_ignored(self, dialogue: Conversation) -> Conversation:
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
        self, fields: RecordFields, reading: ReadMode, dialogues: Sequence[Conversation] = ()
    ) -> None:
        """Refuse the unused columns that could matter, and name the others."""
        unused = fields.unused()
        # Tuning on one answer leaves a preference's other answers out by design.
        is_preference = isinstance(fields.get("chosen"), str | list | dict)
        spare = ("chosen", "rejected") if is_preference and reading == "answer" else ()
        metadata = {n for n in unused if is_metadata(fields.original_names[n], unused[n], reading)}
        others = [name for name in unused if name not in metadata and name not in spare]
        texts = dataset_formats.collect_used_texts(fields, dialogues) if others else []
        if suspects := [name for name in others if adds_content(unused[name], reading, texts)]:
            raise column_errors.build_unused_columns_error(fields, suspects, reading)
        self._name_unused(unused)

    def _account_messages(
        self, dialogue: Conversation, is_rendered: IsRendered, reading: ReadMode
    ) -> None:
        """Any further key of a message is used only if the chat template writes it."""
        for index, message in enumerate(dialogue.messages):
            for key in sorted(message.keys() - dataset_formats.MESSAGE_KEYS):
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
