"""Writing a model as one GGUF file, a parameter at a time."""

import dataclasses
import math
import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moekit.checkpoint.encoder import Encoder
from moekit.checkpoint.families import Settings, from_config
from moekit.checkpoint.gguf import settings, vocabulary
from moekit.checkpoint.names import INTERLEAVED_IN_GGUF, NAMES, STACKED
from moekit.checkpoint.source import Source
from moekit.checkpoint.tensors import parameter_shapes
from moekit.config import ModelConfig
from moekit.errors import MoekitError
from moekit.files import read_json, replacing
from moekit.text.tokenizer import Tokenizer, end_of_text_ids
from moekit.weights import BITS, BLOCK, Shape
from moekit.weights.blocks import TYPES

FILE_TYPES = {"f32": "ALL_F32", "bf16": "MOSTLY_BF16", "q8": "MOSTLY_Q8_0", "q4": "MOSTLY_Q4_0"}


class Piece(NamedTuple):
    """A tensor of the file, which is a parameter or some of its rows."""

    name: str
    shape: Shape
    parameter: str
    rows: slice = slice(None)
    interleaved_head: int = 0


def describe(config: ModelConfig, source: Source) -> Settings:
    """A file's metadata. A model that llama.cpp would run differently is refused."""
    # It has no windows for these families, but within a window's length none is needed.
    context = min(config.context, *(window or config.context for window in config.windows))
    meant = dataclasses.replace(config, context=context, windows=(None,))
    metadata = settings.as_metadata(meant)
    shapes = {piece.name: piece.shape for piece in _pieces(config)}
    understood = from_config(settings.as_config(metadata, shapes, source.name))
    for name, value in vars(meant).items():
        if name != "family" and value != getattr(understood, name):
            raise MoekitError(
                f"GGUF cannot describe a {config.family} model whose {name} is {value}. "
                "Give a folder as --out."
            )
    source.fetch_tokenizer()
    tokenizer = Tokenizer.from_folder(source.text_folder)
    eos_ids = end_of_text_ids(source.folder, tokenizer)
    sampling = read_json(source.folder / "generation_config.json")
    for name, key in settings.SAMPLING.items():
        if (value := sampling.get(name)) is not None and name != "top_k":
            metadata[f"general.sampling.{key}"] = float(value)
        elif value is not None:
            metadata[f"general.sampling.{key}"] = int(value)
    if sampling.get("do_sample") is False:
        metadata["general.sampling.temp"] = 0.0
    return metadata | vocabulary.as_metadata(tokenizer, eos_ids, config.vocab_size)


def write_gguf(path: Path, metadata: Settings, encoder: Encoder) -> None:
    import gguf

    pieces, keys = list(_pieces(encoder.config)), dict(metadata)
    for piece in pieces:
        if encoder.kinds[piece.parameter] in BITS and piece.shape[-1] % BLOCK:
            encoder.kinds[piece.parameter] = "f32"  # GGUF has no padding
    divisors = torch.tensor(keys.pop(settings.ROPE_DIVISORS, [])).numpy()
    with replacing(path) as partial, encoder.working() as make:
        writer = gguf.GGUFWriter(partial, keys.pop("general.architecture"))
        writer.add_name(path.stem)
        writer.add_file_type(gguf.LlamaFileType[FILE_TYPES[encoder.weights]])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, value in keys.items():
            writer.add_key_value(key, value, _value_type(key, value))
        for piece in pieces:
            kind = encoder.kinds[piece.parameter]
            ggml_type = gguf.GGMLQuantizationType[TYPES.get(kind, kind.upper())]
            values, size = gguf.GGML_QUANT_SIZES[ggml_type]
            size *= math.prod(piece.shape) // values
            writer.add_tensor_info(piece.name, piece.shape, divisors.dtype, size, ggml_type)
        if len(divisors):
            name = settings.ROPE_DIVISORS
            writer.add_tensor_info(name, divisors.shape, divisors.dtype, divisors.nbytes)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            whole = lru_cache(1)(make)
            for piece in pieces:
                rows = _in_order(whole(piece.parameter)[piece.rows], piece.interleaved_head)
                writer.write_tensor_data(rows.contiguous().view(torch.uint8).numpy())
            if len(divisors):
                writer.write_tensor_data(divisors)
        finally:
            writer.close()


def _value_type(key: str, value: Any) -> Any:
    from gguf import GGUFValueType

    is_unsigned = type(value) is int and not key.startswith("general.sampling")
    return GGUFValueType.UINT32 if is_unsigned else GGUFValueType.get_type(value)


def _pieces(config: ModelConfig) -> Iterator[Piece]:
    for parameter, shape in parameter_shapes(config).items():
        key = re.sub(r"^layers\.\d+\.", "", parameter)
        name = (
            parameter.removesuffix(key).replace("layers", "blk") + STACKED.get(key, NAMES[key])[-1]
        )
        if "qkv" not in key:
            is_one = len(shape) > 1 and shape[0] == 1 and key not in (*STACKED, "ffn.router.weight")
            yield Piece(name, shape[is_one:], parameter)
            continue
        first, size = 0, config.head_size
        for which, heads in zip("qkv", (config.heads, *[config.kv_heads] * 2), strict=True):
            rows, first = slice(first, first + heads * size), first + heads * size
            interleaved = size * (which != "v" and config.family in INTERLEAVED_IN_GGUF)
            own = (heads * size, *shape[1:])
            yield Piece(name.format(qkv=which), own, parameter, rows, interleaved)


def _in_order(rows: Tensor, head: int) -> Tensor:
    """RoPE's pairs become neighbours."""
    return rows.unflatten(0, (-1, 2, head // 2)).transpose(1, 2) if head else rows
