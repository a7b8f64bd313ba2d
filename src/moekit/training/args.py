"""Every setting of a run, once: as a keyword, a flag and a key of a recipe."""

import dataclasses
import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

from moekit import DEFAULT_MODEL
from moekit.errors import MoekitError

PRESETS = Path(__file__).parent / "presets"
PATHS = ("data", "eval_data", "out", "model", "adapter", "tokenizer")
Architecture = Literal["dense", "hash", "switch", "gshard", "mixtral", "deepseek"]


def _setting(panel: str, default: Any, text: str, **bounds: float) -> Any:
    return field(default=default, metadata={"panel": panel, "help": text, **bounds})


@dataclass(frozen=True, kw_only=True)
class TrainingArgs:
    __pydantic_config__ = {"allow_inf_nan": False}  # noqa: RUF012

    model: str | None = _setting(
        "Model", DEFAULT_MODEL, "A hub id, a folder or an adapter to go on from."
    )
    adapter: str | None = _setting("Model", None, "Go on from this adapter, on the model of -m.")
    weights: Literal["auto", "f32", "bf16", "q8", "q4"] = _setting(
        "Model",
        "auto",
        "Of the products, and of the frozen experts. What is trained is always f32.",
    )
    device: str = _setting("Model", "auto", "auto, cpu, cuda or cuda:N.")
    threads: int | None = _setting("Model", None, "By default, the usable cores.", ge=1, le=1024)
    full: bool = _setting("Model", False, "Train every weight, or only a LoRA adapter.")
    rank: int = _setting("Model", 8, "Of a new adapter.", ge=1, le=1024)
    alpha: float | None = _setting("Model", None, "LoRA's alpha. By default, twice the rank.", gt=0)

    context: int | None = _setting(
        "Data", None, "The longest sequence: 2,048, or 256 from scratch.", ge=2
    )
    held_out: float = _setting(
        "Data", 0.05, "The share kept for evaluation, up to 200 examples.", ge=0, le=0.5
    )

    steps: int | None = _setting("Optimiser", None, "In place of a number of epochs.", ge=1)
    epochs: float = _setting("Optimiser", 1.0, "Passes over the data.", gt=0)
    batch_size: int = _setting("Optimiser", 8, "Examples, pairs or windows in a step.", ge=1)
    lr: float | None = _setting("Optimiser", None, "The peak learning rate.", gt=0)
    schedule: Literal["linear", "cosine", "constant", "steps"] | None = _setting(
        "Optimiser", None, "By default linear, and for `train`, DeepSeekMoE's steps."
    )
    warmup: int | None = _setting("Optimiser", None, "Steps: 5% of all, up to 2,000.", ge=0)
    weight_decay: float | None = _setting("Optimiser", None, "0, or 0.1 from scratch.", ge=0)
    clip: float = _setting("Optimiser", 1.0, "The most that the gradient's norm may be.", gt=0)
    seed: int = _setting("Optimiser", 0, "For the first weights and the order.", ge=0, lt=2**32)

    balance: float | None = _setting(
        "Balance", None, "The expert-level loss's factor: the checkpoint's, or 0.01.", ge=0
    )
    balance_by: Literal["sequence", "batch"] | None = _setting(
        "Balance", None, "Over which tokens the experts should be even."
    )
    device_balance: float = _setting("Balance", 0.0, "The device-level loss's factor.", ge=0)
    device_groups: int = _setting(
        "Balance",
        4,
        "The devices that it spreads experts over, unless --expert-parallel does.",
        ge=1,
    )
    z_loss: float = _setting("Balance", 0.0, "The router z-loss's factor; 0.001 is usual.", ge=0)
    bias_rate: float | None = _setting(
        "Balance", None, "Balance by a bias that moves this much a step; 0.001 is usual.", ge=0
    )

    micro_batch_tokens: int | None = _setting(
        "Running", None, "Computed at once: 2,048 on a CPU, 8,192 on a GPU.", ge=1
    )
    recompute: bool | None = _setting(
        "Running", None, "Compute activations twice to save memory. By default, if need be."
    )
    eval_every: int | None = _setting("Running", None, "Steps between held-out scores.", ge=1)
    save_every: int | None = _setting(
        "Running", None, "Steps between checkpoints. By default, about a minute.", ge=1
    )

    expert_parallel: int = _setting(
        "Running", 1, "Under torchrun: deal each layer's experts to this many of the ranks.", ge=1
    )
    timeout: float = _setting("Running", 600.0, "Seconds that a rank waits for the others.", gt=0)

    def get_run_identity(self) -> dict[str, Any]:
        """What a run must keep to when it resumes."""
        free: tuple[str, ...] = ("device", "threads", "recompute", "eval_every", "save_every")
        free += ("expert_parallel", "timeout")
        settings = dataclasses.asdict(self).items()
        return {name: value for name, value in settings if name not in (*free, *PATHS)}


@dataclass(frozen=True, kw_only=True)
class SftArgs(TrainingArgs):
    raw: bool = _setting(
        "Data", False, "Join prompt and answer as they are, with no chat template."
    )


@dataclass(frozen=True, kw_only=True)
class DpoArgs(SftArgs):
    beta: float = _setting("Optimiser", 0.1, "How hard the reference model holds it back.", gt=0)


