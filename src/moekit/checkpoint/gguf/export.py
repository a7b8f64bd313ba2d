"""Writing a model as one GGUF file, a parameter at a time."""

import dataclasses
import logging
import math
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moekit.checkpoint.config_reader import JsonDict
from moekit.checkpoint.families import get_family
from moekit.checkpoint.families.base import GgufMapping
from moekit.checkpoint.gguf import hparams, vocab
from moekit.checkpoint.model_config import parse_hf_config
from moekit.checkpoint.source import CheckpointSource
from moekit.checkpoint.tensor_layouts import GGUF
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

TO_FOLDER = "Give a folder as --out."
NOT_DEFAULTS = (
    *("bos_token_id", "eos_token_id", "pad_token_id", "do_sample"),
    *("use_cache", "transformers_version", "_from_model_config"),
)
"""Fields of `generation_config.json` that a file states in other ways, or that change no answer."""

FILE_TYPES = {"f32": "ALL_F32", "bf16": "MOSTLY_BF16", "q8": "MOSTLY_Q8_0", "q4": "MOSTLY_Q4_0"}


class GgufTensorSpec(NamedTuple):
    """A tensor of the file, which is a parameter or some of its rows."""

    name: str
    shape: Shape
    parameter: str
    selection: tuple[slice, ...] = ()  # This selects the rows from the parameter.
    interleaved_head: int = 0


def build_gguf_metadata(config: ModelConfig, source: CheckpointSource) -> JsonDict:
    """A file's metadata. A model whose logits would differ is refused, and any loss is noted."""
    mapping = _get_mapping(config)
    # llama.cpp has no windows for these families, but within a window's length none is needed.
    context = min(
        config.max_position_embeddings,
        *(window or config.max_position_embeddings for window in config.sliding_windows),
    )
    meant = dataclasses.replace(
        config,
        max_position_embeddings=context,
        sliding_windows=(None,),
        tie_word_embeddings=config.tie_word_embeddings and not mapping.needs_lm_head,
    )
    metadata = hparams.to_gguf_metadata(meant, mapping)
    shapes = {piece.name: piece.shape for piece in _pieces(config)}
    understood = parse_hf_config(hparams.to_hf_config(metadata, shapes, source.name))
    for name, value in vars(meant).items():
        if name != "family" and value != getattr(understood, name):
            raise MoekitError(
                f"GGUF cannot describe a {config.family} model whose {name} is {value}. {TO_FOLDER}"
            )
    if features := [feature for feature, has in mapping.unsupported(config).items() if has]:
        raise MoekitError(
            f"llama.cpp runs no {config.family} model with {features[0]}. {TO_FOLDER}"
        )
    if (tokenizer := source.load_tokenizer()) and source.is_mistral_format:
        tokenizer.config.setdefault("chat_template", MISTRAL_CHAT_TEMPLATE)
    eos_ids = load_eos_ids(source.folder, tokenizer)
    sampling = read_json(source.folder / "generation_config.json")
    for name, key in hparams.SAMPLING_KEYS.items():
        if (value := sampling.get(name)) is not None:
            metadata[f"general.sampling.{key}"] = int(value) if name == "top_k" else float(value)
    if sampling.get("do_sample") is False:
        metadata["general.sampling.temp"] = 0.0
    metadata |= vocab.to_gguf_metadata(tokenizer, eos_ids, config.vocab_size)

    if context < config.max_position_embeddings:
        logger.info(
            f"GGUF has no sliding window for this model, so its context is cut from "
            f"{config.max_position_embeddings:,} tokens to the window's {context:,}. A folder keeps all of it."
        )
    accounted = {*hparams.SAMPLING_KEYS, *NOT_DEFAULTS}
    if unstated := [name for name, value in sampling.items() if value and name not in accounted]:
        logger.info(f"GGUF has no place for these generation defaults: {', '.join(unstated)}.")
    for loss in vocab.iter_export_warnings(tokenizer, metadata) if tokenizer else ():
        logger.info(loss)
    return metadata


