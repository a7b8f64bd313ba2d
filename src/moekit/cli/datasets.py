"""Opens the datasets that commands are given."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from moekit.data.reader import DatasetReader


def open_dataset(
    source: str, columns: list[str] | None, ignore_columns: list[str] | None
) -> "DatasetReader":
    """Open a dataset and read its first document, so that bad data fails before a model loads."""
    from moekit.data.reader import DatasetReader

    reader = DatasetReader.from_data(source, columns, ignore_columns)
    next(reader.iter_documents(), None)
    return reader
