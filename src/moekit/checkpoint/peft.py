"""Reads and writes LoRA adapters in PEFT's format, and opens the checkpoint that they apply to.

A stack of experts has one `lora_A` of `[experts * rank, in]`, and one `lora_B` of
`[out, rank * experts]`. Before 0.19.1, PEFT swapped a stack's `in` and `out`. Adapters from before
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
    """Return the layers' LoRA weights from a source's adapter. Each of them must fit the model."""
    if source.adapter is None:
        return None
    files = read_peft_files(source.adapter)
    if not files.tensors:
        raise MoekitError(f"{files.name} holds no tensors. Save it again.")
    reader = _PeftLoraReader(files, config)
    lora_weights = {}
    for target in iter_lora_targets(config):
        if lora := reader.take(target):
            lora_weights[target] = make_trainable_lora(lora.a, lora.b)
    if reader.unused:
        raise files.mismatch_error([*reader.unused], source.name)
    return LoraAdapter(lora_weights, reader.scale)


def open_checkpoint(source: CheckpointSource, config: ModelConfig) -> Checkpoint:
    """Open the weights that LoRA applies to, including any that the adapter has saved whole.

    A base model that only its adapter names must still be the one that it was tuned on.
    """
    saved = read_saved_weights(source)
    base = Checkpoint(source, read_base_config(source) if saved else config)
    if (
        source.adapter
        and source.is_implied_by_adapter
        and not _was_tuned_on(read_peft_files(source.adapter), base)
    ):
        raise MoekitError(
            f"{source.name} has changed since {source.adapter.name} was tuned on it. "
            f"Name the right base model: -m BASE --adapter {source.adapter.name}."
        )
    return AdaptedCheckpoint(base, saved) if saved else base


def _was_tuned_on(adapter: PeftFiles, checkpoint: Checkpoint) -> bool:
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
    """Write an adapter that PEFT can load. LoRA weights are padded with zeros to a common rank.

    `checksum` is the base model's. `saved` holds whole parameters, none of them a LoRA target.
    """
    rank = max(lora.a.shape[-2] for lora in adapter.lora_weights.values())
    tensors = {}
    target_modules, target_parameters = set(), set()
    for target, (a, b) in adapter.lora_weights.items():
        name = _to_peft_name(config, target.name)
        name_in_layer = name.removeprefix(target.spec.layer_prefix)
        if target.spec.is_routed_expert:
            target_parameters.add(name_in_layer)
            # PEFT wraps the module once for each of its parameters.
            name = name.replace(".gate_up_proj", ".base_layer").removesuffix(".down_proj")
        elif target.spec.role is Role.ROUTER:
            target_parameters.add(f"{name_in_layer}.weight")
        else:
            target_modules.add(name_in_layer)
        padding = rank - a.shape[-2]
        a = F.pad(a, (0, 0, 0, padding))
        b = F.pad(b, (0, padding))
        tensors[f"model.{name}.lora_A.weight"] = a.flatten(0, -2)
        tensors[f"model.{name}.lora_B.weight"] = b.movedim(0, -1).flatten(1) if b.ndim == 3 else b

    saved_tensors = _name_saved_weights(config, saved or {})
    write_safetensors(
        folder / ADAPTER_WEIGHTS_NAMES[0],
        {PEFT_KEY_PREFIX + name: tensor for name, tensor in (tensors | saved_tensors).items()},
        format=ADAPTER_FORMAT_VERSION,
        base_checksum=checksum,
    )
    base_name, revision = base.name_and_revision
    saved_modules = [
        key.removesuffix(".weight") for key in saved_tensors if key.endswith(".weight")
    ]
    has_saved_biases = len(saved_modules) < len(saved_tensors)
    adapter_config = {
        "peft_type": "LORA",
        "peft_version": PEFT_LAYOUT_VERSION,
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_name,
        "revision": revision,
        "r": rank,
        "lora_alpha": adapter.scale * rank,
        "target_modules": sorted(target_modules),
        "target_parameters": sorted(target_parameters) or None,
        "modules_to_save": saved_modules or None,
        "bias": "lora_only" if has_saved_biases else "none",
    }
    write_json(folder / ADAPTER_CONFIG_NAME, adapter_config)


def _name_saved_weights(config: ModelConfig, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Split whole parameters into PEFT's tensors. PEFT keeps a bias inside its LoRA layer."""
    tensors = {}
    for name, tensor in parameters.items():
        spec = parameter_specs(config)[name]
        pattern = get_transformers_name(config.family, spec, stacked=True)
        pattern = _to_peft_name(config, pattern).replace(".bias", ".base_layer.bias")
        for part in spec.parts:
            rows = tensor[part.rows.start : part.rows.stop]
            tensors[pattern.format(part=part.name)] = rows.clone()
    return tensors


def _to_peft_name(config: ModelConfig, name: str) -> str:
    """Translate a standard name into that of transformers' module for this family."""
    return rename(f"{name}.", get_family(config.family).peft_renames).removesuffix(".")


def _get_lora_keys(module: str) -> tuple[str, str]:
    return f"{module}.lora_A.weight", f"{module}.lora_B.weight"


