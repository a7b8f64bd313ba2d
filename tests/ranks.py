"""What each rank runs: some jobs in turn, which spares starting the ranks for each.

torchrun --nproc-per-node 2 ranks.py JOBS.json
"""

import json
import os
import sys
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import torch

from moekit.training.api import run_training
from moekit.training.optimizer import Optimizer


class Stop(Exception):
    pass


def run(job):
    """Leaves the first step's gradients beside the run's folder."""
    job, take, gradients = dict(job), Optimizer.collect_gradients, {}
    stop_after, killed = job.pop("stop_after", None), job.pop("killed", None)

    def taking(self):
        norm = take(self)
        for name, part in self._trainable_parameters.items() if not gradients else ():
            whole = self._strategy.to_dtensor(name, part.grad)
            gradients[name] = (whole.full_tensor() if hasattr(whole, "full_tensor") else whole) + 0
        return norm

    def stop(metrics):
        if metrics["step"] == stop_after and killed is None:
            raise Stop
        mark = Path(f"{job['out']}.killed")
        if (
            metrics["step"] == stop_after
            and os.environ["RANK"] == str(killed)
            and not mark.exists()
        ):
            mark.touch()
            os.kill(os.getpid(), 9)

    with (
        patch.object(Optimizer, "collect_gradients", taking),
        patch("moekit.training.memory.has_fast_bf16", lambda: False),  # float32 over blocks too
        patch("moekit.distributed.fsdp.MIN_PARAMETERS_TO_SHARD_BY_LAYER", job.pop("small", 0)),
        suppress(Stop),
    ):
        run_training(job.pop("task"), callbacks=[stop], **job)
    if os.environ.get("RANK", "0") == "0":
        torch.save(gradients, f"{job['out']}.gradients")


if __name__ == "__main__":
    for each in json.loads(Path(sys.argv[1]).read_text()):
        run(each)
