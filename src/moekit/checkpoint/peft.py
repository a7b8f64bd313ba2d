"""Adapters in PEFT's files.

A stack of experts has one `lora_A` of `[experts * rank, in]`, and one `lora_B` of
`[out, rank * experts]`. Adapters from before transformers 5 have a pair for each expert instead.
"""

import math
import re
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moekit.checkpoint.adapters import Adapter, Target, targets, trainable
from moekit.checkpoint.fields import Fields
from moekit.checkpoint.source import ADAPTER_CONFIG, Source
from moekit.checkpoint.tensors import Checkpoint
from moekit.config import ModelConfig
from moekit.errors import MoekitError
from moekit.files import (
    open_tensors,
    own_metadata,
    read_json,
    require_version,
    write_json,
    write_tensors,
)
from moekit.ops.interface import Factors

WEIGHTS, VERSION = "adapter_model.safetensors", 1
PREFIX = "base_model.model.model."
UNSUPPORTED = (
    "use_dora",
    "lora_bias",
    "modules_to_save",
    "layer_replication",
    "trainable_token_indices",
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "use_bdlora",
    "use_qalora",
)
LEAVE_THE_BASE = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
"""Initialisations. Others, such as PiSSA's, change the weights that the adapter goes with."""

SYNONYMS = {
    r"^base_model\.model\.model\.|\.base_layer": "",
    r"block_sparse_moe": "mlp",
    r"shared_experts": "shared_expert",
    r"mlp\.router(\.layer)?$": "mlp.gate",
    r"w1$": "gate_proj",
    r"w2$": "down_proj",
    r"w3$": "up_proj",
}


def read_adapter(source: Source, config: ModelConfig) -> Adapter | None:
    """The adapter that goes with a source, if any. Each of its tensors must have a place."""
    if source.adapter is None:
        return None
    reader = _Reader(source.adapter)
    found = {target: reader.take(target) for target in targets(config)}
    reader.finish(source.name)
    return Adapter({target: trainable(*f) for target, f in found.items() if f}, reader.scale)


def open_checkpoint(source: Source, config: ModelConfig) -> Checkpoint:
    """A base model that only its adapter names must still be the one that it was tuned on."""
    checkpoint = Checkpoint(source, config)
    if source.adapter and source.is_implied:
        with open_tensors(source.adapter.folder / WEIGHTS) as file:
            recorded = own_metadata(file).get("base_fingerprint")
        if recorded not in (None, checkpoint.fingerprint):
            raise MoekitError(
                f"{source.name} has changed since {source.adapter.name} was tuned on it. "
                f"Name the right base model: -m BASE --adapter {source.adapter.name}."
            )
    return checkpoint


def write_adapter(
    folder: Path, adapter: Adapter, config: ModelConfig, base: Source, fingerprint: str
) -> None:
    rank, tensors = max(a.shape[-2] for a, _ in adapter.factors.values()), {}
    modules, parameters = set(), set()
    for target, (a, b) in adapter.factors.items():
        name, missing = _their_name(config, target), rank - a.shape[-2]
        a, b = F.pad(a, (0, 0, 0, missing)), F.pad(b, (0, missing))
        if ".experts." in name:
            parameters.add(name.split(".", 2)[2])
            # PEFT wraps the module once for each of its parameters.
            name = name.replace(".gate_up_proj", ".base_layer").removesuffix(".down_proj")
        elif target.name.endswith("mlp.gate"):
            parameters.add(f"{name.split('.', 2)[2]}.weight")
        else:
            modules.add(name.split(".", 2)[2])
        tensors[f"{PREFIX}{name}.lora_A.weight"] = a.flatten(0, -2)
        tensors[f"{PREFIX}{name}.lora_B.weight"] = b.movedim(0, -1).flatten(1) if b.ndim == 3 else b
    write_tensors(folder / WEIGHTS, tensors, format=VERSION, base_fingerprint=fingerprint)
    name, revision = base.identity
    fields = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": name,
        "revision": revision,
        "r": rank,
        "lora_alpha": adapter.scale * rank,
        "target_modules": sorted(modules),
        "target_parameters": sorted(parameters) or None,
    }
    write_json(folder / ADAPTER_CONFIG, fields)


def _their_name(config: ModelConfig, target: Target) -> str:
    if config.family == "granitemoe":
        return re.sub(r"\.gate$", ".router", target.name.replace(".mlp.", ".block_sparse_moe."))
    return target.name


