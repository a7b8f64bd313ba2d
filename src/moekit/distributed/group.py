"""The processes of one job, as torchrun describes them, and how they agree."""

import math
import os
import re
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from moekit.errors import MoekitError
from moekit.utils import console

T = TypeVar("T")

DISTRIBUTED_TIMEOUT_SECONDS = 600


@dataclass(frozen=True)
class DistributedContext:
    rank: int = 0
    world_size: int = 1
    local_world_size: int = 1  # on this machine, itself included

    @classmethod
    def from_environment(cls) -> "DistributedContext":
        given = (os.environ.get(name) for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"))
        index, count, neighbours = given
        return (
            cls(int(index), int(count), int(neighbours or 1)) if index and count else SINGLE_PROCESS
        )

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def set_cuda_device(self, device: str) -> None:
        """The one of this rank's number on its machine, if GPUs are to be used."""
        if device != "cpu" and (count := torch.cuda.device_count()):
            if self.local_world_size > count:
                raise MoekitError(
                    f"{self.local_world_size} ranks on this machine need a GPU each, and it has {count}. "
                    "Start fewer, or add --device cpu."
                )
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))

    def init_process_group(
        self,
        on_gpus: bool,
        seconds: float,
        meeting: str = "env://",
        are_coming: Callable[[], bool] = lambda: True,
    ) -> None:
        """From here on, only the leader gives notes."""
        if dist.is_initialized():
            return
        if not self.is_main:
            console.silence()
        back_end = "cpu:gloo,cuda:nccl" if on_gpus else "gloo"
        timeout = timedelta(seconds=seconds)
        with explain_lost_rank():
            store, *_ = next(dist.rendezvous(meeting, self.rank, self.world_size, timeout=timeout))
            deadline, meeting_steps = time.monotonic() + seconds, self._meet(store)
            while (prefix := next(meeting_steps)) is None:
                if time.monotonic() > deadline or not are_coming():
                    raise MoekitError(
                        f"Not all {self.world_size} ranks came. See the others' output."
                    )
                time.sleep(0.02)
            fresh = dist.PrefixStore(prefix, store)
            dist.init_process_group(back_end, None, timeout, self.world_size, self.rank, fresh)

    def _meet(self, store: dist.Store) -> Iterator[str | None]:
        """Yields until the ranks share a new name, without ever blocking a signal.

        torchrun keeps its store over restarts, with the addresses of ranks that are gone. So each
        rank asks under a name of its own, and the leader answers all with its name.
        """
        name, others = uuid.uuid4().hex, [f"asks/{index}" for index in range(1, self.world_size)]
        if self.is_main:
            while store.add(f"came/{name}", 0) < len(others):
                for question in (key for key in others if store.check([key])):
                    store.set(f"answer/{store.get(question).decode()}", name)
                yield None
        else:
            store.set(others[self.rank - 1], name)
            while not store.check([f"answer/{name}"]):
                yield None
            name = store.get(f"answer/{name}").decode()
            store.add(f"came/{name}", 1)
        yield name

    def barrier(self) -> None:
        self.any_rank(True)

    def all_reduce(self, values: Tensor) -> Tensor:
        """In place."""
        if self.world_size > 1:
            dist.all_reduce(values)
        return values

    def any_rank(self, condition: bool) -> bool:
        return bool(self.all_reduce(torch.tensor(int(condition))))

    def all_gather(self, value: T) -> list[T]:
        values: list[Any] = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def broadcast(self, value: T) -> T:
        return self.all_gather(value)[0]


SINGLE_PROCESS = DistributedContext()


@contextmanager
def explain_lost_rank() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        text = str(error).partition("\n")[0]
        if not isinstance(error, dist.DistError) and not re.search("gloo|nccl", text, re.I):
            raise
        cause = re.sub(r"\[\S+:\d+\] ?", "", text).partition(". ")[0].rstrip(".")
        raise MoekitError(
            f"Lost contact with another rank ({cause}). See its own output, and start again."
        ) from error


def build_device_mesh(shape: tuple[int, int], device_type: str, seconds: float) -> DeviceMesh:
    """The ranks as `[neighbours, others]`. `init_device_mesh` would not keep to the timeout."""
    grid = torch.arange(math.prod(shape)).view(shape[::-1]).T
    groups = [
        dist.new_subgroups_by_enumeration(lines.tolist(), timedelta(seconds=seconds))[0]
        for lines in (grid.T, grid)
    ]
    return DeviceMesh.from_group(groups, device_type, grid, mesh_dim_names=("neighbours", "others"))


def destroy_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
