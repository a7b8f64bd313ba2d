"""The disk cache detects damage, and repacks weights only when it must."""

import hashlib
import os
from pathlib import Path

import gguf_files
import numpy as np
import pytest
import torch
from checkpoints import SmallModel, edit_tensors

from moekit import errors
from moekit.backends.cpu import jit, packed_file
from moekit.checkpoint.model_config import read_config
from moekit.checkpoint.reader import Checkpoint
from moekit.checkpoint.resolve import resolve_source
from moekit.utils import disk_cache

PACKED_BYTES = {1: "bab9274e058c2344"}
"""The digest of each `PACKED_VERSION`. Add a line for a new version, and never edit one."""


@pytest.fixture(autouse=True)
def isolated_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MOEKIT_CACHE", str(tmp_path / "cache"))


def pack(model, weights="q8"):
    config = read_config(source := resolve_source(model))
    return packed_file.get_packed_file(Checkpoint(source, config), config, weights).path


def corrupt(path, offset, data):
    """Corrupt a file without changing its size or its modification time."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_damage_anywhere_is_repaired(small):
    path = pack(small().folder)
    random = np.random.default_rng(0)
    original = path.read_bytes()
    for size in (300_000, 300_000, 1, 1):
        offset = random.integers(len(original) - size)
        corrupt(path, offset, bytes(size) if size > 1 else bytes([original[offset] ^ 1]))
        assert path.read_bytes() != original
        assert pack(small().folder).read_bytes() == original
    for size in (0, len(original) - 1, len(original) + 1):
        os.truncate(path, size)
        assert pack(small().folder).read_bytes() == original


def test_an_entry_is_read_only_if_touched_or_after_a_reboot(small, monkeypatch, capsys):
    path = pack(small().folder)
    read = []
    checksum = disk_cache._checksum
    monkeypatch.setattr(disk_cache, "_checksum", lambda path: read.append(path) or checksum(path))
    monkeypatch.setattr(packed_file, "_write", lambda *_: pytest.fail("It was packed again."))

    def count_reads():
        read.clear()
        pack(small().folder)
        return len(read)

    assert count_reads() == 0
    path.touch()
    assert (count_reads(), count_reads()) == (1, 0)
    monkeypatch.setattr("psutil.boot_time", lambda: 1.0)
    assert (count_reads(), count_reads()) == (1, 0)
    assert capsys.readouterr().err.count("for damage") == 2  # a large model takes a while


def test_a_damaged_cached_gguf_header_is_rebuilt(small, tmp_path):
    gguf_files.write(small(), model := tmp_path / "model.gguf")
    expected = resolve_source(model).read_tensor_infos()
    (entry,) = disk_cache.list_entries()
    corrupt(entry, 100, bytes(100))
    assert resolve_source(model).read_tensor_infos() == expected


def test_damaged_kernels_are_compiled_again(monkeypatch):
    monkeypatch.setattr(jit, "JitLibrary", bytes)
    assert jit._load_or_compile("kernels", lambda: b"first") == b"first"
    assert jit._load_or_compile("kernels", lambda: b"again") == b"first"
    corrupt(*disk_cache.list_entries(), 2, b"\0")
    assert jit._load_or_compile("kernels", lambda: b"again") == b"again"


def test_a_source_glob_that_matches_nothing_is_an_error():
    """Otherwise, moving a file would drop it from a cache key, and stale kernels would be used."""
    assert disk_cache.read_package_sources("errors.py") == [Path(errors.__file__).read_bytes()]
    with pytest.raises(FileNotFoundError, match=r"matches absent/\*\.py"):
        disk_cache.read_package_sources("errors.py", "absent/*.py")


def test_only_a_new_packed_version_packs_again(small, monkeypatch):
    path = pack(small().folder)
    monkeypatch.setattr(disk_cache, "read_package_sources", lambda *_: [b"a later release"])
    monkeypatch.setattr("moekit.__version__", "99")
    assert pack(small().folder) == path
    monkeypatch.setattr(packed_file, "PACKED_VERSION", packed_file.PACKED_VERSION + 1)
    assert [pack(small().folder)] == disk_cache.list_entries() != [path]


def test_the_packed_bytes_change_only_with_their_version(tmp_path):
    def deterministic_weights(name, like):
        """Make weights that are the same on every machine and in any release of torch or NumPy."""
        noise = np.frombuffer(hashlib.shake_128(name.encode()).digest(2 * like.numel()), "<i2")
        return torch.from_numpy(noise / np.float32(2**18)).view(like.shape)

    digest = hashlib.sha256()
    for family, config in (
        ("granitemoe", {}),
        ("qwen2_moe", {}),
        ("mixtral", {"hidden_size": 256, "intermediate_size": 64, "num_local_experts": 4}),
    ):
        model = SmallModel(tmp_path / family, family, **config)
        edit_tensors(
            model.folder, lambda old: {name: deterministic_weights(name, old[name]) for name in old}
        )
        if family == "mixtral":
            types = {"0.ffn_down": "Q4_0", "ffn_down": "Q4_1", "ffn_": "Q4_K", "attn_q": "Q8_0"}
            types |= {"attn_k": "Q6_K", "attn_v": "BF16", "": "F16"}
            gguf_files.write(model, file := tmp_path / "model.gguf", types)
        for weights in ("q8", "q4"):
            digest.update(pack(file if family == "mixtral" else model.folder, weights).read_bytes())
    assert digest.hexdigest()[:16] == PACKED_BYTES[packed_file.PACKED_VERSION], (
        "Raise PACKED_VERSION."
    )
