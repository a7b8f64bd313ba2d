"""The argument record of each training kernel. They are passed as in `cpu/kernel_args.py`."""

from typing import NamedTuple

from moekit.backends.cpu.kernel_args import (
    BytePtr,
    Float32Ptr,
    FunctionPtr,
    Int64Ptr,
    PackedWeightView,
)

TILE_ROWS = 8
TILE_COLUMNS = 32

GROUP_TILE_ROWS = 16
"""Each expert's rows are padded to a multiple of this, as oneDNN compiles for every new shape."""

NORM_ROWS = 32
"""One task of RMSNorm's backward pass sums the weight's gradient over this many rows."""


class DenseMatrix(NamedTuple):
    """A contiguous matrix of float32 or bf16, with no padding."""

    values: BytePtr
    width: int
    is_bf16: int


class ParallelForState(NamedTuple):
    """A kernel's tasks, which any number of threads claim in chunks."""

    work: FunctionPtr
    args: Int64Ptr
    num_tasks: int
    chunk_size: int
    num_claimed: Int64Ptr  # This counts the claimed tasks, and then the claimed rows of `scratch`.
    scratch: Float32Ptr
    scratch_stride: int


class DenseSwiGLUArgs(NamedTuple):
    """Arguments of `rowwise.swiglu`. The gradients are null in the forward pass."""

    gate_up: DenseMatrix  # The gate and up projections' outputs are alternate rows.
    gates: Float32Ptr
    hidden: DenseMatrix
    d_hidden: DenseMatrix
    d_gate_up: DenseMatrix
    d_gates: Float32Ptr


class DenseCombineArgs(NamedTuple):
    """Arguments of `rowwise.combine`."""

    expert_outputs: DenseMatrix
    sorted_rows: Int64Ptr  # [num_tokens, top_k]: each choice's row, or -1
    top_k: int
    out: DenseMatrix


class LoraOperands(NamedTuple):
    """The operands of a grouped matmul in which one dimension is as small as a LoRA rank."""

    wide: DenseMatrix  # [rows, features]
    low_rank: DenseMatrix  # [rows, lora_rank]
    weights: Float32Ptr  # [num_experts, padded_rank, padded_width]
    padded_rank: int  # Both sizes are padded to whole tiles.
    padded_width: int


class GroupedShrinkArgs(NamedTuple):
    """Arguments of `lora.grouped_shrink`."""

    operands: LoraOperands
    tile_expert_ids: Int64Ptr


class GroupedExpandArgs(NamedTuple):
    """Arguments of `lora.grouped_expand`."""

    operands: LoraOperands
    tile_expert_ids: Int64Ptr


class GroupedWgradArgs(NamedTuple):
    """Arguments of `lora.grouped_wgrad`."""

    operands: LoraOperands
    expert_ends: Int64Ptr


class RmsNormForwardArgs(NamedTuple):
    """Arguments of `rowwise.add_rms_norm`."""

    residual: DenseMatrix
    hidden: DenseMatrix
    residual_scale: float
    weight: DenseMatrix
    eps: float
    residual_out: DenseMatrix
    normed: DenseMatrix
    inv_rms: Float32Ptr  # This is saved for the backward pass.


class RmsNormBackwardArgs(NamedTuple):
    """Arguments of `rowwise.add_rms_norm_backward`."""

    num_rows: int
    residual_out: DenseMatrix
    inv_rms: Float32Ptr
    weight: DenseMatrix
    residual_scale: float
    d_residual_out: DenseMatrix
    d_normed: DenseMatrix
    d_residual: DenseMatrix
    d_hidden: DenseMatrix
    d_weight: DenseMatrix  # Each task has its own row, and the caller sums them.


class RopeArgs(NamedTuple):
    """Arguments of `rowwise.rope`."""

    halves: DenseMatrix  # Each half of each head is a row.
    num_heads: int
    num_rotated: int  # Only this many of a token's heads are rotated, and the rest are copied.
    cos_sin: DenseMatrix  # Each token has a row of cosines and a row of sines.
    direction: float  # This is 1, or -1 in the backward pass.
    out: DenseMatrix


class VarlenAttentionArgs(NamedTuple):
    """Arguments of `attention.varlen_attention`."""

    qkv: DenseMatrix  # Each head of each token is a row.
    cu_seqlens: Int64Ptr
    num_heads: int
    num_kv_heads: int
    padded_dim: int
    sliding_window: int
    scale: float
    out: DenseMatrix  # In the backward pass, this is the output's gradient.
    d_qkv: DenseMatrix  # This is null in the forward pass.


def attention_scratch_floats(max_seqlen: int, padded_dim: int) -> int:
    """Count the floats for keys, values, scores and their gradients, and three tiles of queries."""
    floats_per_key = 4 * padded_dim + 2 * TILE_COLUMNS
    return (max_seqlen + TILE_COLUMNS) * floats_per_key + 3 * padded_dim * TILE_COLUMNS


class CrossEntropyArgs(NamedTuple):
    """Arguments of `rowwise.cross_entropy`."""

    logits: DenseMatrix  # The kernel overwrites these with their gradient.
    targets: Int64Ptr
    weights: Float32Ptr
    scale: float
    losses: Float32Ptr


class DequantizeArgs(NamedTuple):
    """Arguments of `rowwise.dequantize`."""

    weight: PackedWeightView
    matrix: int
    out_features: int
    in_features: int
    out: DenseMatrix  # [in_features, the out_features of all parts]
    first_column: int
