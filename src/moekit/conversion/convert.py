"""`convert`: what is to be written is settled first, then read through each change in turn."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from moekit.analysis.pruning import Pruning
from moekit.checkpoint import export, formats, peft
from moekit.checkpoint.encoder import Encoder, rounding
from moekit.checkpoint.families import EXPERT_COUNTS, read_config
from moekit.checkpoint.gguf import export as gguf
from moekit.checkpoint.load import quantisation
from moekit.checkpoint.locate import locate
from moekit.checkpoint.source import Name, Source
from moekit.checkpoint.tensors import Checkpoint
from moekit.config import ModelConfig
from moekit.conversion.calibration import Calibration, read_windows
from moekit.conversion.changes import changes
from moekit.conversion.upcycling import as_experts, upcycled
from moekit.errors import MoekitError
from moekit.files import read_json
from moekit.loading import load
from moekit.outputs import claiming, require_room, writing_to
from moekit.text.columns import ColumnMap, Names
from moekit.text.records import Data, DatasetReader


def convert(
    model: Name,
    out: Name,
    *,
    adapter: Name | None = None,
    weights: str = "auto",
    upcycle: int | None = None,
    experts_per_token: int | None = None,
    seed: int = 0,
    prune: int | None = None,
    data: Data | None = None,
    max_tokens: int = 65536,
    device: str = "auto",
    calibrate: Data | None = None,
    columns: ColumnMap | None = None,
    ignore_columns: Names | None = None,
) -> dict[str, Any]:
    """Write a model to `out`, a new or empty folder or a `.gguf` file, whole or not at all.

    `upcycle` and `prune` are the experts that each layer is to have. Pruning keeps those that
    the first `max_tokens` of `data` need most, and `q4` is fitted to as many of `calibrate`.
    """
    target = Path(out).expanduser().absolute()
    is_gguf = target.suffix.lower() == ".gguf"
    _check_options(weights, prune, data, calibrate)
    if experts_per_token is not None and not (upcycle and experts_per_token > 0):
        raise MoekitError("--experts-per-token is for --upcycle, and is 1 or more. Leave it out.")
    data, calibrate = (
        None if text is None else DatasetReader.of(text, columns, ignore_columns, for_training=True)
        for text in (data, calibrate)
    )
    with claiming(target, is_folder=not is_gguf) as staged:
        source = locate(model, adapter)
        before, inherited = read_config(source), read_json(source.folder / "config.json")
        after = upcycled(before, upcycle, experts_per_token or 2) if upcycle else before
        after = after if prune is None else _pruned(before, prune)
        metadata = gguf.describe(after, source) if is_gguf else None
        windows = None if calibrate is None else read_windows(calibrate, source, after, max_tokens)

        lora, checkpoint = peft.read_adapter(source, before), peft.open_checkpoint(source, before)
        own = _own_format(source, before, checkpoint)
        if weights == "auto":
            weights = "q4" if windows else "f32" if lora else own
        sizes = formats.cpu_sizes(after, formats.kinds_of(after, weights))
        require_room(target, staged, sum(sizes.values()))

        read = lora.merging(before, checkpoint.tensor) if lora else checkpoint.tensor
        running, pruning = partial(load, device=device, context=min(before.context, 4096)), None
        if upcycle:
            read = as_experts(read, after, seed)
        elif data is not None:
            pruning = Pruning(running(model, adapter=adapter), after.experts, data, max_tokens)
            read = pruning.reading(read)
            inherited |= {name: after.experts for name in EXPERT_COUNTS if name in inherited}
        fields = export.config_fields(after, inherited)
        if upcycle and fields["model_type"] == "mixtral":
            fields["router_aux_loss_coef"] = 0.02  # as Mixtral 8x7B's

        blocks = rounding(read) if lora or after != before else checkpoint.blocks
        calibration = Calibration(after, read, blocks, windows) if windows else None
        encoder = Encoder(after, weights, read, calibration.blocks if calibration else blocks)
        with writing_to(target):
            if metadata:
                gguf.write_gguf(staged, metadata, encoder)
            else:
                export.copy_text_files(source, staged)
                export.write_checkpoint(staged, fields, encoder)
        size = sum(path.stat().st_size for path in ([staged] if is_gguf else staged.iterdir()))

    total, active = formats.parameter_counts(after)
    result = {"out": os.fspath(out), "family": fields["model_type"], "weights": weights}
    result |= {"total_parameters": total, "active_parameters": active, "bytes": size}
    result |= calibration.coverage() if calibration else {}
    try:
        if pruning:
            result |= pruning.cost(running(target))
        elif lora or upcycle or calibration or weights not in ("f32", own):
            result |= changes(checkpoint, before, lora, target)
    except (MoekitError, OSError) as error:
        raise MoekitError(f"{target} is written, but could not be measured. {error}") from error
    return result


def _own_format(source: Source, config: ModelConfig, checkpoint: Checkpoint) -> str:
    """The smallest that holds the weights as they run."""
    if quantised := quantisation(source, config):
        in_four_bits = {n: k for n, k in formats.kinds_of(config, "q4").items() if k == "q4"}
        return "q4" if quantised.kinds == in_four_bits else "q8"
    return "bf16" if checkpoint.is_bf16 else "f32"


def _check_options(
    weights: str, prune: int | None, data: Data | None, calibrate: Data | None
) -> None:
    if weights not in ("auto", *formats.FORMATS):
        raise MoekitError(f"convert cannot write {weights}. Use {', '.join(formats.FORMATS)}.")
    if (prune is None) != (data is None):
        raise MoekitError("Pruning needs a number of experts and a text. Give --prune and --data.")
    if calibrate is not None and weights not in ("auto", "q4"):
        raise MoekitError(f"Calibration is for q4, not {weights}. Use --weights q4.")


def _pruned(config: ModelConfig, keep: int) -> ModelConfig:
    if not config.chosen <= keep < config.experts or config.hashed:
        raise MoekitError(
            f"Cannot keep {keep} of {config.experts} experts, with {config.chosen} chosen by a "
            "router. Give a number from those chosen up to one fewer than all."
        )
    return replace(config, experts=keep)
