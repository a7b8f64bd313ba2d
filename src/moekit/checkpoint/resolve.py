"""Resolves a model's name, which is a folder, a GGUF file or a hub id, to its files."""

import os
import re
from pathlib import Path

from moekit.checkpoint.gguf.source import GgufSource
from moekit.checkpoint.hub import HubSource
from moekit.checkpoint.model_config import read_config_file
from moekit.checkpoint.source import ADAPTER_CONFIG_NAME, CheckpointSource, NameOrPath
from moekit.errors import MoekitError
from moekit.utils.files import read_json

HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*/[\w.-]+)(:(?P<tag>[^@]+))?(@(?P<revision>.+))?")
"""Matches `owner/model[:tag][@revision]`. The tag selects a GGUF file, such as `Q4_K_M`."""


def resolve_source(model: NameOrPath, adapter: NameOrPath | None = None) -> CheckpointSource:
    """Return the source of a base model, with any adapter's source as its `adapter`.

    `model` may itself be an adapter, whose config then names the base model.
    """
    source = _find_source(model)
    adapter_source = None if adapter is None else _find_source(adapter)
    if adapter_source and not adapter_source.has_file(ADAPTER_CONFIG_NAME):
        raise MoekitError(
            f"{adapter_source.name} has no {ADAPTER_CONFIG_NAME}. Give an adapter's folder."
        )
    has_adapter_config = source.has_file(ADAPTER_CONFIG_NAME)
    if has_adapter_config and source.has_weights and not adapter_source:
        raise MoekitError(
            f"{source.name} has both whole weights and an adapter. If that is merged into them "
            f"already, move {ADAPTER_CONFIG_NAME} away. Otherwise add --adapter {source.name}."
        )
    if has_adapter_config and not source.has_weights:
        if adapter_source:
            raise MoekitError(f"{source.name} is an adapter too. Merge it with `moekit convert`.")
        adapter_source = source
        source = _find_base_model(adapter_source)
        source.is_implied_by_adapter = True
    source.adapter = adapter_source
    return source


def _find_base_model(adapter: CheckpointSource) -> CheckpointSource:
    adapter_config = read_json(adapter.folder / ADAPTER_CONFIG_NAME)
    name = str(adapter_config.get("base_model_name_or_path") or "")
    revision = adapter_config.get("revision")
    try:
        base = _find_source(f"{name}@{revision}" if revision and HUB_ID.fullmatch(name) else name)
        read_config_file(base)
    except MoekitError as error:
        raise MoekitError(
            f"{adapter.name} is an adapter whose base model cannot be loaded. {error} If it has "
            f"moved, or you have an unquantised copy, use -m BASE --adapter {adapter.name}."
        ) from error
    return base


def _find_source(model: NameOrPath) -> CheckpointSource:
    if not isinstance(model, str | os.PathLike):
        raise MoekitError(f"The model is {model!r}. Give a folder, a GGUF file or a hub id.")
    name = os.fspath(model)
    path = Path(os.path.expanduser(model))  # noqa: PTH111 (pathlib raises for an unknown user)
    if path.is_file():
        return GgufSource(name, CheckpointSource(name, path.parent.resolve()), path.name)

    tag = None
    hub_id = HUB_ID.fullmatch(name) if isinstance(model, str) else None
    if name and path.is_dir():
        source = CheckpointSource(name, path.resolve())
    elif hub_id and not _is_mistyped_gguf_path(hub_id["repo"]):
        tag = hub_id["tag"]
        source = HubSource(name, hub_id["repo"], hub_id["revision"], needs_listing=bool(tag))
    else:
        raise MoekitError(
            f"There is no file or folder {name!r}. Give one, or a hub id like owner/model."
        )
    if tag or not (source.has_weights or source.has_file(ADAPTER_CONFIG_NAME)):
        return GgufSource.find_in(source, tag) or source
    return source


def _is_mistyped_gguf_path(repo: str) -> bool:
    """A path such as `models/mistyped.gguf` has the form of a hub id too."""
    return repo.endswith(".gguf") and Path(repo).parent.is_dir()
