"""Damage to the disk cache is noticed, and weights are packed again only when they must be."""

import hashlib
import os

import gguf_files
import numpy as np
import pytest
import torch
from checkpoints import Small, edit_tensors

from moekit.backends.cpu import jit
from moekit.backends.cpu import packed_file as packing
from moekit.checkpoint.families import read_config
from moekit.checkpoint.reader import Checkpoint
from moekit.checkpoint.resolve import resolve_source
from moekit.utils import disk_cache

PACKED_BYTES = {1: "bab9274e058c2344"}
"""The digest of each `PACKED_VERSION`. Add a line for a new version, and never edit one."""


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MOEKIT_CACHE", str(tmp_path / "cache"))


def pack(model, weights="q8"):
    config = read_config(source := resolve_source(model))
    return packing.get_packed_file(Checkpoint(source, config), config, weights).path


def overwrite(path, offset, data):
    """As damage that leaves the size and the time of modification alone."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_damage_anywhere_is_repaired(small):
    path, random = pack(small().folder), np.random.default_rng(0)
    whole = path.read_bytes()
    for size in (300_000, 300_000, 1, 1):
        offset = random.integers(len(whole) - size)
        overwrite(path, offset, bytes(size) if size > 1 else bytes([whole[offset] ^ 1]))
        assert path.read_bytes() != whole
        assert pack(small().folder).read_bytes() == whole
    for size in (0, len(whole) - 1, len(whole) + 1):
        os.truncate(path, size)
        assert pack(small().folder).read_bytes() == whole


def test_an_entry_is_read_only_if_touched_or_after_a_reboot(small, monkeypatch, capsys):
    path, read, checksum = pack(small().folder), [], disk_cache._checksum
    monkeypatch.setattr(disk_cache, "_checksum", lambda path: read.append(path) or checksum(path))
    monkeypatch.setattr(packing, "_write", lambda *_: pytest.fail("It was packed again."))

    def reads():
        read.clear()
        pack(small().folder)
        return len(read)

    assert reads() == 0
    path.touch()
    assert (reads(), reads()) == (1, 0)
    monkeypatch.setattr("psutil.boot_time", lambda: 1.0)
    assert (reads(), reads()) == (1, 0)
    assert capsys.readouterr().err.count("for damage") == 2  # a large model takes a while


def test_a_damaged_gguf_summary_is_made_again(small, tmp_path):
    gguf_files.write(small(), model := tmp_path / "model.gguf")
    expected, (entry,) = resolve_source(model).read_tensor_infos(), disk_cache.list_entries()
    overwrite(entry, 100, bytes(100))
    assert resolve_source(model).read_tensor_infos() == expected


def test_damaged_kernels_are_compiled_again(monkeypatch):
    monkeypatch.setattr(jit, "JitLibrary", bytes)
    assert jit._load_or_compile("kernels", lambda: b"first") == b"first"
    assert jit._load_or_compile("kernels", lambda: b"again") == b"first"
    overwrite(*disk_cache.list_entries(), 2, b"\0")
    assert jit._load_or_compile("kernels", lambda: b"again") == b"again"


def test_only_a_new_packed_version_packs_again(small, monkeypatch):
    path = pack(small().folder)
    monkeypatch.setattr(disk_cache, "read_package_sources", lambda *_: [b"a later release"])
    monkeypatch.setattr("moekit.__version__", "99")
    assert pack(small().folder) == path
    monkeypatch.setattr(packing, "PACKED_VERSION", packing.PACKED_VERSION + 1)
    assert [pack(small().folder)] == disk_cache.list_entries() != [path]


def test_the_packed_bytes_change_only_with_their_version(tmp_path):
    def fixed(name, like):
        """The same on every machine, whatever the releases of torch and NumPy."""
        noise = np.frombuffer(hashlib.shake_128(name.encode()).digest(2 * like.numel()), "<i2")
        return torch.from_numpy(noise / np.float32(2**18)).view(like.shape)

    digest = hashlib.sha256()
    for family, config in (
        ("granitemoe", {}),
        ("qwen2_moe", {}),
        ("mixtral", {"hidden_size": 256, "intermediate_size": 64, "num_local_experts": 4}),
    ):
        model = Small(tmp_path / family, family, **config)
        edit_tensors(model.folder, lambda old: {name: fixed(name, old[name]) for name in old})
        if family == "mixtral":
            types = {"0.ffn_down": "Q4_0", "ffn_down": "Q4_1", "ffn_": "Q4_K", "attn_q": "Q8_0"}
            types |= {"attn_k": "Q6_K", "attn_v": "BF16", "": "F16"}
            gguf_files.write(model, file := tmp_path / "model.gguf", types)
        for weights in ("q8", "q4"):
            digest.update(pack(file if family == "mixtral" else model.folder, weights).read_bytes())
    assert digest.hexdigest()[:16] == PACKED_BYTES[packing.PACKED_VERSION], "Raise PACKED_VERSION."
