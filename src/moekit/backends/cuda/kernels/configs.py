"""The shapes in which the kernels cut their work. A table, so that nobody waits for autotuning."""

import math
from typing import NamedTuple

from moekit.backends.cuda.device import HOPPER, Gpu
from moekit.quant.formats import BLOCK_FORMATS


class GemmConfig(NamedTuple):
    block_m: int  # of activations
    block_n: int  # of the result, which are rows of the weights
    block_k: int
    num_warps: int
    num_stages: int


ANY = math.inf
Table = dict[str, dict[float, GemmConfig]]
"""For each kind of weights, the tile for up to so many rows through one matrix."""

HOPPER_GEMM_CONFIGS: Table = {
    "f32": {ANY: GemmConfig(32, 32, 64, 4, 3)},
    "bf16": {
        16: GemmConfig(16, 128, 128, 4, 5),
        64: GemmConfig(64, 128, 128, 4, 4),
        ANY: GemmConfig(128, 256, 64, 8, 3),
    },
    "fp8": {64: GemmConfig(64, 128, 128, 4, 6), ANY: GemmConfig(128, 256, 128, 8, 3)},
    "blocks": {
        32: GemmConfig(32, 64, 128, 4, 4),
        64: GemmConfig(64, 64, 128, 4, 4),
        768: GemmConfig(128, 128, 64, 4, 4),
        ANY: GemmConfig(256, 128, 64, 8, 4),
    },
}
DEFAULT_GEMM_CONFIGS: Table = {
    "f32": {ANY: GemmConfig(32, 32, 64, 4, 3)},
    "bf16": {32: GemmConfig(32, 64, 128, 4, 4), ANY: GemmConfig(128, 128, 64, 8, 3)},
    "fp8": {32: GemmConfig(32, 64, 256, 4, 4), ANY: GemmConfig(128, 128, 128, 8, 3)},
    "blocks": {32: GemmConfig(32, 64, 128, 4, 4), ANY: GemmConfig(128, 128, 64, 8, 3)},
}
"""These fit in the 99 kB of shared memory that the smallest chips have."""

MAX_GEMV_TOKENS = 2
"""Up to this many tokens, each choice of an expert is a product with one vector."""

NARROWEST = 64

EXPERT_IMBALANCE_FACTOR = 1.4
"""Tiles are chosen for an expert with this many times the mean number of rows."""


def get_gemm_config(gpu: Gpu, kind: str, rows_each: float) -> GemmConfig:
    return next(tile for most, tile in _tiles(gpu, kind).items() if rows_each <= most)


def get_lora_gemm_config(rows: int) -> GemmConfig:
    """For LoRA's factors. They are floats, which would overflow a tile that is sized for codes."""
    return GemmConfig(rows, 64, 32 if rows > 128 else 64, 4, 3)


def get_gemm_config_for_block_m(gpu: Gpu, kind: str, rows: int) -> GemmConfig:
    return next(tile for tile in _tiles(gpu, kind).values() if tile.block_m == rows)


def get_wgrad_config(gpu: Gpu, kind: str, rows: int, columns: int, multiple: int) -> GemmConfig:
    """For a weight's gradient, which sums over activations that come in such multiples."""
    tile = fit_config_to_shape(_tiles(gpu, kind)[ANY], columns, multiple)
    return tile._replace(block_m=min(tile.block_m, _covering(rows)))


def fit_config_to_shape(tile: GemmConfig, columns: int, depth: int) -> GemmConfig:
    """No larger than the matrix needs, which for an adapter's factor is little."""
    if columns < tile.block_n or columns % tile.block_n == 128:
        tile = tile._replace(block_n=min(_covering(columns), tile.block_n, 128), num_warps=4)
    return tile._replace(block_k=min(tile.block_k, _covering(depth)))


def _covering(size: int) -> int:
    """The least side of a tile that covers it."""
    return max(1 << (size - 1).bit_length(), 16)


def _tiles(gpu: Gpu, kind: str) -> dict[float, GemmConfig]:
    table = HOPPER_GEMM_CONFIGS if gpu.capability == HOPPER else DEFAULT_GEMM_CONFIGS
    return table["blocks" if kind in BLOCK_FORMATS else kind]


def shrink_config_for_occupancy(
    tile: GemmConfig, gpu: Gpu, row_tiles: int, columns: int
) -> GemmConfig:
    """Fewer columns, as long as the product would leave half of the chip idle."""
    while tile.block_n > NARROWEST and 2 * row_tiles * columns <= gpu.num_sms * tile.block_n:
        tile = tile._replace(block_n=tile.block_n // 2, num_warps=4)
    return tile


class AttentionKernelConfig(NamedTuple):
    block_q: int  # tokens times the heads that share their keys
    num_warps: int
    num_stages: int


def get_attention_config(
    gpu: Gpu, longest: int, group: int, head_bytes: int
) -> AttentionKernelConfig:
    """For chunks of up to `longest` tokens, and heads of so many bytes."""
    least = _covering(group)
    if head_bytes > 256:
        return AttentionKernelConfig(least, 4, 1)
    # Looking up a page takes a stage of its own, so five stages keep two pages in flight.
    stages = 5 if gpu.capability == HOPPER else 3
    if longest * group <= 64:
        return AttentionKernelConfig(least, 4, stages)
    return AttentionKernelConfig(max(least, 128), 8, stages)
