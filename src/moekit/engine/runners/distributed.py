"""The model runner for tensor parallelism and expert parallelism, and its worker processes.

Rank 0 is the driver, which has the engine. It broadcasts each step to the workers, and every rank
runs that step on its own shard. The all-reduces are in `moekit.distributed.sharding`.
"""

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
from functools import partial
from itertools import count
from typing import Any, ClassVar, Literal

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

COMMAND_TIMEOUT = timedelta(days=10_000)
"""A server may wait for ever for a request. A rank that dies closes its sockets at once."""

HEARTBEAT_SECONDS = 2

# A driver that starts its own workers passes them these environment variables.
INIT_METHOD_VARIABLE = "MOEKIT_INIT_METHOD"
DRIVER_PID_VARIABLE = "MOEKIT_DRIVER_PID"

Command = Literal["load", "step", "heartbeat", "stop"]
WorkerProcess = subprocess.Popen[bytes]


class WorkerGroup:
    """The driver and the workers of an inference job, which may load several models.

    A process has only one, as it has one default process group.
    """

    _current: ClassVar["WorkerGroup | None"] = None

    def __init__(
        self,
        context: DistributedContext,
        on_gpus: bool,
        init_method: str,
        peers_are_alive: Callable[[], bool],
    ) -> None:
        context.init_process_group(
            on_gpus, DISTRIBUTED_TIMEOUT_SECONDS, init_method, peers_are_alive
        )
        if not on_gpus:  # NCCL would wait for the CUDA graphs that use it.
            atexit.register(destroy_process_group)
        self.dist_context = context
        self.is_lost = False
        self._command_group = dist.new_group(timeout=COMMAND_TIMEOUT, backend="gloo")
        self._lock = threading.Lock()
        self._runner_ids = count()
        self._dropped_ids: list[int] = []  # The next command tells the workers to free these.

    @classmethod
    def init_driver(cls, world_size: int, device: str) -> "WorkerGroup":
        """Join the workers that torchrun started, or else start them on this machine."""
        current = cls._current
        context = current.dist_context if current else DistributedContext.from_environment()
        if context.world_size not in (1, world_size):
            raise MoekitError(
                f"{context.world_size} ranks are running, and this asks for {world_size}. "
                "Make --expert-parallel times --tensor-parallel equal to their number."
            )
        if current:
            return current
        starts_workers = context.world_size == 1
        if starts_workers:
            context = DistributedContext(0, world_size, world_size)
        on_gpus = claim_rank_gpu(context, device)
        init_method = "env://"
        workers: list[WorkerProcess] = []
        if starts_workers:
            init_method, workers = _start_workers(world_size, device)
        group = cls(
            context, on_gpus, init_method, lambda: all(each.poll() is None for each in workers)
        )
        threading.Thread(target=group._send_heartbeats, daemon=True).start()
        atexit.register(group._stop_workers)
        cls._current = group
        return group

    @classmethod
    def init_worker(cls, device: str) -> "WorkerGroup":
        """Join the group as a worker that torchrun or the driver started."""
        context = DistributedContext.from_environment()
        parent_pid = int(os.environ.get(DRIVER_PID_VARIABLE, os.getppid()))
        init_method = os.environ.get(INIT_METHOD_VARIABLE, "env://")
        on_gpus = claim_rank_gpu(context, device)
        return cls(context, on_gpus, init_method, lambda: os.getppid() == parent_pid)

    def load_runner(
        self, worker_args: tuple[Any, ...], load_local: Callable[[], ModelRunner]
    ) -> ModelRunner:
        """Load the driver's shard, while each worker loads its own from `worker_args`."""
        runner_id = next(self._runner_ids)
        with self.broadcast_command("load", runner_id, worker_args):
            local_runner, error = self._load_and_gather_errors(load_local)
        if local_runner is None or error:
            self._dropped_ids.append(runner_id)
            raise MoekitError(error)
        runner = DistributedRunner(self, runner_id, local_runner)
        weakref.finalize(runner, self._dropped_ids.append, runner_id)
        return runner

    @contextmanager
    def broadcast_command(
        self, command: Command, runner_id: int = 0, args: tuple[Any, ...] = ()
    ) -> Iterator[None]:
        """Send the workers a command. The driver does its own part inside the `with` block.

        After a failure there, the ranks disagree on the next collective, so the group is lost.
        """
        with self._lock, explain_lost_rank():
            if self.is_lost:
                raise MoekitError("Lost contact with another rank. Start the program again.")
            # A finaliser may append to this list at any moment.
            dropped_ids = [self._dropped_ids.pop() for _ in range(len(self._dropped_ids))]
            try:
                message = dropped_ids, command, runner_id, args
                dist.broadcast_object_list([message], src=0, group=self._command_group)
                yield
            except BaseException:
                self.is_lost = True
                raise

    def run_worker_loop(self, load: Callable[..., ModelRunner]) -> None:
        """Execute the driver's commands until it stops.

        A worker ignores SIGINT and SIGTERM, so that the driver can finish its requests.
        """
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, signal.SIG_IGN)
        runners: dict[int, Any] = {}
        last_steps: dict[int, StepHandle] = {}
        with explain_lost_rank():
            while True:
                messages: list[Any] = [None]
                dist.broadcast_object_list(messages, src=0, group=self._command_group)
                dropped_ids, command, runner_id, args = messages[0]
                for dropped_id in dropped_ids:
                    del runners[dropped_id]
                    last_steps.pop(dropped_id, None)
                if command == "stop":
                    return
                if command == "load":
                    runners[runner_id], _ = self._load_and_gather_errors(partial(load, *args))
                elif command == "step":
                    inputs, page_copies, token_indices = args
                    last_steps[runner_id] = runners[runner_id].launch(
                        inputs,
                        page_copies,
                        None if token_indices is None else (last_steps[runner_id], token_indices),
                    )

    def _send_heartbeats(self) -> None:
        """Contact the workers regularly, so that a lost one is noticed while the engine is idle."""
        with suppress(MoekitError):
            while True:
                time.sleep(HEARTBEAT_SECONDS)
                with self.broadcast_command("heartbeat"):
                    pass

    def _stop_workers(self) -> None:
        with suppress(MoekitError), self.broadcast_command("stop"):
            self.is_lost = True

    def _load_and_gather_errors(
        self, load: Callable[[], ModelRunner]
    ) -> tuple[ModelRunner | None, str]:
        """Return this rank's runner, and the error of the first rank that failed, if any did."""
        runner = None
        message = ""
        try:
            runner = load()
        except (MoekitError, OSError) as error:
            message = f"Rank {self.dist_context.rank}: {error}"
        messages = [""] * self.dist_context.world_size
        dist.all_gather_object(messages, message, self._command_group)
        return runner, next(filter(None, messages), "")


