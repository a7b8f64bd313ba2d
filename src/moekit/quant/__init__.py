"""Block quantisation of weights: the formats, round-to-nearest (RTN), and GPTQ."""

Shape = tuple[int, ...]

BLOCK_SIZE = 32
"""The number of consecutive weights in a row that share one scale."""
