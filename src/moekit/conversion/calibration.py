"""GPTQ calibration, which fits each expert to the tokens of a text that are routed to it.

The text goes through the model one layer at a time, so memory holds one layer and its activations.
Each layer's inputs come from the layers before it, with their experts already quantised.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moekit.checkpoint.load import build_model, read_into
from moekit.checkpoint.quant_config import is_expert_weight
from moekit.checkpoint.reader import RowSlice, WeightReader
from moekit.checkpoint.source import CheckpointSource
from moekit.checkpoint.weight_encoder import BlockReader
from moekit.config import ModelConfig
from moekit.data.reader import DatasetLike
from moekit.data.token_chunks import iter_token_chunks
from moekit.errors import MoekitError
from moekit.model.specs import ParamSpec
from moekit.model.transformer import Transformer, parameter_specs
from moekit.ops.batch import Batch
from moekit.ops.interface import ExpertWeights, Routing
from moekit.ops.reference import ReferenceOps
from moekit.quant.formats import QuantizedMatrix
from moekit.quant.gptq import gptq_quantize
from moekit.quant.rtn import quantize

SAMPLE_LENGTH = 512

FIRST_TOKEN_WEIGHT = 32.0
"""A sample's first token counts this many times, since all the others attend to it."""

DAMP = 0.7
"""GPTQ's Hessian damping factor, which is raised further for an expert that has few tokens.

It is far more than the usual 0.01, because the correlations between inputs in one kind of text
hold only in part in another.
"""


class ExpertInputs(NamedTuple):
    """What one layer's experts receive: each token's hidden state, experts and gates."""

    x: Tensor
    ids: Tensor
    gates: Tensor


def load_calibration_samples(
    data: DatasetLike, source: CheckpointSource, config: ModelConfig, max_tokens: int
) -> list[list[int]]:
    """Tokenize up to `max_tokens` of a dataset, in samples that each begin as a prompt does."""
    if (tokenizer := source.load_tokenizer()) is None:
        raise MoekitError(f"{source.name} has no tokenizer, which calibration needs. Add one.")
    prefix = tokenizer.encode_prompt("")
    length = min(SAMPLE_LENGTH, config.max_position_embeddings) - len(prefix)
    return [prefix + chunk.ids for chunk in iter_token_chunks(data, tokenizer, length, max_tokens)]


