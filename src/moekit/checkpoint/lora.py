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

from moekit.checkpoint.reader import RowSlice, WeightReader, parameter_shapes
from moekit.checkpoint.weight_map import split_layer_prefix
from moekit.config import ModelConfig
from moekit.model.lora import LoraLayer
from moekit.model.transformer import Transformer
from moekit.ops.interface import LoraWeights
from moekit.quant import Shape


class LoraTarget(NamedTuple):
    """A matrix or a stack as transformers has it, which is some rows of one of ours."""

    name: str  # with `mlp` for every family's feed-forward block
    target_module: str  # the attribute of our model that holds the adapter
    shape: Shape
    first_row: int
    module_rows: int

    @property
    def is_router(self) -> bool:
        return "router" in self.target_module


def iter_lora_targets(config: ModelConfig) -> Iterator[LoraTarget]:
    for parameter, shape in parameter_shapes(config).items():
        if len(shape) == 1:
            continue
        (site, first), (rows, width) = _site_of(parameter, shape), shape[-2:]
        layer, key = split_layer_prefix(parameter)
        if key == "attention.qkv.weight":
            for which, own in config.qkv_rows.items():
                yield LoraTarget(
                    f"{layer}self_attn.{which}_proj", site, (len(own), width), own.start, rows
                )
        elif key == "ffn.experts.gate":
            fused = shape[0], 2 * rows, width
            yield LoraTarget(f"{layer}mlp.experts.gate_up_proj", site, fused, 0, 2 * rows)
        elif key in NAMES:
            site_rows = rows * (1 + key.endswith((".gate", ".up")))
            yield LoraTarget(f"{layer}{NAMES[key]}", site, shape, first, site_rows)


NAMES = {
    "attention.out.weight": "self_attn.o_proj",
    "ffn.router.weight": "mlp.gate",
    "ffn.shared_router.weight": "mlp.shared_expert_gate",
    "ffn.experts.down": "mlp.experts.down_proj",
    **{f"ffn.{role}": f"mlp.{role}_proj" for role in ("gate", "up", "down")},
    **{f"ffn.shared.{role}": f"mlp.shared_expert.{role}_proj" for role in ("gate", "up", "down")},
}


def _site_of(parameter: str, shape: Shape) -> tuple[str, int]:
    """The adapter that covers a parameter, and the row at which that begins in it."""
    module, _, role = parameter.rpartition(".")
    attribute = {"gate": "gate_up_adapter", "up": "gate_up_adapter", "down": "down_adapter"}
    return f"{module}.{attribute.get(role, 'adapter')}", shape[1] if role == "up" else 0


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
            elif not target.is_router:
                a = torch.empty(*count, rank, width).uniform_(-1, 1, generator=generator)
                factors[target] = make_trainable_lora(
                    a / width**0.5, torch.zeros(*count, rows, rank)
                )
        return LoraAdapter(factors, self.scale)

    def attach(self, model: Transformer, device: torch.device | None = None) -> None:
        """As modules, which can be trained. They share their parameters with this adapter."""
        for site, module in self._modules.items():
            _install(model, site, module.to(device))

    def attach_frozen(
        self,
        model: Transformer,
        pack: Callable[[str, LoraWeights], LoraWeights] = lambda _, factors: factors,
    ) -> None:
        """As constants, in whatever form `pack` gives each site's."""
        for site, factors in self._constants.items():
            _install(model, site, partial(LoraWeights, *pack(site, factors)))

    def build_merged_reader(self, config: ModelConfig, read: WeightReader) -> WeightReader:
        """Reads the same weights with the adapter added, before any rounding."""
        shapes = parameter_shapes(config)

        def merged(band: RowSlice) -> Tensor:
            shape = shapes[band.parameter]
            site, first = _site_of(band.parameter, shape)
            if len(shape) == 1 or site not in self._constants:
                return read(band)
            a, b = (f[band.matrix] if len(shape) == 3 else f for f in self._constants[site])
            return torch.addmm(read(band), b[first + band.start : first + band.stop], a)

        return merged

    @cached_property
    def _modules(self) -> dict[str, LoraLayer]:
        parts: dict[tuple[str, int], dict[int, LoraWeights]] = defaultdict(dict)
        for target, factors in self.lora_weights.items():
            parts[target.target_module, target.module_rows][target.first_row] = factors
        return {site: LoraLayer(each, rows, self.scale) for (site, rows), each in parts.items()}

    @cached_property
    def _constants(self) -> dict[str, LoraWeights]:
        return {
            site: LoraWeights(*(factor.detach() for factor in module()))
            for site, module in self._modules.items()
        }


def make_trainable_lora(a: Tensor, b: Tensor) -> LoraWeights:
    return LoraWeights(*(nn.Parameter(factor.float().contiguous()) for factor in (a, b)))


def _install(model: Transformer, site: str, adapter: Callable[[], LoraWeights]) -> None:
    path, _, attribute = site.rpartition(".")
    setattr(model.get_submodule(path), attribute, adapter)
