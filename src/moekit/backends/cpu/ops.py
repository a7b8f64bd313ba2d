"""The operations, as entries in a recording.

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
    KV_SPLIT_SIZE,
    MAX_GROUP_ROWS,
    MAX_PARTIAL_ROWS,
    NUM_TILE_FIELDS,
    PANEL_SIZE,
    PARTIAL_HEADER,
    QUERY_ROWS,
    SCORE_STRIDE,
    kv_head_bytes,
    pad_to_panel,
)
from moekit.backends.cpu.llvm import JitLibrary
from moekit.backends.cpu.weights import OffloadHandle, PackedWeight
from moekit.ops.batch import Batch, RoutingOverride
from moekit.ops.fallback import ReferenceFallback, map_operands, note_fallback
from moekit.ops.interface import ExpertWeights, LoraWeights, Routing
from moekit.ops.kv_cache import PageLayout
from moekit.ops.reference import REFERENCE
from moekit.ops.specs import SWIGLU, AttentionSpec, CacheSpec, RouterSpec
from moekit.quant import BLOCK_SIZE


class GraphBreak(NamedTuple):
    """Python runs before entry `start`. Each time that it yields, those up to `stop` run."""

    start: int
    stop: int
    callback: Callable[[], Iterable[object]]


def get_page_layout(spec: CacheSpec) -> PageLayout | None:
    """Return the layout that the attention kernels read, if they cover this kind of layer."""
    if spec.kind != "kv":
        return None
    return PageLayout((spec.num_kv_heads, kv_head_bytes(spec.key_dim)), torch.uint8)


class CpuOps(ReferenceFallback):
    def __init__(self, inputs: GraphInputs, tiles: JitLibrary) -> None:
        self.nodes: list[tuple[Any, ...]] = []
        self.graph_breaks: list[GraphBreak] = []
        self.scratch_floats = 2 * MAX_GROUP_ROWS * PANEL_SIZE
        self._inputs, self._tiles, self._buffers = inputs, tiles, BufferPool(inputs.max_num_tokens)

    def embed(self, ids: Tensor, table: PackedWeight, scale: float) -> Tensor:
        _require(
            ids is self._inputs.batch.input_ids and table.bits == 8, "the batch's ids and 8 bits"
        )
        self._inputs.vocab_size = min(self._inputs.vocab_size, table.shape[0])
        out = self._buffers.new_tensor(_rows(ids).live, table.shape[1])
        self.nodes.append(
            kernel.EmbedArgs(_rows(ids).values, self._matrices(table), scale, out.rows)
        )
        return out

    def rope_cos_sin(self, positions: Tensor, inv_freq: Tensor) -> Tensor:
        rows = _rows(positions)
        out = self._buffers.new_tensor(rows.live, 2 * len(inv_freq))
        self.nodes.append(kernel.RopeCosSinArgs(rows.values, _floats(inv_freq), out.rows))
        return out

    def add_rms_norm(
        self,
        residual: Tensor,
        hidden: Tensor | None,
        residual_scale: float,
        weight: Tensor,
        eps: float,
    ) -> tuple[Tensor, Tensor]:
        rows = _rows(residual, len(weight))
        added = NULL_ROWS if hidden is None else _rows(hidden, rows.width, rows.live)
        total = residual if hidden is None else self._buffers.new_tensor(rows.live, rows.width)
        normed = self._buffers.new_tensor(rows.live, rows.width)
        self.nodes.append(
            kernel.AddRmsNormArgs(
                rows, added, residual_scale, _floats(weight), eps, _rows(total), normed.rows
            )
        )
        return total, normed

    def linear(
        self,
        x: Tensor,
        weight: PackedWeight,
        bias: Tensor | None = None,
        scale: float = 1.0,
        lora: LoraWeights | None = None,
    ) -> Tensor:
        outputs, width = weight.shape
        _require(bias is None or len(bias) == outputs, "a bias for each output")
        rows = _rows(x, width)
        out = self._buffers.new_tensor(rows.live, outputs)
        inputs, groups = self._quantise(rows, weight.bits), self._group(rows.live)
        offsets = NULL_PTR if bias is None else _floats(bias)
        (correction,) = self._corrections(lora, [weight], inputs, groups)
        self.nodes.append(
            kernel.MatmulArgs(
                self._matrices(weight), correction, inputs, groups, offsets, scale, out.rows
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
        _require(batch is self._inputs.batch, "the recording's batch")
        queries, keys = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
        rows = _rows(qkv, queries + 2 * keys, self._inputs.num_tokens)
        for first, columns, norm in zip(
            (0, queries), (queries, keys), qk_norms or (), strict=False
        ):
            self.nodes.append(
                kernel.QkNormArgs(rows, first, columns, _floats(norm), len(norm), spec.norm_eps)
            )
        heads, workspace = self._heads(spec), self._buffers.workspace
        result = heads.group * (PARTIAL_HEADER + heads.size)
        work = kernel.AttentionWorkspace(
            workspace("attention", 2, np.int64),
            workspace("tiles", (max(heads.capacity, MAX_PARTIAL_ROWS), NUM_TILE_FIELDS), np.int64),
            workspace("partials", (spec.num_kv_heads, MAX_PARTIAL_ROWS, result), np.float32),
        )
        # For each query: its state, its partial, its scores and its weights.
        each = 2 * (PARTIAL_HEADER + heads.size) + 2 * SCORE_STRIDE
        self._need_scratch(PARTIAL_HEADER + 2 * KV_SPLIT_SIZE + max(QUERY_ROWS, heads.group) * each)
        angles = _rows(cos_sin, spec.head_dim, rows.live)
        clip = math.inf if spec.clip_qkv is None else spec.clip_qkv
        out = self._buffers.new_tensor(rows.live, queries)
        self.nodes += [
            kernel.WriteKvCacheArgs(heads, rows, angles, clip, spec.scale),
            kernel.PagedAttentionArgs(heads, work, self._tiles["pairs"], out.rows),
            kernel.MergeAttentionArgs(heads, work, out.rows),
        ]
        return out

    def route(
        self,
        x: Tensor,
        weight: Tensor,
        spec: RouterSpec,
        bias: Tensor | None = None,
        override: RoutingOverride | None = None,
    ) -> Routing:
        (experts, width), top_k = weight.shape, spec.top_k
        _require(1 <= top_k <= experts - spec.skip_top_k, f"1 to {experts} chosen experts")
        rows = _rows(x, width)
        most, rules = top_k, kernel.RoutingRules(NULL_PTR, 0, NULL_PTR)
        if override:
            _require(override.rules.shape[2] == 1 + experts, "rules for these experts")
            picks = _rows(override.rule_indices, live=rows.live)
            most, table = max(top_k, override.max_top_k), override.rules.numpy()[:, override.layer]
            rules = kernel.RoutingRules(table, table.strides[0], picks.values)
        ids = self._buffers.new_tensor(rows.live, most, np.int64)
        gates, scores = (self._buffers.new_tensor(rows.live, size) for size in (most, experts))
        self._need_scratch(experts)
        _require(bias is None or len(bias) == experts, "a bias for each expert")
        settings = (
            top_k,
            spec.scoring == "sigmoid",
            spec.renormalize,
            NULL_PTR if bias is None else _floats(bias),
        )
        self.nodes += [
            kernel.RouterLogitsArgs(rows, _floats(weight), scores.rows),
            kernel.TopKArgs(
                scores.rows, *settings, spec.skip_top_k, rules, ids.rows.values, gates.rows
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
        (gate, up), down, slots = weights.gate_up.split(), weights.down, weights.expert_map
        count, hidden_width, width = gate.shape
        _require(down.shape == (count, width, hidden_width), "down shaped as gate's transpose")
        rows = _rows(x, width)
        ids = NULL_ROWS if routing is None else _rows(routing.ids, live=rows.live)
        gates = NULL_ROWS if routing is None else _rows(routing.gates, ids.width, rows.live)
        base = NULL_ROWS if add_to is None else _rows(add_to, width, rows.live)
        chosen = ids.width or 1
        places = self._buffers.max_num_tokens * chosen

        inputs, groups = self._quantise(rows, gate.bits), self._group(rows.live, ids, slots, count)
        hidden = self._blocks("hidden", places, hidden_width, down.bits)
        in_place = groups._replace(sources=self._inputs.arange(places))
        values = self._buffers.workspace("outputs", (places, row_stride(width)), np.float32)
        outputs = RowBuffer(values, NULL_PTR, width, row_stride(width))
        out = self._buffers.new_tensor(rows.live, width)
        start = len(self.nodes)
        for_gate, for_up = self._corrections(weights.gate_up_lora, [gate, up], inputs, groups)
        self.nodes.append(
            kernel.SwiGLUArgs(
                self._matrices(gate), self._matrices(up), for_gate, for_up, inputs, groups, hidden
            )
        )
        (for_down,) = self._corrections(weights.down_lora, [down], hidden, in_place)
        self.nodes.append(
            kernel.MatmulArgs(
                self._matrices(down), for_down, hidden, in_place, NULL_PTR, 1.0, outputs
            )
        )
        if gate.offload:
            self.graph_breaks.append(
                GraphBreak(start, len(self.nodes), partial(_waves, rows, groups, gate.offload))
            )
        self.nodes.append(kernel.CombineArgs(outputs, groups.places, gates, chosen, base, out.rows))
        return out

    def select_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        _require(rows is self._inputs.batch.logits_indices, "the batch's wanted rows")
        source, wanted = _rows(x, live=self._inputs.num_tokens), _rows(rows)
        out = self._buffers.new_tensor(wanted.live, source.width, source.values.dtype.type)
        source_words, out_words = (each.values.view(np.float32) for each in (source, out.rows))
        self.nodes.append(
            kernel.SelectArgs(
                source_words, source_words.shape[1], wanted.values, wanted.live, out_words
            )
        )
        return out

    def host_callback(
        self, function: Callable[..., object], *tensors: Tensor, capturable: bool = False
    ) -> None:
        _require(not self._inputs.contains_any(tensors), "activations, not the batch's indices")
        operands = [_rows(tensor) for tensor in tensors]

        def call() -> Iterable[object]:
            function(*(torch.from_numpy(view_live_rows(rows)) for rows in operands))
            return ()

        self.graph_breaks.append(GraphBreak(len(self.nodes), len(self.nodes), call))

    def run_reference(self, operation: str, *args: Any) -> Tensor:
        """Break the graph here. The result has a row for each row of the first operand."""
        note_fallback(operation)
        function = getattr(REFERENCE, operation)

        def bind(batch: Batch | None, get_values: Callable[[RowBuffer], np.ndarray]) -> Any:
            def convert(operand: Any) -> Any:
                if isinstance(operand, RowBuffer):
                    return torch.from_numpy(get_values(operand))
                if isinstance(operand, PackedWeight) and len(operand.shape) == 2:
                    return operand[0]
                return batch if isinstance(operand, Batch) else operand

            return map_operands(convert, buffered, leaf_type=RowBuffer)

        # The graph keeps the buffers and not their tensors, so that the pool can reuse them.
        buffered = map_operands(lambda x: x.rows if isinstance(x, SymbolicTensor) else x, args)
        # A trial on one token of zeros, without the KV cache, gives the result's width.
        one_token = Batch.from_input_ids(torch.zeros(1, dtype=torch.int64))
        with torch.no_grad():
            trial = function(*bind(one_token, lambda x: np.zeros((1, x.width), x.values.dtype)))
        out = self._buffers.new_tensor(_rows(args[0]).live, trial.shape[1])
        out_rows, inputs = out.rows, self._inputs

        @torch.no_grad()
        def call() -> Iterable[object]:
            if num_rows := out_rows.live[0]:
                result = function(*bind(inputs.loaded_batch, view_live_rows))
                out_rows.values[:num_rows, out_rows.width :] = 0
                view_live_rows(out_rows)[:] = result.numpy()
            return ()

        self.graph_breaks.append(GraphBreak(len(self.nodes), len(self.nodes), call))
        return out

    def _need_scratch(self, floats: int) -> None:
        self.scratch_floats = max(self.scratch_floats, pad_to_panel(floats))

    def _matrices(self, weight: PackedWeight) -> kernel.PackedWeightView:
        _require(isinstance(weight, PackedWeight), "packed weights")
        return weight.kernel_view(self._tiles[f"multiply_{weight.quant_type}"])

    def _corrections(
        self,
        factors: LoraWeights | None,
        weights: list[PackedWeight],
        x: kernel.QuantizedRows,
        groups: kernel.GroupTable,
    ) -> list[kernel.LoraDelta]:
        """One for each of the weights, whose rows `factors.b` has in turn."""
        if factors is None:
            return [kernel.LoraDelta(NULL_PTR, 0, NULL_PTR)] * len(weights)
        (*count, outputs, width), rank = weights[0].shape, factors.a.shape[-2]
        shapes = (*count, rank, width), (*count, len(weights) * outputs, rank)
        _require((factors.a.shape, factors.b.shape) == shapes, "factors that fit the weights")
        out = self._buffers.workspace("projected", (len(groups.sources), rank), np.float32)
        self._need_scratch(width)
        self.nodes.append(kernel.LoraShrinkArgs(_floats(factors.a, 1), rank, x, groups, out))
        parts = factors.b.mT.chunk(len(weights), -1)
        return [kernel.LoraDelta(_floats(b, 1), rank, out) for b in parts]

    def _blocks(self, name: str, rows: int, width: int, bits: int) -> kernel.QuantizedRows:
        blocks = pad_to_panel(width) // BLOCK_SIZE
        values = self._buffers.workspace(name, (rows, blocks, ACT_BLOCK_BYTES), np.uint8)
        return kernel.QuantizedRows(values, blocks, self._tiles[f"quantise{bits}"])

    def _quantise(self, rows: RowBuffer, bits: int) -> kernel.QuantizedRows:
        out = self._blocks("inputs", self._buffers.max_num_tokens, rows.width, bits)
        self.nodes.append(kernel.QuantizeArgs(rows, out))
        return out

    def _group(
        self,
        live: np.ndarray,
        ids: RowBuffer = NULL_ROWS,
        slots: Tensor | None = None,
        matrices: int = 1,
    ) -> kernel.GroupTable:
        chosen, workspace = ids.width or 1, self._buffers.workspace
        places = self._buffers.max_num_tokens * chosen
        out = kernel.GroupTable(
            workspace("total", 1, np.int64),
            workspace("groups", (matrices + places // MAX_GROUP_ROWS, 3), np.int64),
            workspace("sources", places, np.int64),
            workspace("places", places, np.int64),
        )
        # The table is shared, not copied: a host call may move experts between steps.
        _require(slots is None or slots.is_contiguous(), "a contiguous table of slots")
        table, experts = (NULL_PTR, matrices) if slots is None else (slots.numpy(), len(slots))
        self._need_scratch(2 * matrices)
        self.nodes.append(
            kernel.GroupByExpertArgs(live, ids.values, chosen, table, experts, matrices, out)
        )
        return out

    def _heads(self, spec: AttentionSpec) -> kernel.PagedAttentionState:
        inputs, size = self._inputs, pad_to_panel(spec.head_dim)
        assert inputs.batch.kv_cache is not None
        cache = inputs.batch.kv_cache.layers[spec.layer]
        _require(
            (cache.shape[1:], cache.dtype) == get_page_layout(spec.cache),
            "a cache made for these heads",
        )
        _require(spec.num_heads % spec.num_kv_heads == 0, "whole groups of heads")
        queries = inputs.max_num_tokens * spec.num_heads
        return kernel.PagedAttentionState(
            sequences=inputs.num_sequences,
            bounds=inputs.cu_seqlens,
            positions=inputs.positions,
            page_bounds=inputs.page_indptr,
            pages=inputs.page_table,
            cache=cache.numpy(),
            page_bytes=cache.stride(0),
            head_bytes=cache.stride(1),
            kv_heads=spec.num_kv_heads,
            group=spec.num_heads // spec.num_kv_heads,
            head_size=spec.head_dim,
            size=size,
            window=spec.sliding_window or 0,
            capacity=inputs.max_num_tokens,
            queries=self._buffers.workspace("queries", (queries, size), np.int16),
            query_scales=self._buffers.workspace("query scales", queries, np.float32),
        )


def _waves(x: RowBuffer, groups: kernel.GroupTable, paging: OffloadHandle) -> Iterator[None]:
    """Narrow the groups to the experts that have arrived. Each row keeps its place throughout."""
    table = groups.table[: groups.total[0]].tolist()
    rows: dict[int, int] = {}
    for expert, _, count in table:
        rows[expert] = rows.get(expert, 0) + count
    for arrived in paging.fetch(rows, view_live_rows(x)):
        wave = [group for group in table if group[0] in arrived]
        groups.table[: len(wave)], groups.total[0] = wave, len(wave)
        yield


def _require(condition: bool, what: str) -> None:
    if not condition:
        raise ValueError(f"this operation needs {what}")


def _rows(tensor: Tensor, width: int | None = None, live: np.ndarray | None = None) -> RowBuffer:
    if not isinstance(tensor, SymbolicTensor):
        raise TypeError("an operand was computed outside the recording, and would not be replayed")
    _require(width in (None, tensor.rows.width), f"a width of {width}, not {tensor.rows.width}")
    _require(live is None or live is tensor.rows.live, "operands with the same rows")
    return tensor.rows


def _floats(tensor: Tensor, axes: int = 2) -> np.ndarray:
    """A small weight, with zeros up to whole panels along its last `axes`."""
    values = np.ascontiguousarray(tensor.detach().numpy())
    padding = [(0, 0)] * (values.ndim - axes) + [(0, -n % PANEL_SIZE) for n in values.shape[-axes:]]
    return np.pad(values, padding) if any(after for _, after in padding) else values
