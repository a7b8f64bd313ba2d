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

from moekit.ops.batch import Batch, Steering
from moekit.ops.cpu import arguments as kernel
from moekit.ops.cpu.arguments import Rows
from moekit.ops.cpu.buffers import ABSENT, NO_ROWS, Buffers, Deferred, live_rows, row_stride
from moekit.ops.cpu.compiler import Library
from moekit.ops.cpu.inputs import Inputs
from moekit.ops.cpu.layout import (
    ACTIVATION_BYTES,
    GROUP_ROWS,
    PANEL,
    PARTIAL_HEADER,
    PARTIAL_ROWS,
    QUERY_ROWS,
    SPAN,
    STRIDE,
    TILE_FIELDS,
    head_bytes,
    padded,
)
from moekit.ops.cpu.panels import Paging, Panels
from moekit.ops.interface import AttentionSpec, ExpertWeights, Factors, Routing, Scoring
from moekit.weights import BLOCK


class Pause(NamedTuple):
    """Python runs before entry `start`. Each time that it yields, those up to `stop` run."""

    start: int
    stop: int
    rounds: Callable[[], Iterable[object]]


class Recorder:
    def __init__(self, inputs: Inputs, tiles: Library) -> None:
        self.entries: list[tuple[Any, ...]] = []
        self.pauses: list[Pause] = []
        self.scratch_floats = 2 * GROUP_ROWS * PANEL
        self._inputs, self._tiles, self._buffers = inputs, tiles, Buffers(inputs.capacity)

    def embed(self, ids: Tensor, table: Panels, scale: float) -> Tensor:
        _require(ids is self._inputs.batch.ids and table.bits == 8, "the batch's ids and 8 bits")
        self._inputs.vocab_size = min(self._inputs.vocab_size, table.shape[0])
        out = self._buffers.tensor(_rows(ids).live, table.shape[1])
        self.entries.append(kernel.Embed(_rows(ids).values, self._matrices(table), scale, out.rows))
        return out

    def rotations(self, positions: Tensor, frequencies: Tensor) -> Tensor:
        rows = _rows(positions)
        out = self._buffers.tensor(rows.live, 2 * len(frequencies))
        self.entries.append(kernel.Rotations(rows.values, _floats(frequencies), out.rows))
        return out

    def add_norm(
        self, stream: Tensor, branch: Tensor | None, branch_scale: float, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        rows = _rows(stream, len(weight))
        added = NO_ROWS if branch is None else _rows(branch, rows.width, rows.live)
        total = stream if branch is None else self._buffers.tensor(rows.live, rows.width)
        normed = self._buffers.tensor(rows.live, rows.width)
        self.entries.append(
            kernel.AddNorm(
                rows, added, branch_scale, _floats(weight), eps, _rows(total), normed.rows
            )
        )
        return total, normed

    def linear(
        self,
        x: Tensor,
        weight: Panels,
        bias: Tensor | None = None,
        scale: float = 1.0,
        factors: Factors | None = None,
    ) -> Tensor:
        outputs, width = weight.shape
        _require(bias is None or len(bias) == outputs, "a bias for each output")
        rows = _rows(x, width)
        out = self._buffers.tensor(rows.live, outputs)
        inputs, groups = self._quantise(rows, weight.bits), self._group(rows.live)
        offsets = ABSENT if bias is None else _floats(bias)
        (correction,) = self._corrections(factors, [weight], inputs, groups)
        self.entries.append(
            kernel.Multiply(
                self._matrices(weight), correction, inputs, groups, offsets, scale, out.rows
            )
        )
        return out

    def attention(
        self,
        qkv: Tensor,
        rotations: Tensor,
        batch: Batch,
        spec: AttentionSpec,
        qk_norms: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        _require(batch is self._inputs.batch, "the recording's batch")
        queries, keys = spec.heads * spec.head_size, spec.kv_heads * spec.head_size
        rows = _rows(qkv, queries + 2 * keys, self._inputs.tokens)
        for first, columns, norm in zip(
            (0, queries), (queries, keys), qk_norms or (), strict=False
        ):
            self.entries.append(
                kernel.NormHeads(rows, first, columns, _floats(norm), len(norm), spec.norm_eps)
            )
        heads, workspace = self._heads(spec), self._buffers.workspace
        result = heads.group * (PARTIAL_HEADER + heads.size)
        work = kernel.Work(
            workspace("attention", 2, np.int64),
            workspace("tiles", (max(heads.capacity, PARTIAL_ROWS), TILE_FIELDS), np.int64),
            workspace("partials", (spec.kv_heads, PARTIAL_ROWS, result), np.float32),
        )
        # For each query: its state, its partial, its scores and its weights.
        each = 2 * (PARTIAL_HEADER + heads.size) + 2 * STRIDE
        self._need_scratch(PARTIAL_HEADER + 2 * SPAN + max(QUERY_ROWS, heads.group) * each)
        angles = _rows(rotations, spec.head_size, rows.live)
        clip = math.inf if spec.clip is None else spec.clip
        out = self._buffers.tensor(rows.live, queries)
        self.entries += [
            kernel.WriteCache(heads, rows, angles, clip, spec.scale),
            kernel.Attend(heads, work, self._tiles["pairs"], out.rows),
            kernel.Merge(heads, work, out.rows),
        ]
        return out

    def route(
        self,
        x: Tensor,
        weight: Tensor,
        chosen: int,
        scoring: Scoring,
        renormalise: bool,
        steering: Steering | None = None,
        bias: Tensor | None = None,
        passed_over: int = 0,
    ) -> Routing:
        experts, width = weight.shape
        _require(1 <= chosen <= experts - passed_over, f"1 to {experts} chosen experts")
        rows = _rows(x, width)
        most, rules = chosen, kernel.Rules(ABSENT, 0, ABSENT)
        if steering:
            _require(steering.rules.shape[2] == 1 + experts, "rules for these experts")
            picks = _rows(steering.picks, live=rows.live)
            most, table = max(chosen, steering.most), steering.rules.numpy()[:, steering.layer]
            rules = kernel.Rules(table, table.strides[0], picks.values)
        ids = self._buffers.tensor(rows.live, most, np.int64)
        gates, scores = (self._buffers.tensor(rows.live, size) for size in (most, experts))
        self._need_scratch(experts)
        _require(bias is None or len(bias) == experts, "a bias for each expert")
        settings = (
            chosen,
            scoring == "sigmoid",
            renormalise,
            ABSENT if bias is None else _floats(bias),
        )
        self.entries += [
            kernel.Score(rows, _floats(weight), scores.rows),
            kernel.Choose(scores.rows, *settings, passed_over, rules, ids.rows.values, gates.rows),
        ]
        return Routing(ids, gates, scores)

    def experts(
        self,
        x: Tensor,
        weights: ExpertWeights,
        routing: Routing | None = None,
        onto: Tensor | None = None,
    ) -> Tensor:
        gate, up, down, slots, gate_up_factors, down_factors = weights
        count, hidden_width, width = gate.shape
        _require(up.shape == gate.shape and up.kind == gate.kind, "gate and up alike")
        _require(down.shape == (count, width, hidden_width), "down shaped as gate's transpose")
        rows = _rows(x, width)
        ids = NO_ROWS if routing is None else _rows(routing.ids, live=rows.live)
        gates = NO_ROWS if routing is None else _rows(routing.gates, ids.width, rows.live)
        base = NO_ROWS if onto is None else _rows(onto, width, rows.live)
        chosen = ids.width or 1
        places = self._buffers.capacity * chosen

        inputs, groups = self._quantise(rows, gate.bits), self._group(rows.live, ids, slots, count)
        hidden = self._blocks("hidden", places, hidden_width, down.bits)
        in_place = groups._replace(sources=self._inputs.counting(places))
        values = self._buffers.workspace("outputs", (places, row_stride(width)), np.float32)
        outputs = Rows(values, ABSENT, width, row_stride(width))
        out = self._buffers.tensor(rows.live, width)
        start = len(self.entries)
        for_gate, for_up = self._corrections(gate_up_factors, [gate, up], inputs, groups)
        self.entries.append(
            kernel.SwiGLU(
                self._matrices(gate), self._matrices(up), for_gate, for_up, inputs, groups, hidden
            )
        )
        (for_down,) = self._corrections(down_factors, [down], hidden, in_place)
        self.entries.append(
            kernel.Multiply(self._matrices(down), for_down, hidden, in_place, ABSENT, 1.0, outputs)
        )
        if gate.paging:
            self.pauses.append(
                Pause(start, len(self.entries), partial(_waves, rows, groups, gate.paging))
            )
        self.entries.append(kernel.Combine(outputs, groups.places, gates, chosen, base, out.rows))
        return out

    def select(self, x: Tensor, rows: Tensor) -> Tensor:
        _require(rows is self._inputs.batch.wanted, "the batch's wanted rows")
        source, wanted = _rows(x, live=self._inputs.tokens), _rows(rows)
        out = self._buffers.tensor(wanted.live, source.width, source.values.dtype.type)
        source_words, out_words = (each.values.view(np.float32) for each in (source, out.rows))
        self.entries.append(
            kernel.Select(
                source_words, source_words.shape[1], wanted.values, wanted.live, out_words
            )
        )
        return out

    def on_host(
        self, function: Callable[..., object], *tensors: Tensor, only_queues: bool = False
    ) -> None:
        _require(not self._inputs.holds(tensors), "activations, not the batch's indices")
        operands = [_rows(tensor) for tensor in tensors]

        def call() -> Iterable[object]:
            function(*(torch.from_numpy(live_rows(rows)) for rows in operands))
            return ()

        self.pauses.append(Pause(len(self.entries), len(self.entries), call))

    def _need_scratch(self, floats: int) -> None:
        self.scratch_floats = max(self.scratch_floats, padded(floats))

    def _matrices(self, weight: Panels) -> kernel.Matrices:
        _require(isinstance(weight, Panels), "packed weights")
        return weight.for_kernels(self._tiles[f"multiply_{weight.kind}"])

    def _corrections(
        self,
        factors: Factors | None,
        weights: list[Panels],
        x: kernel.Quantised,
        groups: kernel.Groups,
    ) -> list[kernel.Correction]:
        """One for each of the weights, whose rows `factors.b` has in turn."""
        if factors is None:
            return [kernel.Correction(ABSENT, 0, ABSENT)] * len(weights)
        (*count, outputs, width), rank = weights[0].shape, factors.a.shape[-2]
        shapes = (*count, rank, width), (*count, len(weights) * outputs, rank)
        _require((factors.a.shape, factors.b.shape) == shapes, "factors that fit the weights")
        out = self._buffers.workspace("projected", (len(groups.sources), rank), np.float32)
        self._need_scratch(width)
        self.entries.append(kernel.Project(_floats(factors.a, 1), rank, x, groups, out))
        parts = factors.b.mT.chunk(len(weights), -1)
        return [kernel.Correction(_floats(b, 1), rank, out) for b in parts]

    def _blocks(self, name: str, rows: int, width: int, bits: int) -> kernel.Quantised:
        blocks = padded(width) // BLOCK
        values = self._buffers.workspace(name, (rows, blocks, ACTIVATION_BYTES), np.uint8)
        return kernel.Quantised(values, blocks, self._tiles[f"quantise{bits}"])

    def _quantise(self, rows: Rows, bits: int) -> kernel.Quantised:
        out = self._blocks("inputs", self._buffers.capacity, rows.width, bits)
        self.entries.append(kernel.Quantise(rows, out))
        return out

    def _group(
        self, live: np.ndarray, ids: Rows = NO_ROWS, slots: Tensor | None = None, matrices: int = 1
    ) -> kernel.Groups:
        chosen, workspace = ids.width or 1, self._buffers.workspace
        places = self._buffers.capacity * chosen
        out = kernel.Groups(
            workspace("total", 1, np.int64),
            workspace("groups", (matrices + places // GROUP_ROWS, 3), np.int64),
            workspace("sources", places, np.int64),
            workspace("places", places, np.int64),
        )
        # The table is shared, not copied: a host call may move experts between steps.
        _require(slots is None or slots.is_contiguous(), "a contiguous table of slots")
        table, experts = (ABSENT, matrices) if slots is None else (slots.numpy(), len(slots))
        self._need_scratch(2 * matrices)
        self.entries.append(kernel.Group(live, ids.values, chosen, table, experts, matrices, out))
        return out

    def _heads(self, spec: AttentionSpec) -> kernel.Heads:
        inputs, size = self._inputs, padded(spec.head_size)
        shape = (spec.kv_heads, head_bytes(spec.head_size))
        _require(inputs.cache.shape[2:] == shape, "a cache made for these heads")
        _require(spec.heads % spec.kv_heads == 0, "whole groups of heads")
        queries = inputs.capacity * spec.heads
        return kernel.Heads(
            sequences=inputs.sequences,
            bounds=inputs.bounds,
            positions=inputs.positions,
            page_bounds=inputs.page_bounds,
            pages=inputs.pages,
            cache=inputs.cache[:, spec.layer],
            page_bytes=inputs.cache.strides[0],
            head_bytes=inputs.cache.strides[2],
            kv_heads=spec.kv_heads,
            group=spec.heads // spec.kv_heads,
            head_size=spec.head_size,
            size=size,
            window=spec.window or 0,
            capacity=inputs.capacity,
            queries=self._buffers.workspace("queries", (queries, size), np.int16),
            query_scales=self._buffers.workspace("query scales", queries, np.float32),
        )


def _waves(x: Rows, groups: kernel.Groups, paging: Paging) -> Iterator[None]:
    """Narrow the groups to the experts that have arrived. Each row keeps its place throughout."""
    table = groups.table[: groups.total[0]].tolist()
    rows: dict[int, int] = {}
    for expert, _, count in table:
        rows[expert] = rows.get(expert, 0) + count
    for arrived in paging.fetch(rows, live_rows(x)):
        wave = [group for group in table if group[0] in arrived]
        groups.table[: len(wave)], groups.total[0] = wave, len(wave)
        yield


def _require(condition: bool, what: str) -> None:
    if not condition:
        raise ValueError(f"this operation needs {what}")


def _rows(tensor: Tensor, width: int | None = None, live: np.ndarray | None = None) -> Rows:
    if not isinstance(tensor, Deferred):
        raise TypeError("an operand was computed outside the recording, and would not be replayed")
    _require(width in (None, tensor.rows.width), f"a width of {width}, not {tensor.rows.width}")
    _require(live is None or live is tensor.rows.live, "operands with the same rows")
    return tensor.rows


def _floats(tensor: Tensor, axes: int = 2) -> np.ndarray:
    """A small weight, with zeros up to whole panels along its last `axes`."""
    values = np.ascontiguousarray(tensor.detach().numpy())
    padding = [(0, 0)] * (values.ndim - axes) + [(0, -n % PANEL) for n in values.shape[-axes:]]
    return np.pad(values, padding) if any(after for _, after in padding) else values
