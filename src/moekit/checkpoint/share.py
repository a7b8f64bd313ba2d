"""One rank's share of a model, which looks like a smaller model to whatever loads and runs it."""

import copy
from dataclasses import dataclass, replace
from typing import NamedTuple

from moekit.checkpoint.formats import is_routed
from moekit.checkpoint.names import Part
from moekit.checkpoint.tensors import Checkpoint
from moekit.config import ModelConfig
from moekit.errors import MoekitError
from moekit.ops.interface import Factors
from moekit.weights import BLOCK


class Cut(NamedTuple):
    """One of several parts."""

    number: int = 0
    of: int = 1

    def chunk(self, total: int) -> int:
        return -(-total // self.of)

    def chunk_of(self, total: int) -> range:
        """As `torch.chunk` and distributed tensors cut: all parts are equal but the last ones."""
        size = self.chunk(total)
        return range(total)[self.number * size : (self.number + 1) * size]

    def columns_of(self, width: int) -> range:
        """Whole blocks if there are enough, so that each is rounded as in the whole matrix."""
        unit = BLOCK if width >= BLOCK * self.of else 1
        units = -(-width // unit)
        start, stop = (-(-units * n // self.of) * unit for n in (self.number, self.number + 1))
        return range(start, min(stop, width))


WHOLE = Cut()


@dataclass(frozen=True, kw_only=True)
class SharedConfig(ModelConfig):
    held: int

    @property
    def held_experts(self) -> int:
        return self.held


@dataclass(frozen=True)
class Share:
    experts: Cut = WHOLE
    tensor: Cut = WHOLE  # of the heads, and of each routed expert's width
    always_on: Cut = WHOLE  # of the width of shared experts and dense networks

    def config(self, c: ModelConfig) -> ModelConfig:
        if self == Share():
            return c
        self._check(c)
        heads, kv_heads = self._heads(c)
        sizes = {
            "heads": len(heads),
            "kv_heads": len(kv_heads),
            "expert_width": len(self.tensor.columns_of(c.expert_width)),
            "shared_width": len(self.always_on.columns_of(c.shared_width)),
            "dense_width": len(self.always_on.columns_of(c.dense_width)),
        }
        return SharedConfig(**vars(replace(c, **sizes)), held=len(self.experts.chunk_of(c.experts)))  # type: ignore[arg-type]

    def splits_heads(self, c: ModelConfig) -> bool:
        """Not where a norm spans all of them, as OLMoE's does."""
        return self.tensor.of > 1 and c.qk_norm != "projection"

    def checkpoint(self, whole: Checkpoint, c: ModelConfig) -> Checkpoint:
        if self == Share():
            return whole
        part = copy.copy(whole)
        part.label, part.parts, part.columns = f"{whole.label}-{self._name}", {}, {}
        part.kinds, part.config = whole.kinds, self.config(whole.config)
        part.unadapted = whole.unadapted and self.checkpoint(whole.unadapted, c)
        for name, matrices in whole.parts.items():
            rows, columns = self._ranges(c, name)
            if is_routed(name):
                matrices = [matrices[expert] for expert in self.experts.chunk_of(c.experts)]
            part.parts[name] = [_narrowed(parts, rows) for parts in matrices]
            part.columns |= {name: columns} if columns else {}
        return part

    def factors(self, c: ModelConfig, site: str, factors: Factors) -> Factors:
        """A product that is cut along its inputs gives partial sums, and so do its factors."""
        module, _, attribute = site.rpartition(".")
        role = {"gate_up_adapter": "gate", "down_adapter": "down"}.get(attribute, "weight")
        (rows, columns), (a, b) = self._ranges(c, f"{module}.{role}"), factors
        if is_routed(site) and self.experts.of > 1:
            a, b = (factor[[*self.experts.chunk_of(c.experts)]] for factor in (a, b))
        if rows:
            runs = [(0, rows[0]), (b.shape[-2] // 2, rows[0])]  # the gate's, and the up's
            if role == "weight":
                runs = [
                    (whole.start, own) for whole, own in zip(c.qkv_rows.values(), rows, strict=True)
                ]
            b = b[..., [start + row for start, run in runs for row in run], :]
        return Factors(a[..., [*columns]] if columns else a, b)

    @property
    def _name(self) -> str:
        return "_".join(f"{cut.number}of{cut.of}" for cut in vars(self).values())

    def _heads(self, c: ModelConfig) -> tuple[range, range]:
        """With more ranks than heads of keys and values, several hold the same one."""
        heads = self.tensor.chunk_of(c.heads) if self.splits_heads(c) else range(c.heads)
        group = c.heads // c.kv_heads
        return heads, range(heads.start // group, -(-heads.stop // group))

    def _ranges(self, c: ModelConfig, name: str) -> tuple[list[range], range | None]:
        """The rows to keep of each part of a parameter's matrices, and the columns."""
        if self.splits_heads(c) and (".qkv." in name or name.endswith(".out.weight")):
            q, kv = (range(h.start * c.head_size, h.stop * c.head_size) for h in self._heads(c))
            return ([q, kv, kv], None) if ".qkv." in name else ([], q)
        cut = self.tensor if is_routed(name) else self.always_on
        if cut.of == 1 or not name.endswith((".gate", ".up", ".down")):
            return [], None
        always_on = c.shared_width if ".shared." in name else c.dense_width
        hidden = cut.columns_of(c.expert_width if is_routed(name) else always_on)
        return ([], hidden) if name.endswith(".down") else ([hidden], None)

    def _check(self, c: ModelConfig) -> None:
        ranks, parts = self.experts.of, self.tensor.of
        if ranks > 1 and not (c.sparse_layers and Cut(ranks - 1, ranks).chunk_of(c.experts)):
            raise MoekitError(
                f"{c.experts} experts cannot be dealt to {ranks} ranks in equal runs. "
                "Lower --expert-parallel."
            )
        if self.splits_heads(c) and (
            c.heads % parts or (c.kv_heads % parts and parts % c.kv_heads)
        ):
            raise MoekitError(
                f"{c.heads} heads, with {c.kv_heads} for keys and values, cannot be cut into "
                f"{parts}. Use a --tensor-parallel that divides them."
            )


def _narrowed(parts: list[Part], rows: list[range]) -> list[Part]:
    pairs = zip(parts, rows, strict=True) if rows else ()
    return [p._replace(first=p.first + run.start, rows=len(run)) for p, run in pairs] or parts
