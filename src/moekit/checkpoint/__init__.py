"""Reads and writes checkpoints: safetensors folders, GGUF files and PEFT adapters.

A load goes through these modules in order. `resolve` finds the files, `model_config` parses the
config through one of the `families`, `weight_map` finds each parameter among the stored tensors,
and `reader` streams its rows to a backend. `export` and `gguf.export` write checkpoints.
"""
