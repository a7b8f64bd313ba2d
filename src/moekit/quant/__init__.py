"""Block formats for weights, the quantisers that make them, and the store that pages experts."""

Shape = tuple[int, ...]

BLOCK_SIZE = 32
"""Consecutive values of a row that share one scale."""

QUANT_BITS = {"q8": 8, "q4": 4, "q4m": 4}
"""The kinds of blocks. `q4m` has a minimum beside each scale, and comes only from GGUF files."""
