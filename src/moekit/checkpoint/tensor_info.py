"""A tensor where it lies in a file, as floats or as blocks of one of GGUF's types."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from moekit.errors import MoekitError
from moekit.quant import BLOCK_SIZE, Shape
from moekit.quant.formats import GGML_TO_QUANT_TYPE, WRITABLE_FORMATS, QuantizedMatrix
from moekit.utils.files import open_safetensors

STORED_FLOAT_DTYPES = {"BF16": np.uint16, "F16": np.float16, "F32": np.float32, "F64": np.float64}


class TensorInfo(NamedTuple):
    """Rows are counted as if the leading axes were flattened. A vector's are its values."""

    path: Path
    offset: int
    nbytes: int
    dtype: str
    shape: Shape

    def read_rows(self, first: int, count: int) -> np.ndarray:
        """Their bytes. Read, rather than mapped: mapped pages count against the process."""
        each = self.nbytes // math.prod(self.shape[:-1] or self.shape)
        data = np.fromfile(self.path, np.uint8, count * each, offset=self.offset + first * each)
        return data.reshape(count, each)

    def read_float32(self) -> np.ndarray:
        """The whole tensor, in float32."""
        count = math.prod(self.shape[:-1] or self.shape)
        return self.to_float32(self.read_rows(0, count)).reshape(self.shape)

    def to_float32(self, rows: np.ndarray) -> np.ndarray:
        if self.dtype == "BF16":
            values = np.left_shift(rows.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
        elif self.dtype in STORED_FLOAT_DTYPES:
            values = rows.view(STORED_FLOAT_DTYPES[self.dtype]).astype(np.float32, copy=False)
        elif self.dtype in WRITABLE_FORMATS:
            values = QuantizedMatrix.from_bytes(rows, self.dtype).dequantize()
        else:
            import gguf

            values = gguf.dequantize(rows, gguf.GGMLQuantizationType[self.dtype])
        return values[:, : self.shape[-1]] if len(self.shape) > 1 else values[:, 0]

    def to_blocks(self, rows: np.ndarray, kind: str) -> QuantizedMatrix:
        """As they are, if they are of this kind, and otherwise rounded to it."""
        if GGML_TO_QUANT_TYPE.get(self.dtype) == kind:
            return QuantizedMatrix.from_bytes(rows, self.dtype)
        from moekit.quant.rtn import quantize  # imports Numba: never in a warm start

        return quantize(self.to_float32(rows), kind)


def read_safetensors_header(path: Path) -> dict[str, TensorInfo]:
    with open_safetensors(path) as checked, path.open("rb") as file:
        names, length = checked.keys(), int.from_bytes(file.read(8), "little")
        entries = json.loads(file.read(length))
    return parse_safetensors_header(
        path, {n: entries[n] for n in names}, entries.get("__metadata__"), 8 + length
    )


def parse_safetensors_header(
    path: Path, entries: Mapping[str, Any], metadata: Mapping[str, str] | None, start: int = 0
) -> dict[str, TensorInfo]:
    """moekit's own blocks are bytes, `[..., rows, blocks, bytes]`, with widths in the metadata."""
    widths = json.loads((metadata or {}).get("moekit", "{}")).get("widths", {})
    types, header = {each.block_bytes: name for name, each in WRITABLE_FORMATS.items()}, {}
    for name, entry in entries.items():
        dtype, shape, (first, last) = (entry[key] for key in ("dtype", "shape", "data_offsets"))
        in_blocks = dtype == "U8" and name in widths and len(shape) > 2 and shape[-1] in types
        if in_blocks and shape[-2] == -(-widths[name] // BLOCK_SIZE):
            dtype, shape = types[shape[-1]], (*shape[:-2], widths[name])
        elif dtype not in STORED_FLOAT_DTYPES:
            raise MoekitError(
                f"{path} holds {name} as {dtype}. Use an unquantised checkpoint, or a GGUF file."
            )
        header[name] = TensorInfo(path, start + first, last - first, dtype, tuple(shape))
    return header
