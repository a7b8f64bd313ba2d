"""The Triton kernels. Each module has its launch functions first, and then its kernels."""
