"""Reading a dataset so that every column is used, named as unused, or refused."""

import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Union

from moekit import console
from moekit.errors import MoekitError
from moekit.text import arrow, layouts, splits
from moekit.text.columns import (
    FIELDS,
    ColumnMap,
    Columns,
    Fields,
    Names,
    Reading,
    could_matter,
    is_bookkeeping,
)
from moekit.text.data_files import TABLES, Record, format_of, numbered, read_file
from moekit.text.folders import Folder
from moekit.text.layouts import Dialogue

Data = Union[str, os.PathLike[str], Iterable[Mapping[str, Any] | str], "DatasetReader"]
"""A file, a folder, a dataset's hub id, or the records themselves."""

IsRendered = Callable[[Dialogue, int, str], bool]
"""Says whether the chat template writes this key of the message at this index."""

WITH_SPLIT = re.compile(r"(?P<source>.+?)(:(?P<split>\w[\w.+%:\[\]-]*)|(?P<rows>\[[\d%:-]+\]))")


class Document(NamedTuple):
    text: str
    opens: bool = True  # a text file comes in pieces
    closes: bool = True


def name_of(data: Data) -> str:
    if isinstance(data, DatasetReader):
        return name_of(data.data)
    return os.fspath(data) if isinstance(data, str | os.PathLike) else "the dataset"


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
    """Yields documents, conversations or preference pairs, each after its place in the data.

    It may be read several times, and gives each note once.
    """

    def __init__(
        self, data: Data, columns: Columns | None = None, for_training: bool = False
    ) -> None:
        self.data, self._columns, self._for_training = data, columns or Columns(), for_training
        self.unseen = self._columns.mapped_names  # the mapped columns that no record has had
        self._notes: set[str] = set()
        self._unused: set[str] = set()
        self._rendered: dict[tuple[str, str], bool] = {}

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
                if layouts.is_text(fields):
                    text = layouts.text_of(fields)
                    self._account(fields, "document", [text])
                elif dialogue := self._dialogue(fields, "text"):
                    self._account(fields, "answer", layouts.texts_of(fields, [dialogue]))
                    self._account_messages(dialogue, lambda *_: False, "document")
                    text = layouts.running_text(dialogue)
                else:
                    text = ""
            yield record.place, Document(text, record.opens, record.closes)

    def examples(self, is_rendered: IsRendered) -> Iterator[tuple[str, Dialogue | Document]]:
        """Read each record as a conversation, or as text if it is none."""
        for record, fields in self._fields():
            example: Dialogue | Document
            with naming(record.place):
                if dialogue := self._dialogue(fields, "completion"):
                    example = dialogue
                    has_answer = fields.used.isdisjoint(FIELDS["text"])
                    reading: Reading = "answer" if has_answer else "bare text"
                    self._account(fields, reading, layouts.texts_of(fields, [dialogue]))
                    self._account_messages(dialogue, is_rendered, "answer")
                else:
                    example = Document(layouts.text_of(fields), record.opens, record.closes)
                    self._account(fields, "bare text", [example.text])
            yield record.place, example

    def preferences(self, is_rendered: IsRendered) -> Iterator[tuple[str, Sequence[Dialogue]]]:
        """Read each record as its chosen and its rejected conversation."""
        for record, fields in self._fields():
            with naming(record.place):
                if not (pair := layouts.preference_of(fields)):
                    raise _unknown_layout(fields, "prompt", "chosen", "rejected")
                sides = [self._without_ignored(side) for side in pair]
                self._account(fields, "answer", layouts.texts_of(fields, sides))
                for side in sides:
                    self._account_messages(side, is_rendered, "answer")
            yield record.place, sides

    def records(self) -> Iterator[Record]:
        """Read the records as they are stored."""
        data = self.data
        if isinstance(data, Mapping):
            for split in self._splits_of(data):
                yield from numbered(f"the dataset's {split}", arrow.read_rows(data[split]))
        elif isinstance(data, str | os.PathLike):
            yield from self._read_named(os.fspath(data))
        else:
            yield from numbered("the dataset", arrow.read_rows(data))

    def _splits_of(self, data: Mapping[Any, Any]) -> list[str]:
        found = {name: splits.split_of(str(name)) for name in data}
        named = {name: split for name, split in found.items() if split}
        if not (chosen := splits.select(named, self._for_training)):
            raise MoekitError("The data is a mapping with no train split. Give its records.")
        if others := [str(name) for name in data if name not in chosen]:
            self._note(f"left out as another split: {', '.join(others)}")
        return chosen

    def _read_named(self, name: str) -> Iterator[Record]:
        source, split, rows = name, None, ""
        # Unlike Path's, this does not raise for a name that is too long.
        exists = os.path.exists
        if not exists(Path(name).expanduser()) and (found := WITH_SPLIT.fullmatch(name)):
            source, split, rows = found["source"], found["split"], found["rows"] or ""
        path, hub_id = Path(source).expanduser(), arrow.HUB_ID.fullmatch(source)
        if exists(path):
            yield from self._read_path(path, split, rows)
        elif hub_id and format_of(path) not in (*TABLES, ".txt", ".md"):
            yield from numbered(name, arrow.read_hub(hub_id, split or f"train{rows}"))
        else:
            raise MoekitError(
                f"There is no file {name:.200}. Give a file, a folder, a hub id or a list of dicts."
            )

    def _read_path(self, path: Path, split: str | None, rows: str) -> Iterator[Record]:
        name, wanted = arrow.split_slice(split or f"train{rows}")
        if "[" in name:
            raise MoekitError(f"Cannot take {name} of {path}. Slice by rows, as in train[:100].")
        if path.is_dir() and not arrow.is_saved_dataset(path):
            folder = Folder(path, self._score, self._for_training, name if split else None)
            for note in folder.notes:
                self._note(note)
            records = folder.records()
        elif name == "train":  # as the datasets package calls a lone file
            records = read_file(path, self._score)
        else:
            raise MoekitError(f"{path} has no splits. Leave out :{name}.")
        return islice(records, wanted.start, wanted.stop)

    def _score(self, names: set[str]) -> int:
        return layouts.known_names(names) + len(names & self._columns.mapped_names)

    def _fields(self) -> Iterator[tuple[Record, Fields]]:
        has_columns, held_out_rows = False, 0
        for record in self.records():
            with naming(record.place):
                fields = self._columns.fields_of(record.columns)
            self.unseen.difference_update(*fields.columns_of.values())
            has_columns = has_columns or record.columns.keys() != {"text"}
            if self._for_training and splits.split_of(str(fields.get("split"))) in splits.HELD_OUT:
                held_out_rows += 1
            else:
                yield record, fields
        if held_out_rows:
            self._note(
                f"{held_out_rows:,} left out, whose split column says test or validation. "
                "--ignore-columns split keeps them"
            )
        if has_columns and self.unseen:
            self._note(f"it has no column {', '.join(sorted(self.unseen))}, which --columns names")

    def _dialogue(self, fields: Fields, wanted: str) -> Dialogue | None:
        """Return None for a record of text, and refuse a record that is neither."""
        if dialogue := layouts.dialogue_of(fields):
            return self._without_ignored(dialogue)
        if "role" in fields:
            raise MoekitError(
                "It is a single message. Put each conversation's in a messages field."
            )
        if fields.keys().isdisjoint(FIELDS["text"]):
            raise _unknown_layout(fields, *(["text"] if wanted == "text" else ["prompt", wanted]))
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

    def _account(self, fields: Fields, reading: Reading, texts: Sequence[str]) -> None:
        """Refuse the unused columns that could matter, and name the others."""
        unused = fields.unused()
        # Tuning on one answer leaves a preference's other answers out by design.
        spare = ("chosen", "rejected") if "chosen" in fields and reading == "answer" else ()
        suspects = [
            name
            for name, value in unused.items()
            if name not in spare and could_matter(fields.written[name], value, reading, texts)
        ]
        if suspects:
            what = "part of the text" if reading == "document" else "the input or the answer"
            roles = ["prompt", "chosen", "rejected"] if "rejected" in fields.used else []
            example = _mapping(fields, ["text"] if reading == "document" else roles)
            raise MoekitError(
                f"Its columns are {_listed(fields.column_names)}, of which {_listed(suspects)} "
                f"would go unused, but could be {what}. Map the columns, as in {example}, "
                f"or add --ignore-columns {shlex.quote(','.join(suspects))}."
            )
        self._name_unused(unused)

    def _account_messages(
        self, dialogue: Dialogue, is_rendered: IsRendered, reading: Reading
    ) -> None:
        """Any further key of a message is used only if the chat template writes it."""
        for index, message in enumerate(dialogue.messages):
            for key in sorted(message.keys() - layouts.MESSAGE_KEYS):
                if (kind := (message["role"], key)) not in self._rendered and message[key] != "":
                    self._rendered[kind] = is_rendered(dialogue, index, key)
                if self._rendered.get(kind, True):
                    continue
                name = f"messages.{key}"
                if could_matter(key, message[key], reading, [message["content"]]):
                    raise MoekitError(
                        f"A message has the field {key}, which would go unused, but could be the "
                        "input or the answer. Move it into the message's content, or add "
                        f"--ignore-columns {shlex.quote(name)}."
                    )
                self._name_unused([name])

    def _name_unused(self, names: Iterable[str]) -> None:
        if new := [name for name in names if name not in self._unused]:
            self._unused.update(new)
            self._note(f"unused columns: {', '.join(new)}")

    def _note(self, text: str) -> None:
        if text not in self._notes:
            self._notes.add(text)
            console.note(f"{name_of(self.data)}: {text}.")


