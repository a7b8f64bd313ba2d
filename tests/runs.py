"""Helpers for the training tests: small datasets, a run's metrics, and gradient comparisons."""

import json
from pathlib import Path

import numpy as np
import torch

import moekit
from moekit.backends.cpu.train.ops import CpuTrainingOps
from moekit.training.load_balancing import AuxLossConfig
from moekit.training.loss import LossComputer

LICENSE = Path(__file__).parents[1] / "LICENSE"
TINY_MODEL_OPTIONS = {
    "width": 32,
    "layers": 2,
    "experts": 4,
    "vocab_size": 300,
    "context": 32,
    "batch_size": 4,
}
"""These options train a tiny model from scratch."""

PREFERENCE_PAIRS = [
    {"prompt": f"What is {n} and {n}?", "chosen": f"It is {2 * n}.", "rejected": "Go away, now."}
    for n in range(40)
]
"""These preference pairs also serve as SFT data."""


def write_jsonl(path, records):
    """Write records as JSON Lines, and return the path."""
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read_metrics(folder):
    """Read the metrics of each step of a run."""
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def make_example(length, seed=0, num_masked=0):
    """Return an example of one random sequence, whose first tokens are masked from the loss."""
    ids = np.random.default_rng(seed).integers(3, 211, length, np.int32)
    ids[:num_masked] = ~ids[:num_masked]
    return [ids]


def make_loss_computer(folder, micro_batch_tokens=1000, recompute=False, **aux_loss_options):
    model = moekit.load_model(folder)
    ops = CpuTrainingOps(torch.float32)
    aux_loss_config = AuxLossConfig(**aux_loss_options)
    return LossComputer(model, ops, aux_loss_config, micro_batch_tokens, recompute)


def get_gradients(model):
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_tensors_close(actual, expected, tolerance=1e-4):
    """Compare two dicts of tensors, relative to the largest magnitude in each expected tensor."""
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        assert (actual[name] - value).abs().max() <= tolerance * value.abs().max() + 1e-8, name


def interrupt(_metrics):
    """A training callback that acts as Ctrl-C after the first step."""
    raise KeyboardInterrupt
