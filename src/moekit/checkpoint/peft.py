"""The layers' LoRA factors in PEFT's files, and the checkpoint that they go on.

A stack of experts has one `lora_A` of `[experts * rank, in]`, and one `lora_B` of
`[out, rank * experts]`. Until 0.19.1, PEFT swapped a stack's `in` and `out`. Adapters from before
transformers 5 have a pair for each expert instead.
"""

import math
from collections.abc import Mapping
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from moekit.checkpoint.families import get_family, standardize_name
from moekit.checkpoint.families.base import rename
from moekit.checkpoint.lora import LoraAdapter, LoraTarget, iter_lora_targets, make_trainable_lora
from moekit.checkpoint.model_config import read_base_config, read_saved_weights
from moekit.checkpoint.peft_files import (
    ADAPTER_FORMAT_VERSION,
    PEFT_KEY_PREFIX,
    PEFT_LAYOUT_VERSION,
    PeftFiles,
    read_peft_files,
)
from moekit.checkpoint.peft_saved_weights import AdaptedCheckpoint, is_layer_lora_weight
from moekit.checkpoint.reader import Checkpoint
from moekit.checkpoint.source import ADAPTER_CONFIG_NAME, ADAPTER_WEIGHTS_NAMES, CheckpointSource
from moekit.checkpoint.tensor_layouts import get_transformers_name
from moekit.config import ModelConfig
from moekit.errors import MoekitError
from moekit.model.specs import Role
from moekit.model.transformer import parameter_specs
from moekit.ops.interface import LoraWeights
from moekit.quant import Shape
from moekit.utils.files import write_json, write_safetensors


def read_adapter(source: CheckpointSource, config: ModelConfig) -> LoraAdapter | None:
    """The factors of a source's adapter, if it has one. Each of them must have a place."""
    if source.adapter is None:
        return None
    files = read_peft_files(source.adapter)
    if not files.tensors:
        raise MoekitError(f"{files.name} holds no tensors. Save it again.")
    reader = _PeftLoraReader(files, config)
    found = {target: reader.take(target) for target in iter_lora_targets(config)}
    if reader.unused:
        raise files.mismatch_error([*reader.unused], source.name)
    return LoraAdapter(
        {target: make_trainable_lora(*f) for target, f in found.items() if f}, reader.scale
    )


