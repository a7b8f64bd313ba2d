"""Rounding each expert for the tokens of a text that are routed to it.

The text goes through the model a layer at a time, so memory holds one layer and one layer's
activations. Each layer sees what the rounded layers before it give.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moekit.checkpoint import quant_config
from moekit.checkpoint.load import build_model, read_into
from moekit.checkpoint.reader import RowSlice, WeightReader
from moekit.checkpoint.source import CheckpointSource
from moekit.checkpoint.weight_encoder import BlockReader
from moekit.config import ModelConfig
from moekit.data.reader import DatasetLike
from moekit.data.token_chunks import iter_token_chunks
from moekit.errors import MoekitError
from moekit.model.transformer import Transformer, parameter_specs
from moekit.ops.batch import Batch
from moekit.ops.interface import ExpertWeights, Routing
from moekit.ops.reference import ReferenceOps
from moekit.quant.formats import QuantizedMatrix
from moekit.quant.gptq import gptq_quantize
from moekit.quant.rtn import quantize

WINDOW = 512

FIRST_TOKEN = 32.0
"""A window's first token counts this many times, since all the others attend to it."""

DOUBT = 0.7
"""Each input gets this much more energy, unrelated to the others'.

That is far more than GPTQ's usual 0.01, because what relates inputs in one kind of text holds only
in part in another. It grows where an expert has few tokens.
"""


def load_calibration_samples(
    data: DatasetLike, source: CheckpointSource, config: ModelConfig, most: int
) -> list[list[int]]:
    if (tokenizer := source.load_tokenizer()) is None:
        raise MoekitError(f"{source.name} has no tokenizer, which calibration needs. Add one.")
    opening = tokenizer.encode_prompt("")
    length = min(WINDOW, config.max_position_embeddings) - len(opening)
    return [opening + passage.ids for passage in iter_token_chunks(data, tokenizer, length, most)]