class _PeftLoraReader:
    """Hands out each target's LoRA weights, and keeps in `unused` those that no target took."""

    def __init__(self, files: PeftFiles, config: ModelConfig) -> None:
        self._files = files
        self.scale = files.scale
        self.unused = {
            key: info for key, info in files.tensors.items() if is_layer_lora_weight(key)
        }
        # A standard name has several stored modules where PEFT wraps both stacks of experts.
        self._stored_modules: dict[str, list[str]] = {}
        for key in self.unused:
            if ".lora_A." in key:
                module = key.removesuffix(".lora_A.weight")
                name = module.removeprefix("model.").replace(".base_layer", "")
                name = standardize_name(config.family, f"{name}.").removesuffix(".")
                self._stored_modules.setdefault(name, []).append(module)
        if any(name.endswith(".experts") for name in self._stored_modules):
            files.check_rank_major_layout()
        self._is_transposed = self._detect_transposed_stacks(config)

    def take(self, target: LoraTarget) -> LoraWeights | None:
        if not target.spec.is_routed_expert:
            return self._take_pair(target.name, target.shape)
        return self._take_stacked(target) or self._take_per_expert(target)

    def _detect_transposed_stacks(self, config: ModelConfig) -> bool | None:
        """Return whether `in` and `out` are swapped, or `None` if the shapes cannot tell."""
        for target in iter_lora_targets(config):
            out_features, in_features = target.shape[-2:]
            if not target.spec.is_routed_expert or out_features == in_features:
                continue
            for module in self._stored_modules.get(target.name.rpartition(".")[0], ()):
                a_shape, b_shape = self._get_shapes(module)
                stored_shape = b_shape[:1] + a_shape[1:]
                if stored_shape == (out_features, in_features):
                    return False
                if stored_shape == (in_features, out_features):
                    return True
        return None

    def _take_stacked(self, target: LoraTarget) -> LoraWeights | None:
        name, _, parameter = target.name.rpartition(".")
        num_experts, out_features, in_features = target.shape
        shape = (num_experts, in_features, out_features) if self._is_transposed else target.shape
        if (lora := self._take_pair(name, shape, parameter)) is None:
            return None
        is_transposed = self._is_transposed
        if is_transposed is None:  # A square stack fits either way, so only the config can tell.
            is_transposed = self._files.has_legacy_expert_layout()
        return LoraWeights(lora.b.mT, lora.a.mT) if is_transposed else lora

    def _take_per_expert(self, target: LoraTarget) -> LoraWeights | None:
        """Stack the experts' own pairs. A gate's and an up projection's are joined along rank."""
        name, _, parameter = target.name.rpartition(".")
        parts = target.spec.parts
        projections = [f"{part.name}_proj" for part in parts] if target.spec.gated else [parameter]
        num_experts, _, in_features = target.shape
        names_by_expert = [
            [f"{name}.{expert}.{projection}" for projection in projections]
            for expert in range(num_experts)
        ]
        if not any(each in self._stored_modules for names in names_by_expert for each in names):
            return None

        out_features = len(parts[0].rows)
        empty = LoraWeights(torch.zeros(0, in_features), torch.zeros(out_features, 0))
        joined = []
        for names in names_by_expert:
            pairs = [self._take_pair(each, (out_features, in_features)) or empty for each in names]
            a = torch.cat([pair.a for pair in pairs])
            b = torch.block_diag(*(pair.b for pair in pairs))
            joined.append(LoraWeights(a, b))
        rank = max(len(lora.a) for lora in joined)
        return LoraWeights(
            torch.stack([F.pad(a, (0, 0, 0, rank - len(a))) for a, _ in joined]),
            torch.stack([F.pad(b, (0, rank - len(a))) for a, b in joined]),
        )

    def _take_pair(self, name: str, shape: Shape, parameter: str = "weight") -> LoraWeights | None:
        """Take the pair under a standard name that fits `shape`. `b` is relative to `scale`."""
        *stack, out_features, in_features = shape
        for module in self._stored_modules.get(name, ()):
            a_shape, b_shape = self._get_shapes(module)
            if a_shape[1:] != (in_features,) or b_shape != (out_features, a_shape[0]):
                continue
            if not (targeted_name := self._find_targeted_name(module, parameter)):
                continue
            rank, remainder = divmod(a_shape[0], math.prod(stack))
            if not rank or remainder:
                continue
            infos = [self.unused.pop(key) for key in _get_lora_keys(module)]
            a, b = (torch.from_numpy(info.read_float32()) for info in infos)
            b = b * (self._files.get_module_scale(targeted_name, rank) / self.scale)
            b = b.view(out_features, rank, -1).movedim(-1, 0)
            return LoraWeights(
                a.view(*stack, rank, in_features), b.reshape(*stack, out_features, rank)
            )
        return None

    def _get_shapes(self, module: str) -> list[Shape]:
        """Return the shapes of `lora_A` and `lora_B`. One that is absent or taken has `()`."""
        keys = _get_lora_keys(module)
        return [self.unused[key].shape if key in self.unused else () for key in keys]

    def _find_targeted_name(self, module: str, parameter: str) -> str | None:
        """Return the name by which the config targets a pair: its parameter's or its module's."""
        module = module.replace(".base_layer", "")
        for name in (f"{module}.{parameter}", f"{module}.weight"):
            if self._files.targets_parameter(name):
                return name
        # PEFT turns a stack that is listed among the modules into a parameter as it loads it.
        name = module if parameter == "weight" else f"{module}.{parameter}"
        return name if self._files.targets_module(name) else None
