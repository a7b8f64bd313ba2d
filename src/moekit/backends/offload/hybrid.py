"""A GPU that holds some of each layer's experts, beside a host that holds them all.

An expert that the GPU lacks is computed on the CPU while the GPU does the others, unless copying
it over is cheaper: because it has many rows now, or because it will often be wanted again.
"""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from moekit.backends.cpu import jit
from moekit.backends.cpu.buffers import BufferPool, view_live_rows
from moekit.backends.cpu.inputs import GraphInputs
from moekit.backends.cpu.kernel_args import RowBuffer
from moekit.backends.cpu.ops import CpuOps
from moekit.backends.cpu.threadpool import ThreadPool
from moekit.backends.cpu.weights import PackedWeight, get_part_shape
from moekit.backends.cuda.weights import CudaWeight, upload_lora_weights, upload_packed_matrix
from moekit.backends.offload.policy import EvictionPolicy
from moekit.model.moe import MoE
from moekit.model.transformer import Transformer
from moekit.ops.interface import ExpertWeights, LoraWeights, Ops, Routing

HORIZON = 16
"""The tokens over which a copy has to pay for itself."""

TIMED_ROWS = 32


class OffloadCosts(NamedTuple):
    """For one expert, in seconds."""

    copy_seconds: float
    cpu_read_seconds: float  # on the CPU, where this is the time to read it
    cpu_seconds_per_token: float


