"""Writing a checkpoint as transformers does, with a shard in memory at a time."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from moekit.checkpoint import quant_config
from moekit.checkpoint.config_reader import JsonDict
from moekit.checkpoint.families import get_family, native
from moekit.checkpoint.families.base import rename
from moekit.checkpoint.model_config import QUANTIZED_FORMAT_VERSION, parse_hf_config
from moekit.checkpoint.source import CheckpointSource
from moekit.checkpoint.tensor_layouts import get_transformers_name
from moekit.checkpoint.weight_encoder import WeightEncoder
from moekit.config import ModelConfig
from moekit.errors import MoekitError
from moekit.model.specs import ParamSpec
from moekit.model.transformer import parameter_specs
from moekit.text.mistral import MISTRAL_CHAT_TEMPLATE
from moekit.text.tokenizer import load_declared_eos_ids, load_eos_ids
from moekit.text.tokenizer_files import CHAT_TEMPLATE_FILE
from moekit.utils.files import atomic_replace, read_json, write_json, write_safetensors

GENERATION = "generation_config.json"
SHARD_BYTES = 2 * 10**9
TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
CARRIED = (*TOKEN_IDS, "rope_scaling", "rope_parameters")


def build_hf_config(config: ModelConfig, inherited: JsonDict) -> JsonDict:
    """The inherited config, else the family's own, else moekit's: the first that says it all."""
    carried = {name: inherited[name] for name in CARRIED if name in inherited}
    resized = {"vocab_size": config.vocab_size, "tie_word_embeddings": config.tie_word_embeddings}
    for fields in (inherited, inherited | resized, _family_fields(config) | carried):
        with suppress(MoekitError):
            if parse_hf_config(fields) == config:
                return fields
    tokens = {name: value for name, value in carried.items() if name in TOKEN_IDS}
    return native.export_config(config) | tokens


def _family_fields(config: ModelConfig) -> JsonDict:
    family = get_family(config.family)
    if family.export_config is None:
        return {}
    identity = {"architectures": [family.transformers_class], "model_type": family.model_type}
    return identity | family.export_config(config)


def write_checkpoint(folder: Path, fields: JsonDict, encoder: WeightEncoder) -> None:
    """The config is written last, so a folder that has one is whole."""
    config, index, size = encoder.config, dict[str, str](), 0
    shards = _shards(encoder)
    with encoder.open_session() as whole:
        for number, specs in enumerate(shards, 1):
            file = f"model-{number:05}-of-{len(shards):05}.safetensors"
            file = file if len(shards) > 1 else "model.safetensors"
            stored = [
                (spec, name, tensor)
                for spec in specs
                for name, tensor in _split_into_tensors(config, spec, whole(spec.name))
            ]
            widths = {
                theirs: spec.shape[-1]
                for spec, theirs, tensor in stored
                if tensor.dtype == torch.uint8
            }
            own = {"widths": widths} if widths else {}
            write_safetensors(
                folder / file, {theirs: tensor for _, theirs, tensor in stored}, **own
            )
            index |= {theirs: file for _, theirs, _ in stored}
            size += sum(tensor.nbytes for *_, tensor in stored)
            del stored
    if len(shards) > 1:
        listing = {"metadata": {"total_size": size}, "weight_map": index}
        write_json(folder / "model.safetensors.index.json", listing)
    kept = {k: v for k, v in fields.items() if k not in ("torch_dtype", "quantization_config")}
    if encoder.weights in quant_config.FLOAT_DTYPES:
        kept["dtype"] = str(quant_config.FLOAT_DTYPES[encoder.weights]).removeprefix("torch.")
    else:
        version = {"quant_method": "moekit", "format_version": QUANTIZED_FORMAT_VERSION}
        kept["quantization_config"] = version | {"weights": encoder.weights}
    write_json(folder / "config.json", kept)


def copy_tokenizer_files(source: CheckpointSource, folder: Path) -> None:
    """The tokenizer, the chat template and the defaults for sampling."""
    files = {name: path.read_bytes() for name, path in source.get_tokenizer_files().items()}
    files |= {path.name: path.read_bytes() for path in source.folder.glob(GENERATION)}
    tokenizer = source.load_tokenizer()
    # transformers stops only at the tokens that this file lists.
    ends = load_eos_ids(source.folder, tokenizer)
    if ends != load_declared_eos_ids(source.folder, None if source.adapter else tokenizer):
        config = read_json(source.folder / "config.json")
        implied = {name: config[name] for name in TOKEN_IDS if name in config}
        generation = read_json(source.folder / GENERATION) or implied
        generation["eos_token_id"] = sorted(ends)
        files[GENERATION] = json.dumps(generation, indent=2).encode()
    if source.is_mistral_format and tokenizer:
        files[CHAT_TEMPLATE_FILE] = (
            tokenizer.config.get("chat_template") or MISTRAL_CHAT_TEMPLATE
        ).encode()
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        with atomic_replace(folder / name) as partial:
            partial.write_bytes(content)


def _shards(encoder: WeightEncoder) -> list[list[ParamSpec]]:
    shards: list[list[ParamSpec]] = [[]]
    used = 0
    for name, spec in parameter_specs(encoder.config).items():
        size = quant_config.get_stored_bytes(spec, encoder.quant_types[name])
        if used and used + size > SHARD_BYTES:
            shards, used = [*shards, []], 0
        shards[-1].append(spec)
        used += size
    return shards


def _split_into_tensors(
    config: ModelConfig, spec: ParamSpec, values: Tensor
) -> Iterator[tuple[str, Tensor]]:
    """Yield the named tensors in which the family's checkpoints hold a parameter."""
    family = get_family(config.family)
    standard = get_transformers_name(config.family, spec, stacked=family.stacks_experts)
    if spec.is_routed_expert and family.stacks_experts:
        yield rename(standard, family.renames), values
        return
    for expert, matrix in enumerate(values if len(spec.shape) == 3 else [values]):
        for part in spec.parts:
            name = rename(standard.format(part=part.name, expert=expert), family.renames)
            yield name, matrix[part.rows.start : part.rows.stop]
