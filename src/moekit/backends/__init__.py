"""The backends that store a model's weights and KV cache, and run its operations."""
