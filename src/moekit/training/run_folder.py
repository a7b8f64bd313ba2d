"""A run's output folder: what the run is, how far it has come, and its logs."""

import json
import shutil
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from torch import Tensor

from moekit.checkpoint.v1_names import get_v1_parameters
from moekit.distributed.group import SINGLE_PROCESS, DistributedContext
from moekit.errors import MoekitError
from moekit.model.specs import ParamSpec
from moekit.utils.files import (
    atomic_replace,
    open_safetensors,
    read_json,
    read_moekit_metadata,
    require_version,
    write_json,
    write_safetensors,
)

VERSION = 1
STATE_VERSION = 2
"""Version 1 of the training state held the gate and up projections as two parameters."""

RUN, STATE, METRICS, LOCK = "run.json", "state.safetensors", "metrics.jsonl", ".lock"
SHARDS = "state-of-step-{}"


class RunFolder:
    """Every rank sees it, and writes its part of a checkpoint. The leader writes all else."""

    def __init__(self, path: Path, ranks: DistributedContext = SINGLE_PROCESS) -> None:
        self.path, self._ranks = path, ranks
        self.run_info = ranks.broadcast(read_json(path / RUN))
        if self.run_info.get("moekit_format"):
            require_version(self.run_info["moekit_format"], VERSION, path / RUN)
        elif path.exists() and (
            not path.is_dir() or {p.name for p in path.iterdir()} - {LOCK, f"{RUN}.partial"}
        ):
            raise MoekitError(f"{path} exists, and holds no run to resume. Use another --out.")

    def check_same_run(self, identity: Mapping[str, Any]) -> None:
        """Of those that are given. A setting that a later release adds is not compared."""
        before = self.run_info.get("identity", {})
        for name, value in json.loads(json.dumps(identity)).items():
            if before.get(name, value) != value:
                known = {
                    "data": "other data",
                    "model": "another model",
                    "checksum": "another model",
                }
                what = known.get(name, f"{name} = {json.dumps(before[name])}")
                raise MoekitError(
                    f"{self.path} holds a run with {what}. "
                    "Repeat its command to resume it, or use another --out."
                )

    @contextmanager
    def lock(self) -> Iterator[None]:
        with ExitStack() as stack:
            is_taken = False
            if self._ranks.is_main:
                self.path.mkdir(parents=True, exist_ok=True)
                try:
                    stack.enter_context(FileLock(self.path / LOCK).acquire(timeout=0))
                except Timeout:
                    is_taken = True
            if self._ranks.any_rank(is_taken):
                raise MoekitError(f"Another run is writing to {self.path}. Use another --out.")
            if self._ranks.any_rank(not self.path.exists()):
                raise MoekitError(f"Not every rank sees {self.path}. Put --out on a shared disk.")
            self.run_info = self._ranks.broadcast(read_json(self.path / RUN))
            yield

    def update_run_info(self, **fields: Any) -> None:
        self.run_info = {"moekit_format": VERSION} | self.run_info | fields
        if self._ranks.is_main:
            write_json(self.path / RUN, self.run_info)

    def save_checkpoint(self, step: int, state: Mapping[str, Tensor]) -> None:
        """One process writes a file. Several write a folder, which counts once `RUN` lists it."""
        earlier = [*self.path.glob(SHARDS.format("*"))]
        if self._ranks.world_size == 1:
            write_safetensors(self.path / STATE, state, format=STATE_VERSION, step=step)
            self.update_run_info(shards=None)
            self._remove(*earlier)
        elif step != (self.run_info.get("shards") or {}).get("step"):
            from moekit.distributed.checkpoint import save_sharded_checkpoint

            folder = self.path / SHARDS.format(step)
            self._remove(folder)  # as a run that died may have left it
            self._ranks.barrier()
            self.update_run_info(
                shards={
                    "step": step,
                    "format": STATE_VERSION,
                    "sizes": self._ranks.broadcast(save_sharded_checkpoint(folder, state)),
                }
            )
            self._remove(self.path / STATE, *(path for path in earlier if path != folder))

    def load_checkpoint(
        self, state: Mapping[str, Tensor], specs: Mapping[str, ParamSpec]
    ) -> int | None:
        """Fill these tensors from the checkpoint, if there is one, and return its step."""
        stored: dict[str, Any]
        if stored := self.run_info.get("shards") or {}:
            path = self.path / SHARDS.format(stored["step"])
            load = partial(_load_sharded, path, stored["sizes"])
        elif self._ranks.broadcast((path := self.path / STATE).exists()):
            with open_safetensors(path, "Delete it to start again.") as file:
                stored = {"format": None} | read_moekit_metadata(file)
            is_alone = self._ranks.world_size == 1
            load = partial(_load_file, path) if is_alone else partial(_load_sharded, self.path, {})
        else:
            return None
        version = stored.get("format", 1)
        require_version(version, STATE_VERSION, path)
        if int(version) == 1:
            _load_v1_state(load, state, specs)
        else:
            load(state)
        return int(stored["step"])

    def truncate_metrics(self, step: int) -> None:
        """The steps since the last checkpoint will be logged again."""
        if not self._ranks.is_main:
            return
        path = self.path / METRICS
        lines = path.read_text().splitlines(keepends=True) if path.exists() else []
        with atomic_replace(path) as staged:
            staged.write_text("".join(line for line in lines[:step] if line.endswith("\n")))

    def log_metrics(self, metrics: Mapping[str, Any]) -> None:
        if self._ranks.is_main:
            with (self.path / METRICS).open("a") as file:
                file.write(json.dumps(metrics) + "\n")

    def read_last_metrics(self) -> dict[str, Any]:
        if not self._ranks.is_main:
            return self._ranks.broadcast({})
        with (self.path / METRICS).open() as file:
            return self._ranks.broadcast(dict(json.loads(deque(file, 1)[0])))

    def finish(self, result: Mapping[str, Any]) -> None:
        self.update_run_info(result=result, shards=None)
        self._remove(self.path / STATE, *self.path.glob(SHARDS.format("*")))
        self._ranks.barrier()

    def _remove(self, *paths: Path) -> None:
        if not self._ranks.is_main:
            return
        for path in paths:
            if path.is_dir():
                shutil.rmtree(path)
            path.unlink(missing_ok=True)


