"""AdamW with gradient clipping over float32 parameters, and the learning rate schedules."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from moekit.distributed.single_device import SingleDevice
from moekit.model.specs import Role

STEP_DECAY = 0.316
"""DeepSeekMoE multiplies the learning rate by this at 80% and at 90% of the run."""


class LrSchedule(NamedTuple):
    """A linear warm-up, followed by a `constant`, `linear`, `cosine` or `steps` schedule."""

    name: str
    peak_lr: float
    warmup_steps: int
    num_steps: int

    def get_lr(self, step: int) -> float:
        """Return the learning rate, which is never zero. Steps count from 1."""
        if step <= self.warmup_steps:
            return self.peak_lr * step / self.warmup_steps
        progress = (step - 1 - self.warmup_steps) / (self.num_steps - self.warmup_steps)
        num_decays = sum(step > fraction * self.num_steps for fraction in (0.8, 0.9))
        multipliers = {
            "constant": 1,
            "linear": 1 - progress,
            "cosine": (1 + math.cos(math.pi * progress)) / 2,
            "steps": STEP_DECAY**num_decays,
        }
        return self.peak_lr * multipliers[self.name]


class _AdamState(NamedTuple):
    """The optimiser state of one parameter."""

    step: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor


class Optimizer:
    """AdamW over this rank's shard of each trainable parameter."""

    def __init__(
        self, strategy: SingleDevice, weight_decay: float, beta2: float, max_grad_norm: float
    ) -> None:
        self._strategy = strategy
        self._weight_decay = weight_decay
        self._beta2 = beta2
        self._max_grad_norm = max_grad_norm
        self._trainable_parameters = {
            name: strategy.to_local(parameter)
            for name, parameter in strategy.parameters.items()
            if parameter.requires_grad
        }
        self._router_biases = {
            name: strategy.to_local(parameter)
            for name, parameter in strategy.parameters.items()
            if strategy.specs[name].role is Role.ROUTER_BIAS
        }
        self._states = {
            name: _AdamState(shard.new_zeros(()), torch.zeros_like(shard), torch.zeros_like(shard))
            for name, shard in self._trainable_parameters.items()
        }

    def collect_gradients(self) -> Tensor:
        """Move the gradients from the model to the optimiser's shards, and return their norm."""
        gradients = {}
        for name, shard in self._trainable_parameters.items():
            parameter = self._strategy.parameters[name]
            if parameter.grad is not None:
                shard.grad = gradients[name] = self._strategy.to_local(parameter.grad)
                parameter.grad = None
        return self._strategy.compute_grad_norm(gradients)

    def step(self, lr: float, grad_norm: Tensor) -> None:
        """Clip the collected gradients, update the weights, and free the gradients."""
        # The fused kernel divides the gradients by this as it reads them, which saves a pass.
        grad_scale = (grad_norm / self._max_grad_norm).clamp(min=1)
        decayed: dict[str, Tensor] = {}
        undecayed: dict[str, Tensor] = {}
        for name, shard in self._trainable_parameters.items():
            if shard.grad is not None:
                group = decayed if self._strategy.specs[name].weight_decay else undecayed
                group[name] = shard.grad
        self._update(decayed, lr, self._weight_decay, grad_scale)
        self._update(undecayed, lr, 0.0, grad_scale)
        for shard in self._trainable_parameters.values():
            shard.grad = None

    def has_finite_weights(self) -> bool:
        sums = torch.stack([shard.sum() for shard in self._trainable_parameters.values()])
        return not self._strategy.dist_context.any_rank(not sums.isfinite().all())

    def state_dict(self) -> dict[str, Tensor]:
        """Return all that a step changes: trainable weights, router biases and optimiser state.

        The tensors are not copies, so a checkpoint is loaded by writing into them.
        """
        to_dtensor = self._strategy.to_dtensor
        parameters = self._trainable_parameters | self._router_biases
        tensors = {name: to_dtensor(name, shard) for name, shard in parameters.items()}
        for name, state in self._states.items():
            tensors[f"{name}/step"] = state.step
            tensors[f"{name}/exp_avg"] = to_dtensor(name, state.exp_avg)
            tensors[f"{name}/exp_avg_sq"] = to_dtensor(name, state.exp_avg_sq)
        return tensors

    def _update(
        self, gradients: dict[str, Tensor], lr: float, weight_decay: float, grad_scale: Tensor
    ) -> None:
        states = [self._states[name] for name in gradients]
        # torch's AdamW class takes seconds to import the compiler, and this function does not.
        adamw(
            params=[self._trainable_parameters[name] for name in gradients],
            grads=list(gradients.values()),
            exp_avgs=[state.exp_avg for state in states],
            exp_avg_sqs=[state.exp_avg_sq for state in states],
            max_exp_avg_sqs=[],
            state_steps=[state.step for state in states],
            lr=lr,
            beta1=0.9,
            beta2=self._beta2,
            eps=1e-8,
            weight_decay=weight_decay,
            grad_scale=grad_scale,
            fused=True,
            amsgrad=False,
            maximize=False,
        )
