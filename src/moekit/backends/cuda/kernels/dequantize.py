"""Reading the 8- and 4-bit codes of weights, inside kernels.

Four 32-bit words hold a run of 16 or 32 signed codes. Code `8j + 2t + e` of a run lies at bit
`16e + BITS * j` of word `t`. The matrix unit wants just those codes from thread `t` of four, in
pairs, so a thread expands its own word and passes nothing to its neighbours.
"""

import triton
import triton.language as tl

from moekit import quant

BLOCK_SIZE = tl.constexpr(quant.BLOCK_SIZE)


EXPAND_PAIR = tl.constexpr("""{ .reg .b32 low, sign, one;
    mov.b32 one, 0x3F803F80;
    lop3.b32 low, $1, $2, 0x43004300, 0xEA;
    lop3.b32 sign, $1, $3, 0xC300C300, 0xEA;
    fma.rn.bf16x2 low, low, one, sign;
    fma.rn.bf16x2 $0, low, $4, $5; }""")
"""Two codes times their scale plus their block's middle, with no slow conversion of an integer.

A code is its low bits less its sign bit. `lop3` masks each and puts it into the mantissa of a bf16
128 or -128, so the sum of the two is the code.
"""


@triton.jit
def zero_code_value(scales: tl.tensor, minima: tl.tensor) -> tl.tensor:
    """What a signed code of zero stands for, in a block with a minimum."""
    return minima.to(tl.float32) + 8 * scales.to(tl.float32)


@triton.jit
def _twice(values: tl.tensor) -> tl.tensor:
    return values.to(tl.float32).to(tl.bfloat16).to(tl.uint16, bitcast=True).to(tl.int32) * 0x10001


@triton.jit
def dequantize_tile(
    words: tl.tensor, scales: tl.tensor, minima: tl.tensor, BITS: tl.constexpr
) -> tl.tensor:
    """`[rows, words]` of codes, with `[rows, blocks]` of scales and of any minima, in bf16."""
    ROWS: tl.constexpr = words.shape[0]
    BLOCKS: tl.constexpr = scales.shape[1]
    # Joins, not a range of shifts: after a `tl.arange`, the result goes through shared memory.
    pairs = tl.join(words, words >> 8)
    if BITS == 4:
        pairs = tl.join(pairs, pairs >> 4)
    pairs = pairs.reshape(ROWS, words.shape[1] // 4, 4, 16 // BITS).permute(0, 1, 3, 2)
    pairs = pairs.reshape(ROWS, BLOCKS, BLOCK_SIZE // 2)

    signs = tl.full(pairs.shape, 0x10001 << (BITS - 1), tl.int32)
    factors, terms = _twice(scales)[:, :, None].broadcast_to(pairs.shape), tl.zeros_like(signs)
    if minima is not None:
        terms = _twice(zero_code_value(scales, minima))[:, :, None].broadcast_to(pairs.shape)
    operands = pairs, signs - 0x10001, signs, factors, terms
    both = tl.inline_asm_elementwise(EXPAND_PAIR, "=r,r,r,r,r,r", operands, tl.int32, True, 1)
    halves = tl.join(both.to(tl.int16), (both >> 16).to(tl.int16))
    return halves.to(tl.bfloat16, bitcast=True).reshape(ROWS, BLOCKS * BLOCK_SIZE)


@triton.jit
def load_int8_codes(row: tl.tensor, columns: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Some codes of one row of 8-bit words."""
    words = tl.load(row + columns // 16 * 4 + columns // 2 % 4, inside, 0)
    return (words >> (16 * (columns % 2) + (columns & 8))).to(tl.int8)


@triton.jit
def byte_to_column(BITS: tl.constexpr) -> tl.tensor:
    """The column that each byte of a block stands for. In 4 bits: low nibbles, then high."""
    byte = tl.arange(0, BLOCK_SIZE)
    half, j, t, e = byte // 16, byte % 2, byte // 4 % 4, byte // 2 % 2
    return 8 * (2 * half + j if BITS == 8 else half + 2 * j) + 2 * t + e


@triton.jit
def unpack_nibbles_x16(words: tl.tensor, HIGH: tl.constexpr) -> tl.tensor:
    """The low or high nibble of each of a word's bytes, as a signed byte of 16 times its value."""
    return (words << (4 - 4 * HIGH)) & -0x0F0F0F10


@triton.jit
def dp4a(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """The sum of the products of each word's four signed bytes."""
    return tl.inline_asm_elementwise(
        "dp4a.s32.s32 $0, $1, $2, 0;", "=r,r,r", [a, b], tl.int32, True, 1
    )