def _load_file(path: Path, state: Mapping[str, Tensor]) -> None:
    with open_safetensors(path, "Delete it to start again.") as file:
        for name, tensor in state.items():
            tensor.copy_(file.get_tensor(name))


def _load_sharded(folder: Path, sizes: Mapping[str, int], state: Mapping[str, Tensor]) -> None:
    from moekit.distributed.checkpoint import load_sharded_checkpoint  # It is slow to import.

    load_sharded_checkpoint(folder, state, sizes)


def _load_v1_state(
    load: Callable[[Mapping[str, Tensor]], None],
    state: Mapping[str, Tensor],
    specs: Mapping[str, ParamSpec],
) -> None:
    """Join each gate projection and its moments to the up projection's, one tensor at a time."""
    from torch.distributed.tensor import DTensor, distribute_tensor

    unchanged = {}
    for key, tensor in state.items():
        name = key.partition("/")[0]
        if name not in specs or not specs[name].gated:
            unchanged[key] = tensor
            continue
        parts = {
            key.replace(name, old): rows for old, rows in get_v1_parameters(specs[name]).items()
        }
        if tensor.ndim == 0:  # Both parts have taken the same number of steps.
            unchanged[next(iter(parts))] = tensor
            continue
        num_experts, _, hidden_size = tensor.shape
        stored = {
            old: torch.empty(num_experts, len(rows), hidden_size) for old, rows in parts.items()
        }
        load(stored)
        whole = torch.cat(list(stored.values()), dim=1)
        if isinstance(tensor, DTensor):
            whole = distribute_tensor(
                whole, tensor.device_mesh, tensor.placements, src_data_rank=None
            )
        tensor.copy_(whole)
    load(unchanged)
