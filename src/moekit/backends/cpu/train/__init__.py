"""The CPU's training backend, which uses torch's matmuls and fused Numba kernels between them."""
