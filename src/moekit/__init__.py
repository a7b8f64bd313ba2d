"""Run sparse mixture-of-experts language models: Mixtral, DeepSeekMoE and their relatives."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from moekit.errors import MoekitError

if TYPE_CHECKING:
    from moekit.completion import Completion
    from moekit.conversion.convert import convert
    from moekit.llm import LLM
    from moekit.loading import load, load_model
    from moekit.model.moe import MoE
    from moekit.training.tasks import dpo, sft, train
    from moekit.transformers_experts import register_experts

__version__ = "0.1.0"
__all__ = [
    "DEFAULT_MODEL",
    "LLM",
    "Completion",
    "MoE",
    "MoekitError",
    "convert",
    "dpo",
    "load",
    "load_model",
    "register_experts",
    "sft",
    "train",
]

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"

# Importing torch takes seconds, which `moekit --help` should not pay.
_HOMES = {
    "load": "loading",
    "LLM": "llm",
    "Completion": "completion",
    "load_model": "loading",
    "MoE": "model.moe",
    "train": "training.tasks",
    "sft": "training.tasks",
    "dpo": "training.tasks",
    "convert": "conversion.convert",
    "register_experts": "transformers_experts",
}


def __getattr__(name: str) -> Any:
    if name in ("analysis", "evaluation"):
        return import_module(f"moekit.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'moekit' has no attribute {name!r}")
    return getattr(import_module(f"moekit.{_HOMES[name]}"), name)
