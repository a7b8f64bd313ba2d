"""The kernels' tile sizes. They come from tables, so that no request waits for autotuning."""

import math
from typing import NamedTuple

from moekit.backends.cuda.device import HOPPER, Gpu
from moekit.quant.formats import BLOCK_FORMATS


class GemmConfig(NamedTuple):
    """The tile sizes and launch options of a matmul."""

    block_m: int  # Rows of the activations.
    block_n: int  # Columns of the output, which are rows of the weights.
    block_k: int
    num_warps: int
    num_stages: int


class AttentionKernelConfig(NamedTuple):
    """The tile size and launch options of paged attention."""

    block_q: int  # Tokens times the query heads that share a KV head.
    num_warps: int
    num_stages: int


GemmConfigTable = dict[str, dict[float, GemmConfig]]
"""Maps a type of weights, and then an upper limit on the rows for one matrix, to a config."""

ANY_M = math.inf

HOPPER_GEMM_CONFIGS: GemmConfigTable = {
    "f32": {ANY_M: GemmConfig(32, 32, 64, 4, 3)},
    "bf16": {
        16: GemmConfig(16, 128, 128, 4, 5),
        64: GemmConfig(64, 128, 128, 4, 4),
        ANY_M: GemmConfig(128, 256, 64, 8, 3),
    },
    "fp8": {64: GemmConfig(64, 128, 128, 4, 6), ANY_M: GemmConfig(128, 256, 128, 8, 3)},
    "quantized": {
        32: GemmConfig(32, 64, 128, 4, 4),
        64: GemmConfig(64, 64, 128, 4, 4),
        768: GemmConfig(128, 128, 64, 4, 4),
        ANY_M: GemmConfig(256, 128, 64, 8, 4),
    },
}
DEFAULT_GEMM_CONFIGS: GemmConfigTable = {
    "f32": {ANY_M: GemmConfig(32, 32, 64, 4, 3)},
    "bf16": {32: GemmConfig(32, 64, 128, 4, 4), ANY_M: GemmConfig(128, 128, 64, 8, 3)},
    "fp8": {32: GemmConfig(32, 64, 256, 4, 4), ANY_M: GemmConfig(128, 128, 128, 8, 3)},
    "quantized": {32: GemmConfig(32, 64, 128, 4, 4), ANY_M: GemmConfig(128, 128, 64, 8, 3)},
}
"""These fit in the 99 kB of shared memory that the smallest supported GPUs have."""

MAX_GEMV_TOKENS = 2
"""Up to this many tokens, matmuls run as matrix-vector multiplications (GEMV)."""

MIN_BLOCK_N = 64
"""`shrink_config_for_occupancy` makes tiles no narrower than this."""

EXPERT_IMBALANCE_FACTOR = 1.4
"""Tiles are chosen for an expert with this many times the mean number of rows."""


def get_gemm_config(gpu: Gpu, quant_type: str, rows_per_matrix: float) -> GemmConfig:
    configs = _get_configs(gpu, quant_type)
    return next(config for max_rows, config in configs.items() if rows_per_matrix <= max_rows)


def get_gemm_config_for_block_m(gpu: Gpu, quant_type: str, block_m: int) -> GemmConfig:
    """Return the config for rows that are already padded to multiples of `block_m`."""
    configs = _get_configs(gpu, quant_type)
    return next(config for config in configs.values() if config.block_m == block_m)


def get_lora_gemm_config(block_m: int) -> GemmConfig:
    """LoRA weights are floats, so a tile sized for quantised weights would be too large."""
    return GemmConfig(block_m, 64, 32 if block_m > 128 else 64, 4, 3)


def get_wgrad_config(gpu: Gpu, quant_type: str, m: int, n: int, k_multiple: int) -> GemmConfig:
    """Return the config for an `[m, n]` gradient that sums over a multiple of `k_multiple` rows."""
    config = fit_config_to_shape(_get_configs(gpu, quant_type)[ANY_M], n, k_multiple)
    return config._replace(block_m=min(config.block_m, _round_up_to_block(m)))


def fit_config_to_shape(config: GemmConfig, n: int, k: int) -> GemmConfig:
    """Make the tile no larger than the matrix needs, which matters for small LoRA weights."""
    if n < config.block_n or n % config.block_n == 128:
        block_n = min(_round_up_to_block(n), config.block_n, 128)
        config = config._replace(block_n=block_n, num_warps=4)
    return config._replace(block_k=min(config.block_k, _round_up_to_block(k)))


def shrink_config_for_occupancy(config: GemmConfig, gpu: Gpu, num_pid_m: int, n: int) -> GemmConfig:
    """Halve `block_n` for as long as the matmul would leave half of the SMs idle."""
    while config.block_n > MIN_BLOCK_N and 2 * num_pid_m * n <= gpu.num_sms * config.block_n:
        config = config._replace(block_n=config.block_n // 2, num_warps=4)
    return config


def get_attention_config(
    gpu: Gpu, max_query_len: int, group_size: int, head_bytes: int
) -> AttentionKernelConfig:
    """`group_size` is the number of query heads that share a KV head."""
    min_block_q = _round_up_to_block(group_size)
    if head_bytes > 256:
        return AttentionKernelConfig(min_block_q, 4, 1)
    # The page table look-up takes a pipeline stage, so five stages keep two pages in flight.
    num_stages = 5 if gpu.capability == HOPPER else 3
    if max_query_len * group_size <= 64:
        return AttentionKernelConfig(min_block_q, 4, num_stages)
    return AttentionKernelConfig(max(min_block_q, 128), 8, num_stages)


def _get_configs(gpu: Gpu, quant_type: str) -> dict[float, GemmConfig]:
    table = HOPPER_GEMM_CONFIGS if gpu.capability == HOPPER else DEFAULT_GEMM_CONFIGS
    return table["quantized" if quant_type in BLOCK_FORMATS else quant_type]


def _round_up_to_block(size: int) -> int:
    """Round up to a valid side of a tile, which is a power of two and at least 16."""
    return max(1 << (size - 1).bit_length(), 16)
