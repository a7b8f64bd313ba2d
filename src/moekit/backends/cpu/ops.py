"""The model's operations on the CPU, which append nodes to a graph instead of computing.

Every shape is checked here, once, because the kernels check nothing.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from moekit.backends.cpu import kernel_args as kernel
from moekit.backends.cpu.buffers import (
    NULL_PTR,
    NULL_ROWS,
    BufferPool,
    SymbolicTensor,
    row_stride,
    view_live_rows,
)
from moekit.backends.cpu.inputs import GraphInputs
from moekit.backends.cpu.kernel_args import RowBuffer
from moekit.backends.cpu.layout import (
    ACT_BLOCK_BYTES,
    GROUP_MATRIX,
    KV_SPLIT_SIZE,
    MAX_GROUP_ROWS,
    MAX_PARTIAL_ROWS,
    NUM_GROUP_FIELDS,
    NUM_TILE_FIELDS,
    PANEL_SIZE,
    PARTIAL_HEADER,
    QUERY_ROWS,
    SCORE_STRIDE,
    kv_head_bytes,
    pad_to_panel,
)
from moekit.backends.cpu.llvm import JitLibrary
from moekit.backends.cpu.weights import OffloadHandle, PackedWeight, pack_stack
from moekit.ops.batch import Batch, RoutingOverride
from moekit.ops.fallback import ReferenceFallback, map_operands, note_fallback
from moekit.ops.interface import ExpertWeights, LoraWeights, MlaWeights, Routing
from moekit.ops.kv_cache import PageLayout
from moekit.ops.reference import REFERENCE, split_kv_b
from moekit.ops.specs import SWIGLU, AttentionSpec, CacheSpec, MlaSpec, RouterSpec
from moekit.quant import BLOCK_SIZE

NO_LORA = kernel.LoraDelta(lora_b=NULL_PTR, lora_rank=0, shrunk=NULL_PTR)
NO_ROUTING_RULES = kernel.RoutingRules(values=NULL_PTR, stride=0, rule_indices=NULL_PTR)


class GraphBreak(NamedTuple):
    """A call to Python before node `start`. Each time it yields, the nodes up to `stop` run."""

    start: int
    stop: int
    callback: Callable[[], Iterable[object]]


def get_page_layout(spec: CacheSpec) -> PageLayout:
    """Return the layout that the attention kernels read."""
    head_bytes = kv_head_bytes(spec.key_dim, spec.value_dim)
    return PageLayout((spec.num_kv_heads, head_bytes), torch.uint8)


class CpuOps(ReferenceFallback):
    """Implements `Ops` by capturing a graph, in which each node is one kernel's argument record."""

    def __init__(self, inputs: GraphInputs, microkernels: JitLibrary) -> None:
        self.nodes: list[tuple[Any, ...]] = []
        self.graph_breaks: list[GraphBreak] = []
        # Each thread has this much scratch. SwiGLU needs a panel of both of its projections.
        self.scratch_floats = 2 * MAX_GROUP_ROWS * PANEL_SIZE
        self._inputs = inputs
        self._microkernels = microkernels
        self._buffers = BufferPool(inputs.max_num_tokens)

    def embed(self, ids: Tensor, table: PackedWeight, scale: float) -> Tensor:
        _require(ids is self._inputs.batch.input_ids, "the batch's input_ids")
        _require(table.bits == 8, "an 8-bit table")
        self._inputs.vocab_size = min(self._inputs.vocab_size, table.shape[0])
        id_rows = _get_rows(ids)
        out = self._buffers.new_tensor(id_rows.num_rows, table.shape[1])
        self.nodes.append(
            kernel.EmbedArgs(
                input_ids=id_rows.values, table=self._view_weight(table), scale=scale, out=out.rows
            )
        )
        return out

    def rope_cos_sin(self, positions: Tensor, inv_freq: Tensor) -> Tensor:
        rows = _get_rows(positions)
        out = self._buffers.new_tensor(rows.num_rows, 2 * len(inv_freq))
        self.nodes.append(
            kernel.RopeCosSinArgs(positions=rows.values, inv_freq=_pad(inv_freq), out=out.rows)
        )
        return out

    def add_rms_norm(
        self,
        residual: Tensor,
        hidden: Tensor | None,
        residual_scale: float,
        weight: Tensor,
        eps: float,
    ) -> tuple[Tensor, Tensor]:
        rows = _get_rows(residual, len(weight))
        if hidden is None:
            hidden_rows = NULL_ROWS
            residual_out = residual
        else:
            hidden_rows = _get_rows(hidden, rows.width, rows.num_rows)
            residual_out = self._buffers.new_tensor(rows.num_rows, rows.width)
        normed = self._buffers.new_tensor(rows.num_rows, rows.width)
        self.nodes.append(
            kernel.AddRmsNormArgs(
                residual=rows,
                hidden=hidden_rows,
                residual_scale=residual_scale,
                weight=_pad(weight),
                eps=eps,
                residual_out=_get_rows(residual_out),
                normed=normed.rows,
            )
        )
        return residual_out, normed

    def linear(
        self,
        x: Tensor,
        weight: PackedWeight,
        bias: Tensor | None = None,
        scale: float = 1.0,
        lora: LoraWeights | None = None,
    ) -> Tensor:
        out_features, in_features = weight.shape
        _require(bias is None or len(bias) == out_features, "a bias for each output")
        rows = _get_rows(x, in_features)
        out = self._buffers.new_tensor(rows.num_rows, out_features)
        quantized = self._quantize(rows, weight.bits)
        groups = self._group_by_expert(rows.num_rows)
        (delta,) = self._lora_shrink(lora, [weight], quantized, groups)
        self.nodes.append(
            kernel.MatmulArgs(
                weight=self._view_weight(weight),
                lora=delta,
                x=quantized,
                groups=groups,
                bias=NULL_PTR if bias is None else _pad(bias),
                scale=scale,
                out=out.rows,
            )
        )
        return out

    def attention(
        self,
        qkv: Tensor,
        cos_sin: Tensor,
        batch: Batch,
        spec: AttentionSpec,
        qk_norms: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        _require(batch is self._inputs.batch, "the batch that is being captured")
        q_size = spec.num_heads * spec.head_dim
        kv_size = spec.num_kv_heads * spec.head_dim
        rows = _get_rows(qkv, q_size + 2 * kv_size, self._inputs.num_tokens)
        if qk_norms:
            q_norm, k_norm = qk_norms
            self._qk_norm(rows, 0, q_size, q_norm, spec.norm_eps)
            self._qk_norm(rows, q_size, kv_size, k_norm, spec.norm_eps)
        attn = self._build_attention_state(spec)
        self.nodes.append(
            kernel.WriteKvCacheArgs(
                attn=attn,
                qkv=rows,
                cos_sin=_get_rows(cos_sin, spec.head_dim, rows.num_rows),
                clip_qkv=math.inf if spec.clip_qkv is None else spec.clip_qkv,
                scale=spec.scale,
            )
        )
        return self._paged_attention(attn)

    def latent_attention(
        self, q_kv: Tensor, cos_sin: Tensor, batch: Batch, spec: MlaSpec, weights: MlaWeights
    ) -> Tensor:
        _require(batch is self._inputs.batch, "the batch that is being captured")
        _require(len(weights.kv_a_norm) == spec.kv_lora_rank, "a norm weight for the latent")
        num_heads = spec.num_heads
        rows = _get_rows(q_kv, spec.q_size + spec.cache.key_dim, self._inputs.num_tokens)
        w_k, w_v = split_kv_b(weights.kv_b[0], None, spec, torch.float32)
        k_lora = v_lora = None
        if lora := weights.kv_b_lora:  # LoRA stays apart, since rounding would erase much of it.
            b_k, b_v = split_kv_b(lora.b, None, spec, torch.float32)
            a = lora.a.expand(num_heads, -1, -1)
            k_lora, v_lora = LoraWeights(b_k.mT, a.mT), LoraWeights(a, b_v)

        # The heads are grouped as if they were experts, and every token had chosen them all.
        head_ids = np.tile(np.arange(num_heads), (self._inputs.max_num_tokens, 1))
        ids = RowBuffer(head_ids, rows.num_rows, width=num_heads, stride=num_heads)
        groups = self._group_by_expert(rows.num_rows, ids, num_matrices=num_heads)
        attn = self._build_attention_state(spec)
        queries = self._matmul_by_head(rows, spec.qk_head_dim, w_k.mT, k_lora, groups)
        self.nodes.append(
            kernel.WriteLatentCacheArgs(
                attn=attn,
                q_kv=rows,
                absorbed_queries=queries,
                qk_head_dim=spec.qk_head_dim,
                cos_sin=_get_rows(cos_sin, spec.qk_rope_head_dim, rows.num_rows),
                rope_factor=spec.rope_factor,
                norm_weight=_pad(weights.kv_a_norm),
                norm_eps=spec.norm_eps,
                scale=spec.scale,
            )
        )
        latents = self._paged_attention(attn)
        values = self._matmul_by_head(latents.rows, spec.kv_lora_rank, w_v, v_lora, groups)
        out = self._buffers.new_tensor(rows.num_rows, num_heads * spec.v_head_dim)
        self.nodes.append(kernel.GatherHeadsArgs(heads=values, out=out.rows))
        return out

    def route(
        self,
        x: Tensor,
        weight: Tensor,
        spec: RouterSpec,
        bias: Tensor | None = None,
        override: RoutingOverride | None = None,
    ) -> Routing:
        num_experts, hidden_size = weight.shape
        _require(1 <= spec.top_k <= num_experts - spec.skip_top_k, f"a top-k of 1 to {num_experts}")
        _require(bias is None or len(bias) == num_experts, "a bias for each expert")
        rows = _get_rows(x, hidden_size)
        max_top_k = spec.top_k
        rules = NO_ROUTING_RULES
        if override:
            _require(override.rules.shape[2] == 1 + num_experts, "rules for these experts")
            max_top_k = max(spec.top_k, override.max_top_k)
            layer_rules = override.rules.numpy()[:, override.layer]
            rules = kernel.RoutingRules(
                values=layer_rules,
                stride=layer_rules.strides[0],
                rule_indices=_get_rows(override.rule_indices, num_rows=rows.num_rows).values,
            )
        ids = self._buffers.new_tensor(rows.num_rows, max_top_k, np.int64)
        gates = self._buffers.new_tensor(rows.num_rows, max_top_k)
        scores = self._buffers.new_tensor(rows.num_rows, num_experts)
        self._reserve_scratch(num_experts)
        self.nodes += [
            kernel.RouterLogitsArgs(x=rows, weight=_pad(weight), out=scores.rows),
            kernel.TopKArgs(
                scores=scores.rows,
                top_k=spec.top_k,
                use_sigmoid=spec.scoring == "sigmoid",
                renormalize=spec.renormalize,
                bias=NULL_PTR if bias is None else _pad(bias),
                skip_top_k=spec.skip_top_k,
                rules=rules,
                ids=ids.rows.values,
                gates=gates.rows,
            ),
        ]
        return Routing(ids, gates, scores)

    def experts(
        self,
        x: Tensor,
        weights: ExpertWeights,
        routing: Routing | None = None,
        add_to: Tensor | None = None,
    ) -> Tensor:
        if weights.activation != SWIGLU:
            return self.run_reference("experts", x, weights, routing, add_to)
        num_matrices, _, hidden_size = weights.gate_up.shape
        rows = _get_rows(x, hidden_size)
        ids = gates = add_to_rows = NULL_ROWS
        if routing is not None:
            ids = _get_rows(routing.ids, num_rows=rows.num_rows)
            gates = _get_rows(routing.gates, ids.width, rows.num_rows)
        if add_to is not None:
            add_to_rows = _get_rows(add_to, hidden_size, rows.num_rows)

        quantized = self._quantize(rows, weights.gate_up.bits)
        groups = self._group_by_expert(rows.num_rows, ids, weights.expert_map, num_matrices)
        start = len(self.nodes)
        expert_outputs = self._grouped_ffn(quantized, weights, groups)
        if offload := weights.gate_up.offload:
            callback = partial(_fetch_experts_in_waves, rows, groups, offload)
            self.graph_breaks.append(GraphBreak(start, len(self.nodes), callback))

        out = self._buffers.new_tensor(rows.num_rows, hidden_size)
        self.nodes.append(
            kernel.CombineArgs(
                expert_outputs=expert_outputs,
                sorted_rows=groups.sorted_rows,
                gates=gates,
                top_k=ids.width or 1,
                add_to=add_to_rows,
                out=out.rows,
            )
        )
        return out

    def select_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        _require(rows is self._inputs.batch.logits_indices, "the batch's logits_indices")
        source = _get_rows(x, num_rows=self._inputs.num_tokens)
        indices = _get_rows(rows)
        out = self._buffers.new_tensor(indices.num_rows, source.width, source.values.dtype.type)
        source_words = source.values.view(np.float32)
        self.nodes.append(
            kernel.SelectRowsArgs(
                x=source_words,
                stride=source_words.shape[1],
                indices=indices.values,
                num_rows=indices.num_rows,
                out=out.rows.values.view(np.float32),
            )
        )
        return out

    def host_callback(
        self, function: Callable[..., object], *tensors: Tensor, capturable: bool = False
    ) -> None:
        _require(not self._inputs.contains_any(tensors), "activations, not the batch's indices")
        operands = [_get_rows(tensor) for tensor in tensors]

        def callback() -> Iterable[object]:
            function(*(torch.from_numpy(view_live_rows(rows)) for rows in operands))
            return ()

        self.graph_breaks.append(GraphBreak(len(self.nodes), len(self.nodes), callback))

    def run_reference(self, operation: str, *args: Any) -> Tensor:
        """Break the graph here. The result has a row for each row of the first operand."""
        note_fallback(operation)
        function = getattr(REFERENCE, operation)
        # The graph keeps the buffers and not their tensors, so that the pool can reuse them.
        operands = map_operands(lambda x: x.rows if isinstance(x, SymbolicTensor) else x, args)

        def bind(batch: Batch | None, get_values: Callable[[RowBuffer], np.ndarray]) -> Any:
            def convert(operand: Any) -> Any:
                if isinstance(operand, RowBuffer):
                    return torch.from_numpy(get_values(operand))
                if isinstance(operand, PackedWeight) and len(operand.shape) == 2:
                    return operand[0]
                return batch if isinstance(operand, Batch) else operand

            return map_operands(convert, operands, leaf_type=RowBuffer)

        # A trial on one token of zeros, without the KV cache, gives the result's width.
        one_token = Batch.from_input_ids(torch.zeros(1, dtype=torch.int64))
        with torch.no_grad():
            trial = function(*bind(one_token, lambda x: np.zeros((1, x.width), x.values.dtype)))
        out = self._buffers.new_tensor(_get_rows(args[0]).num_rows, trial.shape[1])
        out_rows = out.rows
        inputs = self._inputs

        @torch.no_grad()
        def callback() -> Iterable[object]:
            if num_rows := out_rows.num_rows[0]:
                result = function(*bind(inputs.loaded_batch, view_live_rows))
                out_rows.values[:num_rows, out_rows.width :] = 0
                view_live_rows(out_rows)[:] = result.numpy()
            return ()

        self.graph_breaks.append(GraphBreak(len(self.nodes), len(self.nodes), callback))
        return out

    def _reserve_scratch(self, num_floats: int) -> None:
        self.scratch_floats = max(self.scratch_floats, pad_to_panel(num_floats))

    # Grouped matmuls

    def _view_weight(self, weight: PackedWeight) -> kernel.PackedWeightView:
        _require(isinstance(weight, PackedWeight), "packed weights")
        return weight.kernel_view(self._microkernels[f"matmul_{weight.quant_type}"])

    def _allocate_quantized(
        self, name: str, max_rows: int, width: int, weight_bits: int
    ) -> kernel.QuantizedRows:
        num_blocks = pad_to_panel(width) // BLOCK_SIZE
        return kernel.QuantizedRows(
            values=self._buffers.workspace(name, (max_rows, num_blocks, ACT_BLOCK_BYTES), np.uint8),
            num_blocks=num_blocks,
            quantize=self._microkernels[f"quantize_for_{weight_bits}bit"],
        )

    def _quantize(self, rows: RowBuffer, weight_bits: int) -> kernel.QuantizedRows:
        """Append the node that quantises activations to int8, for weights of so many bits."""
        max_rows = self._buffers.max_num_tokens
        out = self._allocate_quantized("quantized", max_rows, rows.width, weight_bits)
        self.nodes.append(kernel.QuantizeArgs(x=rows, out=out))
        return out

    def _group_by_expert(
        self,
        num_tokens: np.ndarray,
        ids: RowBuffer = NULL_ROWS,
        expert_map: Tensor | None = None,
        num_matrices: int = 1,
    ) -> kernel.GroupTable:
        """Append the node that sorts rows by matrix. Without `ids`, it only cuts up the rows."""
        top_k = ids.width or 1
        max_rows = self._buffers.max_num_tokens * top_k
        max_groups = num_matrices + max_rows // MAX_GROUP_ROWS
        workspace = self._buffers.workspace
        out = kernel.GroupTable(
            num_groups=workspace("num_groups", 1, np.int64),
            table=workspace("groups", (max_groups, NUM_GROUP_FIELDS), np.int64),
            input_rows=workspace("input_rows", max_rows, np.int64),
            sorted_rows=workspace("sorted_rows", max_rows, np.int64),
        )
        # The map is shared and not copied, because a host callback may move experts between steps.
        _require(expert_map is None or expert_map.is_contiguous(), "a contiguous expert_map")
        self._reserve_scratch(2 * num_matrices)
        self.nodes.append(
            kernel.GroupByExpertArgs(
                num_tokens=num_tokens,
                ids=ids.values,
                top_k=top_k,
                expert_map=NULL_PTR if expert_map is None else expert_map.numpy(),
                num_experts=num_matrices if expert_map is None else len(expert_map),
                num_matrices=num_matrices,
                out=out,
            )
        )
        return out

    def _lora_shrink(
        self,
        lora: LoraWeights | None,
        weights: list[PackedWeight],
        x: kernel.QuantizedRows,
        groups: kernel.GroupTable,
    ) -> list[kernel.LoraDelta]:
        """Append LoRA's shrink, and return each weight's delta. `lora.b` has their rows in turn."""
        if lora is None:
            return [NO_LORA] * len(weights)
        *stack_shape, out_features, in_features = weights[0].shape
        lora_rank = lora.a.shape[-2]
        a_shape = (*stack_shape, lora_rank, in_features)
        b_shape = (*stack_shape, len(weights) * out_features, lora_rank)
        _require(lora.a.shape == a_shape and lora.b.shape == b_shape, "LoRA weights that fit")
        shrunk = self._buffers.workspace("shrunk", (len(groups.input_rows), lora_rank), np.float32)
        self._reserve_scratch(in_features)
        self.nodes.append(
            kernel.LoraShrinkArgs(
                lora_a=_pad(lora.a, num_axes=1), lora_rank=lora_rank, x=x, groups=groups, out=shrunk
            )
        )
        return [
            kernel.LoraDelta(lora_b=_pad(lora_b, num_axes=1), lora_rank=lora_rank, shrunk=shrunk)
            for lora_b in lora.b.mT.chunk(len(weights), -1)
        ]

    def _grouped_ffn(
        self, x: kernel.QuantizedRows, weights: ExpertWeights, groups: kernel.GroupTable
    ) -> RowBuffer:
        """Append SwiGLU and the down projection, and return their output for each sorted row."""
        gate_proj, up_proj = weights.gate_up.split()
        down_proj = weights.down
        num_matrices, intermediate_size, hidden_size = gate_proj.shape
        _require(
            down_proj.shape == (num_matrices, hidden_size, intermediate_size),
            "a down projection shaped as the gate projection's transpose",
        )
        max_rows = len(groups.input_rows)
        hidden = self._allocate_quantized("hidden", max_rows, intermediate_size, down_proj.bits)
        gate_lora, up_lora = self._lora_shrink(
            weights.gate_up_lora, [gate_proj, up_proj], x, groups
        )
        self.nodes.append(
            kernel.SwiGLUArgs(
                gate_proj=self._view_weight(gate_proj),
                up_proj=self._view_weight(up_proj),
                gate_lora=gate_lora,
                up_lora=up_lora,
                x=x,
                groups=groups,
                out=hidden,
            )
        )
        return self._sorted_matmul(hidden, down_proj, weights.down_lora, groups)

    def _sorted_matmul(
        self,
        x: kernel.QuantizedRows,
        stack: PackedWeight,
        lora: LoraWeights | None,
        groups: kernel.GroupTable,
    ) -> RowBuffer:
        """Append a grouped matmul whose input, like its output, is in sorted order."""
        max_rows, width = len(groups.input_rows), stack.shape[1]
        sorted_groups = groups._replace(input_rows=self._inputs.arange(max_rows))
        stride = row_stride(width)
        values = self._buffers.workspace("sorted_outputs", (max_rows, stride), np.float32)
        out = RowBuffer(values=values, num_rows=NULL_PTR, width=width, stride=stride)
        (delta,) = self._lora_shrink(lora, [stack], x, sorted_groups)
        self.nodes.append(
            kernel.MatmulArgs(
                weight=self._view_weight(stack),
                lora=delta,
                x=x,
                groups=sorted_groups,
                bias=NULL_PTR,
                scale=1.0,
                out=out,
            )
        )
        return out

    def _matmul_by_head(
        self,
        x: RowBuffer,
        head_stride: int,
        stack: Tensor,
        lora: LoraWeights | None,
        groups: kernel.GroupTable,
    ) -> kernel.HeadRows:
        """Append a matmul of the start of each head in `x` with that head's own matrix."""
        packed = pack_stack(stack.numpy())
        num_heads, _, head_dim = packed.shape
        heads = self._allocate_quantized("heads", len(groups.input_rows), head_dim, packed.bits)
        self._reserve_scratch(head_dim)
        self.nodes.append(
            kernel.QuantizeHeadsArgs(
                x=x,
                num_heads=num_heads,
                head_stride=head_stride,
                head_dim=head_dim,
                sorted_rows=groups.sorted_rows,
                out=heads,
            )
        )
        out = self._sorted_matmul(heads, packed, lora, groups)
        return kernel.HeadRows(num_heads=num_heads, sorted_rows=groups.sorted_rows, rows=out)

    # Attention

    def _qk_norm(
        self, qkv: RowBuffer, first_column: int, num_columns: int, weight: Tensor, eps: float
    ) -> None:
        self.nodes.append(
            kernel.QkNormArgs(
                qkv=qkv,
                first_column=first_column,
                num_columns=num_columns,
                weight=_pad(weight),
                norm_size=len(weight),
                eps=eps,
            )
        )

    def _build_attention_state(self, spec: AttentionSpec | MlaSpec) -> kernel.PagedAttentionState:
        inputs, cache = self._inputs, spec.cache
        assert inputs.batch.kv_cache is not None
        layer_cache = inputs.batch.kv_cache.layers[spec.layer]
        _require(
            (layer_cache.shape[1:], layer_cache.dtype) == get_page_layout(cache),
            "a KV cache made for these heads",
        )
        _require(spec.num_heads % cache.num_kv_heads == 0, "whole groups of heads")
        padded_key_dim = pad_to_panel(cache.key_dim)
        max_queries = inputs.max_num_tokens * spec.num_heads
        return kernel.PagedAttentionState(
            num_sequences=inputs.num_sequences,
            cu_seqlens=inputs.cu_seqlens,
            positions=inputs.positions,
            page_indptr=inputs.page_indptr,
            page_table=inputs.page_table,
            kv_cache=layer_cache.numpy(),
            page_bytes=layer_cache.stride(0),
            head_bytes=layer_cache.stride(1),
            num_kv_heads=cache.num_kv_heads,
            gqa_ratio=spec.num_heads // cache.num_kv_heads,
            key_dim=cache.key_dim,
            padded_key_dim=padded_key_dim,
            value_dim=cache.value_dim,
            padded_value_dim=pad_to_panel(cache.value_dim),
            sliding_window=cache.sliding_window or 0,
            max_num_tokens=inputs.max_num_tokens,
            queries=self._buffers.workspace("queries", (max_queries, padded_key_dim), np.int16),
            query_scales=self._buffers.workspace("query_scales", max_queries, np.float32),
        )

    def _paged_attention(self, attn: kernel.PagedAttentionState) -> SymbolicTensor:
        """Append attention over the KV cache, after the node that has written this step's part."""
        workspace = self._reserve_attention_workspace(attn)
        width = attn.num_kv_heads * attn.gqa_ratio * attn.value_dim
        out = self._buffers.new_tensor(self._inputs.num_tokens, width)
        self.nodes += [
            kernel.PagedAttentionArgs(
                attn=attn,
                workspace=workspace,
                matmul_int16=self._microkernels["matmul_int16"],
                out=out.rows,
            ),
            kernel.MergeAttentionArgs(attn=attn, workspace=workspace, out=out.rows),
        ]
        return out

    def _reserve_attention_workspace(
        self, attn: kernel.PagedAttentionState
    ) -> kernel.AttentionWorkspace:
        """Reserve each thread's scratch, and return the memory that the threads share."""
        partial_size = PARTIAL_HEADER + attn.padded_value_dim
        # Each query has its running result, its partial result, its scores and its probabilities.
        query_floats = 2 * partial_size + 2 * SCORE_STRIDE
        max_queries = max(QUERY_ROWS, attn.gqa_ratio)
        self._reserve_scratch(PARTIAL_HEADER + 2 * KV_SPLIT_SIZE + max_queries * query_floats)

        self._reserve_scratch(2 * attn.padded_key_dim)  # Writing the cache holds one key twice.
        max_tiles = max(attn.max_num_tokens, MAX_PARTIAL_ROWS)
        partials_shape = attn.num_kv_heads, MAX_PARTIAL_ROWS, attn.gqa_ratio * partial_size
        return kernel.AttentionWorkspace(
            plan=self._buffers.workspace("attention_plan", 2, np.int64),
            tiles=self._buffers.workspace("tiles", (max_tiles, NUM_TILE_FIELDS), np.int64),
            partials=self._buffers.workspace("partials", partials_shape, np.float32),
        )


def _fetch_experts_in_waves(
    x: RowBuffer, groups: kernel.GroupTable, offload: OffloadHandle
) -> Iterator[None]:
    """Yield for each wave of offloaded experts, with only their groups left in the table.

    The sorted rows do not move, so together the waves fill the same output as one pass would.
    """
    table = groups.table[: groups.num_groups[0]].tolist()
    rows_per_expert: dict[int, int] = {}
    for expert, _, num_rows in table:
        rows_per_expert[expert] = rows_per_expert.get(expert, 0) + num_rows
    for arrived in offload.fetch(rows_per_expert, view_live_rows(x)):
        wave = [group for group in table if group[GROUP_MATRIX] in arrived]
        groups.table[: len(wave)] = wave
        groups.num_groups[0] = len(wave)
        yield


def _require(condition: bool, what: str) -> None:
    if not condition:
        raise ValueError(f"this operation needs {what}")


def _get_rows(
    tensor: Tensor, width: int | None = None, num_rows: np.ndarray | None = None
) -> RowBuffer:
    """Return a symbolic tensor's buffer, after checking any width and row count that are given."""
    if not isinstance(tensor, SymbolicTensor):
        raise TypeError("an operand was computed outside graph capture, and would not be replayed")
    _require(width in (None, tensor.rows.width), f"a width of {width}, not {tensor.rows.width}")
    _require(num_rows is None or num_rows is tensor.rows.num_rows, "operands with the same rows")
    return tensor.rows


def _pad(weight: Tensor, num_axes: int = 2) -> np.ndarray:
    """Return a small weight as an array, padded with zeros to whole panels on its last axes."""
    values = np.ascontiguousarray(weight.detach().numpy())
    padding = [(0, 0)] * (values.ndim - num_axes)
    padding += [(0, -size % PANEL_SIZE) for size in values.shape[-num_axes:]]
    return np.pad(values, padding) if any(after for _, after in padding) else values
