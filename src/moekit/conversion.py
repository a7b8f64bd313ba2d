"""One checkpoint from another: an adapter merged, the layout changed, experts added or pruned."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from moekit.analysis.pruning import Pruning
from moekit.checkpoint import export, formats, peft
from moekit.checkpoint.adapters import Adapter
from moekit.checkpoint.families import EXPERT_COUNTS, read_config
from moekit.checkpoint.frozen import frozen_model
from moekit.checkpoint.source import Name, locate
from moekit.checkpoint.tensors import Band, Checkpoint, Reader
from moekit.config import ModelConfig
from moekit.errors import MoekitError
from moekit.files import read_json
from moekit.llm import load
from moekit.model.layers import INIT_STD
from moekit.ops.cpu.training.operations import CpuTraining
from moekit.text.records import Data
from moekit.text.tokenizer import Tokenizer

SAMPLE = (
    "Question: Why does the tide come in twice a day?\nAnswer: The Moon pulls on the near side of "
    "the Earth more than on the far side, so the sea bulges at both. As the Earth turns, a coast "
    "passes through each bulge, about 12 hours and 25 minutes apart."
)
"""The text on which a change in the output is measured."""


def convert(
    model: Name,
    out: Name,
    *,
    adapter: Name | None = None,
    weights: str = "auto",
    upcycle: int | None = None,
    experts_per_token: int = 2,
    seed: int = 0,
    prune: int | None = None,
    data: Data | None = None,
    max_tokens: int = 65536,
    device: str = "auto",
) -> dict[str, Any]:
    """Write `out`, which appears whole or not at all.

    `upcycle` and `prune` are the experts that each layer is to have. Pruning keeps those that
    the first `max_tokens` of `data` need most.
    """
    target = Path(out).expanduser().absolute()
    if weights not in ("auto", *formats.FLOAT_TYPES):
        raise MoekitError(
            f"convert writes f32 or bf16, not {weights}. Give --weights {weights} to the command "
            "that runs the result."
        )
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise MoekitError(f"{out} exists. Use another --out.")
    if (prune is None) != (data is None):
        raise MoekitError("Pruning needs a number of experts and a text. Give --prune and --data.")
    source = locate(model, adapter)
    before, inherited = read_config(source), read_json(source.folder / "config.json")
    after = _upcycled(before, upcycle, experts_per_token) if upcycle else before
    after = after if prune is None else _pruned(before, prune)
    lora, checkpoint = peft.read_adapter(source, before), peft.open_checkpoint(source, before)
    read = lora.merging(before, checkpoint.tensor) if lora else checkpoint.tensor
    running, pruning = partial(load, device=device, context=min(before.context, 4096)), None
    if upcycle:
        read = _as_experts(read, after, seed)
    elif data is not None:
        pruning = Pruning(running(model, adapter=adapter), after.experts, data, max_tokens)
        read = pruning.reading(read)
        inherited |= {name: after.experts for name in EXPERT_COUNTS if name in inherited}
    fields = export.config_fields(after, inherited)
    if upcycle and fields["model_type"] == "mixtral":
        fields["router_aux_loss_coef"] = 0.02  # as Mixtral 8x7B's
    if weights == "auto":
        weights = "bf16" if checkpoint.is_bf16 and not lora else "f32"

    with _appearing(target) as folder:
        export.copy_text_files(source, folder)
        export.write_checkpoint(folder, fields, read, formats.FLOAT_TYPES[weights])
    total, active = formats.parameter_counts(after)
    result = {"out": os.fspath(out), "family": fields["model_type"], "weights": weights}
    result |= {"total_parameters": total, "active_parameters": active}
    if pruning:
        return result | pruning.cost(running(target))
    is_changed = lora or upcycle or (weights == "bf16" and not checkpoint.is_bf16)
    return result | (_changes(checkpoint, before, lora, target) if is_changed else {})


@contextmanager
def _appearing(target: Path) -> Iterator[Path]:
    folder = target.with_name(f"{target.name}.{os.getpid()}.partial")
    folder.mkdir(parents=True)
    try:
        yield folder
        folder.replace(target)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _pruned(config: ModelConfig, keep: int) -> ModelConfig:
    if not config.chosen <= keep < config.experts or config.hashed:
        raise MoekitError(
            f"Cannot keep {keep} of {config.experts} experts, with {config.chosen} chosen by a "
            "router. Give a number from those chosen up to one fewer than all."
        )
    return replace(config, experts=keep)


def _upcycled(config: ModelConfig, experts: int, chosen: int) -> ModelConfig:
    """Gates that sum to one over equal experts give the dense network's output."""
    if config.sparse_layers:
        raise MoekitError("This model has experts already. Upcycle a dense one.")
    if not 1 <= chosen <= experts:
        raise MoekitError(f"Cannot choose {chosen} of {experts} experts. Raise --upcycle.")
    sizes: dict[str, Any] = {
        "experts": experts,
        "chosen": chosen,
        "expert_width": config.dense_width,
    }
    return replace(config, family="mixtral", dense_layers=(), dense_width=0, **sizes)


def _as_experts(read: Reader, config: ModelConfig, seed: int) -> Reader:
    generator = torch.Generator().manual_seed(seed)

    def copied(band: Band) -> Tensor:
        if "router" in band.parameter:
            return torch.randn(band.stop - band.start, config.width, generator=generator) * INIT_STD
        return read(band._replace(parameter=band.parameter.replace(".experts", ""), matrix=0))

    return copied


@torch.no_grad()
def _changes(
    checkpoint: Checkpoint, config: ModelConfig, adapter: Adapter | None, written: Path
) -> dict[str, float]:
    """Mean KL divergences, in float32: of the base from the adapted model, and of the result."""
    ops, tokenizer = CpuTraining(torch.float32), Tokenizer.from_folder(written)
    sample = tokenizer.encode_prompt(SAMPLE) if tokenizer else range(64)
    ids = torch.tensor(sample[: config.context]) % config.vocab_size
    model = frozen_model(checkpoint, config, "disk", ops)
    logits = {"adapter_kl": model(ids, ops)}
    if adapter:
        adapter.attach_frozen(model)
    meant = model(ids, ops) if adapter else logits.pop("adapter_kl")
    del model
    result = locate(written)
    config = read_config(result)
    logits["conversion_kl"] = frozen_model(Checkpoint(result, config), config, "disk", ops)(
        ids, ops
    )
    p, others = (
        meant.double().log_softmax(-1),
        {n: x.double().log_softmax(-1) for n, x in logits.items()},
    )
    return {name: float((p.exp() * (p - q)).sum(-1).mean()) for name, q in others.items()}
