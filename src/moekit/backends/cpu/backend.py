"""The backend for quantised weights on a CPU: packed weights, Numba kernels and a `CpuGraph`."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import numpy as np
import torch

from moekit.backends.base import Forward, HostBackend, get_routing_limits
from moekit.backends.cpu import jit
from moekit.backends.cpu.buffers import aligned_zeros
from moekit.backends.cpu.graph import CpuGraph
from moekit.backends.cpu.ops import get_page_layout
from moekit.backends.cpu.packed_file import PackedLayout, get_packed_bytes, get_packed_file
from moekit.backends.offload.policy import EvictionPolicy
from moekit.checkpoint.reader import Checkpoint
from moekit.model.specs import ParamSpec
from moekit.ops.batch import Batch
from moekit.ops.interface import Weight
from moekit.ops.kv_cache import KVCache, PageLayout
from moekit.ops.specs import SWIGLU, CacheSpec


class CpuBackend(HostBackend):
    """Runs quantised weights on the CPU.

    With expert offload, the routed experts stay on disk and are read into slots on demand.
    """

    is_batch_invariant = True

    @property
    def description(self) -> str:
        return f"{jit.select_isa().name}, {self.describe_threads()}"

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32

    @property
    def captures_graphs(self) -> bool:
        return True

    def check_hardware(self) -> None:
        jit.select_isa()

    def compile_kernels(self) -> None:
        jit.load_kernels()

    def get_weight_bytes(self, spec: ParamSpec, quant_type: str) -> int:
        return get_packed_bytes(spec, quant_type)

    def load_weights(
        self, checkpoint: Checkpoint, policies: Sequence[EvictionPolicy] = ()
    ) -> dict[str, Weight]:
        file = get_packed_file(checkpoint, self.config, self.weight_format)
        return file.load_offloaded(*policies) if self.offloads_experts else file.load_mmap()

    @property
    def supports_offload(self) -> bool:
        """Only the experts' own kernels can wait for an expert, so the fallback cannot."""
        return self.config.num_moe_layers > 0 and self.config.activation == SWIGLU.function

    @cached_property
    def expert_slot_bytes(self) -> int:
        """Layers may differ in type, and a slot must hold the largest expert."""
        layout = PackedLayout(self.config, self.quant_types)
        return max(extent.expert_bytes for extent in layout.expert_records)

    def get_page_layout(self, spec: CacheSpec) -> PageLayout:
        return get_page_layout(spec)

    def allocate_kv_cache(self, num_pages: int) -> KVCache:
        pages = aligned_zeros((num_pages, self.page_bytes), np.uint8)
        return KVCache(torch.from_numpy(pages), self.page_layouts)

    def build_step(
        self, forward: Forward, kv_cache: KVCache
    ) -> Callable[[Batch], Iterator[np.ndarray]]:
        limits = get_routing_limits(self.config)
        return CpuGraph(forward, kv_cache, self.max_num_batched_tokens, self.num_threads, limits)
