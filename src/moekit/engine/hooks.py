"""Forward hooks on a model whose steps are replayed without running its Python."""

from typing import NoReturn

from torch import nn

from moekit.errors import MoekitError


def refuse_hooks(model: nn.Module) -> None:
    """CPU kernels and CUDA graphs are recorded once, so a hook added later would never fire."""
    for module in model.modules():
        vars(module).update(register_forward_hook=_refuse, register_forward_pre_hook=_refuse)


def _refuse(*_: object, **__: object) -> NoReturn:
    raise MoekitError(
        "This model runs as recorded kernels, so a hook would never fire. Hook the module that "
        "moekit.load_model gives, or use return_experts=True to see the routing."
    )
