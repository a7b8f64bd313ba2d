"""Reads rows from Parquet and Arrow files, `datasets` and pandas, as plain JSON-like values."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from moekit.errors import MoekitError, require_extra

HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*/[\w.-]+)(/(?P<subset>[\w.-]+))?(@(?P<revision>[\w./-]+))?")
ROW_SLICE = re.compile(r"(?P<split>[\w.-]+)\[(?P<start>\d*):(?P<stop>\d*)\]")
BATCH_ROWS = 256


def is_saved_dataset(path: Path) -> bool:
    """Return whether this is a folder that `Dataset.save_to_disk` wrote."""
    return (path / "state.json").is_file() and (path / "dataset_info.json").is_file()


def read_arrow(path: Path) -> Iterator[Any]:
    """Read a Parquet file, an Arrow file or a saved `Dataset`."""
    with require_extra("train"):
        import pyarrow.parquet

    try:
        for batch in _iter_batches(path):
            row_type = pyarrow.struct(batch.schema)
            yield from (_convert_row(row, row_type, parse_json=True) for row in batch.to_pylist())
    except (pyarrow.ArrowException, OSError, json.JSONDecodeError) as error:
        raise MoekitError(f"{path} is damaged ({error}). Copy it again.") from error


def read_hub_dataset(hub_id: re.Match[str], split: str) -> Iterator[Any]:
    """Stream a split of a Hugging Face dataset, whose id has matched `HUB_ID`."""
    with require_extra("train"):
        import datasets

    name, rows = parse_split_slice(split)
    options = {"revision": hub_id["revision"]} if hub_id["revision"] else {}
    try:
        # Percentages and sums of splits need the whole dataset, so they cannot be streamed.
        can_stream = re.fullmatch(r"[\w.-]+", name) is not None
        dataset = datasets.load_dataset(
            hub_id["repo"], hub_id["subset"], split=name, streaming=can_stream, **options
        )
        yield from islice(read_rows(dataset), rows.start, rows.stop)
    except Exception as error:  # the datasets package has no common base for its errors
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise MoekitError(
            f"{hub_id.string} is no file, and the hub did not give it as a dataset: {cause}. "
            "Check the name, which may be owner/name/subset@revision:split."
        ) from error


def parse_split_slice(split: str) -> tuple[str, slice]:
    """Parse a split such as `train[:10]` into its name and its slice of rows."""
    if not (match := ROW_SLICE.fullmatch(split)):
        return split, slice(None)
    start, stop = (int(bound) if bound else None for bound in match.group("start", "stop"))
    return match["split"], slice(start, stop)


def read_rows(data: Any) -> Iterable[Any]:
    """Iterate over a `DataFrame`, a `Dataset`, or any other iterable of rows."""
    if hasattr(data, "itertuples"):
        data = _with_index_as_columns(data)
        if not data.columns.is_unique:
            raise MoekitError("The DataFrame has two columns of one name. Rename one.")
        cells = data.astype(object).where(data.notna(), None).itertuples(index=False, name=None)
        return (dict(zip(data.columns, map(_convert_cell, row), strict=True)) for row in cells)
    if hasattr(data, "features"):
        output_format = getattr(data, "format", {})
        if output_format.get("type") not in (None, "custom"):  # it would yield tensors or tables
            data = data.with_format(None, output_format["columns"])
        row_type = data.features.type if data.features else None
        return (_convert_row(row, row_type, parse_json=False) for row in data)
    if not isinstance(data, Iterable) or isinstance(data, Mapping):
        raise MoekitError(f"The data is {data!r:.40}. Give a file, a folder, a hub id or records.")
    return (
        {name: _convert_cell(cell) for name, cell in row.items()} if isinstance(row, dict) else row
        for row in data
    )


def _with_index_as_columns(frame: Any) -> Any:
    """Turn an index into columns if it is named, as after `set_index`, or is not row numbers."""
    names = frame.index.names
    is_row_number = names == [None] and frame.index.dtype.kind in "iu"
    is_among_columns = all(name in frame.columns for name in names)
    return frame if is_row_number or is_among_columns else frame.reset_index(allow_duplicates=True)


def _iter_batches(path: Path) -> Iterator[Any]:
    import pyarrow.parquet

    if path.is_dir():
        with require_extra("train"):
            import datasets

        yield from datasets.load_from_disk(str(path)).with_format("arrow").iter(BATCH_ROWS)
    elif path.suffix.lower() == ".arrow":
        with path.open("rb") as file:
            is_feather = file.read(6) == b"ARROW1"  # pandas writes Feather, datasets a stream
        if is_feather:
            reader = pyarrow.ipc.open_file(path)
            yield from map(reader.get_batch, range(reader.num_record_batches))
        else:
            yield from pyarrow.ipc.open_stream(path)
    else:
        yield from pyarrow.parquet.ParquetFile(path).iter_batches(BATCH_ROWS)


def _convert_cell(cell: Any) -> Any:
    """Convert a NumPy value to Python. An array may be an Arrow list whose structs are padded."""
    if isinstance(cell, np.ndarray):
        return _drop_padding(cell, None, parse_json=False)
    return cell.item() if isinstance(cell, np.generic) else cell


def _convert_row(row: dict[str, Any], row_type: Any, parse_json: bool) -> dict[str, Any]:
    """Drop the padding inside a row's cells, but keep its top-level nulls, which are empty."""
    return dict.fromkeys(row) | _drop_padding(row, row_type, parse_json)


def _drop_padding(value: Any, arrow_type: Any, parse_json: bool) -> Any:
    """Drop the null keys that Arrow adds to give all structs in a column the same fields."""
    if getattr(arrow_type, "extension_name", None) == "arrow.json":  # its nulls are not padding
        return json.loads(value) if parse_json and value is not None else value
    if isinstance(value, dict):
        types = {field.name: field.type for field in getattr(arrow_type, "fields", ())}
        return {
            key: _drop_padding(item, types.get(key), parse_json)
            for key, item in value.items()
            if item is not None
        }
    if isinstance(value, list | np.ndarray):
        item_type = getattr(arrow_type, "value_type", None)
        items = value.tolist() if isinstance(value, np.ndarray) else value
        return [_drop_padding(item, item_type, parse_json) for item in items]
    return value
