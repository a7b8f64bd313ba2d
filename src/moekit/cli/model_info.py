"""Describes a checkpoint from its config and tensor headers, without reading its weights."""

from typing import Any

from moekit.backends.eager import EagerBackend
from moekit.bench.cases import BenchmarkCase, estimate_max_throughput, measure_roofline
from moekit.checkpoint.families import get_family
from moekit.checkpoint.gguf.source import GgufSource
from moekit.checkpoint.hub import HubSource, HubUnreachableError
from moekit.checkpoint.load import detect_quantization
from moekit.checkpoint.model_config import read_config, read_config_file, read_saved_weights
from moekit.checkpoint.peft import open_checkpoint, read_adapter
from moekit.checkpoint.resolve import resolve_source
from moekit.checkpoint.source import CheckpointSource
from moekit.checkpoint.tensor_info import STORED_FLOAT_DTYPES
from moekit.checkpoint.weight_map import WeightMap
from moekit.config import ModelConfig
from moekit.engine.args import EngineArgs
from moekit.engine.memory import MemoryPlan, plan_memory
from moekit.engine.sampling import SamplingParams
from moekit.errors import MoekitError
from moekit.model.transformer import count_parameters
from moekit.ops import PAGE_SIZE
from moekit.utils.console import format_bytes

ROOFLINE_EFFICIENCY = {"prefill": 0.6, "decode": 0.8}
"""The fraction of its roofline that each phase usually reaches on a CPU."""


def describe_model(
    model: str,
    weights: str = "auto",
    device: str = "auto",
    adapter: str | None = None,
    memory: int | str | None = None,
    context: int | None = None,
    estimate_speed: bool = False,
) -> dict[str, Any]:
    """Return what `moekit info --json` prints.

    The entries of `faults` would stop the model from loading, and those of `notes` would not.
    """
    engine_args = EngineArgs(weights, device, context, memory=memory)
    source = resolve_source(model, adapter)
    faults = []
    try:
        config = read_config(source, download=False)
        quantization = detect_quantization(source, config)
    except MoekitError as error:
        # If the config itself can be read, the fault is in the weights or the adapter.
        config = read_config_file(source)
        quantization = None
        faults = [str(error)]
    total_parameters, active_parameters = count_parameters(config)
    plan = plan_memory(config, engine_args, quantization)

    notes = []
    if plan.cpu_fallback_reason:
        notes.append(f"It runs on the CPU: {plan.cpu_fallback_reason}.")
    notes += _describe_gguf_overhead(source, plan)
    fits = True
    try:
        plan.check_fits(source.name)
    except MoekitError as error:
        fits = False
        notes.append(str(error))
    notes += get_family(config.family).get_warnings(config)
    try:
        if source.adapter and (lora := read_adapter(source, config)):
            count = sum(a.numel() + b.numel() for a, b in lora.lora_weights.values())
            notes.append(f"The adapter {source.adapter.name} adds {count:,} parameters.")
            if saved := read_saved_weights(source, download=False):
                notes.append(f"It also changes {len(saved.parameters)} of the model's own tensors.")
        if source.load_tokenizer() is None:
            notes.append("There is no tokenizer, so the model takes and gives only token ids.")
        SamplingParams.from_checkpoint(source.folder, source.name)  # raises for bad defaults
        notes += _check_weights(source, config)
    except MoekitError as error:
        faults = [str(error)]

    return {
        "model": source.name,
        "total_parameters": total_parameters,
        "active_parameters": active_parameters,
        **config.to_dict(),
        "weights": plan.format_label,
        "device": str(plan.backend.device),
        "weight_bytes": {
            other.format_label: other.backend.weight_bytes for other in plan.plans_for_all_formats()
        },
        "cache_bytes_per_token": plan.backend.page_bytes // PAGE_SIZE,
        "available_memory": plan.available_memory,
        "fits": fits,
        "places": _describe_memory_use(plan) if fits else [],
        "expected_tokens_per_second": _estimate_throughput(plan) if estimate_speed and fits else {},
        "notes": notes,
        "faults": faults,
    }


