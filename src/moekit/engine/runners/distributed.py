"""The ranks of an inference job. The leader has the engine, and the others repeat its steps."""

import atexit
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from itertools import count
from typing import Any, ClassVar, TypeVar

import torch.distributed as dist

from moekit.distributed.group import (
    DISTRIBUTED_TIMEOUT_SECONDS,
    DistributedContext,
    destroy_process_group,
    explain_lost_rank,
)
from moekit.engine.memory import claim_rank_gpu
from moekit.engine.runners.base import ModelRunner, PageCopies, RunnerInput, StepHandle
from moekit.errors import MoekitError
from moekit.utils.hardware import child_environment

T = TypeVar("T")

IDLE = timedelta(days=10_000)
"""A server may wait for ever for a request. A rank that dies closes its sockets at once."""

HEARTBEAT = 2
MEETING, LEADER = "MOEKIT_MEETING", "MOEKIT_LEADER"

WorkerProcess = subprocess.Popen[bytes]


class WorkerGroup:
    """A process has one, like torch's process group."""

    _current: ClassVar["WorkerGroup | None"] = None

    def __init__(
        self, ranks: DistributedContext, on_gpus: bool, meeting: str, are_coming: Callable[[], bool]
    ) -> None:
        ranks.init_process_group(on_gpus, DISTRIBUTED_TIMEOUT_SECONDS, meeting, are_coming)
        if not on_gpus:  # NCCL would wait for the CUDA graphs that use it
            atexit.register(destroy_process_group)
        self.dist_context, self._orders = ranks, dist.new_group(timeout=IDLE, backend="gloo")
        self._lock, self._numbers, self._dropped = threading.Lock(), count(), list[int]()
        self.is_lost = False

    @classmethod
    def init_driver(cls, size: int, device: str) -> "WorkerGroup":
        """With the ranks that torchrun started, or else with new ones on this machine."""
        ranks = cls._current.dist_context if cls._current else DistributedContext.from_environment()
        if ranks.world_size not in (1, size):
            raise MoekitError(
                f"{ranks.world_size} ranks are running, and this asks for {size}. "
                "Make --expert-parallel times --tensor-parallel equal to their number."
            )
        if cls._current is None:
            is_alone, meeting, followers = ranks.world_size == 1, "env://", list[WorkerProcess]()
            ranks = DistributedContext(0, size, size) if is_alone else ranks
            on_gpus = claim_rank_gpu(ranks, device)
            if is_alone:
                meeting, followers = _start_followers(size, device)
            crew = cls(ranks, on_gpus, meeting, lambda: all(f.poll() is None for f in followers))
            threading.Thread(target=crew._keep_in_touch, daemon=True).start()
            atexit.register(crew._dismiss)
            cls._current = crew
        return cls._current

    @classmethod
    def init_worker(cls, device: str) -> "WorkerGroup":
        """As a later rank, of torchrun's or of a leader that started it."""
        ranks, leader = (
            DistributedContext.from_environment(),
            int(os.environ.get(LEADER, os.getppid())),
        )
        meeting = os.environ.get(MEETING, "env://")
        return cls(ranks, claim_rank_gpu(ranks, device), meeting, lambda: os.getppid() == leader)

    def load_runner(self, order: tuple[Any, ...], own: Callable[[], ModelRunner]) -> ModelRunner:
        """Have the others make a runner of `order`, while this rank makes its own."""
        number = next(self._numbers)
        with self.broadcast_command("load", number, order):
            runner, fault = self._loading(own)
        if runner is None or fault:
            self._dropped.append(number)
            raise MoekitError(fault)
        leading = DistributedRunner(self, number, runner)
        weakref.finalize(leading, self._dropped.append, number)
        return leading

    @contextmanager
    def broadcast_command(self, *order: Any) -> Iterator[None]:
        """After a failure in the middle of an order, the ranks no longer agree on what is next."""
        with self._lock, explain_lost_rank():
            if self.is_lost:
                raise MoekitError("Lost contact with another rank. Start the program again.")
            dropped = [self._dropped.pop() for _ in range(len(self._dropped))]
            try:
                dist.broadcast_object_list([(dropped, *order)], 0, self._orders)
                yield
            except BaseException:
                self.is_lost = True
                raise

    def _keep_in_touch(self) -> None:
        """So that a loss shows while no request is running."""
        with suppress(MoekitError):
            while True:
                time.sleep(HEARTBEAT)
                with self.broadcast_command("wait", 0, ()):
                    pass

    def _dismiss(self) -> None:
        with suppress(MoekitError), self.broadcast_command("stop", 0, ()):
            self.is_lost = True

    def run_worker_loop(self, make: Callable[..., ModelRunner]) -> None:
        """Until the leader stops. Signals are left to it, so that it can finish its requests."""
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        runners: dict[int, Any] = {}
        last: dict[int, StepHandle] = {}
        with explain_lost_rank():
            while True:
                received: list[Any] = [None]
                dist.broadcast_object_list(received, 0, self._orders)
                dropped, kind, model, arguments = received[0]
                for each in dropped:
                    runners.pop(each), last.pop(each, None)
                if kind == "stop":
                    return
                if kind == "load":
                    runners[model], _ = self._loading(lambda: make(*arguments))  # noqa: B023
                if kind == "step":
                    jobs, copies, sources = arguments
                    after = None if sources is None else (last[model], sources)
                    last[model] = runners[model].launch(jobs, copies, after)

    def _loading(self, make: Callable[[], T]) -> tuple[T | None, str]:
        """What this rank made, and any rank's fault."""
        made, faults = None, [""] * self.dist_context.world_size
        try:
            made, fault = make(), ""
        except (MoekitError, OSError) as error:
            fault = f"Rank {self.dist_context.rank}: {error}"
        dist.all_gather_object(faults, fault, self._orders)
        return made, next(filter(None, faults), "")


