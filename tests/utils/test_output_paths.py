"""A destination is checked before the work, and a finished result is never deleted."""

import errno
import os
import re
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from checkpoints import random_token_ids

import moekit
from moekit import MoekitError
from moekit.checkpoint.weight_encoder import WeightEncoder
from moekit.utils.output_paths import require_output_path, reserve_output, stage_output

CHECKPOINT_FILES = {"config.json", "generation_config.json", "model.safetensors"}


def list_names(folder):
    return {path.name for path in folder.iterdir()}


def assert_is_model(path, model):
    assert torch.allclose(
        moekit.load(path, "f32").logits(random_token_ids(9)),
        model.logits(random_token_ids(9)),
        0,
        1e-3,
    )


def kept_path(caught):
    return Path(re.search(r"kept as (.+)", str(caught.value))[1])


@pytest.fixture
def meanwhile(monkeypatch):
    """Return a function that schedules an action for when the next conversion starts to write."""

    def schedule(action):
        def open_session(encoder):
            monkeypatch.setattr(WeightEncoder, "open_session", original)
            action()
            return original(encoder)

        original = WeightEncoder.open_session
        monkeypatch.setattr(WeightEncoder, "open_session", open_session)

    return schedule


@pytest.mark.parametrize("out", [".", "../disk", "../link"])
def test_an_empty_folder_is_filled_from_within(small, tmp_path, monkeypatch, meanwhile, out):
    """A mount point needs this: it cannot be replaced, and its parent is on another disk."""
    (disk := tmp_path / "disk").mkdir()
    (disk / "lost+found").mkdir()
    (tmp_path / "link").symlink_to(disk)
    monkeypatch.chdir(disk)
    inode = disk.stat().st_ino
    parent_names = set()
    meanwhile(lambda: parent_names.update(list_names(tmp_path)))
    moekit.convert(small().folder, out)
    assert (disk.stat().st_ino, parent_names) == (inode, {"disk", "link"})
    assert list_names(disk) == CHECKPOINT_FILES | {"lost+found"}
    assert_is_model(disk, small())


@pytest.mark.parametrize("out", ["model", "model.gguf"])
def test_a_dangling_symlink_is_written_through(small, tmp_path, out):
    (tmp_path / out).symlink_to(tmp_path / "far" / out)
    moekit.convert(small().folder, tmp_path / out)
    assert (tmp_path / out).is_symlink()
    assert_is_model(tmp_path / "far" / out, small())


@pytest.mark.parametrize("out", ["file", "file/below", "loop", "x" * 300, "empty.gguf", "."])
def test_a_bad_destination_is_refused_before_the_model_is_looked_for(tmp_path, out):
    (tmp_path / "file").write_text("mine")
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "empty.gguf").mkdir()
    with pytest.raises(MoekitError, match=r"exists|Cannot write"):
        moekit.convert(tmp_path / "absent", tmp_path / out)
    assert list_names(tmp_path) == {"file", "loop", "empty.gguf"}


def test_a_small_disk_is_refused_before_pruning(talker, tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=1000))
    monkeypatch.setattr("moekit.conversion.convert.load", lambda *_, **__: pytest.fail("It ran."))
    with pytest.raises(MoekitError, match="its disk has 1 kB free"):
        moekit.convert(talker.folder, tmp_path / "new" / "out", prune=4, data=["a text"])
    assert not list_names(tmp_path)


@pytest.mark.parametrize(
    ("out", "other_file"),
    [("m.gguf", "m.gguf"), ("m", "m"), ("m", "m/config.json"), (".", "config.json")],
)
def test_a_file_that_appears_during_the_work_is_kept_and_so_is_the_result(
    small, tmp_path, meanwhile, out, other_file
):
    def create_other_file():
        (tmp_path / other_file).parent.mkdir(exist_ok=True)
        (tmp_path / other_file).write_text("mine")

    meanwhile(create_other_file)
    with pytest.raises(MoekitError, match="meanwhile") as caught:
        moekit.convert(small().folder, tmp_path / out)
    assert (tmp_path / other_file).read_text() == "mine"
    assert list_names(tmp_path) == {Path(other_file).parts[0], kept_path(caught).name}
    assert_is_model(kept_path(caught), small())


