"""The cores and memory that this process may really use, and the environment of its children."""

import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
PROC_SELF_CGROUP = Path("/proc/self/cgroup")


class CgroupMemoryFiles(NamedTuple):
    controller: str
    limits: tuple[str, ...]
    usage: str
    reclaimable: tuple[str, ...]  # lines of memory.stat


MEMORY_FILES = (
    CgroupMemoryFiles(
        "",
        ("memory.max", "memory.high"),
        "memory.current",
        ("active_file", "inactive_file", "slab_reclaimable"),
    ),
    CgroupMemoryFiles(
        "memory",
        ("memory.limit_in_bytes",),
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
)
"""Of cgroup v2 and v1. Beyond `memory.high`, a group is throttled until it frees memory."""


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = [_numbers(group, "cpu.max") for group in _groups("")]
    quotas += [_numbers(group, "cpu.cfs_quota_us", "cpu.cfs_period_us") for group in _groups("cpu")]
    return min([cores or 1, *(math.ceil(quota / period) for quota, period in filter(None, quotas))])


def available_memory() -> int:
    """The least that the system, or any control group (cgroup) around this process, has left."""
    mine = psutil.Process().memory_info()
    own = mine.rss - getattr(mine, "shared", 0)
    free = [int(psutil.virtual_memory().available)]
    for files in MEMORY_FILES:
        for group in _groups(files.controller):
            for limit in (number for name in files.limits for number in _numbers(group, name)):
                # Some sandboxes state a limit, and no usage.
                free.append(max(limit - max(_unreclaimable(group, files), own), 0))
    return min(free)


def _unreclaimable(group: Path, files: CgroupMemoryFiles) -> int:
    """What all of a group's processes use, less the page cache, which gives way when needed."""
    counts = dict(line.split() for line in _text(group / "memory.stat").splitlines() if line)
    cache = sum(int(counts.get(name, 0)) for name in files.reclaimable)
    return sum(_numbers(group, files.usage)) - cache


def _groups(controller: str) -> Iterator[Path]:
    """The folder of this process's control group, and those of its parents."""
    for line in _text(PROC_SELF_CGROUP).splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (CGROUP_ROOT / controller / folder for folder in (group, *group.parents))


def _numbers(group: Path, *names: str) -> list[int]:
    """Those in a group's files. There are none if it sets no limit, as `max` and -1 say."""
    words = [word for name in names for word in _text(group / name).split()]
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []


def _text(file: Path) -> str:
    return file.read_text() if file.exists() else ""


def child_environment() -> dict[str, str]:
    """The environment for a Python subprocess that is to import the same packages as this one."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(str(Path(p).absolute()) for p in sys.path)}
