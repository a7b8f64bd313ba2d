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


class QuantizedMatrix(NamedTuple):
    """A matrix in one of `BLOCK_FORMATS`, with one code in each byte."""

    quant_type: str
    codes: np.ndarray  # uint8 [rows, blocks, BLOCK]
    scales: np.ndarray  # float16 [rows, blocks, 1 or 2]: the scale, and any minimum

    @classmethod
    def concatenate(cls, parts: Sequence["QuantizedMatrix"]) -> "QuantizedMatrix":
        if len(parts) == 1:
            return parts[0]
        codes, factors = (np.concatenate([part[field] for part in parts]) for field in (1, 2))
        return cls(parts[0].quant_type, codes, factors)

    @classmethod
    def from_bytes(cls, rows: np.ndarray, ggml_type: str) -> "QuantizedMatrix":
        if ggml_type == "Q4_K":
            return _from_super_blocks(rows.reshape(len(rows), -1, 144))
        kind = GGML_TO_QUANT_TYPE[ggml_type]
        block_format = BLOCK_FORMATS[kind]
        header = 2 * block_format.num_params
        blocks = rows.reshape(len(rows), -1, block_format.block_bytes)
        factors, codes = blocks[..., :header].view(np.float16), blocks[..., header:]
        return cls(kind, codes ^ 128 if block_format.bits == 8 else _nibbles(codes), factors)

    def check_finite(self, model: str, parameter: str) -> "QuantizedMatrix":
        if not np.isfinite(self.scales).all():
            raise MoekitError(
                f"{model}: {parameter} holds NaN or huge values. "
                "The checkpoint is damaged; use another copy."
            )
        return self

    def slice_columns(self, columns: range, model: str) -> "QuantizedMatrix":
        if columns.start % BLOCK_SIZE or columns.stop % BLOCK_SIZE:
            raise MoekitError(f"The blocks of {model} cannot be cut so finely. Use fewer ranks.")
        own = slice(columns.start // BLOCK_SIZE, columns.stop // BLOCK_SIZE)
        return QuantizedMatrix(
            self.quant_type, *(np.ascontiguousarray(each[:, own]) for each in self[1:])
        )

    def to_bytes(self) -> np.ndarray:
        """`[rows, blocks, bytes]`"""
        first, second = np.split(self.codes, 2, -1)
        is_bytewise = BLOCK_FORMATS[self.quant_type].bits == 8
        codes = self.codes ^ 128 if is_bytewise else first | second << 4
        return np.concatenate([self.scales.view(np.uint8), codes], -1)

    def dequantize(self) -> np.ndarray:
        """Float32, with the padding of the last block."""
        scales, *minimum = np.split(self.scales.astype(np.float32), self.scales.shape[-1], -1)
        start = minimum[0] if minimum else scales * -BLOCK_FORMATS[self.quant_type].zero_point
        values: np.ndarray = self.codes * scales + start
        return values.reshape(len(values), -1)


def _nibbles(pairs: np.ndarray) -> np.ndarray:
    """The low halves of some bytes come first, and then their high halves."""
    return np.concatenate([pairs & 15, pairs >> 4], -1)


def _from_super_blocks(raw: np.ndarray) -> QuantizedMatrix:
    """Eight blocks have their scales and minima as 6-bit multiples of two float16 numbers."""
    units = raw[..., :4].view(np.float16).astype(np.float32) * np.array([1, -1], np.float32)
    # The first four blocks' multiples fill the low six bits of eight bytes. The others' are the
    # nibbles of four more bytes, below the two bits that were left in those eight.
    early, late = raw[..., 4:12], _nibbles(raw[..., 12:16])
    halves = [each.reshape(*raw.shape[:2], 2, 4) for each in (early & 63, late | early >> 6 << 4)]
    factors = (np.concatenate(halves, -1) * units[..., None]).mT.astype(np.float16, order="C")
    codes = _nibbles(raw[..., 16:].reshape(len(raw), -1, BLOCK_SIZE))
    return QuantizedMatrix(
        "q4_1", codes.reshape(len(raw), -1, BLOCK_SIZE), factors.reshape(len(raw), -1, 2)
    )
