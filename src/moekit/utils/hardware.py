"""Finds the cores and memory that this process may use, within its cgroup's limits."""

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
    """The names under which one version of cgroups reports memory."""

    controller: str  # empty in cgroup v2, which has a single hierarchy
    limits: tuple[str, ...]
    usage: str
    reclaimable: tuple[str, ...]  # keys in memory.stat


CGROUP_V2_MEMORY = CgroupMemoryFiles(
    controller="",
    limits=("memory.max", "memory.high"),  # above memory.high, a group is throttled
    usage="memory.current",
    reclaimable=("active_file", "inactive_file", "slab_reclaimable"),
)
CGROUP_V1_MEMORY = CgroupMemoryFiles(
    controller="memory",
    limits=("memory.limit_in_bytes",),
    usage="memory.usage_in_bytes",
    reclaimable=("total_active_file", "total_inactive_file"),
)


def usable_cores() -> int:
    """Return the number of cores that the process's affinity and cgroup CPU quotas allow."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = [_read_numbers(group, "cpu.max") for group in _iter_cgroups("")]
    quotas += [
        _read_numbers(group, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        for group in _iter_cgroups("cpu")
    ]
    return min([cores or 1, *(math.ceil(quota / period) for quota, period in filter(None, quotas))])


def available_memory() -> int:
    """Return the fewest free bytes of the system and of any cgroup around this process."""
    memory_info = psutil.Process().memory_info()
    private_bytes = memory_info.rss - getattr(memory_info, "shared", 0)
    free = [int(psutil.virtual_memory().available)]
    for files in (CGROUP_V2_MEMORY, CGROUP_V1_MEMORY):
        for group in _iter_cgroups(files.controller):
            limits = [number for name in files.limits for number in _read_numbers(group, name)]
            if limits:
                # Some sandboxes report a limit but no usage, so count at least this process's.
                used = max(_read_unreclaimable_bytes(group, files), private_bytes)
                free.append(max(min(limits) - used, 0))
    return min(free)


def _read_unreclaimable_bytes(group: Path, files: CgroupMemoryFiles) -> int:
    """Return a cgroup's usage less its page cache, which the kernel frees on demand."""
    stats = dict(line.split() for line in _read_text(group / "memory.stat").splitlines() if line)
    reclaimable = sum(int(stats.get(name, 0)) for name in files.reclaimable)
    return sum(_read_numbers(group, files.usage)) - reclaimable


def _iter_cgroups(controller: str) -> Iterator[Path]:
    """Yield the folder of this process's cgroup, and then those of its ancestors."""
    for line in _read_text(PROC_SELF_CGROUP).splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (CGROUP_ROOT / controller / folder for folder in (group, *group.parents))


def _read_numbers(group: Path, *names: str) -> list[int]:
    """Read the numbers in a cgroup's files. `max` and -1 mean no limit, and give none."""
    words = [word for name in names for word in _read_text(group / name).split()]
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []


def _read_text(file: Path) -> str:
    return file.read_text() if file.exists() else ""


def child_environment() -> dict[str, str]:
    """Return an environment in which a Python subprocess imports the same packages as this one."""
    python_path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    return os.environ | {"PYTHONPATH": python_path}
