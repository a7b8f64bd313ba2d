"""Training on a CPU: torch's matrix products, with compiled kernels for all that lies between."""
