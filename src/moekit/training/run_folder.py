"""A run's output folder, which holds its identity, its latest checkpoint and its metrics."""

import json
import shutil
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from moekit.distributed.group import SINGLE_PROCESS, DistributedContext
from moekit.errors import MoekitError
from moekit.model.specs import ParamSpec
from moekit.training.state import (
    State,
    load_state_file,
    load_state_shards,
    save_state_file,
    save_state_shards,
)
from moekit.utils.files import atomic_replace, read_json, require_version, write_json

RUN_VERSION = 1
RUN_FILE = "run.json"
STATE_FILE = "state.safetensors"
SHARDS_FOLDER = "state-of-step-{}"
METRICS_FILE = "metrics.jsonl"
LOCK_FILE = ".lock"

HASH_DESCRIPTIONS = {"data": "other data", "model": "another model", "checksum": "another model"}
"""An error describes these parts of the identity in words, since their values are hashes."""


class RunFolder:
    """The folder of `--out`. `run_info` is the contents of its `run.json`.

    Every rank must see the folder, and writes its own shards of a checkpoint. The main rank
    writes everything else.
    """

    def __init__(self, path: Path, dist_context: DistributedContext = SINGLE_PROCESS) -> None:
        self.path = path
        self._dist_context = dist_context
        self.run_info = dist_context.broadcast(read_json(path / RUN_FILE))
        if version := self.run_info.get("moekit_format"):
            require_version(version, RUN_VERSION, path / RUN_FILE)
        elif path.exists() and not _is_unused_folder(path):
            raise MoekitError(f"{path} exists, and holds no run to resume. Use another --out.")

    def check_same_run(self, identity: Mapping[str, Any]) -> None:
        """Refuse an identity that differs from the stored one.

        Only keys that both have are compared, so a later release may add a setting.
        """
        stored = self.run_info.get("identity", {})
        for name, value in json.loads(json.dumps(identity)).items():
            if stored.get(name, value) != value:
                difference = HASH_DESCRIPTIONS.get(name, f"{name} = {json.dumps(stored[name])}")
                raise MoekitError(
                    f"{self.path} holds a run with {difference}. "
                    "Repeat its command to resume it, or use another --out."
                )

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Create and lock the folder, and read `run.json` again under the lock."""
        dist_context = self._dist_context
        with ExitStack() as stack:
            is_busy = False
            if dist_context.is_main:
                self.path.mkdir(parents=True, exist_ok=True)
                try:
                    stack.enter_context(FileLock(self.path / LOCK_FILE).acquire(timeout=0))
                except Timeout:
                    is_busy = True
            if dist_context.any_rank(is_busy):
                raise MoekitError(f"Another run is writing to {self.path}. Use another --out.")
            if dist_context.any_rank(not self.path.exists()):
                raise MoekitError(f"Not every rank sees {self.path}. Put --out on a shared disk.")
            self.run_info = dist_context.broadcast(read_json(self.path / RUN_FILE))
            yield

    def update_run_info(self, **fields: Any) -> None:
        self.run_info = {"moekit_format": RUN_VERSION} | self.run_info | fields
        if self._dist_context.is_main:
            write_json(self.path / RUN_FILE, self.run_info)

    def save_checkpoint(self, step: int, state: State) -> None:
        """Save the training state, and only then remove the previous checkpoint."""
        old_folders = self._list_shard_folders()
        if self._dist_context.world_size == 1:
            save_state_file(self.path / STATE_FILE, state, step)
            self.update_run_info(shards=None)
            self._remove(*old_folders)
            return

        manifest = self.run_info.get("shards")
        if manifest and manifest["step"] == step:
            return
        folder = self.path / SHARDS_FOLDER.format(step)
        self._remove(folder)  # A run that died may have left part of it.
        self._dist_context.barrier()
        manifest = self._dist_context.broadcast(save_state_shards(folder, state, step))
        self.update_run_info(shards=manifest)  # The shards count only once `run.json` lists them.
        self._remove(self.path / STATE_FILE, *(old for old in old_folders if old != folder))

    def load_checkpoint(self, state: State, specs: Mapping[str, ParamSpec]) -> int | None:
        """Fill `state` from the checkpoint and return its step, or `None` if there is none."""
        if manifest := self.run_info.get("shards"):
            folder = self.path / SHARDS_FOLDER.format(manifest["step"])
            return load_state_shards(folder, manifest, state, specs)
        path = self.path / STATE_FILE
        if self._dist_context.broadcast(path.exists()):
            return load_state_file(path, state, specs, self._dist_context.world_size)
        return None

    def truncate_metrics(self, step: int) -> None:
        """Remove the metrics after `step`, since a resumed run logs those steps again."""
        if not self._dist_context.is_main:
            return
        path = self.path / METRICS_FILE
        lines = path.read_text().splitlines(keepends=True) if path.exists() else []
        with atomic_replace(path) as staged:
            staged.write_text("".join(line for line in lines[:step] if line.endswith("\n")))

    def log_metrics(self, metrics: Mapping[str, Any]) -> None:
        if self._dist_context.is_main:
            with (self.path / METRICS_FILE).open("a") as file:
                file.write(json.dumps(metrics) + "\n")

    def read_last_metrics(self) -> dict[str, Any]:
        metrics: dict[str, Any] = {}
        if self._dist_context.is_main:
            with (self.path / METRICS_FILE).open() as file:
                (last_line,) = deque(file, maxlen=1)
            metrics = json.loads(last_line)
        return self._dist_context.broadcast(metrics)

    def finish(self, result: Mapping[str, Any]) -> None:
        """Record the result, and remove the training state."""
        self.update_run_info(result=result, shards=None)
        self._remove(self.path / STATE_FILE, *self._list_shard_folders())
        self._dist_context.barrier()

    def _list_shard_folders(self) -> list[Path]:
        return list(self.path.glob(SHARDS_FOLDER.format("*")))

    def _remove(self, *paths: Path) -> None:
        if not self._dist_context.is_main:
            return
        for path in paths:
            if path.is_dir():
                shutil.rmtree(path)
            path.unlink(missing_ok=True)


def _is_unused_folder(path: Path) -> bool:
    """Whether a folder is empty, apart from what a run leaves if it dies as it starts."""
    leftovers = {LOCK_FILE, f"{RUN_FILE}.partial"}
    return path.is_dir() and all(child.name in leftovers for child in path.iterdir())
