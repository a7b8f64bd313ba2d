"""Writes a model as one GGUF file, with one parameter in memory at a time."""

import dataclasses
import logging
import math
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from moekit.checkpoint.config_reader import JsonDict
from moekit.checkpoint.families import get_family
from moekit.checkpoint.families.base import GgufMapping
from moekit.checkpoint.gguf import hparams, vocab
from moekit.checkpoint.model_config import parse_hf_config
from moekit.checkpoint.source import CheckpointSource
from moekit.checkpoint.tensor_layouts import GGUF, get_gguf_name
from moekit.checkpoint.weight_encoder import WeightEncoder
from moekit.config import ModelConfig
from moekit.errors import MoekitError
from moekit.model.specs import Role
from moekit.model.transformer import parameter_specs
from moekit.quant import BLOCK_SIZE, Shape
from moekit.quant.formats import BLOCK_FORMATS
from moekit.text.mistral import MISTRAL_CHAT_TEMPLATE
from moekit.text.tokenizer import load_eos_ids
from moekit.utils.files import read_json

logger = logging.getLogger(__name__)

USE_FOLDER_HINT = "Give a folder as --out."

COVERED_GENERATION_KEYS = (
    *hparams.SAMPLING_KEYS,
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
    "do_sample",
    "use_cache",
    "transformers_version",
    "_from_model_config",
)
"""The fields of `generation_config.json` that a GGUF file keeps, or that change no output."""

FILE_TYPES = {"f32": "ALL_F32", "bf16": "MOSTLY_BF16", "q8": "MOSTLY_Q8_0", "q4": "MOSTLY_Q4_0"}


class GgufTensorSpec(NamedTuple):
    """One tensor of the file, which is a parameter or one part of a fused parameter."""

    name: str
    shape: Shape
    parameter: str
    selection: tuple[slice, ...] = ()  # This selects the rows from the parameter.
    interleaved_head_dim: int = 0  # This is set if the pairs that RoPE rotates become neighbours.


def build_gguf_metadata(config: ModelConfig, source: CheckpointSource) -> JsonDict:
    """Return a file's metadata. Refuse a model whose logits would change, and warn of any loss."""
    # llama.cpp has no sliding window for these families, but up to its length none is needed.
    windows = [window for window in config.sliding_windows if window]
    context_length = min([config.max_position_embeddings, *windows])
    metadata = _build_hparams(config, context_length, source.name)

    tokenizer = source.load_tokenizer()
    if tokenizer and source.is_mistral_format:
        tokenizer.config.setdefault("chat_template", MISTRAL_CHAT_TEMPLATE)
    eos_ids = load_eos_ids(source.folder, tokenizer)
    generation_config = read_json(source.folder / "generation_config.json")
    metadata |= _build_sampling_metadata(generation_config)
    metadata |= vocab.to_gguf_metadata(tokenizer, eos_ids, config.vocab_size)

    if context_length < config.max_position_embeddings:
        logger.warning(
            "GGUF has no sliding window for this model, so its context is cut from "
            f"{config.max_position_embeddings:,} tokens to the window's {context_length:,}. "
            "A folder keeps all of it."
        )
    lost_keys = [
        key
        for key, value in generation_config.items()
        if value and key not in COVERED_GENERATION_KEYS
    ]
    if lost_keys:
        logger.warning(f"GGUF has no place for these generation defaults: {', '.join(lost_keys)}.")
    if tokenizer:
        for warning in vocab.iter_export_warnings(tokenizer, metadata):
            logger.warning(warning)
    return metadata


def _build_hparams(config: ModelConfig, context_length: int, model_name: str) -> JsonDict:
    """Return the model's hyperparameters, after checking that they read back as the same model."""
    mapping = _get_mapping(config)
    intended = dataclasses.replace(
        config,
        max_position_embeddings=context_length,
        sliding_windows=(None,),
        tie_word_embeddings=config.tie_word_embeddings and not mapping.needs_lm_head,
    )
    metadata = hparams.to_gguf_metadata(intended, mapping)
    shapes = {tensor.name: tensor.shape for tensor in _iter_tensor_specs(config)}
    read_back = parse_hf_config(hparams.to_hf_config(metadata, shapes, model_name))
    for name, value in vars(intended).items():
        if name != "family" and value != getattr(read_back, name):
            raise MoekitError(
                f"GGUF cannot describe a {config.family} model whose {name} is {value}. "
                f"{USE_FOLDER_HINT}"
            )
    for feature, is_present in mapping.unsupported(config).items():
        if is_present:
            raise MoekitError(
                f"llama.cpp runs no {config.family} model with {feature}. {USE_FOLDER_HINT}"
            )
    return metadata


def _build_sampling_metadata(generation_config: JsonDict) -> JsonDict:
    metadata: JsonDict = {}
    for name, key in hparams.SAMPLING_KEYS.items():
        if (value := generation_config.get(name)) is not None:
            metadata[f"general.sampling.{key}"] = int(value) if name == "top_k" else float(value)
    if generation_config.get("do_sample") is False:
        metadata["general.sampling.temp"] = 0.0
    return metadata


