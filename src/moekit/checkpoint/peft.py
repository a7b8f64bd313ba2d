"""The layers' LoRA factors in PEFT's files, and the checkpoint that they go on.

A stack of experts has one `lora_A` of `[experts * rank, in]`, and one `lora_B` of
`[out, rank * experts]`. Until 0.19.1, PEFT swapped a stack's `in` and `out`. Adapters from before
transformers 5 have a pair for each expert instead.
"""

import math
import re
from collections.abc import Mapping
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from moekit.checkpoint.adapters import Adapter, Target, targets, trainable
from moekit.checkpoint.families import base_config, saved_weights
from moekit.checkpoint.names import NAMES, split_layer
from moekit.checkpoint.peft_files import LAYOUT_RELEASE, PREFIX, VERSION, PeftFiles, peft_files
from moekit.checkpoint.saved_weights import AdaptedCheckpoint, is_layer_factor
from moekit.checkpoint.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Source
from moekit.checkpoint.tensors import Checkpoint
from moekit.config import ModelConfig
from moekit.errors import MoekitError
from moekit.files import write_json, write_tensors
from moekit.ops.interface import Factors
from moekit.weights import Shape

SYNONYMS = {
    r"^model\.|\.base_layer": "",
    r"block_sparse_moe": "mlp",
    r"shared_experts": "shared_expert",
    r"mlp\.router(\.layer)?$": "mlp.gate",
    r"(input|output)_linear$": "experts",
    r"w1$": "gate_proj",
    r"w2$": "down_proj",
    r"w3$": "up_proj",
}


def read_adapter(source: Source, config: ModelConfig) -> Adapter | None:
    """The factors of a source's adapter, if it has one. Each of them must have a place."""
    if source.adapter is None:
        return None
    files = peft_files(source.adapter)
    if not files.tensors:
        raise MoekitError(f"{files.name} holds no tensors. Save it again.")
    reader = _Reader(files, config)
    found = {target: reader.take(target) for target in targets(config)}
    if reader.unused:
        raise files.misfit([*reader.unused], source.name)
    return Adapter({target: trainable(*f) for target, f in found.items() if f}, reader.scale)


def open_checkpoint(source: Source, config: ModelConfig) -> Checkpoint:
    """The weights that the factors go on, which include those that the adapter has saved.

    A base model that only its adapter names must still be the one that it was tuned on.
    """
    saved = saved_weights(source)
    base = Checkpoint(source, base_config(source) if saved else config)
    if source.adapter and source.is_implied and not _is_base(base, peft_files(source.adapter)):
        raise MoekitError(
            f"{source.name} has changed since {source.adapter.name} was tuned on it. "
            f"Name the right base model: -m BASE --adapter {source.adapter.name}."
        )
    return AdaptedCheckpoint(base, saved) if saved else base


def _is_base(checkpoint: Checkpoint, adapter: PeftFiles) -> bool:
    """Older adapters record only a fingerprint, and those that PEFT wrote record nothing."""
    if checksum := adapter.metadata.get("base_checksum"):
        return bool(checksum == checkpoint.checksum)
    fingerprint = adapter.metadata.get("base_fingerprint")
    return fingerprint is None or bool(fingerprint == checkpoint.fingerprint)


def write_adapter(
    folder: Path,
    adapter: Adapter,
    config: ModelConfig,
    base: Source,
    checksum: str,
    saved: Mapping[str, Tensor] | None = None,
) -> None:
    """`checksum` is the base model's. `saved` has whole parameters, none of them a LoRA matrix."""
    rank, tensors = max(a.shape[-2] for a, _ in adapter.factors.values()), {}
    modules, parameters = set(), set()
    for target, (a, b) in adapter.factors.items():
        name, missing = _their_name(config, target.name), rank - a.shape[-2]
        a, b = F.pad(a, (0, 0, 0, missing)), F.pad(b, (0, missing))
        if ".experts." in name:
            parameters.add(name.split(".", 2)[2])
            # PEFT wraps the module once for each of its parameters.
            name = name.replace(".gate_up_proj", ".base_layer").removesuffix(".down_proj")
        elif target.name.endswith("mlp.gate"):
            parameters.add(f"{name.split('.', 2)[2]}.weight")
        else:
            modules.add(name.split(".", 2)[2])
        tensors[f"model.{name}.lora_A.weight"] = a.flatten(0, -2)
        tensors[f"model.{name}.lora_B.weight"] = b.movedim(0, -1).flatten(1) if b.ndim == 3 else b
    whole = _as_saved(config, saved or {})
    write_tensors(
        folder / ADAPTER_WEIGHTS[0],
        {PREFIX + name: tensor for name, tensor in (tensors | whole).items()},
        format=VERSION,
        base_checksum=checksum,
    )
    name, revision = base.identity
    copies = [key.removesuffix(".weight") for key in whole if key.endswith(".weight")]
    fields = {
        "peft_type": "LORA",
        "peft_version": LAYOUT_RELEASE,
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": name,
        "revision": revision,
        "r": rank,
        "lora_alpha": adapter.scale * rank,
        "target_modules": sorted(modules),
        "target_parameters": sorted(parameters) or None,
        "modules_to_save": copies or None,
        "bias": "lora_only" if len(copies) < len(whole) else "none",
    }
    write_json(folder / ADAPTER_CONFIG, fields)


