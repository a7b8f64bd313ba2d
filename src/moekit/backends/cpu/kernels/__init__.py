"""The Numba kernels. Only the process that compiles them imports this package."""
