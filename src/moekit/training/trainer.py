"""The loop: steps, held-out scores and checkpoints, from wherever the folder left off."""

import logging
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import torch

from moekit.distributed.single_device import SingleDevice
from moekit.errors import MoekitError
from moekit.model.transformer import parameter_specs
from moekit.training.args import DpoArgs
from moekit.training.loggers import ProgressLogger, TensorBoardLogger, format_metrics
from moekit.training.loss import DpoInputs, LossComputer, MetricTensors
from moekit.training.optimizer import Optimizer
from moekit.training.packing import count_tokens
from moekit.training.plan import TrainingPlan
from moekit.training.run_folder import RunFolder
from moekit.training.trainable_model import FullTrainableModel, LoraTrainableModel
from moekit.utils import console

logger = logging.getLogger(__name__)

Callback = Callable[[dict[str, Any]], object]

SAVE_SECONDS = 60
SAVING_SHARE = 0.05
"""Checkpoints come less often where they would take more of the time than this."""


class Trainer:
    def __init__(self, plan: TrainingPlan, folder: RunFolder) -> None:
        self._plan, self._folder, s, footing = plan, folder, plan.args, plan.memory_plan
        ops = footing.build_ops()
        self._ranks, self._spread = plan.dist_context, SingleDevice()
        if plan.dist_context.world_size > 1:
            from moekit.distributed.fsdp import FsdpStrategy

            self._spread = FsdpStrategy(plan.dist_context, s.expert_parallel, ops.device, s.timeout)
        kind = FullTrainableModel if s.full else LoraTrainableModel
        self._learner = kind(plan.base_model, s, footing.weights, ops, self._spread)
        model = self._learner.model
        self._trainer = LossComputer(
            model,
            ops,
            plan.aux_loss_config,
            footing.micro_batch_tokens,
            footing.recompute,
            self._spread,
        )
        decay = 0.1 * plan.base_model.is_from_scratch if s.weight_decay is None else s.weight_decay
        self._optimiser = Optimizer(
            self._spread, decay, 0.95 if plan.task == "train" else 0.999, s.clip
        )
        self._beta = s.beta if isinstance(s, DpoArgs) else None
        self._reference = torch.full((len(plan.dataset.store) * bool(self._beta), 2), torch.nan)
        self._state = self._optimiser.state_dict() | {"reference": self._reference}
        self._done = self._saved = 0
        self._save_at = time.monotonic() + SAVE_SECONDS

    def train(self, callbacks: Sequence[Callback]) -> dict[str, Any]:
        plan, folder = self._plan, self._folder
        specs = parameter_specs(plan.base_model.config)
        if (saved := folder.load_checkpoint(self._state, specs)) is None:
            self._begin()
        else:
            self._done = self._saved = saved
            logger.info(f"Resuming after step {saved:,}.")
        folder.truncate_metrics(self._done)
        steps, progress = (
            plan.lr_schedule.num_steps,
            ProgressLogger(plan.base_model.config, plan.lr_schedule.num_steps),
        )
        with ExitStack() as stack:
            reports: list[Callback] = [progress, *callbacks]
            if self._ranks.is_main:
                reports.insert(
                    0, stack.enter_context(closing(TensorBoardLogger(folder.path, self._done + 1)))
                )
            # Ranks get a signal at different moments, and must all stop at the same one.
            caught = stack.enter_context(_uninterrupted()) if self._ranks.world_size > 1 else []
            try:
                while self._done < steps:
                    if self._ranks.any_rank(bool(caught)):
                        raise KeyboardInterrupt
                    metrics = self._step(self._done + 1)
                    for report in reports:
                        report(metrics)
            except KeyboardInterrupt:
                if self._optimiser.has_finite_weights():
                    self._save()
                logger.info(f"Stopped. The same command resumes after step {self._saved:,}.")
                raise
        self._require_finite(self._optimiser.has_finite_weights(), "A weight", steps)
        self._learner.save(plan.aux_loss_config, folder.path)
        last = {
            name: value for name, value in folder.read_last_metrics().items() if "load" not in name
        }
        result = {"out": str(folder.path), **last, "before": folder.run_info["before"]}
        folder.finish(result)
        return result

    def _begin(self) -> None:
        if self._beta:
            self._score_references()
        before = self._held_out()
        self._folder.update_run_info(before=before)
        if before:
            logger.info(f"At the start: {format_metrics(before)}")

    def _score_references(self) -> None:
        """In the first epoch's own batches, so that the first step's margins are exactly zero."""
        plan = self._plan
        batches = [
            plan.eval_indices,
            *map(plan.get_batch_indices, range(1, plan.lr_schedule.num_steps + 1)),
        ]
        with console.progress_bar(
            "Scoring the pairs with the reference model", len(batches)
        ) as advance:
            for indices in batches:
                if new := [index for index in indices if self._reference[index, 0].isnan()]:
                    pairs = [plan.dataset[index] for index in new]
                    self._reference[new] = self._trainer.compute_logprobs(pairs).cpu()
                advance(1)

    def _step(self, step: int) -> dict[str, Any]:
        plan, began = self._plan, time.perf_counter()
        indices, rate = plan.get_batch_indices(step), plan.lr_schedule.get_lr(step)
        examples, seed = (
            [plan.dataset[index] for index in indices],
            plan.args.seed << 32 | step,
        )
        measures = self._trainer.forward_backward(examples, self._preference(indices), seed)
        measures["grad_norm"] = self._optimiser.collect_gradients()
        metrics, tokens = _plain(measures), sum(map(count_tokens, examples))
        self._require_finite(
            math.isfinite(metrics["loss"] + metrics["grad_norm"]), "The loss", step
        )
        seconds = time.perf_counter() - began

        # Only weights that have just given a finite loss replace the last checkpoint.
        every = plan.args.save_every
        if (
            self._done % every == 0
            if every
            else self._ranks.any_rank(time.monotonic() > self._save_at)
        ):
            self._save()
        with _uninterrupted():
            began = time.perf_counter()
            self._optimiser.step(rate, measures["grad_norm"])
            if "load" in measures:
                self._trainer.load_balancer.update_router_biases(measures["load"])
            speed = tokens / (seconds + time.perf_counter() - began)
            metrics = {"step": step, **metrics, "lr": rate, "tokens": tokens}
            metrics["tokens_per_second"] = round(speed, 1)
            if step % plan.eval_every == 0 or step == plan.lr_schedule.num_steps:
                metrics |= self._held_out()
                self._require_finite(math.isfinite(metrics.get("eval_loss", 0)), "The loss", step)
            self._folder.log_metrics(metrics)
            self._done = step
        return metrics

    def _held_out(self) -> dict[str, Any]:
        if not (indices := self._plan.eval_indices):
            return {}
        examples = [self._plan.dataset[index] for index in indices]
        measures = self._trainer.evaluate(examples, self._preference(indices))
        return {f"eval_{name}": value for name, value in _plain(measures).items()}

    def _preference(self, indices: list[int]) -> DpoInputs | None:
        return DpoInputs(self._beta, self._reference[indices]) if self._beta else None

    def _save(self) -> None:
        began = time.monotonic()
        self._folder.save_checkpoint(self._done, self._state)
        self._saved, now = self._done, time.monotonic()
        self._save_at = now + max(SAVE_SECONDS, (now - began) / SAVING_SHARE)

    def _require_finite(self, is_finite: bool, what: str, step: int) -> None:
        if not is_finite:
            kept = f" The checkpoint of step {self._saved:,} is untouched." * bool(self._saved)
            raise MoekitError(
                f"{what} is not finite at step {step:,}.{kept} Use a lower --lr, and another --out."
            )


def _plain(measures: MetricTensors) -> dict[str, Any]:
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
