"""The `convert` function, which merges, upcycles, prunes and quantises a checkpoint.

The output's config and format are settled first. Its weights are then streamed through a chain of
readers, one for each change, so that writing does not need the whole model in memory.
"""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from moekit.analysis.pruning import ExpertPruner
from moekit.checkpoint.export import build_hf_config, copy_tokenizer_files, write_checkpoint
from moekit.checkpoint.families import get_family
from moekit.checkpoint.families.decoder import NUM_EXPERTS_KEYS
from moekit.checkpoint.gguf.export import build_gguf_metadata, write_gguf
from moekit.checkpoint.load import detect_quantization
from moekit.checkpoint.model_config import read_config
from moekit.checkpoint.peft import open_checkpoint, read_adapter
from moekit.checkpoint.quant_config import (
    WEIGHT_FORMATS,
    get_4bit_quant_types,
    get_quant_types,
    get_stored_bytes,
)
from moekit.checkpoint.reader import Checkpoint
from moekit.checkpoint.resolve import resolve_source
from moekit.checkpoint.source import CheckpointSource, NameOrPath
from moekit.checkpoint.weight_encoder import WeightEncoder, build_rtn_reader
from moekit.config import ModelConfig
from moekit.conversion.calibration import GptqCalibrator, load_calibration_samples
from moekit.conversion.divergence import measure_kl_divergence
from moekit.conversion.upcycling import build_upcycled_reader, upcycle_config
from moekit.data.columns import ColumnMap, ColumnNames
from moekit.data.reader import DatasetLike, DatasetReader
from moekit.errors import MoekitError
from moekit.llm import load
from moekit.model.transformer import count_parameters, parameter_specs
from moekit.utils.files import read_json
from moekit.utils.output_paths import explain_write_errors, require_disk_space, reserve_output


def convert(
    model: NameOrPath,
    out: NameOrPath,
    *,
    adapter: NameOrPath | None = None,
    weights: str = "auto",
    upcycle: int | None = None,
    experts_per_token: int | None = None,
    seed: int = 0,
    prune: int | None = None,
    data: DatasetLike | None = None,
    max_tokens: int = 65536,
    device: str = "auto",
    calibrate: DatasetLike | None = None,
    columns: ColumnMap | None = None,
    ignore_columns: ColumnNames | None = None,
) -> dict[str, Any]:
    """Write a model to `out`, a new or empty folder or a `.gguf` file, completely or not at all.

    An adapter is merged into the weights. `upcycle` and `prune` each give the number of experts
    that a layer is to have. Pruning keeps those that the first `max_tokens` of `data` need most.
    With `calibrate`, GPTQ fits the `q4` experts to the first `max_tokens` of that dataset.
    """
    target = Path(out).expanduser().absolute()
    is_gguf = target.suffix.lower() == ".gguf"
    _check_options(weights, upcycle, experts_per_token, prune, data, calibrate)
    if data is not None:
        data = DatasetReader.from_data(data, columns, ignore_columns, for_training=True)
    if calibrate is not None:
        calibrate = DatasetReader.from_data(calibrate, columns, ignore_columns, for_training=True)

    with reserve_output(target, is_folder=not is_gguf) as staged:
        # Whatever can be refused from the config alone is refused before the weights are opened.
        source = resolve_source(model, adapter)
        old_config = new_config = read_config(source)
        hf_config = read_json(source.folder / "config.json")
        if upcycle:
            new_config = upcycle_config(old_config, upcycle, experts_per_token or 2)
        if prune is not None:
            new_config = _prune_config(old_config, prune)
        gguf_metadata = build_gguf_metadata(new_config, source) if is_gguf else None
        samples = None
        if calibrate is not None:
            samples = load_calibration_samples(calibrate, source, new_config, max_tokens)

        lora = read_adapter(source, old_config)
        checkpoint = open_checkpoint(source, old_config)
        source_format = _get_source_format(source, old_config, checkpoint)
        if weights == "auto" and samples:
            weights = "q4"
        elif weights == "auto":
            weights = "f32" if lora else source_format
        require_disk_space(target, staged, _count_stored_bytes(new_config, weights))

        read = lora.build_merged_reader(checkpoint.read_tensor) if lora else checkpoint.read_tensor
        max_model_len = min(old_config.max_position_embeddings, 4096)
        load_llm = partial(load, device=device, context=max_model_len)
        pruner = None
        if upcycle:
            read = build_upcycled_reader(read, old_config, new_config, seed)
        elif data is not None:
            num_experts = new_config.num_experts
            pruner = ExpertPruner(load_llm(model, adapter=adapter), num_experts, data, max_tokens)
            read = pruner.wrap_reader(read)
            hf_config |= {key: num_experts for key in NUM_EXPERTS_KEYS if key in hf_config}
        hf_config = build_hf_config(new_config, hf_config)
        if upcycle:
            hf_config.update(get_family(hf_config["model_type"]).upcycled_fields)

        # If no weight changes, blocks that are quantised already are copied as they are.
        is_changed = lora or new_config != old_config
        read_blocks = build_rtn_reader(read) if is_changed else checkpoint.read_blocks
        calibrator = GptqCalibrator(new_config, read, read_blocks, samples) if samples else None
        if calibrator:
            read_blocks = calibrator.read_blocks
        encoder = WeightEncoder(new_config, weights, read, read_blocks)
        with explain_write_errors(target):
            if gguf_metadata:
                write_gguf(staged, gguf_metadata, encoder)
            else:
                copy_tokenizer_files(source, staged)
                write_checkpoint(staged, hf_config, encoder)
        written_files = [staged] if is_gguf else staged.iterdir()
        num_bytes = sum(path.stat().st_size for path in written_files)

    total_parameters, active_parameters = count_parameters(new_config)
    result = {
        "out": os.fspath(out),
        "family": hf_config["model_type"],
        "weights": weights,
        "total_parameters": total_parameters,
        "active_parameters": active_parameters,
        "bytes": num_bytes,
    }
    if calibrator:
        result |= calibrator.get_coverage_stats()
    try:
        if pruner:
            result |= pruner.evaluate(load_llm(target))
        elif lora or upcycle or calibrator or weights not in ("f32", source_format):
            result |= measure_kl_divergence(checkpoint, old_config, lora, target)
    except (MoekitError, OSError) as error:
        raise MoekitError(f"{target} is written, but could not be measured. {error}") from error
    return result


