"""A GPU that holds some of each layer's experts, beside a host that holds them all.

An expert that the GPU lacks is computed on the CPU while the GPU does the others, unless copying
it over is cheaper: because it has many rows now, or because it will often be wanted again.
"""

import time
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from moekit.checkpoint.to_gpu import upload_factors, upload_panels
from moekit.engine.placement import Placement
from moekit.engine.steering import steering_limits
from moekit.model.moe import MoE
from moekit.model.transformer import Transformer
from moekit.ops.cpu.lone_experts import LoneExperts
from moekit.ops.cuda.matrices import Matrices
from moekit.ops.interface import ExpertWeights, Factors, Ops, Routing
from moekit.weights.residency import Residency

HORIZON = 16
"""The tokens over which a copy has to pay for itself."""

TIMED_ROWS = 32


class Costs(NamedTuple):
    """For one expert, in seconds."""

    copy: float
    first_row: float  # on the CPU, where this is the time to read it
    each_row: float


class Slots:
    """One layer's room on the GPU."""

    def __init__(self, host: ExpertWeights, placement: Placement) -> None:
        assert placement.gpu is not None
        self._host, self._device, self._dtype = host, placement.gpu.device, placement.dtype
        self.count = placement.slots
        gate_up, down = (
            Matrices.empty(w.kind, (self.count, *w.shape[1:]), self._device, w is host.gate, False)
            for w in (host.gate, host.down)
        )
        self.weights = ExpertWeights(
            gate_up, gate_up, down, None, *self._factors(torch.zeros(self.count, dtype=torch.int64))
        )

    def fill(self, slot: int, expert: int) -> None:
        for role, (panels, target) in enumerate(zip(self._host[:3], self.weights[:3], strict=True)):
            upload_panels(panels.data[expert], target, slot, is_up=role == 1)
        for own, pool in zip(self._factors(torch.tensor([expert])), self.weights[-2:], strict=True):
            for source, target in zip(own or (), pool or (), strict=True):
                target.values[target.span(slot, 0, target.rows)] = source.values

    def _factors(self, experts: Tensor) -> list[Factors | None]:
        sites = {"gate_up": self._host.gate_up_factors, "down": self._host.down_factors}
        return [
            f
            and upload_factors(site, Factors(f.a[experts], f.b[experts]), self._device, self._dtype)
            for site, f in sites.items()
        ]


class OffloadedExperts(nn.Module):
    def __init__(
        self,
        slots: Slots,
        residency: Residency,
        on_cpu: Callable[[Tensor, Tensor, Tensor], Tensor],
        costs: Costs,
    ) -> None:
        super().__init__()
        self.residency, self.costs = residency, costs
        self._slots, self._on_cpu = slots, on_cpu
        self._copy(list(range(slots.count)))

    def forward(self, x: Tensor, ops: Ops, routing: Routing, onto: Tensor | None = None) -> Tensor:
        ids = routing.ids.cpu()
        rows = Counter(ids[ids >= 0].tolist())
        missing = self.residency.observe(0, rows)
        copied = [expert for expert in missing if self._is_worth_copying(expert, rows[expert])]
        left = torch.tensor([expert for expert in missing if expert not in copied])
        inputs = (x.float().cpu(), routing.gates.cpu()) if len(left) else None

        def add(experts: list[int], onto: Tensor | None) -> Tensor:
            table = torch.full((self.residency.slots.shape[1],), -1)
            table[experts] = torch.from_numpy(self.residency.slots[0, experts])
            return ops.experts(
                x, self._slots.weights._replace(slots=table.to(x.device)), routing, onto
            )

        # The GPU works in order, so a copy may take the slot of an expert that is still queued.
        y = add([expert for expert in rows if expert not in missing], onto)
        while copied:
            wave = self._copy(copied)
            y, copied = add(wave, y), copied[len(wave) :]
        if inputs:
            y += self._on_cpu(inputs[0], ids.where(torch.isin(ids, left), -1), inputs[1]).to(y)
        return y

    def _is_worth_copying(self, expert: int, rows: int) -> bool:
        odds, (copy, first_row, each_row) = self.residency.odds[0], self.costs
        spared = HORIZON * (odds[expert] - odds[self.residency.slots[0] >= 0].min())
        return bool(max(first_row, rows * each_row) + spared * first_row > copy)

    def _copy(self, experts: list[int]) -> list[int]:
        admitted = self.residency.admit([(0, expert) for expert in experts], busy=())
        for key in admitted:
            self._slots.fill(int(self.residency.slots[key]), key[1])
        return experts[: len(admitted)]


def offload(model: Transformer, placement: Placement) -> list[Residency]:
    """Give slots on the GPU to the routed experts, which are packed for the CPU."""
    config = model.config
    mixtures = [layer.ffn for layer in model.layers if isinstance(layer.ffn, MoE)]
    weights = [moe.experts.weights for moe in mixtures]
    sizes = max(placement.step_tokens, TIMED_ROWS), steering_limits(config).most, placement.threads
    on_cpu = LoneExperts(weights, *sizes)
    slots = [Slots(each, placement) for each in weights]
    costs, residencies = _measure(slots[0], on_cpu.layer(0), config.width), []
    for index, moe in enumerate(mixtures):
        offloaded = OffloadedExperts(
            slots[index], placement.residency(), on_cpu.layer(index), costs
        )
        moe.add_module("experts", offloaded)
        residencies.append(offloaded.residency)
    return residencies


def _measure(slots: Slots, on_cpu: Callable[[Tensor, Tensor, Tensor], Tensor], width: int) -> Costs:
    def seconds(work: Callable[[], object]) -> float:
        work()
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    def copy() -> object:
        slots.fill(0, 0)
        return slots.weights.down.values[0, 0].item()

    def compute(rows: int) -> float:
        ids = torch.zeros(rows, 1, dtype=torch.int64)
        return seconds(lambda: on_cpu(torch.ones(rows, width), ids, torch.ones(rows, 1)))

    return Costs(seconds(copy), compute(1), compute(TIMED_ROWS) / TIMED_ROWS)
