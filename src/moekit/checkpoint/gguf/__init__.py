"""Reads and writes GGUF, the file format of llama.cpp, with its hyperparameters and vocabulary."""
