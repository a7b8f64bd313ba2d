"""Small data, and what a run leaves behind."""

import json
from pathlib import Path

import numpy as np
import torch

import moekit
from moekit.backends.cpu.train.ops import CpuTrainingOps
from moekit.training.load_balancing import AuxLossConfig
from moekit.training.loss import LossComputer

LICENSE = Path(__file__).parents[1] / "LICENSE"
NEW = {"width": 32, "layers": 2, "experts": 4, "vocab_size": 300, "context": 32, "batch_size": 4}
SUMS = [
    {"prompt": f"What is {n} and {n}?", "chosen": f"It is {2 * n}.", "rejected": "Go away, now."}
    for n in range(40)
]


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def example(length, seed=0, given=0):
    ids = np.random.default_rng(seed).integers(3, 211, length, np.int32)
    ids[:given] = ~ids[:given]
    return [ids]


def trainer(folder, micro_batch_tokens=1000, recompute=False, dtype=torch.float32, **balance):
    model = moekit.load_model(folder)
    return LossComputer(
        model, CpuTrainingOps(dtype), AuxLossConfig(**balance), micro_batch_tokens, recompute
    )


def gradients_of(model):
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_same(ours, expected, tolerance=1e-4):
    assert ours.keys() == expected.keys()
    for name, value in expected.items():
        assert (ours[name] - value).abs().max() <= tolerance * value.abs().max() + 1e-8, name
