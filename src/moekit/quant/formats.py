"""A matrix in blocks, and its bytes in the types that GGUF defines."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from moekit.errors import MoekitError
from moekit.quant import BLOCK_SIZE, QUANT_BITS

GGML_TO_QUANT_TYPE = {"Q8_0": "q8", "Q4_0": "q4", "Q4_1": "q4m", "Q4_K": "q4m"}
"""GGUF's types whose codes our blocks take as they are."""

QUANT_TYPE_TO_GGML = {"q8": "Q8_0", "q4": "Q4_0"}
GGML_BLOCK_BYTES = {"Q8_0": 2 + BLOCK_SIZE, "Q4_0": 2 + BLOCK_SIZE // 2}
"""Of the types that moekit writes."""


class QuantizedMatrix(NamedTuple):
    """An entry is `scale * (code - 2 ** (bits - 1))`, or in `q4m`, `scale * code + minimum`."""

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
        header = 2 * num_block_params(kind)
        blocks = rows.reshape(len(rows), -1, header + BLOCK_SIZE * QUANT_BITS[kind] // 8)
        factors, codes = blocks[..., :header].view(np.float16), blocks[..., header:]
        return cls(kind, codes ^ 128 if kind == "q8" else _nibbles(codes), factors)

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
        codes = self.codes ^ 128 if self.quant_type == "q8" else first | second << 4
        return np.concatenate([self.scales.view(np.uint8), codes], -1)

    def dequantize(self) -> np.ndarray:
        """Float32, with the padding of the last block."""
        scales, *minimum = np.split(self.scales.astype(np.float32), self.scales.shape[-1], -1)
        start = minimum[0] if minimum else scales * -(2 ** (QUANT_BITS[self.quant_type] - 1))
        values: np.ndarray = self.codes * scales + start
        return values.reshape(len(values), -1)


def num_block_params(kind: str) -> int:
    return 2 if kind == "q4m" else 1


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
        "q4m", codes.reshape(len(raw), -1, BLOCK_SIZE), factors.reshape(len(raw), -1, 2)
    )