@dataclass(frozen=True, kw_only=True)
class PretrainArgs(TrainingArgs):
    model: str | None = _setting(
        "Model",
        None,
        "A model to go on from, or a folder with only a config. By default, a new one.",
    )
    full: bool = _setting("Model", True, "Train every weight, or only a LoRA adapter.")
    batch_size: int = _setting("Optimiser", 16, "Windows of text in a step.", ge=1)

    architecture: Architecture = _setting(
        "A new model", "deepseek", "How the experts are arranged."
    )
    tokenizer: str | None = _setting(
        "A new model", None, "A hub id or a folder. By default, one is trained."
    )
    vocab_size: int = _setting("A new model", 8192, "Of a tokenizer that is trained.", ge=258)
    width: int = _setting("A new model", 256, "Of the residual stream.", ge=2)
    layers: int = _setting("A new model", 4, "Of attention and feed-forward networks.", ge=1)
    heads: int | None = _setting(
        "A new model", None, "By default, one for each 64 of the width.", ge=1
    )
    kv_heads: int | None = _setting("A new model", None, "By default, as many as heads.", ge=1)
    ffn_width: int | None = _setting(
        "A new model", None, "Of a standard FFN: twice the width.", ge=1
    )
    experts: float = _setting("A new model", 16.0, "A layer's total size, in standard FFNs.", gt=0)
    experts_per_token: int = _setting("A new model", 2, "Its active size, in standard FFNs.", ge=1)
    segments: int = _setting(
        "A new model", 4, "deepseek: experts cut from each standard FFN.", ge=1
    )
    shared_experts: int = _setting("A new model", 1, "deepseek: those that are always on.", ge=0)
    dense_layers: int = _setting("A new model", 0, "The first so many have no experts.", ge=0)
    dense_width: int | None = _setting(
        "A new model", None, "Theirs. By default, the active size.", ge=1
    )
    rope_theta: float = _setting("A new model", 1e4, "RoPE's base.", gt=0)
    init_std: float = _setting("A new model", 0.02, "Of the first weights.", gt=0)

    capacity_factor: float | None = _setting(
        "Balance",
        None,
        "Drop tokens past this multiple of an even load: switch 1.25, gshard 1.",
        gt=0,
    )
    random_second: bool | None = _setting(
        "Balance", None, "Take the second expert by chance, as gshard does."
    )


ARGS_BY_TASK: dict[str, type[TrainingArgs]] = {
    "train": PretrainArgs,
    "sft": SftArgs,
    "dpo": DpoArgs,
}
S = TypeVar("S", bound=TrainingArgs)


def resolve_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Keywords over their `recipe`, over its `preset`. One that is `None` was not given."""
    values = {name: value for name, value in given.items() if value is not None}
    if recipe := values.pop("recipe", None):
        values = _read_recipe(Path(recipe).expanduser()) | values
    if preset := values.pop("preset", None):
        if preset not in list_presets():
            raise MoekitError(f"Unknown preset {preset!r}. Use {', '.join(list_presets())}.")
        values = _read_recipe(PRESETS / f"{preset}.toml") | values
    return values


def list_presets() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.toml"))


def validate_args(kind: type[S], values: Mapping[str, Any]) -> S:
    from difflib import get_close_matches

    from pydantic import TypeAdapter, ValidationError

    fields = {each.name: each for each in dataclasses.fields(kind)}
    for name in values.keys() - fields.keys():
        near = get_close_matches(name, [*fields, *PATHS, "columns", "ignore_columns"], 1)
        remedy = f"Did you mean {near[0]}?" if near else "See --help for those of this command."
        raise MoekitError(f"Unknown setting {name!r}. {remedy}")
    plain = {name: os.fspath(v) if isinstance(v, os.PathLike) else v for name, v in values.items()}
    try:
        settings = TypeAdapter(kind).validate_python(plain)
    except ValidationError as error:
        fault = error.errors()[0]
        raise MoekitError(f"{fault['loc'][0]} is {fault['input']!r}. {fault['msg']}.") from None
    for name in values.keys() - {"tokenizer"} if settings.model else ():
        if fields[name].metadata["panel"] == "A new model":
            raise MoekitError(
                f"{name} shapes a new model, and -m has its own shape. Leave one out."
            )
    return settings


def _read_recipe(path: Path) -> dict[str, Any]:
    """Tables but `columns` only group keys. A path that exists beside the recipe is that file."""
    try:
        tables = tomllib.loads(path.read_text("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise MoekitError(f"{path} is not TOML in UTF-8 ({error}). Correct it.") from error

    def beside(value: Any, is_new: bool) -> Any:
        if isinstance(value, list):
            return [beside(each, is_new) for each in value]
        if not isinstance(value, str):
            return value
        value = os.path.expanduser(value)  # noqa: PTH111 (Path's would also tidy a hub id)
        is_there = (path.parent / re.split(r"[=:\[]", value)[0]).exists()
        return str(path.parent / value) if is_there or is_new else value

    values: dict[str, Any] = {}
    for key, item in tables.items():
        is_group = isinstance(item, dict) and key.lower() != "columns"
        for spelled, value in item.items() if is_group else [(key, item)]:
            if (name := spelled.lower().replace("-", "_")) in values:
                raise MoekitError(f"{path} sets {name} twice. Keep one.")
            if name in PATHS:
                values[name] = beside(value, name == "out")
            else:  # any other text is a choice, such as "DeepSeek"
                values[name] = value.lower() if isinstance(value, str) else value
    return values
