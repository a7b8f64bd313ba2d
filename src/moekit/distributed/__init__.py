"""Data parallelism, expert parallelism and tensor parallelism, on `torch.distributed`.

Training uses FSDP2 (`fsdp.py`) and an all-to-all of tokens (`all_to_all.py`). Inference runs every
token on every rank, and joins the ranks' partial results with an all-reduce (`sharding.py`).
"""
