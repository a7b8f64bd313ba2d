"""What can be said about a checkpoint without reading its weights."""

import dataclasses
from typing import Any

from moekit import console
from moekit.bench.cases import Case, limit, limits_of
from moekit.checkpoint import formats
from moekit.checkpoint.families import read_config, saved_weights, stated_config
from moekit.checkpoint.gguf.source import GgufSource
from moekit.checkpoint.hub import HubSource, Unreachable
from moekit.checkpoint.load import quantisation
from moekit.checkpoint.locate import locate
from moekit.checkpoint.peft import open_checkpoint, read_adapter
from moekit.checkpoint.source import Source
from moekit.checkpoint.stored import FLOATS
from moekit.checkpoint.tensors import Catalogue
from moekit.config import ModelConfig
from moekit.engine.placement import Placement, place
from moekit.engine.sampling import Sampling
from moekit.engine.wishes import Wishes
from moekit.errors import MoekitError
from moekit.ops import PAGE

REACHED = {"prefill": 0.6, "decode": 0.8}
"""The share of its limit that each usually reaches on a CPU."""


def describe(
    model: str,
    weights: str = "auto",
    device: str = "auto",
    adapter: str | None = None,
    memory: int | str | None = None,
    context: int | None = None,
    speed: bool = False,
) -> dict[str, Any]:
    """`faults` would stop the model from loading, and `notes` would not."""
    wishes, source = Wishes(weights, device, context, memory=memory), locate(model, adapter)
    try:
        config, faults = read_config(source, fetch=False), []
        quantised = quantisation(source, config)
    except MoekitError as error:  # of the weights or the adapter, if the config itself is sound
        config, faults, quantised = stated_config(source), [str(error)], None
    total, active = formats.parameter_counts(config)
    placement = place(config, wishes, quantised)
    notes = [f"It runs on the CPU: {placement.why_cpu}."] if placement.why_cpu else []
    notes += _widening(source, placement)
    fits = True
    try:
        placement.require_room(source.name)
    except MoekitError as error:
        notes, fits = [*notes, str(error)], False
    if config.family == "mixtral" and 4096 in config.windows:
        notes.append(
            "sliding_window is 4096, as Mixtral's earliest configs wrongly said. "
            "It degrades longer prompts: set it to null."
        )
    try:
        if source.adapter and (found := read_adapter(source, config)):
            count = sum(a.numel() + b.numel() for a, b in found.factors.values())
            notes.append(f"The adapter {source.adapter.name} adds {count:,} parameters.")
            if saved := saved_weights(source, fetch=False):
                notes.append(f"It also changes {len(saved.parameters)} of the model's own tensors.")
        if source.tokenizer() is None:
            notes.append("There is no tokenizer, so the model takes and gives only token ids.")
        Sampling.from_checkpoint(source.folder, source.name)
        notes += _check_weights(source, config)
    except MoekitError as error:
        faults = [str(error)]
    return {
        "model": source.name,
        "total_parameters": total,
        "active_parameters": active,
        **dataclasses.asdict(config),
        "weights": placement.label,
        "device": placement.device,
        "weight_bytes": {other.label: other.weight_bytes for other in placement.in_each_format()},
        "cache_bytes_per_token": placement.page_bytes // PAGE,
        "available_memory": placement.memory,
        "fits": fits,
        "places": _places(placement) if fits else [],
        "expected_tokens_per_second": _speeds(placement) if speed and fits else {},
        "notes": notes,
        "faults": faults,
    }


def _places(p: Placement) -> list[dict[str, Any]]:
    here, held = f"memory of {p.device}" if p.gpu else "memory", p.routed_bytes * p.resident_share
    parts = [
        ("always-on weights", p.weight_bytes - p.routed_bytes, here),
        ("routed experts", held, here),
        ("routed experts", p.routed_bytes - held, "memory of the host" if p.gpu else "disk"),
        (f"cache for {p.pages * PAGE:,} tokens", p.pages * p.page_bytes, here),
    ]
    return [{"part": part, "bytes": round(n), "where": where} for part, n, where in parts if n]


def _speeds(placement: Placement) -> dict[str, float]:
    """From this machine's limits, which take a moment to measure. torch's speed is not modelled."""
    if not placement.gpu and not placement.uses_cpu_kernels:
        return {}
    limits, cases = limits_of(placement), {"prefill": Case(512, 0), "decode": Case()}
    return {name: REACHED[name] * limit(placement, case, limits) for name, case in cases.items()}


def _widening(source: Source, placement: Placement) -> list[str]:
    if not isinstance(source, GgufSource) or placement.label != source.file_type:
        return []
    catalogue = Catalogue(stated_config(source), source.tensors(), source.name)
    widened, extra = set[str](), 0
    for name, kind in placement.kinds.items():
        types = catalogue.types(name) - {"Q8_0", *FLOATS} if name in catalogue.parts else None
        if kind == "q8" and types:
            tensors = {part.tensor for parts in catalogue.parts[name] for part in parts}
            extra += placement.parameter_bytes[name] - sum(
                catalogue.stored[t].size for t in tensors
            )
            widened |= types
    size = sum(stored.size for stored in catalogue.stored.values())
    note = f"The weights take {placement.weight_bytes / size:.2f}× the file's {console.size(size)}."
    cost = f" Widening its {' and '.join(sorted(widened))} matrices to 8 bits costs "
    return [note + (f"{cost}{console.size(extra)} of that." if widened else "")]


def _check_weights(source: Source, config: ModelConfig) -> list[str]:
    """Raises for a fault, and returns a note for whatever could not be checked."""
    if isinstance(source, GgufSource):
        return []  # its header has been read, and matched
    if not isinstance(source, HubSource) and not [*source.folder.glob("*.safetensors*")]:
        return ["The folder has no safetensors weights, so only its config was checked."]
    source.weight_files()  # says what is missing
    if source.is_fetched:
        open_checkpoint(source, config)
        return []
    try:
        Catalogue(stated_config(source), source.tensors(), source.name)
    except Unreachable as error:
        return [f"The tensors were not checked. {error}"]
    return []
