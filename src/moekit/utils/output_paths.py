"""Output paths for long jobs, which are checked before the work and written atomically after it.

A result is written in a staging folder on its destination's disk, and then renamed into place.
The staging folder is locked, so a second writer is refused, and whatever a killed writer left is
known to be abandoned. Only its subfolder `unfinished` is ever deleted, never a finished result.
"""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

from moekit.errors import MoekitError
from moekit.utils.console import format_bytes

STAGING_SUFFIX = ".moekit.partial"
SYSTEM_FILES = {"lost+found", ".DS_Store", ".fseventsd", ".Spotlight-V100", ".Trashes"}
"""A folder that holds only these counts as empty, like the root of a newly formatted disk."""


def require_output_path(path: Path | None, overwrite: bool) -> None:
    """Check that a file can be written at `path`, before the work that produces it starts."""
    if path is None:
        return
    target = _resolve(path)
    with explain_write_errors(path):
        if not target.parent.is_dir():
            raise MoekitError(f"There is no folder {target.parent}. Make it, or write elsewhere.")
        if not _is_vacant(target, overwrite):
            remedy = ", or add --overwrite" if target.is_file() else ""
            raise MoekitError(f"{path} exists. Use another name{remedy}.")
        with tempfile.TemporaryFile(dir=target.parent) as probe:
            probe.write(b"A full disk refuses this.")


def require_disk_space(path: Path, staged: Path, size: int) -> None:
    """Check that the disk on which `path` is staged has `size` bytes free."""
    if size > (free := shutil.disk_usage(staged.parent).free):
        raise MoekitError(
            f"{path} needs {format_bytes(size)}, and its disk has {format_bytes(free)} free. "
            "Make room, or use another --out."
        )


@contextmanager
def explain_write_errors(path: Path) -> Iterator[None]:
    """Report an `OSError` in this block as a failure to write `path`."""
    try:
        yield
    except OSError as error:
        cause = error.strerror or "the disk is full"  # NumPy's error has no `strerror`
        raise MoekitError(f"Cannot write {path}: {cause}. Write somewhere else.") from error


@contextmanager
def reserve_output(path: Path, is_folder: bool) -> Iterator[Path]:
    """Like `stage_output`, for use around the whole job, so that no other job takes the path.

    The destination must be vacant from the start. Missing parent folders are created.
    """
    target = _resolve(path)
    with ExitStack() as stack:
        with explain_write_errors(path):
            if not _is_vacant(target, is_folder=is_folder):
                raise MoekitError(f"{path} exists. Use another --out.")
            for parent in reversed(target.parents):
                if not parent.exists():
                    parent.mkdir(exist_ok=True)
                    stack.callback(_remove_if_empty, parent)
        yield stack.enter_context(stage_output(path, is_folder=is_folder))


@contextmanager
def stage_output(path: Path, overwrite: bool = False, is_folder: bool = False) -> Iterator[Path]:
    """Yield a file or a folder to write, which is moved to `path` once it is complete.

    If something else has appeared at `path` by then, both are kept, and the error says where.
    """
    target = _resolve(path)
    # An empty folder is filled, not replaced: it may be a mount point or a working directory.
    parent_dir = target if is_folder and target.is_dir() else target.parent
    staging = parent_dir / f"{target.name}{STAGING_SUFFIX}"
    staged = staging / "unfinished" / target.name
    finished = staging / "finished"
    with ExitStack() as stack:
        with explain_write_errors(path):
            stack.enter_context(_lock_staging(staging, path))
            if finished.exists():
                raise MoekitError(f"{finished} is an earlier run's result. Move or delete it.")
            shutil.rmtree(staged.parent, ignore_errors=True)
            stack.callback(shutil.rmtree, staged.parent, ignore_errors=True)
            (staged if is_folder else staged.parent).mkdir(parents=True)
        yield staged
        with explain_write_errors(path):
            for file in filter(Path.is_file, staged.parent.rglob("*")):
                with file.open("r+b") as written:
                    os.fsync(written.fileno())
            staged.rename(finished)
        try:
            _move_into_place(finished, target, overwrite)
        except OSError as error:
            with suppress(OSError):
                finished = finished.rename(find_unused_path(parent_dir / target.name, is_folder))
            raise MoekitError(
                f"Cannot write {path}: {error.strerror}. The result is kept as {finished}"
            ) from error


def find_unused_path(path: Path, is_folder: bool = False) -> Path:
    """Return the first of `name.ext`, `name-2.ext` and so on that does not exist."""
    stem, suffix = (path.name, "") if is_folder else (path.stem, path.suffix)
    names = (path.with_name(f"{stem}-{n}{suffix}") if n > 1 else path for n in count(1))
    return next(name for name in names if not os.path.lexists(name))


def _resolve(path: Path) -> Path:
    """Follow symbolic links, even to a target that does not exist yet."""
    return Path(os.path.realpath(path.expanduser()))


def _is_vacant(target: Path, overwrite: bool = False, is_folder: bool = False) -> bool:
    if is_folder and target.is_dir():
        ignored = {*SYSTEM_FILES, f"{target.name}{STAGING_SUFFIX}"}
        return all(entry.name in ignored for entry in target.iterdir())
    return not os.path.lexists(target) or (overwrite and target.is_file())


@contextmanager
def _lock_staging(staging: Path, path: Path) -> Iterator[None]:
    from filelock import FileLock, Timeout  # imported late, to keep `--help` fast

    staging.mkdir(exist_ok=True)
    try:
        lock = FileLock(staging / "lock").acquire(timeout=0)
    except Timeout:
        raise MoekitError(f"Another process is writing {path}. Use another name.") from None
    try:
        with lock:
            yield
    finally:
        with suppress(OSError):
            (staging / "lock").unlink()
        _remove_if_empty(staging)


def _move_into_place(finished: Path, target: Path, overwrite: bool) -> None:
    if not _is_vacant(target, overwrite, finished.is_dir()):
        raise FileExistsError(errno.EEXIST, "something else was put there meanwhile")
    if not target.is_dir():
        finished.replace(target)
        return
    with ExitStack() as undo:
        # A folder with a config looks like a complete checkpoint, so move the config last.
        for file in sorted(finished.iterdir(), key=lambda file: file.name == "config.json"):
            moved = file.rename(target / file.name)
            undo.callback(moved.rename, file)
        undo.pop_all()
    _remove_if_empty(finished)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
