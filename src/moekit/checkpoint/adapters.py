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

from moekit.checkpoint.names import split_layer
from moekit.checkpoint.tensors import Band, Reader, parameter_shapes
from moekit.config import ModelConfig
from moekit.model.lora import LowRank
from moekit.model.transformer import Transformer
from moekit.ops.interface import Factors
from moekit.weights import Shape


class Target(NamedTuple):
    """A matrix or a stack as transformers has it, which is some rows of one of ours."""

    name: str  # with `mlp` for every family's feed-forward block
    site: str  # the attribute of our model that holds the adapter
    shape: Shape
    first: int
    site_rows: int

    @property
    def is_router(self) -> bool:
        return "router" in self.site


def targets(config: ModelConfig) -> Iterator[Target]:
    for parameter, shape in parameter_shapes(config).items():
        if len(shape) == 1:
            continue
        (site, first), (rows, width) = _site_of(parameter, shape), shape[-2:]
        layer, key = split_layer(parameter)
        if key == "attention.qkv.weight":
            for which, own in config.qkv_rows.items():
                yield Target(
                    f"{layer}self_attn.{which}_proj", site, (len(own), width), own.start, rows
                )
        elif key == "ffn.experts.gate":
            fused = shape[0], 2 * rows, width
            yield Target(f"{layer}mlp.experts.gate_up_proj", site, fused, 0, 2 * rows)
        elif key in NAMES:
            site_rows = rows * (1 + key.endswith((".gate", ".up")))
            yield Target(f"{layer}{NAMES[key]}", site, shape, first, site_rows)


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
class Adapter:
    factors: dict[Target, Factors]  # float32 parameters
    scale: float

    @property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr(self.scale).encode())
        for factor in chain(*self.factors.values()):
            digest.update(factor.detach().cpu().numpy().tobytes())
        return digest.hexdigest()[:20]

    def completed(self, config: ModelConfig, rank: int, generator: torch.Generator) -> "Adapter":
        """With factors that change nothing yet for each matrix that has none, routers apart."""
        factors = {}
        for target in targets(config):
            *count, rows, width = target.shape
            if target in self.factors:
                factors[target] = self.factors[target]
            elif not target.is_router:
                a = torch.empty(*count, rank, width).uniform_(-1, 1, generator=generator)
                factors[target] = trainable(a / width**0.5, torch.zeros(*count, rows, rank))
        return Adapter(factors, self.scale)

    def attach(self, model: Transformer, device: torch.device | None = None) -> None:
        """As modules, which can be trained. They share their parameters with this adapter."""
        for site, module in self._modules.items():
            _install(model, site, module.to(device))

    def attach_frozen(
        self,
        model: Transformer,
        pack: Callable[[str, Factors], Factors] = lambda _, factors: factors,
    ) -> None:
        """As constants, in whatever form `pack` gives each site's."""
        for site, factors in self._constants.items():
            _install(model, site, partial(Factors, *pack(site, factors)))

    def merging(self, config: ModelConfig, read: Reader) -> Reader:
        """Reads the same weights with the adapter added, before any rounding."""
        shapes = parameter_shapes(config)

        def merged(band: Band) -> Tensor:
            shape = shapes[band.parameter]
            site, first = _site_of(band.parameter, shape)
            if len(shape) == 1 or site not in self._constants:
                return read(band)
            a, b = (f[band.matrix] if len(shape) == 3 else f for f in self._constants[site])
            return torch.addmm(read(band), b[first + band.start : first + band.stop], a)

        return merged

    @cached_property
    def _modules(self) -> dict[str, LowRank]:
        parts: dict[tuple[str, int], dict[int, Factors]] = defaultdict(dict)
        for target, factors in self.factors.items():
            parts[target.site, target.site_rows][target.first] = factors
        return {site: LowRank(each, rows, self.scale) for (site, rows), each in parts.items()}

    @cached_property
    def _constants(self) -> dict[str, Factors]:
        return {
            site: Factors(*(factor.detach() for factor in module()))
            for site, module in self._modules.items()
        }


def trainable(a: Tensor, b: Tensor) -> Factors:
    return Factors(*(nn.Parameter(factor.float().contiguous()) for factor in (a, b)))


def _install(model: Transformer, site: str, adapter: Callable[[], Factors]) -> None:
    path, _, attribute = site.rpartition(".")
    setattr(model.get_submodule(path), attribute, adapter)