class GptqCalibrator:
    """Quantises each layer's experts with GPTQ when `read_blocks` first asks for them.

    The layers must be read in order. Parameters that are not `q4` come from `read_rtn_blocks`.
    """

    def __init__(
        self,
        config: ModelConfig,
        read: WeightReader,
        read_rtn_blocks: BlockReader,
        samples: list[list[int]],
    ) -> None:
        if config.activation != "silu":
            raise MoekitError("Calibration assumes SwiGLU experts. Leave out --calibrate.")
        self._config = config
        self._specs = parameter_specs(config)
        self._read = read
        self._read_rtn_blocks = read_rtn_blocks
        self._batches = [Batch.from_input_ids(torch.tensor(sample)) for sample in samples]
        self._sample_lengths = [len(sample) for sample in samples]
        self._layer = -1  # This is the last layer that has been quantised.
        self._quantized: dict[tuple[str, int], QuantizedMatrix] = {}  # By parameter and expert.
        self._tokens_per_expert: list[int] = []

        # These two are the pair that a `DecoderLayer` takes and returns, for all the samples.
        input_ids = torch.cat([batch.input_ids for batch in self._batches])
        self._residual = self._read_parameter("embedding")[input_ids] * config.embedding_scale
        self._hidden = torch.zeros_like(self._residual)
        is_first = torch.cat([batch.positions == 0 for batch in self._batches])
        self._token_weights = torch.where(is_first, FIRST_TOKEN_WEIGHT**0.5, 1.0)[:, None]

    def read_blocks(self, row_slice: RowSlice, quant_type: str) -> QuantizedMatrix:
        if quant_type != "q4":
            return self._read_rtn_blocks(row_slice, quant_type)
        while self._layer < (self._specs[row_slice.parameter].layer or 0):
            with _allow_bf16_matmuls():
                self._quantize_next_layer()
        matrix = self._quantized[row_slice.parameter, row_slice.matrix]
        rows = slice(row_slice.start, row_slice.stop)
        return QuantizedMatrix(matrix.quant_type, matrix.codes[rows], matrix.scales[rows])

    def get_coverage_stats(self) -> dict[str, Any]:
        """Report how well the text reached the experts."""
        counts = sorted(self._tokens_per_expert)
        return {
            "calibration_tokens": sum(self._sample_lengths),
            "experts": len(counts),
            "unreached_experts": counts.count(0),
            "median_expert_tokens": counts[len(counts) // 2],
        }

    @torch.no_grad()
    def _quantize_next_layer(self) -> None:
        self._layer += 1
        self._quantized.clear()
        specs = [spec for spec in self._specs.values() if spec.layer == self._layer]
        expert_specs = [spec for spec in specs if is_expert_weight(self._config, spec)]
        other_weights = {
            spec.name: self._read_parameter(spec.name) for spec in specs if spec not in expert_specs
        }
        inputs = self._run_without_experts(build_model(self._config, other_weights))
        if inputs is None:  # A dense layer in a mixture of experts has nothing in `q4`.
            return

        gate_up, down = expert_specs
        residual_norms = self._residual.norm(dim=1, keepdim=True) + 1e-9
        for expert in range(gate_up.shape[0]):
            tokens, choices = torch.where(inputs.ids == expert)
            gates = inputs.gates[tokens, choices, None]
            # The gate and `residual_scale` shrink the expert's output, whose units are used here.
            output_scales = (gates * self._config.residual_scale).clamp(min=1e-6)
            quantized_gate_up, quantized_down, y = _quantize_expert(
                inputs.x[tokens],
                self._token_weights[tokens],
                residual_norms[tokens] / output_scales,
                self._read_expert(gate_up, expert),
                self._read_expert(down, expert),
            )
            self._quantized[gate_up.name, expert] = quantized_gate_up
            self._quantized[down.name, expert] = quantized_down
            self._hidden.index_add_(0, tokens, y * gates)
            self._tokens_per_expert.append(len(tokens))

    def _run_without_experts(self, model: Transformer) -> ExpertInputs | None:
        """Take every sample through the rest of the layer, and return the experts' inputs."""
        ops = _ExpertInputCaptureOps()
        layer = model.layers[self._layer]
        residuals = self._residual.split(self._sample_lengths)
        hiddens = self._hidden.split(self._sample_lengths)
        for batch, residual, hidden in zip(self._batches, residuals, hiddens, strict=True):
            cos_sin = ops.rope_cos_sin(batch.positions, model.inv_freq)
            residual[:], hidden[:] = layer(residual, hidden, cos_sin, batch, ops)
        if not ops.captured:
            return None
        return ExpertInputs(*map(torch.cat, zip(*ops.captured, strict=True)))

    def _read_parameter(self, name: str) -> Tensor:
        return read_into(torch.empty(self._specs[name].shape), name, self._read)

    def _read_expert(self, spec: ParamSpec, expert: int) -> Tensor:
        return read_into(torch.empty(spec.shape[1:]), spec.name, self._read, matrix=expert)


class _ExpertInputCaptureOps(ReferenceOps):
    """Skips the experts whose weights were not read, and keeps their inputs."""

    def __init__(self) -> None:
        self.captured: list[ExpertInputs] = []

    def experts(
        self,
        x: Tensor,
        weights: ExpertWeights,
        routing: Routing | None = None,
        add_to: Tensor | None = None,
    ) -> Tensor:
        if not weights.gate_up.is_meta:
            return super().experts(x, weights, routing, add_to)
        if routing:
            self.captured.append(ExpertInputs(x, routing.ids, routing.gates))
        else:  # A dense FFN is the one expert of every token.
            self.captured.append(ExpertInputs(x, torch.zeros(len(x), 1), torch.ones(len(x), 1)))
        return torch.zeros_like(x) if add_to is None else add_to


def _quantize_expert(
    x: Tensor, token_weights: Tensor, residual_norms: Tensor, gate_up: Tensor, down: Tensor
) -> tuple[QuantizedMatrix, QuantizedMatrix, Tensor]:
    """Return an expert's quantised `gate_up` and `down`, and its outputs for `x` with them.

    A token's error counts relative to the norm of its residual stream, or of the expert's output
    if that is larger. Otherwise the few tokens with a thousand times the usual norm would decide
    everything. An expert with no tokens falls back to round-to-nearest.
    """
    if not len(x):
        return quantize(gate_up.numpy(), "q4"), quantize(down.numpy(), "q4"), x
    gate, up = (x @ gate_up.T).chunk(2, 1)
    sigmoid = gate.sigmoid()
    exact_activations = sigmoid * gate * up
    squared_output_norms = exact_activations.square() @ down.square().sum(0)[:, None]
    token_weights = token_weights / (residual_norms.square() + squared_output_norms).sqrt()

    # This estimates how much an error in the gate or up projection moves a token's activations.
    sensitivity = (sigmoid.square() * (gate.square() + up.square())).mean(1, keepdim=True).sqrt()
    quantized_gate_up = gptq_quantize(gate_up, _damped_hessian(x * (token_weights * sensitivity)))
    gate, up = (x @ _dequantize_like(quantized_gate_up, gate_up).T).chunk(2, 1)
    activations = F.silu(gate) * up

    # By least squares, the down projection first makes up for the errors of the other two.
    weighted = activations * token_weights
    hessian = _damped_hessian(weighted)
    error_covariance = (weighted.T @ ((exact_activations - activations) * token_weights)) @ down.T
    correction = torch.cholesky_solve(error_covariance, torch.linalg.cholesky(hessian)).T
    quantized_down = gptq_quantize(down + correction, hessian)
    y = activations @ _dequantize_like(quantized_down, down).T
    return quantized_gate_up, quantized_down, y


def _damped_hessian(x: Tensor) -> Tensor:
    """Return `Σ x xᵀ`, with each diagonal entry damped in proportion to itself and the median."""
    hessian = x.T @ x
    if not hessian.isfinite().all():
        raise MoekitError("The model's activations are not finite. Use another copy of it.")
    num_tokens, in_features = x.shape
    damp = DAMP * (1 + in_features / num_tokens)
    diagonal = hessian.diagonal()
    diagonal += damp * (diagonal + diagonal.median()) / 2 + 1e-30
    return hessian


@contextmanager
def _allow_bf16_matmuls() -> Iterator[None]:
    """Let matmuls round their inputs to bf16 where the processor gains by it. Sums stay float32."""
    matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    previous = matmul.fp32_precision
    matmul.fp32_precision = "bf16"
    try:
        yield
    finally:
        matmul.fp32_precision = previous


def _dequantize_like(quantized: QuantizedMatrix, original: Tensor) -> Tensor:
    return torch.from_numpy(quantized.dequantize()[:, : original.shape[1]])
