"""GGUF, the file format of llama.cpp: its settings, its vocabulary, reading and writing."""
