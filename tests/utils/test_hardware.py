"""Available memory under cgroup limits, read from files in the form that Linux writes."""

from types import SimpleNamespace

import pytest

from moekit.utils import hardware

CGROUP_V2 = {
    "self": "0::/jobs/mine",
    "jobs/memory.max": "max",
    "jobs/memory.current": "2000",
    "jobs/memory.stat": "anon 1800\nfile 200\nactive_file 50\ninactive_file 150",
    "jobs/mine/memory.max": "1000",
    "jobs/mine/memory.high": "max",
    "jobs/mine/memory.current": "900",
    "jobs/mine/memory.stat": "anon 500\nfile 400\nshmem 100\nactive_file 100\ninactive_file 200",
}
CGROUP_V1 = {
    "self": "4:memory:/mine\n0::/",
    "memory/mine/memory.limit_in_bytes": "1000",
    "memory/mine/memory.usage_in_bytes": "900",
    "memory/mine/memory.stat": "inactive_file 1\ntotal_active_file 100\ntotal_inactive_file 150",
}


@pytest.mark.parametrize(
    ("files", "free"),
    [
        pytest.param(
            CGROUP_V2, 400, id="other processes and shared memory count, and the cache does not"
        ),
        pytest.param(CGROUP_V2 | {"jobs/mine/memory.high": "700"}, 100, id="memory.high"),
        pytest.param(CGROUP_V2 | {"jobs/mine/memory.high": "500"}, 0, id="beyond memory.high"),
        pytest.param(
            CGROUP_V2 | {"jobs/memory.max": "2050"}, 250, id="a parent, with its other children"
        ),
        pytest.param(CGROUP_V2 | {"jobs/mine/memory.max": "max"}, 5000, id="no limit"),
        pytest.param(CGROUP_V1, 350, id="version 1"),
    ],
)
def test_available_memory(files, free, tmp_path, monkeypatch):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(hardware, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(hardware, "PROC_SELF_CGROUP", tmp_path / "self")
    monkeypatch.setattr("psutil.Process.memory_info", lambda _: SimpleNamespace(rss=10))
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=5000))
    assert hardware.available_memory() == free
