"""The model families. Each module here that defines a `FAMILY` is one, and needs no other entry."""

import pkgutil
import re
from functools import cache
from importlib import import_module

from moekit.checkpoint.families.base import Family, rename


@cache
def get_families() -> dict[str, Family]:
    """Return every family by its `model_type`."""
    modules = [import_module(f"{__name__}.{info.name}") for info in pkgutil.iter_modules(__path__)]
    families: list[Family] = [module.FAMILY for module in modules if hasattr(module, "FAMILY")]
    return {family.model_type: family for family in families}


def get_family(model_type: str) -> Family:
    return get_families()[model_type]


def get_tensor_names(model_type: str) -> dict[str, str]:
    """Return the tensor names that this family adds to the standard ones."""
    families = _spelled_like(model_type)
    return {key: name for family in families for key, name in family.tensor_names.items()}


def standardize_name(model_type: str, name: str) -> str:
    """Translate a name in this family's checkpoints or adapters into the standard spelling."""
    for family in _spelled_like(model_type):
        name = rename(name, {own: standard for standard, own in family.renames.items()})
        for pattern, standard in family.aliases.items():
            name = re.sub(pattern, standard, name)
    return name


def _spelled_like(model_type: str) -> list[Family]:
    """A model in moekit's own config format may have been converted from any family."""
    family = get_family(model_type)
    return list(get_families().values()) if family.is_native else [family]
