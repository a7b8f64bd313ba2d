"""The operations as Triton kernels, for NVIDIA GPUs from Ampere on."""
