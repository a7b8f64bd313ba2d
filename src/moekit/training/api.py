"""`train`, `sft` and `dpo`.

Each takes its command's options as keywords, calls each of `callbacks` with every step's metrics,
and returns the last step's. With `dry_run`, it returns what it would do.
"""

import atexit
import json
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

import torch

from moekit.data.columns import ColumnOptions
from moekit.distributed.group import DistributedContext, destroy_process_group, explain_lost_rank
from moekit.engine.memory import claim_rank_gpu
from moekit.errors import MoekitError, require_extra
from moekit.training.args import ARGS_BY_TASK, TrainingArgs, resolve_options, validate_args
from moekit.training.dataset import parse_corpora
from moekit.training.memory import retain_freed_memory
from moekit.training.plan import TrainingPlan
from moekit.training.run_folder import RunFolder
from moekit.training.trainer import Callback, Trainer
from moekit.utils import hardware

logger = logging.getLogger(__name__)

Out = str | os.PathLike[str] | None


def train(data: Any = None, out: Out = None, **options: Any) -> dict[str, Any]:
    """Pre-train a new model on text, or go on with the one given as `model`."""
    return run_training("train", data=data, out=out, **options)


def sft(data: Any = None, out: Out = None, **options: Any) -> dict[str, Any]:
    """Tune a model on the assistant's part of conversations."""
    return run_training("sft", data=data, out=out, **options)


def dpo(data: Any = None, out: Out = None, **options: Any) -> dict[str, Any]:
    """Tune a model towards chosen answers, and away from rejected ones."""
    return run_training("dpo", data=data, out=out, **options)


def run_training(
    task: str, *, callbacks: Sequence[Callback] = (), dry_run: bool = False, **given: Any
) -> dict[str, Any]:
    values = resolve_options(given)
    data, eval_data, out = (values.pop(name, None) for name in ("data", "eval_data", "out"))
    columns = ColumnOptions.from_options(
        values.pop("columns", None), values.pop("ignore_columns", None)
    )
    settings = validate_args(ARGS_BY_TASK[task], values)
    if data is None or (out is None and not dry_run):
        raise MoekitError(f"{task} needs {'--data FILE' if data is None else '--out DIR'}. Add it.")
    if not isinstance(out, str | os.PathLike | None):
        raise MoekitError(f"out is {out!r:.40}. Give the name of a folder.")
    training = parse_corpora(data, columns, for_training=True)
    scoring = [] if eval_data is None else parse_corpora(eval_data, columns, for_training=False)
    for corpus in training:
        corpus.reader.source.exclude(each.data for each in scoring)
    with explain_lost_rank():
        ranks = _joined(settings)
        if dry_run:
            return TrainingPlan(
                task, settings, training, scoring, datetime.now(), ranks
            ).summarize()

        with require_extra("train"):
            import tensorboard  # noqa: F401
        assert out is not None
        folder = RunFolder(Path(out).expanduser(), ranks)
        folder.check_same_run(identity := {"task": task, **settings.get_run_identity()})
        # Templates write the date, so a run that resumes another day keeps the first.
        date = (
            datetime.fromisoformat(folder.run_info["date"]) if folder.run_info else datetime.now()
        )
        # So with `auto`'s choice, which depends on the memory that is free.
        settings = replace(settings, weights=folder.run_info.get("weights", settings.weights))
        # Runs from before this was recorded keep the token ids that they began with.
        exact = folder.run_info.get("identity", {"exact_prompts": True}).get("exact_prompts", False)
        identity["exact_prompts"] = exact
        plan = TrainingPlan(task, settings, training, scoring, ranks.broadcast(date), ranks, exact)
        return _carry_out(plan, folder, identity, callbacks)


def _joined(settings: TrainingArgs) -> DistributedContext:
    ranks, parallel = DistributedContext.from_environment(), settings.expert_parallel
    if ranks.world_size % parallel:
        raise MoekitError(
            f"--expert-parallel {parallel} does not divide {ranks.world_size} rank(s). "
            f"Start them with: torchrun --nproc-per-node {parallel} -m moekit …"
        )
    if ranks.world_size > 1:
        ranks.init_process_group(claim_rank_gpu(ranks, settings.device), settings.timeout)
        atexit.register(destroy_process_group)
    return ranks


def _carry_out(
    plan: TrainingPlan,
    folder: RunFolder,
    identity: Mapping[str, Any],
    callbacks: Sequence[Callback],
) -> dict[str, Any]:
    footing = plan.memory_plan
    if not footing.fits and "result" not in folder.run_info:
        raise footing.make_oom_error()
    identity = {**identity, "model": plan.base_model.fingerprint, "data": plan.dataset.fingerprint}
    identity["checksum"] = plan.base_model.checksum
    agreed = json.dumps([identity, footing.weights, str(footing.dtype)])
    if len(set(plan.dist_context.all_gather(agreed))) > 1:
        raise MoekitError(
            "The ranks differ in their settings, data, model or kind of processor. "
            "Give each the same command and files, and the same --weights."
        )
    with folder.lock():
        folder.check_same_run(identity)
        if "result" in folder.run_info:
            logger.info(f"{folder.path} holds this run, which has finished.")
            return dict(folder.run_info["result"])
        logger.info(
            f"Training {plan.base_model.num_trainable_parameters:,} parameters for {plan.lr_schedule.num_steps:,} steps: "
            f"{footing}; {len(plan.eval_indices):,} examples held out"
        )
        try:
            with (
                _computing(
                    plan.args.threads
                    or hardware.usable_cores() // plan.dist_context.local_world_size
                ),
                footing.gpu.device_guard() if footing.gpu else nullcontext(),
            ):
                run = Trainer(plan, folder)
                folder.update_run_info(
                    date=plan.date.isoformat(), weights=footing.weights, identity=identity
                )
                return run.train(callbacks)
        except torch.OutOfMemoryError as error:
            raise footing.make_oom_error() from error


@contextmanager
def _computing(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(max(count, 1))
    try:
        with torch.enable_grad(), retain_freed_memory():
            yield
    finally:
        torch.set_num_threads(before)
