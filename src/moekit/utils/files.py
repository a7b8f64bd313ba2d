"""Reads JSON and safetensors files with clear errors, and writes them atomically."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from moekit.errors import MoekitError


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object. A file that does not exist gives an empty one."""
    if not path.exists():
        return {}
    try:
        fields = json.loads(path.read_bytes())
    except ValueError as error:
        raise MoekitError(f"{path} is not JSON ({error}). Correct or replace it.") from error
    if not isinstance(fields, dict):
        raise MoekitError(f"{path} does not hold a JSON object. Correct or replace it.")
    return fields


def require_version(found: object, latest: int, file: object) -> None:
    """Refuse a file unless its format version is from 1 to `latest`."""
    if str(found) not in map(str, range(1, latest + 1)):
        raise MoekitError(
            f"{file} is in format {found}, and this moekit reads {latest}. Upgrade it."
        )


@contextmanager
def atomic_replace(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write, which replaces `path` once it is flushed to disk."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, fields: Mapping[str, Any]) -> None:
    with atomic_replace(path) as partial:
        partial.write_text(json.dumps(fields, indent=2) + "\n")


@contextmanager
def open_safetensors(path: Path, remedy: str = "Download or copy it again.") -> Iterator[Any]:
    """Open a safetensors file, and report a failure to read it with this remedy."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "pt", backend="pread") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise MoekitError(
            f"{path} is cut off, damaged or unreadable ({error}). {remedy}"
        ) from error


def read_moekit_metadata(file: Any) -> dict[str, Any]:
    """Return the metadata that `write_safetensors` stored in an open file."""
    return dict(json.loads((file.metadata() or {}).get("moekit", "{}")))


def write_safetensors(path: Path, tensors: Mapping[str, Any], **metadata: Any) -> None:
    """Write tensors atomically, with any metadata as JSON under the one key `moekit`.

    safetensors would write several keys in an arbitrary order.
    """
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    cpu_tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    header = {"moekit": json.dumps(metadata)} if metadata else {"format": "pt"}
    with atomic_replace(path) as partial:
        partial.touch()
        mode = partial.stat().st_mode  # follows the umask, where safetensors' file is private
        try:
            save_file(cpu_tensors, partial, header)
            partial.chmod(mode)
        except SafetensorError as error:
            raise MoekitError(f"Cannot write {path} ({error}). Check the disk.") from error
