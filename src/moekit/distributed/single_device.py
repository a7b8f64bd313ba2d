"""The parallelism strategy for training in one process. `fsdp.py` extends it to several ranks."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from moekit.distributed.group import SINGLE_PROCESS
from moekit.distributed.sharding import ShardSpec
from moekit.model.transformer import Transformer, parameter_specs_with_lora


class SingleDevice:
    """The interface through which training reaches sharded parameters. Here, none is sharded."""

    dist_context = SINGLE_PROCESS
    shard_spec = ShardSpec()

    def parallelize(self, model: Transformer, device: torch.device) -> None:
        """Shard a model that was built for `shard_spec`. Its parameters need no values yet."""
        self.parameters: Mapping[str, nn.Parameter] = dict(model.named_parameters())
        self.specs = parameter_specs_with_lora(model)

    def to_local(self, tensor: Tensor) -> Tensor:
        """Return this rank's shard of a parameter or of a gradient."""
        return tensor.detach()

    def get_shard_offset(self, name: str) -> tuple[int, int]:
        """Return the matrix and the row at which this rank's shard of a parameter begins."""
        return 0, 0

    def to_dtensor(self, name: str, local: Tensor) -> Tensor:
        """Wrap a tensor that is sharded like this parameter, so that it has the unsharded shape."""
        return local

    def gather_parameter(self, name: str) -> Tensor:
        """Return a whole parameter. All ranks must call this, with the names in the same order."""
        return self.parameters[name].detach()

    def compute_grad_norm(self, gradients: Mapping[str, Tensor]) -> Tensor:
        """Return the global norm from the local shards, after summing any replicated gradients."""
        return torch.nn.utils.get_total_norm(gradients.values())