class DistributedRunner:
    """Wraps the driver's own runner, and has the workers run each of its steps too."""

    def __init__(self, group: WorkerGroup, runner_id: int, local_runner: ModelRunner) -> None:
        self.memory_plan = local_runner.memory_plan
        self.samples_on_device = local_runner.samples_on_device
        self._group = group
        self._runner_id = runner_id
        self._local_runner = local_runner

    @property
    def is_lost(self) -> bool:
        return self._group.is_lost

    def launch(
        self,
        inputs: Sequence[RunnerInput],
        page_copies: PageCopies = (),
        previous: tuple[StepHandle, list[int]] | None = None,
        return_routing: bool = False,
    ) -> StepHandle:
        _, token_indices = previous or (None, None)  # Each worker has its own previous step.
        args = inputs, page_copies, token_indices
        with self._group.broadcast_command("step", self._runner_id, args):
            return self._local_runner.launch(inputs, page_copies, previous, return_routing)


def _start_workers(world_size: int, device: str) -> tuple[str, list[WorkerProcess]]:
    """Start workers that listen only on loopback, and return the rendezvous URL with them."""
    folder = tempfile.TemporaryDirectory(prefix="moekit-")
    atexit.register(folder.cleanup)
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")
    init_method = f"file://{folder.name}/rendezvous"
    program = f"from moekit.llm import run_worker; run_worker({device!r})"
    workers = []
    for rank in range(1, world_size):
        environment = child_environment() | {
            "RANK": str(rank),
            "LOCAL_RANK": str(rank),
            "WORLD_SIZE": str(world_size),
            "LOCAL_WORLD_SIZE": str(world_size),
            INIT_METHOD_VARIABLE: init_method,
            DRIVER_PID_VARIABLE: str(os.getpid()),
        }
        worker = WorkerProcess(
            (sys.executable, "-P", "-c", program),
            env=environment,
            stdin=subprocess.DEVNULL,
            start_new_session=True,  # The terminal's Ctrl-C must not reach it.
        )
        atexit.register(_reap, worker)
        workers.append(worker)
    return init_method, workers


def _reap(process: WorkerProcess) -> None:
    with suppress(subprocess.TimeoutExpired):
        process.wait(2)
    process.kill()
