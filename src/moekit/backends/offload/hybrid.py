"""Hybrid CPU and GPU inference: the host holds every routed expert, and the GPU caches some.

An expert that the GPU lacks is computed on the CPU while the GPU computes the others. It is copied
to the GPU instead if that is cheaper, because it has many tokens or will often be needed again.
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

PAYBACK_TOKENS = 16
"""Copying an expert to the GPU has to pay for itself within this many tokens."""

PROFILE_TOKENS = 32
"""The CPU's cost per token is measured with this many."""

CpuForward = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Takes the host's `x`, expert ids and gates, and returns the sum of the gated outputs."""


class OffloadCosts(NamedTuple):
    """The measured times for one expert."""

    copy_seconds: float
    cpu_read_seconds: float  # The CPU's time for one token, which goes on reading the weights.
    cpu_seconds_per_token: float


class GpuExpertSlots:
    """The GPU memory that holds some of one layer's experts, with their LoRA weights."""

    def __init__(
        self, host: ExpertWeights, num_slots: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.num_slots = num_slots
        self._host = host
        self._device = device
        self._dtype = dtype

        def allocate(weight: PackedWeight, gated: bool) -> CudaWeight:
            shape = get_part_shape((num_slots, *weight.shape[1:]), weight.num_parts)
            return CudaWeight.empty(weight.quant_type, shape, device, gated)

        gate_up_lora, down_lora = self._upload_lora(torch.zeros(num_slots, dtype=torch.int64))
        gate_up = allocate(host.gate_up, gated=True)
        down = allocate(host.down, gated=False)
        self.weights = ExpertWeights(gate_up, down, None, gate_up_lora, down_lora)

    def fill(self, slot: int, expert: int) -> None:
        """Copy an expert from the host into a slot."""
        upload_packed_matrix(self._host.gate_up.data[expert], self.weights.gate_up, slot)
        upload_packed_matrix(self._host.down.data[expert], self.weights.down, slot)
        stacks = self.weights.gate_up_lora, self.weights.down_lora
        for lora, stack in zip(self._upload_lora(torch.tensor([expert])), stacks, strict=True):
            for source, target in zip(lora or (), stack or (), strict=True):
                target.values[target.row_slice(slot, 0, target.num_rows)] = source.values

    def _upload_lora(self, experts: Tensor) -> tuple[LoraWeights | None, LoraWeights | None]:
        def upload(lora: LoraWeights | None, gated: bool) -> LoraWeights | None:
            if lora is None:
                return None
            selected = LoraWeights(lora.a[experts], lora.b[experts])
            return upload_lora_weights(selected, gated, self._device, self._dtype)

        host = self._host
        return upload(host.gate_up_lora, gated=True), upload(host.down_lora, gated=False)


class CpuExpertExecutor:
    """Runs only the routed experts on the CPU's kernels, for tokens that come from the GPU."""

    def __init__(
        self, layers: Sequence[ExpertWeights], max_num_tokens: int, max_top_k: int, num_threads: int
    ) -> None:
        self._inputs = GraphInputs(max_num_tokens, None, None)
        ops = CpuOps(self._inputs, jit.load_microkernels(jit.select_isa()))
        buffers = BufferPool(max_num_tokens)
        num_tokens = self._inputs.num_tokens
        x = buffers.new_tensor(num_tokens, layers[0].gate_up.shape[-1])
        ids = buffers.new_tensor(num_tokens, max_top_k, np.int64)
        gates = buffers.new_tensor(num_tokens, max_top_k)
        self._x, self._ids, self._gates = x.rows, ids.rows, gates.rows
        # All layers are captured into one graph. Each has a range of its nodes, and an output.
        self._layers: list[tuple[int, int, RowBuffer]] = []
        for weights in layers:
            start = len(ops.nodes)
            out = ops.experts(x, weights, Routing(ids, gates, gates)).rows  # type: ignore[attr-defined]
            self._layers.append((start, len(ops.nodes), out))
        self._thread_pool = ThreadPool(ops.nodes, num_threads, ops.scratch_floats)

    def get_layer_forward(self, index: int) -> CpuForward:
        """Return one layer's function. Its result is valid until any layer's is called again."""
        start, stop, out = self._layers[index]

        def forward(x: Tensor, ids: Tensor, gates: Tensor) -> Tensor:
            self._inputs.num_tokens[0] = len(x)
            view_live_rows(self._ids)[:] = -1  # `ids` may have fewer than `max_top_k` columns.
            for buffer, values in ((self._x, x), (self._ids, ids), (self._gates, gates)):
                view_live_rows(buffer)[:, : values.shape[1]] = values.numpy()
            self._thread_pool.run(start, stop)
            return torch.from_numpy(view_live_rows(out))

        return forward


class OffloadedExperts(nn.Module):
    """Replaces a layer's routed experts, and divides each step's work between GPU and CPU.

    The layer has an eviction policy to itself, in which it is layer 0.
    """

    def __init__(
        self,
        slots: GpuExpertSlots,
        policy: EvictionPolicy,
        cpu_forward: CpuForward,
        costs: OffloadCosts,
    ) -> None:
        super().__init__()
        self.policy = policy
        self.costs = costs
        self._slots = slots
        self._cpu_forward = cpu_forward
        self._copy_to_gpu(list(range(slots.num_slots)))

    def forward(
        self, x: Tensor, ops: Ops, routing: Routing, add_to: Tensor | None = None
    ) -> Tensor:
        ids = routing.ids.cpu()
        token_counts = Counter(ids[ids >= 0].tolist())
        missing = self.policy.record_access(0, token_counts)
        to_copy = [e for e in missing if self._is_worth_copying(e, token_counts[e])]
        cpu_experts = torch.tensor([expert for expert in missing if expert not in to_copy])
        # Download these before queueing the GPU's experts, or the copy would wait for them.
        cpu_inputs = (x.float().cpu(), routing.gates.cpu()) if len(cpu_experts) else None

        def run_on_gpu(experts: list[int], add_to: Tensor | None) -> Tensor:
            expert_map = torch.full((self.policy.slot_table.shape[1],), -1)
            expert_map[experts] = torch.from_numpy(self.policy.slot_table[0, experts])
            weights = self._slots.weights._replace(expert_map=expert_map.to(x.device))
            return ops.experts(x, weights, routing, add_to)

        # The GPU works in order, so a copy may take the slot of an expert that is still queued.
        y = run_on_gpu([expert for expert in token_counts if expert not in missing], add_to)
        while to_copy:
            copied = self._copy_to_gpu(to_copy)
            y = run_on_gpu(copied, y)
            to_copy = to_copy[len(copied) :]
        if cpu_inputs:
            cpu_x, cpu_gates = cpu_inputs
            cpu_ids = ids.where(torch.isin(ids, cpu_experts), -1)
            y += self._cpu_forward(cpu_x, cpu_ids, cpu_gates).to(y)
        return y

    def _is_worth_copying(self, expert: int, num_tokens: int) -> bool:
        """Compare a copy with the CPU's time in this step, plus the misses that it should save."""
        costs, probs = self.costs, self.policy.routing_probs[0]
        least_resident_prob = probs[self.policy.slot_table[0] >= 0].min()
        misses_saved = PAYBACK_TOKENS * (probs[expert] - least_resident_prob)
        cpu_seconds = max(costs.cpu_read_seconds, num_tokens * costs.cpu_seconds_per_token)
        return bool(cpu_seconds + misses_saved * costs.cpu_read_seconds > costs.copy_seconds)

    def _copy_to_gpu(self, experts: list[int]) -> list[int]:
        """Copy as many of `experts` as there are slots, in order, and return those."""
        admitted = self.policy.admit([(0, expert) for expert in experts], pinned=())
        for _, expert in admitted:
            self._slots.fill(int(self.policy.slot_table[0, expert]), expert)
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
    cpu = CpuExpertExecutor(weights, max(max_num_tokens, PROFILE_TOKENS), max_top_k, num_threads)
    slots = [GpuExpertSlots(host, policies[0].num_slots, device, dtype) for host in weights]
    costs = _measure_costs(slots[0], cpu.get_layer_forward(0), model.config.hidden_size)
    for index, (moe, policy) in enumerate(zip(moe_layers, policies, strict=True)):
        experts = OffloadedExperts(slots[index], policy, cpu.get_layer_forward(index), costs)
        moe.add_module("experts", experts)


def _measure_costs(
    slots: GpuExpertSlots, cpu_forward: CpuForward, hidden_size: int
) -> OffloadCosts:
    def time_second_call(function: Callable[[], object]) -> float:
        function()
        start = time.perf_counter()
        function()
        return time.perf_counter() - start

    def copy() -> None:
        slots.fill(0, 0)
        slots.weights.down.values[0, 0].item()  # Reading a value waits for the GPU.

    def time_cpu(num_tokens: int) -> float:
        ids = torch.zeros(num_tokens, 1, dtype=torch.int64)
        return time_second_call(
            lambda: cpu_forward(torch.ones(num_tokens, hidden_size), ids, torch.ones(num_tokens, 1))
        )

    return OffloadCosts(
        copy_seconds=time_second_call(copy),
        cpu_read_seconds=time_cpu(1),
        cpu_seconds_per_token=time_cpu(PROFILE_TOKENS) / PROFILE_TOKENS,
    )
