"""Block formats for weights, and the quantiser that makes them."""

BLOCK = 32
"""Consecutive values of a row that share one scale."""
