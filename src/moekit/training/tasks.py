"""`train`, `sft` and `dpo`.

Each takes its command's options as keywords, calls each of `callbacks` with every step's metrics,
and returns the last step's. With `dry_run`, it returns what it would do.
"""

import atexit
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

import torch

from moekit import console, hardware
from moekit.errors import MoekitError, needing_extra
from moekit.parallel.ranks import Ranks, explaining_loss, leave
from moekit.text.columns import Columns
from moekit.training.data import corpora_of
from moekit.training.folder import RunFolder
from moekit.training.memory import keeping_freed_memory
from moekit.training.plan import Plan
from moekit.training.run import Callback, Run
from moekit.training.settings import KINDS, Settings, checked, gather

Out = str | os.PathLike[str] | None


def train(data: Any = None, out: Out = None, **options: Any) -> dict[str, Any]:
    """Pre-train a new model on text, or go on with the one given as `model`."""
    return perform("train", data=data, out=out, **options)


def sft(data: Any = None, out: Out = None, **options: Any) -> dict[str, Any]:
    """Tune a model on the assistant's part of conversations."""
    return perform("sft", data=data, out=out, **options)


def dpo(data: Any = None, out: Out = None, **options: Any) -> dict[str, Any]:
    """Tune a model towards chosen answers, and away from rejected ones."""
    return perform("dpo", data=data, out=out, **options)


def perform(
    task: str, *, callbacks: Sequence[Callback] = (), dry_run: bool = False, **given: Any
) -> dict[str, Any]:
    values = gather(given)
    data, eval_data, out = (values.pop(name, None) for name in ("data", "eval_data", "out"))
    columns = Columns.of(values.pop("columns", None), values.pop("ignore_columns", None))
    settings = checked(KINDS[task], values)
    if data is None or (out is None and not dry_run):
        raise MoekitError(f"{task} needs {'--data FILE' if data is None else '--out DIR'}. Add it.")
    if not isinstance(out, str | os.PathLike | None):
        raise MoekitError(f"out is {out!r:.40}. Give the name of a folder.")
    training = corpora_of(data, columns, for_training=True)
    scoring = [] if eval_data is None else corpora_of(eval_data, columns, for_training=False)
    for corpus in training:
        corpus.reader.source.keep_out(each.data for each in scoring)
    with explaining_loss():
        ranks = _joined(settings)
        if dry_run:
            return Plan(task, settings, training, scoring, datetime.now(), ranks).facts()

        with needing_extra("train"):
            import tensorboard  # noqa: F401
        assert out is not None
        folder = RunFolder(Path(out).expanduser(), ranks)
        folder.require_same(identity := {"task": task, **settings.identity()})
        # Templates write the date, so a run that resumes another day keeps the first.
        date = datetime.fromisoformat(folder.record["date"]) if folder.record else datetime.now()
        # So with `auto`'s choice, which depends on the memory that is free.
        settings = replace(settings, weights=folder.record.get("weights", settings.weights))
        # Runs from before this was recorded keep the token ids that they began with.
        exact = folder.record.get("identity", {"exact_prompts": True}).get("exact_prompts", False)
        identity["exact_prompts"] = exact
        plan = Plan(task, settings, training, scoring, ranks.leaders(date), ranks, exact)
        return _carry_out(plan, folder, identity, callbacks)


def _joined(settings: Settings) -> Ranks:
    ranks, parallel = Ranks.from_environment(), settings.expert_parallel
    if ranks.count % parallel:
        raise MoekitError(
            f"--expert-parallel {parallel} does not divide {ranks.count} rank(s). "
            f"Start them with: torchrun --nproc-per-node {parallel} -m moekit …"
        )
    if ranks.count > 1:
        ranks.join(ranks.take_gpu(settings.device), settings.timeout)
        atexit.register(leave)
    return ranks


def _carry_out(
    plan: Plan, folder: RunFolder, identity: Mapping[str, Any], callbacks: Sequence[Callback]
) -> dict[str, Any]:
    footing = plan.footing
    if not footing.fits and "result" not in folder.record:
        raise footing.shortage()
    identity = {**identity, "model": plan.origin.fingerprint, "data": plan.examples.fingerprint}
    identity["checksum"] = plan.origin.checksum
    agreed = json.dumps([identity, footing.weights, str(footing.dtype)])
    if len(set(plan.ranks.everyones(agreed))) > 1:
        raise MoekitError(
            "The ranks differ in their settings, data, model or kind of processor. "
            "Give each the same command and files, and the same --weights."
        )
    with folder.claimed():
        folder.require_same(identity)
        if "result" in folder.record:
            console.note(f"{folder.path} holds this run, which has finished.")
            return dict(folder.record["result"])
        console.note(
            f"Training {plan.origin.trained:,} parameters for {plan.schedule.steps:,} steps: "
            f"{footing}; {len(plan.held_out):,} examples held out"
        )
        try:
            with (
                _computing(
                    plan.settings.threads or hardware.usable_cores() // plan.ranks.neighbours
                ),
                footing.gpu.current() if footing.gpu else nullcontext(),
            ):
                run = Run(plan, folder)
                folder.note(date=plan.date.isoformat(), weights=footing.weights, identity=identity)
                return run.complete(callbacks)
        except torch.OutOfMemoryError as error:
            raise footing.shortage() from error


@contextmanager
def _computing(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(max(count, 1))
    try:
        with torch.enable_grad(), keeping_freed_memory():
            yield
    finally:
        torch.set_num_threads(before)
