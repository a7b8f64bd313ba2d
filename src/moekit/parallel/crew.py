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

from moekit.engine.runner import Copies, Job, Launch, Runner
from moekit.errors import MoekitError
from moekit.hardware import child_environment
from moekit.parallel.ranks import Ranks, explaining_loss, leave

T = TypeVar("T")

TIMEOUT = 600
IDLE = timedelta(days=10_000)
"""A server may wait for ever for a request. A rank that dies closes its sockets at once."""

HEARTBEAT = 2
MEETING, LEADER = "MOEKIT_MEETING", "MOEKIT_LEADER"

Follower = subprocess.Popen[bytes]


class Crew:
    """A process has one, like torch's process group."""

    _current: ClassVar["Crew | None"] = None

    def __init__(
        self, ranks: Ranks, on_gpus: bool, meeting: str, are_coming: Callable[[], bool]
    ) -> None:
        ranks.join(on_gpus, TIMEOUT, meeting, are_coming)
        if not on_gpus:  # NCCL would wait for the CUDA graphs that use it
            atexit.register(leave)
        self.ranks, self._orders = ranks, dist.new_group(timeout=IDLE, backend="gloo")
        self._lock, self._numbers, self._dropped = threading.Lock(), count(), list[int]()
        self.is_lost = False

    @classmethod
    def lead(cls, size: int, device: str) -> "Crew":
        """With the ranks that torchrun started, or else with new ones on this machine."""
        ranks = cls._current.ranks if cls._current else Ranks.from_environment()
        if ranks.count not in (1, size):
            raise MoekitError(
                f"{ranks.count} ranks are running, and this asks for {size}. "
                "Make --expert-parallel times --tensor-parallel equal to their number."
            )
        if cls._current is None:
            is_alone, meeting, followers = ranks.count == 1, "env://", list[Follower]()
            ranks = Ranks(0, size, size) if is_alone else ranks
            on_gpus = ranks.take_gpu(device)
            if is_alone:
                meeting, followers = _start_followers(size, device)
            crew = cls(ranks, on_gpus, meeting, lambda: all(f.poll() is None for f in followers))
            threading.Thread(target=crew._keep_in_touch, daemon=True).start()
            atexit.register(crew._dismiss)
            cls._current = crew
        return cls._current

    @classmethod
    def joined(cls, device: str) -> "Crew":
        """As a later rank, of torchrun's or of a leader that started it."""
        ranks, leader = Ranks.from_environment(), int(os.environ.get(LEADER, os.getppid()))
        meeting = os.environ.get(MEETING, "env://")
        return cls(ranks, ranks.take_gpu(device), meeting, lambda: os.getppid() == leader)

    def load(self, order: tuple[Any, ...], own: Callable[[], Runner]) -> Runner:
        """Have the others make a runner of `order`, while this rank makes its own."""
        number = next(self._numbers)
        with self.ordering("load", number, order):
            runner, fault = self._loading(own)
        if runner is None or fault:
            self._dropped.append(number)
            raise MoekitError(fault)
        leading = Leading(self, number, runner)
        weakref.finalize(leading, self._dropped.append, number)
        return leading

    @contextmanager
    def ordering(self, *order: Any) -> Iterator[None]:
        """After a failure in the middle of an order, the ranks no longer agree on what is next."""
        with self._lock, explaining_loss():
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
                with self.ordering("wait", 0, ()):
                    pass

    def _dismiss(self) -> None:
        with suppress(MoekitError), self.ordering("stop", 0, ()):
            self.is_lost = True

    def follow(self, make: Callable[..., Runner]) -> None:
        """Until the leader stops. Signals are left to it, so that it can finish its requests."""
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        runners: dict[int, Any] = {}
        last: dict[int, Launch] = {}
        with explaining_loss():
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
        made, faults = None, [""] * self.ranks.count
        try:
            made, fault = make(), ""
        except (MoekitError, OSError) as error:
            fault = f"Rank {self.ranks.index}: {error}"
        dist.all_gather_object(faults, fault, self._orders)
        return made, next(filter(None, faults), "")


class Leading:
    """A runner whose steps the other ranks take too."""

    def __init__(self, crew: Crew, model: int, runner: Runner) -> None:
        self._crew, self._model, self._runner = crew, model, runner
        self.placement, self.samples = runner.placement, runner.samples

    @property
    def is_lost(self) -> bool:
        return self._crew.is_lost

    def launch(
        self,
        jobs: Sequence[Job],
        copies: Copies = (),
        after: tuple[Launch, list[int]] | None = None,
        trace: bool = False,
    ) -> Launch:
        with self._crew.ordering("step", self._model, (jobs, copies, after and after[1])):
            return self._runner.launch(jobs, copies, after, trace)


def _start_followers(size: int, device: str) -> tuple[str, list[Follower]]:
    """Also returns where to meet them. They listen on the loopback interface alone."""
    folder = tempfile.TemporaryDirectory(prefix="moekit-")
    atexit.register(folder.cleanup)
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")
    meeting, followers = f"file://{folder.name}/meeting", []
    command = sys.executable, "-P", "-c", f"from moekit.loading import follow; follow({device!r})"
    shared = {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, MEETING: meeting, LEADER: os.getpid()}
    for rank in range(1, size):
        own = {name: str(v) for name, v in (shared | {"RANK": rank, "LOCAL_RANK": rank}).items()}
        # In a session of its own, which the terminal's Ctrl-C does not reach.
        follower = Follower(
            command, env=child_environment() | own, stdin=subprocess.DEVNULL, start_new_session=True
        )
        atexit.register(_reap, follower)
        followers.append(follower)
    return meeting, followers


def _reap(process: Follower) -> None:
    with suppress(subprocess.TimeoutExpired):
        process.wait(2)
    process.kill()