def _check_options(
    weights: str,
    upcycle: int | None,
    experts_per_token: int | None,
    prune: int | None,
    data: DatasetLike | None,
    calibrate: DatasetLike | None,
) -> None:
    if weights not in ("auto", *WEIGHT_FORMATS):
        raise MoekitError(f"convert cannot write {weights}. Use {', '.join(WEIGHT_FORMATS)}.")
    if (prune is None) != (data is None):
        raise MoekitError("Pruning needs a number of experts and a text. Give --prune and --data.")
    if calibrate is not None and weights not in ("auto", "q4"):
        raise MoekitError(f"Calibration is for q4, not {weights}. Use --weights q4.")
    if experts_per_token is not None and not (upcycle and experts_per_token > 0):
        raise MoekitError("--experts-per-token is for --upcycle, and is 1 or more. Leave it out.")


def _prune_config(config: ModelConfig, num_experts: int) -> ModelConfig:
    if not config.top_k <= num_experts < config.num_experts or config.hash_routing:
        raise MoekitError(
            f"Cannot keep {num_experts} of {config.num_experts} experts, with {config.top_k} "
            "chosen by a router. Give a number from those chosen up to one fewer than all."
        )
    return replace(config, num_experts=num_experts)


def _get_source_format(
    source: CheckpointSource, config: ModelConfig, checkpoint: Checkpoint
) -> str:
    """Return the smallest weight format that holds the source's weights as they run."""
    if quantization := detect_quantization(source, config):
        return "q4" if quantization.quant_types == get_4bit_quant_types(config, "q4") else "q8"
    return "bf16" if checkpoint.is_bf16 else "f32"


def _count_stored_bytes(config: ModelConfig, weight_format: str) -> int:
    quant_types = get_quant_types(config, weight_format)
    specs = parameter_specs(config).values()
    return sum(get_stored_bytes(spec, quant_types[spec.name]) for spec in specs)
