"""The loop: steps, held-out scores and checkpoints, from wherever the folder left off."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import torch

from moekit import console
from moekit.errors import MoekitError
from moekit.parallel.spread import Spread
from moekit.training.folder import RunFolder
from moekit.training.learner import AdapterOnly, WholeModel
from moekit.training.optimiser import Optimiser
from moekit.training.packing import tokens_of
from moekit.training.plan import Plan
from moekit.training.progress import Progress, TensorBoard, scores
from moekit.training.settings import DpoSettings
from moekit.training.trainer import Measures, Preference, Trainer

Callback = Callable[[dict[str, Any]], object]

SAVE_SECONDS = 60
SAVING_SHARE = 0.05
"""Checkpoints come less often where they would take more of the time than this."""


class Run:
    def __init__(self, plan: Plan, folder: RunFolder) -> None:
        self._plan, self._folder, s, footing = plan, folder, plan.settings, plan.footing
        ops = footing.back_end()
        self._ranks, self._spread = plan.ranks, Spread()
        if plan.ranks.count > 1:
            from moekit.parallel.mesh import Mesh

            self._spread = Mesh(plan.ranks, s.expert_parallel, ops.device, s.timeout)
        kind = WholeModel if s.full else AdapterOnly
        self._learner = kind(plan.origin, s, footing.weights, ops, self._spread)
        model = self._learner.model
        self._trainer = Trainer(
            model, ops, plan.balance, footing.micro_batch_tokens, footing.recompute, self._spread
        )
        decay = 0.1 * plan.origin.is_new if s.weight_decay is None else s.weight_decay
        self._optimiser = Optimiser(
            self._spread, decay, 0.95 if plan.task == "train" else 0.999, s.clip
        )
        self._beta = s.beta if isinstance(s, DpoSettings) else None
        self._reference = torch.full((len(plan.examples.store) * bool(self._beta), 2), torch.nan)
        self._state = self._optimiser.state() | {"reference": self._reference}
        self._done = self._saved = 0
        self._save_at = time.monotonic() + SAVE_SECONDS

    def complete(self, callbacks: Sequence[Callback]) -> dict[str, Any]:
        plan, folder = self._plan, self._folder
        if (saved := folder.restore(self._state)) is None:
            self._begin()
        else:
            self._done = self._saved = saved
            console.note(f"Resuming after step {saved:,}.")
        folder.forget_after(self._done)
        steps, progress = plan.schedule.steps, Progress(plan.origin.config, plan.schedule.steps)
        with ExitStack() as stack:
            reports: list[Callback] = [progress, *callbacks]
            if self._ranks.is_leader:
                reports.insert(
                    0, stack.enter_context(closing(TensorBoard(folder.path, self._done + 1)))
                )
            # Ranks get a signal at different moments, and must all stop at the same one.
            caught = stack.enter_context(_uninterrupted()) if self._ranks.count > 1 else []
            try:
                while self._done < steps:
                    if self._ranks.any(bool(caught)):
                        raise KeyboardInterrupt
                    metrics = self._step(self._done + 1)
                    for report in reports:
                        report(metrics)
            except KeyboardInterrupt:
                if self._optimiser.is_finite():
                    self._save()
                console.note(f"Stopped. The same command resumes after step {self._saved:,}.")
                raise
        self._require_finite(self._optimiser.is_finite(), "A weight", steps)
        self._learner.write(plan.balance, folder.path)
        last = {name: value for name, value in folder.last_metrics().items() if "load" not in name}
        result = {"out": str(folder.path), **last, "before": folder.record["before"]}
        folder.finish(result)
        return result

    def _begin(self) -> None:
        if self._beta:
            self._score_references()
        before = self._held_out()
        self._folder.note(before=before)
        if before:
            console.note(f"At the start: {scores(before)}")

    def _score_references(self) -> None:
        """In the first epoch's own batches, so that the first step's margins are exactly zero."""
        plan = self._plan
        batches = [plan.held_out, *map(plan.step, range(1, plan.schedule.steps + 1))]
        with console.progress(
            "Scoring the pairs with the reference model", len(batches)
        ) as advance:
            for indices in batches:
                if new := [index for index in indices if self._reference[index, 0].isnan()]:
                    pairs = [plan.examples[index] for index in new]
                    self._reference[new] = self._trainer.log_probabilities(pairs).cpu()
                advance(1)

    def _step(self, step: int) -> dict[str, Any]:
        plan, began = self._plan, time.perf_counter()
        indices, rate = plan.step(step), plan.schedule.rate(step)
        examples, seed = (
            [plan.examples[index] for index in indices],
            plan.settings.seed << 32 | step,
        )
        measures = self._trainer.gradients(examples, self._preference(indices), seed)
        measures["grad_norm"] = self._optimiser.take_gradients()
        metrics, tokens = _plain(measures), sum(map(tokens_of, examples))
        self._require_finite(
            math.isfinite(metrics["loss"] + metrics["grad_norm"]), "The loss", step
        )
        seconds = time.perf_counter() - began

        # Only weights that have just given a finite loss replace the last checkpoint.
        every = plan.settings.save_every
        if self._done % every == 0 if every else self._ranks.any(time.monotonic() > self._save_at):
            self._save()
        with _uninterrupted():
            began = time.perf_counter()
            self._optimiser.update(rate, measures["grad_norm"])
            if "load" in measures:
                self._trainer.balancer.move_biases(measures["load"])
            speed = tokens / (seconds + time.perf_counter() - began)
            metrics = {"step": step, **metrics, "lr": rate, "tokens": tokens}
            metrics["tokens_per_second"] = round(speed, 1)
            if step % plan.eval_every == 0 or step == plan.schedule.steps:
                metrics |= self._held_out()
                self._require_finite(math.isfinite(metrics.get("eval_loss", 0)), "The loss", step)
            self._folder.log(metrics)
            self._done = step
        return metrics

    def _held_out(self) -> dict[str, Any]:
        if not (indices := self._plan.held_out):
            return {}
        examples = [self._plan.examples[index] for index in indices]
        measures = self._trainer.evaluate(examples, self._preference(indices))
        return {f"eval_{name}": value for name, value in _plain(measures).items()}

    def _preference(self, indices: list[int]) -> Preference | None:
        return Preference(self._beta, self._reference[indices]) if self._beta else None

    def _save(self) -> None:
        began = time.monotonic()
        self._folder.save(self._done, self._state)
        self._saved, now = self._done, time.monotonic()
        self._save_at = now + max(SAVE_SECONDS, (now - began) / SAVING_SHARE)

    def _require_finite(self, is_finite: bool, what: str, step: int) -> None:
        if not is_finite:
            kept = f" The checkpoint of step {self._saved:,} is untouched." * bool(self._saved)
            raise MoekitError(
                f"{what} is not finite at step {step:,}.{kept} Use a lower --lr, and another --out."
            )


def _plain(measures: Measures) -> dict[str, Any]:
    return {name: (v.long() if v.ndim else v).tolist() for name, v in measures.items()}


@contextmanager
def _uninterrupted() -> Iterator[list[Any]]:
    """Ctrl-C waits until the end, since a step that is half applied could not be resumed."""
    usual, caught = signal.getsignal(signal.SIGINT), list[Any]()
    if threading.current_thread() is not threading.main_thread() or not callable(usual):
        yield caught
        return
    signal.signal(signal.SIGINT, lambda *arguments: caught.append(arguments))
    try:
        yield caught
    finally:
        signal.signal(signal.SIGINT, usual)
    if caught:
        usual(*caught[0])
