"""The training arguments. Each field is a Python keyword, a command-line flag and a recipe key.

The fields' names are also stored in `run.json`, so they cannot change.
"""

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

PRESETS_DIR = Path(__file__).parent / "presets"
PATH_OPTIONS = ("data", "eval_data", "out", "model", "adapter", "tokenizer")
CHANGEABLE_ON_RESUME = (
    "device",
    "threads",
    "recompute",
    "eval_every",
    "save_every",
    "expert_parallel",
    "timeout",
)

# These are the panels of `--help`.
MODEL = "Model"
DATA = "Data"
OPTIMIZER = "Optimiser"
BALANCE = "Load balancing"
RUNTIME = "Runtime"
NEW_MODEL = "New model"

FULL_HELP = "Train every weight, or only a LoRA adapter."

Architecture = Literal["dense", "hash", "switch", "gshard", "mixtral", "deepseek"]


def _setting(panel: str, default: Any, help_text: str, **constraints: float) -> Any:
    """Declare a field. The CLI reads its panel and help, and pydantic reads its constraints."""
    return field(default=default, metadata={"panel": panel, "help": help_text, **constraints})


@dataclass(frozen=True, kw_only=True)
class TrainingArgs:
    """The arguments that `train`, `sft` and `dpo` share. `None` selects a computed default."""

    __pydantic_config__ = {"allow_inf_nan": False}  # noqa: RUF012

    model: str | None = _setting(
        MODEL, DEFAULT_MODEL, "The model to start from: a hub id, a folder or an adapter."
    )
    adapter: str | None = _setting(
        MODEL, None, "Continue from this LoRA adapter, with the model of -m as its base."
    )
    weights: Literal["auto", "f32", "bf16", "q8", "q4"] = _setting(
        MODEL,
        "auto",
        "Compute precision, and the format of frozen expert weights. "
        "Trainable weights are always f32.",
    )
    device: str = _setting(MODEL, "auto", "The device to train on: auto, cpu, cuda or cuda:N.")
    threads: int | None = _setting(
        MODEL, None, "The number of CPU threads. The default is the usable cores.", ge=1, le=1024
    )
    full: bool = _setting(MODEL, False, FULL_HELP)
    rank: int = _setting(MODEL, 8, "The LoRA rank of a new adapter.", ge=1, le=1024)
    alpha: float | None = _setting(
        MODEL, None, "The LoRA alpha of a new adapter. The default is twice the rank.", gt=0
    )

    context: int | None = _setting(
        DATA,
        None,
        "The maximum sequence length in tokens. The default is 2,048, or 256 for a new model.",
        ge=2,
    )
    held_out: float = _setting(
        DATA,
        0.05,
        "The fraction of the data to hold out for evaluation, up to 200 examples.",
        ge=0,
        le=0.5,
    )

    steps: int | None = _setting(
        OPTIMIZER, None, "Train for this many optimiser steps instead of --epochs.", ge=1
    )
    epochs: float = _setting(OPTIMIZER, 1.0, "The number of passes over the data.", gt=0)
    batch_size: int = _setting(
        OPTIMIZER, 8, "The number of examples or preference pairs in each optimiser step.", ge=1
    )
    lr: float | None = _setting(
        OPTIMIZER,
        None,
        "The peak learning rate. The default depends on the command and on --full.",
        gt=0,
    )
    schedule: Literal["linear", "cosine", "constant", "steps"] | None = _setting(
        OPTIMIZER,
        None,
        "The learning rate schedule. The default is linear for sft and dpo, and for train it is "
        "steps, which is DeepSeekMoE's step decay.",
    )
    warmup: int | None = _setting(
        OPTIMIZER,
        None,
        "The number of warm-up steps. The default is 5% of all steps, up to 2,000.",
        ge=0,
    )
    weight_decay: float | None = _setting(
        OPTIMIZER, None, "AdamW's weight decay. The default is 0, or 0.1 from scratch.", ge=0
    )
    clip: float = _setting(OPTIMIZER, 1.0, "Clip the gradient's norm to this value.", gt=0)
    seed: int = _setting(
        OPTIMIZER, 0, "The random seed for the initial weights and the data order.", ge=0, lt=2**32
    )

    balance: float | None = _setting(
        BALANCE,
        None,
        "The coefficient of the expert-level load-balancing loss (the auxiliary loss). "
        "The default is the checkpoint's, or 0.01 for a new model.",
        ge=0,
    )
    balance_by: Literal["sequence", "batch"] | None = _setting(
        BALANCE, None, "Compute the load-balancing loss over each sequence or each micro-batch."
    )
    device_balance: float = _setting(
        BALANCE, 0.0, "The coefficient of the device-level load-balancing loss.", ge=0
    )
    device_groups: int = _setting(
        BALANCE,
        4,
        "The number of devices that the device-level loss assumes. "
        "With --expert-parallel, it uses the real ones.",
        ge=1,
    )
    z_loss: float = _setting(
        BALANCE, 0.0, "The coefficient of the router z-loss. A usual value is 0.001.", ge=0
    )
    bias_rate: float | None = _setting(
        BALANCE,
        None,
        "Use auxiliary-loss-free load balancing, which moves each expert's router bias by this "
        "much in each step. A usual value is 0.001.",
        ge=0,
    )

    micro_batch_tokens: int | None = _setting(
        RUNTIME,
        None,
        "The most tokens in a micro-batch. A larger batch uses gradient accumulation. "
        "The default is 2,048 on a CPU and 8,192 on a GPU.",
        ge=1,
    )
    recompute: bool | None = _setting(
        RUNTIME,
        None,
        "Use activation checkpointing, which saves memory by computing activations twice. "
        "By default it is used if the run would not fit otherwise.",
    )
    eval_every: int | None = _setting(
        RUNTIME, None, "The number of steps between evaluations on the held-out data.", ge=1
    )
    save_every: int | None = _setting(
        RUNTIME,
        None,
        "The number of steps between checkpoints. By default one is saved about once a minute.",
        ge=1,
    )
    expert_parallel: int = _setting(
        RUNTIME,
        1,
        "Use expert parallelism under torchrun: shard each layer's experts over this many ranks.",
        ge=1,
    )
    timeout: float = _setting(
        RUNTIME, 600.0, "The number of seconds that a rank waits for the others.", gt=0
    )

    def get_run_identity(self) -> dict[str, Any]:
        """Return the arguments that must be the same when a run resumes.

        Paths are left out, because a run is identified by the contents of its data and model.
        """
        excluded = (*CHANGEABLE_ON_RESUME, *PATH_OPTIONS)
        values = dataclasses.asdict(self)
        return {name: value for name, value in values.items() if name not in excluded}


