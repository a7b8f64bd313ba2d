"""The operations, as launches of kernels. None of them waits for the GPU."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from moekit.ops.batch import Batch, Steering
from moekit.ops.cuda import rows
from moekit.ops.cuda.attention import attend
from moekit.ops.cuda.cache import write_cache
from moekit.ops.cuda.gemm import multiply_tiles
from moekit.ops.cuda.gemv import multiply_vectors
from moekit.ops.cuda.gpu import Gpu
from moekit.ops.cuda.matrices import Matrices
from moekit.ops.cuda.routing import choose
from moekit.ops.cuda.sorting import Choices, combine, spread
from moekit.ops.cuda.tiles import BUSY_EXPERT, VECTOR_ROWS, factor_tile, product_tile
from moekit.ops.interface import AttentionSpec, ExpertWeights, Factors, Routing, Scoring
from moekit.ops.reference import REFERENCE

Matmul = Callable[[Tensor, Matrices], Tensor]

REREAD_BYTES = 2**25
"""A router is too narrow to fill the chip with tiles. Up to this much, each token reads it anew."""


@dataclass(frozen=True)
class Kernels:
    gpu: Gpu
    dtype: torch.dtype  # of activations
    longest: int = 1  # the tokens in the step's longest chunk, to choose attention's tile
    live: Tensor | None = None  # in a graph, the number of rows that are not padding

    def embed(self, ids: Tensor, table: Matrices, scale: float) -> Tensor:
        return rows.embed(ids, table, scale)

    def rotations(self, positions: Tensor, frequencies: Tensor) -> Tensor:
        return REFERENCE.rotations(positions, frequencies)

    def add_norm(
        self, stream: Tensor, branch: Tensor | None, branch_scale: float, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        return rows.add_norm(stream, branch, branch_scale, weight, eps, self.dtype)

    def linear(
        self,
        x: Tensor,
        weight: Matrices,
        bias: Tensor | None = None,
        scale: float = 1.0,
        factors: Factors | None = None,
    ) -> Tensor:
        if factors:
            y = self.linear(x, weight, bias, scale)
            return y.add_(self.linear(self.linear(x, factors.a), factors.b), alpha=scale)
        dtype = torch.float32 if weight.precise else self.dtype
        if len(x) <= VECTOR_ROWS:
            return multiply_vectors(x, weight, dtype, None, bias, float(scale))
        tile = product_tile(self.gpu, weight.kind, len(x))
        return multiply_tiles(self.gpu, tile, x, weight, dtype, None, bias, float(scale))

    def attention(
        self,
        qkv: Tensor,
        rotations: Tensor,
        batch: Batch,
        spec: AttentionSpec,
        qk_norms: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        queries = write_cache(qkv, rotations, batch, spec, qk_norms)
        return attend(self.gpu, queries, batch, spec, self.longest)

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
        matrix = Matrices("f32", tuple(weight.shape), weight, precise=True)
        if len(x) * weight.nbytes <= REREAD_BYTES:
            logits = multiply_vectors(x, matrix, torch.float32)
        else:
            logits = self.linear(x, matrix)
        return choose(logits, chosen, scoring, renormalise, steering, bias, passed_over, self.live)

    def experts(
        self,
        x: Tensor,
        weights: ExpertWeights,
        routing: Routing | None = None,
        onto: Tensor | None = None,
    ) -> Tensor:
        gate_up, up, down, slots = weights[:4]
        if up is not gate_up or not gate_up.swiglu:
            raise ValueError("this operation needs gate and up packed as one")
        if routing is None:
            y = _network(self.linear, self.linear, x, weights)
            return y if onto is None else onto + y

        choices = Choices(routing.ids, slots, down.count if slots is None else len(slots))
        if len(x) <= VECTOR_ROWS:
            groups = None
            multiply = multiply_factor = partial(
                multiply_vectors, out_dtype=self.dtype, choices=choices
            )
        else:
            tile = product_tile(self.gpu, down.kind, BUSY_EXPERT * routing.ids.numel() / down.count)
            x, groups = spread(x, choices, down.count, tile.rows)
            multiply, multiply_factor = (
                partial(multiply_tiles, self.gpu, each, out_dtype=self.dtype, groups=groups)
                for each in (tile, factor_tile(tile.rows))
            )
        y = _network(multiply, multiply_factor, x, weights)
        return combine(y, choices, down.count, groups, routing.gates, onto)

    def select(self, x: Tensor, rows: Tensor) -> Tensor:
        return x.index_select(0, rows)

    def on_host(
        self, function: Callable[..., object], *tensors: Tensor, only_queues: bool = False
    ) -> None:
        if self.live is not None and not only_queues:
            raise NotImplementedError("a CUDA graph would not replay a call to the host")
        function(*tensors)


def _network(
    multiply: Matmul, multiply_factor: Matmul, x: Tensor, weights: ExpertWeights
) -> Tensor:
    def adapted(rows: Tensor, weight: Matrices, factors: Factors | None) -> Tensor:
        y = multiply(rows, weight)
        if factors:
            y += multiply_factor(multiply_factor(rows, factors.a), factors.b)
        return y

    if weights.gate_up_factors:
        # The factors come before the activation, which then cannot be part of the product.
        pairs = adapted(x, weights.gate.unfused(), weights.gate_up_factors)
        hidden = torch.nn.functional.silu(pairs[:, 0::2]).mul_(pairs[:, 1::2])
    else:
        hidden = multiply(x, weights.gate)
    return adapted(hidden, weights.down, weights.down_factors)
