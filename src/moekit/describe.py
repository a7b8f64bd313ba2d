"""What can be said about a checkpoint without reading its weights."""

import dataclasses
from typing import Any

from moekit.checkpoint import formats
from moekit.checkpoint.families import read_config
from moekit.checkpoint.peft import open_checkpoint, read_adapter
from moekit.checkpoint.source import HubSource, Source, locate
from moekit.checkpoint.tensors import match
from moekit.config import ModelConfig
from moekit.engine.placement import Wishes, place
from moekit.engine.sampling import Sampling
from moekit.errors import MoekitError
from moekit.ops import PAGE
from moekit.text.tokenizer import Tokenizer


def describe(
    model: str, weights: str = "auto", device: str = "auto", adapter: str | None = None
) -> dict[str, Any]:
    """`faults` would stop the model from loading, and `notes` would not."""
    wishes, source = Wishes(weights, device), locate(model, adapter)
    config = read_config(source)
    total, active = formats.parameter_counts(config)
    placement = place(config, wishes)
    notes = [f"It runs on the CPU: {placement.why_cpu}."] if placement.why_cpu else []
    faults = []
    if config.family == "mixtral" and 4096 in config.windows:
        notes.append(
            "sliding_window is 4096, as Mixtral's earliest configs wrongly said. "
            "It degrades longer prompts: set it to null."
        )
    try:
        if source.adapter and (found := read_adapter(source, config)):
            count = sum(a.numel() + b.numel() for a, b in found.factors.values())
            notes.append(f"The adapter {source.adapter.name} adds {count:,} parameters.")
        source.fetch_tokenizer()
        if Tokenizer.from_folder(source.text_folder) is None:
            notes.append("There is no tokenizer, so the model takes and gives only token ids.")
        Sampling.from_checkpoint(source.folder)
        notes += _check_weights(source, config)
    except MoekitError as error:
        faults.append(str(error))
    return {
        "model": source.name,
        "total_parameters": total,
        "active_parameters": active,
        **dataclasses.asdict(config),
        "weights": placement.weights,
        "device": placement.device,
        "weight_bytes": {other.weights: other.weight_bytes for other in placement.in_each_format()},
        "cache_bytes_per_token": placement.page_bytes // PAGE,
        "available_memory": placement.memory,
        "fits": placement.holds(1),
        "notes": notes,
        "faults": faults,
    }


def _check_weights(source: Source, config: ModelConfig) -> list[str]:
    """Raises for a fault, and returns a note for whatever could not be checked."""
    if not isinstance(source, HubSource) and not [*source.folder.glob("*.safetensors*")]:
        return ["The folder has no safetensors weights, so only its config was checked."]
    files = source.weight_files()
    if isinstance(source, HubSource) and not all((source.folder / f).exists() for f in files):
        try:
            shapes = source.tensor_shapes(files)
        except MoekitError as error:
            return [f"The tensors were not checked. {error}"]
        match(config, shapes, source.name)
    else:
        open_checkpoint(source, config)
    return []
