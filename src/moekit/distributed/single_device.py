"""How a model that is being trained lies on the ranks. This is the case of one; see `mesh.py`."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from moekit.distributed.group import SINGLE_PROCESS
from moekit.distributed.sharding import ShardSpec
from moekit.model.transformer import Transformer, parameter_specs_with_lora


class SingleDevice:
    dist_context, shard_spec = SINGLE_PROCESS, ShardSpec()

    def parallelize(self, model: Transformer, device: torch.device) -> None:
        """Its parameters are those of this rank's `share`, and need hold no values yet."""
        self.parameters: Mapping[str, nn.Parameter] = dict(model.named_parameters())
        self.specs = parameter_specs_with_lora(model)

    def to_local(self, tensor: Tensor) -> Tensor:
        """This rank's part of a parameter or of its gradient."""
        return tensor.detach()

    def get_shard_offset(self, name: str) -> tuple[int, int]:
        """The matrix and the row at which that part begins."""
        return 0, 0

    def to_dtensor(self, name: str, local: Tensor) -> Tensor:
        """A tensor of the parameter's whole shape, from the parts that the ranks have of it."""
        return local

    def gather_parameter(self, name: str) -> Tensor:
        """All ranks must ask, and in the same order."""
        return self.parameters[name].detach()

    def compute_grad_norm(self, gradients: Mapping[str, Tensor]) -> Tensor:
        """From the local parts, which it first completes where ranks hold copies."""
        return torch.nn.utils.get_total_norm(gradients.values())
