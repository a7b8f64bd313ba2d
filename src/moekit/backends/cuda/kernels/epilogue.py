"""What both kinds of product do with their sums."""

import triton
import triton.language as tl


@triton.jit
def apply_epilogue(
    sums: tl.tensor, bias: tl.tensor, outputs: tl.tensor, scale: tl.tensor, SWIGLU: tl.constexpr
) -> tl.tensor:
    """SwiGLU of each pair of columns, or else a bias and a scale."""
    if SWIGLU:
        gate, up = sums.reshape(sums.shape[0], sums.shape[1] // 2, 2).split()
        result = gate * tl.sigmoid(gate) * up
    elif bias is not None:
        result = (sums + tl.load(bias + outputs)[None, :]) * scale
    else:
        result = sums * scale
    return result
