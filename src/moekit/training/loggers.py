"""The loggers of training metrics: progress lines on stderr, and TensorBoard events."""

import logging
import time
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np

from moekit.config import ModelConfig

logger = logging.getLogger(__name__)

BARS = "▁▂▃▄▅▆▇█"
LOG_INTERVAL_SECONDS = 5
LOAD_DECAY = 0.9
"""Each step multiplies the running expert load by this before it adds its own."""

COLLAPSE_THRESHOLD = 0.15
"""A layer's routing has collapsed if its evenness is below this."""

PRINTED_METRICS = ("loss", "margin", "accuracy", "eval_loss", "eval_margin", "eval_accuracy")


def format_metrics(metrics: Mapping[str, Any]) -> str:
    parts = []
    for name in PRINTED_METRICS:
        if name in metrics:
            label = name.replace("eval_", "held-out ")
            value = f"{metrics[name]:.1%}" if "accuracy" in name else f"{metrics[name]:.4f}"
            parts.append(f"{label} {value}")
    return ", ".join(parts)


class ProgressLogger:
    """A callback that logs a progress line every few seconds, and warns of routing collapse."""

    def __init__(self, config: ModelConfig, num_steps: int) -> None:
        self._top_k = config.top_k
        self._num_steps = num_steps
        self._moe_layers = [
            layer for layer in range(config.num_layers) if layer not in config.dense_layers
        ]
        self._running_load = np.zeros((len(self._moe_layers), config.num_experts))
        self._collapsed_layers: set[int] = set()
        self._start_time = time.monotonic()
        self._last_log_time = -np.inf
        self._num_steps_seen = 0

    def __call__(self, metrics: Mapping[str, Any]) -> None:
        step = metrics["step"]
        now = time.monotonic()
        self._num_steps_seen += 1

        load_parts = []
        if "load" in metrics:
            self._running_load = LOAD_DECAY * self._running_load + np.array(metrics["load"])
            evenness = _compute_evenness(self._running_load, self._top_k)
            bars = "".join(BARS[round(value * (len(BARS) - 1))] for value in evenness)
            load_parts.append(f"load {bars}")
            self._warn_of_collapse(evenness)
        if device_load := metrics.get("device_load"):
            load_parts.append(f"busiest device {_max_over_mean(device_load):.2f}× the mean")

        is_due = now - self._last_log_time >= LOG_INTERVAL_SECONDS
        if is_due or step == self._num_steps or "eval_loss" in metrics:
            seconds_per_step = (now - self._start_time) / self._num_steps_seen
            time_left = timedelta(seconds=round(seconds_per_step * (self._num_steps - step)))
            parts = [
                f"step {step:,}/{self._num_steps:,}",
                format_metrics(metrics),
                f"{metrics['tokens_per_second']:,.0f} tokens/s, {time_left} left",
                *load_parts,
            ]
            logger.info(" | ".join(parts))
            self._last_log_time = now

    def _warn_of_collapse(self, evenness: np.ndarray) -> None:
        """Warn once for each layer."""
        collapsed = {
            layer
            for layer, value in zip(self._moe_layers, evenness, strict=True)
            if value < COLLAPSE_THRESHOLD
        }
        if new_layers := sorted(collapsed - self._collapsed_layers):
            logger.warning(
                f"Routing has collapsed in layer {', '.join(map(str, new_layers))}: nearly all "
                "tokens take the same experts. If that lasts, raise --balance or lower --lr."
            )
        self._collapsed_layers |= collapsed


class TensorBoardLogger:
    """A callback that writes TensorBoard events. It discards any from `first_step` onwards."""

    def __init__(self, folder: Path, first_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(
            str(folder / "tensorboard"), purge_step=first_step, flush_secs=10
        )

    def __call__(self, metrics: Mapping[str, Any]) -> None:
        scalars = dict(metrics)
        step = scalars.pop("step")
        device_load = scalars.pop("device_load", ())
        load = scalars.pop("load", ())
        for device, count in enumerate(device_load):
            scalars[f"device_load/{device}"] = count / sum(device_load)
        for layer, counts in enumerate(load):
            scalars[f"busiest_expert/{layer}"] = _max_over_mean(counts)
        for name, value in scalars.items():
            self._writer.add_scalar(name, value, step)

    def close(self) -> None:
        self._writer.close()


def _compute_evenness(load: np.ndarray, top_k: int) -> np.ndarray:
    """For each layer, return 1 if the load is even and 0 if every token takes the same experts."""
    num_layers, num_experts = load.shape
    if num_experts == top_k:
        return np.ones(num_layers)
    fractions = load / load.sum(1, keepdims=True)
    entropy = -(fractions * np.log(fractions.clip(1e-30))).sum(1)
    effective_num_experts = np.exp(entropy)
    return ((effective_num_experts - top_k) / (num_experts - top_k)).clip(0, 1)


def _max_over_mean(counts: list[int]) -> float:
    return max(counts) * len(counts) / sum(counts)