@dataclass(frozen=True, kw_only=True)
class SftArgs(TrainingArgs):
    """The arguments of supervised fine-tuning."""

    raw: bool = _setting(
        DATA, False, "Join the prompt and the answer as they are, without the chat template."
    )


@dataclass(frozen=True, kw_only=True)
class DpoArgs(SftArgs):
    """The arguments of direct preference optimisation."""

    beta: float = _setting(
        OPTIMIZER,
        0.1,
        "DPO's beta. A higher value keeps the model closer to the reference model.",
        gt=0,
    )


@dataclass(frozen=True, kw_only=True)
class PretrainArgs(TrainingArgs):
    """The arguments of pre-training, which include the shape of a new model."""

    model: str | None = _setting(
        MODEL,
        None,
        "A model to continue pre-training, or a folder with only a config to train from scratch. "
        "The default is a new model.",
    )
    full: bool = _setting(MODEL, True, FULL_HELP)
    batch_size: int = _setting(
        OPTIMIZER, 16, "The number of windows of --context tokens in each optimiser step.", ge=1
    )

    architecture: Architecture = _setting(NEW_MODEL, "deepseek", "How the experts are arranged.")
    tokenizer: str | None = _setting(
        NEW_MODEL, None, "A tokenizer's hub id or folder. By default one is trained on the data."
    )
    vocab_size: int = _setting(
        NEW_MODEL, 8192, "The vocabulary size of a newly trained tokenizer.", ge=258
    )
    width: int = _setting(NEW_MODEL, 256, "The hidden size.", ge=2)
    layers: int = _setting(NEW_MODEL, 4, "The number of transformer layers.", ge=1)
    heads: int | None = _setting(
        NEW_MODEL, None, "The number of attention heads. The default is --width / 64.", ge=1
    )
    kv_heads: int | None = _setting(
        NEW_MODEL, None, "The number of key and value heads. The default is --heads.", ge=1
    )
    ffn_width: int | None = _setting(
        NEW_MODEL,
        None,
        "The intermediate size of a standard feed-forward network (FFN). "
        "The default is twice --width.",
        ge=1,
    )
    experts: float = _setting(
        NEW_MODEL, 16.0, "The total size of a layer's experts, in standard FFNs.", gt=0
    )
    experts_per_token: int = _setting(
        NEW_MODEL, 2, "The size of the experts that each token uses, in standard FFNs.", ge=1
    )
    segments: int = _setting(
        NEW_MODEL,
        4,
        "For deepseek, split each standard FFN into this many fine-grained experts.",
        ge=1,
    )
    shared_experts: int = _setting(
        NEW_MODEL, 1, "For deepseek, the number of shared experts, which every token uses.", ge=0
    )
    dense_layers: int = _setting(
        NEW_MODEL, 0, "The number of initial layers that have a dense FFN instead of experts.", ge=0
    )
    dense_width: int | None = _setting(
        NEW_MODEL,
        None,
        "The intermediate size of a dense layer's FFN. "
        "The default is --ffn-width times --experts-per-token.",
        ge=1,
    )
    rope_theta: float = _setting(NEW_MODEL, 1e4, "The base of RoPE's frequencies.", gt=0)
    init_std: float = _setting(
        NEW_MODEL, 0.02, "The standard deviation of the initial weights.", gt=0
    )

    capacity_factor: float | None = _setting(
        BALANCE,
        None,
        "Use token dropping: an expert drops tokens beyond this multiple of an even load. "
        "The default is 1.25 for switch and 1 for gshard.",
        gt=0,
    )
    random_second: bool | None = _setting(
        BALANCE,
        None,
        "Keep each token's second expert at random, with a probability of twice its gate. "
        "This is the default for gshard.",
    )


