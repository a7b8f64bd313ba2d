"""The reference fallback, which lets a model run on a backend before it has every kernel."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from torch import Tensor

from moekit.ops.reference import ReferenceOps

logger = logging.getLogger(__name__)


class ReferenceFallback(ABC):
    """Sends any operation that a subclass does not define to `run_reference`."""

    def __getattr__(self, name: str) -> Callable[..., Tensor]:
        if name.startswith("_") or not hasattr(ReferenceOps, name):
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        return partial(self.run_reference, name)

    @abstractmethod
    def run_reference(self, operation: str, *args: Any) -> Tensor:
        """Run the reference's operation on this backend's activations and weights."""


@cache
def note_fallback(operation: str) -> None:
    """Tell the user once that an operation will be slow."""
    logger.warning("%s has no kernel on this backend, so it runs in plain PyTorch.", operation)


def map_operands(convert: Callable[[Any], Any], operand: Any, leaf_type: type | None = None) -> Any:
    """Apply `convert` to an operand, or to each field of a tuple that is no `leaf_type`."""
    if not isinstance(operand, tuple) or type(operand) is leaf_type:
        return convert(operand)
    fields = [map_operands(convert, field, leaf_type) for field in operand]
    return tuple(fields) if type(operand) is tuple else type(operand)(*fields)
