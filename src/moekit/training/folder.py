"""A run's output folder: what the run is, how far it has come, and its logs."""

import json
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from torch import Tensor

from moekit.errors import MoekitError
from moekit.files import (
    own_metadata,
    read_json,
    replacing,
    require_version,
    write_json,
    write_tensors,
)

VERSION = 1
RUN, STATE, METRICS, LOCK = "run.json", "state.safetensors", "metrics.jsonl", ".lock"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.record = path, read_json(path / RUN)
        if self.record.get("moekit_format"):
            require_version(self.record["moekit_format"], VERSION, path / RUN)
        elif path.exists() and (
            not path.is_dir() or {p.name for p in path.iterdir()} - {LOCK, f"{RUN}.partial"}
        ):
            raise MoekitError(f"{path} exists, and holds no run to resume. Use another --out.")

    def require_same(self, identity: Mapping[str, Any]) -> None:
        """Of those that are given. A setting that a later release adds is not compared."""
        before = self.record.get("identity", {})
        for name, value in json.loads(json.dumps(identity)).items():
            if before.get(name, value) != value:
                known = {"data": "other data", "model": "another model"}
                what = known.get(name, f"{name} = {json.dumps(before[name])}")
                raise MoekitError(
                    f"{self.path} holds a run with {what}. "
                    "Repeat its command to resume it, or use another --out."
                )

    @contextmanager
    def claimed(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / LOCK).acquire(timeout=0)
        except Timeout:
            raise MoekitError(
                f"Another run is writing to {self.path}. Use another --out."
            ) from None
        with lock:
            self.record = read_json(self.path / RUN)
            yield

    def note(self, **fields: Any) -> None:
        self.record = {"moekit_format": VERSION} | self.record | fields
        write_json(self.path / RUN, self.record)

    def save(self, step: int, state: Mapping[str, Tensor]) -> None:
        write_tensors(self.path / STATE, state, format=VERSION, step=step)

    def restore(self, state: Mapping[str, Tensor]) -> int | None:
        """Fill these tensors from the checkpoint, if there is one, and return its step."""
        if not (path := self.path / STATE).exists():
            return None
        try:
            with safe_open(path, "pt", backend="pread") as file:
                require_version(own_metadata(file).get("format"), VERSION, path)
                for name, tensor in state.items():
                    tensor.copy_(file.get_tensor(name))
                return int(own_metadata(file)["step"])
        except SafetensorError as error:
            raise MoekitError(f"{path} is damaged ({error}). Delete it to start again.") from error

    def forget_after(self, step: int) -> None:
        """The steps since the last checkpoint will be logged again."""
        path = self.path / METRICS
        lines = path.read_text().splitlines(keepends=True) if path.exists() else []
        with replacing(path) as partial:
            partial.write_text("".join(line for line in lines[:step] if line.endswith("\n")))

    def log(self, metrics: Mapping[str, Any]) -> None:
        with (self.path / METRICS).open("a") as file:
            file.write(json.dumps(metrics) + "\n")

    def last_metrics(self) -> dict[str, Any]:
        with (self.path / METRICS).open() as file:
            return dict(json.loads(deque(file, 1)[0]))

    def finish(self, result: Mapping[str, Any]) -> None:
        self.note(result=result)
        (self.path / STATE).unlink(missing_ok=True)
