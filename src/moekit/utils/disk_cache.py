"""Files that are slow to make and can always be made again: packed weights, compiled kernels.

A file's name holds a hash of everything that it was made from, so none is ever stale. It appears
by renaming, so none is ever partial. A lock lets one process do the work while others wait.
Its checksum is kept beside it, so one that is damaged later is made again.
"""

import errno
import hashlib
import logging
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

from moekit.errors import MoekitError
from moekit.utils import console
from moekit.utils.files import atomic_replace

logger = logging.getLogger(__name__)

PACKAGE = Path(__file__).parents[1]
OURS = re.compile(r"(?P<name>.+)\.[0-9a-f]{20}\.moekit(\.partial)?")
CHUNK_BYTES = 2**20
DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES, errno.ENOTDIR, errno.EEXIST)


class CacheWriteError(MoekitError):
    """The cache's disk is full or read-only."""


def get_cache_dir() -> Path:
    return Path(os.environ.get("MOEKIT_CACHE") or platformdirs.user_cache_dir("moekit"))


def hash_key(*ingredients: object) -> str:
    return hashlib.sha256(repr(ingredients).encode()).hexdigest()[:20]


def read_package_sources(*patterns: str) -> list[bytes]:
    """Read the package's files that match these globs, for use in a cache key."""
    paths = {pattern: sorted(PACKAGE.glob(pattern)) for pattern in patterns}
    # A glob that matched nothing would leave its files out of the key, and serve stale entries.
    if unmatched := [pattern for pattern in patterns if not paths[pattern]]:
        raise FileNotFoundError(f"No source file in {PACKAGE} matches {unmatched[0]}")
    return [path.read_bytes() for pattern in patterns for path in paths[pattern]]


def build_entry_name(model: str, what: str, home: Path) -> str:
    """An entry's name, for something made of the model in that folder."""
    return f"{re.sub(r'[^A-Za-z0-9_.-]+', '_', model)[:80]}-{what}-{hash_key(home)[:6]}"


def fingerprint_files(paths: Iterable[Path]) -> list[tuple[object, ...]]:
    """Large files as an ingredient, without reading them."""
    stats = [(path.name, path.stat()) for path in paths]
    return [(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino) for name, s in stats]


def preallocate(path: Path, size: int) -> None:
    """A file to be filled in any order. A disk that is too full shows now, not minutes later."""
    if size > (free := shutil.disk_usage(path.parent).free):
        needs = f"{console.format_bytes(size)} is needed, and {console.format_bytes(free)} is free"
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
    logger.info(f"Checking {parse_entry_name(path)} for damage…")
    if is_intact := has_checksum(path):
        with suppress(OSError):  # a read-only cache is checked each time
            note.write_bytes(state)
    return is_intact


def get_or_create(
    name: str,
    key: str,
    make: Callable[[Path], object],
    is_valid: Callable[[Path], bool] = has_checksum,
) -> Path:
    """The file for this key, made if need be. It replaces any of the same name and another key."""
    path = get_cache_dir() / f"{name}.{key}.moekit"
    if path.exists() and is_valid(path):
        return path
    try:
        with _lock(name):
            if path.exists() and is_valid(path):
                return path
            if path.exists():
                logger.info(f"{path} is damaged, and is being made again.")
            for outdated in list_entries(name):
                _remove(outdated)
            with atomic_replace(path) as partial:
                make(partial)
                _note(path, "checksum").parent.mkdir(exist_ok=True)
                _note(path, "checksum").write_bytes(_checksum(partial))
                # Backdated, so that a write within the same tick of the clock changes its time.
                os.utime(partial, (time.time(), time.time() - 2))
            _note(path, "verified").write_bytes(_state(path))
    except OSError as error:
        if error.errno not in DISK_FAULTS:
            raise
        raise CacheWriteError(
            f"Cannot write to the cache in {get_cache_dir()}: {error.strerror}. "
            "Make room with `moekit cache --clear`, or set MOEKIT_CACHE to another folder."
        ) from error
    return path


def list_entries(name: str | None = None) -> list[Path]:
    """The cache's files. Anything else in its folder is not ours."""
    paths = sorted(get_cache_dir().glob("*.moekit*"))
    return [
        path for path in paths if parse_entry_name(path) and name in (None, parse_entry_name(path))
    ]


def parse_entry_name(path: Path) -> str:
    match = OURS.fullmatch(path.name)
    return match["name"] if match else ""


def clear() -> None:
    for path in list_entries():
        with _lock(parse_entry_name(path)):
            _remove(path)


def _remove(path: Path) -> None:
    for file in (path, _note(path, "checksum"), _note(path, "verified")):
        file.unlink(missing_ok=True)


def _note(path: Path, kind: str) -> Path:
    return path.parent / "checksums" / f"{parse_entry_name(path)}.{kind}"


def _checksum(path: Path) -> bytes:
    crc = 0
    with path.open("rb", buffering=0) as file:
        while chunk := file.read(CHUNK_BYTES):
            crc = zlib.crc32(chunk, crc)
        return f"{file.tell()} bytes, CRC-32 {crc:08x}".encode()


def _state(path: Path) -> bytes:
    return hash_key(fingerprint_files([path]), psutil.boot_time()).encode()


def _lock(name: str) -> FileLock:
    lock = FileLock(get_cache_dir() / "locks" / name)
    try:
        with lock.acquire(timeout=0):
            pass
    except Timeout:
        logger.info(f"Waiting for another process that is preparing {name}…")
    return lock
