"""Block formats for weights, and the quantiser that makes them."""

Shape = tuple[int, ...]

BLOCK = 32
"""Consecutive values of a row that share one scale."""
