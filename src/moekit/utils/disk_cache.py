"""The disk cache, for files that are slow to build, such as packed weights and compiled kernels.

An entry's file name holds a hash of all its inputs, so it is never stale. It is renamed into place,
so it is never partial. A lock lets one process build it while others wait. Its checksum is kept in
a sidecar file, so an entry that is damaged later is rebuilt.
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
from moekit.utils.console import format_bytes
from moekit.utils.files import atomic_replace

logger = logging.getLogger(__name__)

PACKAGE_DIR = Path(__file__).parents[1]
ENTRY_PATTERN = re.compile(r"(?P<name>.+)\.[0-9a-f]{20}\.moekit(\.partial)?")
CHUNK_BYTES = 2**20
UNWRITABLE_ERRNOS = (
    errno.ENOSPC,
    errno.EDQUOT,
    errno.EROFS,
    errno.EACCES,
    errno.ENOTDIR,
    errno.EEXIST,
)


class CacheWriteError(MoekitError):
    """The cache cannot be written, for example because its disk is full or read-only."""


def get_cache_dir() -> Path:
    return Path(os.environ.get("MOEKIT_CACHE") or platformdirs.user_cache_dir("moekit"))


def hash_key(*inputs: object) -> str:
    """Hash the `repr` of everything that an entry depends on."""
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:20]


def read_package_sources(*patterns: str) -> list[bytes]:
    """Read the package's files that match these globs, for use in a cache key."""
    paths = {pattern: sorted(PACKAGE_DIR.glob(pattern)) for pattern in patterns}
    # A glob that matched nothing would leave its files out of the key, and serve stale entries.
    if unmatched := [pattern for pattern in patterns if not paths[pattern]]:
        raise FileNotFoundError(f"No source file in {PACKAGE_DIR} matches {unmatched[0]}")
    return [path.read_bytes() for pattern in patterns for path in paths[pattern]]


def build_entry_name(model_name: str, content: str, model_dir: Path) -> str:
    """Name an entry that is derived from a model. The folder tells models of one name apart."""
    safe_name = re.sub(r"[^A-Za-z0-9_.-]+", "_", model_name)[:80]
    return f"{safe_name}-{content}-{hash_key(model_dir)[:6]}"


def fingerprint_files(paths: Iterable[Path]) -> list[tuple[object, ...]]:
    """Identify large files by their metadata, for use in a cache key without reading them."""
    stats = [(path.name, path.stat()) for path in paths]
    return [
        (name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino)
        for name, stat in stats
    ]


def preallocate(path: Path, size: int) -> None:
    """Create a file that can be filled in any order, and fail at once if the disk is too full."""
    if size > (free := shutil.disk_usage(path.parent).free):
        message = f"{format_bytes(size)} is needed, and {format_bytes(free)} is free"
        raise OSError(errno.ENOSPC, message)
    with path.open("wb") as file:
        file.truncate(size)
        if hasattr(os, "posix_fallocate"):  # a contiguous file is quicker to read
            os.posix_fallocate(file.fileno(), 0, size)


def has_checksum(path: Path) -> bool:
    """Return whether an entry matches its stored checksum. This reads the whole entry."""
    try:
        return _sidecar_path(path, "checksum").read_bytes() == _checksum(path)
    except OSError:
        return False


def is_verified(path: Path) -> bool:
    """Like `has_checksum`, but read the entry only if it has been touched, or after a reboot.

    Any write changes a file's timestamps. Damage by the disk itself shows only once the page cache
    is lost.
    """
    stamp_file = _sidecar_path(path, "verified")
    try:
        stamp = _verification_stamp(path)
        if stamp_file.exists() and stamp_file.read_bytes() == stamp:
            return True
    except OSError:
        return False
    logger.info(f"Checking {parse_entry_name(path)} for damage…")
    if is_intact := has_checksum(path):
        with suppress(OSError):  # a read-only cache is checked each time
            stamp_file.write_bytes(stamp)
    return is_intact


def get_or_create(
    name: str,
    key: str,
    make: Callable[[Path], object],
    is_valid: Callable[[Path], bool] = has_checksum,
) -> Path:
    """Return the entry's path, and first call `make` to write it if it is missing or damaged.

    A new entry replaces any that has the same name and another key.
    """
    path = get_cache_dir() / f"{name}.{key}.moekit"
    if path.exists() and is_valid(path):
        return path
    try:
        with _lock(name):
            if path.exists() and is_valid(path):
                return path
            if path.exists():
                logger.warning(f"{path} is damaged, and is being rebuilt.")
            for outdated in list_entries(name):
                _remove(outdated)
            with atomic_replace(path) as partial:
                make(partial)
                _sidecar_path(path, "checksum").parent.mkdir(exist_ok=True)
                _sidecar_path(path, "checksum").write_bytes(_checksum(partial))
                # Backdate it, so that even a write in the same clock tick changes its timestamp.
                os.utime(partial, (time.time(), time.time() - 2))
            _sidecar_path(path, "verified").write_bytes(_verification_stamp(path))
    except OSError as error:
        if error.errno not in UNWRITABLE_ERRNOS:
            raise
        raise CacheWriteError(
            f"Cannot write to the cache in {get_cache_dir()}: {error.strerror}. "
            "Make room with `moekit cache --clear`, or set MOEKIT_CACHE to another folder."
        ) from error
    return path


def list_entries(name: str | None = None) -> list[Path]:
    """List all entries, or those of one name. Other files in the folder are ignored."""
    paths = sorted(get_cache_dir().glob("*.moekit*"))
    return [
        path for path in paths if parse_entry_name(path) and name in (None, parse_entry_name(path))
    ]


def parse_entry_name(path: Path) -> str:
    """Return an entry's name without its key, or "" if the file is not an entry."""
    match = ENTRY_PATTERN.fullmatch(path.name)
    return match["name"] if match else ""


def clear() -> None:
    """Delete every entry, waiting for any process that is still building one."""
    for path in list_entries():
        with _lock(parse_entry_name(path)):
            _remove(path)


def _remove(path: Path) -> None:
    for file in (path, _sidecar_path(path, "checksum"), _sidecar_path(path, "verified")):
        file.unlink(missing_ok=True)


def _sidecar_path(path: Path, suffix: str) -> Path:
    return path.parent / "checksums" / f"{parse_entry_name(path)}.{suffix}"


def _checksum(path: Path) -> bytes:
    crc = 0
    with path.open("rb", buffering=0) as file:
        while chunk := file.read(CHUNK_BYTES):
            crc = zlib.crc32(chunk, crc)
        return f"{file.tell()} bytes, CRC-32 {crc:08x}".encode()


def _verification_stamp(path: Path) -> bytes:
    """Return a value that changes when the file is touched or the machine reboots."""
    return hash_key(fingerprint_files([path]), psutil.boot_time()).encode()


def _lock(name: str) -> FileLock:
    """Return an entry's lock, and tell the user if another process holds it."""
    lock = FileLock(get_cache_dir() / "locks" / name)
    try:
        with lock.acquire(timeout=0):
            pass
    except Timeout:
        logger.info(f"Waiting for another process that is preparing {name}…")
    return lock
