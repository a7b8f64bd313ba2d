"""`convert`: what is to be written is settled first, then read through each change in turn."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from moekit.analysis.pruning import ExpertPruner
from moekit.checkpoint import export, peft, quant_config
from moekit.checkpoint.families.decoder import NUM_EXPERTS_KEYS
from moekit.checkpoint.gguf import export as gguf
from moekit.checkpoint.load import detect_quantization
from moekit.checkpoint.model_config import read_config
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
        None
        if text is None
        else DatasetReader.from_data(text, columns, ignore_columns, for_training=True)
        for text in (data, calibrate)
    )
    with reserve_output(target, is_folder=not is_gguf) as staged:
        source = resolve_source(model, adapter)
        before, inherited = read_config(source), read_json(source.folder / "config.json")
        after = upcycle_config(before, upcycle, experts_per_token or 2) if upcycle else before
        after = after if prune is None else _pruned(before, prune)
        metadata = gguf.build_gguf_metadata(after, source) if is_gguf else None
        windows = (
            None
            if calibrate is None
            else load_calibration_samples(calibrate, source, after, max_tokens)
        )

        lora, checkpoint = peft.read_adapter(source, before), peft.open_checkpoint(source, before)
        own = _own_format(source, before, checkpoint)
        if weights == "auto":
            weights = "q4" if windows else "f32" if lora else own
        quant_types = quant_config.get_quant_types(after, weights)
        specs = parameter_specs(after).values()
        size = sum(quant_config.get_stored_bytes(spec, quant_types[spec.name]) for spec in specs)
        require_disk_space(target, staged, size)

        read = lora.build_merged_reader(checkpoint.read_tensor) if lora else checkpoint.read_tensor
        running, pruning = (
            partial(load, device=device, context=min(before.max_position_embeddings, 4096)),
            None,
        )
        if upcycle:
            read = build_upcycled_reader(read, before, after, seed)
        elif data is not None:
            pruning = ExpertPruner(
                running(model, adapter=adapter), after.num_experts, data, max_tokens
            )
            read = pruning.wrap_reader(read)
            inherited |= {name: after.num_experts for name in NUM_EXPERTS_KEYS if name in inherited}
        fields = export.build_hf_config(after, inherited)
        if upcycle and fields["model_type"] == "mixtral":
            fields["router_aux_loss_coef"] = 0.02  # as Mixtral 8x7B's

        blocks = build_rtn_reader(read) if lora or after != before else checkpoint.read_blocks
        calibration = GptqCalibrator(after, read, blocks, windows) if windows else None
        encoder = WeightEncoder(
            after, weights, read, calibration.read_blocks if calibration else blocks
        )
        with explain_write_errors(target):
            if metadata:
                gguf.write_gguf(staged, metadata, encoder)
            else:
                export.copy_tokenizer_files(source, staged)
                export.write_checkpoint(staged, fields, encoder)
        size = sum(path.stat().st_size for path in ([staged] if is_gguf else staged.iterdir()))

    total, active = count_parameters(after)
    result = {"out": os.fspath(out), "family": fields["model_type"], "weights": weights}
    result |= {"total_parameters": total, "active_parameters": active, "bytes": size}
    result |= calibration.get_coverage_stats() if calibration else {}
    try:
        if pruning:
            result |= pruning.evaluate(running(target))
        elif lora or upcycle or calibration or weights not in ("f32", own):
            result |= measure_kl_divergence(checkpoint, before, lora, target)
    except (MoekitError, OSError) as error:
        raise MoekitError(f"{target} is written, but could not be measured. {error}") from error
    return result


def _own_format(source: CheckpointSource, config: ModelConfig, checkpoint: Checkpoint) -> str:
    """The smallest that holds the weights as they run."""
    if quantised := detect_quantization(source, config):
        in_four_bits = {
            n: k for n, k in quant_config.get_quant_types(config, "q4").items() if k == "q4"
        }
        return "q4" if quantised.quant_types == in_four_bits else "q8"
    return "bf16" if checkpoint.is_bf16 else "f32"


def _check_options(
    weights: str, prune: int | None, data: DatasetLike | None, calibrate: DatasetLike | None
) -> None:
    if weights not in ("auto", *quant_config.WEIGHT_FORMATS):
        raise MoekitError(
            f"convert cannot write {weights}. Use {', '.join(quant_config.WEIGHT_FORMATS)}."
        )
    if (prune is None) != (data is None):
        raise MoekitError("Pruning needs a number of experts and a text. Give --prune and --data.")
    if calibrate is not None and weights not in ("auto", "q4"):
        raise MoekitError(f"Calibration is for q4, not {weights}. Use --weights q4.")


def _pruned(config: ModelConfig, keep: int) -> ModelConfig:
    if not config.top_k <= keep < config.num_experts or config.hash_routing:
        raise MoekitError(
            f"Cannot keep {keep} of {config.num_experts} experts, with {config.top_k} chosen by a "
            "router. Give a number from those chosen up to one fewer than all."
        )
    return replace(config, num_experts=keep)
