"""Parses and checks a GGUF file's header, and gives it in a form that JSON can hold."""

import json
import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from moekit.checkpoint.config_reader import JsonDict
from moekit.checkpoint.gguf import hparams, vocab
from moekit.checkpoint.tensor_info import STORED_FLOAT_DTYPES
from moekit.checkpoint.tensor_layouts import GGUF
from moekit.errors import MoekitError
from moekit.quant import Shape

REDOWNLOAD_HINT = "Download or copy it again."


class TensorEntry(NamedTuple):
    """A `TensorInfo` whose file is given by its index among a split model's parts."""

    file_index: int
    offset: int
    nbytes: int
    dtype: str
    shape: Shape


def read_gguf_header(paths: Sequence[Path], name: str) -> JsonDict:
    """Parse the header of a GGUF file, or the headers of all the parts of a split one.

    The result has `files`, the text of the config and tokenizer files that a folder would have;
    `tensors`, a `TensorEntry` for each name; and `file_type`, such as `Q4_K_M`.
    """
    import gguf

    readers = [_open_reader(path, name if len(paths) == 1 else path.name) for path in paths]
    try:
        metadata = {key: _read_value(field) for key, field in readers[0].fields.items()}
        tensors = [(i, tensor) for i, reader in enumerate(readers) for tensor in reader.tensors]
        entries = {tensor.name: _build_entry(i, tensor) for i, tensor in tensors}
        num_files = metadata.get("split.count") or 1
        num_tensors = metadata.get("split.tensors.count", len(tensors))
        if num_files != len(paths) or num_tensors != len(entries):
            raise MoekitError(
                f"{name} should be {num_files} file(s) with {num_tensors} tensors, and is "
                f"{len(paths)} with {len(entries)}. Give every part, under its own name."
            )
        for _, tensor in tensors:
            _check_tensor_type(tensor, name)
            if tensor.name == hparams.ROPE_FREQS_TENSOR:
                metadata[tensor.name] = tensor.data.tolist()
        shapes = {tensor_name: entry.shape for tensor_name, entry in entries.items()}
        files = _build_files(metadata, shapes, name)
    except MoekitError:
        raise
    except Exception as error:  # The tokenizers package raises nothing narrower.
        raise MoekitError(
            f"The metadata in {name} is inconsistent ({error!r}). {REDOWNLOAD_HINT}"
        ) from error
    type_names = {each.value: each.name.partition("_")[2] for each in gguf.LlamaFileType}
    file_type = type_names.get(metadata.get("general.file_type", -1), "GGUF")
    return {"files": files, "tensors": entries, "file_type": file_type}


def _open_reader(path: Path, name: str) -> Any:
    import gguf

    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise MoekitError(
                f"{name} is not a GGUF file. Give one, a model's folder, or a hub id."
            )
    try:
        reader = gguf.GGUFReader(path)
    except (ValueError, LookupError, OverflowError) as error:
        if unknown := re.search(r"(\d+)\)? is not a valid GGMLQuantizationType", str(error)):
            raise _unsupported_type_error(name, f"number {unknown[1]}") from error
        is_wrong_version = "version" in str(error)
        cause = "its version is not 2 or 3" if is_wrong_version else "it is cut off or damaged"
        raise MoekitError(f"Cannot read {name}: {cause}. {REDOWNLOAD_HINT}") from error
    if reader.endianess != gguf.GGUFEndian.LITTLE:
        raise MoekitError(f"{name} is for big-endian machines. Use the usual file.")
    extents = sorted((tensor.data_offset, tensor.n_bytes) for tensor in reader.tensors)
    if any(start + size > next_start for (start, size), (next_start, _) in pairwise(extents)):
        raise MoekitError(f"Cannot read {name}: its tensors overlap. {REDOWNLOAD_HINT}")
    return reader


def _read_value(field: Any) -> Any:
    """A float32 becomes the shortest decimal that stands for it, such as 0.22."""
    value = field.contents()
    return float(str(np.float32(value))) if isinstance(value, float) else value


def _build_entry(file_index: int, tensor: Any) -> TensorEntry:
    """GGUF lists the innermost axis first, and stores the shared expert's gate as a vector."""
    shape = tuple(reversed(tensor.shape.tolist()))
    if len(shape) == 1 and tensor.name.endswith(GGUF.names["ffn.shared_router.weight"]):
        shape = (1, *shape)
    dtype = tensor.tensor_type.name
    return TensorEntry(file_index, tensor.data_offset, int(tensor.n_bytes), dtype, shape)


def _check_tensor_type(tensor: Any, name: str) -> None:
    """Refuse a type that the gguf package cannot dequantise, and any quantised vector."""
    import gguf

    ggml_type = tensor.tensor_type
    if ggml_type.name in STORED_FLOAT_DTYPES:
        return
    _, block_bytes = gguf.GGML_QUANT_SIZES[ggml_type]
    try:
        gguf.dequantize(np.zeros((1, block_bytes), np.uint8), ggml_type)
    except NotImplementedError:
        raise _unsupported_type_error(name, ggml_type.name) from None
    if len(tensor.shape) < 2:
        raise _unsupported_type_error(name, f"{ggml_type.name} in the vector {tensor.name}")


def _unsupported_type_error(name: str, type_name: str) -> MoekitError:
    return MoekitError(
        f"{name} has blocks of type {type_name}, which is not supported. Use a Q4_K_M or Q8_0 file."
    )


def _build_files(metadata: JsonDict, shapes: Mapping[str, Shape], name: str) -> dict[str, str]:
    hf_config = hparams.to_hf_config(metadata, shapes, name)
    for key in ("bos_token_id", "eos_token_id"):
        hf_config[key] = metadata.get(vocab.KEY_PREFIX + key)
    generation_config = {
        field: metadata[f"general.sampling.{key}"]
        for field, key in hparams.SAMPLING_KEYS.items()
        if f"general.sampling.{key}" in metadata
    }
    if eos_ids := vocab.get_eos_ids(metadata):
        generation_config["eos_token_id"] = eos_ids
    return {
        "config.json": json.dumps(hf_config, indent=2),
        "generation_config.json": json.dumps(generation_config, indent=2),
        **vocab.to_tokenizer_files(metadata, name),
    }