@pytest.mark.parametrize("out", ["m.gguf", "m", "."])
def test_a_second_conversion_to_one_place_is_refused(small, tmp_path, meanwhile, out):
    def second():
        with pytest.raises(MoekitError, match="Another process is writing"):
            moekit.convert(small("olmoe").folder, tmp_path / out)

    meanwhile(second)
    moekit.convert(small().folder, tmp_path / out)
    assert_is_model(tmp_path / out, small())


@pytest.mark.parametrize("out", ["m", "."])
def test_what_a_killed_process_left_is_cleaned_up(small, tmp_path, out):
    program = f"""
import os, pathlib, moekit.utils.output_paths
with moekit.utils.output_paths.reserve_output(pathlib.Path({out!r}), is_folder=True) as staged:
    (staged / "half").touch()
    os.kill(os.getpid(), 9)"""
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path).returncode == -9
    assert len([*tmp_path.rglob("half")]) == 1
    moekit.convert(small().folder, tmp_path / out)
    assert {path.name for path in tmp_path.rglob("*")} - {out} == CHECKPOINT_FILES


def test_a_kept_folder_is_numbered_after_its_whole_name(tmp_path):
    with (
        pytest.raises(MoekitError, match=r"kept as .*Qwen1\.5-MoE-2$"),
        reserve_output(out := tmp_path / "Qwen1.5-MoE", is_folder=True),
    ):
        out.write_text("mine")


def test_a_result_that_cannot_be_moved_at_all_outlives_the_next_run(tmp_path, monkeypatch):
    def rename(source, target, rename=os.rename):
        if Path(target).parent == tmp_path and Path(target).name != "weights":
            raise OSError(errno.EIO, "Input/output error")
        rename(source, target)

    monkeypatch.setattr("os.rename", rename)
    with pytest.raises(MoekitError) as caught, reserve_output(tmp_path, is_folder=True) as staged:
        (staged / "weights").touch()
        (staged / "config.json").touch()
    with (
        pytest.raises(MoekitError, match="earlier run's"),
        reserve_output(tmp_path, is_folder=True),
    ):
        pass
    assert list_names(kept_path(caught)) == {"weights", "config.json"}


def test_a_failed_measurement_says_that_the_model_is_written(small, tmp_path, monkeypatch):
    def fail(*_):
        raise MoekitError("No memory.")

    monkeypatch.setattr("moekit.conversion.convert.measure_kl_divergence", fail)
    with pytest.raises(MoekitError, match="is written, but"):
        moekit.convert(small().folder, tmp_path, weights="q8")
    assert list_names(tmp_path) == CHECKPOINT_FILES


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_report_replaces_a_file_only_if_asked(tmp_path, overwrite):
    require_output_path(path := tmp_path / "page.html", overwrite)
    path.write_text("mine")
    (tmp_path / "page.html.partial").write_text("also mine")
    expectation = nullcontext() if overwrite else pytest.raises(MoekitError, match="page-2")
    with expectation, stage_output(path, overwrite) as staged:
        staged.write_text("report")
    expected = {"page.html": "report", "page.html.partial": "also mine"}
    if not overwrite:
        expected |= {"page.html": "mine", "page-2.html": "report"}
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == expected


def test_an_unwritable_folder_is_refused_before_the_work(tmp_path, monkeypatch):
    def read_only(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    with monkeypatch.context() as patch:  # since root may write anywhere
        patch.setattr("os.open", read_only)
        patch.setattr("os.mkdir", read_only)
        with pytest.raises(MoekitError, match="Read-only"):
            require_output_path(tmp_path / "page.html", False)
        with pytest.raises(MoekitError, match="Read-only"):
            moekit.convert(tmp_path / "absent", tmp_path)


def test_a_trace_is_not_saved_over_a_file(talker, tmp_path):
    llm = moekit.load(talker.folder, "f32")
    path = tmp_path / "trace"
    path.write_text("mine")
    with pytest.raises(MoekitError, match="exists"):
        moekit.analysis.routing(llm, {"a": ["Some text to trace."]}, save_trace=path)
    assert path.read_text() == "mine"
    report = moekit.analysis.routing(llm, {"a": ["Some text."]}, save_trace=path, overwrite=True)
    assert moekit.analysis.routing(path).numbers == report.numbers
