"""Structured output: constrained decoding with JSON schemas, regular expressions and grammars.

`grammar` compiles a request into one llguidance grammar, and `matcher` masks the logits at each
step. llguidance itself runs in `mask_process`, which `mask_workers` starts and restarts.
"""
