"""The Numba kernels for inference. Only the subprocess that compiles them imports this package."""
