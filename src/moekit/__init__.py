"""Run, serve, tune and analyse mixture-of-experts language models such as Mixtral."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from moekit.errors import MoekitError
from moekit.utils.console import configure_logging

if TYPE_CHECKING:
    from moekit.conversion.convert import convert
    from moekit.engine.outputs import Completion
    from moekit.llm import LLM, load, load_model
    from moekit.model.moe import MoE
    from moekit.training.api import dpo, sft, train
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

configure_logging()

# These names are imported on first use, because torch takes seconds to import and
# `moekit --help` should not wait for it.
_LAZY_EXPORTS = {
    "load": "llm",
    "LLM": "llm",
    "Completion": "engine.outputs",
    "load_model": "llm",
    "MoE": "model.moe",
    "train": "training.api",
    "sft": "training.api",
    "dpo": "training.api",
    "convert": "conversion.convert",
    "register_experts": "transformers_experts",
}


def __getattr__(name: str) -> Any:
    if name in ("analysis", "evaluation"):
        return import_module(f"moekit.{name}")
    if name not in _LAZY_EXPORTS:
        raise AttributeError(f"module 'moekit' has no attribute {name!r}")
    return getattr(import_module(f"moekit.{_LAZY_EXPORTS[name]}"), name)
