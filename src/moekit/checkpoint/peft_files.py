"""Opens a PEFT adapter's two files, its `LoraConfig` and its tensors, and interprets the config."""

import re
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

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
"""The first release of PEFT that lays out the LoRA weights of stacked experts as moekit does."""

FIELD_ADDED_IN = {
    "ensure_weight_tying": "0.18.0",
    "use_bdlora": "0.19.0",
    "velora_config": "0.20.0",
}
"""Fields that date a config. PEFT writes all that it has, but never updates `peft_version`."""

UNSLOTH_RECORD_KEY = "unsloth_fused_expert_lora"
UNSLOTH_LAYOUT_KEY = "lora_B_layout"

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

BASE_PRESERVING_INITS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
"""The initialisations that leave the base model's weights unchanged, unlike PiSSA's."""


class PeftFiles:
    """An adapter's checked config, and the places of its tensors.

    Modules are named as in transformers, such as `model.layers.0.self_attn.q_proj`.
    """

    def __init__(self, source: CheckpointSource) -> None:
        self.name = source.name
        self.short_name = source.short_name
        self.config_path = source.folder / ADAPTER_CONFIG_NAME
        self.raw_config = read_json(self.config_path)
        self.config = ConfigReader(self.raw_config, f"{source.name}/{ADAPTER_CONFIG_NAME}")
        self._check_plain_lora()

        self.weights_path = _get_safetensors_path(source)
        with open_safetensors(self.weights_path) as file:
            self.metadata = read_moekit_metadata(file)  # It is empty unless moekit wrote the file.
        require_version(self.metadata.get("format", 1), ADAPTER_FORMAT_VERSION, self.weights_path)
        infos = read_safetensors_header(self.weights_path)
        self.tensors = {key.removeprefix(PEFT_KEY_PREFIX): info for key, info in infos.items()}

    @property
    def scale(self) -> float:
        """The LoRA scale of the modules that no `rank_pattern` or `alpha_pattern` matches."""
        alpha = self.config.get_required("lora_alpha", float)
        return self._compute_scale(alpha, self.config.get_required("r"))

    def get_module_scale(self, module: str, rank: int) -> float:
        """Return the LoRA scale of a module or a parameter, which must have this rank."""
        config_rank = self._get_module_value("rank_pattern", "r", module)
        if rank != config_rank:
            raise MoekitError(
                f"{self.name} has LoRA weights of rank {rank} for {module}, but its "
                f"{ADAPTER_CONFIG_NAME} says {config_rank:g}. Restore the original file."
            )
        alpha = self._get_module_value("alpha_pattern", "lora_alpha", module)
        return self._compute_scale(alpha, rank)

    def targets_parameter(self, parameter: str) -> bool:
        return matches_module_suffix(parameter, self.config.get("target_parameters", list, []))

    def targets_module(self, module: str) -> bool:
        """Return whether PEFT would put LoRA on this module."""
        if self._matches(module, "exclude_modules"):
            return False
        targets = self.raw_config.get("target_modules")
        if targets in (None, "all-linear"):  # PEFT chooses the modules itself.
            return True
        # Older releases took an expert's number for its layer's, so experts may be in any layer.
        is_by_suffix = isinstance(targets, list) and module not in targets
        if is_by_suffix and ".experts." not in module and not self._is_in_target_layer(module):
            return False
        return self._matches(module, "target_modules")

    def has_legacy_expert_layout(self) -> bool:
        """Return whether the PEFT release that wrote the adapter swapped a stack's in and out."""
        if self.metadata:
            return False
        recorded = self.config.get(
            "peft_version", str, "0"
        )  # PEFT 0.18 was the first to record it.
        releases = [each for field, each in FIELD_ADDED_IN.items() if field in self.raw_config]
        earliest_possible = max(map(Version, ["0", *releases]))
        with suppress(InvalidVersion):
            version = Version(recorded.partition("@")[0])
            if version >= Version(PEFT_LAYOUT_VERSION):
                return False
            if earliest_possible <= Version(version.base_version) < Version(PEFT_LAYOUT_VERSION):
                return True
        raise MoekitError(
            f"{self.config.file} does not show whether PEFT {PEFT_LAYOUT_VERSION} or later wrote "
            "it, which decides the layout of the experts' LoRA weights. Set its peft_version to "
            "the release that saved it last."
        )

    def check_rank_major_layout(self) -> None:
        """Refuse a stack's `lora_B` whose columns Unsloth ordered by expert, and not by rank."""
        fields = self.config.get("auto_mapping", dict, {}) | self.raw_config
        record = ConfigReader(fields, self.config.file).get(UNSLOTH_RECORD_KEY, dict, {}) | fields
        is_from_unsloth = fields.keys() & {"unsloth_fixed", UNSLOTH_RECORD_KEY, UNSLOTH_LAYOUT_KEY}
        if is_from_unsloth and record.get(UNSLOTH_LAYOUT_KEY) != "rank_major":
            raise MoekitError(
                f"{self.name} is from Unsloth, and its {UNSLOTH_LAYOUT_KEY} is not rank_major, so "
                "its experts' LoRA weights would be mixed up. Load and save it in Unsloth "
                "2026.9.6 or later."
            )

    def mismatch_error(self, tensor_names: list[str], base_name: str) -> MoekitError:
        return MoekitError(
            f"{self.name} has {len(tensor_names)} tensor(s) that do not fit {base_name} or its own "
            f"{ADAPTER_CONFIG_NAME}, such as {min(tensor_names)}. Check the base model."
        )

    def _check_plain_lora(self) -> None:
        """Refuse other PEFT methods, and the variants of LoRA that are not implemented."""
        self.config.get_required("peft_type", str)
        self.config.check_supported({"peft_type": ("LORA",)})
        for name, value in self.raw_config.items():
            if value and LORA_VARIANT_PATTERN.fullmatch(name) and name not in PLAIN_LORA_FIELDS:
                self.config.raise_unsupported(name)
        for name in ("r", "lora_alpha"):
            if not self.config.get_required(name, float) > 0:
                self.config.raise_unsupported(name)
        if str(self.raw_config.get("init_lora_weights")).lower() not in BASE_PRESERVING_INITS:
            self.config.raise_unsupported("init_lora_weights")

    def _compute_scale(self, alpha: float, rank: int) -> float:
        return float(alpha / rank ** (0.5 if self.config.get("use_rslora", bool) else 1))

    def _is_in_target_layer(self, module: str) -> bool:
        layers = self.raw_config.get("layers_to_transform")
        if layers is None or layers == []:
            return True
        layers = layers if isinstance(layers, list) else [layers]
        return any(f".layers.{layer}." in module for layer in layers)

    def _matches(self, module: str, field: str) -> bool:
        """Match a module against a field that holds a regular expression or a list of suffixes."""
        if isinstance(pattern := self.raw_config.get(field), str):
            return self._fullmatch(pattern, module, field)
        return matches_module_suffix(module, self.config.get(field, list, []))

    def _get_module_value(self, patterns_field: str, default_field: str, module: str) -> float:
        """Return the value of the first pattern that matches, or else that for all modules."""
        patterns = self.config.get(patterns_field, dict, {})
        for pattern in patterns:
            if self._fullmatch(rf"(.*\.)?({pattern})", module, patterns_field):
                return float(ConfigReader(patterns, self.config.file).get_required(pattern, float))
        return float(self.config.get_required(default_field, float))

    def _fullmatch(self, pattern: str, module: str, field: str) -> bool:
        try:
            return re.fullmatch(pattern, module) is not None
        except re.error as error:
            raise MoekitError(
                f"{self.config.file}: {field} is not a regular expression ({error}). Correct it."
            ) from error


