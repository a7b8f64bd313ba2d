"""The operations that the model calls, their arguments, and their reference implementation."""

PAGE_SIZE = 64
"""The number of tokens in a page of the KV cache."""
