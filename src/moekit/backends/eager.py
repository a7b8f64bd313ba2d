"""The backend for `f32` and `bf16` on a CPU, which runs the reference operations in PyTorch."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from moekit.backends.base import Forward, HostBackend
from moekit.backends.offload.policy import EvictionPolicy
from moekit.checkpoint.load import read_float_weights
from moekit.checkpoint.quant_config import FLOAT_DTYPES, get_stored_bytes
from moekit.checkpoint.reader import Checkpoint
from moekit.model.specs import ParamSpec
from moekit.ops.batch import Batch
from moekit.ops.interface import Weight
from moekit.ops.kv_cache import KVCache
from moekit.ops.reference import REFERENCE


class EagerBackend(HostBackend):
    @property
    def description(self) -> str:
        return f"torch, {self.describe_threads()}"

    @property
    def dtype(self) -> torch.dtype:
        return FLOAT_DTYPES[self.weight_format]

    def get_weight_bytes(self, spec: ParamSpec, quant_type: str) -> int:
        return get_stored_bytes(spec, quant_type)

    def load_weights(
        self, checkpoint: Checkpoint, policies: Sequence[EvictionPolicy] = ()
    ) -> dict[str, Weight]:
        return read_float_weights(checkpoint.read_tensor, self.config, self.dtype)

    def build_step(
        self, forward: Forward, kv_cache: KVCache
    ) -> Callable[[Batch], Iterator[np.ndarray]]:
        @torch.no_grad()
        def step(batch: Batch) -> Iterator[np.ndarray]:
            previous_threads = torch.get_num_threads()
            torch.set_num_threads(self.num_threads)
            try:
                logits, *others = forward(batch, REFERENCE)
                return (result.numpy() for result in (logits.float(), *others))
            finally:
                torch.set_num_threads(previous_threads)

        return step
