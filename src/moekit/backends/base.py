"""The interface between the engine and a backend.

The model declares its parameters and its KV cache. A backend chooses their layout in memory,
counts their bytes before anything is loaded, and loads them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from moekit.backends.offload.policy import EvictionPolicy
from moekit.checkpoint.quant_config import QuantTypeMap
from moekit.checkpoint.reader import Checkpoint
from moekit.config import ModelConfig
from moekit.model.specs import ParamSpec
from moekit.model.transformer import Transformer, cache_specs, parameter_specs
from moekit.ops.batch import Batch, RoutingLimits
from moekit.ops.interface import LoraWeights, Ops, Weight
from moekit.ops.kv_cache import KVCache, PageLayout
from moekit.ops.reference import reference_page_layout
from moekit.ops.specs import CacheSpec

Forward = Callable[[Batch, Ops], tuple[Tensor, ...]]
"""One step of a model. It returns the logits, and then any tensors with a row for each token."""


@dataclass(frozen=True, kw_only=True)
class Backend(ABC):
    """One model on one device, in one weight format. Creating it allocates nothing."""

    config: ModelConfig
    weight_format: str
    quant_types: QuantTypeMap
    num_threads: int
    token_budget: int | None = None  # The user's limit on the tokens in one step, if there is one.
    offloads_experts: bool = False

    default_token_budget: ClassVar[int] = 512

    min_kv_cache_tokens: ClassVar[int] = 32768
    """The KV cache holds at least this many by default, so that short contexts run in batches."""

    token_cost: ClassVar[float] = 0.2
    """An estimate of one token's matmul time, as a fraction of the time to read its weights."""

    initial_prefill_budget: ClassVar[int | None] = 64
    """The tokens in a prefill chunk before any step has been timed. `None` is a whole step."""

    is_batch_invariant: ClassVar[bool] = False
    """Whether a token's logits are the same, bit for bit, in any batch."""

    @property
    @abstractmethod
    def description(self) -> str:
        """The hardware and the kernels, as the line that is logged after loading shows them."""

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    @property
    @abstractmethod
    def dtype(self) -> torch.dtype:
        """The type of the activations between operations."""

    @property
    def max_num_batched_tokens(self) -> int:
        return int(self.token_budget or self.default_token_budget)

    @property
    def captures_graphs(self) -> bool:
        """Whether steps are replayed without running the model's Python code."""
        return False

    @property
    def workspace_bytes(self) -> int:
        """The memory to keep free for a step's activations."""
        return 0

    def check_hardware(self) -> None:  # noqa: B027
        """Raise an error if the kernels cannot run here, before any weights are downloaded."""

    def compile_kernels(self) -> None:  # noqa: B027
        """Build the kernels that are compiled ahead of time. This runs beside `load_weights`."""

    # Weights

    @abstractmethod
    def get_weight_bytes(self, spec: ParamSpec, quant_type: str) -> int:
        """Return the memory that a parameter takes in this backend's layout."""

    @cached_property
    def parameter_bytes(self) -> dict[str, int]:
        return {
            name: self.get_weight_bytes(spec, self.quant_types[name])
            for name, spec in parameter_specs(self.config).items()
        }

    @cached_property
    def weight_bytes(self) -> int:
        return sum(self.parameter_bytes.values())

    @cached_property
    def routed_expert_bytes(self) -> int:
        specs = parameter_specs(self.config).values()
        return sum(self.parameter_bytes[spec.name] for spec in specs if spec.is_routed_expert)

    @abstractmethod
    def load_weights(
        self, checkpoint: Checkpoint, policies: Sequence[EvictionPolicy] = ()
    ) -> dict[str, Weight]:
        """Load every parameter. `policies` come from `build_eviction_policies`."""

    def prepare_lora(self, spec: ParamSpec, lora: LoraWeights) -> LoraWeights:
        """Put a parameter's LoRA weights into the layout that the kernels read."""
        return lora

    def finish_loading(self, model: Transformer, policies: Sequence[EvictionPolicy]) -> None:  # noqa: B027
        """Do whatever needs the whole model, with its adapter attached."""

    # Expert offload

    @property
    def supports_offload(self) -> bool:
        return False

    @property
    def max_expert_slots(self) -> int:
        """The number of slots with which every expert would be resident."""
        return self.config.num_moe_layers * self.config.num_experts_on_rank

    @property
    def expert_slot_bytes(self) -> int:
        return self.routed_expert_bytes // self.max_expert_slots

    def build_eviction_policies(self, num_slots: int) -> list[EvictionPolicy]:
        """Return a policy for each pool of slots. By default, all layers share one pool."""
        config = self.config
        return [
            EvictionPolicy(
                config.num_moe_layers, config.num_experts_on_rank, config.top_k, num_slots
            )
        ]

    # KV cache

    def get_page_layout(self, spec: CacheSpec) -> PageLayout:
        """Return one layer's layout. A layer with no attention kernel has the reference's."""
        return reference_page_layout(spec, self.dtype)

    @cached_property
    def page_layouts(self) -> list[PageLayout]:
        return [self.get_page_layout(spec) for spec in cache_specs(self.config)]

    @cached_property
    def page_bytes(self) -> int:
        return sum(layout.nbytes for layout in self.page_layouts)

    def allocate_kv_cache(self, num_pages: int) -> KVCache:
        pages = torch.empty(num_pages, self.page_bytes, dtype=torch.uint8, device=self.device)
        return KVCache(pages, self.page_layouts)


class HostBackend(Backend):
    """A backend whose steps run to completion on the CPU."""

    @abstractmethod
    def build_step(
        self, forward: Forward, kv_cache: KVCache
    ) -> Callable[[Batch], Iterator[np.ndarray]]:
        """Return a function that runs `forward` on a batch. Its next call may reuse the arrays."""

    def describe_threads(self) -> str:
        return "1 thread" if self.num_threads == 1 else f"{self.num_threads} threads"


def get_routing_limits(config: ModelConfig) -> RoutingLimits:
    """A routing override may raise top-k to twice the model's own, and it is stored in a byte."""
    max_top_k = min(2 * config.top_k, config.num_experts, 255)
    return RoutingLimits(config.num_layers, config.num_experts, max_top_k)
