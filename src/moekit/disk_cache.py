"""Files that are slow to make and can always be made again: packed weights, compiled kernels.

A file's name holds a hash of everything that it was made from, so none is ever stale. It appears
by renaming, so none is ever partial. A lock lets one process do the work while others wait.
"""

import errno
import hashlib
import os
import re
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

import platformdirs
from filelock import FileLock, Timeout

from moekit import console
from moekit.errors import MoekitError
from moekit.files import replacing

PACKAGE = Path(__file__).parent
OURS = re.compile(r"(?P<name>.+)\.[0-9a-f]{20}\.moekit(\.partial)?")
DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES, errno.ENOTDIR, errno.EEXIST)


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


def obtain(
    name: str, key: str, make: Callable[[Path], object], intact: Callable[[Path], bool]
) -> Path:
    """The file for this key, made if need be. It replaces any of the same name and another key."""
    path = folder() / f"{name}.{key}.moekit"
    if path.exists() and intact(path):
        return path
    try:
        with _lock(name):
            if path.exists() and intact(path):
                return path
            for outdated in entries(name):
                outdated.unlink()
            with replacing(path) as partial:
                make(partial)
    except OSError as error:
        if error.errno not in DISK_FAULTS:
            raise
        raise MoekitError(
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
            path.unlink(missing_ok=True)


def _lock(name: str) -> FileLock:
    lock = FileLock(folder() / "locks" / name)
    try:
        with lock.acquire(timeout=0):
            pass
    except Timeout:
        console.note(f"Waiting for another process that is preparing {name}…")
    return lock