class _Reader:
    def __init__(self, source: Source) -> None:
        self._name, path = source.name, source.folder / WEIGHTS
        values = read_json(source.folder / ADAPTER_CONFIG)
        self._fields = Fields(values, f"{source.name}/{ADAPTER_CONFIG}")
        self._refuse_variants(values)
        self.scale = self._scale_of("", self._fields.need("r"))
        if not source.has(WEIGHTS):
            raise MoekitError(
                f"{source.name} has no {WEIGHTS}. "
                "Use a copy saved as safetensors: pickled weights are not read."
            )
        source.fetch([WEIGHTS])
        with open_tensors(path) as file:
            require_version(own_metadata(file).get("format", 1), VERSION, path)
            self._unused: dict[str, Tensor] = {k: file.get_tensor(k) for k in file.keys()}  # noqa: SIM118
        self._modules: dict[str, list[str]] = {}
        for module in (k.removesuffix(".lora_A.weight") for k in self._unused if ".lora_A." in k):
            plain = module
            for pattern, replacement in SYNONYMS.items():
                plain = re.sub(pattern, replacement, plain)
            self._modules.setdefault(plain, []).append(module)

    def take(self, target: Target) -> Factors | None:
        stack, _, role = target.name.rpartition(".")
        if not stack.endswith(".experts"):
            return self._pair(target.name, target.shape)
        return self._pair(stack, target.shape, f".{role}") or self._each_expert(stack, role, target)

    def finish(self, base: str) -> None:
        if self._unused or not self._modules:
            example = f"such as {min(self._unused)}" if self._unused else "and no others"
            raise MoekitError(
                f"{self._name} has {len(self._unused)} tensor(s) that do not fit {base}, "
                f"{example}. Check the base model. The embedding and the head cannot be adapted."
            )

    def _each_expert(self, stack: str, role: str, target: Target) -> Factors | None:
        """A gate's and an up projection's factors are joined into one pair of twice the rank."""
        roles = ["gate_proj", "up_proj"] if role == "gate_up_proj" else [role]
        if not any(f"{stack}.0.{each}" in self._modules for each in roles):
            return None
        experts, rows, width = target.shape
        rows, joined = rows // len(roles), []
        empty = Factors(torch.zeros(0, width), torch.zeros(rows, 0))
        for expert in range(experts):
            pairs = [self._pair(f"{stack}.{expert}.{r}", (rows, width)) or empty for r in roles]
            joined.append(
                (torch.cat([p.a for p in pairs]), torch.block_diag(*(p.b for p in pairs)))
            )
        rank = max(len(a) for a, _ in joined)
        return Factors(
            torch.stack([F.pad(a, (0, 0, 0, rank - len(a))) for a, _ in joined]),
            torch.stack([F.pad(b, (0, rank - len(a))) for a, b in joined]),
        )

    def _pair(self, plain: str, shape: tuple[int, ...], parameter: str = "") -> Factors | None:
        """The factors under this name that have this shape, with `b` relative to `scale`."""
        *count, rows, width = shape
        for module in self._modules.get(plain, ()):
            keys = [f"{module}.lora_{which}.weight" for which in "AB"]
            a, b = (self._unused.get(key, torch.empty(0)).float() for key in keys)
            rank, rest = divmod(len(a), math.prod(count))
            if rank and not rest and (a.shape[1:], b.shape) == ((width,), (rows, len(a))):
                del self._unused[keys[0]], self._unused[keys[1]]
                name = module.removeprefix("base_model.model.").replace(".base_layer", "")
                b = b * (self._scale_of(name + parameter, rank) / self.scale)
                b = b.view(rows, rank, -1).movedim(-1, 0)
                return Factors(a.view(*count, rank, width), b.reshape(*count, rows, rank))
        return None

    def _scale_of(self, module: str, rank: int) -> float:
        patterns = self._fields.get("alpha_pattern", dict, {}) if module else {}
        own = (
            v for key, v in patterns.items() if re.fullmatch(rf"(.*\.)?({key})(\.weight)?", module)
        )
        alpha = next(own, self._fields.need("lora_alpha", float))
        return float(alpha / rank ** (0.5 if self._fields.get("use_rslora", bool) else 1))

    def _refuse_variants(self, values: dict[str, Any]) -> None:
        refused = [name for name in UNSUPPORTED if values.get(name)]
        refused += ["peft_type"] * (self._fields.need("peft_type", str) != "LORA")
        refused += [name for name in ("r", "lora_alpha") if not self._fields.need(name, float) > 0]
        if str(values.get("init_lora_weights")).lower() not in LEAVE_THE_BASE:
            refused.append("init_lora_weights")
        for name in refused:
            self._fields.refuse(name)
