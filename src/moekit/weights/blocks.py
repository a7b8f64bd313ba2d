"""A matrix in blocks, and its bytes in the types that GGUF defines."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from moekit.errors import MoekitError
from moekit.weights import BITS, BLOCK

KINDS = {"Q8_0": "q8", "Q4_0": "q4", "Q4_1": "q4m", "Q4_K": "q4m"}
"""GGUF's types whose codes our blocks take as they are."""

TYPES = {"q8": "Q8_0", "q4": "Q4_0"}
BLOCK_BYTES = {"Q8_0": 2 + BLOCK, "Q4_0": 2 + BLOCK // 2}
"""Of the types that moekit writes."""


class Blocks(NamedTuple):
    """An entry is `scale * (code - 2 ** (bits - 1))`, or in `q4m`, `scale * code + minimum`."""

    kind: str
    codes: np.ndarray  # uint8 [rows, blocks, BLOCK]
    factors: np.ndarray  # float16 [rows, blocks, 1 or 2]: the scale, and any minimum

    @classmethod
    def joined(cls, parts: Sequence["Blocks"]) -> "Blocks":
        if len(parts) == 1:
            return parts[0]
        codes, factors = (np.concatenate([part[field] for part in parts]) for field in (1, 2))
        return cls(parts[0].kind, codes, factors)

    @classmethod
    def from_bytes(cls, rows: np.ndarray, ggml_type: str) -> "Blocks":
        if ggml_type == "Q4_K":
            return _from_super_blocks(rows.reshape(len(rows), -1, 144))
        kind = KINDS[ggml_type]
        header = 2 * factors_in(kind)
        blocks = rows.reshape(len(rows), -1, header + BLOCK * BITS[kind] // 8)
        factors, codes = blocks[..., :header].view(np.float16), blocks[..., header:]
        return cls(kind, codes ^ 128 if kind == "q8" else _nibbles(codes), factors)

    def checked(self, model: str, parameter: str) -> "Blocks":
        if not np.isfinite(self.factors).all():
            raise MoekitError(
                f"{model}: {parameter} holds NaN or huge values. "
                "The checkpoint is damaged; use another copy."
            )
        return self

    def narrowed(self, columns: range, model: str) -> "Blocks":
        if columns.start % BLOCK or columns.stop % BLOCK:
            raise MoekitError(f"The blocks of {model} cannot be cut so finely. Use fewer ranks.")
        own = slice(columns.start // BLOCK, columns.stop // BLOCK)
        return Blocks(self.kind, *(np.ascontiguousarray(each[:, own]) for each in self[1:]))

    def to_bytes(self) -> np.ndarray:
        """`[rows, blocks, bytes]`"""
        first, second = np.split(self.codes, 2, -1)
        codes = self.codes ^ 128 if self.kind == "q8" else first | second << 4
        return np.concatenate([self.factors.view(np.uint8), codes], -1)

    def values(self) -> np.ndarray:
        """Float32, with the padding of the last block."""
        scales, *minimum = np.split(self.factors.astype(np.float32), self.factors.shape[-1], -1)
        start = minimum[0] if minimum else scales * -(2 ** (BITS[self.kind] - 1))
        values: np.ndarray = self.codes * scales + start
        return values.reshape(len(values), -1)


def factors_in(kind: str) -> int:
    return 2 if kind == "q4m" else 1


def _nibbles(pairs: np.ndarray) -> np.ndarray:
    """The low halves of some bytes come first, and then their high halves."""
    return np.concatenate([pairs & 15, pairs >> 4], -1)


def _from_super_blocks(raw: np.ndarray) -> Blocks:
    """Eight blocks have their scales and minima as 6-bit multiples of two float16 numbers."""
    units = raw[..., :4].view(np.float16).astype(np.float32) * np.array([1, -1], np.float32)
    # The first four blocks' multiples fill the low six bits of eight bytes. The others' are the
    # nibbles of four more bytes, below the two bits that were left in those eight.
    early, late = raw[..., 4:12], _nibbles(raw[..., 12:16])
    halves = [each.reshape(*raw.shape[:2], 2, 4) for each in (early & 63, late | early >> 6 << 4)]
    factors = (np.concatenate(halves, -1) * units[..., None]).mT.astype(np.float16, order="C")
    codes = _nibbles(raw[..., 16:].reshape(len(raw), -1, BLOCK))
    return Blocks("q4m", codes.reshape(len(raw), -1, BLOCK), factors.reshape(len(raw), -1, 2))
