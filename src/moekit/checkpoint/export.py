"""Writes a safetensors checkpoint in transformers' layout, with one shard in memory at a time."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from moekit.checkpoint.config_reader import JsonDict
from moekit.checkpoint.families import get_family, native
from moekit.checkpoint.families.base import rename
from moekit.checkpoint.model_config import QUANTIZED_FORMAT_VERSION, parse_hf_config
from moekit.checkpoint.quant_config import FLOAT_DTYPES, get_stored_bytes
from moekit.checkpoint.source import CheckpointSource
from moekit.checkpoint.tensor_layouts import get_transformers_name
from moekit.checkpoint.v1_names import get_v1_parameters
from moekit.checkpoint.weight_encoder import WeightEncoder
from moekit.config import ModelConfig
from moekit.errors import MoekitError
from moekit.model.specs import ParamSpec
from moekit.model.transformer import parameter_specs
from moekit.text.mistral import MISTRAL_CHAT_TEMPLATE
from moekit.text.tokenizer import load_declared_eos_ids, load_eos_ids
from moekit.text.tokenizer_files import CHAT_TEMPLATE_FILE
from moekit.utils.files import atomic_replace, read_json, write_json, write_safetensors

GENERATION_CONFIG_NAME = "generation_config.json"
SHARD_BYTES = 2 * 10**9
TOKEN_ID_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")
ROPE_KEYS = ("rope_scaling", "rope_parameters")


def build_hf_config(config: ModelConfig, inherited: JsonDict) -> JsonDict:
    """Return the first `config.json` that describes the model exactly.

    The candidates are the `inherited` one, that one with the model's vocabulary size and tying,
    one that the family writes, and moekit's own format, which can describe any model.
    """
    token_ids = {key: inherited[key] for key in TOKEN_ID_KEYS if key in inherited}
    rope = {key: inherited[key] for key in ROPE_KEYS if key in inherited}
    resized = {"vocab_size": config.vocab_size, "tie_word_embeddings": config.tie_word_embeddings}
    from_family = _export_family_config(config) | token_ids | rope
    for hf_config in (inherited, inherited | resized, from_family):
        with suppress(MoekitError):
            if parse_hf_config(hf_config) == config:
                return hf_config
    return native.export_config(config) | token_ids


def _export_family_config(config: ModelConfig) -> JsonDict:
    family = get_family(config.family)
    if family.export_config is None:
        return {}
    return family.identity | family.export_config(config)


def write_checkpoint(folder: Path, hf_config: JsonDict, encoder: WeightEncoder) -> None:
    """Write the weights and then `config.json`, so that a folder with a config is complete."""
    shards = _plan_shards(encoder)
    weight_map: dict[str, str] = {}
    total_size = 0
    with encoder.open_session() as encode:
        for number, specs in enumerate(shards, 1):
            if len(shards) == 1:
                file = "model.safetensors"
            else:
                file = f"model-{number:05}-of-{len(shards):05}.safetensors"
            sizes = _write_shard(folder / file, encoder.config, specs, encode)
            weight_map |= dict.fromkeys(sizes, file)
            total_size += sum(sizes.values())
    if len(shards) > 1:
        index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
        write_json(folder / "model.safetensors.index.json", index)
    write_json(folder / "config.json", _with_weight_format(hf_config, encoder.weight_format))


def _plan_shards(encoder: WeightEncoder) -> list[list[ParamSpec]]:
    shards: list[list[ParamSpec]] = [[]]
    used = 0
    for name, spec in parameter_specs(encoder.config).items():
        size = get_stored_bytes(spec, encoder.quant_types[name])
        # An up projection follows its gate projection, even if that overfills the shard.
        size_to_fit = size // len(get_v1_parameters(spec))
        if used and used + size_to_fit > SHARD_BYTES:
            shards.append([])
            used = 0
        shards[-1].append(spec)
        used += size
    return shards


def _write_shard(
    path: Path, config: ModelConfig, specs: list[ParamSpec], encode: Callable[[str], Tensor]
) -> dict[str, int]:
    """Write one safetensors file, and return the bytes of each tensor in it."""
    tensors = {}
    num_columns = {}  # A quantised row is padded to whole blocks, so its true length is recorded.
    for spec in specs:
        for name, tensor in split_into_tensors(config, spec, encode(spec.name)):
            tensors[name] = tensor
            if tensor.dtype == torch.uint8:
                num_columns[name] = spec.shape[-1]
    metadata = {"widths": num_columns} if num_columns else {}
    write_safetensors(path, tensors, **metadata)
    return {name: tensor.nbytes for name, tensor in tensors.items()}


def split_into_tensors(
    config: ModelConfig, spec: ParamSpec, values: Tensor
) -> Iterator[tuple[str, Tensor]]:
    """Yield the named tensors in which the family's checkpoints hold a parameter."""
    family = get_family(config.family)
    pattern = get_transformers_name(config.family, spec, stacked=family.stacks_experts)
    if spec.is_routed_expert and family.stacks_experts:
        yield rename(pattern, family.renames), values
        return
    for part in spec.parts:
        for expert, matrix in enumerate(values if len(spec.shape) == 3 else [values]):
            name = rename(pattern.format(part=part.name, expert=expert), family.renames)
            yield name, matrix[part.rows.start : part.rows.stop]


def _with_weight_format(hf_config: JsonDict, weight_format: str) -> JsonDict:
    stale_keys = ("torch_dtype", "quantization_config")
    updated = {key: value for key, value in hf_config.items() if key not in stale_keys}
    if weight_format in FLOAT_DTYPES:
        updated["dtype"] = str(FLOAT_DTYPES[weight_format]).removeprefix("torch.")
    else:
        updated["quantization_config"] = {
            "quant_method": "moekit",
            "format_version": QUANTIZED_FORMAT_VERSION,
            "weights": weight_format,
        }
    return updated


def copy_tokenizer_files(source: CheckpointSource, folder: Path) -> None:
    """Copy the tokenizer, the chat template and the generation config into `folder`."""
    files = {name: path.read_bytes() for name, path in source.get_tokenizer_files().items()}
    generation_path = source.folder / GENERATION_CONFIG_NAME
    if generation_path.exists():
        files[GENERATION_CONFIG_NAME] = generation_path.read_bytes()

    # transformers stops only at the EOS tokens that the generation config lists.
    tokenizer = source.load_tokenizer()
    eos_ids = load_eos_ids(source.folder, tokenizer)
    if eos_ids != load_declared_eos_ids(source.folder, None if source.adapter else tokenizer):
        hf_config = read_json(source.folder / "config.json")
        token_ids = {key: hf_config[key] for key in TOKEN_ID_KEYS if key in hf_config}
        generation_config = read_json(generation_path) or token_ids
        generation_config["eos_token_id"] = sorted(eos_ids)
        files[GENERATION_CONFIG_NAME] = json.dumps(generation_config, indent=2).encode()

    if source.is_mistral_format and tokenizer:
        template = tokenizer.config.get("chat_template") or MISTRAL_CHAT_TEMPLATE
        files[CHAT_TEMPLATE_FILE] = template.encode()
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        with atomic_replace(folder / name) as staged:
            staged.write_bytes(content)