def open_checkpoint(source: CheckpointSource, config: ModelConfig) -> Checkpoint:
    """The weights that the factors go on, which include those that the adapter has saved.

    A base model that only its adapter names must still be the one that it was tuned on.
    """
    saved = read_saved_weights(source)
    base = Checkpoint(source, read_base_config(source) if saved else config)
    if (
        source.adapter
        and source.is_implied_by_adapter
        and not _is_base(base, read_peft_files(source.adapter))
    ):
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
    adapter: LoraAdapter,
    config: ModelConfig,
    base: CheckpointSource,
    checksum: str,
    saved: Mapping[str, Tensor] | None = None,
) -> None:
    """`checksum` is the base model's. `saved` has whole parameters, none of them a LoRA matrix."""
    rank, tensors = max(a.shape[-2] for a, _ in adapter.lora_weights.values()), {}
    modules, parameters = set(), set()
    for target, (a, b) in adapter.lora_weights.items():
        name, missing = _their_name(config, target.name), rank - a.shape[-2]
        a, b = F.pad(a, (0, 0, 0, missing)), F.pad(b, (0, missing))
        if target.spec.is_routed_expert:
            parameters.add(name.split(".", 2)[2])
            # PEFT wraps the module once for each of its parameters.
            name = name.replace(".gate_up_proj", ".base_layer").removesuffix(".down_proj")
        elif target.spec.role is Role.ROUTER:
            parameters.add(f"{name.split('.', 2)[2]}.weight")
        else:
            modules.add(name.split(".", 2)[2])
        tensors[f"model.{name}.lora_A.weight"] = a.flatten(0, -2)
        tensors[f"model.{name}.lora_B.weight"] = b.movedim(0, -1).flatten(1) if b.ndim == 3 else b
    whole = _as_saved(config, saved or {})
    write_safetensors(
        folder / ADAPTER_WEIGHTS_NAMES[0],
        {PEFT_KEY_PREFIX + name: tensor for name, tensor in (tensors | whole).items()},
        format=ADAPTER_FORMAT_VERSION,
        base_checksum=checksum,
    )
    name, revision = base.name_and_revision
    copies = [key.removesuffix(".weight") for key in whole if key.endswith(".weight")]
    fields = {
        "peft_type": "LORA",
        "peft_version": PEFT_LAYOUT_VERSION,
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
    write_json(folder / ADAPTER_CONFIG_NAME, fields)


def _as_saved(config: ModelConfig, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Whole parameters under PEFT's names. A bias lies inside its LoRA layer."""
    tensors = {}
    for parameter, tensor in parameters.items():
        spec = parameter_specs(config)[parameter]
        pattern = get_transformers_name(config.family, spec, stacked=True)
        pattern = _their_name(config, pattern).replace(".bias", ".base_layer.bias")
        for part in spec.parts:
            tensors[pattern.format(part=part.name)] = tensor[
                part.rows.start : part.rows.stop
            ].clone()
    return tensors


def _their_name(config: ModelConfig, name: str) -> str:
    """Translate a standard name into that of transformers' module for this family."""
    return rename(f"{name}.", get_family(config.family).peft_renames).removesuffix(".")


class _PeftLoraReader:
    def __init__(self, files: PeftFiles, config: ModelConfig) -> None:
        self._files, self.scale = files, files.scale
        self.unused = {name: t for name, t in files.tensors.items() if is_layer_lora_weight(name)}
        self._modules: dict[str, list[str]] = {}
        for module in (k.removesuffix(".lora_A.weight") for k in self.unused if ".lora_A." in k):
            plain = module.removeprefix("model.").replace(".base_layer", "")
            plain = standardize_name(config.family, f"{plain}.").removesuffix(".")
            self._modules.setdefault(plain, []).append(module)
        if any(plain.endswith(".experts") for plain in self._modules):
            files.check_rank_major_layout()
        self._is_swapped = self._swapped_by_shapes(config)

    def take(self, target: LoraTarget) -> LoraWeights | None:
        stack, _, role = target.name.rpartition(".")
        if not target.spec.is_routed_expert:
            return self._pair(target.name, target.shape)
        return self._stacked(stack, role, target) or self._each_expert(stack, role, target)

    def _swapped_by_shapes(self, config: ModelConfig) -> bool | None:
        """Whether `in` and `out` are swapped, if a stack that is not square has factors."""
        shapes = {name: tensor.shape for name, tensor in self.unused.items()}
        for target in iter_lora_targets(config):
            stack, (rows, width) = target.name.rpartition(".")[0], target.shape[-2:]
            if not target.spec.is_routed_expert or rows == width:
                continue
            for module in self._modules.get(stack, ()):
                a, b = (shapes.get(f"{module}.lora_{which}.weight", ()) for which in "AB")
                if (sides := b[:1] + a[1:]) in ((rows, width), (width, rows)):
                    return sides == (width, rows)
        return None

    def _stacked(self, stack: str, role: str, target: LoraTarget) -> LoraWeights | None:
        """A square stack's factors fit either way. With no other stack, only the config tells."""
        experts, rows, width = target.shape
        shape = (experts, width, rows) if self._is_swapped else target.shape
        if (found := self._pair(stack, shape, role)) is None:
            return None
        if self._is_swapped or (
            self._is_swapped is None and self._files.has_legacy_expert_layout()
        ):
            return LoraWeights(found.b.mT, found.a.mT)
        return found

    def _each_expert(self, stack: str, role: str, target: LoraTarget) -> LoraWeights | None:
        """A gate's and an up projection's factors are joined into one pair of twice the rank."""
        roles = ["gate_proj", "up_proj"] if role == "gate_up_proj" else [role]
        experts, rows, width = target.shape
        if not any(f"{stack}.{e}.{r}" in self._modules for e in range(experts) for r in roles):
            return None
        rows, joined = rows // len(roles), []
        empty = LoraWeights(torch.zeros(0, width), torch.zeros(rows, 0))
        for expert in range(experts):
            pairs = [self._pair(f"{stack}.{expert}.{r}", (rows, width)) or empty for r in roles]
            joined.append(
                (torch.cat([p.a for p in pairs]), torch.block_diag(*(p.b for p in pairs)))
            )
        rank = max(len(a) for a, _ in joined)
        return LoraWeights(
            torch.stack([F.pad(a, (0, 0, 0, rank - len(a))) for a, _ in joined]),
            torch.stack([F.pad(b, (0, rank - len(a))) for a, b in joined]),
        )

    def _pair(self, plain: str, shape: Shape, parameter: str = "weight") -> LoraWeights | None:
        """The factors under this name that have this shape, with `b` relative to `scale`."""
        *count, rows, width = shape
        for module in self._modules.get(plain, ()):
            keys = [f"{module}.lora_{which}.weight" for which in "AB"]
            a, b = (self.unused[key].shape if key in self.unused else () for key in keys)
            if a[1:] != (width,) or b != (rows, a[0]) or not (key := self._key(module, parameter)):
                continue
            rank, rest = divmod(a[0], math.prod(count))
            if rank and not rest:
                first, second = (torch.from_numpy(self.unused.pop(k).read_float32()) for k in keys)
                second = second * (self._files.get_module_scale(key, rank) / self.scale)
                second = second.view(rows, rank, -1).movedim(-1, 0)
                return LoraWeights(
                    first.view(*count, rank, width), second.reshape(*count, rows, rank)
                )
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
