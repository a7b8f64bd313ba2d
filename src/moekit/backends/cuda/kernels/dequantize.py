"""Device functions that dequantise 8-bit and 4-bit weights inside other kernels.

Four 32-bit words hold a run of signed codes: 16 codes of 8 bits, or 32 of 4 bits. Code
`8j + 2t + e` of a run lies at bit `16e + BITS * j` of word `t`. Those are exactly the pairs of
codes that the tensor cores take from thread `t` of four, so each thread dequantises its own word
and exchanges nothing with its neighbours.
"""

import triton
import triton.language as tl

from moekit import quant

BLOCK_SIZE = tl.constexpr(quant.BLOCK_SIZE)

DEQUANTIZE_PAIR_PTX = tl.constexpr("""{ .reg .b32 low, sign, one;
    mov.b32 one, 0x3F803F80;
    lop3.b32 low, $1, $2, 0x43004300, 0xEA;
    lop3.b32 sign, $1, $3, 0xC300C300, 0xEA;
    fma.rn.bf16x2 low, low, one, sign;
    fma.rn.bf16x2 $0, low, $4, $5; }""")
"""Computes `code * scale + offset` for two codes, without a slow integer-to-float conversion.

A signed code is its low bits minus its sign bit. `lop3` masks each of those and puts it into the
mantissa of a bf16 128 or -128, so that the sum of the two floats is the code.
"""


@triton.jit
def zero_code_value(scales: tl.tensor, mins: tl.tensor) -> tl.tensor:
    """Return the weight that a signed code of zero stands for, in a 4-bit block with a minimum."""
    return mins.to(tl.float32) + 8 * scales.to(tl.float32)


@triton.jit
def dequantize_tile(
    words: tl.tensor, scales: tl.tensor, mins: tl.tensor, BITS: tl.constexpr
) -> tl.tensor:
    """Dequantise `[rows, words]` of codes to bf16. `scales` and any `mins` are `[rows, blocks]`."""
    NUM_ROWS: tl.constexpr = words.shape[0]
    NUM_BLOCKS: tl.constexpr = scales.shape[1]
    # Shifting by a `tl.arange` instead of joining would send the result through shared memory.
    pairs = tl.join(words, words >> 8)
    if BITS == 4:
        pairs = tl.join(pairs, pairs >> 4)
    pairs = pairs.reshape(NUM_ROWS, words.shape[1] // 4, 4, 16 // BITS).permute(0, 1, 3, 2)
    pairs = pairs.reshape(NUM_ROWS, NUM_BLOCKS, BLOCK_SIZE // 2)

    sign_mask = tl.full(pairs.shape, 0x10001 << (BITS - 1), tl.int32)
    scale_pairs = _to_bf16x2(scales)[:, :, None].broadcast_to(pairs.shape)
    offsets = tl.zeros_like(sign_mask)
    if mins is not None:
        offsets = _to_bf16x2(zero_code_value(scales, mins))[:, :, None].broadcast_to(pairs.shape)
    args = pairs, sign_mask - 0x10001, sign_mask, scale_pairs, offsets
    packed = tl.inline_asm_elementwise(DEQUANTIZE_PAIR_PTX, "=r,r,r,r,r,r", args, tl.int32, True, 1)
    halves = tl.join(packed.to(tl.int16), (packed >> 16).to(tl.int16))
    return halves.to(tl.bfloat16, bitcast=True).reshape(NUM_ROWS, NUM_BLOCKS * BLOCK_SIZE)


@triton.jit
def _to_bf16x2(values: tl.tensor) -> tl.tensor:
    """Round each value to bf16, and put it into both halves of a 32-bit word."""
    return values.to(tl.float32).to(tl.bfloat16).to(tl.uint16, bitcast=True).to(tl.int32) * 0x10001


@triton.jit
def load_int8_codes(row_ptr: tl.tensor, cols: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load the codes of the given columns from one row of an 8-bit matrix."""
    words = tl.load(row_ptr + cols // 16 * 4 + cols // 2 % 4, mask, 0)
    return (words >> (16 * (cols % 2) + (cols & 8))).to(tl.int8)


@triton.jit
def byte_to_column(BITS: tl.constexpr) -> tl.tensor:
    """Return the column of each byte of a block. With 4 bits, low nibbles come before high ones."""
    byte = tl.arange(0, BLOCK_SIZE)
    half = byte // 16
    j = byte % 2
    t = byte // 4 % 4
    e = byte // 2 % 2
    return 8 * (2 * half + j if BITS == 8 else half + 2 * j) + 2 * t + e


@triton.jit
def unpack_nibbles_x16(words: tl.tensor, HIGH: tl.constexpr) -> tl.tensor:
    """Return the low or high nibble of each byte, as a signed byte of 16 times its value."""
    return (words << (4 - 4 * HIGH)) & -0x0F0F0F10


@triton.jit
def dp4a(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Return the dot product of the four signed bytes in each word of `a` and `b`."""
    return tl.inline_asm_elementwise(
        "dp4a.s32.s32 $0, $1, $2, 0;", "=r,r,r", [a, b], tl.int32, True, 1
    )
