"""The matmul epilogue, which the GEMM and GEMV kernels share."""

import triton
import triton.language as tl


@triton.jit
def apply_epilogue(
    acc: tl.tensor, bias_ptr: tl.tensor, offs_n: tl.tensor, scale: tl.tensor, SWIGLU: tl.constexpr
) -> tl.tensor:
    """Apply SwiGLU to each pair of columns, or else add any bias and multiply by `scale`."""
    if SWIGLU:
        gate, up = acc.reshape(acc.shape[0], acc.shape[1] // 2, 2).split()
        result = gate * tl.sigmoid(gate) * up
    elif bias_ptr is not None:
        result = (acc + tl.load(bias_ptr + offs_n)[None, :]) * scale
    else:
        result = acc * scale
    return result
