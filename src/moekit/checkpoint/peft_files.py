"""An adapter's two files, as PEFT writes them: its `LoraConfig`, and its tensors."""

import re
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from packaging.version import InvalidVersion, Version

from moekit.checkpoint.config_reader import ConfigReader
from moekit.checkpoint.source import ADAPTER_CONFIG_NAME, ADAPTER_WEIGHTS_NAMES, CheckpointSource
from moekit.checkpoint.tensor_info import read_safetensors_header
from moekit.errors import MoekitError
from moekit.utils import disk_cache
from moekit.utils.files import (
    open_safetensors,
    read_json,
    read_moekit_metadata,
    require_version,
    write_safetensors,
)

ADAPTER_FORMAT_VERSION = 1
PEFT_KEY_PREFIX = "base_model.model."

PEFT_LAYOUT_VERSION = "0.19.1"
"""The first release of PEFT whose factors of stacked experts are laid out as ours are."""

ADDED_IN = {"ensure_weight_tying": "0.18.0", "use_bdlora": "0.19.0", "velora_config": "0.20.0"}
"""Fields that date a config. PEFT writes all that it has, but never updates `peft_version`."""

UNSLOTH_RECORD, UNSLOTH_LAYOUT = "unsloth_fused_expert_lora", "lora_B_layout"

LORA_VARIANT_PATTERN = re.compile(
    r"use_\w+|\w+_config|lora_bias|layer_replication|alora_invocation_tokens"
)
"""The fields that turn on a variant of LoRA. PEFT names each new one `use_…` or `…_config`."""

PLAIN_LORA_FIELDS = (
    "use_rslora",
    "astra_config",
    "corda_config",
    "eva_config",
    "loftq_config",
    "lora_ga_config",
    "megatron_config",
    "runtime_config",
)
"""The fields among those that are implemented, or that matter only during training."""

LEAVE_THE_BASE = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
"""The initialisations that do not change the base model's weights, as PiSSA's does."""