@lru_cache(maxsize=1)
def read_peft_files(source: CheckpointSource) -> PeftFiles:
    """Parse an adapter's files once for the config, the LoRA weights and the checkpoint."""
    return PeftFiles(source)


def matches_module_suffix(name: str, suffixes: Iterable[str]) -> bool:
    """PEFT's lists give a module or a parameter by the last parts of its name."""
    return any(f".{name}".endswith(f".{suffix}") for suffix in suffixes)


def _get_safetensors_path(source: CheckpointSource) -> Path:
    """Return the adapter's weights. A pickled file is converted once, into the disk cache."""
    file = next(filter(source.has_file, ADAPTER_WEIGHTS_NAMES), None)
    if file is None:
        raise MoekitError(
            f"{source.name} has no {ADAPTER_WEIGHTS_NAMES[0]}. Download or copy it again."
        )
    source.download([file])
    path = source.folder / file
    if path.suffix == ".safetensors":
        return path
    return disk_cache.get_or_create(
        disk_cache.build_entry_name(source.short_name, "adapter", source.folder),
        disk_cache.hash_key(disk_cache.fingerprint_files([path])),
        make=lambda converted: write_safetensors(converted, _load_pickled_tensors(path)),
        is_valid=disk_cache.is_verified,
    )


def _load_pickled_tensors(path: Path) -> dict[str, torch.Tensor]:
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True)
        return {name: tensor.clone() for name, tensor in tensors.items()}  # Some may be tied.
    except Exception as error:  # A damaged pickle may raise anything.
        raise MoekitError(
            f"{path} is damaged, or holds more than tensors. Use a copy saved as safetensors."
        ) from error
