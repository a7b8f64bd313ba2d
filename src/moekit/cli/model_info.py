"""What can be said about a checkpoint without reading its weights."""

from typing import Any

from moekit.backends.eager import EagerBackend
from moekit.bench.cases import BenchmarkCase, estimate_max_throughput, measure_roofline
from moekit.checkpoint.families import get_family
from moekit.checkpoint.gguf.source import GgufSource
from moekit.checkpoint.hub import HubSource, HubUnreachableError
from moekit.checkpoint.load import detect_quantization
from moekit.checkpoint.model_config import read_config, read_config_file, read_saved_weights
from moekit.checkpoint.peft import open_checkpoint, read_adapter
from moekit.checkpoint.reader import WeightMap
from moekit.checkpoint.resolve import resolve_source
from moekit.checkpoint.source import CheckpointSource
from moekit.checkpoint.tensor_info import STORED_FLOAT_DTYPES
from moekit.config import ModelConfig
from moekit.engine.args import EngineArgs
from moekit.engine.memory import MemoryPlan, plan_memory
from moekit.engine.sampling import SamplingParams
from moekit.errors import MoekitError
from moekit.model.transformer import count_parameters
from moekit.ops import PAGE_SIZE
from moekit.utils import console

REACHED = {"prefill": 0.6, "decode": 0.8}
"""The share of its limit that each usually reaches on a CPU."""


def describe_model(
    model: str,
    weights: str = "auto",
    device: str = "auto",
    adapter: str | None = None,
    memory: int | str | None = None,
    context: int | None = None,
    speed: bool = False,
) -> dict[str, Any]:
    """`faults` would stop the model from loading, and `notes` would not."""
    wishes, source = (
        EngineArgs(weights, device, context, memory=memory),
        resolve_source(model, adapter),
    )
    try:
        config, faults = read_config(source, fetch=False), []
        quantised = detect_quantization(source, config)
    except MoekitError as error:  # of the weights or the adapter, if the config itself is sound
        config, faults, quantised = read_config_file(source), [str(error)], None
    total, active = count_parameters(config)
    placement = plan_memory(config, wishes, quantised)
    notes = (
        [f"It runs on the CPU: {placement.cpu_fallback_reason}."]
        if placement.cpu_fallback_reason
        else []
    )
    notes += _widening(source, placement)
    fits = True
    try:
        placement.check_fits(source.name)
    except MoekitError as error:
        notes, fits = [*notes, str(error)], False
    notes += get_family(config.family).get_warnings(config)
    try:
        if source.adapter and (found := read_adapter(source, config)):
            count = sum(a.numel() + b.numel() for a, b in found.lora_weights.values())
            notes.append(f"The adapter {source.adapter.name} adds {count:,} parameters.")
            if saved := read_saved_weights(source, fetch=False):
                notes.append(f"It also changes {len(saved.parameters)} of the model's own tensors.")
        if source.load_tokenizer() is None:
            notes.append("There is no tokenizer, so the model takes and gives only token ids.")
        SamplingParams.from_checkpoint(source.folder, source.name)
        notes += _check_weights(source, config)
    except MoekitError as error:
        faults = [str(error)]
    return {
        "model": source.name,
        "total_parameters": total,
        "active_parameters": active,
        **config.to_dict(),
        "weights": placement.format_label,
        "device": str(placement.backend.device),
        "weight_bytes": {
            other.format_label: other.backend.weight_bytes
            for other in placement.plans_for_all_formats()
        },
        "cache_bytes_per_token": placement.backend.page_bytes // PAGE_SIZE,
        "available_memory": placement.available_memory,
        "fits": fits,
        "places": _places(placement) if fits else [],
        "expected_tokens_per_second": _speeds(placement) if speed and fits else {},
        "notes": notes,
        "faults": faults,
    }


def _places(p: MemoryPlan) -> list[dict[str, Any]]:
    here, held = (
        f"memory of {p.backend.device}" if p.gpu else "memory",
        p.backend.routed_expert_bytes * p.resident_fraction,
    )
    parts = [
        ("always-on weights", p.backend.weight_bytes - p.backend.routed_expert_bytes, here),
        ("routed experts", held, here),
        (
            "routed experts",
            p.backend.routed_expert_bytes - held,
            "memory of the host" if p.gpu else "disk",
        ),
        (f"cache for {p.num_pages * PAGE_SIZE:,} tokens", p.num_pages * p.backend.page_bytes, here),
    ]
    return [{"part": part, "bytes": round(n), "where": where} for part, n, where in parts if n]


def _speeds(placement: MemoryPlan) -> dict[str, float]:
    """From this machine's limits, which take a moment to measure. torch's speed is not modelled."""
    if isinstance(placement.backend, EagerBackend):
        return {}
    limits, cases = (
        measure_roofline(placement),
        {"prefill": BenchmarkCase(512, 0), "decode": BenchmarkCase()},
    )
    return {
        name: REACHED[name] * estimate_max_throughput(placement, case, limits)
        for name, case in cases.items()
    }


def _widening(source: CheckpointSource, placement: MemoryPlan) -> list[str]:
    if not isinstance(source, GgufSource) or placement.format_label != source.file_type:
        return []
    catalogue = WeightMap(read_config_file(source), source.read_tensor_infos(), source.name)
    widened, extra = set[str](), 0
    for name, kind in placement.backend.quant_types.items():
        types = (
            catalogue.get_stored_dtypes(name) - {"Q8_0", *STORED_FLOAT_DTYPES}
            if name in catalogue.spans
            else None
        )
        if kind == "q8" and types:
            tensors = {part.tensor_name for parts in catalogue.spans[name] for part in parts}
            extra += placement.backend.parameter_bytes[name] - sum(
                catalogue.tensor_infos[t].nbytes for t in tensors
            )
            widened |= types
    size = sum(stored.nbytes for stored in catalogue.tensor_infos.values())
    note = f"The weights take {placement.backend.weight_bytes / size:.2f}× the file's {console.format_bytes(size)}."
    cost = f" Widening its {' and '.join(sorted(widened))} matrices to 8 bits costs "
    return [note + (f"{cost}{console.format_bytes(extra)} of that." if widened else "")]


def _check_weights(source: CheckpointSource, config: ModelConfig) -> list[str]:
    """Raises for a fault, and returns a note for whatever could not be checked."""
    if isinstance(source, GgufSource):
        return []  # its header has been read, and matched
    if not isinstance(source, HubSource) and not [*source.folder.glob("*.safetensors*")]:
        return ["The folder has no safetensors weights, so only its config was checked."]
    source.weight_files()  # says what is missing
    if source.is_downloaded:
        open_checkpoint(source, config)
        return []
    try:
        WeightMap(read_config_file(source), source.read_tensor_infos(), source.name)
    except HubUnreachableError as error:
        return [f"The tensors were not checked. {error}"]
    return []