def require_mapped_columns(readers: Sequence[DatasetReader]) -> None:
    """Refuse a mapped column that none of these sources turned out to have."""
    if missing := set.intersection(*(reader.unseen for reader in readers)):
        raise MoekitError(f"--columns names {min(missing)}, which no record has. Check the name.")


def _unknown_layout(fields: Fields, *wanted: str) -> MoekitError:
    return MoekitError(
        f"Its columns are {_listed(fields.column_names) or 'none'}, and {' and '.join(wanted)} "
        f"cannot be told from them. Map them, as in {_mapping(fields, wanted)}, and leave out any "
        "others with --ignore-columns."
    )


def _mapping(fields: Fields, wanted: Sequence[str]) -> str:
    """Write an example of `--columns` with the record's own names, with the answers last."""
    first, *answers = wanted or ("prompt", "completion")
    names = [name for name in fields.column_names if not is_bookkeeping(fields.written[name])]
    names.sort(key=lambda name: (name == "rejected", name in layouts.ANSWERS))
    if len(names) <= len(answers) or len(names) > 8:
        names = ["NAME"] * (len(answers) + 1)
    inputs = len(names) - len(answers)
    pairs = zip([first, *answers], [",".join(names[:inputs]), *names[inputs:]], strict=True)
    return "--columns " + shlex.quote(",".join(f"{name}={columns}" for name, columns in pairs))


def _listed(names: Sequence[str]) -> str:
    return ", ".join(f"{name:.40}" for name in names[:40]) + (", …" if len(names) > 40 else "")
