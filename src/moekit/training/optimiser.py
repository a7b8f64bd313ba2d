"""AdamW over float32 parameters, and the schedules of its learning rate."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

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
    def __init__(self, model: nn.Module, decay: float, second_beta: float, clip: float) -> None:
        self._trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._biases = {name: p for name, p in model.named_parameters() if "router.bias" in name}
        groups = [
            {"params": [p for p in self._trained.values() if p.ndim > 1], "weight_decay": decay},
            {"params": [p for p in self._trained.values() if p.ndim == 1], "weight_decay": 0.0},
        ]
        self._adam, self._clip = (
            torch.optim.AdamW(groups, betas=(0.9, second_beta), fused=True),
            clip,
        )
        for p in self._trained.values():
            zeros = p.new_zeros(()), torch.zeros_like(p), torch.zeros_like(p)
            self._adam.state[p] = dict(zip(MOMENTS, zeros, strict=True))

    def gradient_norm(self) -> Tensor:
        gradients = [p.grad for p in self._trained.values() if p.grad is not None]
        return torch.nn.utils.get_total_norm(gradients)

    def update(self, rate: float, norm: Tensor) -> None:
        for group in self._adam.param_groups:
            group["lr"] = rate
        # The fused step divides the gradients by this as it reads them, which saves a pass.
        self._adam.grad_scale = (norm / self._clip).clamp(min=1)  # type: ignore[attr-defined]
        self._adam.step()
        self._adam.zero_grad()

    def is_finite(self) -> bool:
        return bool(
            torch.stack([p.detach().sum() for p in self._trained.values()]).isfinite().all()
        )

    def state(self) -> dict[str, Tensor]:
        """The live tensors of all that a step changes."""
        moments = {
            f"{name}/{moment}": self._adam.state[p][moment]
            for name, p in self._trained.items()
            for moment in MOMENTS
        }
        return {name: p.detach() for name, p in (self._trained | self._biases).items()} | moments
