"""Locates a tensor in a safetensors or GGUF file, and decodes its rows."""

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
"""The float types that a file may hold. NumPy has no bfloat16, so that is read as its bits."""


class TensorInfo(NamedTuple):
    """A tensor's place in a file. `dtype` is a float type or one of GGUF's quantised types.

    Rows are counted as if the leading axes were flattened. A vector's rows are its elements.
    """

    path: Path
    offset: int
    nbytes: int
    dtype: str
    shape: Shape

    @property
    def num_rows(self) -> int:
        return math.prod(self.shape[:-1] or self.shape)

    def read_rows(self, first_row: int, num_rows: int) -> np.ndarray:
        """Return the bytes of some rows, as `[rows, bytes]`."""
        row_bytes = self.nbytes // self.num_rows
        offset = self.offset + first_row * row_bytes
        # The file is read rather than mapped, since mapped pages count against the process.
        data = np.fromfile(self.path, np.uint8, num_rows * row_bytes, offset=offset)
        return data.reshape(num_rows, row_bytes)

    def read_float32(self) -> np.ndarray:
        """Return the whole tensor in float32."""
        return self.to_float32(self.read_rows(0, self.num_rows)).reshape(self.shape)

    def to_float32(self, rows: np.ndarray) -> np.ndarray:
        """Decode the bytes that `read_rows` gave, and drop any padding."""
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

    def to_blocks(self, rows: np.ndarray, quant_type: str) -> QuantizedMatrix:
        """Return the rows as they are if they are stored in `quant_type`, or else quantise them."""
        if GGML_TO_QUANT_TYPE.get(self.dtype) == quant_type:
            return QuantizedMatrix.from_bytes(rows, self.dtype)
        from moekit.quant.rtn import quantize  # This imports Numba, which a warm start avoids.

        return quantize(self.to_float32(rows), quant_type)


def read_safetensors_header(path: Path) -> dict[str, TensorInfo]:
    """Locate each tensor in a safetensors file, which the safetensors package checks first."""
    with open_safetensors(path) as checked, path.open("rb") as file:
        names = checked.keys()
        header_bytes = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(header_bytes))
    entries = {name: header[name] for name in names}
    return parse_safetensors_header(path, entries, header.get("__metadata__"), 8 + header_bytes)


def parse_safetensors_header(
    path: Path, entries: Mapping[str, Any], metadata: Mapping[str, str] | None, data_offset: int = 0
) -> dict[str, TensorInfo]:
    """Convert the entries of a safetensors header.

    moekit stores a quantised tensor as bytes of shape `[..., rows, blocks, bytes]`, and lists its
    true number of columns under `widths` in the metadata. The bytes in a block identify its type.
    """
    num_columns = json.loads((metadata or {}).get("moekit", "{}")).get("widths", {})
    ggml_types = {each.block_bytes: name for name, each in WRITABLE_FORMATS.items()}
    infos = {}
    for name, entry in entries.items():
        dtype, shape = entry["dtype"], entry["shape"]
        start, stop = entry["data_offsets"]
        is_quantized = (
            dtype == "U8"
            and name in num_columns
            and len(shape) > 2
            and shape[-1] in ggml_types
            and shape[-2] == -(-num_columns[name] // BLOCK_SIZE)
        )
        if is_quantized:
            dtype = ggml_types[shape[-1]]
            shape = (*shape[:-2], num_columns[name])
        elif dtype not in STORED_FLOAT_DTYPES:
            raise MoekitError(
                f"{path} holds {name} as {dtype}. Use an unquantised checkpoint, or a GGUF file."
            )
        infos[name] = TensorInfo(path, data_offset + start, stop - start, dtype, tuple(shape))
    return infos