class GpuExpertSlots:
    """One layer's room on the GPU."""

    def __init__(
        self, host: ExpertWeights, num_slots: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._host, self._device, self._dtype, self.count = host, device, dtype, num_slots

        def allocate(weight: PackedWeight) -> CudaWeight:
            shape = get_part_shape((num_slots, *weight.shape[1:]), weight.num_parts)
            return CudaWeight.empty(weight.quant_type, shape, device, weight is host.gate_up, False)

        gate_up_lora, down_lora = self._upload_lora(torch.zeros(num_slots, dtype=torch.int64))
        self.weights = ExpertWeights(
            allocate(host.gate_up), allocate(host.down), None, gate_up_lora, down_lora
        )

    def fill(self, slot: int, expert: int) -> None:
        upload_packed_matrix(self._host.gate_up.data[expert], self.weights.gate_up, slot)
        upload_packed_matrix(self._host.down.data[expert], self.weights.down, slot)
        pools = self.weights.gate_up_lora, self.weights.down_lora
        for lora, pool in zip(self._upload_lora(torch.tensor([expert])), pools, strict=True):
            for source, target in zip(lora or (), pool or (), strict=True):
                target.values[target.row_slice(slot, 0, target.rows)] = source.values

    def _upload_lora(self, experts: Tensor) -> tuple[LoraWeights | None, LoraWeights | None]:
        def upload(lora: LoraWeights | None, gated: bool) -> LoraWeights | None:
            if lora is None:
                return None
            selected = LoraWeights(lora.a[experts], lora.b[experts])
            return upload_lora_weights(selected, gated, self._device, self._dtype)

        return upload(self._host.gate_up_lora, True), upload(self._host.down_lora, False)


class OffloadedExperts(nn.Module):
    def __init__(
        self,
        slots: GpuExpertSlots,
        residency: EvictionPolicy,
        on_cpu: Callable[[Tensor, Tensor, Tensor], Tensor],
        costs: OffloadCosts,
    ) -> None:
        super().__init__()
        self.policy, self.costs = residency, costs
        self._slots, self._on_cpu = slots, on_cpu
        self._copy(list(range(slots.count)))

    def forward(
        self, x: Tensor, ops: Ops, routing: Routing, add_to: Tensor | None = None
    ) -> Tensor:
        ids = routing.ids.cpu()
        rows = Counter(ids[ids >= 0].tolist())
        missing = self.policy.record_access(0, rows)
        copied = [expert for expert in missing if self._is_worth_copying(expert, rows[expert])]
        left = torch.tensor([expert for expert in missing if expert not in copied])
        inputs = (x.float().cpu(), routing.gates.cpu()) if len(left) else None

        def add(experts: list[int], add_to: Tensor | None) -> Tensor:
            table = torch.full((self.policy.slot_table.shape[1],), -1)
            table[experts] = torch.from_numpy(self.policy.slot_table[0, experts])
            return ops.experts(
                x, self._slots.weights._replace(expert_map=table.to(x.device)), routing, add_to
            )

        # The GPU works in order, so a copy may take the slot of an expert that is still queued.
        y = add([expert for expert in rows if expert not in missing], add_to)
        while copied:
            wave = self._copy(copied)
            y, copied = add(wave, y), copied[len(wave) :]
        if inputs:
            y += self._on_cpu(inputs[0], ids.where(torch.isin(ids, left), -1), inputs[1]).to(y)
        return y

    def _is_worth_copying(self, expert: int, rows: int) -> bool:
        odds, (copy, first_row, each_row) = self.policy.routing_probs[0], self.costs
        spared = HORIZON * (odds[expert] - odds[self.policy.slot_table[0] >= 0].min())
        return bool(max(first_row, rows * each_row) + spared * first_row > copy)

    def _copy(self, experts: list[int]) -> list[int]:
        admitted = self.policy.admit([(0, expert) for expert in experts], pinned=())
        for key in admitted:
            self._slots.fill(int(self.policy.slot_table[key]), key[1])
        return experts[: len(admitted)]


def offload_experts(
    model: Transformer,
    policies: Sequence[EvictionPolicy],
    *,
    device: torch.device,
    dtype: torch.dtype,
    max_num_tokens: int,
    max_top_k: int,
    num_threads: int,
) -> None:
    """Give each MoE layer, whose routed experts are packed for the CPU, its slots on the GPU."""
    moe_layers = [layer.ffn for layer in model.layers if isinstance(layer.ffn, MoE)]
    weights = [moe.experts.weights for moe in moe_layers]
    on_cpu = CpuExpertExecutor(weights, max(max_num_tokens, TIMED_ROWS), max_top_k, num_threads)
    slots = [GpuExpertSlots(each, policies[0].num_slots, device, dtype) for each in weights]
    costs = _measure(slots[0], on_cpu.get_layer_forward(0), model.config.hidden_size)
    for index, (moe, policy) in enumerate(zip(moe_layers, policies, strict=True)):
        experts = OffloadedExperts(slots[index], policy, on_cpu.get_layer_forward(index), costs)
        moe.add_module("experts", experts)


def _measure(
    slots: GpuExpertSlots, on_cpu: Callable[[Tensor, Tensor, Tensor], Tensor], width: int
) -> OffloadCosts:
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

    return OffloadCosts(seconds(copy), compute(1), compute(TIMED_ROWS) / TIMED_ROWS)


# The CPU's experts by themselves, for rows that come from another device.


class CpuExpertExecutor:
    def __init__(
        self, layers: Sequence[ExpertWeights], capacity: int, most_chosen: int, threads: int
    ) -> None:
        self._inputs = inputs = GraphInputs(capacity, None, None)
        recorder, buffers = (
            CpuOps(inputs, jit.load_microkernels(jit.select_isa())),
            BufferPool(capacity),
        )
        x = buffers.new_tensor(inputs.num_tokens, layers[0].gate_up.shape[-1])
        ids = buffers.new_tensor(inputs.num_tokens, most_chosen, np.int64)
        gates = buffers.new_tensor(inputs.num_tokens, most_chosen)
        self._operands = x.rows, ids.rows, gates.rows
        self._spans: list[tuple[int, int, RowBuffer]] = []
        for weights in layers:
            start = len(recorder.nodes)
            out = recorder.experts(x, weights, Routing(ids, gates, gates)).rows  # type: ignore[attr-defined]
            self._spans.append((start, len(recorder.nodes), out))
        self._team = ThreadPool(recorder.nodes, threads, recorder.scratch_floats)

    def get_layer_forward(self, index: int) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        """From rows, ids and gates to the gated sums, which last until the next call of any."""
        start, stop, out = self._spans[index]

        def run(*operands: Tensor) -> Tensor:
            self._inputs.num_tokens[0] = len(operands[0])
            view_live_rows(self._operands[1])[:] = -1
            for rows, given in zip(self._operands, operands, strict=True):
                view_live_rows(rows)[:, : given.shape[1]] = given.numpy()
            self._team.run(start, stop)
            return torch.from_numpy(view_live_rows(out))

        return run