class GptqCalibrator:
    """Layers must be asked for in order."""

    def __init__(
        self, config: ModelConfig, read: WeightReader, plain: BlockReader, windows: list[list[int]]
    ) -> None:
        if config.activation != "silu":
            raise MoekitError("Calibration assumes SwiGLU experts. Leave out --calibrate.")
        self._plain = plain
        self._config, self._read, self._specs = config, read, parameter_specs(config)
        self._batches = [Batch.from_input_ids(torch.tensor(ids)) for ids in windows]
        self._lengths, self._layer = [len(ids) for ids in windows], -1
        self._rounded: dict[tuple[str, int], QuantizedMatrix] = {}
        self._counts: list[int] = []
        ids = torch.cat([batch.input_ids for batch in self._batches])
        self._stream = self._whole("embedding")[ids] * config.embedding_scale
        self._branch = torch.zeros_like(self._stream)
        is_first = torch.cat([batch.positions == 0 for batch in self._batches])
        self._emphasis = torch.where(is_first, FIRST_TOKEN**0.5, 1.0)[:, None]

    def read_blocks(self, band: RowSlice, kind: str) -> QuantizedMatrix:
        if kind != "q4":
            return self._plain(band, kind)
        while self._layer < (self._specs[band.parameter].layer or 0):
            with _fast_products():
                self._next_layer()
        kind, codes, factors = self._rounded[band.parameter, band.matrix]
        return QuantizedMatrix(kind, codes[band.start : band.stop], factors[band.start : band.stop])

    def get_coverage_stats(self) -> dict[str, Any]:
        counts = sorted(self._counts)
        return {
            "calibration_tokens": sum(self._lengths),
            "experts": len(counts),
            "unreached_experts": counts.count(0),
            "median_expert_tokens": counts[len(counts) // 2],
        }

    @torch.no_grad()
    def _next_layer(self) -> None:
        self._layer += 1
        self._rounded.clear()
        own = [name for name, spec in self._specs.items() if spec.layer == self._layer]
        bulk = [
            name for name in own if quant_config.is_expert_weight(self._config, self._specs[name])
        ]
        model = build_model(
            self._config, {name: self._whole(name) for name in own if name not in bulk}
        )
        ops = self._run_to_the_experts(model)
        if not bulk:
            return
        x, ids, gates = map(torch.cat, zip(*ops.deferred, strict=True))
        ops.deferred.clear()
        lengths = self._stream.norm(dim=1, keepdim=True) + 1e-9
        for expert in range(self._specs[bulk[0]].shape[0]):
            tokens, choices = torch.where(ids == expert)
            gate = gates[tokens, choices, None]
            # In units of the expert's output, which the gate and the model's factor scale down.
            stream = lengths[tokens] / (gate * self._config.residual_scale).clamp(min=1e-6)
            weights = [self._whole(name, expert) for name in bulk]
            rounded, y = _round_network(x[tokens], self._emphasis[tokens], stream, *weights)
            self._rounded |= {
                (name, expert): each for name, each in zip(bulk, rounded, strict=True)
            }
            self._branch.index_add_(0, tokens, y * gate)
            self._counts.append(len(tokens))

    def _run_to_the_experts(self, model: Transformer) -> "_ExpertInputCaptureOps":
        ops, layer = _ExpertInputCaptureOps(), model.layers[self._layer]
        streams, branches = self._stream.split(self._lengths), self._branch.split(self._lengths)
        for batch, stream, branch in zip(self._batches, streams, branches, strict=True):
            rotations = ops.rope_cos_sin(batch.positions, model.inv_freq)
            stream[:], branch[:] = layer(stream, branch, rotations, batch, ops)
        return ops

    def _whole(self, name: str, expert: int | None = None) -> Tensor:
        if expert is None:
            return read_into(torch.empty(self._specs[name].shape), name, self._read)
        matrix = torch.empty(self._specs[name].shape[1:])
        return read_into(matrix, name, lambda band: self._read(band._replace(matrix=expert)))


class _ExpertInputCaptureOps(ReferenceOps):
    """Leaves out the experts whose weights were not read, and keeps their inputs."""

    def __init__(self) -> None:
        self.deferred: list[tuple[Tensor, Tensor, Tensor]] = []

    def experts(
        self,
        x: Tensor,
        weights: ExpertWeights,
        routing: Routing | None = None,
        add_to: Tensor | None = None,
    ) -> Tensor:
        if not weights.gate_up.is_meta:
            return super().experts(x, weights, routing, add_to)
        ids, gates = routing[:2] if routing else (torch.zeros(len(x), 1), torch.ones(len(x), 1))
        self.deferred.append((x, ids, gates))
        return torch.zeros_like(x) if add_to is None else add_to


def _round_network(
    x: Tensor, emphasis: Tensor, stream: Tensor, gate_up: Tensor, down: Tensor
) -> tuple[list[QuantizedMatrix], Tensor]:
    """One expert's two matrices, and its outputs with them.

    A token's error counts relative to the residual `stream`'s length, or to the output's if that
    is longer. Otherwise the few tokens with a thousand times the usual would decide everything.
    """
    if not len(x):
        return [quantize(weight.numpy(), "q4") for weight in (gate_up, down)], x
    g, u = (x @ gate_up.T).chunk(2, 1)
    opening = g.sigmoid()
    exact = opening * g * u
    emphasis = emphasis / (stream.square() + exact.square() @ down.square().sum(0)[:, None]).sqrt()
    slope = (opening.square() * (g.square() + u.square())).mean(1, keepdim=True).sqrt()
    first = gptq_quantize(gate_up, _moments(x * (emphasis * slope)))
    g, u = (x @ _values(first, gate_up).T).chunk(2, 1)
    hidden = F.silu(g) * u

    # By least squares, the down projection first makes up for the other two's errors.
    weighted = hidden * emphasis
    moments = _moments(weighted)
    missed = (weighted.T @ ((exact - hidden) * emphasis)) @ down.T
    last = gptq_quantize(
        down + torch.cholesky_solve(missed, torch.linalg.cholesky(moments)).T, moments
    )
    return [first, last], hidden @ _values(last, down).T


def _moments(x: Tensor) -> Tensor:
    """`Σ x xᵀ`, drawn towards its diagonal."""
    moments = x.T @ x
    if not moments.isfinite().all():
        raise MoekitError("The model's activations are not finite. Use another copy of it.")
    energies, doubt = moments.diagonal(), DOUBT * (1 + x.shape[1] / len(x))
    energies += doubt * (energies + energies.median()) / 2 + 1e-30
    return moments


@contextmanager
def _fast_products() -> Iterator[None]:
    """Where the processor is quicker at it, factors are rounded to bf16. Sums stay float32."""
    products = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, products.fp32_precision = products.fp32_precision, "bf16"
    try:
        yield
    finally:
        products.fp32_precision = before


def _values(blocks: QuantizedMatrix, like: Tensor) -> Tensor:
    return torch.from_numpy(blocks.dequantize()[:, : like.shape[1]])