def _describe_memory_use(plan: MemoryPlan) -> list[dict[str, Any]]:
    """List where the weights and the KV cache would be kept, and their sizes."""
    backend = plan.backend
    on_device = f"memory of {backend.device}" if plan.gpu else "memory"
    offloaded = "memory of the host" if plan.gpu else "disk"
    resident_bytes = backend.routed_expert_bytes * plan.resident_fraction
    kv_cache_bytes = plan.num_pages * backend.page_bytes
    parts = [
        ("always-on weights", backend.weight_bytes - backend.routed_expert_bytes, on_device),
        ("routed experts", resident_bytes, on_device),
        ("routed experts", backend.routed_expert_bytes - resident_bytes, offloaded),
        (f"cache for {plan.num_pages * PAGE_SIZE:,} tokens", kv_cache_bytes, on_device),
    ]
    return [
        {"part": part, "bytes": round(size), "where": where} for part, size, where in parts if size
    ]


def _estimate_throughput(plan: MemoryPlan) -> dict[str, float]:
    """Estimate tokens a second from this machine's roofline, which takes a moment to measure."""
    if isinstance(plan.backend, EagerBackend):  # the speed of plain PyTorch is not modelled
        return {}
    roofline = measure_roofline(plan)
    cases = {"prefill": BenchmarkCase(512, 0), "decode": BenchmarkCase()}
    return {
        phase: ROOFLINE_EFFICIENCY[phase] * estimate_max_throughput(plan, case, roofline)
        for phase, case in cases.items()
    }


def _describe_gguf_overhead(source: CheckpointSource, plan: MemoryPlan) -> list[str]:
    """Compare a GGUF file's size with that of its loaded weights, some of which become q8."""
    if not isinstance(source, GgufSource) or plan.format_label != source.file_type:
        return []
    weight_map = WeightMap(read_config_file(source), source.read_tensor_infos(), source.name)
    widened_types: set[str] = set()
    extra_bytes = 0
    for name, quant_type in plan.backend.quant_types.items():
        if quant_type != "q8" or name not in weight_map.spans:
            continue
        if narrow_types := weight_map.get_stored_dtypes(name) - {"Q8_0", *STORED_FLOAT_DTYPES}:
            tensors = {part.tensor_name for parts in weight_map.spans[name] for part in parts}
            stored_bytes = sum(weight_map.tensor_infos[tensor].nbytes for tensor in tensors)
            extra_bytes += plan.backend.parameter_bytes[name] - stored_bytes
            widened_types |= narrow_types

    file_bytes = sum(info.nbytes for info in weight_map.tensor_infos.values())
    ratio = plan.backend.weight_bytes / file_bytes
    note = f"The weights take {ratio:.2f}× the file's {format_bytes(file_bytes)}."
    if widened_types:
        note += (
            f" Widening its {' and '.join(sorted(widened_types))} matrices to 8 bits costs "
            f"{format_bytes(extra_bytes)} of that."
        )
    return [note]


def _check_weights(source: CheckpointSource, config: ModelConfig) -> list[str]:
    """Check the tensors against the config, and return a note for whatever cannot be checked."""
    if isinstance(source, GgufSource):
        return []  # its header has already been read and checked
    if not isinstance(source, HubSource) and not any(source.folder.glob("*.safetensors*")):
        return ["The folder has no safetensors weights, so only its config was checked."]
    source.get_weight_files()  # raises if a file is missing
    if source.is_downloaded:
        open_checkpoint(source, config)
        return []
    try:
        WeightMap(read_config_file(source), source.read_tensor_infos(), source.name)
    except HubUnreachableError as error:
        return [f"The tensors were not checked. {error}"]
    return []
