"""The training entry points: `train`, `sft` and `dpo`.

Each takes its command's options as keywords, calls each of `callbacks` with every step's metrics,
and returns the last step's metrics. With `dry_run`, it returns a summary of the plan instead.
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
from moekit.training.dataset import Corpus, parse_corpora
from moekit.training.memory import retain_freed_memory
from moekit.training.plan import TrainingPlan
from moekit.training.run_folder import RunFolder
from moekit.training.trainer import Callback, Trainer
from moekit.utils import hardware

logger = logging.getLogger(__name__)

OutputPath = str | os.PathLike[str] | None


def train(data: Any = None, out: OutputPath = None, **options: Any) -> dict[str, Any]:
    """Pre-train a new model on text, or continue pre-training the one given as `model`."""
    return run_training("train", data=data, out=out, **options)


def sft(data: Any = None, out: OutputPath = None, **options: Any) -> dict[str, Any]:
    """Run supervised fine-tuning (SFT) on the assistant's turns of conversations."""
    return run_training("sft", data=data, out=out, **options)


def dpo(data: Any = None, out: OutputPath = None, **options: Any) -> dict[str, Any]:
    """Run direct preference optimisation (DPO) on pairs of chosen and rejected answers."""
    return run_training("dpo", data=data, out=out, **options)


def run_training(
    task: str, *, callbacks: Sequence[Callback] = (), dry_run: bool = False, **options: Any
) -> dict[str, Any]:
    """Start or resume a run of `task`, which is `train`, `sft` or `dpo`."""
    options = resolve_options(options)
    data = options.pop("data", None)
    eval_data = options.pop("eval_data", None)
    out = options.pop("out", None)
    columns = ColumnOptions.from_options(
        options.pop("columns", None), options.pop("ignore_columns", None)
    )
    args = validate_args(ARGS_BY_TASK[task], options)
    if data is None:
        raise MoekitError(f"{task} needs --data FILE. Add it.")
    if out is None and not dry_run:
        raise MoekitError(f"{task} needs --out DIR. Add it.")
    if not isinstance(out, str | os.PathLike | None):
        raise MoekitError(f"out is {out!r:.40}. Give the name of a folder.")

    corpora = parse_corpora(data, columns, for_training=True)
    eval_corpora: list[Corpus] = []
    if eval_data is not None:
        eval_corpora = parse_corpora(eval_data, columns, for_training=False)
    for corpus in corpora:
        corpus.reader.source.exclude(eval_corpus.data for eval_corpus in eval_corpora)

    with explain_lost_rank():
        dist_context = _init_distributed(args)
        if dry_run:
            plan = TrainingPlan(task, args, corpora, eval_corpora, datetime.now(), dist_context)
            return plan.summarize()

        with require_extra("train"):
            import tensorboard  # noqa: F401
        assert out is not None
        folder = RunFolder(Path(out).expanduser(), dist_context)
        identity = {"task": task, **args.get_run_identity()}
        folder.check_same_run(identity)

        # A resumed run keeps what it cannot derive again: the date, which chat templates write,
        # and the format that `auto` chose, which depends on the free memory.
        stored = folder.run_info
        date = datetime.fromisoformat(stored["date"]) if stored else datetime.now()
        date = dist_context.broadcast(date)
        args = replace(args, weights=stored.get("weights", args.weights))
        # A run whose identity lacks this key keeps the token ids that it began with.
        exact_prompts = "identity" not in stored or stored["identity"].get("exact_prompts", False)
        identity["exact_prompts"] = exact_prompts

        plan = TrainingPlan(task, args, corpora, eval_corpora, date, dist_context, exact_prompts)
        return _execute_plan(plan, folder, identity, callbacks)


def _init_distributed(args: TrainingArgs) -> DistributedContext:
    """Join the process group, if torchrun has started several ranks."""
    dist_context = DistributedContext.from_environment()
    if dist_context.world_size % args.expert_parallel:
        raise MoekitError(
            f"--expert-parallel {args.expert_parallel} does not divide {dist_context.world_size} "
            f"rank(s). Start them with: torchrun --nproc-per-node {args.expert_parallel} "
            "-m moekit …"
        )
    if dist_context.world_size > 1:
        dist_context.init_process_group(claim_rank_gpu(dist_context, args.device), args.timeout)
        atexit.register(destroy_process_group)
    return dist_context


def _execute_plan(
    plan: TrainingPlan,
    folder: RunFolder,
    identity: Mapping[str, Any],
    callbacks: Sequence[Callback],
) -> dict[str, Any]:
    """Check that the ranks and the folder agree on the run, and then train unless it is done."""
    memory_plan = plan.memory_plan
    if not memory_plan.fits and "result" not in folder.run_info:
        raise memory_plan.make_oom_error()
    identity = {
        **identity,
        "model": plan.base_model.fingerprint,
        "data": plan.dataset.fingerprint,
        "checksum": plan.base_model.checksum,
    }
    description = json.dumps([identity, memory_plan.weights, str(memory_plan.dtype)])
    if len(set(plan.dist_context.all_gather(description))) > 1:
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
            f"Training {plan.base_model.num_trainable_parameters:,} parameters for "
            f"{plan.lr_schedule.num_steps:,} steps: {memory_plan}; "
            f"{len(plan.eval_indices):,} examples held out"
        )
        num_threads = (
            plan.args.threads or hardware.usable_cores() // plan.dist_context.local_world_size
        )
        try:
            with (
                _training_mode(num_threads),
                memory_plan.gpu.device_guard() if memory_plan.gpu else nullcontext(),
            ):
                trainer = Trainer(plan, folder)
                folder.update_run_info(
                    date=plan.date.isoformat(), weights=memory_plan.weights, identity=identity
                )
                return trainer.train(callbacks)
        except torch.OutOfMemoryError as error:
            raise memory_plan.make_oom_error() from error


@contextmanager
def _training_mode(num_threads: int) -> Iterator[None]:
    """Set torch's thread count, autograd and the allocator for training, and restore them after."""
    previous_num_threads = torch.get_num_threads()
    torch.set_num_threads(max(num_threads, 1))
    try:
        with torch.enable_grad(), retain_freed_memory():
            yield
    finally:
        torch.set_num_threads(previous_num_threads)
