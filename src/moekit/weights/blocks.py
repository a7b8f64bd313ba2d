"""Weights as small integers with one scale for each block, in no processor's layout."""

from typing import NamedTuple

import numpy as np

from moekit.weights import BLOCK


class Blocks(NamedTuple):
    """A matrix whose entries are `scale * (code - 2 ** (bits - 1))`: GGUF's Q8_0 and Q4_0."""

    codes: np.ndarray  # uint8 [rows, blocks, BLOCK]
    scales: np.ndarray  # float16 [rows, blocks]
    bits: int

    def expand(self) -> np.ndarray:
        levels = self.codes.astype(np.float32) - 2 ** (self.bits - 1)
        values: np.ndarray = levels * self.scales[..., None].astype(np.float32)
        return values.reshape(-1, self.scales.shape[1] * BLOCK)
