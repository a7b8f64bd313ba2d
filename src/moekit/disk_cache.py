"""Files that are slow to make and can always be made again: packed weights, compiled kernels.

A file's name holds a hash of everything that it was made from, so none is ever stale. It appears
by renaming, so none is ever partial. A lock lets one process do the work while others wait.
Its checksum is kept beside it, so one that is damaged later is made again.
"""

import errno
import hashlib
import os
import re
import shutil
import time
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import platformdirs
import psutil
from filelock import FileLock, Timeout

from moekit import console
from moekit.errors import MoekitError
from moekit.files import replacing

PACKAGE = Path(__file__).parent
OURS = re.compile(r"(?P<name>.+)\.[0-9a-f]{20}\.moekit(\.partial)?")
CHUNK_BYTES = 2**20
DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES, errno.ENOTDIR, errno.EEXIST)


class Unwritable(MoekitError):
    """The cache's disk is full or read-only."""


def folder() -> Path:
    return Path(os.environ.get("MOEKIT_CACHE") or platformdirs.user_cache_dir("moekit"))


def digest(*ingredients: object) -> str:
    return hashlib.sha256(repr(ingredients).encode()).hexdigest()[:20]


def source_code(*patterns: str) -> list[bytes]:
    """The package's files that match, as an ingredient."""
    return [path.read_bytes() for pattern in patterns for path in sorted(PACKAGE.glob(pattern))]


def label(model: str, what: str, home: Path) -> str:
    """An entry's name, for something made of the model in that folder."""
    return f"{re.sub(r'[^A-Za-z0-9_.-]+', '_', model)[:80]}-{what}-{digest(home)[:6]}"


def stamps(paths: Iterable[Path]) -> list[tuple[object, ...]]:
    """Large files as an ingredient, without reading them."""
    stats = [(path.name, path.stat()) for path in paths]
    return [(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino) for name, s in stats]


def reserve(path: Path, size: int) -> None:
    """A file to be filled in any order. A disk that is too full shows now, not minutes later."""
    if size > (free := shutil.disk_usage(path.parent).free):
        needs = f"{console.size(size)} is needed, and {console.size(free)} is free"
        raise OSError(errno.ENOSPC, needs)
    with path.open("wb") as file:
        file.truncate(size)
        if hasattr(os, "posix_fallocate"):  # in one piece, it is quicker to read
            os.posix_fallocate(file.fileno(), 0, size)


def has_checksum(path: Path) -> bool:
    """Whether an entry has the bytes that it was made with. This reads all of it."""
    try:
        return _note(path, "checksum").read_bytes() == _checksum(path)
    except OSError:
        return False


def is_verified(path: Path) -> bool:
    """The same for a large entry, which is read only if it has been touched, or after a reboot.

    Any write changes a file's times. Damage by the disk itself shows when the page cache is lost.
    """
    note = _note(path, "verified")
    try:
        state = _state(path)
        if note.exists() and note.read_bytes() == state:
            return True
    except OSError:
        return False
    console.note(f"Checking {name_of(path)} for damage…")
    if is_intact := has_checksum(path):
        with suppress(OSError):  # a read-only cache is checked each time
            note.write_bytes(state)
    return is_intact


def obtain(
    name: str,
    key: str,
    make: Callable[[Path], object],
    intact: Callable[[Path], bool] = has_checksum,
) -> Path:
    """The file for this key, made if need be. It replaces any of the same name and another key."""
    path = folder() / f"{name}.{key}.moekit"
    if path.exists() and intact(path):
        return path
    try:
        with _lock(name):
            if path.exists() and intact(path):
                return path
            if path.exists():
                console.note(f"{path} is damaged, and is being made again.")
            for outdated in entries(name):
                _remove(outdated)
            with replacing(path) as partial:
                make(partial)
                _note(path, "checksum").parent.mkdir(exist_ok=True)
                _note(path, "checksum").write_bytes(_checksum(partial))
                # Backdated, so that a write within the same tick of the clock changes its time.
                os.utime(partial, (time.time(), time.time() - 2))
            _note(path, "verified").write_bytes(_state(path))
    except OSError as error:
        if error.errno not in DISK_FAULTS:
            raise
        raise Unwritable(
            f"Cannot write to the cache in {folder()}: {error.strerror}. "
            "Make room with `moekit cache --clear`, or set MOEKIT_CACHE to another folder."
        ) from error
    return path


def entries(name: str | None = None) -> list[Path]:
    """The cache's files. Anything else in its folder is not ours."""
    paths = sorted(folder().glob("*.moekit*"))
    return [path for path in paths if name_of(path) and name in (None, name_of(path))]


def name_of(path: Path) -> str:
    match = OURS.fullmatch(path.name)
    return match["name"] if match else ""


def clear() -> None:
    for path in entries():
        with _lock(name_of(path)):
            _remove(path)


def _remove(path: Path) -> None:
    for file in (path, _note(path, "checksum"), _note(path, "verified")):
        file.unlink(missing_ok=True)


def _note(path: Path, kind: str) -> Path:
    return path.parent / "checksums" / f"{name_of(path)}.{kind}"


def _checksum(path: Path) -> bytes:
    crc = 0
    with path.open("rb", buffering=0) as file:
        while chunk := file.read(CHUNK_BYTES):
            crc = zlib.crc32(chunk, crc)
        return f"{file.tell()} bytes, CRC-32 {crc:08x}".encode()


def _state(path: Path) -> bytes:
    return digest(stamps([path]), psutil.boot_time()).encode()


def _lock(name: str) -> FileLock:
    lock = FileLock(folder() / "locks" / name)
    try:
        with lock.acquire(timeout=0):
            pass
    except Timeout:
        console.note(f"Waiting for another process that is preparing {name}…")
    return lock