def _as_saved(config: ModelConfig, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Whole parameters under PEFT's names. A bias lies inside its LoRA layer."""
    tensors = {}
    for parameter, tensor in parameters.items():
        layer, key = split_layer(parameter)
        name = NAMES[key][0] if key == "head" else f"model.{layer}{NAMES[key][0]}"
        name = _their_name(config, name).replace(".bias", ".base_layer.bias")
        if "qkv" in key:
            for which, rows in config.qkv_rows.items():
                tensors[name.format(qkv=which)] = tensor[rows.start : rows.stop].clone()
        else:
            tensors[name] = tensor
    return tensors


def _their_name(config: ModelConfig, name: str) -> str:
    if config.family == "granitemoe":
        return re.sub(r"\.gate\b", ".router", name.replace(".mlp.", ".block_sparse_moe."))
    return name


class _Reader:
    def __init__(self, files: PeftFiles, config: ModelConfig) -> None:
        self._files, self.scale = files, files.scale
        self.unused = {name: t for name, t in files.tensors.items() if is_layer_factor(name)}
        self._modules: dict[str, list[str]] = {}
        for module in (k.removesuffix(".lora_A.weight") for k in self.unused if ".lora_A." in k):
            plain = module
            for pattern, replacement in SYNONYMS.items():
                plain = re.sub(pattern, replacement, plain)
            self._modules.setdefault(plain, []).append(module)
        if any(plain.endswith(".experts") for plain in self._modules):
            files.require_peft_order()
        self._is_swapped = self._swapped_by_shapes(config)

    def take(self, target: Target) -> Factors | None:
        stack, _, role = target.name.rpartition(".")
        if not stack.endswith(".experts"):
            return self._pair(target.name, target.shape)
        return self._stacked(stack, role, target) or self._each_expert(stack, role, target)

    def _swapped_by_shapes(self, config: ModelConfig) -> bool | None:
        """Whether `in` and `out` are swapped, if a stack that is not square has factors."""
        shapes = {name: tensor.shape for name, tensor in self.unused.items()}
        for target in targets(config):
            stack, (rows, width) = target.name.rpartition(".")[0], target.shape[-2:]
            if not stack.endswith(".experts") or rows == width:
                continue
            for module in self._modules.get(stack, ()):
                a, b = (shapes.get(f"{module}.lora_{which}.weight", ()) for which in "AB")
                if (sides := b[:1] + a[1:]) in ((rows, width), (width, rows)):
                    return sides == (width, rows)
        return None

    def _stacked(self, stack: str, role: str, target: Target) -> Factors | None:
        """A square stack's factors fit either way. With no other stack, only the config tells."""
        experts, rows, width = target.shape
        shape = (experts, width, rows) if self._is_swapped else target.shape
        if (found := self._pair(stack, shape, role)) is None:
            return None
        if self._is_swapped or (self._is_swapped is None and self._files.predates_layout_release()):
            return Factors(found.b.mT, found.a.mT)
        return found

    def _each_expert(self, stack: str, role: str, target: Target) -> Factors | None:
        """A gate's and an up projection's factors are joined into one pair of twice the rank."""
        roles = ["gate_proj", "up_proj"] if role == "gate_up_proj" else [role]
        experts, rows, width = target.shape
        if not any(f"{stack}.{e}.{r}" in self._modules for e in range(experts) for r in roles):
            return None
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

    def _pair(self, plain: str, shape: Shape, parameter: str = "weight") -> Factors | None:
        """The factors under this name that have this shape, with `b` relative to `scale`."""
        *count, rows, width = shape
        for module in self._modules.get(plain, ()):
            keys = [f"{module}.lora_{which}.weight" for which in "AB"]
            a, b = (self.unused[key].shape if key in self.unused else () for key in keys)
            if a[1:] != (width,) or b != (rows, a[0]) or not (key := self._key(module, parameter)):
                continue
            rank, rest = divmod(a[0], math.prod(count))
            if rank and not rest:
                first, second = (torch.from_numpy(self.unused.pop(k).values()) for k in keys)
                second = second * (self._files.scale_of(key, rank) / self.scale)
                second = second.view(rows, rank, -1).movedim(-1, 0)
                return Factors(first.view(*count, rank, width), second.reshape(*count, rows, rank))
        return None

    def _key(self, module: str, parameter: str) -> str | None:
        """The name by which the config targets the factors: their parameter's or their module's."""
        module = module.replace(".base_layer", "")
        for name in (f"{module}.{parameter}", f"{module}.weight"):
            if self._files.targets_parameter(name):
                return name
        # PEFT turns a stack that is listed among the modules into a parameter as it loads it.
        name = module if parameter == "weight" else f"{module}.{parameter}"
        return name if self._files.targets_module(name) else None
