"""Structured output: constrained decoding with JSON schemas, regular expressions and grammars."""
