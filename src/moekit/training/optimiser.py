"""AdamW over float32 parameters, and the schedules of its learning rate."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from moekit.parallel.spread import Spread

MOMENTS = ("step", "exp_avg", "exp_avg_sq")


class Schedule(NamedTuple):
    kind: str
    peak: float
    warmup: int
    steps: int

    def rate(self, step: int) -> float:
        """Steps count from 1, and none has a rate of zero."""
        if step <= self.warmup:
            return self.peak * step / self.warmup
        done = (step - 1 - self.warmup) / (self.steps - self.warmup)
        shares = {
            "constant": 1,
            "linear": 1 - done,
            "cosine": (1 + math.cos(math.pi * done)) / 2,
            "steps": 0.316 ** ((step > 0.8 * self.steps) + (step > 0.9 * self.steps)),
        }
        return self.peak * shares[self.kind]


class Optimiser:
    """Of this rank's part of each parameter."""

    def __init__(self, spread: Spread, decay: float, second_beta: float, clip: float) -> None:
        self._spread, self._clip, every = spread, clip, spread.parameters.items()
        self._trained = {name: spread.local(p) for name, p in every if p.requires_grad}
        self._biases = {name: spread.local(p) for name, p in every if "router.bias" in name}
        groups = [
            {"params": [p for p in self._trained.values() if p.ndim > 1], "weight_decay": decay},
            {"params": [p for p in self._trained.values() if p.ndim == 1], "weight_decay": 0.0},
        ]
        self._adam = torch.optim.AdamW(groups, betas=(0.9, second_beta), fused=True)
        for p in self._trained.values():
            zeros = p.new_zeros(()), torch.zeros_like(p), torch.zeros_like(p)
            self._adam.state[p] = dict(zip(MOMENTS, zeros, strict=True))

    def take_gradients(self) -> Tensor:
        """From the model, for the next update. Returns their norm."""
        gradients = {}
        for name, local in self._trained.items():
            if (gradient := (parameter := self._spread.parameters[name]).grad) is not None:
                local.grad = gradients[name] = self._spread.local(gradient)
                parameter.grad = None
        return self._spread.gradient_norm(gradients)

    def update(self, rate: float, norm: Tensor) -> None:
        for group in self._adam.param_groups:
            group["lr"] = rate
        # The fused step divides the gradients by this as it reads them, which saves a pass.
        self._adam.grad_scale = (norm / self._clip).clamp(min=1)  # type: ignore[attr-defined]
        self._adam.step()
        self._adam.zero_grad()

    def is_finite(self) -> bool:
        sums = torch.stack([p.sum() for p in self._trained.values()])
        return not self._spread.ranks.any(not sums.isfinite().all())

    def state(self) -> dict[str, Tensor]:
        """The live tensors of all that a step changes."""
        spanning = self._spread.spanning
        state = {name: spanning(name, p) for name, p in (self._trained | self._biases).items()}
        for name, p in self._trained.items():
            for moment, values in self._adam.state[p].items():
                state[f"{name}/{moment}"] = spanning(name, values) if values.ndim else values
        return state
