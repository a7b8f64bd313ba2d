"""AdamW over float32 parameters, and the schedules of its learning rate."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from moekit.distributed.single_device import SingleDevice
from moekit.model.specs import Role

MOMENTS = ("step", "exp_avg", "exp_avg_sq")


class LrSchedule(NamedTuple):
    kind: str
    peak_lr: float
    warmup_steps: int
    num_steps: int

    def get_lr(self, step: int) -> float:
        """Steps count from 1, and none has a rate of zero."""
        if step <= self.warmup_steps:
            return self.peak_lr * step / self.warmup_steps
        done = (step - 1 - self.warmup_steps) / (self.num_steps - self.warmup_steps)
        shares = {
            "constant": 1,
            "linear": 1 - done,
            "cosine": (1 + math.cos(math.pi * done)) / 2,
            "steps": 0.316 ** ((step > 0.8 * self.num_steps) + (step > 0.9 * self.num_steps)),
        }
        return self.peak_lr * shares[self.kind]


class Optimizer:
    """Of this rank's part of each parameter."""

    def __init__(self, spread: SingleDevice, decay: float, second_beta: float, clip: float) -> None:
        self._strategy, self._clip, every = spread, clip, spread.parameters.items()
        self._trainable_parameters = {
            name: spread.to_local(p) for name, p in every if p.requires_grad
        }
        self._biases = {
            name: spread.to_local(p)
            for name, p in every
            if spread.specs[name].role is Role.ROUTER_BIAS
        }
        self._decay, self._second_beta = decay, second_beta
        self._moments = {
            name: (p.new_zeros(()), torch.zeros_like(p), torch.zeros_like(p))
            for name, p in self._trainable_parameters.items()
        }

    def collect_gradients(self) -> Tensor:
        """From the model, for the next update. Returns their norm."""
        gradients = {}
        for name, local in self._trainable_parameters.items():
            if (gradient := (parameter := self._strategy.parameters[name]).grad) is not None:
                local.grad = gradients[name] = self._strategy.to_local(gradient)
                parameter.grad = None
        return self._strategy.compute_grad_norm(gradients)

    def step(self, rate: float, norm: Tensor) -> None:
        """With torch's function, since its class takes seconds to import the compiler."""
        # The fused step divides the gradients by this as it reads them, which saves a pass.
        excess = (norm / self._clip).clamp(min=1)
        for is_matrix in (True, False):
            rows = [
                (p, p.grad, *self._moments[name])
                for name, p in self._trainable_parameters.items()
                if p.grad is not None and (p.ndim > 1) == is_matrix
            ]
            weights, gradients, steps, means, squares = ([row[i] for row in rows] for i in range(5))
            adamw(
                weights, gradients, means, squares, [], steps,
                lr=rate, beta1=0.9, beta2=self._second_beta, eps=1e-8,
                weight_decay=self._decay * is_matrix, grad_scale=excess,
                fused=True, amsgrad=False, maximize=False,
            )  # fmt: skip
        for p in self._trainable_parameters.values():
            p.grad = None

    def has_finite_weights(self) -> bool:
        sums = torch.stack([p.sum() for p in self._trainable_parameters.values()])
        return not self._strategy.dist_context.any_rank(not sums.isfinite().all())

    def state_dict(self) -> dict[str, Tensor]:
        """The live tensors of all that a step changes."""
        spanning = self._strategy.to_dtensor
        state = {
            name: spanning(name, p)
            for name, p in (self._trainable_parameters | self._biases).items()
        }
        for name, moments in self._moments.items():
            for moment, values in zip(MOMENTS, moments, strict=True):
                state[f"{name}/{moment}"] = spanning(name, values) if values.ndim else values
        return state
