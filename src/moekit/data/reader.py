"""The dataset reader, which turns records into documents, conversations or preference pairs.

No column is dropped silently. Each is used, is reported as unused, or causes an error if it could
be part of the input or the answer.
"""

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
"""Returns whether the chat template renders a key of the message at an index."""

NO_MAPPING = ColumnOptions()


class Document(NamedTuple):
    """A text, or one chunk of it, since a long text file is read in chunks."""

    text: str
    is_first: bool = True
    is_last: bool = True


def get_dataset_name(data: DatasetLike) -> str:
    return DatasetReader.from_data(data).source.name


@contextmanager
def locate_errors(location: str) -> Iterator[None]:
    """Prefix any error in this block with the location of the record that caused it."""
    try:
        yield
    except MoekitError as error:
        raise MoekitError(f"{location}: {error}") from None
    except RecursionError:
        raise MoekitError(f"{location} is nested too deeply. Flatten it.") from None


class DatasetReader:
    """Reads one dataset. Each iterator yields a record's location together with its content."""

    def __init__(
        self, data: DatasetLike, columns: ColumnOptions | None = None, for_training: bool = False
    ) -> None:
        self._columns = columns or NO_MAPPING
        self.source = DataSource(data, self._score_header, for_training)
        self.unseen_columns = self._columns.mapped_names  # mapped, but in no record so far
        self._reported_unused: set[str] = set()
        # Whether the template renders a message's key, by (role, key, whether there are tools).
        self._rendered: dict[tuple[str, str, bool], bool] = {}

    @classmethod
    def from_data(
        cls,
        data: DatasetLike,
        columns: ColumnMap | None = None,
        ignore_columns: ColumnNames | None = None,
        for_training: bool = False,
    ) -> "DatasetReader":
        """Build a reader from a user's options. An existing reader is returned unchanged."""
        if isinstance(data, DatasetReader):
            return data
        return cls(data, ColumnOptions.from_options(columns, ignore_columns), for_training)

    def iter_documents(self) -> Iterator[tuple[str, Document]]:
        """Read each record as running text, including those that are conversations."""
        for record, fields in self._iter_fields():
            with locate_errors(record.location):
                is_text = dataset_formats.is_text_record(fields)
                if not is_text and (conversation := self._parse_conversation(fields, TEXT_FIELDS)):
                    self._check_unused_columns(fields, "answer", [conversation])
                    self._check_message_keys(conversation, lambda *_: False, "document")
                    text = dataset_formats.conversation_to_text(conversation)
                else:
                    text = dataset_formats.extract_text(fields)
                    self._check_unused_columns(fields, "document")
            yield record.location, Document(text, record.is_first, record.is_last)

    def iter_examples(
        self, is_rendered: IsRendered
    ) -> Iterator[tuple[str, Conversation | Document]]:
        """Read each record as a conversation, or as a document if it is plain text."""
        for record, fields in self._iter_fields():
            example: Conversation | Document
            with locate_errors(record.location):
                if conversation := self._parse_conversation(fields, PROMPT_COMPLETION_FIELDS):
                    example = conversation
                    has_answer = fields.used.isdisjoint(FIELD_COLUMNS["text"])
                    mode: ReadMode = "answer" if has_answer else "bare text"
                    self._check_unused_columns(fields, mode, [conversation])
                    if not has_answer:
                        self.source.warn_once(
                            "it has no column of answers, so its text is learned as the answer. "
                            "Map the columns with --columns if it is not"
                        )
                    self._check_message_keys(conversation, is_rendered, "answer")
                else:
                    text = dataset_formats.extract_text(fields)
                    example = Document(text, record.is_first, record.is_last)
                    self._check_unused_columns(fields, "bare text")
            yield record.location, example

    def iter_preference_pairs(
        self, is_rendered: IsRendered
    ) -> Iterator[tuple[str, Sequence[Conversation]]]:
        """Read each record as its chosen and its rejected conversation."""
        for record, fields in self._iter_fields():
            with locate_errors(record.location):
                if not (pair := dataset_formats.parse_preference_pair(fields)):
                    raise column_errors.build_unknown_format_error(fields, PREFERENCE_FIELDS)
                sides = [self._drop_ignored_keys(side) for side in pair]
                self._check_unused_columns(fields, "answer", sides)
                for side in sides:
                    self._check_message_keys(side, is_rendered, "answer")
            yield record.location, sides

    def _score_header(self, names: set[str]) -> int:
        return dataset_formats.count_known_columns(names) + len(names & self._columns.mapped_names)

    def _iter_fields(self) -> Iterator[tuple[Record, RecordFields]]:
        """Map each record's columns. When training, skip rows that a column marks as held out."""
        has_columns = False
        held_out_rows: Counter[str] = Counter()
        for record in self.source.iter_records():
            is_plain_text = record.columns.keys() == {"text"}  # which has nothing to map
            with locate_errors(record.location):
                fields = (NO_MAPPING if is_plain_text else self._columns).map_record(record.columns)
            self.unseen_columns.difference_update(fields.original_names)
            has_columns = has_columns or not is_plain_text
            column, split = find_split_column(fields)
            if self.source.for_training and split in splits.HELD_OUT_SPLITS:
                held_out_rows[column] += 1
            else:
                yield record, fields
        for column, rows in held_out_rows.items():
            self.source.warn_once(
                f"{rows:,} left out, whose {column} column says test or validation. "
                f"--ignore-columns {shlex.quote(column)} keeps them"
            )
        if has_columns and self.unseen_columns:
            self.source.warn_once(
                f"it has no column {', '.join(sorted(self.unseen_columns))}, which --columns names"
            )

    def _parse_conversation(
        self, fields: RecordFields, required: Sequence[str]
    ) -> Conversation | None:
        """Parse a conversation. Return None for plain text, and refuse any other record."""
        if conversation := dataset_formats.parse_conversation(fields):
            return self._drop_ignored_keys(conversation)
        if "role" in fields:
            raise MoekitError(
                "It is a single message. Put each conversation's in a messages field."
            )
        if fields.keys().isdisjoint(FIELD_COLUMNS["text"]):
            raise column_errors.build_unknown_format_error(fields, required)
        return None

    def _drop_ignored_keys(self, conversation: Conversation) -> Conversation:
        """Drop the keys of messages that `--ignore-columns messages.NAME` names."""
        if not (ignored := self._columns.ignored):
            return conversation
        messages = [
            {
                key: value
                for key, value in message.items()
                if key in ("role", "content") or f"messages.{key}" not in ignored
            }
            for message in conversation.messages
        ]
        return conversation._replace(messages=messages)

    def _check_unused_columns(
        self, fields: RecordFields, mode: ReadMode, conversations: Sequence[Conversation] = ()
    ) -> None:
        """Refuse unused columns that could hold content, and report the others."""
        unused = fields.unused()
        # Fine-tuning on one answer of a preference pair leaves the other out by design.
        is_preference = isinstance(fields.get("chosen"), str | list | dict)
        exempt = ("chosen", "rejected") if is_preference and mode == "answer" else ()
        metadata = {
            name
            for name, value in unused.items()
            if is_metadata(fields.original_names[name], value, mode)
        }
        others = [name for name in unused if name not in metadata and name not in exempt]
        texts = dataset_formats.collect_used_texts(fields, conversations) if others else []
        if suspects := [name for name in others if adds_content(unused[name], mode, texts)]:
            raise column_errors.build_unused_columns_error(fields, suspects, mode)
        self._report_unused(unused)

    def _check_message_keys(
        self, conversation: Conversation, is_rendered: IsRendered, mode: ReadMode
    ) -> None:
        """Check the extra keys of messages, which are used only if the template renders them."""
        for index, message in enumerate(conversation.messages):
            for key in sorted(message.keys() - dataset_formats.MESSAGE_KEYS):
                value = message[key]
                cache_key = (message["role"], key, bool(conversation.tools))
                if cache_key not in self._rendered and not is_blank(value):
                    self._rendered[cache_key] = is_rendered(conversation, index, key)
                if self._rendered.get(cache_key, True):
                    continue
                name = f"messages.{key}"
                is_content = adds_content(value, mode, [message["content"]])
                if is_content and not is_metadata(key, value, mode):
                    raise MoekitError(
                        f"A message has the field {key}, which would go unused, but could be the "
                        "input or the answer. Move it into the message's content, or add "
                        f"--ignore-columns {shlex.quote(name)}."
                    )
                self._report_unused([name])

    def _report_unused(self, names: Iterable[str]) -> None:
        if new := [name for name in names if name not in self._reported_unused]:
            self._reported_unused.update(new)
            self.source.warn_once(f"unused columns: {', '.join(new)}")


def require_mapped_columns(readers: Sequence[DatasetReader]) -> None:
    """Refuse a `--columns` name that no record had, once all the readers have been read."""
    if missing := set.intersection(*(reader.unseen_columns for reader in readers)):
        raise MoekitError(f"--columns names {min(missing)}, which no record has. Check the name.")
