"""The CPU backend for quantised weights.

`graph.py` captures a step once, by running the model on `CpuOps`, and `threadpool.py` replays it
for each batch. The graph's nodes are the Numba kernels in `kernels/`, whose innermost loops are
the LLVM IR in `microkernels/`. `train/` is the CPU's training backend.
"""
