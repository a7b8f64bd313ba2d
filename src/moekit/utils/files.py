"""Reading the small files that describe a model, and writing files whole or not at all."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from moekit.errors import MoekitError


def read_json(path: Path) -> dict[str, Any]:
    """A JSON object, which is empty if the file does not exist."""
    if not path.exists():
        return {}
    try:
        fields = json.loads(path.read_bytes())
    except ValueError as error:
        raise MoekitError(f"{path} is not JSON ({error}). Correct or replace it.") from error
    if not isinstance(fields, dict):
        raise MoekitError(f"{path} does not hold a JSON object. Correct or replace it.")
    return fields


def require_version(found: object, known: int, file: object) -> None:
    if str(found) not in map(str, range(1, known + 1)):
        raise MoekitError(
            f"{file} is in format {found}, and this moekit reads {known}. Upgrade it."
        )


@contextmanager
def atomic_replace(path: Path) -> Iterator[Path]:
    """Yields a file to write, which takes the place of `path` once it is safely on disk."""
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
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "pt", backend="pread") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise MoekitError(
            f"{path} is cut off, damaged or unreadable ({error}). {remedy}"
        ) from error


def read_moekit_metadata(file: Any) -> dict[str, Any]:
    """What `write_tensors` kept in a safetensors file that is open."""
    return dict(json.loads((file.metadata() or {}).get("moekit", "{}")))


def write_safetensors(path: Path, tensors: Mapping[str, Any], **own: Any) -> None:
    """`own` is one entry of the metadata, since several would come in any order."""
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with atomic_replace(path) as partial:
        partial.touch()
        mode = partial.stat().st_mode  # as the umask has it. safetensors' own is private.
        try:
            save_file(plain, partial, {"moekit": json.dumps(own)} if own else {"format": "pt"})
            partial.chmod(mode)
        except SafetensorError as error:
            raise MoekitError(f"Cannot write {path} ({error}). Check the disk.") from error
