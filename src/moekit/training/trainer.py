"""The training loop: optimiser steps, evaluation, checkpoints and resuming."""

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

SAVE_INTERVAL_SECONDS = 60
MAX_SAVE_TIME_FRACTION = 0.05
"""Checkpoints are saved less often if they would take more of the run's time than this."""


class Trainer:
    """Carries out a `TrainingPlan`, starting from the folder's checkpoint if it has one."""

    def __init__(self, plan: TrainingPlan, folder: RunFolder) -> None:
        self._plan = plan
        self._folder = folder
        self._dist_context = plan.dist_context
        args = plan.args
        memory_plan = plan.memory_plan

        ops = memory_plan.build_ops()
        strategy = SingleDevice()
        if plan.dist_context.world_size > 1:
            from moekit.distributed.fsdp import FsdpStrategy

            strategy = FsdpStrategy(
                plan.dist_context, args.expert_parallel, ops.device, args.timeout
            )
        model_class = FullTrainableModel if args.full else LoraTrainableModel
        self._trainable = model_class(plan.base_model, args, memory_plan.weights, ops, strategy)
        self._loss_computer = LossComputer(
            self._trainable.model,
            ops,
            plan.aux_loss_config,
            memory_plan.micro_batch_tokens,
            memory_plan.recompute,
            strategy,
        )

        weight_decay = args.weight_decay
        if weight_decay is None:
            weight_decay = 0.1 if plan.base_model.is_from_scratch else 0.0
        beta2 = 0.95 if plan.task == "train" else 0.999
        self._optimizer = Optimizer(strategy, weight_decay, beta2, args.clip)

        self._dpo_beta = args.beta if isinstance(args, DpoArgs) else None
        num_pairs = len(plan.dataset.store) if self._dpo_beta else 0
        self._reference_logprobs = torch.full((num_pairs, 2), torch.nan)

        self._state = self._optimizer.state_dict() | {"reference": self._reference_logprobs}
        self._completed_steps = 0
        self._saved_step = 0
        self._next_save_time = time.monotonic() + SAVE_INTERVAL_SECONDS

    def train(self, callbacks: Sequence[Callback]) -> dict[str, Any]:
        """Run the remaining steps, save the model, and return the last step's metrics."""
        plan = self._plan
        folder = self._folder
        saved_step = folder.load_checkpoint(self._state, parameter_specs(plan.base_model.config))
        if saved_step is None:
            self._prepare_new_run()
        else:
            self._completed_steps = self._saved_step = saved_step
            logger.info(f"Resuming after step {saved_step:,}.")
        folder.truncate_metrics(self._completed_steps)

        self._run_steps(callbacks)

        self._check_finite(self._optimizer.has_finite_weights(), "A weight", self._completed_steps)
        self._trainable.save(plan.aux_loss_config, folder.path)
        metrics = folder.read_last_metrics()
        metrics.pop("load", None)
        metrics.pop("device_load", None)
        result = {"out": str(folder.path), **metrics, "before": folder.run_info["before"]}
        folder.finish(result)
        return result

    def _prepare_new_run(self) -> None:
        if self._dpo_beta:
            self._compute_reference_logprobs()
        initial_metrics = self._evaluate()
        self._folder.update_run_info(before=initial_metrics)
        if initial_metrics:
            logger.info(f"At the start: {format_metrics(initial_metrics)}")

    def _compute_reference_logprobs(self) -> None:
        """Score each pair with the starting model, which is DPO's reference model.

        This uses the run's own batches, so that the first step's margins are exactly zero.
        """
        plan = self._plan
        steps = range(1, plan.lr_schedule.num_steps + 1)
        batches = [plan.eval_indices, *map(plan.get_batch_indices, steps)]
        logprobs = self._reference_logprobs
        description = "Scoring the pairs with the reference model"
        with console.progress_bar(description, len(batches)) as advance:
            for indices in batches:
                if unscored := [index for index in indices if logprobs[index, 0].isnan()]:
                    pairs = [plan.dataset[index] for index in unscored]
                    logprobs[unscored] = self._loss_computer.compute_logprobs(pairs).cpu()
                advance(1)

    def _run_steps(self, user_callbacks: Sequence[Callback]) -> None:
        """Run to the last step. If interrupted, save a checkpoint first."""
        num_steps = self._plan.lr_schedule.num_steps
        progress = ProgressLogger(self._plan.base_model.config, num_steps)
        callbacks: list[Callback] = [progress, *user_callbacks]
        with ExitStack() as stack:
            if self._dist_context.is_main:
                tensorboard = TensorBoardLogger(self._folder.path, self._completed_steps + 1)
                callbacks.insert(0, stack.enter_context(closing(tensorboard)))
            pending_interrupts = []
            if self._dist_context.world_size > 1:
                # Ranks receive a signal at different moments, but must stop after the same step.
                pending_interrupts = stack.enter_context(_defer_interrupts())
            try:
                while self._completed_steps < num_steps:
                    if self._dist_context.any_rank(bool(pending_interrupts)):
                        raise KeyboardInterrupt
                    metrics = self._train_step(self._completed_steps + 1)
                    for callback in callbacks:
                        callback(metrics)
            except KeyboardInterrupt:
                if self._optimizer.has_finite_weights():
                    self._save_checkpoint()
                logger.info(f"Stopped. The same command resumes after step {self._saved_step:,}.")
                raise

    def _train_step(self, step: int) -> dict[str, Any]:
        plan = self._plan
        start_time = time.perf_counter()
        indices = plan.get_batch_indices(step)
        examples = [plan.dataset[index] for index in indices]
        num_tokens = sum(map(count_tokens, examples))
        lr = plan.lr_schedule.get_lr(step)
        seed = plan.args.seed << 32 | step
        tensors = self._loss_computer.forward_backward(examples, self._dpo_inputs(indices), seed)
        tensors["grad_norm"] = self._optimizer.collect_gradients()
        metrics = {"step": step, **_to_json_values(tensors), "lr": lr, "tokens": num_tokens}
        self._check_finite(math.isfinite(metrics["loss"] + metrics["grad_norm"]), "The loss", step)
        seconds = time.perf_counter() - start_time

        # Saving comes before the update, so that only weights that gave a finite loss are saved.
        if self._is_checkpoint_due():
            self._save_checkpoint()

        # A step that was only half applied could not be resumed.
        with _defer_interrupts():
            start_time = time.perf_counter()
            self._optimizer.step(lr, tensors["grad_norm"])
            if "load" in tensors:
                self._loss_computer.load_balancer.update_router_biases(tensors["load"])
            seconds += time.perf_counter() - start_time
            metrics["tokens_per_second"] = round(num_tokens / seconds, 1)
            if step % plan.eval_every == 0 or step == plan.lr_schedule.num_steps:
                metrics |= self._evaluate()
                self._check_finite(math.isfinite(metrics.get("eval_loss", 0)), "The loss", step)
            self._folder.log_metrics(metrics)
            self._completed_steps = step
        return metrics

    def _evaluate(self) -> dict[str, Any]:
        indices = self._plan.eval_indices
        if not indices:
            return {}
        examples = [self._plan.dataset[index] for index in indices]
        tensors = self._loss_computer.evaluate(examples, self._dpo_inputs(indices))
        return {f"eval_{name}": value for name, value in _to_json_values(tensors).items()}

    def _dpo_inputs(self, indices: list[int]) -> DpoInputs | None:
        if not self._dpo_beta:
            return None
        return DpoInputs(self._dpo_beta, self._reference_logprobs[indices])

    def _is_checkpoint_due(self) -> bool:
        if save_every := self._plan.args.save_every:
            return self._completed_steps % save_every == 0
        return self._dist_context.any_rank(time.monotonic() > self._next_save_time)

    def _save_checkpoint(self) -> None:
        start_time = time.monotonic()
        self._folder.save_checkpoint(self._completed_steps, self._state)
        self._saved_step = self._completed_steps
        now = time.monotonic()
        interval = max(SAVE_INTERVAL_SECONDS, (now - start_time) / MAX_SAVE_TIME_FRACTION)
        self._next_save_time = now + interval

    def _check_finite(self, is_finite: bool, subject: str, step: int) -> None:
        if is_finite:
            return
        cause = f"{subject} is not finite at step {step:,}."
        if self._saved_step:
            cause += f" The checkpoint of step {self._saved_step:,} is untouched."
        raise MoekitError(f"{cause} Use a lower --lr, and another --out.")


def _to_json_values(metrics: MetricTensors) -> dict[str, Any]:
    """Convert scalars to floats, and the loads, which are counts, to lists of integers."""
    return {
        name: value.long().tolist() if value.ndim else value.item()
        for name, value in metrics.items()
    }


@contextmanager
def _defer_interrupts() -> Iterator[list[Any]]:
    """Hold back Ctrl-C until the block ends. The yielded list is non-empty once one has arrived."""
    handler = signal.getsignal(signal.SIGINT)
    pending: list[Any] = []
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield pending
        return
    signal.signal(signal.SIGINT, lambda *handler_args: pending.append(handler_args))
    try:
        yield pending
    finally:
        signal.signal(signal.SIGINT, handler)
    if pending:
        handler(*pending[0])
