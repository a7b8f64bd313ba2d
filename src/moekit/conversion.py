"""One checkpoint from another: quantised, merged, in another layout, or with other experts."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from moekit import console
from moekit.analysis.pruning import Pruning
from moekit.calibration import Calibration, read_windows
from moekit.checkpoint import export, formats, peft
from moekit.checkpoint.adapters import Adapter
from moekit.checkpoint.encoder import Encoder, rounding
from moekit.checkpoint.families import EXPERT_COUNTS, Fields, own_format, read_config
from moekit.checkpoint.frozen import frozen_model
from moekit.checkpoint.gguf import export as gguf
from moekit.checkpoint.locate import locate
from moekit.checkpoint.source import Name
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
    calibrate: Data | None = None,
) -> dict[str, Any]:
    """Write a model to `out`, a new folder or a `.gguf` file, which appears whole or not at all.

    `upcycle` and `prune` are the experts that each layer is to have. Pruning keeps those that
    the first `max_tokens` of `data` need most, and `q4` is fitted to as many of `calibrate`.
    """
    target = Path(out).expanduser().absolute()
    _check_options(target, weights, prune, data, calibrate)
    source = locate(model, adapter)
    before, inherited = read_config(source), read_json(source.folder / "config.json")
    after = _upcycled(before, upcycle, experts_per_token) if upcycle else before
    after = after if prune is None else _pruned(before, prune)
    metadata = gguf.describe(after, source) if target.suffix.lower() == ".gguf" else None
    windows = None if calibrate is None else read_windows(calibrate, source, after, max_tokens)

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

    own = own_format(Fields(inherited, source.name)) or ("bf16" if checkpoint.is_bf16 else "f32")
    lossless = "f32" if lora else own
    weights = weights if weights != "auto" else "q4" if windows else lossless
    blocks = rounding(read) if lora or after != before else checkpoint.blocks
    calibration = Calibration(after, read, blocks, windows) if windows else None
    encoder = Encoder(after, weights, read, calibration.blocks if calibration else blocks)
    with _appearing(target, sum(formats.cpu_sizes(after, encoder.kinds).values())) as place:
        if metadata:
            gguf.write_gguf(place, metadata, encoder)
        else:
            place.mkdir()
            export.copy_text_files(source, place)
            export.write_checkpoint(place, fields, encoder)

    total, active = formats.parameter_counts(after)
    size = sum(path.stat().st_size for path in ([target] if metadata else target.iterdir()))
    result = {"out": os.fspath(out), "family": fields["model_type"], "weights": weights}
    result |= {"total_parameters": total, "active_parameters": active, "bytes": size}
    result |= calibration.coverage() if calibration else {}
    if pruning:
        return result | pruning.cost(running(target))
    is_changed = lora or upcycle or calibration or weights not in ("f32", own)
    return result | (_changes(checkpoint, before, lora, target) if is_changed else {})


def _check_options(
    target: Path, weights: str, prune: int | None, data: Data | None, calibrate: Data | None
) -> None:
    if weights not in ("auto", *formats.FORMATS):
        raise MoekitError(f"convert cannot write {weights}. Use {', '.join(formats.FORMATS)}.")
    is_empty_folder = target.is_dir() and not any(target.iterdir())
    if target.exists() and (not is_empty_folder or target.suffix.lower() == ".gguf"):
        raise MoekitError(f"{target} exists. Use another --out.")
    if (prune is None) != (data is None):
        raise MoekitError("Pruning needs a number of experts and a text. Give --prune and --data.")
    if calibrate is not None and weights not in ("auto", "q4"):
        raise MoekitError(f"Calibration is for q4, not {weights}. Use --weights q4.")


@contextmanager
def _appearing(target: Path, size: int) -> Iterator[Path]:
    """Yields a place for a file or a folder of about this size, which then becomes `target`."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if size > (free := shutil.disk_usage(target.parent).free):
        raise MoekitError(
            f"{target} needs {console.size(size)}, and its disk has {console.size(free)} free. "
            "Make room, or use another --out."
        )
    with TemporaryDirectory(".partial", f"{target.name}.", target.parent) as folder:
        try:
            yield Path(folder, target.name)
        except OSError as error:
            cause = error.strerror or "the disk is full"  # NumPy gives only the bytes written
            raise MoekitError(f"Cannot write {target}: {cause}. Use another disk.") from error
        Path(folder, target.name).replace(target)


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
    shape, generator = (config.layers, config.experts, config.width), torch.Generator()
    routers = torch.randn(shape, generator=generator.manual_seed(seed)) * INIT_STD

    def copied(band: Band) -> Tensor:
        if "router" in band.parameter:
            return routers[int(band.parameter.split(".")[1]), band.start : band.stop]
        return read(band._replace(parameter=band.parameter.replace(".experts", ""), matrix=0))

    return copied


@torch.no_grad()
def _changes(
    checkpoint: Checkpoint, config: ModelConfig, adapter: Adapter | None, written: Path
) -> dict[str, float]:
    """Mean KL divergences, in float32: of the base from the adapted model, and of the result."""
    result = locate(written)
    ops, tokenizer = CpuTraining(torch.float32), Tokenizer.from_folder(result.folder)
    sample = tokenizer.encode_prompt(SAMPLE) if tokenizer else range(64)
    ids = torch.tensor(sample[: config.context]) % config.vocab_size
    model = frozen_model(checkpoint, config, "disk", ops)
    logits = {"adapter_kl": model(ids, ops)}
    if adapter:
        adapter.attach_frozen(model)
    meant = model(ids, ops) if adapter else logits.pop("adapter_kl")
    del model
    config = read_config(result)
    logits["conversion_kl"] = frozen_model(Checkpoint(result, config), config, "disk", ops)(
        ids, ops
    )
    p, others = (
        meant.double().log_softmax(-1),
        {n: x.double().log_softmax(-1) for n, x in logits.items()},
    )
    return {name: float((p.exp() * (p - q)).sum(-1).mean()) for name, q in others.items()}
