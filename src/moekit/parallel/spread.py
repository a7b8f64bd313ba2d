"""How a model that is being trained lies on the ranks. This is the case of one; see `mesh.py`."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from moekit.checkpoint.share import Share
from moekit.model.transformer import Transformer
from moekit.parallel.ranks import ALONE


class Spread:
    ranks, share = ALONE, Share()

    def distribute(self, model: Transformer, device: torch.device) -> None:
        """Its parameters are those of this rank's `share`, and need hold no values yet."""
        self.parameters: Mapping[str, nn.Parameter] = dict(model.named_parameters())

    def local(self, tensor: Tensor) -> Tensor:
        """This rank's part of a parameter or of its gradient."""
        return tensor.detach()

    def corner(self, name: str) -> tuple[int, int]:
        """The matrix and the row at which that part begins."""
        return 0, 0

    def spanning(self, name: str, local: Tensor) -> Tensor:
        """A tensor of the parameter's whole shape, from the parts that the ranks have of it."""
        return local

    def gathered(self, name: str) -> Tensor:
        """All ranks must ask, and in the same order."""
        return self.parameters[name].detach()

    def gradient_norm(self, gradients: Mapping[str, Tensor]) -> Tensor:
        """From the local parts, which it first completes where ranks hold copies."""
        return torch.nn.utils.get_total_norm(gradients.values())
