"""What a GGUF file says of itself, in terms that JSON can hold."""

import json
import re
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from moekit.checkpoint.config_reader import JsonDict
from moekit.checkpoint.gguf import hparams, vocab
from moekit.checkpoint.tensor_info import STORED_FLOAT_DTYPES
from moekit.errors import MoekitError

REDOWNLOAD_HINT = "Download or copy it again."


def read_gguf_header(paths: Sequence[Path], name: str) -> JsonDict:
    """The `files` that a folder would have, the `tensors` as `Stored`, and the `file_type`."""
    import gguf

    readers = [_open(path, name if len(paths) == 1 else path.name) for path in paths]
    try:
        metadata = {key: _plain(field) for key, field in readers[0].fields.items()}
        tensors = [
            _entry(index, each) for index, reader in enumerate(readers) for each in reader.tensors
        ]
        stated = metadata.get("split.count") or 1, metadata.get("split.tensors.count", len(tensors))
        if stated != (len(paths), len(dict(tensors))):
            raise MoekitError(
                f"{name} should be {stated[0]} file(s) with {stated[1]} tensors, and is "
                f"{len(paths)} with {len(dict(tensors))}. Give every part, under its own name."
            )
        for tensor in (t for reader in readers for t in reader.tensors):
            _require_known(tensor, name)
            if tensor.name == hparams.ROPE_FREQS_TENSOR:
                metadata[tensor.name] = tensor.data.tolist()
        files = _files(metadata, {tensor: entry[-1] for tensor, entry in tensors}, name)
    except MoekitError:
        raise
    except Exception as error:  # the tokenizers package raises nothing narrower
        raise MoekitError(
            f"The settings in {name} are inconsistent ({error!r}). {REDOWNLOAD_HINT}"
        ) from error
    names = {kind.value: kind.name.partition("_")[2] for kind in gguf.LlamaFileType}
    file_type = names.get(metadata.get("general.file_type"), "GGUF")  # type: ignore[arg-type]
    return {"files": files, "tensors": dict(tensors), "file_type": file_type}


def _open(path: Path, name: str) -> Any:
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
            raise _unsupported(name, f"number {unknown[1]}") from error
        cause = (
            "its version is not 2 or 3" if "version" in str(error) else "it is cut off or damaged"
        )
        raise MoekitError(f"Cannot read {name}: {cause}. {REDOWNLOAD_HINT}") from error
    if reader.endianess != gguf.GGUFEndian.LITTLE:
        raise MoekitError(f"{name} is for big-endian machines. Use the usual file.")
    spans = sorted((tensor.data_offset, tensor.n_bytes) for tensor in reader.tensors)
    if any(start + size > after for (start, size), (after, _) in pairwise(spans)):
        raise MoekitError(f"Cannot read {name}: its tensors overlap. {REDOWNLOAD_HINT}")
    return reader


def _plain(field: Any) -> Any:
    """A float32 becomes the shortest decimal that stands for it, such as 0.22."""
    value = field.contents()
    return float(str(np.float32(value))) if isinstance(value, float) else value


def _entry(file: int, tensor: Any) -> tuple[str, tuple[Any, ...]]:
    """GGUF lists a shape innermost first, and drops a router's axis if that is 1 long."""
    shape = tuple(reversed(tensor.shape.tolist()))
    shape = (1, *shape) if len(shape) == 1 and "ffn_gate_inp" in tensor.name else shape
    return tensor.name, (
        file,
        tensor.data_offset,
        int(tensor.n_bytes),
        tensor.tensor_type.name,
        shape,
    )


def _require_known(tensor: Any, name: str) -> None:
    import gguf

    kind = tensor.tensor_type
    if kind.name in STORED_FLOAT_DTYPES:
        return
    try:
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        raise _unsupported(name, kind.name) from None
    if len(tensor.shape) < 2:
        raise _unsupported(name, f"{kind.name} in the vector {tensor.name}")


def _unsupported(name: str, kind: str) -> MoekitError:
    return MoekitError(
        f"{name} has blocks of type {kind}, which is not supported. Use a Q4_K_M or Q8_0 file."
    )


def _files(metadata: JsonDict, shapes: dict[str, Any], name: str) -> dict[str, str]:
    def token(key: str) -> int | None:
        return metadata.get(f"{vocab.KEY_PREFIX}{key}_token_id")

    config = hparams.to_hf_config(metadata, shapes, name)
    config |= {"bos_token_id": token("bos"), "eos_token_id": token("eos")}
    given = {
        name: metadata.get(f"general.sampling.{k}") for name, k in hparams.SAMPLING_KEYS.items()
    }
    given["eos_token_id"] = vocab.get_eos_ids(metadata) or None
    generation = {name: value for name, value in given.items() if value is not None}
    files = {"config.json": config, "generation_config.json": generation}
    texts = {file: json.dumps(fields, indent=2) for file, fields in files.items()}
    return texts | vocab.to_tokenizer_files(metadata, name)
