"""The few operations that the model calls, and the back ends that provide them."""

PAGE_SIZE = 64
"""Tokens in a page of the key-value cache."""
