"""The argument record of each inference kernel.

`CpuOps` fills a record with NumPy arrays, and its type selects the kernel. The kernel receives the
same record, in which each array has become a bare pointer, and `NULL_PTR` a null pointer. Anything
that changes between steps, such as the number of rows, is read from an array.
"""

from typing import Annotated, NamedTuple

import numpy as np

Float32Ptr = Annotated[np.ndarray, "float32"]
Int16Ptr = Annotated[np.ndarray, "int16"]
Int64Ptr = Annotated[np.ndarray, "int64"]
BytePtr = Annotated[np.ndarray, "uint8"]

FunctionPtr = int
"""The address of a compiled function, such as a microkernel."""


class RowBuffer(NamedTuple):
    """A matrix of activations. Its columns from `width` up to a whole panel hold zeros."""

    values: Float32Ptr
    num_rows: Int64Ptr  # This one integer is the number of rows in the current step.
    width: int
    stride: int


class QuantizedRows(NamedTuple):
    """Activations in blocks of int8, and the microkernel that quantises them."""

    values: BytePtr
    num_blocks: int  # in one row
    quantize: FunctionPtr


class PackedWeightView(NamedTuple):
    """A stack of packed matrices, and the microkernel that multiplies by one panel."""

    values: BytePtr
    stride: int
    slots: Int64Ptr  # Each matrix's slot under expert offload. If null, the slot is its index.
    num_panels: int
    num_blocks: int  # in one panel
    scale_bytes: int  # in one block
    plane_bytes: int  # in one block
    matmul: FunctionPtr


class GroupTable(NamedTuple):
    """The rows of a grouped matmul: one for each (token, expert) choice, sorted by matrix."""

    num_groups: Int64Ptr
    table: Int64Ptr  # Each group has its matrix, its first sorted row and its number of rows.
    input_rows: Int64Ptr  # For each sorted row, this is the row of the input that it reads.
    sorted_rows: Int64Ptr  # [num_tokens, top_k]: each choice's sorted row, or -1


class LoraDelta(NamedTuple):
    """What a matmul needs for LoRA's expand step: the B matrix, and the result of the shrink."""

    lora_b: Float32Ptr  # [num_matrices, lora_rank, padded out_features]
    lora_rank: int  # This is 0 without an adapter.
    shrunk: Float32Ptr  # [sorted rows, lora_rank]


class EmbedArgs(NamedTuple):
    """Arguments of `kernels.rowwise.embed`."""

    input_ids: Int64Ptr
    table: PackedWeightView
    scale: float
    out: RowBuffer


class RopeCosSinArgs(NamedTuple):
    """Arguments of `kernels.rowwise.rope_cos_sin`."""

    positions: Int64Ptr
    inv_freq: Float32Ptr
    out: RowBuffer


class SelectRowsArgs(NamedTuple):
    """Arguments of `kernels.rowwise.select_rows`, which copies any dtype as 32-bit words."""

    x: Float32Ptr
    stride: int
    indices: Int64Ptr
    num_rows: Int64Ptr
    out: Float32Ptr


class AddRmsNormArgs(NamedTuple):
    """Arguments of `kernels.rowwise.add_rms_norm`."""

    residual: RowBuffer
    hidden: RowBuffer  # If this is null, `residual_out` must be `residual` itself.
    residual_scale: float
    weight: Float32Ptr
    eps: float
    residual_out: RowBuffer
    normed: RowBuffer


class QuantizeArgs(NamedTuple):
    """Arguments of `kernels.rowwise.quantize`."""

    x: RowBuffer
    out: QuantizedRows


class LoraShrinkArgs(NamedTuple):
    """Arguments of `kernels.lora.lora_shrink`."""

    lora_a: Float32Ptr  # [num_matrices, lora_rank, padded in_features]
    lora_rank: int
    x: QuantizedRows
    groups: GroupTable
    out: Float32Ptr


class MatmulArgs(NamedTuple):
    """Arguments of `kernels.matmul.matmul`."""

    weight: PackedWeightView
    lora: LoraDelta
    x: QuantizedRows
    groups: GroupTable
    bias: Float32Ptr
    scale: float
    out: RowBuffer


class SwiGLUArgs(NamedTuple):
    """Arguments of `kernels.matmul.swiglu`."""

    gate_proj: PackedWeightView
    up_proj: PackedWeightView
    gate_lora: LoraDelta
    up_lora: LoraDelta
    x: QuantizedRows
    groups: GroupTable
    out: QuantizedRows


class RouterLogitsArgs(NamedTuple):
    """Arguments of `kernels.routing.router_logits`."""

    x: RowBuffer
    weight: Float32Ptr  # [num_experts, hidden_size], with both axes padded to whole panels
    out: RowBuffer


class RoutingRules(NamedTuple):
    """One layer of a `RoutingOverride`."""

    values: BytePtr
    stride: int
    rule_indices: Int64Ptr  # If this is null, no token's routing is overridden.