def write_gguf(path: Path, metadata: JsonDict, encoder: WeightEncoder) -> None:
    """Write the metadata that `build_gguf_metadata` gave, and then the weights."""
    import gguf

    tensors = list(_iter_tensor_specs(encoder.config))
    _keep_partial_blocks_in_f32(tensors, encoder)
    metadata = dict(metadata)
    architecture = metadata.pop("general.architecture")
    rope_freqs = np.array(metadata.pop(hparams.ROPE_FREQS_TENSOR, []), np.float32)
    with encoder.open_session() as encode:
        writer = gguf.GGUFWriter(path, architecture)
        writer.add_name(path.stem)
        writer.add_file_type(gguf.LlamaFileType[FILE_TYPES[encoder.weight_format]])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, value in metadata.items():
            writer.add_key_value(key, value, _get_value_type(key, value))
        for tensor in tensors:
            _add_tensor_info(
                writer, tensor.name, tensor.shape, encoder.quant_types[tensor.parameter]
            )
        if len(rope_freqs):
            _add_tensor_info(writer, hparams.ROPE_FREQS_TENSOR, rope_freqs.shape, "f32")
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            encode_once = lru_cache(1)(encode)  # A parameter's tensors are consecutive.
            for tensor in tensors:
                rows = encode_once(tensor.parameter)[tensor.selection]
                if tensor.interleaved_head_dim:
                    rows = _interleave_rope_pairs(rows, tensor.interleaved_head_dim)
                writer.write_tensor_data(rows.contiguous().view(torch.uint8).numpy())
            if len(rope_freqs):
                writer.write_tensor_data(rope_freqs)
        finally:
            writer.close()


def _keep_partial_blocks_in_f32(tensors: list[GgufTensorSpec], encoder: WeightEncoder) -> None:
    """GGUF cannot pad a quantised row to whole blocks."""
    unaligned = [
        tensor.parameter
        for tensor in tensors
        if encoder.quant_types[tensor.parameter] in BLOCK_FORMATS and tensor.shape[-1] % BLOCK_SIZE
    ]
    if unaligned:
        encoder.quant_types |= dict.fromkeys(unaligned, "f32")
        logger.warning(
            f"{len(unaligned)} tensors stay in f32, "
            f"as their rows are not whole blocks of {BLOCK_SIZE}."
        )


def _add_tensor_info(writer: Any, name: str, shape: Shape, quant_type: str) -> None:
    import gguf

    block_format = BLOCK_FORMATS.get(quant_type)
    type_name = block_format.ggml_type if block_format else quant_type.upper()
    ggml_type = gguf.GGMLQuantizationType[type_name]
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[ggml_type]
    num_bytes = math.prod(shape) // block_size * block_bytes
    # With a dtype of uint8, the writer would take the last axis of `shape` for bytes.
    writer.add_tensor_info(name, shape, np.dtype(np.float32), num_bytes, ggml_type)


def _get_value_type(key: str, value: Any) -> Any:
    from gguf import GGUFValueType

    is_unsigned = type(value) is int and not key.startswith("general.sampling")
    return GGUFValueType.UINT32 if is_unsigned else GGUFValueType.get_type(value)


def _get_mapping(config: ModelConfig) -> GgufMapping:
    if (mapping := get_family(config.family).gguf) is None:
        raise MoekitError(f"moekit cannot write a {config.family} model as GGUF. {USE_FOLDER_HINT}")
    return mapping


def _iter_tensor_specs(config: ModelConfig) -> Iterator[GgufTensorSpec]:
    mapping = _get_mapping(config)
    for name, spec in parameter_specs(config).items():
        # `build_gguf_metadata` refuses a model with a parameter that GGUF has no name for.
        pattern = get_gguf_name(spec)
        stack, columns = spec.shape[: spec.row_axis], spec.shape[spec.row_axis + 1 :]
        for part in spec.parts:
            shape = (*stack, len(part.rows), *columns)
            if spec.role in (Role.DENSE_FFN, Role.SHARED_EXPERT, Role.SHARED_EXPERT_GATE):
                shape = shape[1:]  # GGUF leaves out their leading axis of one.
            selection = (*(slice(None) for _ in stack), slice(part.rows.start, part.rows.stop))
            head_dim = part.rope_head_dim if mapping.interleaves_rope else 0
            yield GgufTensorSpec(pattern.format(part=part.name), shape, name, selection, head_dim)
        if spec.role is Role.EMBEDDING and config.tie_word_embeddings and mapping.needs_lm_head:
            yield GgufTensorSpec(GGUF.names["head"], spec.shape, name)


def _interleave_rope_pairs(rows: Tensor, head_dim: int) -> Tensor:
    """Put row `i` of each head's first half beside row `i` of its second half."""
    return rows.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2)
