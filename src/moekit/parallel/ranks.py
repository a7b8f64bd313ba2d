"""The processes of one job, as torchrun describes them, and how they agree."""

import atexit
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from moekit import console
from moekit.errors import MoekitError

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    index: int = 0
    count: int = 1
    neighbours: int = 1  # on this machine, itself included

    @classmethod
    def from_environment(cls) -> "Ranks":
        given = (os.environ.get(name) for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"))
        index, count, neighbours = given
        return cls(int(index), int(count), int(neighbours or 1)) if index and count else ALONE

    @property
    def is_leader(self) -> bool:
        return self.index == 0

    def join(self, on_gpus: bool, timeout: float, meeting: str = "env://") -> None:
        """Each takes the GPU of its number on its machine. Only the leader goes on giving notes."""
        if self.count == 1 or dist.is_initialized():
            return
        if on_gpus and self.neighbours > torch.cuda.device_count():
            raise MoekitError(
                f"{self.neighbours} ranks on this machine need a GPU each, and it has "
                f"{torch.cuda.device_count()}. Start fewer, or add --device cpu."
            )
        if on_gpus:
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
        console.silenced = not self.is_leader
        back_end = "cpu:gloo,cuda:nccl" if on_gpus else "gloo"
        with explaining_loss():
            store, *_ = next(
                dist.rendezvous(meeting, self.index, self.count, timeout=timedelta(seconds=timeout))
            )
            # torchrun keeps its store over restarts, with the addresses of ranks that are gone.
            store = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", ""), store)
            dist.init_process_group(
                back_end, None, timedelta(seconds=timeout), self.count, self.index, store
            )
        atexit.register(_leave)

    def sum(self, values: Tensor) -> Tensor:
        """In place."""
        if self.count > 1:
            dist.all_reduce(values)
        return values

    def any(self, condition: bool) -> bool:
        """No rank goes on from here until all have come."""
        return bool(self.sum(torch.tensor(int(condition))))

    def everyones(self, value: T) -> list[T]:
        values: list[Any] = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value)
        return values

    def leaders(self, value: T) -> T:
        return self.everyones(value)[0]


ALONE = Ranks()


@contextmanager
def explaining_loss() -> Iterator[None]:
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


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
