"""The ranks of an inference job. The leader has the engine, and the others repeat its steps."""

import atexit
import os
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from itertools import count
from typing import Any, ClassVar, TypeVar

import torch.distributed as dist

from moekit.engine.runner import Copies, Job, Launch, Runner
from moekit.errors import MoekitError
from moekit.parallel.ranks import Ranks, explaining_loss

T = TypeVar("T")

TIMEOUT = 600
IDLE = timedelta(days=10_000)
"""A server may wait for ever for a request. A rank that dies closes its sockets at once."""

MEETING = "MOEKIT_MEETING"


class Crew:
    """A process has one, like torch's process group."""

    _current: ClassVar["Crew | None"] = None

    def __init__(self, ranks: Ranks, on_gpus: bool, meeting: str | None = None) -> None:
        ranks.join(on_gpus, TIMEOUT, meeting or os.environ.get(MEETING, "env://"))
        self.ranks, self._orders = ranks, dist.new_group(timeout=IDLE, backend="gloo")
        self._lock, self._numbers, self._dropped = threading.Lock(), count(), list[int]()
        self._is_broken = False

    @classmethod
    def lead(cls, size: int, on_gpus: bool) -> "Crew":
        """With the ranks that torchrun started, or else with new ones on this machine."""
        ranks = cls._current.ranks if cls._current else Ranks.from_environment()
        if ranks.count not in (1, size):
            raise MoekitError(
                f"{ranks.count} ranks are running, and this asks for {size}. "
                "Make --expert-parallel times --tensor-parallel equal to their number."
            )
        if cls._current is None:
            meeting = None if ranks.count > 1 else _start_followers(size, on_gpus)
            cls._current = cls(ranks if ranks.count > 1 else Ranks(0, size, size), on_gpus, meeting)
            atexit.register(cls._current.dismiss)
        return cls._current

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
            if self._is_broken:
                raise MoekitError("The ranks have lost contact. Start the program again.")
            self._is_broken = True
            dropped = [self._dropped.pop() for _ in range(len(self._dropped))]
            dist.broadcast_object_list([(dropped, *order)], 0, self._orders)
            yield
            self._is_broken = False

    def dismiss(self) -> None:
        with suppress(MoekitError), self.ordering("stop", 0, ()):
            pass
        self._is_broken = True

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
                    continue
                jobs, copies, sources, trace = arguments
                after = None if sources is None else (last[model], sources)
                last[model] = runners[model].launch(jobs, copies, after, trace)

    def _loading(self, make: Callable[[], T]) -> tuple[T | None, str]:
        """What this rank made, and any rank's fault."""
        made, faults = None, [""] * self.ranks.count
        try:
            made, fault = make(), ""
        except MoekitError as error:
            fault = f"Rank {self.ranks.index}: {error}"
        dist.all_gather_object(faults, fault, self._orders)
        return made, next(filter(None, faults), "")


class Leading:
    """A runner whose steps the other ranks take too."""

    def __init__(self, crew: Crew, model: int, runner: Runner) -> None:
        self._crew, self._model, self._runner = crew, model, runner
        self.placement, self.samples = runner.placement, runner.samples

    def launch(
        self,
        jobs: Sequence[Job],
        copies: Copies = (),
        after: tuple[Launch, list[int]] | None = None,
        trace: bool = False,
    ) -> Launch:
        with self._crew.ordering("step", self._model, (jobs, copies, after and after[1], False)):
            return self._runner.launch(jobs, copies, after, trace)


def _start_followers(size: int, on_gpus: bool) -> str:
    """Returns where to meet them. They listen on the loopback interface alone."""
    folder = tempfile.TemporaryDirectory(prefix="moekit-")
    atexit.register(folder.cleanup)
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")
    meeting = f"file://{folder.name}/meeting"
    program = f"import moekit.llm; moekit.llm.follow({'auto' if on_gpus else 'cpu'!r})"
    shared = {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, MEETING: meeting}
    shared["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
    for rank in range(1, size):
        own = {name: str(v) for name, v in (shared | {"RANK": rank, "LOCAL_RANK": rank}).items()}
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", program], env=os.environ | own, stdin=subprocess.DEVNULL
        )
        atexit.register(_reap, process)
    return meeting


def _reap(process: subprocess.Popen[bytes]) -> None:
    with suppress(subprocess.TimeoutExpired):
        process.wait(2)
    process.kill()
