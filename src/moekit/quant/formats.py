"""The block formats of quantised weights, and their bytes in GGUF's types."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from moekit.errors import MoekitError
from moekit.quant import BLOCK_SIZE


class BlockFormat(NamedTuple):
    """A quantised type, in which each block of weights has integer codes and a float16 scale."""

    bits: int
    ggml_type: str  # This GGUF type has the same values and bytes.
    has_min: bool = False  # A weight is `scale * code + min`, not `scale * (code - zero_point)`.
    other_ggml_types: tuple[str, ...] = ()  # These GGUF types are read without a second rounding.
    levels: tuple[int, int] | None = None  # The quantiser's range, if moekit can write the type.

    @property
    def zero_point(self) -> int:
        return 1 << (self.bits - 1)

    @property
    def num_params(self) -> int:
        """The number of float16 values in a block, which are its scale and any minimum."""
        return 2 if self.has_min else 1

    @property
    def block_bytes(self) -> int:
        return 2 * self.num_params + BLOCK_SIZE * self.bits // 8


BLOCK_FORMATS = {
    "q8": BlockFormat(bits=8, ggml_type="Q8_0", levels=(-127, 127)),
    "q4": BlockFormat(bits=4, ggml_type="Q4_0", levels=(-8, 7)),
    "q4_1": BlockFormat(bits=4, ggml_type="Q4_1", has_min=True, other_ggml_types=("Q4_K",)),
}
"""The formats by the name that a `quant_type` holds."""

GGML_TO_QUANT_TYPE = {
    ggml_type: quant_type
    for quant_type, block_format in BLOCK_FORMATS.items()
    for ggml_type in (block_format.ggml_type, *block_format.other_ggml_types)
}

WRITABLE_FORMATS = {each.ggml_type: each for each in BLOCK_FORMATS.values() if each.levels}
"""The formats that moekit's own quantised checkpoints may hold, by GGUF type."""

Q4_K_SUPER_BLOCK_BYTES = 144


class QuantizedMatrix(NamedTuple):
    """A matrix in one of `BLOCK_FORMATS`, with one code in each byte."""

    quant_type: str
    codes: np.ndarray  # uint8 [rows, blocks, BLOCK_SIZE]
    scales: np.ndarray  # float16 [rows, blocks, 1 or 2]: the scale, and any minimum

    @classmethod
    def concatenate(cls, matrices: Sequence["QuantizedMatrix"]) -> "QuantizedMatrix":
        """Join the rows of matrices that have the same type."""
        if len(matrices) == 1:
            return matrices[0]
        codes = np.concatenate([matrix.codes for matrix in matrices])
        scales = np.concatenate([matrix.scales for matrix in matrices])
        return cls(matrices[0].quant_type, codes, scales)

    @classmethod
    def from_bytes(cls, rows: np.ndarray, ggml_type: str) -> "QuantizedMatrix":
        """Unpack `[rows, bytes]` of one of the GGUF types in `GGML_TO_QUANT_TYPE`."""
        if ggml_type == "Q4_K":
            return _from_q4_k(rows.reshape(len(rows), -1, Q4_K_SUPER_BLOCK_BYTES))
        quant_type = GGML_TO_QUANT_TYPE[ggml_type]
        block_format = BLOCK_FORMATS[quant_type]
        blocks = rows.reshape(len(rows), -1, block_format.block_bytes)
        header_bytes = 2 * block_format.num_params
        scales = blocks[..., :header_bytes].view(np.float16)
        packed = blocks[..., header_bytes:]
        # Q8_0 stores signed bytes, and flipping the top bit adds the zero point to them.
        codes = packed ^ 128 if block_format.bits == 8 else _unpack_nibbles(packed)
        return cls(quant_type, codes, scales)

    def to_bytes(self) -> np.ndarray:
        """Pack the matrix as its GGUF type does, into `[rows, blocks, bytes]`."""
        if BLOCK_FORMATS[self.quant_type].bits == 8:
            packed = self.codes ^ 128
        else:
            low, high = np.split(self.codes, 2, -1)
            packed = low | high << 4
        return np.concatenate([self.scales.view(np.uint8), packed], -1)

    def dequantize(self) -> np.ndarray:
        """Return the float32 values, including the padding in each row's last block."""
        block_format = BLOCK_FORMATS[self.quant_type]
        params = self.scales.astype(np.float32)
        scales = params[..., :1]
        mins = params[..., 1:] if block_format.has_min else scales * -block_format.zero_point
        values: np.ndarray = self.codes * scales + mins
        return values.reshape(len(values), -1)

    def check_finite(self, model_name: str, parameter: str) -> "QuantizedMatrix":
        """Return this matrix, unless a scale shows that its weights were NaN or too large."""
        if not np.isfinite(self.scales).all():
            raise MoekitError(
                f"{model_name}: {parameter} holds NaN or huge values. "
                "The checkpoint is damaged; use another copy."
            )
        return self

    def slice_columns(self, columns: range, model_name: str) -> "QuantizedMatrix":
        """Return a tensor-parallel shard of the columns, which must be whole blocks."""
        if columns.start % BLOCK_SIZE or columns.stop % BLOCK_SIZE:
            raise MoekitError(
                f"The blocks of {model_name} cannot be cut so finely. Use fewer ranks."
            )
        blocks = slice(columns.start // BLOCK_SIZE, columns.stop // BLOCK_SIZE)
        codes = np.ascontiguousarray(self.codes[:, blocks])
        scales = np.ascontiguousarray(self.scales[:, blocks])
        return QuantizedMatrix(self.quant_type, codes, scales)


def _unpack_nibbles(packed: np.ndarray) -> np.ndarray:
    """Return the low nibbles of the bytes on the last axis, followed by their high nibbles."""
    return np.concatenate([packed & 15, packed >> 4], -1)


def _from_q4_k(super_blocks: np.ndarray) -> QuantizedMatrix:
    """Convert Q4_K to `q4_1`, with the same codes.

    A super-block has eight blocks, whose scales and minima are 6-bit multiples of two float16s.
    """
    num_rows, num_super_blocks, _ = super_blocks.shape
    signs = np.array([1, -1], np.float32)  # Q4_K subtracts its minima.
    units = super_blocks[..., :4].view(np.float16).astype(np.float32) * signs

    # The first four blocks' multiples fill the low six bits of eight bytes. The others' are the
    # nibbles of four more bytes, below the two bits that were left over in those eight.
    eight_bytes = super_blocks[..., 4:12]
    first_four = eight_bytes & 63
    last_four = _unpack_nibbles(super_blocks[..., 12:16]) | eight_bytes >> 6 << 4
    shape = num_rows, num_super_blocks, 2, 4
    multiples = np.concatenate([first_four.reshape(shape), last_four.reshape(shape)], -1)
    scales = (multiples * units[..., None]).mT.astype(np.float16, order="C")

    codes = _unpack_nibbles(super_blocks[..., 16:].reshape(num_rows, -1, BLOCK_SIZE))
    return QuantizedMatrix(
        "q4_1", codes.reshape(num_rows, -1, BLOCK_SIZE), scales.reshape(num_rows, -1, 2)
    )