class PeftFiles:
    """Modules are named as in transformers, such as `model.layers.0.self_attn.q_proj`."""

    def __init__(self, source: CheckpointSource) -> None:
        self.name, self.short_name = source.name, source.short_name
        self.config_path = source.folder / ADAPTER_CONFIG_NAME
        self.raw_config = read_json(self.config_path)
        self.config_reader = ConfigReader(self.raw_config, f"{source.name}/{ADAPTER_CONFIG_NAME}")
        self._refuse_variants()
        self.weights_path = _weights_of(source)
        with open_safetensors(self.weights_path) as file:
            self.metadata = read_moekit_metadata(
                file
            )  # which is empty unless moekit wrote the file
        require_version(self.metadata.get("format", 1), ADAPTER_FORMAT_VERSION, self.weights_path)
        stored = read_safetensors_header(self.weights_path)
        self.tensors = {
            name.removeprefix(PEFT_KEY_PREFIX): tensor for name, tensor in stored.items()
        }

    @property
    def scale(self) -> float:
        """The scale of the factors that no pattern singles out."""
        return self._scale(
            self.config_reader.get_required("lora_alpha", float),
            self.config_reader.get_required("r"),
        )

    def get_module_scale(self, module: str, rank: int) -> float:
        """The scale of the factors of a module or a parameter, which must have this rank."""
        if rank != (stated := self._setting("rank_pattern", "r", module)):
            raise MoekitError(
                f"{self.name} has factors of rank {rank} for {module}, but its {ADAPTER_CONFIG_NAME} "
                f"says {stated:g}. Restore the original file."
            )
        return self._scale(self._setting("alpha_pattern", "lora_alpha", module), rank)

    def targets_parameter(self, parameter: str) -> bool:
        return matches_module_suffix(
            parameter, self.config_reader.get("target_parameters", list, [])
        )

    def targets_module(self, module: str) -> bool:
        """Whether PEFT would put LoRA on this module."""
        targeted, layers = (
            self.raw_config.get("target_modules"),
            self.raw_config.get("layers_to_transform"),
        )
        if self._matches(module, "exclude_modules"):
            return False
        if targeted in (None, "all-linear"):  # PEFT chooses
            return True
        # Older releases took an expert's number for its layer's, so experts may be in any layer.
        if isinstance(targeted, list) and module not in targeted and ".experts." not in module:
            chosen = [] if layers is None else layers if isinstance(layers, list) else [layers]
            if chosen and not any(f".layers.{layer}." in module for layer in chosen):
                return False
        return self._matches(module, "target_modules")

    def has_legacy_expert_layout(self) -> bool:
        """Whether the release of PEFT that wrote the adapter swapped a stack's `in` and `out`."""
        if self.metadata:
            return False
        stated = self.config_reader.get(
            "peft_version", str, "0"
        )  # which 0.18 was the first to record
        releases = [release for field, release in ADDED_IN.items() if field in self.raw_config]
        earliest = max(map(Version, ["0", *releases]))
        with suppress(InvalidVersion):
            version = Version(stated.partition("@")[0])
            if version >= Version(PEFT_LAYOUT_VERSION):
                return False
            if earliest <= Version(version.base_version) < Version(PEFT_LAYOUT_VERSION):
                return True
        raise MoekitError(
            f"{self.config_reader.file} does not show whether PEFT {PEFT_LAYOUT_VERSION} or later wrote it, "
            "which decides the layout of the experts' factors. Set its peft_version to the "
            "release that saved it last."
        )

    def check_rank_major_layout(self) -> None:
        """Unsloth once ordered the columns of a stack's `lora_B` by expert. PEFT's go by rank."""
        notes = self.config_reader.get("auto_mapping", dict, {}) | self.raw_config
        record = ConfigReader(notes, self.config_reader.file).get(UNSLOTH_RECORD, dict, {}) | notes
        is_unsloths = notes.keys() & {"unsloth_fixed", UNSLOTH_RECORD, UNSLOTH_LAYOUT}
        if is_unsloths and record.get(UNSLOTH_LAYOUT) != "rank_major":
            raise MoekitError(
                f"{self.name} is from Unsloth, and its {UNSLOTH_LAYOUT} is not rank_major, so its "
                "experts' factors would be mixed up. Load and save it in Unsloth 2026.9.6 or later."
            )

    def mismatch_error(self, tensors: list[str], base: str) -> MoekitError:
        return MoekitError(
            f"{self.name} has {len(tensors)} tensor(s) that do not fit {base} or its own "
            f"{ADAPTER_CONFIG_NAME}, such as {min(tensors)}. Check the base model."
        )

    def _scale(self, alpha: float, rank: int) -> float:
        return float(alpha / rank ** (0.5 if self.config_reader.get("use_rslora", bool) else 1))

    def _matches(self, module: str, field: str) -> bool:
        if isinstance(pattern := self.raw_config.get(field), str):
            return self._fullmatch(pattern, module, field)
        return matches_module_suffix(module, self.config_reader.get(field, list, []))

    def _setting(self, field: str, default: str, module: str) -> float:
        """The value of the first pattern that matches, or else the value for all modules."""
        patterns = self.config_reader.get(field, dict, {})
        for pattern in patterns:
            if self._fullmatch(rf"(.*\.)?({pattern})", module, field):
                return float(
                    ConfigReader(patterns, self.config_reader.file).get_required(pattern, float)
                )
        return float(self.config_reader.get_required(default, float))

    def _fullmatch(self, pattern: str, module: str, field: str) -> bool:
        try:
            return re.fullmatch(pattern, module) is not None
        except re.error as error:
            raise MoekitError(
                f"{self.config_reader.file}: {field} is not a regular expression ({error}). Correct it."
            ) from error

    def _refuse_variants(self) -> None:
        self.config_reader.get_required("peft_type", str)
        self.config_reader.check_supported({"peft_type": ("LORA",)})
        for name, value in self.raw_config.items():
            if value and LORA_VARIANT_PATTERN.fullmatch(name) and name not in PLAIN_LORA_FIELDS:
                self.config_reader.raise_unsupported(name)
        for name in ("r", "lora_alpha"):
            if not self.config_reader.get_required(name, float) > 0:
                self.config_reader.raise_unsupported(name)
        if str(self.raw_config.get("init_lora_weights")).lower() not in LEAVE_THE_BASE:
            self.config_reader.raise_unsupported("init_lora_weights")


@lru_cache(maxsize=1)
def read_peft_files(source: CheckpointSource) -> PeftFiles:
    """The files are parsed once for the config, the factors and the checkpoint of one load."""
    return PeftFiles(source)


def matches_module_suffix(name: str, endings: Any) -> bool:
    """PEFT's lists give a module or a parameter by the last parts of its name."""
    return any(f".{name}".endswith(f".{ending}") for ending in endings)


def _weights_of(source: CheckpointSource) -> Path:
    """A safetensors file. A pickled adapter is converted once, into the disk cache."""
    file = next(filter(source.has_file, ADAPTER_WEIGHTS_NAMES), None)
    if file is None:
        raise MoekitError(
            f"{source.name} has no {ADAPTER_WEIGHTS_NAMES[0]}. Download or copy it again."
        )
    source.download([file])
    if (path := source.folder / file).suffix == ".safetensors":
        return path
    return disk_cache.get_or_create(
        disk_cache.build_entry_name(source.short_name, "adapter", source.folder),
        disk_cache.hash_key(disk_cache.fingerprint_files([path])),
        make=lambda converted: write_safetensors(converted, _unpickled(path)),
        is_valid=disk_cache.is_verified,
    )


def _unpickled(path: Path) -> dict[str, torch.Tensor]:
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True)
        return {name: tensor.clone() for name, tensor in tensors.items()}  # some may be tied
    except Exception as error:  # a damaged pickle may raise anything
        raise MoekitError(
            f"{path} is damaged, or holds more than tensors. Use a copy saved as safetensors."
        ) from error
