"""LoRA adapters: where their factors belong in a model, and how they join it."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor, nn

from moekit.checkpoint.reader import RowSlice, WeightReader
from moekit.checkpoint.tensor_layouts import get_transformers_name
from moekit.config import ModelConfig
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
    for spec in parameter_specs(config).values():
        if spec.lora_path is None:
            continue
        pattern = get_transformers_name(config.family, spec, stacked=True)
        pattern = pattern.removeprefix("model.").removesuffix(".weight")
        if "{part}" in pattern:
            yield from (LoraTarget(pattern.format(part=p.name), spec, p.rows) for p in spec.parts)
        else:
            yield LoraTarget(pattern, spec, range(spec.shape[-2]))


@dataclass(frozen=True)
class LoraAdapter:
    lora_weights: dict[LoraTarget, LoraWeights]  # float32 parameters
    scale: float

    @property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr(self.scale).encode())
        for factor in chain(*self.lora_weights.values()):
            digest.update(factor.detach().cpu().numpy().tobytes())
        return digest.hexdigest()[:20]

    def with_all_targets(
        self, config: ModelConfig, rank: int, generator: torch.Generator
    ) -> "LoraAdapter":
        """With factors that change nothing yet for each matrix that has none, routers apart."""
        factors = {}
        for target in iter_lora_targets(config):
            *count, rows, width = target.shape
            if target in self.lora_weights:
                factors[target] = self.lora_weights[target]
            elif not target.spec.is_router:
                a = torch.empty(*count, rank, width).uniform_(-1, 1, generator=generator)
                factors[target] = make_trainable_lora(
                    a / width**0.5, torch.zeros(*count, rows, rank)
                )
        return LoraAdapter(factors, self.scale)

    def attach(self, model: Transformer, device: torch.device | None = None) -> None:
        """As modules, which can be trained. They share their parameters with this adapter."""
        for spec, module in self._modules.items():
            _install(model, spec, module.to(device))

    def attach_frozen(
        self,
        model: Transformer,
        pack: Callable[[ParamSpec, LoraWeights], LoraWeights] = lambda _, factors: factors,
    ) -> None:
        """As constants, in whatever form `pack` gives each site's."""
        for spec, factors in self._constants.items():
            _install(model, spec, partial(LoraWeights, *pack(spec, factors)))

    def build_merged_reader(self, read: WeightReader) -> WeightReader:
        """Reads the same weights with the adapter added, before any rounding."""
        by_name = {spec.name: lora for spec, lora in self._constants.items()}

        def merged(band: RowSlice) -> Tensor:
            if band.parameter not in by_name:
                return read(band)
            a, b = (
                each[band.matrix] if each.ndim == 3 else each for each in by_name[band.parameter]
            )
            return torch.addmm(read(band), b[band.start : band.stop], a)

        return merged

    @cached_property
    def _modules(self) -> dict[ParamSpec, LoraLayer]:
        parts: dict[ParamSpec, dict[int, LoraWeights]] = defaultdict(dict)
        for target, factors in self.lora_weights.items():
            parts[target.spec][target.rows.start] = factors
        return {spec: LoraLayer(each, spec.shape[-2], self.scale) for spec, each in parts.items()}

    @cached_property
    def _constants(self) -> dict[ParamSpec, LoraWeights]:
        return {
            spec: LoraWeights(*(factor.detach() for factor in module()))
            for spec, module in self._modules.items()
        }


def make_trainable_lora(a: Tensor, b: Tensor) -> LoraWeights:
    return LoraWeights(*(nn.Parameter(factor.float().contiguous()) for factor in (a, b)))


def _install(model: Transformer, spec: ParamSpec, adapter: Callable[[], LoraWeights]) -> None:
    assert spec.lora_path is not None
    path, _, attribute = spec.lora_path.rpartition(".")
    setattr(model.get_submodule(path), attribute, adapter)
