"""The process group: a rank's identity, the rendezvous, and a few collectives."""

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
    """This process's rank in a job. On one rank, its collectives need no process group."""

    rank: int = 0
    world_size: int = 1
    local_world_size: int = 1  # The number of ranks on this machine.

    @classmethod
    def from_environment(cls) -> "DistributedContext":
        """Read the environment variables that torchrun sets."""
        rank = os.environ.get("RANK")
        world_size = os.environ.get("WORLD_SIZE")
        if not (rank and world_size):
            return SINGLE_PROCESS
        return cls(int(rank), int(world_size), int(os.environ.get("LOCAL_WORLD_SIZE") or 1))

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def set_cuda_device(self, device: str) -> None:
        """Make the GPU at this process's local rank the current one, if GPUs are to be used."""
        if device != "cpu" and (num_gpus := torch.cuda.device_count()):
            if self.local_world_size > num_gpus:
                raise MoekitError(
                    f"{self.local_world_size} ranks on this machine need a GPU each, and it has "
                    f"{num_gpus}. Start fewer, or add --device cpu."
                )
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))

    def init_process_group(
        self,
        on_gpus: bool,
        timeout_seconds: float,
        init_method: str = "env://",
        peers_are_alive: Callable[[], bool] = lambda: True,
    ) -> None:
        """Join the default process group, and silence the console on all ranks but the main one."""
        if dist.is_initialized():
            return
        if not self.is_main:
            console.silence()
        backend = "cpu:gloo,cuda:nccl" if on_gpus else "gloo"
        timeout = timedelta(seconds=timeout_seconds)
        with explain_lost_rank():
            rendezvous = dist.rendezvous(init_method, self.rank, self.world_size, timeout=timeout)
            store, *_ = next(rendezvous)
            deadline = time.monotonic() + timeout_seconds

            def pause() -> None:
                if time.monotonic() > deadline or not peers_are_alive():
                    raise MoekitError(
                        f"Not all {self.world_size} ranks joined. See the others' output."
                    )
                time.sleep(0.02)

            dist.init_process_group(
                backend,
                timeout=timeout,
                world_size=self.world_size,
                rank=self.rank,
                store=dist.PrefixStore(self._agree_on_store_prefix(store, pause), store),
            )

    def _agree_on_store_prefix(self, store: dist.Store, pause: Callable[[], None]) -> str:
        """Return a new key prefix that all ranks share. This polls, so it never blocks a signal.

        torchrun keeps its store across restarts, with the addresses of ranks that are gone. Each
        worker therefore sends a new random id, and the main rank replies to that id with its own.
        """
        own_id = uuid.uuid4().hex
        if self.is_main:
            request_keys = [f"request/{rank}" for rank in range(1, self.world_size)]
            while store.add(f"joined/{own_id}", 0) < len(request_keys):
                for key in request_keys:
                    if store.check([key]):
                        store.set(f"reply/{store.get(key).decode()}", own_id)
                pause()
            return own_id
        store.set(f"request/{self.rank}", own_id)
        while not store.check([f"reply/{own_id}"]):
            pause()
        main_id = store.get(f"reply/{own_id}").decode()
        store.add(f"joined/{main_id}", 1)
        return main_id

    def barrier(self) -> None:
        self.any_rank(True)

    def all_reduce(self, values: Tensor) -> Tensor:
        """Sum a tensor over all ranks in place, and return it."""
        if self.world_size > 1:
            dist.all_reduce(values)
        return values

    def any_rank(self, condition: bool) -> bool:
        """Return whether the condition holds on any rank."""
        return bool(self.all_reduce(torch.tensor(int(condition))))

    def all_gather(self, value: T) -> list[T]:
        """Return every rank's value, which may be any object that can be pickled."""
        values: list[Any] = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def broadcast(self, value: T) -> T:
        """Return the main rank's value."""
        return self.all_gather(value)[0]


SINGLE_PROCESS = DistributedContext()


@contextmanager
def explain_lost_rank() -> Iterator[None]:
    """Turn a communication error from torch, gloo or NCCL into a one-line `MoekitError`."""
    try:
        yield
    except RuntimeError as error:
        first_line, _, _ = str(error).partition("\n")
        if not isinstance(error, dist.DistError) and not re.search("gloo|nccl", first_line, re.I):
            raise
        without_location = re.sub(r"\[\S+:\d+\] ?", "", first_line)
        cause = without_location.partition(". ")[0].rstrip(".")
        raise MoekitError(
            f"Lost contact with another rank ({cause}). See its own output, and start again."
        ) from error


def build_device_mesh(
    shape: tuple[int, int], device_type: str, timeout_seconds: float
) -> DeviceMesh:
    """Return a mesh with the axes `inner` and `outer`. Ranks are consecutive along `inner`.

    torch's `init_device_mesh` would not apply the timeout to the mesh's groups.
    """
    ranks = torch.arange(math.prod(shape)).view(shape[::-1]).T
    timeout = timedelta(seconds=timeout_seconds)
    inner_group, _ = dist.new_subgroups_by_enumeration(ranks.T.tolist(), timeout)
    outer_group, _ = dist.new_subgroups_by_enumeration(ranks.tolist(), timeout)
    return DeviceMesh.from_group(
        [inner_group, outer_group], device_type, ranks, mesh_dim_names=("inner", "outer")
    )


def destroy_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
