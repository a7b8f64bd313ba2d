"""LoRA adapters: the matrices that they can target, and attaching or merging their weights."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from moekit.checkpoint.reader import RowSlice, WeightReader
from moekit.checkpoint.tensor_layouts import get_transformers_name
from moekit.config import ModelConfig
from moekit.model.layers import LoraProvider
from moekit.model.lora import LoraLayer
from moekit.model.specs import ParamSpec
from moekit.model.transformer import Transformer, parameter_specs
from moekit.ops.interface import LoraWeights
from moekit.quant import Shape


class LoraTarget(NamedTuple):
    """A matrix or a stack as transformers has it, which may be one part of a fused parameter."""

    name: str  # The name in transformers, in the standard spelling and without `model.`.
    spec: ParamSpec
    rows: range

    @property
    def shape(self) -> Shape:
        return (*self.spec.shape[:-2], len(self.rows), self.spec.shape[-1])


def iter_lora_targets(config: ModelConfig) -> Iterator[LoraTarget]:
    """Yield every matrix or stack in the layers that can have LoRA weights, in model order."""
    for spec in parameter_specs(config).values():
        if spec.lora_path is None:
            continue
        pattern = get_transformers_name(config.family, spec, stacked=True)
        pattern = pattern.removeprefix("model.").removesuffix(".weight")
        if "{part}" in pattern:
            for part in spec.parts:
                yield LoraTarget(pattern.format(part=part.name), spec, part.rows)
        else:
            yield LoraTarget(pattern, spec, range(spec.shape[-2]))


@dataclass(frozen=True)
class LoraAdapter:
    """A set of LoRA weights, as float32 parameters. Each adds `scale * B @ A` to its target."""

    lora_weights: dict[LoraTarget, LoraWeights]
    scale: float

    @property
    def fingerprint(self) -> str:
        """A hash of the scale and of all the LoRA weights."""
        digest = hashlib.sha256(repr(self.scale).encode())
        for lora in self.lora_weights.values():
            for matrix in lora:
                digest.update(matrix.detach().cpu().numpy().tobytes())
        return digest.hexdigest()[:20]

    def with_all_targets(
        self, config: ModelConfig, rank: int, generator: torch.Generator
    ) -> "LoraAdapter":
        """Add new LoRA weights of this rank for each target that has none, except the routers.

        Their `B` is zero, so they change nothing until they are trained.
        """
        lora_weights = {}
        for target in iter_lora_targets(config):
            if target in self.lora_weights:
                lora_weights[target] = self.lora_weights[target]
            elif not target.spec.is_router:
                *stack, out_features, in_features = target.shape
                a = torch.empty(*stack, rank, in_features).uniform_(-1, 1, generator=generator)
                b = torch.zeros(*stack, out_features, rank)
                lora_weights[target] = make_trainable_lora(a / in_features**0.5, b)
        return LoraAdapter(lora_weights, self.scale)

    def attach(self, model: Transformer, device: torch.device | None = None) -> None:
        """Attach trainable `LoraLayer` modules, which share their parameters with this adapter."""
        for spec, layer in self._lora_layers.items():
            _install(model, spec, layer.to(device))

    def attach_frozen(
        self,
        model: Transformer,
        pack: Callable[[ParamSpec, LoraWeights], LoraWeights] = lambda spec, lora: lora,
    ) -> None:
        """Attach the weights as constants for inference. `pack` may shard or lay out each pair."""
        for spec, lora in self._fused_weights.items():
            _install(model, spec, partial(LoraWeights, *pack(spec, lora)))

    def build_merged_reader(self, read: WeightReader) -> WeightReader:
        """Return a reader that merges the adapter into the weights, before any quantisation."""
        by_name = {spec.name: lora for spec, lora in self._fused_weights.items()}

        def read_merged(row_slice: RowSlice) -> Tensor:
            if row_slice.parameter not in by_name:
                return read(row_slice)
            a, b = by_name[row_slice.parameter]
            if a.ndim == 3:
                a, b = a[row_slice.matrix], b[row_slice.matrix]
            return torch.addmm(read(row_slice), b[row_slice.start : row_slice.stop], a)

        return read_merged

    @cached_property
    def _lora_layers(self) -> dict[ParamSpec, LoraLayer]:
        by_first_row: dict[ParamSpec, dict[int, LoraWeights]] = defaultdict(dict)
        for target, lora in self.lora_weights.items():
            by_first_row[target.spec][target.rows.start] = lora
        return {
            spec: LoraLayer(parts, spec.shape[-2], self.scale)
            for spec, parts in by_first_row.items()
        }

    @cached_property
    def _fused_weights(self) -> dict[ParamSpec, LoraWeights]:
        """One detached pair for each parameter, which covers all its parts and has the scale."""
        return {
            spec: LoraWeights(*(matrix.detach() for matrix in layer()))
            for spec, layer in self._lora_layers.items()
        }


def make_trainable_lora(a: Tensor, b: Tensor) -> LoraWeights:
    return LoraWeights(nn.Parameter(a.float().contiguous()), nn.Parameter(b.float().contiguous()))


def _install(model: Transformer, spec: ParamSpec, provider: LoraProvider) -> None:
    assert spec.lora_path is not None
    path, _, attribute = spec.lora_path.rpartition(".")
    setattr(model.get_submodule(path), attribute, provider)