ARGS_BY_TASK: dict[str, type[TrainingArgs]] = {
    "train": PretrainArgs,
    "sft": SftArgs,
    "dpo": DpoArgs,
}
ArgsT = TypeVar("ArgsT", bound=TrainingArgs)


def resolve_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Merge keywords over their `recipe`, and both over their `preset`. `None` means not given."""
    options = {name: value for name, value in given.items() if value is not None}
    if recipe := options.pop("recipe", None):
        options = _read_recipe(Path(recipe).expanduser()) | options
    if preset := options.pop("preset", None):
        if preset not in list_presets():
            raise MoekitError(f"Unknown preset {preset!r}. Use {', '.join(list_presets())}.")
        options = _read_recipe(PRESETS_DIR / f"{preset}.toml") | options
    return options


def list_presets() -> list[str]:
    return sorted(path.stem for path in PRESETS_DIR.glob("*.toml"))


def validate_args(args_class: type[ArgsT], options: Mapping[str, Any]) -> ArgsT:
    """Build the arguments from options. Pydantic checks the types and the ranges."""
    from difflib import get_close_matches

    from pydantic import TypeAdapter, ValidationError

    panels = {each.name: each.metadata["panel"] for each in dataclasses.fields(args_class)}
    for name in options.keys() - panels.keys():
        similar = get_close_matches(name, [*panels, *PATH_OPTIONS, "columns", "ignore_columns"], 1)
        if similar:
            raise MoekitError(f"Unknown setting {name!r}. Did you mean {similar[0]}?")
        raise MoekitError(f"Unknown setting {name!r}. See --help for those of this command.")

    values = {
        name: os.fspath(value) if isinstance(value, os.PathLike) else value
        for name, value in options.items()
    }
    try:
        args = TypeAdapter(args_class).validate_python(values)
    except ValidationError as error:
        fault = error.errors()[0]
        raise MoekitError(f"{fault['loc'][0]} is {fault['input']!r}. {fault['msg']}.") from None

    if args.model:
        # A folder with only a config may still need a tokenizer.
        for name in options.keys() - {"tokenizer"}:
            if panels[name] == NEW_MODEL:
                raise MoekitError(
                    f"{name} shapes a new model, and -m has its own shape. Leave one out."
                )
    return args


def _read_recipe(path: Path) -> dict[str, Any]:
    """Read a TOML recipe as flat options. Every table except `columns` only groups its keys."""
    try:
        tables = tomllib.loads(path.read_text("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise MoekitError(f"{path} is not TOML in UTF-8 ({error}). Correct it.") from error

    options: dict[str, Any] = {}
    for table_name, item in tables.items():
        is_group = isinstance(item, dict) and table_name.lower() != "columns"
        entries = item if is_group else {table_name: item}
        for key, value in entries.items():
            name = key.lower().replace("-", "_")
            if name in options:
                raise MoekitError(f"{path} sets {name} twice. Keep one.")
            if name in PATH_OPTIONS:
                value = _resolve_recipe_path(value, path.parent, is_output=name == "out")
            elif isinstance(value, str):
                value = value.lower()  # Any other text is one of a few choices, such as "DeepSeek".
            options[name] = value
    return options


def _resolve_recipe_path(value: Any, recipe_dir: Path, is_output: bool) -> Any:
    """Resolve a path against the recipe's folder, if it exists there or is the output."""
    if isinstance(value, list):
        return [_resolve_recipe_path(each, recipe_dir, is_output) for each in value]
    if not isinstance(value, str):
        return value
    value = os.path.expanduser(value)  # noqa: PTH111 (`Path` would also normalise a hub id.)
    bare_path = re.split(r"[=:\[]", value)[0]  # A weight, a split or a slice may follow the path.
    is_beside_recipe = (recipe_dir / bare_path).exists()
    return str(recipe_dir / value) if is_beside_recipe or is_output else value
