"""How a run is going: lines on stderr, and TensorBoard's events."""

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
LINE_SECONDS = 5
REMEMBERED = 0.9
"""How much of the running load each step keeps."""

COLLAPSED = 0.15
SHOWN = ("loss", "margin", "accuracy", "eval_loss", "eval_margin", "eval_accuracy")


def spread(load: np.ndarray, chosen: int) -> np.ndarray:
    """For each layer: 1 if its experts are used evenly, 0 if every token takes the same ones."""
    shares = load / load.sum(1, keepdims=True)
    in_use = np.exp(-(shares * np.log(shares.clip(1e-30))).sum(1))
    idle = load.shape[1] - chosen
    return ((in_use - chosen) / idle).clip(0, 1) if idle else np.ones(len(load))


def format_metrics(metrics: Mapping[str, Any]) -> str:
    def shown(name: str) -> str:
        value = f"{metrics[name]:.1%}" if "accuracy" in name else f"{metrics[name]:.4f}"
        return f"{name.replace('eval_', 'held-out ')} {value}"

    return ", ".join(shown(name) for name in SHOWN if name in metrics)


class ProgressLogger:
    def __init__(self, config: ModelConfig, steps: int) -> None:
        self._config, self._steps = config, steps
        self._layers = [n for n in range(config.num_layers) if n not in config.dense_layers]
        self._load = np.zeros((len(self._layers), config.num_experts))
        self._collapsed: set[int] = set()
        self._began, self._shown, self._taken = time.monotonic(), -np.inf, 0

    def __call__(self, metrics: Mapping[str, Any]) -> None:
        step, now, bars = metrics["step"], time.monotonic(), ""
        self._taken += 1
        if "load" in metrics:
            self._load = REMEMBERED * self._load + np.array(metrics["load"])
            spreads = spread(self._load, self._config.top_k)
            bars = " | load " + "".join(BARS[round(each * (len(BARS) - 1))] for each in spreads)
            self._warn(spreads)
        if devices := metrics.get("device_load"):
            bars += f" | busiest device {max(devices) * len(devices) / sum(devices):.2f}× the mean"
        if now - self._shown >= LINE_SECONDS or step == self._steps or "eval_loss" in metrics:
            left = timedelta(
                seconds=round((now - self._began) / self._taken * (self._steps - step))
            )
            speed = f"{metrics['tokens_per_second']:,.0f} tokens/s, {left} left"
            logger.info(
                f"step {step:,}/{self._steps:,} | {format_metrics(metrics)} | {speed}{bars}"
            )
            self._shown = now

    def _warn(self, spreads: np.ndarray) -> None:
        collapsed = {n for n, each in zip(self._layers, spreads, strict=True) if each < COLLAPSED}
        if new := sorted(collapsed - self._collapsed):
            logger.info(
                f"Routing has collapsed in layer {', '.join(map(str, new))}: nearly all tokens "
                "take the same experts. If that lasts, raise --balance or lower --lr."
            )
        self._collapsed |= collapsed


class TensorBoardLogger:
    def __init__(self, folder: Path, first_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(
            str(folder / "tensorboard"), purge_step=first_step, flush_secs=10
        )

    def __call__(self, metrics: Mapping[str, Any]) -> None:
        scalars = {n: v for n, v in metrics.items() if n not in ("step", "load", "device_load")}
        for device, count in enumerate(metrics.get("device_load", ())):
            scalars[f"device_load/{device}"] = count / sum(metrics["device_load"])
        for layer, counts in enumerate(metrics.get("load", ())):
            scalars[f"busiest_expert/{layer}"] = max(counts) * len(counts) / sum(counts)
        for name, value in scalars.items():
            self._writer.add_scalar(name, value, metrics["step"])

    def close(self) -> None:
        self._writer.close()
