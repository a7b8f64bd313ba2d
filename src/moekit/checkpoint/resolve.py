"""From a model's name to its files."""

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


def resolve_source(model: NameOrPath, adapter: NameOrPath | None = None) -> CheckpointSource:
    """A model's files. An adapter, given as either, comes back as its base model's `adapter`."""
    source, extra = _find(model), None if adapter is None else _find(adapter)
    if extra and not extra.has_file(ADAPTER_CONFIG_NAME):
        raise MoekitError(f"{extra.name} has no {ADAPTER_CONFIG_NAME}. Give an adapter's folder.")
    if source.has_file(ADAPTER_CONFIG_NAME) and source.has_weights and not extra:
        raise MoekitError(
            f"{source.name} has both whole weights and an adapter. If that is merged into them "
            f"already, move {ADAPTER_CONFIG_NAME} away. Otherwise add --adapter {source.name}."
        )
    if source.has_file(ADAPTER_CONFIG_NAME) and not source.has_weights:
        if extra:
            raise MoekitError(f"{source.name} is an adapter too. Merge it with `moekit convert`.")
        source, extra = _base_of(source), source
        source.is_implied_by_adapter = True
    source.adapter = extra
    return source


def _base_of(adapter: CheckpointSource) -> CheckpointSource:
    fields = read_json(adapter.folder / ADAPTER_CONFIG_NAME)
    name, revision = str(fields.get("base_model_name_or_path") or ""), fields.get("revision")
    try:
        base = _find(f"{name}@{revision}" if revision and HUB_ID.fullmatch(name) else name)
        read_config_file(base)
    except MoekitError as error:
        raise MoekitError(
            f"{adapter.name} is an adapter whose base model cannot be loaded. {error} If it has "
            f"moved, or you have an unquantised copy, use -m BASE --adapter {adapter.name}."
        ) from error
    return base


def _find(model: NameOrPath) -> CheckpointSource:
    if not isinstance(model, str | os.PathLike):
        raise MoekitError(f"The model is {model!r}. Give a folder, a GGUF file or a hub id.")
    name, path, tag = os.fspath(model), Path(os.path.expanduser(model)), None  # noqa: PTH111
    if path.is_file():
        return GgufSource(name, CheckpointSource(name, path.parent.resolve()), path.name)
    if name and path.is_dir():
        source = CheckpointSource(name, path.resolve())
    elif isinstance(model, str) and (hub_id := HUB_ID.fullmatch(name)) and not _is_file(hub_id):
        tag = hub_id["tag"]
        source = HubSource(name, hub_id["repo"], hub_id["revision"], needs_listing=bool(tag))
    else:
        raise MoekitError(
            f"There is no file or folder {name!r}. Give one, or a hub id like owner/model."
        )
    if tag or not (source.has_weights or source.has_file(ADAPTER_CONFIG_NAME)):
        return GgufSource.find_in(source, tag) or source
    return source


def _is_file(hub_id: re.Match[str]) -> bool:
    """As in `models/mistyped.gguf`."""
    return hub_id["repo"].endswith(".gguf") and Path(hub_id["repo"]).parent.is_dir()
