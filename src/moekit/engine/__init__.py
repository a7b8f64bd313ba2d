"""The inference engine, which runs many requests in each step by continuous batching.

`engine.py` has the loop. In each step, `scheduler.py` chooses the tokens to compute (chunked
prefill and preemption) and gets their pages from `kv_cache.py` (the prefix cache).
`batch_builder.py` adds draft tokens from `speculative.py`, and one of the `runners` runs the model.
"""