class DistributedRunner:
    """A runner whose steps the other ranks take too."""

    def __init__(self, crew: WorkerGroup, model: int, runner: ModelRunner) -> None:
        self._crew, self._model, self._runner = crew, model, runner
        self.memory_plan, self.samples_on_device = runner.memory_plan, runner.samples_on_device

    @property
    def is_lost(self) -> bool:
        return self._crew.is_lost

    def launch(
        self,
        jobs: Sequence[RunnerInput],
        copies: PageCopies = (),
        previous: tuple[StepHandle, list[int]] | None = None,
        return_routing: bool = False,
    ) -> StepHandle:
        with self._crew.broadcast_command(
            "step", self._model, (jobs, copies, previous and previous[1])
        ):
            return self._runner.launch(jobs, copies, previous, return_routing)


def _start_followers(size: int, device: str) -> tuple[str, list[WorkerProcess]]:
    """Also returns where to meet them. They listen on the loopback interface alone."""
    folder = tempfile.TemporaryDirectory(prefix="moekit-")
    atexit.register(folder.cleanup)
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")
    meeting, followers = f"file://{folder.name}/meeting", []
    command = (
        sys.executable,
        "-P",
        "-c",
        f"from moekit.llm import run_worker; run_worker({device!r})",
    )
    shared = {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, MEETING: meeting, LEADER: os.getpid()}
    for rank in range(1, size):
        own = {name: str(v) for name, v in (shared | {"RANK": rank, "LOCAL_RANK": rank}).items()}
        # In a session of its own, which the terminal's Ctrl-C does not reach.
        follower = WorkerProcess(
            command, env=child_environment() | own, stdin=subprocess.DEVNULL, start_new_session=True
        )
        atexit.register(_reap, follower)
        followers.append(follower)
    return meeting, followers


def _reap(process: WorkerProcess) -> None:
    with suppress(subprocess.TimeoutExpired):
        process.wait(2)
    process.kill()