class TopKArgs(NamedTuple):
    """Arguments of `kernels.routing.select_top_k`."""

    scores: RowBuffer  # These are the router's logits, until the kernel overwrites them.
    top_k: int
    use_sigmoid: int
    renormalize: int
    bias: Float32Ptr
    skip_top_k: int
    rules: RoutingRules
    ids: Int64Ptr
    gates: RowBuffer


class GroupByExpertArgs(NamedTuple):
    """Arguments of `kernels.routing.group_by_expert`."""

    num_tokens: Int64Ptr
    ids: Int64Ptr  # If this is null, every token goes to the first matrix.
    top_k: int
    expert_map: Int64Ptr  # If this is null, an expert's matrix is its id.
    num_experts: int
    num_matrices: int
    out: GroupTable


class CombineArgs(NamedTuple):
    """Arguments of `kernels.routing.combine`."""

    expert_outputs: RowBuffer
    sorted_rows: Int64Ptr
    gates: RowBuffer  # If this is null, every gate is 1.
    top_k: int
    add_to: RowBuffer
    out: RowBuffer


class PagedAttentionState(NamedTuple):
    """A step's sequences and quantised queries, and one layer of their paged KV cache.

    For each KV head, a page holds these arrays in turn:

    - int16 keys, as `[PAGE_SIZE / PANEL_SIZE, padded_key_dim / 2, PANEL_SIZE, 2]`;
    - int16 values, as `[padded_value_dim / PANEL_SIZE, PAGE_SIZE / 2, PANEL_SIZE, 2]`;
    - a float32 scale for each key, and then one for each value.
    """

    num_sequences: Int64Ptr
    cu_seqlens: Int64Ptr
    positions: Int64Ptr
    page_indptr: Int64Ptr
    page_table: Int64Ptr
    kv_cache: BytePtr
    page_bytes: int
    head_bytes: int
    num_kv_heads: int
    gqa_ratio: int  # This many query heads share one KV head.
    key_dim: int
    padded_key_dim: int  # This is `key_dim`, rounded up to whole panels.
    value_dim: int
    padded_value_dim: int
    sliding_window: int  # This is 0 for full attention.
    max_num_tokens: int
    queries: Int16Ptr  # [num_kv_heads, max_num_tokens, gqa_ratio, padded_key_dim]
    query_scales: Float32Ptr


class QkNormArgs(NamedTuple):
    """Arguments of `kernels.rowwise.qk_norm`, for either the queries' columns or the keys'."""

    qkv: RowBuffer
    first_column: int
    num_columns: int
    weight: Float32Ptr
    norm_size: int
    eps: float


class WriteKvCacheArgs(NamedTuple):
    """Arguments of `kernels.kv_cache.write_kv_cache`."""

    attn: PagedAttentionState
    qkv: RowBuffer
    cos_sin: RowBuffer
    clip_qkv: float
    scale: float


class HeadRows(NamedTuple):
    """A row for each head of each token, sorted by head for a grouped matmul."""

    num_heads: int
    sorted_rows: Int64Ptr  # [num_tokens, num_heads]
    rows: RowBuffer


class QuantizeHeadsArgs(NamedTuple):
    """Arguments of `kernels.mla.quantize_heads`."""

    x: RowBuffer
    num_heads: int
    head_stride: int
    head_dim: int  # Only this many columns at the start of each head are taken.
    sorted_rows: Int64Ptr
    out: QuantizedRows


class WriteLatentCacheArgs(NamedTuple):
    """Arguments of `kernels.mla.write_latent_cache`."""

    attn: PagedAttentionState
    q_kv: RowBuffer
    absorbed_queries: HeadRows
    qk_head_dim: int
    cos_sin: RowBuffer
    rope_factor: float
    norm_weight: Float32Ptr
    norm_eps: float
    scale: float


class GatherHeadsArgs(NamedTuple):
    """Arguments of `kernels.mla.gather_heads`."""

    heads: HeadRows
    out: RowBuffer


class AttentionWorkspace(NamedTuple):
    """A step's division of attention into tiles, which is planned once and reused by the merge."""

    plan: Int64Ptr  # This holds the number of tiles, and whether each covers a single KV split.
    tiles: Int64Ptr
    partials: Float32Ptr


class PagedAttentionArgs(NamedTuple):
    """Arguments of `kernels.attention.paged_attention`."""

    attn: PagedAttentionState
    workspace: AttentionWorkspace
    matmul_int16: FunctionPtr
    out: RowBuffer


class MergeAttentionArgs(NamedTuple):
    """Arguments of `kernels.attention.merge_attention`."""

    attn: PagedAttentionState
    workspace: AttentionWorkspace
    out: RowBuffer


class ReplayState(NamedTuple):
    """A graph's nodes, and the state that its threads share in `kernels.replay`."""

    nodes: Int64Ptr  # Each node has the addresses of its plan, its work and its arguments.
    num_threads: int
    sync_state: Int64Ptr
    num_tasks: Int64Ptr  # for each node
    num_finished: Int64Ptr  # for each node
    num_claimed: Int64Ptr  # [num_threads, claimed_stride]
    claimed_stride: int
    scratch: Float32Ptr
    scratch_stride: int
    sched_yield: FunctionPtr
