"""The program that each rank runs in the tests of distributed training.

It runs a list of training jobs in turn, which saves starting the ranks for each one:

    torchrun --nproc-per-node 2 ranks.py JOBS.json
"""

import json
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import torch

from moekit.training.api import run_training
from moekit.training.optimizer import Optimizer


class StopTraining(Exception):
    pass


def run(job):
    """Run one job, and save its first step's gradients beside its output folder.

    A job holds `run_training`'s arguments, and may have three more keys. `stop_after` interrupts it
    after that step. With `kill_rank` as well, that rank is killed there instead, but only once.
    `min_parameters_to_shard_by_layer` replaces the constant of that name, and is 0 by default.
    """
    job = dict(job)
    stop_after = job.pop("stop_after", None)
    kill_rank = job.pop("kill_rank", None)
    min_parameters = job.pop("min_parameters_to_shard_by_layer", 0)
    collect_gradients = Optimizer.collect_gradients
    gradients = {}

    def collect_and_keep_gradients(self):
        norm = collect_gradients(self)
        if not gradients:
            for name, shard in self._trainable_parameters.items():
                gradient = self._strategy.to_dtensor(name, shard.grad)
                if hasattr(gradient, "full_tensor"):
                    gradient = gradient.full_tensor()
                gradients[name] = gradient.clone()
        return norm

    def interrupt(metrics):
        if metrics["step"] != stop_after:
            return
        if kill_rank is None:
            raise StopTraining
        marker = Path(f"{job['out']}.killed")
        if os.environ["RANK"] == str(kill_rank) and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)

    with (
        patch.object(Optimizer, "collect_gradients", collect_and_keep_gradients),
        # This keeps the compute in float32 with quantised weights too.
        patch("moekit.training.memory.has_fast_bf16", lambda: False),
        patch("moekit.distributed.fsdp.MIN_PARAMETERS_TO_SHARD_BY_LAYER", min_parameters),
        suppress(StopTraining),
    ):
        run_training(job.pop("task"), callbacks=[interrupt], **job)
    if os.environ.get("RANK", "0") == "0":
        torch.save(gradients, f"{job['out']}.gradients")


if __name__ == "__main__":
    for each in json.loads(Path(sys.argv[1]).read_text()):
        run(each)