def write_gguf(path: Path, metadata: JsonDict, encoder: WeightEncoder) -> None:
    import gguf

    pieces, keys = list(_pieces(encoder.config)), dict(metadata)
    rounded = (piece for piece in pieces if encoder.quant_types[piece.parameter] in BLOCK_FORMATS)
    if ragged := {piece.parameter for piece in rounded if piece.shape[-1] % BLOCK_SIZE}:
        encoder.quant_types |= dict.fromkeys(ragged, "f32")  # GGUF has no padding
        logger.info(
            f"{len(ragged)} tensors stay in f32, as their rows are not whole blocks of {BLOCK_SIZE}."
        )
    divisors = torch.tensor(keys.pop(hparams.ROPE_FREQS_TENSOR, [])).numpy()
    with encoder.open_session() as make:
        writer = gguf.GGUFWriter(path, keys.pop("general.architecture"))
        writer.add_name(path.stem)
        writer.add_file_type(gguf.LlamaFileType[FILE_TYPES[encoder.weight_format]])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, value in keys.items():
            writer.add_key_value(key, value, _value_type(key, value))
        for piece in pieces:
            kind = encoder.quant_types[piece.parameter]
            type_name = BLOCK_FORMATS[kind].ggml_type if kind in BLOCK_FORMATS else kind.upper()
            ggml_type = gguf.GGMLQuantizationType[type_name]
            values, size = gguf.GGML_QUANT_SIZES[ggml_type]
            size *= math.prod(piece.shape) // values
            writer.add_tensor_info(piece.name, piece.shape, divisors.dtype, size, ggml_type)
        if len(divisors):
            name = hparams.ROPE_FREQS_TENSOR
            writer.add_tensor_info(name, divisors.shape, divisors.dtype, divisors.nbytes)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            whole = lru_cache(1)(make)
            for piece in pieces:
                rows = _in_order(whole(piece.parameter)[piece.selection], piece.interleaved_head)
                writer.write_tensor_data(rows.contiguous().view(torch.uint8).numpy())
            if len(divisors):
                writer.write_tensor_data(divisors)
        finally:
            writer.close()


def _value_type(key: str, value: Any) -> Any:
    from gguf import GGUFValueType

    is_unsigned = type(value) is int and not key.startswith("general.sampling")
    return GGUFValueType.UINT32 if is_unsigned else GGUFValueType.get_type(value)


def _get_mapping(config: ModelConfig) -> GgufMapping:
    if (mapping := get_family(config.family).gguf) is None:
        raise MoekitError(f"moekit cannot write a {config.family} model as GGUF. {TO_FOLDER}")
    return mapping


def _pieces(config: ModelConfig) -> Iterator[GgufTensorSpec]:
    mapping = _get_mapping(config)
    for name, spec in parameter_specs(config).items():
        # A parameter that GGUF has no name for is refused by `build_gguf_metadata`.
        pattern = spec.layer_prefix.replace("layers", "blk") + GGUF.names.get(spec.key, spec.key)
        before, after = spec.shape[: spec.row_axis], spec.shape[spec.row_axis + 1 :]
        for part in spec.parts:
            shape = (*before, len(part.rows), *after)
            if spec.role in (Role.DENSE_FFN, Role.SHARED_EXPERT, Role.SHARED_EXPERT_GATE):
                shape = shape[1:]  # GGUF leaves out their leading axis of one.
            index = (*(slice(None) for _ in before), slice(part.rows.start, part.rows.stop))
            head_dim = part.rope_head_dim if mapping.interleaves_rope else 0
            yield GgufTensorSpec(pattern.format(part=part.name), shape, name, index, head_dim)
        if spec.role is Role.EMBEDDING and config.tie_word_embeddings and mapping.needs_lm_head:
            yield GgufTensorSpec(GGUF.names["head"], spec.shape, name)


def _in_order(rows: Tensor, head: int) -> Tensor:
    """RoPE's pairs become neighbours."""
    return rows.unflatten(0, (-1, 2, head // 2)).transpose(1, 2) if head else rows
